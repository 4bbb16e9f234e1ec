"""Gives every open length of a program's inputs one `Dim`."""

from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

from tuner.backends.ir.sizes.functions import substituted
from tuner.backends.ir.sizes.symbols import Dim, Size, Symbolic, dims_of
from tuner.errors import ArgumentError, ArgumentTypeError, not_one_of
from tuner.graph.spec import Spec

Dims = Mapping[str, Any] | None
"""The option `dims`: for the name of an open length, its value, or the `Dim` that describes it."""


def with_dims(inputs: Sequence[Any], names: Sequence[str], dims: Dims = None) -> list[Any]:
    """The inputs, with their specs' open lengths named, merged by name, and replaced as `dims` says."""
    if dims is not None and not isinstance(dims, Mapping):
        raise ArgumentTypeError(f"dims is {dims!r:.60}; pass a dict such as {{'batch': 1}}")
    shapes = {
        position: [Dim(f"{name}[{axis}]") if n is None else n for axis, n in enumerate(value.shape)]
        for position, (value, name) in enumerate(zip(inputs, names, strict=True))
        if isinstance(value, Spec)
    }
    found = dims_of(n for shape in shapes.values() for n in shape)
    for name, value in (dims or {}).items():
        if not found:
            raise ArgumentError(f"dims has {name!r}, but the inputs have no open length; leave it out")
        if all(dim.name != name for dim in found):
            raise not_one_of("the dimension", name, list(dict.fromkeys(dim.name for dim in found)))
        if not (isinstance(value, Symbolic) or (isinstance(value, Integral) and not isinstance(value, bool))):
            raise ArgumentTypeError(f"dims has {name!r}: {value!r:.60}; pass a length or a tuner.Dim")
    replaced = {dim: _replacement(dim, dims[dim.name]) for dim in found if dims and dim.name in dims}
    shapes = {position: [substituted(n, replaced) for n in shape] for position, shape in shapes.items()}
    merged = _merged(dims_of(n for shape in shapes.values() for n in shape))
    specs = {n: Spec([substituted(each, merged) for each in shape], inputs[n].dtype) for n, shape in shapes.items()}
    return [specs.get(position, value) for position, value in enumerate(inputs)]


def _replacement(dim: Dim, value: Any) -> Size:
    if isinstance(value, Symbolic):
        return value
    if not dim.min <= value <= dim.bounds[1]:
        raise ArgumentError(f"dims has {dim.name!r}: {value}; pass a length {describe_range(dim)}")
    return int(value)


def describe_range(dim: Dim) -> str:
    return f"of at least {dim.min}" if dim.max is None else f"from {dim.min} to {dim.max}"


def _merged(dims: Sequence[Dim]) -> dict[Dim, Size]:
    """A bare name takes the description that the name has elsewhere."""
    described: dict[str, Dim] = {}
    for dim in dims:
        if dim != Dim(dim.name) and described.setdefault(dim.name, dim) != dim:
            raise ArgumentError(
                f"two Dims are named {dim.name!r}, with different min, max or typical; describe it once"
            )
    chosen = {dim: described.get(dim.name, dim) for dim in dims}
    return {dim: each.min if each.min == each.max else each for dim, each in chosen.items()}
