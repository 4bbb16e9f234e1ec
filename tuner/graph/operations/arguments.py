"""Checks on operators' non-tensor arguments."""

import operator
from collections.abc import Collection
from typing import Any

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError, not_one_of
from tuner.graph.spec import NUMBERS


def require_numbers(dtype: np.dtype[Any], name: str) -> np.dtype[Any]:
    if dtype not in NUMBERS:
        raise ArgumentTypeError(f"{name} has dtype {dtype}; this takes bool, integers and floats up to float64")
    return dtype


def known(value: Any, name: str) -> Any:
    """The value of a traced tensor, which must be known while tracing. Anything else is returned unchanged."""
    if not hasattr(value, "as_placeholder"):
        return value
    try:
        return np.asarray(value)[()]
    except ArgumentTypeError:
        advice = (
            "use a constant, give a jitted function integers or a tuple of them, "
            "or pass a model's input as an array, not a Spec"
        )
        raise ArgumentTypeError(f"{name} depends on an input, which has no value while tracing; {advice}") from None


def as_flag(value: object, name: str) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ArgumentTypeError(f"{name} is {value!r:.60}; pass True or False")
    return bool(value)


def require_one_of(value: object, name: str, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise not_one_of(name, value, choices)


def whole_numbers(values: Any, name: str) -> tuple[int, ...]:
    """A tuple of integers, from one number or a sequence of them."""
    values = known(values, name)
    listed = [known(each, name) for each in values] if np.iterable(values) else [values]
    try:
        return tuple(map(operator.index, listed))
    except TypeError:
        open_length = "; the length of an open axis is None, and cannot be used" * any(n is None for n in listed)
        raise ArgumentTypeError(f"{name} {values!r:.60} must be whole numbers, such as (2, 3){open_length}") from None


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


def broadcast(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ArgumentError(f"shapes do not broadcast: {listed}; from the right, lengths must match or be 1") from None
