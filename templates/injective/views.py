"""Operators that only choose and reorder elements. They cost nothing: fusion turns them into strides."""

from dataclasses import dataclass, field

import numpy as np

from tuner.backends.device import Array
from tuner.templates.workload import EXTENT, Operator, Shape

Sources = tuple[tuple[int, int] | None, ...]
"""For each axis of a view, the operand's axis that it runs along and the step, or None for a new axis."""


@dataclass(frozen=True)
class View(Operator):
    copies_bits = True

    def layout(self, rank: int) -> tuple[Shape, Sources]:
        """The operand's element that comes first, and where each axis goes from there."""
        raise NotImplementedError


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return "copy" if self.axes == tuple(sorted(self.axes)) else "transpose"

    def layout(self, rank: int) -> tuple[Shape, Sources]:
        return (0,) * rank, tuple((axis, 1) for axis in self.axes)

    def reference(self, *operands: Array) -> Array:
        return operands[0].transpose(self.axes)


@dataclass(frozen=True)
class Slice(View):
    """NumPy's basic indexing."""

    sources: Sources
    starts: Shape = field(metadata=EXTENT)
    shape: Shape = field(metadata=EXTENT)

    def layout(self, rank: int) -> tuple[Shape, Sources]:
        return self.starts, self.sources

    def reference(self, *operands: Array) -> Array:
        index: list[int | Array] = list(self.starts)
        for source, positions in zip(self.sources, np.indices(self.shape, sparse=True), strict=True):
            if source:
                index[source[0]] += positions * source[1]
        return np.reshape(operands[0][tuple(index)], self.shape)
