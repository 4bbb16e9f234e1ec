"""Elementwise arithmetic, with NumPy's broadcasting and type promotion."""

from numbers import Integral
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.symbols import Size, Symbolic, greatest, least
from tuner.graph.operations.arguments import whole_number
from tuner.graph.operations.arithmetic import fits, ufunc
from tuner.graph.tensor import Tensor
from tuner.ops.eager import as_operand, as_operand_or_number, dispatch, elementwise


def add(x: Any, y: Any) -> Any:
    """`x + y`. Integers wrap.

    >>> add([1, 2], 10).tolist()
    [11, 12]
    """
    return elementwise("add", x, y)


def subtract(x: Any, y: Any) -> Any:
    """`x - y`. Integers wrap.

    >>> subtract([1, 2], 10).tolist()
    [-9, -8]
    """
    return elementwise("subtract", x, y)


def multiply(x: Any, y: Any) -> Any:
    """`x * y`. Integers wrap.

    >>> multiply([1, 2], [[1], [10]]).tolist()
    [[1, 2], [10, 20]]
    """
    return elementwise("multiply", x, y)


def divide(x: Any, y: Any) -> Any:
    """`x / y`. Integers become floats.

    >>> divide([1, 3], 2).tolist()
    [0.5, 1.5]
    """
    return elementwise("divide", x, y)


def floor_divide(x: Any, y: Any) -> Any:
    """`x // y`. An integer divided by 0 gives 0.

    >>> floor_divide([7, -7], 2).tolist()
    [3, -4]
    """
    return elementwise("floor_divide", x, y)


def remainder(x: Any, y: Any) -> Any:
    """`x % y`, with the sign of `y`. `mod` is the same.

    >>> remainder([7, -7], 3).tolist()
    [1, 2]
    """
    return elementwise("remainder", x, y)


def fmod(x: Any, y: Any) -> Any:
    """The remainder with the sign of `x`, as in C.

    >>> fmod([7, -7], 3).tolist()
    [1, -1]
    """
    return elementwise("fmod", x, y)


def negative(x: Any) -> Any:
    """`-x`.

    >>> negative([1, -2]).tolist()
    [-1, 2]
    """
    return elementwise("negative", x)


def abs(x: Any) -> Any:
    """The magnitude. `absolute` is the same.

    >>> abs([1, -2]).tolist()
    [1, 2]
    """
    return elementwise("absolute", x)


def sign(x: Any) -> Any:
    """-1, 0 or 1. NaN stays.

    >>> sign([-2.5, 0.0, 3.0]).tolist()
    [-1.0, 0.0, 1.0]
    """
    return elementwise("sign", x)


def minimum(x: Any, y: Any) -> Any:
    """The smaller of each pair. NaN wins. Two lengths, or two Python integers, give a length.

    >>> minimum([1, 5], 3).tolist()
    [1, 3]
    """
    return least(*sizes) if (sizes := _sizes(x, y)) else elementwise("minimum", x, y)


def maximum(x: Any, y: Any) -> Any:
    """The larger of each pair. NaN wins. Two lengths, or two Python integers, give a length.

    >>> maximum([1, 5], 3).tolist()
    [3, 5]
    """
    return greatest(*sizes) if (sizes := _sizes(x, y)) else elementwise("maximum", x, y)


def floor(x: Any) -> Any:
    """Rounds down.

    >>> floor([-1.5, 1.5]).tolist()
    [-2.0, 1.0]
    """
    return elementwise("floor", x)


def ceil(x: Any) -> Any:
    """Rounds up.

    >>> ceil([-1.5, 1.5]).tolist()
    [-1.0, 2.0]
    """
    return elementwise("ceil", x)


def sqrt(x: Any) -> Any:
    """The square root, correctly rounded.

    >>> sqrt([4.0, 2.25]).tolist()
    [2.0, 1.5]
    """
    return elementwise("sqrt", x)


