"""Checks on operators' non-tensor arguments."""

import math
import operator
from collections.abc import Callable, Collection
from itertools import zip_longest
from numbers import Real
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.functions import broadcast_length, is_equal
from tuner.backends.ir.sizes.symbols import Size, Symbolic
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError, not_one_of
from tuner.graph.graph import Graph, Value
from tuner.graph.lengths import as_length, elements_of
from tuner.graph.spec import NUMBERS


def require_numbers(dtype: np.dtype[Any], name: str) -> np.dtype[Any]:
    if dtype not in NUMBERS:
        raise ArgumentTypeError(f"{name} has dtype {dtype}; this takes bool, integers and floats up to float64")
    return dtype


def known(value: Any, name: str) -> Any:
    """The value of a traced tensor, which must be known while tracing. Anything else is returned unchanged.

    The result of shape arithmetic is an array of objects, some of which are size expressions.
    """
    if not isinstance(value, Value):
        return value
    if value.number in value.graph.sizes and value.dtype.kind != "f":
        return value.graph.sizes[value.number][()]
    try:
        return np.asarray(value)[()]
    except ArgumentTypeError:
        advice = (
            "use a constant, give a jitted function integers or a tuple of them, "
            "pass a model's input as an array, not a Spec, or fix an open length with dims"
        )
        raise ArgumentTypeError(f"{name} depends on an input, which has no value while tracing; {advice}") from None


def as_flag(value: object, name: str) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} is {value!r:.60}; pass True or False")
    return bool(value)


def as_real(value: object, name: str) -> float:
    if not isinstance(value, Real) or not math.isfinite(value):
        raise ArgumentTypeError(f"{name} is {value!r:.60}; pass a finite number")
    return float(value)


def at_least(lowest: int, value: object, name: str) -> int:
    if (number := whole_number(value, name)) < lowest:
        raise ArgumentError(f"{name} is {number}; pass {lowest} or more")
    return number


def require_one_of(value: object, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise not_one_of(name, value, choices)


def as_sizes(values: Any, name: str) -> Shape:
    """A tuple of integers and size expressions, from one number or a sequence of them. A tensor holds lengths."""
    return tuple(as_length(each, name) for each in as_integers(values, name))


def as_integers(values: Any, name: str) -> list[Any]:
    """As `as_sizes`, but an entry that depends on the data stays a scalar tensor, which may be negative."""
    if isinstance(values, Value):
        return elements_of(values, name)
    listed = [_one_element(x, name) for x in (values if np.iterable(values) else [values])]
    try:
        return [n if isinstance(n, Symbolic | Value) else operator.index(n) for n in listed]
    except TypeError:
        raise ArgumentTypeError(f"{name} {values!r:.60} must be whole numbers, such as (2, 3)") from None


def _one_element(value: Any, name: str) -> Any:
    if not isinstance(value, Value):
        return value
    if value.ndim:
        raise ArgumentTypeError(f"{name} has an entry of shape {value.shape}; pass whole numbers, such as (2, 3)")
    return elements_of(value, name)[0]


def whole_numbers(values: Any, name: str) -> tuple[int, ...]:
    """As `as_sizes`, for numbers that must be known while tracing."""
    values = known(values, name)
    return fixed_lengths(
        as_sizes([known(x, name) for x in values] if isinstance(values, list | tuple) else values, name), name
    )


def fixed_lengths(sizes: Shape, name: str) -> Shape:
    for size in sizes:
        if isinstance(size, Symbolic):
            size.refuse(f"{name} {sizes}")
    return sizes


def as_size(value: Any, name: str, most: Size | None = None) -> Size:
    """One length. If it depends on the data, each call checks that it is at most `most`."""
    if isinstance(value, Value):
        return as_length(_one_element(value, name), name, most)
    return value if isinstance(value, Symbolic) else whole_number(value, name)


def whole_number(value: Any, name: str) -> int:
    try:
        return operator.index(known(value, name))
    except ArgumentTypeError:
        raise
    except TypeError:
        raise ArgumentTypeError(f"{name} is {value!r:.60}; pass one whole number") from None


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """Checks that the axes are distinct and in range, and makes negative ones positive."""
    given = whole_numbers(axes, "axes")
    if any(not -rank <= axis < rank for axis in given):
        raise ArgumentError(f"axes {given} are out of range; x has {rank} axes, so use {-rank} to {rank - 1}")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) < len(result):
        raise ArgumentError(f"axes {given} repeat an axis; name each one once")
    return result


def as_axis(axis: Any, rank: int) -> int:
    return as_axes(whole_number(axis, "axis"), rank)[0]


def broadcast(graph: Graph, /, **shapes: Shape) -> Shape:
    """The shape that these broadcast to."""

    def mismatch() -> str:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        return f"shapes do not broadcast: {listed}; from the right, lengths must match or be 1"

    result = []
    for lengths in zip_longest(*map(reversed, shapes.values()), fillvalue=1):
        own = [n for n in dict.fromkeys(lengths) if n != 1] or [1]
        result.append(own[0] if len(own) == 1 else broadcast_length(*own))
        for n in own if len(own) > 1 else ():
            require_broadcast(graph, n, result[-1], mismatch)
    return tuple(reversed(result))


def require_broadcast(graph: Graph, length: Size, to: Size, message: Callable[[], str]) -> None:
    graph.require(is_equal(length, 1) + is_equal(length, to) - 1, message)
