"""ONNX's activation functions that are formulas over our operators. See `operators.py` for the form of each."""

import math
from typing import Any

from tuner import ops
from tuner.graph.tensor import Tensor


def _elu(x: Tensor, alpha: float = 1.0) -> Any:
    return ops.where(x < 0, alpha * (ops.exp(x) - 1), x)


def _gelu(x: Tensor, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + ops.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return 0.5 * x * (1 + ops.erf(x * math.sqrt(0.5)))


def _softplus(x: Tensor) -> Any:
    """In a form that cannot overflow."""
    return ops.relu(x) + ops.log(1 + ops.exp(-abs(x)))


ACTIVATIONS: dict[str, Any] = {
    "Celu": lambda x, alpha=1.0: ops.where(x < 0, alpha * (ops.exp(x / alpha) - 1), x),
    "Elu": _elu,
    "Gelu": _gelu,
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: ops.clip(x * alpha + beta, 0, 1),
    "HardSwish": lambda x: x * ops.clip(x * (1 / 6) + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: ops.where(x < 0, x * alpha, x),
    "Mish": lambda x: x * ops.tanh(_softplus(x)),
    "PRelu": lambda x, slope: ops.where(x < 0, x * slope, x),
    "Selu": lambda x, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * _elu(x, alpha),
    "Softplus": _softplus,
    "Softsign": lambda x: x / (1 + abs(x)),
    "Swish": lambda x, alpha=1.0: x * ops.sigmoid(alpha * x),
    "ThresholdedRelu": lambda x, alpha=1.0: ops.where(x > alpha, x, 0),
}
