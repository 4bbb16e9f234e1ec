"""Python's operators on inputs that were Python numbers. Each gives Python's answer, or refuses the call."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.errors import NO_PYTHON_ANSWER, IndexRangeError
from tuner.graph.arithmetic import ufunc
from tuner.graph.spec import is_python_number
from tuner.templates.operators.indexed import Gather

if TYPE_CHECKING:
    from tuner.graph.tensor import Tensor

_KEEP_BOOLS = ("bitwise_and", "bitwise_or", "bitwise_xor")
_LARGEST = 0.999 * 2.0**63
"""An estimate in float32 that is below this fits in int64."""


def operate(name: str, *given: Any) -> Tensor:
    """As `arithmetic.ufunc`, which it is unless the operands are all numbers, or the exponent is one."""
    if not all(is_python_number(x) or x.was_number for x in given):
        result = ufunc(name, *given)
        may_be_fraction = name == "power" and result.dtype.kind == "i" and getattr(given[1], "was_number", False)
        return _checked(result, given[1] >= 0) if may_be_fraction else result
    if name not in _KEEP_BOOLS:  # True + True is 2
        given = tuple(x if is_python_number(x) or x.dtype != bool else _as(x, np.int64) for x in given)
    if len(given) == 1 or not all(map(_is_whole, given)):
        return ufunc(name, *given)

    graph = next(x.graph for x in given if not is_python_number(x))
    left, right = given
    if name == "power" and (right if is_python_number(right) else graph.example(right) or 0) < 0:
        return _fraction(left, right)
    result, conditions = ufunc(name, left, right), []
    if name in ("power", "left_shift", "right_shift") and not is_python_number(right):
        conditions.append(right >= 0)
    if name in ("divide", "floor_divide", "remainder"):
        conditions.append(right != 0)
    if name in ("multiply", "power", "left_shift"):
        a, b = (graph.tensor(_as(x, np.float32)).astype(np.float32) for x in given)
        estimate = a * b if name == "multiply" else a**b if name == "power" else a * 2.0**b
        conditions.append(~(abs(estimate) >= _LARGEST))  # 0 << 200 is estimated as NaN
    for condition in conditions:
        result = result if condition is True else _checked(result, graph.tensor(condition))
    return result


def _is_whole(x: Any) -> bool:
    return isinstance(x, int) if is_python_number(x) else x.dtype.kind in "biu"


def _as(x: Any, dtype: Any) -> Any:
    """A number still, in this dtype. One that is known while tracing becomes a float."""
    if is_python_number(x):
        return float(x)
    result = x.astype(dtype)
    result.was_number = True
    return result


def _fraction(base: Any, exponent: Any) -> Tensor:
    """A negative power of an integer is a float."""
    result: Tensor = _as(base, np.float64) ** _as(exponent, np.float64)
    return _checked(result, abs(result) < np.inf)


def _checked(x: Tensor, holds: Tensor) -> Tensor:
    """Kernels report nothing but an index out of range, so a call that fails the condition picks such an index."""
    if x.graph.example(holds) is False:
        raise IndexRangeError.of(NO_PYTHON_ANSWER, 1)
    index = (~holds.astype(bool)).astype(np.int64) * NO_PYTHON_ANSWER
    result = x.graph.add(Gather(0), [x[None], index[(None,) * (x.ndim + 1)]], (1, *x.shape), x.dtype)[0]
    result.was_number = x.was_number
    return result
