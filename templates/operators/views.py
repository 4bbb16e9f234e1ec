"""Operators that only choose and reorder elements. They cost nothing: fusion turns them into strides."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.affine import AxisMap, Linear, Sources, dense_strides
from tuner.templates.operators.workload import EXTENT, Operator


@dataclass(frozen=True)
class View(Operator):
    copies_bits = True

    def axis_map(self, operand: Shape) -> AxisMap:
        raise NotImplementedError

    def view(self, operand: Shape) -> Linear:
        """The position in the operand, with a loop for each axis of the result."""
        return self.axis_map(operand).linear

    def moved_operands(self, count: int) -> range:
        return range(1)


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return "copy" if self.axes == tuple(sorted(self.axes)) else "transpose"

    def axis_map(self, operand: Shape) -> AxisMap:
        return AxisMap(operand, (0,) * len(operand), tuple((axis, 1) for axis in self.axes))

    def reference(self, *operands: Array) -> Array:
        return operands[0].transpose(self.axes)


@dataclass(frozen=True)
class Slice(View):
    """NumPy's basic indexing, broadcasting, and sliding windows, in which two axes run along one of the operand."""

    sources: Sources
    starts: Shape = field(metadata=EXTENT)
    shape: Shape = field(metadata=EXTENT)

    def axis_map(self, operand: Shape) -> AxisMap:
        return AxisMap(operand, self.starts, self.sources)

    def reference(self, *operands: Array) -> Array:
        if 0 in self.shape:
            return np.empty(self.shape, operands[0].dtype)
        index: list[Any] = list(self.starts)
        positions: Array
        for source, positions in zip(self.sources, np.indices(self.shape, sparse=True), strict=True):
            if source:
                index[source[0]] = index[source[0]] + positions * source[1]
        return np.broadcast_to(operands[0][tuple(index)], self.shape)


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape = field(metadata=EXTENT)

    def view(self, operand: Shape) -> Linear:
        return Linear(0, dense_strides(self.shape))

    def reference(self, *operands: Array) -> Array:
        return operands[0].reshape(self.shape)
