"""Operators that only choose and reorder elements. They cost nothing: fusion turns them into strides."""

from dataclasses import dataclass, field

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.affine import Linear, dense_strides
from tuner.templates.operators.workload import EXTENT, Operator, Shape

Sources = tuple[tuple[int, int] | None, ...]
"""For each axis of a view, the operand's axis and the step along it, or None where the axis is broadcast."""


@dataclass(frozen=True)
class View(Operator):
    copies_bits = True

    def view(self, operand: Shape) -> Linear:
        """The position in the operand, with a loop for each axis of the result."""
        raise NotImplementedError

    def moved_operands(self, count: int) -> range:
        return range(1)


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return "copy" if self.axes == tuple(sorted(self.axes)) else "transpose"

    def view(self, operand: Shape) -> Linear:
        return Linear(0, tuple(dense_strides(operand)[axis] for axis in self.axes))

    def reference(self, *operands: Array) -> Array:
        return operands[0].transpose(self.axes)


@dataclass(frozen=True)
class Slice(View):
    """NumPy's basic indexing, and broadcasting."""

    sources: Sources
    starts: Shape = field(metadata=EXTENT)
    shape: Shape = field(metadata=EXTENT)

    def view(self, operand: Shape) -> Linear:
        strides = dense_strides(operand)
        offset = sum(start * stride for start, stride in zip(self.starts, strides, strict=True))
        return Linear(offset, tuple(strides[source[0]] * source[1] if source else 0 for source in self.sources))

    def reference(self, *operands: Array) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, operands[0].dtype)
        index: list[int | Array] = list(self.starts)
        for source, positions in zip(self.sources, np.indices(self.shape, sparse=True), strict=True):
            if source:
                index[source[0]] += positions * source[1]
        return np.broadcast_to(operands[0][tuple(index)], self.shape)


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape = field(metadata=EXTENT)

    def view(self, operand: Shape) -> Linear:
        return Linear(0, dense_strides(self.shape))

    def reference(self, *operands: Array) -> Array:
        return operands[0].reshape(self.shape)
