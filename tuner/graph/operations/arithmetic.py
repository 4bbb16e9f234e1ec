"""Adds elementwise nodes, with NumPy's type promotion."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.backends.ir.sizes.symbols import Size, Symbolic
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Graph, V, Value
from tuner.graph.operations.arguments import broadcast, require_numbers
from tuner.graph.spec import NUMBERS, is_python_number, number_as
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.indexed import Length
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.workload import Input

_MIRRORED = {"greater": "less", "greater_equal": "less_equal"}
_COMPARISONS = ("equal", "not_equal", "less", "less_equal")


def cast(x: V, to: DTypeLike) -> V:
    require_numbers(x.dtype, "x")
    to = np.dtype(to)
    return x if x.dtype == to else x.derived(Cast(NUMBERS[require_numbers(to, "the result")]), [x], x.shape, to)


def settled(operands: Sequence[Any], integers_too: bool = True) -> list[Any]:
    """Casts each input that was a Python number to the dtype of the other operand, as NumPy would cast the number."""
    beside = next((x.dtype for x in operands if not (is_python_number(x) or x.was_number)), None)

    def settle(x: Any) -> Any:
        if beside is None or is_python_number(x) or not x.was_number:
            return x
        # Each call can check that an input fits a narrower integer, but not that a computed value does.
        graph, number = x.origin
        op, narrows = graph.nodes[number].op, integers_too and beside.kind in "iu" and x.dtype.kind == "i"
        if narrows and isinstance(op, Input):
            graph.narrowed.append((number, beside))
            return cast(x, beside)
        if narrows and isinstance(op, Length):
            _require_fit(x.graph, op.size, beside)
            return cast(x, beside)
        return cast(x, beside) if beside.kind == "f" else x

    return [settle(x) for x in operands]


def _require_fit(graph: Graph, size: Size, dtype: np.dtype[Any]) -> None:
    limits = np.iinfo(dtype)
    for margin in (size - limits.min, limits.max - size) if dtype.itemsize < 8 else [size] * (dtype.kind == "u"):
        graph.require(margin, lambda: f"the number {size} does not fit in {dtype}; cast to a wider dtype first")


def first_value(operands: Sequence[Any]) -> Any:
    """The first operand that is not a Python number."""
    return next(x for x in operands if isinstance(x, Value))


def in_dtype(operands: Sequence[Any], dtype: np.dtype[Any]) -> list[Any]:
    first = first_value(operands)
    return [
        first.literal(number_as(x, dtype, "the number")) if is_python_number(x) else cast(x, dtype) for x in operands
    ]


def promoted(operands: Sequence[V | float]) -> list[V]:
    """The operands, cast to their common dtype under NumPy's promotion rules."""
    given = settled(operands)
    kinds = [x if is_python_number(x) else require_numbers(x.dtype, "an operand") for x in given]
    return in_dtype(given, np.result_type(*kinds))


def promotion_note(name: str, operands: Sequence[Any], dtype: np.dtype[Any]) -> str:
    """A note for `explain` if narrower data was promoted to float64, and otherwise an empty string."""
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


def ufunc(name: str, *given: V | Size | float) -> V:
    """Adds an elementwise operator. At least one operand must be a `Value`, not a Python number."""
    if name in _MIRRORED:
        name, given = _MIRRORED[name], given[::-1]
    first: V = first_value(given)
    given = tuple(first.literal(x) if isinstance(x, Symbolic) else x for x in given)
    compares = name in _COMPARISONS
    if name == "invert" and first.dtype == bool:
        name = "logical_not"
    # An integer that a tensor's dtype cannot hold is still compared with it, in a wider one.
    wider = [first.literal(x) if compares and type(x) is int and not fits(x, first.dtype) else x for x in given]
    operands = settled(wider, integers_too=not compares and name != "divide")
    try:
        *wanted, dtype = getattr(np, name, np.exp).resolve_dtypes((*map(_kind, operands), None))
    except TypeError:
        wanted = []
    if compares and set(wanted) == {np.dtype(np.int64), np.dtype(np.uint64)}:
        compared: V = _compare_signs(name, *operands)
        return compared
    if len(set(wanted)) != 1:
        raise ArgumentTypeError(f"{name} does not take {_described(operands)}; cast first")
    tensors: list[V] = in_dtype(operands, wanted[0])
    shape = broadcast(first.graph, **{side: x.shape for side, x in zip(("left", "right"), tensors, strict=False)})
    if name != "power" or (result := _small_power(*tensors)) is None:
        result = first.derived(Ufunc(name), tensors, shape, dtype, promotion_note(name, operands, wanted[0]))
    result.was_number = all(x.was_number for x in given if isinstance(x, Value))
    return result


def _compare_signs(name: str, left: V, right: V) -> V:
    """Compares a signed integer with a uint64. No dtype holds both, so negative numbers are handled separately."""
    negative = ufunc("less", left if left.dtype.kind == "i" else right, 0)
    unsigned = ufunc(name, cast(left, np.uint64), cast(right, np.uint64))
    if name == "not_equal" or (name != "equal" and left.dtype.kind == "i"):
        return ufunc("bitwise_or", unsigned, negative)
    return ufunc("bitwise_and", unsigned, ufunc("invert", negative))


def _small_power(x: V, y: V) -> V | None:
    """A cheaper form of `x ** y` for a few constant exponents, or None."""
    exponent = y.constant
    if exponent is not None and x.dtype.kind == "i" and (exponent < 0).any():
        raise ArgumentError("an integer cannot have a negative power; cast it to a float first")
    match None if exponent is None or exponent.size != 1 or y.ndim > x.ndim else exponent.item():
        case 2:
            return ufunc("multiply", x, x)
        case 3 if x.dtype != np.float16:
            return ufunc("multiply", ufunc("multiply", x, x), x)
        case 0.5:
            return ufunc("sqrt", x)
        case -1:
            return ufunc("divide", 1, x)
    return None
