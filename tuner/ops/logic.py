"""Comparisons, logic and bits, with NumPy's broadcasting and type promotion."""

import math
from typing import Any

from tuner.graph.operations.arithmetic import ufunc
from tuner.graph.tensor import Tensor
from tuner.ops.eager import as_operand, dispatch, elementwise


def equal(x: Any, y: Any) -> Any:
    """`x == y`.

    >>> equal([1, 2], 2).tolist()
    [False, True]
    """
    return elementwise("equal", x, y)


def not_equal(x: Any, y: Any) -> Any:
    """`x != y`.

    >>> not_equal([1, 2], 2).tolist()
    [True, False]
    """
    return elementwise("not_equal", x, y)


def less(x: Any, y: Any) -> Any:
    """`x < y`.

    >>> less([1, 2], 2).tolist()
    [True, False]
    """
    return elementwise("less", x, y)


def less_equal(x: Any, y: Any) -> Any:
    """`x <= y`.

    >>> less_equal([1, 2], 2).tolist()
    [True, True]
    """
    return elementwise("less_equal", x, y)


def greater(x: Any, y: Any) -> Any:
    """`x > y`.

    >>> greater([2, 3], 2).tolist()
    [False, True]
    """
    return elementwise("greater", x, y)


def greater_equal(x: Any, y: Any) -> Any:
    """`x >= y`.

    >>> greater_equal([1, 2], 2).tolist()
    [False, True]
    """
    return elementwise("greater_equal", x, y)


def logical_not(x: Any) -> Any:
    """Whether `x` is zero.

    >>> logical_not([0.0, 2.5]).tolist()
    [True, False]
    """
    return elementwise("logical_not", x)


def bitwise_and(x: Any, y: Any) -> Any:
    """`x & y`.

    >>> bitwise_and([5, 6], 3).tolist()
    [1, 2]
    """
    return elementwise("bitwise_and", x, y)


def bitwise_or(x: Any, y: Any) -> Any:
    """`x | y`.

    >>> bitwise_or([5, 4], 3).tolist()
    [7, 7]
    """
    return elementwise("bitwise_or", x, y)


def bitwise_xor(x: Any, y: Any) -> Any:
    """`x ^ y`.

    >>> bitwise_xor([5, 6], 3).tolist()
    [6, 5]
    """
    return elementwise("bitwise_xor", x, y)


def invert(x: Any) -> Any:
    """`~x`.

    >>> invert([0, 5]).tolist()
    [-1, -6]
    """
    return elementwise("invert", x)


def left_shift(x: Any, y: Any) -> Any:
    """`x << y`. A shift by the dtype's width or more gives 0.

    >>> left_shift([1, 3], 4).tolist()
    [16, 48]
    """
    return elementwise("left_shift", x, y)


def right_shift(x: Any, y: Any) -> Any:
    """`x >> y`. The sign of a signed integer is kept.

    >>> right_shift([16, -16], 2).tolist()
    [4, -4]
    """
    return elementwise("right_shift", x, y)


def logical_and(x: Any, y: Any) -> Any:
    """Whether both are not zero.

    >>> logical_and([0, 0, 2], [0.0, 0.5, 0.5]).tolist()
    [False, False, True]
    """
    return dispatch("logical_and", _logical, {"x": as_operand(x, "x"), "y": as_operand(y, "y")}, "bitwise_and")


def logical_or(x: Any, y: Any) -> Any:
    """Whether either is not zero.

    >>> logical_or([0, 0, 2], [0.0, 0.5, 0.5]).tolist()
    [False, True, True]
    """
    return dispatch("logical_or", _logical, {"x": as_operand(x, "x"), "y": as_operand(y, "y")}, "bitwise_or")


def logical_xor(x: Any, y: Any) -> Any:
    """Whether exactly one is not zero.

    >>> logical_xor([0, 0, 2], [0.0, 0.5, 0.5]).tolist()
    [False, True, False]
    """
    return dispatch("logical_xor", _logical, {"x": as_operand(x, "x"), "y": as_operand(y, "y")}, "bitwise_xor")


def isnan(x: Any) -> Any:
    """Whether `x` is not a number.

    >>> isnan([1.0, float("nan")]).tolist()
    [False, True]
    """
    return dispatch("isnan", _isnan, {"x": as_operand(x, "x")})


def isinf(x: Any) -> Any:
    """Whether `x` is infinite, with either sign.

    >>> isinf([1.0, float("-inf")]).tolist()
    [False, True]
    """
    return dispatch("isinf", _isinf, {"x": as_operand(x, "x")})


def _logical(x: Tensor, y: Tensor, name: str) -> Tensor:
    return ufunc(name, x.astype(bool), y.astype(bool))


def _isnan(x: Tensor) -> Tensor:
    return ufunc("not_equal", x, x)


def _isinf(x: Tensor) -> Tensor:
    return ufunc("equal", abs(x), math.inf) if x.dtype.kind == "f" else _isnan(x)
