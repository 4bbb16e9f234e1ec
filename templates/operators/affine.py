"""Follows a kernel's loops back through views, as positions that move evenly with each loop."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tuner.templates.operators.workload import Shape

Box = tuple[range, ...]
"""Some of the iterations of each loop."""


class NotLinearError(Exception):
    """The loops jump about in a node. `split` is a loop, and the extent of an inner loop to cut from it, that helps."""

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
        """The same in this box, where a loop that has one iteration moves nothing."""
        moved = Linear(0, tuple(stride * (len(span) > 1) for stride, span in zip(self.strides, box, strict=True)))
        return moved._replace(offset=self.first(box) - moved.first(box))

    def from_corner(self, box: Box) -> "Linear":
        """For loops that count from the start of the box."""
        return Linear(self.first(box), self.strides)

    def split(self, loop: int, inner: int) -> "Linear":
        return Linear(self.offset, (*self.strides[:loop], self.strides[loop] * inner, *self.strides[loop:]))

    def between(self, start: int, stop: int, box: Box) -> Box | None:
        """The part of the box where the position is from `start` to before `stop`. One loop at most may move it."""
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
        """The position along each axis of a shape."""
        inner, moves = dense_strides(shape), [[0] * len(box) for _ in shape]
        for loop, (stride, span) in enumerate(zip(self.strides, box, strict=True)):
            if stride and len(span) > 1:
                axis = next(axis for axis, apart in enumerate(inner) if apart <= abs(stride))
                step, rest = divmod(stride, inner[axis])
                if rest:
                    raise NotLinearError
                if abs(step) * (len(span) - 1) >= shape[axis]:
                    turns, rest = divmod(shape[axis], abs(step))
                    raise NotLinearError(None if rest or len(span) % turns else (loop, turns))
                moves[axis][loop] = step
        coordinates = []
        for length, apart, steps in zip(shape, inner, moves, strict=True):
            first = self.first(box) // apart % length
            reaches = [step * (len(span) - 1) for step, span in zip(steps, box, strict=True)]
            if first + sum(min(n, 0) for n in reaches) < 0 or first + sum(max(n, 0) for n in reaches) >= length:
                raise NotLinearError
            coordinates.append(Linear(first - Linear(0, tuple(steps)).first(box), tuple(steps)))
        return coordinates

    def of(self, coordinates: Sequence["Linear"], loops: int) -> "Linear":
        """This position, with its own loops set to the coordinates."""
        terms = list(zip(self.strides, coordinates, strict=True))
        return Linear(
            self.offset + sum(stride * each.offset for stride, each in terms),
            tuple(sum(stride * each.strides[loop] for stride, each in terms) for loop in range(loops)),
        )

    def through(self, shape: Shape, view: "Linear", box: Box) -> "Linear":
        """From a position in a node of this shape, to one in what it is a view of."""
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
    """An operand as a view with this shape."""
    strides = tuple(stride * (length > 1) for stride, length in zip(dense_strides(operand), operand, strict=True))
    return Linear(0, (0,) * (len(shape) - len(operand)) + strides)
