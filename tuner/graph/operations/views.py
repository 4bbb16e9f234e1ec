"""Adds the nodes that only choose and reorder elements: indexing, reshaping, broadcasting and joining."""

import math
from collections.abc import Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.functions import either, is_at_least, is_equal
from tuner.backends.ir.sizes.symbols import MAX_LENGTH, Size, Symbolic, greatest, least, same
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, IndexRangeError, OpenLengthError
from tuner.graph.graph import V, Value
from tuner.graph.lengths import as_length
from tuner.graph.operations.arguments import as_integers, as_sizes, require_broadcast, require_numbers
from tuner.graph.operations.arithmetic import cast, promoted, ufunc
from tuner.templates.operators.indexed import Concatenate
from tuner.templates.operators.views import Reshape, Slice, Transpose, View

_MOST_PARTS = 16


def view(x: V, op: View, shape: Shape) -> V:
    return x.derived(op, [x], shape, require_numbers(x.dtype, "x"))


def is_whole(part: slice) -> bool:
    return part.start is None and part.stop is None and part.step is None


def index(x: V, key: Sequence[Any]) -> V:
    """NumPy's basic indexing."""
    op = slice_of(x, key)
    return view(x, op, op.shape)


def slice_of(x: Value, key: Sequence[Any]) -> Slice:
    parts = list(key)
    ellipses = [position for position, part in enumerate(parts) if part is Ellipsis]
    spare = x.ndim - sum(part is not None and part is not Ellipsis for part in parts)
    if spare < 0 or len(ellipses) > 1:
        raise ArgumentError(f"index {key!r} has too many parts for a tensor of {x.ndim} axes")
    gap = ellipses[0] if ellipses else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spare

    starts: list[Size] = []
    sources: list[tuple[int, Size] | None] = []
    lengths: list[Size] = []
    for part in parts:
        axis = len(starts)
        if part is None:
            sources.append(None)
            lengths.append(1)
            continue
        length = x.shape[axis]
        if not isinstance(part, slice):
            starts.append(_position(x, part if isinstance(part, Symbolic) else int(part), length))
            continue
        start, count, step = _sliced(x, part, length)
        starts.append(start)
        sources.append((axis, step))
        lengths.append(count)
    return Slice(tuple(sources), tuple(starts), tuple(lengths))


def _position(x: Value, index: Size, length: Size) -> Size:
    if isinstance(index, int) and isinstance(length, int) and not -length <= index < length:
        raise IndexRangeError.of(index, length)
    for margin in (length - 1 - index, length + index):
        x.graph.require(margin, lambda: f"index {index} is out of range for an axis of length {length}", is_index=True)
    return either(is_at_least(index, 0), index, index + length)


