"""ATen's elementwise operators. Their operands are cast to the dtype that PyTorch computes in before they come here."""

import operator
from collections.abc import Callable
from typing import Any

from tuner import ops
from tuner.frontends import arithmetic
from tuner.frontends.numpy.table import UFUNCS


def _divide(x: Any, y: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "trunc":
        return UFUNCS["trunc"](quotient) if (quotient := arithmetic.divide(x, y)).dtype.kind == "f" else quotient
    return x // y if rounding_mode == "floor" else x / y


def _scaled(y: Any, alpha: Any) -> Any:
    return y if alpha == 1 else y * y.graph.tensor(alpha).astype(y.dtype)


def _elu(x: Any, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Any:
    return ops.where(x > 0, x * scale, alpha * scale * ops.expm1(x * input_scale))


_INVERSES = {f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")}
_AS_IN_NUMPY = (
    *("ceil", "copysign", "cos", "cosh", "erf", "exp", "exp2", "expm1", "floor", "fmax", "fmin", "fmod", "hypot"),
    *(
        "log",
        "log10",
        "log1p",
        "log2",
        "maximum",
        "minimum",
        "remainder",
        "sin",
        "sinh",
        "sqrt",
        "tan",
        "tanh",
        "trunc",
    ),
    *("bitwise_and", "bitwise_or", "bitwise_xor"),
)

POINTWISE: dict[str, Callable[..., Any]] = {
    **{name: UFUNCS[name] for name in _AS_IN_NUMPY},
    **{name: UFUNCS[numpys] for name, numpys in _INVERSES.items()},
    "abs": abs,
    "add": lambda x, y, alpha=1: x + _scaled(y, alpha),
    "bitwise_left_shift": operator.lshift,
    "bitwise_not": operator.invert,
    "bitwise_right_shift": operator.rshift,
    "clamp": lambda x, min=None, max=None: ops.clip(x, min, max),
    "div": _divide,
    "elu": _elu,
    "gelu": arithmetic.gelu,
    "hardtanh": lambda x, min_val=-1, max_val=1: ops.clip(x, min_val, max_val),
    "leaky_relu": lambda x, negative_slope=0.01: ops.where(x < 0, x * negative_slope, x),
    "mul": operator.mul,
    "neg": operator.neg,
    "pow": arithmetic.power,
    "reciprocal": lambda x: 1 / x,
    "relu": ops.relu,
    "round": ops.round,
    "rsqrt": lambda x: 1 / ops.sqrt(x),
    "sigmoid": ops.sigmoid,
    "sign": lambda x: x if x.dtype == bool else ops.where(x != x, 0, ops.sign(x)),
    "sub": lambda x, y, alpha=1: x - _scaled(y, alpha),
}
BINARY = {"add", "sub", "mul", "div", "pow", "atan2", "copysign", "fmod", "remainder"}
BINARY |= {name for name in POINTWISE if name.startswith("bitwise")}
"""Either operand of these may be a number."""
COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
