"""Adds the nodes that only choose and reorder elements: indexing, reshaping, broadcasting and joining."""

import math
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError, IndexRangeError
from tuner.graph.graph import V
from tuner.graph.operations.arguments import as_axes, require_numbers
from tuner.graph.operations.arithmetic import promoted
from tuner.templates.operators.indexed import Concatenate
from tuner.templates.operators.views import Reshape, Slice, Transpose, View
from tuner.templates.operators.workload import Shape

_MOST_PARTS = 16


def view(x: V, op: View, shape: Shape) -> V:
    return x.derived(op, [x], shape, require_numbers(x.dtype, "x"))


def basic_key(key: object) -> tuple[Any, ...]:
    parts = key if isinstance(key, tuple) else (key,)
    for part in parts:
        if isinstance(part, bool) or not (isinstance(part, slice | Integral) or part is None or part is Ellipsis):
            raise ArgumentTypeError(
                f"a traced tensor is indexed by integers, slices, ... and None, not {part!r:.60}; "
                "for indices use ops.take, and for a mask ops.gather_nd(x, ops.argwhere(mask))"
            )
    return parts


def index(x: V, key: Sequence[Any]) -> V:
    """NumPy's basic indexing."""
    parts = list(key)
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    spare = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise ArgumentError(f"index {key!r} has too many parts for a tensor of {x.ndim} axes")
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spare

    starts: list[int] = []
    sources: list[tuple[int, int] | None] = []
    lengths = []
    for part in parts:
        axis = len(starts)
        if part is None:
            sources.append(None)
            lengths.append(1)
            continue
        try:
            chosen = range(x.shape[axis])[part if isinstance(part, slice) else int(part)]
        except IndexError:
            raise IndexRangeError.of(int(part), x.shape[axis]) from None
        except (TypeError, ValueError):
            raise ArgumentError(f"the slice {part!r:.60} needs whole numbers, and a step that is not 0") from None
        starts.append(chosen if isinstance(chosen, int) else max(chosen.start, 0))
        if isinstance(chosen, range):
            sources.append((axis, chosen.step if abs(chosen.step) <= max(x.shape[axis], 1) else 1))
            lengths.append(len(chosen))
    return view(x, Slice(tuple(sources), tuple(starts), tuple(lengths)), tuple(lengths))


def transpose(x: V, axes: tuple[int, ...] | None) -> V:
    order = tuple(reversed(range(x.ndim))) if axes is None else axes
    if len(order) != x.ndim:
        raise ArgumentError(f"axes {axes} must name each of the {x.ndim} axes of x once")
    return x if order == tuple(range(x.ndim)) else view(x, Transpose(order), tuple(x.shape[axis] for axis in order))


def reshape(x: V, shape: Shape) -> V:
    size, others = math.prod(x.shape), math.prod(n for n in shape if n != -1)
    result = tuple(size // max(others, 1) if n == -1 else n for n in shape)
    if shape.count(-1) > (others > 0) or min(result, default=0) < 0 or math.prod(result) != size:
        raise ArgumentError(f"x of shape {x.shape} has {size} elements, which do not make shape {shape}")
    return x if result == x.shape else view(x, Reshape(result), result)


def squeezed_axes(shape: Sequence[int | None], axis: Any) -> tuple[int, ...]:
    return tuple(a for a, n in enumerate(shape) if n == 1) if axis is None else as_axes(axis, len(shape))


def squeeze(x: V, axes: tuple[int, ...]) -> V:
    if any(x.shape[axis] != 1 for axis in axes):
        raise ArgumentError(f"axes {axes} of shape {x.shape} are not all 1 long; name only axes that are")
    return index(x, [0 if axis in axes else slice(None) for axis in range(x.ndim)]) if axes else x


def expand_dims(x: V, axes: Sequence[int]) -> V:
    """Inserts axes of length 1. `axes` are non-negative positions in the result."""
    return index(x, [None if axis in axes else slice(None) for axis in range(x.ndim + len(axes))]) if axes else x


def broadcast_to(x: V, shape: Shape) -> V:
    added = len(shape) - x.ndim
    if (
        added < 0
        or min(shape, default=0) < 0
        or any(n not in (1, m) for n, m in zip(x.shape, shape[added:], strict=True))
    ):
        raise ArgumentError(
            f"x of shape {x.shape} does not broadcast to {shape}; from the right, lengths must match or be 1"
        )
    sources = [None] * added + [(axis, 1) if n == shape[added + axis] else None for axis, n in enumerate(x.shape)]
    return x if shape == x.shape else view(x, Slice(tuple(sources), (0,) * x.ndim, shape), shape)


def joined(parts: Sequence[V], axis: int) -> V:
    """Concatenates parts that have one dtype, and differ only along the axis."""
    first = parts[0]
    parts = [part for part in parts if part.shape[axis]] or [first]
    while len(parts) > _MOST_PARTS:
        parts = [joined(parts[start : start + _MOST_PARTS], axis) for start in range(0, len(parts), _MOST_PARTS)]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else first.derived(Concatenate(axis), parts, shape, first.dtype)


def stack(*given: Any) -> Any:
    """Stacks tensors. The arguments are the parts, followed by the new axis."""
    *parts, axis = given
    for number, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise ArgumentError(
                f"array 0 has shape {parts[0].shape} and array {number} has {part.shape}; stack needs one shape"
            )
    return joined([expand_dims(part, [axis]) for part in promoted(parts)], axis)


def zeros(like: V, shape: tuple[int, ...], dtype: np.dtype[Any]) -> V:
    return broadcast_to(like.literal(np.zeros((), dtype)), shape)
