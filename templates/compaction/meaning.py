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
