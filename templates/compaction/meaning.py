"""What argwhere and nonzero compute."""

from dataclasses import dataclass

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.workload import Operator


@dataclass(frozen=True)
class Positions(Operator):
    """The coordinates of the true elements in row-major order: (count, rank), or its transpose."""

    transposed: bool
    is_anchor = True
    copies_bits = True
    finds_count = True

    @property
    def name(self) -> str:
        return "nonzero" if self.transposed else "argwhere"

    def reference(self, *operands: Array) -> Array:
        positions = np.argwhere(operands[0]).astype(np.int64)
        return positions.T if self.transposed else positions


@dataclass(frozen=True)
class AsLength(Operator):
    """An empty array of (n, 0), for an int64 n. It makes a value into a length."""

    is_anchor = True
    copies_bits = True
    finds_count = True

    @property
    def name(self) -> str:
        return "as_length"

    def reference(self, *operands: Array) -> Array:
        return np.empty((max(int(operands[0]), 0), 0), np.int64)
