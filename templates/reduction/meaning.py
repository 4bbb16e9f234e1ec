"""What reductions compute, and how far an answer may lie from that."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tuner.backends.device import Array
from tuner.backends.expressions import convert, select, sqrt
from tuner.backends.ir import Expr
from tuner.templates.injective import functions
from tuner.templates.reduction.folds import Kind
from tuner.templates.reduction.sweep import Spot, Sweep, Values
from tuner.templates.rounding import (
    Bounds,
    Summation,
    around,
    finite_magnitudes,
    may_overflow,
    unbounded_where,
    widened,
)
from tuner.templates.workload import Operator, Shape

_ROUNDINGS = 64
"""Above the most that an element meets on its way into a sum, whatever the length and the config."""


@dataclass(frozen=True)
class OverAxes(Operator):
    axes: tuple[int, ...]
    is_anchor = True
    fuses_after = "in any order"

    def arguments(self) -> str:
        return f"axes={','.join(map(str, self.axes))}"


@dataclass(frozen=True)
class Reduce(OverAxes):
    """The result keeps the axes, with length 1. An argmax or an argmin has one."""

    kind: Kind

    def reference(self, *operands: Array) -> Array:
        (x,) = operands
        if self.kind == "sum":
            return np.asarray(widened(x).sum(self.axes, keepdims=True), x.dtype)
        return np.asarray(getattr(x, self.kind)(self.axes[0] if "arg" in self.kind else self.axes, keepdims=True))

    def summation(self, shapes: Sequence[Shape]) -> Summation | None:
        terms = math.prod(shapes[0][axis] for axis in self.axes)
        return Summation(lambda x: x.sum(self.axes, keepdims=True), terms, _ROUNDINGS) if self.kind == "sum" else None


@dataclass(frozen=True)
class Normalise(OverAxes):
    """To standardise is to subtract the mean, and divide by the root of the variance plus `epsilon`."""

    kind: Literal["softmax", "log_softmax", "standardise"]
    epsilon: float = 0.0

    def reference(self, *operands: Array) -> Array:
        return self._exact(operands[0])[0].astype(operands[0].dtype)

    def bounds(self, *operands: Array) -> Bounds:
        (x,) = operands
        bounds = around(*self._exact(x), _ROUNDINGS, x.dtype)
        if self.kind != "standardise":
            return bounds
        squares = ((2 * finite_magnitudes(x)) ** 2).sum(self.axes, keepdims=True)
        underflows = widened(x).var(self.axes, keepdims=True) + self.epsilon < float(np.finfo(x.dtype).tiny) * 2**24
        return unbounded_where(may_overflow(squares, x.dtype) | underflows, bounds)

    def _exact(self, given: Array) -> tuple[Array, Array]:
        """The result, and the size that its rounding errors are in proportion to."""
        x = widened(given)
        if self.kind == "standardise":
            centred = x - x.mean(self.axes, keepdims=True)
            deviation = np.sqrt((centred**2).mean(self.axes, keepdims=True) + self.epsilon)
            y = centred / deviation
            return y, (1 + abs(y)) * abs(x).mean(self.axes, keepdims=True) / deviation + abs(y)
        below = x - x.max(self.axes, keepdims=True)
        logarithm = below - np.log(np.exp(below).sum(self.axes, keepdims=True))
        if self.kind == "log_softmax":
            return logarithm, 2 - logarithm
        return np.exp(logarithm), np.exp(logarithm) * (2 - below / 16)

    def values(self, sweep: Sweep, x: Values) -> Values:
        """The result in IR."""
        k, count = sweep.k, float(sweep.length)
        if self.kind == "standardise":
            mean = [k.let(total / count) for total in sweep.fold("sum", x)]
            squares = sweep.fold("sum", lambda at: (centred := k.let(x(at) - mean[at.copy])) * centred)
            scale = [k.let(1.0 / sqrt(total / count + self.epsilon)) for total in squares]
            return lambda at: (x(at) - mean[at.copy]) * scale[at.copy]
        top = sweep.fold("max", x)

        def below(at: Spot) -> Expr:
            return k.let(x(at) - top[at.copy])

        if self.kind == "softmax":
            powers = sweep.keep(lambda at: functions.exp(k, below(at)))
            scale = [k.let(1.0 / total) for total in sweep.fold("sum", powers)]
            return lambda at: powers(at) * scale[at.copy]
        # The largest element's 1 is kept out of the sum, where it would swamp the digits of the small ones.
        ties = sweep.fold("sum", lambda at: convert(below(at).eq(0.0), sweep.element))
        small = sweep.fold("sum", lambda at: select((gap := below(at)).eq(0.0), 0.0, functions.exp(k, gap)))
        sums = list(zip(small, ties, strict=True))
        shifts = {pair: k.let(functions.log1p(k, k.let(pair[0] + (pair[1] - 1.0)))) for pair in dict.fromkeys(sums)}
        return lambda at: below(at) - shifts[sums[at.copy]]
