"""Assignment to a slice, as a concatenation of the new elements with the old ones around them.

A concatenation fuses, so `a[1:-1] = f(b)` is one kernel. Later writes and small reads go to its parts, so that filling
an array row by row does not copy it for each row.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tuner.backends.ir.sizes.functions import either
from tuner.backends.ir.sizes.symbols import Size, greatest
from tuner.graph.graph import V, Value
from tuner.graph.operations import views
from tuner.graph.operations.arithmetic import ufunc
from tuner.templates.operators.elementwise import Where
from tuner.templates.operators.indexed import Concatenate, Iota
from tuner.templates.operators.views import Slice


class _Span(NamedTuple):
    """The positions that a slice takes on one axis, in rising order."""

    start: Size
    taken: Size
    step: int = 1


def spliced(x: V, where: Slice, value: V) -> V:
    """`x`, with `value` in place of the elements that the slice takes."""
    if 0 in where.shape:
        return x
    spans, flips = [_Span(start, 1) for start in where.starts], [slice(None)] * x.ndim
    for source, count in zip(where.sources, where.shape, strict=True):
        if source:
            (axis, step), start = source, where.starts[source[0]]
            assert isinstance(step, int)
            spans[axis] = _Span(start if step > 0 else either(count, start + (count - 1) * step, 0), count, abs(step))
            flips[axis] = slice(None, None, -1 if step < 0 else None)
    value = views.reshape(value, tuple(span.taken for span in spans))
    return _spliced(x, spans, value if all(map(views.is_whole, flips)) else views.index(value, flips), 0)


def _spliced(x: V, spans: Sequence[_Span], value: V, axis: int) -> V:
    if axis == x.ndim:
        return value
    (start, count, step), length = spans[axis], x.shape[axis]
    reach = count if step == 1 else greatest((count - 1) * step + 1, 0)
    old = views.joined(list(_parts(x, axis, start, reach)), axis)
    if step == 1 or count == 1:
        middle = _spliced(old, spans, value, axis + 1)
    else:
        middle = _interleaved(old, _spliced(_cut(old, axis, _Span(0, count, step)), spans, value, axis + 1), axis, step)
    before, after = _parts(x, axis, 0, start), _parts(x, axis, start + reach, length - start - reach)
    return views.joined([*before, middle, *after], axis).with_shape(x.shape)


def _interleaved(old: V, new: V, axis: int, step: int) -> V:
    """Each `step`-th element along the axis is new."""
    outer, count, inner, reach = new.shape[:axis], new.shape[axis], new.shape[axis + 1 :], old.shape[axis]
    repeated = views.broadcast_to(views.expand_dims(new, [axis + 1]), (*outer, count, step, *inner))
    spread = _cut(views.reshape(repeated, (*outer, count * step, *inner)), axis, _Span(0, reach))
    positions = old.derived(Iota(reach), [], (reach,), np.dtype(np.int64))
    is_new = views.expand_dims(ufunc("equal", ufunc("remainder", positions, step), 0), range(1, 1 + len(inner)))
    return old.derived(Where(), [is_new, spread, old], old.shape, old.dtype)


def _cut(x: V, axis: int, span: _Span) -> V:
    """A slice of a plain slice is taken from the original, so that no chain of them grows."""
    if span == (0, x.shape[axis], 1):
        return x
    op, operands, *_ = x.graph.nodes[x.number]
    plain, starts = tuple((each, 1) for each in range(x.ndim)), [0] * x.ndim
    shape = (*x.shape[:axis], span.taken, *x.shape[axis + 1 :])
    if isinstance(op, Slice) and op.sources == plain and len(op.starts) == x.ndim:
        x, starts = _node(x, operands[0]), list(op.starts)
    starts[axis] += span.start
    return views.view(x, Slice((*plain[:axis], (axis, span.step), *plain[axis + 1 :]), tuple(starts), shape), shape)


def _node(like: V, number: int) -> V:
    return type(like)(like.graph, number, like.dtype)


def _joined_parts(x: V) -> Iterator[tuple[int, int, V]]:
    """If `x` is a concatenation of parts of fixed lengths: the axis, each part's first position, and the part."""
    op, operands, *_ = x.graph.nodes[x.number]
    if isinstance(op, Concatenate) and isinstance(x.shape[op.axis], int):
        first = 0
        for part in (_node(x, number) for number in operands):
            if not isinstance(part.shape[op.axis], int):
                return
            yield op.axis, first, part
            first += part.shape[op.axis]


def _parts(x: V, axis: int, start: Size, count: Size) -> Iterator[V]:
    """The pieces that make up this stretch of an axis."""
    parts = [(first, part) for along, first, part in _joined_parts(x) if along == axis]
    if not (isinstance(start, int) and isinstance(count, int) and parts and _end(*parts[-1], axis) == x.shape[axis]):
        yield from [_cut(x, axis, _Span(start, count))] if count != 0 else []
        return
    for first, part in parts:
        low, high = max(start, first), min(start + count, _end(first, part, axis))
        if low < high:
            yield from _parts(part, axis, low - first, high - low)


def _end(first: int, part: Value, axis: int) -> int:
    return int(first + part.shape[axis])


def sliced(x: V, where: Slice) -> V:
    """A slice of a value that has been written to. One that lies in a small part of it reads only that part."""
    for axis, first, part in _joined_parts(x):
        ends = [where.starts[axis]] * 2
        for source, count in zip(where.sources, where.shape, strict=True):
            ends[1] += (count - 1) * source[1] if source and source[0] == axis else 0
        is_inside = all(isinstance(end, int) and first <= end < _end(first, part, axis) for end in ends)
        if is_inside and (2 * part.shape[axis] <= x.shape[axis] or ends[0] == ends[1]):
            starts = (*where.starts[:axis], where.starts[axis] - first, *where.starts[axis + 1 :])
            return sliced(part, replace(where, starts=starts))
    return views.view(x, where, where.shape)
