"""What contractions compute, and how far an answer may lie from that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.contraction.packing import pack, unpack
from tuner.templates.operators.tolerances import Summation, widened
from tuner.templates.operators.window import Windowed
from tuner.templates.operators.workload import EXTENT, Epilogue, Operator, Shape


@dataclass(frozen=True)
class Contraction(Operator):
    packed: int = field(metadata=EXTENT)  # if the second operand is in panels, the columns of each group; else 0
    is_anchor = True
    epilogue = Epilogue.ANY_ORDER

    def _products(self, x: Array, w: Array) -> Array:
        raise NotImplementedError

    def _terms(self, x: Shape) -> int:
        """How many products make an element."""
        raise NotImplementedError

    def admissible(self, position: int, data: Array) -> Array:
        """Where two panels overlap, they hold the same weights."""
        return pack(unpack(data, self.packed)) if self.packed and position == 1 else data

    def reference(self, *operands: Array) -> Array:
        return self._products(*map(widened, operands)).astype(operands[0].dtype)

    def summation(self, shapes: Sequence[Shape]) -> Summation:
        return Summation(self._products, terms := self._terms(shapes[0]), terms + 2)


@dataclass(frozen=True)
class Matmul(Contraction):
    """The second operand is one matrix, or has the batch axes of the first."""

    def _products(self, x: Array, w: Array) -> Array:
        return np.asarray(x @ (unpack(w, self.packed)[0] if self.packed else w))

    def _terms(self, x: Shape) -> int:
        return x[-1]


@dataclass(frozen=True)
class Conv(Contraction, Windowed):
    """Packed weights have the taps before the channels in their depth."""

    groups: int

    def arguments(self) -> str:
        return super().arguments() + f" group={self.groups}" * (self.groups > 1)

    def _terms(self, x: Shape) -> int:
        return x[1] // self.groups * math.prod(self.kernel)

    def _products(self, x: Array, w: Array) -> Array:
        groups, depth, window = self.groups, x.shape[1] // self.groups, self.window(x.shape)
        if self.packed:
            w = np.moveaxis(unpack(w, self.packed).reshape(groups, *self.kernel, depth, -1), (-1, -2), (1, 2))
        by_tap = np.moveaxis(w.reshape(groups, -1, depth, *self.kernel), (0, 1, 2), (-3, -2, -1))

        def products(tap: Shape, seen: Array) -> Array:
            total = np.ascontiguousarray(by_tap[tap]) @ seen.reshape(len(x), groups, depth, window.pixels)
            return np.asarray(total).reshape(len(x), -1, *window.results)

        return self.weighted(x, products)
