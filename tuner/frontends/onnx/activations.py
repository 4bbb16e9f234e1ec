"""ONNX's activation functions that are formulas over our operators. See `operators.py` for the form of each."""

from typing import Any

from tuner import ops
from tuner.frontends.arithmetic import gelu, rounded_once
from tuner.graph.tensor import Tensor


def _elu(x: Tensor, alpha: float) -> Any:
    return ops.where(x < 0, alpha * ops.expm1(x), x)


def _mish(x: Tensor) -> Any:
    """With e = exp(x), tanh(softplus(x)) is n / (n + 2) for n = e * (e + 2). It rounds to 1 from x = 20 on."""
    growth = ops.exp(ops.minimum(x, 20))
    n = growth * (growth + 2)
    return x * (n / (n + 2))


_FORMULAS: dict[str, Any] = {
    "Celu": lambda x, alpha: ops.where(x < 0, alpha * ops.expm1(x / alpha), x),
    "Elu": _elu,
    "Gelu": gelu,
    "HardSigmoid": lambda x, alpha, beta: ops.clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * ops.clip((x + 3) * (1 / 6), 0, 1),
    "LeakyRelu": lambda x, alpha: ops.where(x < 0, x * alpha, x),
    "Mish": _mish,
    "PRelu": lambda x, slope: ops.where(x < 0, x * slope, x),
    "Selu": lambda x, alpha, gamma: gamma * _elu(x, alpha),
    "Softplus": lambda x: ops.relu(x) + ops.log1p(ops.exp(-abs(x))),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x, alpha: x * ops.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, alpha: ops.where(x > alpha, x, 0),
}

ACTIVATIONS = {name: rounded_once(formula) for name, formula in _FORMULAS.items()}
