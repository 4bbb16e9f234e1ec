"""Arithmetic as ONNX, PyTorch and TensorFlow define it, where that is not NumPy's."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tuner import ops
from tuner.graph.operations.arguments import require_one_of
from tuner.graph.tensor import Tensor
from tuner.ops.eager import elementwise

_FOLDED_MEAN = 16
"""In standard deviations. Batch normalisation folds a mean up to this into its bias, which cancels at most 4 bits."""
_EXPONENT_STEP = 4096
"""Splits an integer exponent. It is even, and large enough that a float holds each multiple with a power in range."""


def rounded_once(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a multi-step operator so that float16 is computed in float32, and cast once to the first input's dtype."""

    @functools.wraps(convert)
    def call(*inputs: Any, **attributes: Any) -> Any:
        return convert(*(x if x is None else widened(x) for x in inputs), **attributes).astype(inputs[0].dtype)

    return call


def widened(x: Tensor) -> Tensor:
    return x.astype(np.float32) if x.dtype == np.float16 else x


def add_all(*terms: Tensor) -> Any:
    return functools.reduce(ops.add, terms)


def divide(a: Any, b: Tensor) -> Any:
    """Divides, truncating an integer quotient towards zero."""
    return a / b if b.dtype.kind == "f" else (a - ops.fmod(a, b)) // b


def power(x: Tensor, y: Tensor) -> Any:
    """`x ** y` in the dtype of x. The exponent may have any other dtype, and is not rounded to that of x."""
    if x.dtype.kind == "f":
        return _float_power(widened(x), y).astype(x.dtype)
    if y.dtype.kind != "f":
        return _integer_power(x, y)
    # float64 cannot hold every int64, so whole powers that fit are worked out in integers.
    near = _float_power(x.astype(np.float64), y)
    is_exact = (y == ops.floor(y)) & (abs(near) < float(np.iinfo(x.dtype).max)) & (abs(y) < 2.0**15)
    return ops.where(is_exact, _integer_power(x, y.astype(np.int64)), near.astype(x.dtype))


def _float_power(x: Tensor, y: Tensor) -> Any:
    exponent = y.constant
    if exponent is not None and exponent.size == 1 and exponent.item() == exponent.astype(x.dtype).item():
        result = x ** y.astype(x.dtype)
        # NumPy takes a square root here, which differs from a power at -inf and -0.
        return ops.where(x == -np.inf, np.inf, abs(result)) if exponent.item() == 0.5 else result
    if y.dtype.kind == "f" or y.dtype.itemsize < x.dtype.itemsize:
        return x**y
    low = ops.fmod(y, _EXPONENT_STEP)
    return x ** (y - low).astype(x.dtype) * x ** low.astype(x.dtype)


def _integer_power(x: Tensor, y: Tensor) -> Any:
    """An integer power. A negative exponent truncates the result, and any other wraps, as multiplication does."""
    wide = x.dtype if np.can_cast(y.dtype, x.dtype) else np.dtype(np.uint64)
    result = x.astype(wide) ** ops.where(y < 0, y & 1, y).astype(wide)
    return ops.where((y < 0) & (abs(x) != 1), 0, result.astype(x.dtype))


def by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def batch_norm(x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float) -> Tensor:
    deviation = ops.sqrt(variance + epsilon)
    factor, is_near = scale / deviation, (abs(mean) <= _FOLDED_MEAN * deviation).constant
    if is_near is not None and is_near.all():
        return x * by_channel(factor, x) + by_channel(bias - mean * factor, x)
    return (x - by_channel(mean, x)) * by_channel(factor, x) + by_channel(bias, x)


def gelu(x: Tensor, approximate: str = "none") -> Any:
    """GELU, written without 1 + erf or 1 + tanh, which would cancel below zero."""
    require_one_of(approximate, "approximate", ("none", "tanh"))
    if approximate == "tanh":
        return x * ops.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x * elementwise("normal_cdf", x)
