"""Operators that depend on where an element is, or on indices that are data."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, count, select, shuffle
from tuner.backends.ir.grammar import I64, U64, Buffer, Const, Expr, Index
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import FAULT, Shape
from tuner.templates.operators.affine import AxisMap, Linear
from tuner.templates.operators.workload import EXTENT, Operator


@dataclass(frozen=True)
class Iota(Operator):
    """0, 1, 2 and so on, as int64."""

    length: Any = field(metadata=EXTENT)
    copies_bits = True

    def reference(self, *operands: Array) -> Array:
        return np.arange(self.length, dtype=np.int64)


@dataclass(frozen=True)
class Length(Operator):
    """A size expression as an int64, in a tensor of `rank` axes of length 1."""

    size: Any = field(metadata=EXTENT)
    rank: int

    copies_bits = True

    def reference(self, *operands: Array) -> Array:
        return np.full((1,) * self.rank, self.size, np.int64)


@dataclass(frozen=True)
class Concatenate(Operator):
    axis: int
    copies_bits = True

    def moved_operands(self, count: int) -> range:
        return range(count)

    def reference(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)


@dataclass(frozen=True)
class Gather(Operator):
    """The first operand, with its axes from `axis` on picked by the other operands, one axis each.

    The indices broadcast with each other. They also have the axes before and after those that they replace, so
    that each element of the result may have indices of its own.
    """

    axis: int
    copies_bits = True

    def moved_operands(self, count: int) -> range:
        return range(1)

    def index_limits(self, shapes: Sequence[Shape]) -> dict[int, int]:
        return dict(enumerate(shapes[0][self.axis : self.axis + len(shapes) - 1], 1))

    def view(self, data: Shape, indices: int, shape: Shape) -> Linear:
        """The position in the data where all indices are zero."""
        strides = AxisMap.broadcasting(data, data).linear.strides
        before, after = strides[: self.axis], strides[self.axis + indices :]
        return Linear(0, (*before, *[0] * (len(shape) - len(before) - len(after)), *after))

    def reference(self, *operands: Array) -> Array:
        x, *indices = operands
        end, rank = self.axis + len(indices), indices[0].ndim
        kept = np.indices((*x.shape[: self.axis], *[1] * (rank - x.ndim + len(indices)), *x.shape[end:]), sparse=True)
        picks = map(in_range, indices, x.shape[self.axis : end])
        return np.asarray(x[(*kept[: self.axis], *picks, *kept[rank - x.ndim + end :])])


def in_range(indices: Array, length: int) -> Array:
    """The NumPy equivalent of `checked_index`."""
    return np.where((indices >= -length) & (indices < length), indices.astype(np.int64) % max(length, 1), 0)


def checked_index(k: Builder, index: Expr, length: Index) -> Expr:
    """Wraps a negative index. An out-of-range index is reported in the fault buffer, and becomes 0."""
    given, limit = k.let(convert(index, I64)), k.let(convert(k.index(length), I64))
    position = k.let(select(given < 0, given + limit, given)) if index.type.kind == "i" else given
    outside = k.let(bitcast(position, U64) >= bitcast(limit, U64))
    with k.when(outside if index.type.lanes == 1 else count(outside) > 0):
        culprit = k.let(select(outside, given, 0))
        while (half := culprit.type.lanes // 2) > 0:
            low, high = (k.let(shuffle([culprit], range(first, first + half))) for first in (0, half))
            culprit = k.let(select(low.ne(0), low, high))
        for entry, value in enumerate((Const(I64, 1), culprit, limit)):
            k.store(Buffer(FAULT.name, I64), entry, value)
    return k.index(select(outside, 0, position))
