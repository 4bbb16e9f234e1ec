"""Adds elementwise nodes, with NumPy's type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.arguments import broadcast, require_numbers
from tuner.graph.spec import NUMBERS, is_python_number, number_as
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.workload import Input

if TYPE_CHECKING:
    from tuner.graph.tensor import Graph, Tensor

_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")


def operand(graph: Graph, value: object, name: str) -> Any:
    """A Python number stays as it is, since it has no dtype yet."""
    if value is None:
        raise ArgumentTypeError(f"{name} is None, as is the length of an open axis, or of the result of argwhere")
    return value if is_python_number(value) else graph.tensor(value, name)


def cast(x: Tensor, to: np.dtype[Any]) -> Tensor:
    require_numbers(x.dtype, "x")
    return x if x.dtype == to else x.graph.add(Cast(NUMBERS[require_numbers(to, "the result")]), [x], x.shape, to)


def settled(operands: Sequence[Any], integers_too: bool = True) -> list[Any]:
    """An input that was a Python number takes the dtype of the tensor beside it, as the number would."""
    beside = next((x.dtype for x in operands if not (is_python_number(x) or x.was_number)), None)

    def settle(x: Any) -> Any:
        if beside is None or is_python_number(x) or not x.was_number:
            return x
        # Only an input itself can be checked, on each call, to fit a narrower integer.
        is_input = isinstance(x.graph.nodes[x.number].op, Input)
        if integers_too and is_input and beside.kind in "iu" and x.dtype.kind == "i":
            x.graph.narrowed.append((x.number, beside))
            return x.astype(beside)
        return x.astype(beside) if beside.kind == "f" else x

    return [settle(x) for x in operands]


def in_dtype(graph: Graph, operands: Sequence[Any], dtype: np.dtype[Any]) -> list[Tensor]:
    return [
        graph.tensor(number_as(x, dtype, "the number")) if is_python_number(x) else x.astype(dtype) for x in operands
    ]


def promoted(graph: Graph, operands: Sequence[Any]) -> list[Tensor]:
    """All in the dtype that NumPy gives them together."""
    operands = settled(operands)
    kinds = [x if is_python_number(x) else require_numbers(x.dtype, "an operand") for x in operands]
    return in_dtype(graph, operands, np.result_type(*kinds))


def promotion_note(name: str, operands: Sequence[Any], dtype: np.dtype[Any]) -> str:
    """Says so if data that is narrower is computed on in float64."""
    tensors = [x for x in operands if not is_python_number(x)]
    if dtype != np.float64 or all(x.dtype == dtype or x.number in x.graph.nodes.fixed or x.was_number for x in tensors):
        return ""
    return f"{name} of {_described(operands)} was promoted to float64; cast the operands to float32 if that is enough"


def _described(operands: Sequence[Any]) -> str:
    return " and ".join(type(x).__name__ if is_python_number(x) else str(x.dtype) for x in operands)


def fits(number: int, dtype: np.dtype[Any]) -> bool:
    return dtype.kind not in "iu" or np.iinfo(dtype).min <= number <= np.iinfo(dtype).max


def _kind(x: Any) -> Any:
    """What `resolve_dtypes` takes for an operand."""
    if not is_python_number(x):
        return require_numbers(x.dtype, "an operand")
    return np.dtype(bool) if type(x) is bool else type(x)


def ufunc(name: str, *given: Any) -> Tensor:
    """The operands are tensors, one at least, and Python numbers."""
    if name in _MIRRORED:
        name, given = _MIRRORED[name], given[::-1]
    first: Tensor = next(x for x in given if not is_python_number(x))
    graph, compares = first.graph, name in _COMPARISONS
    if name == "invert" and first.dtype == bool:
        name = "logical_not"
    # An integer that a tensor's dtype cannot hold is still compared with it, in a wider one.
    wider = [graph.tensor(x) if compares and type(x) is int and not fits(x, first.dtype) else x for x in given]
    operands = settled(wider, integers_too=not compares)
    try:
        *wanted, dtype = getattr(np, name, np.exp).resolve_dtypes((*map(_kind, operands), None))
    except TypeError:
        wanted = []
    if compares and set(wanted) == {np.dtype(np.int64), np.dtype(np.uint64)}:
        return _compare_signs(name, *operands)
    if len(set(wanted)) != 1:
        raise ArgumentTypeError(f"{name} does not take {_described(operands)}; cast first")
    tensors = in_dtype(graph, operands, wanted[0])
    shape = broadcast(**{side: x.shape for side, x in zip(("left", "right"), tensors, strict=False)})
    if name == "power" and (result := _small_power(*tensors)) is not None:
        return result
    result = graph.add(Ufunc(name), tensors, shape, dtype, promotion_note(name, operands, wanted[0]))
    result.was_number = all(is_python_number(x) or x.was_number for x in given)
    return result


def _compare_signs(name: str, left: Tensor, right: Tensor) -> Tensor:
    """No dtype holds both a signed integer and a uint64, but a negative number is below any that is unsigned."""
    negative = (left if left.dtype.kind == "i" else right) < 0
    unsigned = ufunc(name, left.astype(np.uint64), right.astype(np.uint64))
    settles_true = name == "not_equal" or (name != "equal" and left.dtype.kind == "i")
    return unsigned | negative if settles_true else unsigned & ~negative


def _small_power(x: Tensor, y: Tensor) -> Tensor | None:
    """The constant exponents that have a cheaper form."""
    exponent = y.constant
    if exponent is not None and x.dtype.kind == "i" and (exponent < 0).any():
        raise ArgumentError("an integer cannot have a negative power; cast it to a float first")
    match None if exponent is None or exponent.size != 1 or y.ndim > x.ndim else exponent.item():
        case 2:
            return x * x
        case 3 if x.dtype != np.float16:
            return x * x * x
        case 0.5:
            return ufunc("sqrt", x)
        case -1:
            return 1 / x
    return None