def pow(x: Any, y: Any) -> Any:
    """`x ** y`, with C's special cases. `power` is the same.

    A constant negative power of an integer is an error. One that is data is truncated, and so is mostly 0.

    >>> pow([10.0, 4.0], [3.0, -0.5]).tolist()
    [1000.0, 0.5]
    """
    return elementwise("power", x, y)


def exp(x: Any) -> Any:
    """e to the power of `x`.

    >>> exp([0.0, 1.0]).round(4).tolist()
    [1.0, 2.7183]
    """
    return elementwise("exp", x)


def log(x: Any) -> Any:
    """The natural logarithm.

    >>> log([1.0, 10.0]).round(4).tolist()
    [0.0, 2.3026]
    """
    return elementwise("log", x)


def expm1(x: Any) -> Any:
    """`exp(x) - 1`, which keeps its digits where `x` is near 0.

    >>> expm1([0.0, 1e-20]).tolist()
    [0.0, 1e-20]
    """
    return elementwise("expm1", x)


def log1p(x: Any) -> Any:
    """`log(1 + x)`, which keeps its digits where `x` is near 0.

    >>> log1p([-1.0, 1e-20]).tolist()
    [-inf, 1e-20]
    """
    return elementwise("log1p", x)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow.

    >>> sigmoid([0.0, -1000.0]).tolist()
    [0.5, 0.0]
    """
    return elementwise("sigmoid", x)


def erf(x: Any) -> Any:
    """The error function.

    >>> erf([0.0, 1.0]).round(4).tolist()
    [0.0, 0.8427]
    """
    return elementwise("erf", x)


def relu(x: Any) -> Any:
    """`maximum(x, 0)`.

    >>> relu([-1.5, 2.0]).tolist()
    [0.0, 2.0]
    """
    return dispatch("relu", _relu, {"x": as_operand(x, "x")})


def clip(x: Any, min: Any = None, max: Any = None) -> Any:
    """`minimum(maximum(x, min), max)`. Either bound may be left out.

    >>> clip([-5, 3, 300], 0, 255).tolist()
    [0, 3, 255]
    """
    x = as_operand(x, "x")
    # A bound beyond an integer dtype's range has no effect, so it is dropped.
    bounds = {
        name: as_operand_or_number(bound, name)
        for name, bound, side in (("min", min, -1), ("max", max, 1))
        if bound is not None and (type(bound) is not int or fits(bound, x.dtype) or bound * side < 0)
    }
    return dispatch("clip", _clip, {"x": x, **bounds}, tuple(bounds))


def round(x: Any, decimals: int = 0) -> Any:
    """Rounds to so many decimal places. Halves go to even.

    >>> round([0.5, 1.5, -2.6]).tolist()
    [0.0, 2.0, -3.0]
    """
    return dispatch("round", _round, {"x": as_operand(x, "x")}, whole_number(decimals, "decimals"))


def _relu(x: Tensor) -> Tensor:
    return ufunc("maximum", x, x.graph.tensor(np.zeros((), x.dtype)))


def _clip(x: Tensor, *given: Any) -> Tensor:
    *bounds, names = given
    for name, bound in zip(names, bounds, strict=True):
        x = ufunc("maximum" if name == "min" else "minimum", x, bound)
    return x


def _round(x: Tensor, decimals: int) -> Tensor:
    if x.dtype.kind in "iu":
        return x if decimals >= 0 else _round(x.astype(np.float64), decimals).astype(x.dtype)
    scale = float(f"1e{max(decimals, -decimals)}")
    if decimals > 0:
        return ufunc("rint", x * scale) / scale
    return ufunc("rint", x / scale) * scale if decimals else ufunc("rint", x)


absolute, mod, power = abs, remainder, pow


def _sizes(*operands: Any) -> list[Size]:
    """The operands if they are lengths. Python integers count, so that a dtype is the same for fixed and open ones."""
    whole = Integral | Symbolic if any(isinstance(x, Symbolic) for x in operands) else int
    are_sizes = all(isinstance(x, whole) and not isinstance(x, bool) for x in operands)
    return [x if isinstance(x, Symbolic) else int(x) for x in operands] if are_sizes else []
