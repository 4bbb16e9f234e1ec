"""Tracks positions through views, as affine functions of a kernel's loop counters."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tuner.templates.operators.workload import Shape

Box = tuple[range, ...]
"""A range of iterations for each loop."""


class NotLinearError(Exception):
    """A position is not linear in the loops. If set, `split` is a (loop, inner extent) split that would help."""

    def __init__(self, split: tuple[int, int] | None = None) -> None:
        self.split = split


def dense_strides(shape: Sequence[int]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Linear(NamedTuple):
    """A position: the offset, plus each loop's counter times its stride. A node's elements count in row-major order."""

    offset: int
    strides: Shape

    def first(self, box: Box) -> int:
        return self.offset + sum(stride * span.start for stride, span in zip(self.strides, box, strict=True))

    def within(self, box: Box) -> "Linear":
        """The equivalent position within the box, with stride 0 for each loop that has one iteration."""
        moved = Linear(0, tuple(stride * (len(span) > 1) for stride, span in zip(self.strides, box, strict=True)))
        return moved._replace(offset=self.first(box) - moved.first(box))

    def from_corner(self, box: Box) -> "Linear":
        """The same position, for loop counters that start at the box's corner."""
        return Linear(self.first(box), self.strides)

    def split(self, loop: int, inner: int) -> "Linear":
        return Linear(self.offset, (*self.strides[:loop], self.strides[loop] * inner, *self.strides[loop:]))

    def between(self, start: int, stop: int, box: Box) -> Box | None:
        """The part of the box where start <= position < stop. The position may depend on at most one loop."""
        moving = [loop for loop, stride in enumerate(self.strides) if stride]
        if not moving:
            return box if start <= self.offset < stop else None
        if len(moving) > 1:
            raise NotLinearError
        loop, stride = moving[0], self.strides[moving[0]]
        near, far = (start, stop - 1) if stride > 0 else (stop - 1, start)
        low, high = -((self.offset - near) // stride), (far - self.offset) // stride
        span = range(max(low, box[loop].start), min(high + 1, box[loop].stop))
        return (*box[:loop], span, *box[loop + 1 :]) if span else None

    def coordinates(self, shape: Sequence[int], box: Box) -> list["Linear"]:
        """Splits the flat position into a coordinate for each axis of a shape."""
        inner, moves = dense_strides(shape), [[0] * len(box) for _ in shape]
        for loop, (stride, span) in enumerate(zip(self.strides, box, strict=True)):
            if stride and len(span) > 1:
                axis = next(axis for axis, axis_stride in enumerate(inner) if axis_stride <= abs(stride))
                step, rest = divmod(stride, inner[axis])
                if rest:
                    raise NotLinearError
                if abs(step) * (len(span) - 1) >= shape[axis]:
                    inner_extent, rest = divmod(shape[axis], abs(step))
                    raise NotLinearError(None if rest or len(span) % inner_extent else (loop, inner_extent))
                moves[axis][loop] = step
        coordinates = []
        for length, axis_stride, steps in zip(shape, inner, moves, strict=True):
            first = self.first(box) // axis_stride % length
            reaches = [step * (len(span) - 1) for step, span in zip(steps, box, strict=True)]
            if first + sum(min(n, 0) for n in reaches) < 0 or first + sum(max(n, 0) for n in reaches) >= length:
                raise NotLinearError
            coordinates.append(Linear(first - Linear(0, tuple(steps)).first(box), tuple(steps)))
        return coordinates

    def of(self, coordinates: Sequence["Linear"], loops: int) -> "Linear":
        """Substitutes the coordinates for this position's loop counters."""
        terms = list(zip(self.strides, coordinates, strict=True))
        return Linear(
            self.offset + sum(stride * each.offset for stride, each in terms),
            tuple(sum(stride * each.strides[loop] for stride, each in terms) for loop in range(loops)),
        )

    def through(self, shape: Shape, view: "Linear", box: Box) -> "Linear":
        """Maps a position in a view of this shape to the position in the view's operand."""
        lengths: list[int] = []
        strides: list[int] = []
        for length, stride in zip(shape, view.strides, strict=True):
            if lengths and strides[-1] == stride * length:
                lengths[-1], strides[-1] = lengths[-1] * length, stride
            elif length > 1:
                lengths.append(length)
                strides.append(stride)
        coordinates = [self] if len(lengths) == 1 else self.coordinates(lengths, box) if lengths else []
        return Linear(view.offset, tuple(strides)).of(coordinates, len(box))


def broadcasting(operand: Shape, shape: Shape) -> Linear:
    """The view that broadcasts an operand to this shape."""
    strides = tuple(stride * (length > 1) for stride, length in zip(dense_strides(operand), operand, strict=True))
    return Linear(0, (0,) * (len(shape) - len(operand)) + strides)
