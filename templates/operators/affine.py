"""Tracks positions through views, as affine functions of a kernel's loop counters."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tuner.backends.ir.sizes.symbols import Size, decide, exact_quotient, greatest, is_nonnegative, least
from tuner.backends.runtime.plan import Shape


class Range(NamedTuple):
    start: Size
    length: Size
    step: Size = 1

    @property
    def stop(self) -> Size:
        return self.start + self.length * self.step


Box = tuple[Range, ...]
"""A range of iterations for each loop."""
Sources = tuple[tuple[int, Size] | None, ...]
"""For each axis of a view, the operand's axis and the step along it, or None where the axis is broadcast."""


class NotLinearError(Exception):
    """A position is not linear in the loops. If set, `split` is a (loop, inner extent) split that would help."""

    def __init__(self, split: tuple[int, Size] | None = None) -> None:
        self.split = split


def whole_box(shape: Shape) -> Box:
    return tuple(Range(0, n) for n in shape)


def dense_strides(shape: Sequence[Size]) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


class Linear(NamedTuple):
    """A position: the offset, plus each loop's counter times its stride. A node's elements count in row-major order."""

    offset: Size
    strides: Shape

    def first(self, box: Box) -> Size:
        return self.offset + sum(stride * span.start for stride, span in zip(self.strides, box, strict=True))

    def within(self, box: Box) -> "Linear":
        """The equivalent position within the box, with stride 0 for each loop that has one iteration."""
        moved = Linear(0, tuple(0 if span.length == 1 else n for n, span in zip(self.strides, box, strict=True)))
        return moved._replace(offset=self.first(box) - moved.first(box))

    def from_corner(self, box: Box) -> "Linear":
        """The same position, for loop counters that start at the box's corner."""
        return Linear(self.first(box), self.strides)

    def split(self, loop: int, inner: Size) -> "Linear":
        return Linear(self.offset, (*self.strides[:loop], self.strides[loop] * inner, *self.strides[loop:]))

    def between(self, start: Size, stop: Size, box: Box) -> Box | None:
        """The part of the box where start <= position < stop may hold. The position may depend on at most one loop."""
        moving = [loop for loop, stride in enumerate(self.strides) if stride]
        if not moving:
            return None if False in (decide(self.offset - start), decide(stop - 1 - self.offset)) else box
        loop, stride = moving[0], self.strides[moving[0]]
        if len(moving) > 1 or not isinstance(stride, int):
            raise NotLinearError
        near, far = (start, stop - 1) if stride > 0 else (stop - 1, start)
        low = greatest(-((self.offset - near) // stride), box[loop].start)
        length = least((far - self.offset) // stride + 1, box[loop].stop) - low
        return None if is_nonnegative(-length) else (*box[:loop], Range(low, length), *box[loop + 1 :])

    def coordinates(self, shape: Shape, box: Box) -> list["Linear"]:
        """Splits the flat position into a coordinate for each axis of a shape."""
        inner, moves = dense_strides(shape), [list[Size]([0] * len(box)) for _ in shape]
        for loop, (stride, span) in enumerate(zip(self.strides, box, strict=True)):
            if stride and span.length != 1:
                steps = ((axis, exact_quotient(stride, each)) for axis, each in enumerate(inner))
                axis, step = next((axis, step) for axis, step in steps if step is not None)
                if axis and not is_nonnegative(shape[axis] - 1 - abs(step) * (span.length - 1)):
                    extent = exact_quotient(shape[axis], abs(step))
                    divides = extent is not None and exact_quotient(span.length, extent) not in (None, 1)
                    raise NotLinearError((loop, extent) if divides and extent else None)
                moves[axis][loop] = step
        coordinates = []
        for axis, (length, axis_stride, moved) in enumerate(zip(shape, inner, moves, strict=True)):
            first = self.first(box) // axis_stride
            if axis:  # the position lies in the tensor, so the outermost coordinate is in range if the others are
                first %= length
                reaches = [(step, span.length - 1) for step, span in zip(moved, box, strict=True) if step]
                lowest = first + sum(least(step, 0) * n for step, n in reaches)
                highest = first + sum(greatest(step, 0) * n for step, n in reaches)
                if reaches and not (is_nonnegative(lowest) and is_nonnegative(length - 1 - highest)):
                    raise NotLinearError
            coordinates.append(Linear(first - Linear(0, tuple(moved)).first(box), tuple(moved)))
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
        lengths: list[Size] = []
        strides: list[Size] = []
        for length, stride in zip(shape, view.strides, strict=True):
            if lengths and strides[-1] == stride * length:
                lengths[-1], strides[-1] = lengths[-1] * length, stride
            elif length not in (0, 1):
                lengths.append(length)
                strides.append(stride)
        coordinates = [self] if len(lengths) == 1 else self.coordinates(tuple(lengths), box) if lengths else []
        return Linear(view.offset, tuple(strides)).of(coordinates, len(box))


class AxisMap(NamedTuple):
    """A view in which each axis runs along at most one axis of the operand."""

    operand: Shape
    starts: Shape
    sources: Sources

    @classmethod
    def broadcasting(cls, operand: Shape, shape: Shape) -> "AxisMap":
        own = (None if length == 1 else (axis, 1) for axis, length in enumerate(operand))
        return cls(operand, (0,) * len(operand), (*[None] * (len(shape) - len(operand)), *own))

    @property
    def linear(self) -> Linear:
        """The position in the operand, with a loop for each axis of the view."""
        strides = dense_strides(self.operand)
        offset = sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
        return Linear(offset, tuple(strides[source[0]] * source[1] if source else 0 for source in self.sources))


class Position(NamedTuple):
    """A position in a node, with its coordinates where those are known.

    With open lengths, a flat position often cannot be split into coordinates again, so they are carried along.
    """

    flat: Linear
    coordinates: tuple[Linear, ...] | None = None

    @classmethod
    def of(cls, coordinates: Sequence[Linear], shape: Shape, loops: int) -> "Position":
        return cls(Linear(0, dense_strides(shape)).of(coordinates, loops), tuple(coordinates))

    @classmethod
    def everywhere(cls, shape: Shape, with_coordinates: bool) -> "Position":
        """The position with a loop for each axis."""
        axes = range(len(shape))
        units = tuple(Linear(0, tuple(int(loop == axis) for loop in axes)) for axis in axes if with_coordinates)
        return cls(Linear(0, dense_strides(shape)), units if with_coordinates else None)

    def mapped(self, change: Callable[[Linear], Linear]) -> "Position":
        return Position(change(self.flat), self.coordinates and tuple(map(change, self.coordinates)))

    def split_into(self, shape: Shape, box: Box) -> Sequence[Linear]:
        return self.flat.coordinates(shape, box) if self.coordinates is None else self.coordinates

    def through(self, shape: Shape, view: Linear, box: Box) -> Linear:
        """See `Linear.through`."""
        return self.flat.through(shape, view, box) if self.coordinates is None else view.of(self.coordinates, len(box))

    def viewed(self, shape: Shape, view: AxisMap, box: Box) -> "Position":
        """Maps a position in a view of this shape to the position in the view's operand."""
        if self.coordinates is None:
            return Position(self.flat.through(shape, view.linear, box))
        steps = (
            Linear(start, tuple(source[1] if source and source[0] == axis else 0 for source in view.sources))
            for axis, start in enumerate(view.starts)
        )
        return Position.of([each.of(self.coordinates, len(box)) for each in steps], view.operand, len(box))

    def reshaped(self, shape: Shape, operand: Shape, box: Box) -> "Position":
        """The same element of a tensor of another shape. Axes are matched in groups that have equal products."""
        if self.coordinates is None or 0 in shape:
            return Position(self.flat)
        ours, theirs = ([axis for axis, n in enumerate(each) if n != 1] for each in (shape, operand))
        found = [Linear(0, (0,) * len(box))] * len(operand)
        while ours and theirs:
            left, right = [ours.pop(0)], [theirs.pop(0)]
            while (a := math.prod(shape[n] for n in left)) != (b := math.prod(operand[n] for n in right)):
                group, waiting = (left, ours) if ours and exact_quotient(a, b) is None else (right, theirs)
                if not waiting:
                    return Position(self.flat)
                group.append(waiting.pop(0))
            flat = Position.of([self.coordinates[n] for n in left], tuple(shape[n] for n in left), len(box)).flat
            try:
                for axis, each in zip(right, flat.coordinates(tuple(operand[n] for n in right), box), strict=True):
                    found[axis] = each
            except NotLinearError:
                return Position(self.flat)
        return Position(self.flat, None if ours or theirs else tuple(found))
