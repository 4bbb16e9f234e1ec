"""What pooling computes, and how far an answer may lie from that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np

from tuner.backends.device import Array
from tuner.backends.ir import Expr, Type
from tuner.templates.lowering.microkernel.sums import multiply_add
from tuner.templates.reduction.folds import combined, neutral, nothing
from tuner.templates.rounding import Summation, widened
from tuner.templates.window import Windowed
from tuner.templates.workload import Shape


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

    def start(self, of: Type) -> Expr:
        return nothing(self.kind, of)

    def step(self, total: Expr, value: Expr, weight: Expr | None, has_fma: bool) -> Expr:
        return combined(self.kind, total, value) if weight is None else multiply_add(value, weight, total, has_fma)
