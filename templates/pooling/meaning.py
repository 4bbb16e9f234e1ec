"""What pooling computes, and how far an answer may lie from that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.identities import neutral
from tuner.templates.operators.tolerances import Summation, widened
from tuner.templates.operators.window import Windowed
from tuner.templates.operators.workload import Shape


@dataclass(frozen=True)
class Pool(Windowed):
    """A sum may have weights, (kernel axes, channels), as its second operand. Padding changes no result."""

    kind: Literal["max", "sum"]

    def reference(self, *operands: Array) -> Array:
        x = operands[0]
        if self.kind == "sum":
            return self._sum(*operands).astype(x.dtype)
        return reduce(np.maximum, (seen for _, seen in self.seen(x, neutral("max", x.dtype))))

    def summation(self, shapes: Sequence[Shape]) -> Summation | None:
        return Summation(self._sum, taps := math.prod(self.kernel), taps + 2) if self.kind == "sum" else None

    def _sum(self, x: Array, weights: Array | None = None) -> Array:
        by_channel = (-1, *[1] * len(self.kernel))
        return self.weighted(
            widened(x), lambda tap, seen: seen if weights is None else seen * weights[tap].reshape(by_channel)
        )
