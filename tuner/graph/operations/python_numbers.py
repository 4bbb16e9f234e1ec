"""Python's operators on inputs that were Python numbers. Each gives Python's answer, or refuses the call."""

from typing import Any

import numpy as np

from tuner.errors import NO_PYTHON_ANSWER, IndexRangeError
from tuner.graph.graph import V
from tuner.graph.operations import views
from tuner.graph.operations.arithmetic import cast, first_value, in_dtype, ufunc
from tuner.graph.spec import is_python_number
from tuner.templates.operators.indexed import Gather

_KEEP_BOOLS = ("bitwise_and", "bitwise_or", "bitwise_xor")
_LARGEST = 0.999 * 2.0**63
"""If the float32 estimate of a result is below this, the result fits in int64."""


def operate(name: str, *given: Any) -> Any:
    """Like `arithmetic.ufunc`, but with Python's rules if all operands were Python numbers, or the exponent was."""
    if not all(is_python_number(x) or x.was_number for x in given):
        if name == "power" and type(given[1]) is int and given[1] == 2 and _is_array_of_bools(given[0]):
            return cast(given[0], np.int8)  # NumPy's ** calls `square` here
        result = ufunc(name, *given)
        may_be_fraction = name == "power" and result.dtype.kind == "i" and getattr(given[1], "was_number", False)
        return _checked(result, ufunc("greater_equal", given[1], 0)) if may_be_fraction else result
    if name not in _KEEP_BOOLS:  # True + True is 2
        given = tuple(x if is_python_number(x) or x.dtype != bool else _as(x, np.int64) for x in given)
    if len(given) == 1 or not all(map(_is_whole, given)):
        return ufunc(name, *given)

    first, (left, right) = first_value(given), given
    if name == "power" and (right if is_python_number(right) else first.graph.example(right) or 0) < 0:
        return _negative_power(left, right)
    result, conditions = ufunc(name, left, right), []
    if name in ("power", "left_shift", "right_shift") and not is_python_number(right):
        conditions.append(ufunc("greater_equal", right, 0))
    if name in ("divide", "floor_divide", "remainder"):
        conditions.append(right != 0 if is_python_number(right) else ufunc("not_equal", right, 0))
    if name in ("multiply", "power", "left_shift"):
        a, b = in_dtype([_as(x, np.float32) for x in given], np.dtype(np.float32))
        estimate = ufunc("multiply", a, ufunc("power", 2.0, b)) if name == "left_shift" else ufunc(name, a, b)
        overflows = ufunc("greater_equal", ufunc("absolute", estimate), _LARGEST)
        conditions.append(ufunc("invert", overflows))  # 0 << 200 is estimated as NaN
    for condition in conditions:
        if condition is not True:
            result = _checked(result, first.literal(False) if condition is False else condition)
    return result


def rounded(x: Any) -> Any:
    """Python's `round`, which gives an int."""
    if x.dtype.kind != "f" and x.dtype != np.uint64:
        return _as(+x, np.int64)
    whole = ufunc("rint", x) if x.dtype.kind == "f" else x
    return _checked(_as(whole, np.int64), ufunc("less", ufunc("absolute", cast(whole, np.float64)), 2.0**63))


def _is_array_of_bools(x: Any) -> bool:
    return x.dtype == bool and not x.is_scalar


def _is_whole(x: Any) -> bool:
    return isinstance(x, int) if is_python_number(x) else x.dtype.kind in "biu"


def _as(x: Any, dtype: Any) -> Any:
    """Casts a value, which still counts as a Python number. A number that is known while tracing becomes a float."""
    if is_python_number(x):
        return float(x)
    result = cast(x, dtype)
    result.was_number = True
    return result


def _negative_power(base: Any, exponent: Any) -> Any:
    """An integer to a negative power, which is a float in Python."""
    result = operate("power", _as(base, np.float64), _as(exponent, np.float64))
    return _checked(result, ufunc("less", ufunc("absolute", result), np.inf))


def _checked(x: V, holds: V) -> V:
    """`x`, with a run-time check of `holds`. Kernels can report only a bad index, so a failure is made into one."""
    if x.graph.example(holds) is False:
        raise IndexRangeError.of(NO_PYTHON_ANSWER, 1)
    index = ufunc("multiply", cast(ufunc("invert", cast(holds, bool)), np.int64), NO_PYTHON_ANSWER)
    operands = [views.expand_dims(x, [0]), views.expand_dims(index, range(x.ndim + 1))]
    result = views.index(x.derived(Gather(0), operands, (1, *x.shape), x.dtype), [0])
    result.was_number = x.was_number
    return result
