"""What pooling computes, and its error bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.identities import neutral
from tuner.templates.operators.tolerances import Summation, widened
from tuner.templates.operators.window import Windowed


@dataclass(frozen=True)
class Pool(Windowed):
    """Max or sum pooling. Padding never affects the result."""

    kind: Literal["max", "sum"]

    def reference(self, *operands: Array) -> Array:
        (x,) = operands
        if self.kind == "sum":
            return self._sum(x).astype(x.dtype)
        return reduce(np.maximum, (seen for _, seen in self.seen(x, neutral("max", x.dtype))))

    def summation(self, shapes: Sequence[Shape]) -> Summation | None:
        return Summation(self._sum, taps := math.prod(self.kernel), taps + 2) if self.kind == "sum" else None

    def _sum(self, x: Array) -> Array:
        return self.weighted(widened(x), lambda _, seen: seen)