def _sliced(x: Value, part: slice, length: Size) -> tuple[Size, Size, int]:
    """The first position, the number of positions, and the step."""
    try:
        start, stop = (n if n is None else as_integers([n], "a slice's end")[0] for n in (part.start, part.stop))
        step = range(0, 0, 1 if part.step is None else part.step).step
    except OpenLengthError:
        raise
    except (TypeError, ValueError):
        raise ArgumentError(f"the slice {part!r:.60} needs whole numbers, and a step that is not 0") from None
    if isinstance(start, Value) or isinstance(stop, Value):
        return _sliced_by_data(
            x, start, stop, step if abs(step) <= MAX_LENGTH else MAX_LENGTH * (step // abs(step)), length
        )
    if isinstance(length, int) and not (isinstance(start, Symbolic) or isinstance(stop, Symbolic)):
        chosen = range(length)[part]
        return max(chosen.start, 0), len(chosen), chosen.step if abs(chosen.step) <= max(length, 1) else 1
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(end: Size | None, default: Size) -> Size:
        if end is None or (isinstance(end, int) and abs(end) > MAX_LENGTH):  # exporters write "to the end" so
            return default if end is None else high if end > 0 else low
        return either(is_at_least(end, 0), least(end, high), greatest(end + length, low))

    first, last = (clamped(start, low), clamped(stop, high)) if step > 0 else (clamped(start, high), clamped(stop, low))
    span = greatest(last - first if step > 0 else first - last, 0)
    return (first, least(span, 1), 1) if abs(step) > MAX_LENGTH else (first, -(-span // abs(step)), step)


def _sliced_by_data(x: Value, start: Any, stop: Any, step: int, length: Size) -> tuple[Size, Size, int]:
    """Each call finds the first position and the count."""
    low, high = (0, length) if step > 0 else (-1, length - 1)

    def clamped(end: Any, default: Size) -> Value:
        if not isinstance(end, Value):
            end = x.literal(default if end is None else least(greatest(end, -length - 1), length))
        wrapped: Value = ufunc("add", end, ufunc("multiply", cast(ufunc("less", end, 0), np.int64), length))
        return ufunc("maximum", ufunc("minimum", wrapped, high), low)

    first, last = clamped(start, low if step > 0 else high), clamped(stop, high if step > 0 else -length - 1)
    span = ufunc("maximum", ufunc("negative", ufunc("floor_divide", ufunc("subtract", first, last), step)), 0)
    count, begin = (
        as_length(span, "the length of a slice", length),
        as_length(ufunc("maximum", first, 0), "the start of a slice", length),
    )
    for margin in (length - 1 - (reached := begin + (count - 1) * step), reached):
        x.graph.require(either(count, margin, 0), lambda: "a slice leaves its axis")  # only typical lengths can fail it
    return begin, count, step


def transpose(x: V, axes: tuple[int, ...] | None) -> V:
    order = tuple(reversed(range(x.ndim))) if axes is None else axes
    if len(order) != x.ndim:
        raise ArgumentError(f"axes {axes} must name each of the {x.ndim} axes of x once")
    return x if order == tuple(range(x.ndim)) else view(x, Transpose(order), tuple(x.shape[axis] for axis in order))


def as_new_shape(values: Any, name: str, size: Size) -> Shape:
    """As `as_sizes`, for a shape of `size` elements. An entry that depends on the data may be -1 too."""
    entries = as_integers(values, name)
    unknown, known = ([each for each in entries if isinstance(each, Value) == wanted] for wanted in (True, False))
    if unknown and not any(same(each, -1) for each in known):
        with tracing_user(None):
            others = reduce(partial(ufunc, "multiply"), unknown, -math.prod(known))
            missing = ufunc("floor_divide", size, ufunc("maximum", others, 1))

            def resolved(n: Value) -> Value:
                return ufunc("add", n, ufunc("multiply", ufunc("equal", n, -1), ufunc("add", missing, 1)))

            entries = [resolved(each) if isinstance(each, Value) else each for each in entries]
    return as_sizes(entries, name)


def reshape(x: V, shape: Shape) -> V:
    size, others = math.prod(x.shape), math.prod(n for n in shape if n != -1)
    result = tuple(size // (others or 1) if n == -1 else n for n in shape)

    def mismatch() -> str:
        return f"x of shape {x.shape} has {size} elements, which do not make shape {shape}"

    for margin in (bool(others) - shape.count(-1), *result, is_equal(math.prod(result), size) - 1):
        x.graph.require(margin, mismatch)
    return x if result == x.shape else view(x, Reshape(result), result)


def squeeze(x: V, given: tuple[int, ...] | None) -> V:
    """Without axes, the rank of the result would depend on the call if an open length were 1. So that is an error."""
    axes = tuple(axis for axis, n in enumerate(x.shape) if n == 1) if given is None else given
    not_one = f"axes {axes} of shape {x.shape} are not all 1 long; name only axes that are"
    is_one = f"an open axis of {x.shape} is 1 long, so squeeze would give another rank; name the axes to drop"
    for axis, length in enumerate(x.shape):
        if axis in axes:
            x.graph.require(is_equal(length, 1) - 1, lambda: not_one)
        elif given is None:
            x.graph.require(-is_equal(length, 1), lambda: is_one)
    return index(x, [0 if axis in axes else slice(None) for axis in range(x.ndim)]) if axes else x


def expand_dims(x: V, axes: Sequence[int]) -> V:
    """Inserts axes of length 1. `axes` are non-negative positions in the result."""
    return index(x, [None if axis in axes else slice(None) for axis in range(x.ndim + len(axes))]) if axes else x


def broadcast_to(x: V, shape: Shape) -> V:
    added, given = len(shape) - x.ndim, x.shape

    def mismatch() -> str:
        return f"x of shape {given} does not broadcast to {shape}; from the right, lengths must match or be 1"

    for margin in (added, *shape):
        x.graph.require(margin, mismatch)
    for length, to in zip(given, shape[added:], strict=True):
        require_broadcast(x.graph, length, to, mismatch)
    x = x.stretched(shape)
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


def alike(parts: Sequence[V], but_axis: int | None, message: str) -> list[V]:
    """Requires that the parts have one shape, but for an axis, and gives them the same expressions for it.

    `message` has places for the first part's shape, another part's number, and that one's shape.
    """
    first, shape = parts[0], list(parts[0].shape)
    for number, part in enumerate(parts):
        mismatch = partial(message.format, first.shape, number, part.shape)
        first.graph.require(-abs(part.ndim - first.ndim), mismatch)
        for axis, pair in enumerate(zip(shape, part.shape, strict=True)):
            if axis != but_axis and pair[0] != pair[1]:
                shape[axis] = first.graph.common_length(pair, mismatch)
    return [x.with_shape(tuple(x.shape[a] if a == but_axis else n for a, n in enumerate(shape))) for x in parts]


def stack(*given: Any) -> Any:
    """Stacks tensors. The arguments are the parts, followed by the new axis."""
    *parts, axis = given
    parts = alike(parts, None, "array 0 has shape {} and array {} has {}; stack needs one shape")
    return joined([expand_dims(part, [axis]) for part in promoted(parts)], axis)


def zeros(like: V, shape: Shape, dtype: np.dtype[Any]) -> V:
    return broadcast_to(like.literal(np.zeros((), dtype)), shape)
