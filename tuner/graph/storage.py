"""Which tensors would share memory in NumPy, so that a write to one is seen through the others.

A storage holds one value. A view is a list of steps from that value: reading replays them, and writing undoes them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tuner.backends.ir.sizes.symbols import dims_of
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError
from tuner.graph.graph import Value
from tuner.graph.operations import splices, views
from tuner.templates.operators.views import Slice


class Sliced(NamedTuple):
    where: Slice

    def read(self, x: Value) -> Value:
        return splices.sliced(x, self.where)

    def written(self, x: Value, value: Value) -> Value:
        return splices.spliced(x, self.where, value)

    def strided(self, array: Any) -> Any:
        strides = [array.strides[source[0]] * source[1] if source else 0 for source in self.where.sources]
        return np.lib.stride_tricks.as_strided(array, self.where.shape, strides)


class Transposed(NamedTuple):
    axes: tuple[int, ...]

    def read(self, x: Value) -> Value:
        return views.transpose(x, self.axes)

    def written(self, x: Value, value: Value) -> Value:
        return views.transpose(value, tuple(np.argsort(self.axes).tolist()))

    def strided(self, array: Any) -> Any:
        return array.transpose(self.axes)


class Reshaped(NamedTuple):
    shape: Shape

    def read(self, x: Value) -> Value:
        return views.reshape(x, self.shape)

    def written(self, x: Value, value: Value) -> Value:
        return views.reshape(value, x.shape)

    def strided(self, array: Any) -> Any:
        return array.reshape(self.shape, copy=False)


class ReadOnly(NamedTuple):
    """A view that NumPy does not let one write to, such as a broadcast."""

    read: Callable[[Any], Any]

    def written(self, x: Value, value: Value) -> Value:
        raise ArgumentError("the target of a write is a read-only view, such as a broadcast; take a .copy() first")


Step: TypeAlias = Sliced | Transposed | Reshaped | ReadOnly


@dataclass(eq=False)
class Storage:
    whole: Value
    is_c_ordered: bool = True  # NumPy would lay it out in C order, given arguments in that order
    needs_c_order: bool = False  # a view was chosen over a copy on that assumption
    writes: int = 0
    rivals: list["Storage"] = field(default_factory=list)  # with itself: those that may or may not share its memory
    is_unknown: bool = False  # a rival has been written to

    def read(self, steps: Sequence[Step], whole: Value) -> list[Value]:
        """The value before each step, and after the last."""
        if self.is_unknown:
            raise ArgumentError(
                "a tensor is used after a write to another that may share its memory, such as the reshape of a "
                "transposed result, or a row at a traced index; take a .copy() of one of them first"
            )
        values = [whole]
        for step in steps:
            values.append(step.read(values[-1]))
        return values

    def write(self, steps: Sequence[Step], whole: Value, value: Value) -> None:
        for step, before in reversed(list(zip(steps, self.read(steps[:-1], whole), strict=False))):
            value = step.written(before, value)
        self.whole = Value(value.graph, value.number, value.dtype)
        for each in self.rivals or [self]:
            each.writes += 1
            each.is_unknown = each is not self

    def may_share(self, other: "Storage") -> None:
        """`other` is new."""
        self.rivals = other.rivals = self.rivals or [self]
        self.rivals.append(other)

    def is_reshaped_in_place(self, steps: Sequence[Step], shape: Shape, needs_contiguous: bool) -> bool | None:
        """Whether NumPy would give a view of this shape, or else a copy. None if that cannot be told."""
        if not self.is_c_ordered or any(isinstance(step, ReadOnly) for step in steps):
            return None
        if all(isinstance(step, Reshaped) for step in steps):
            return True
        shapes = [self.whole.shape, shape, *(step.where.shape for step in steps if isinstance(step, Sliced))]
        if dims_of(n for each in shapes for n in each):
            return None
        # NumPy decides from the strides alone, so this array needs no memory.
        strides = [int(np.prod(self.whole.shape[axis + 1 :])) for axis in range(self.whole.ndim)]
        array: Any = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.whole.shape, strides)
        try:
            for step in steps:
                array = step.strided(array)  # type: ignore[union-attr]
            return bool(array.flags.c_contiguous or not needs_contiguous) and Reshaped(shape).strided(array) is not None
        except ValueError:
            return False
