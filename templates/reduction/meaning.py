"""What reductions compute, and their error bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.tolerances import (
    Bounds,
    Summation,
    around,
    finite_magnitudes,
    may_overflow,
    unbounded_where,
    widened,
)
from tuner.templates.operators.workload import Epilogue, Operator

Kind = Literal["sum", "prod", "max", "min", "argmax", "argmin"]

_ROUNDINGS = 64
"""An upper bound on the roundings between an element and the sum, for any length and config."""


@dataclass(frozen=True)
class OverAxes(Operator):
    axes: tuple[int, ...]
    is_anchor = True
    epilogue = Epilogue.ANY_ORDER

    def arguments(self) -> str:
        return f"axes={','.join(map(str, self.axes))}"


@dataclass(frozen=True)
class Reduce(OverAxes):
    """A reduction that keeps the reduced axes, with length 1. Argmax and argmin reduce exactly one axis."""

    kind: Kind

    def reference(self, *operands: Array) -> Array:
        (x,) = operands
        if self.kind in ("sum", "prod"):
            return np.asarray(getattr(widened(x), self.kind)(self.axes, keepdims=True)).astype(x.dtype)
        return np.asarray(getattr(x, self.kind)(self.axes[0] if "arg" in self.kind else self.axes, keepdims=True))

    def summation(self, shapes: Sequence[Shape]) -> Summation | None:
        terms = math.prod(shapes[0][axis] for axis in self.axes)
        return Summation(lambda x: x.sum(self.axes, keepdims=True), terms, _ROUNDINGS) if self.kind == "sum" else None

    def bounds(self, *operands: Array) -> Bounds | None:
        """A product has a rounding for each factor. Some order of its factors may overflow, or underflow."""
        (x,) = operands
        if self.kind != "prod" or x.dtype.kind != "f":
            return super().bounds(x)
        exact, limits = widened(x).prod(self.axes, keepdims=True), np.finfo(x.dtype)
        largest = np.maximum(finite_magnitudes(x), 1).prod(self.axes, keepdims=True)
        size, factors = abs(exact) + largest * float(limits.tiny / limits.eps), x.size // max(exact.size, 1)
        zero_times_infinity = np.isinf(x).any(self.axes, keepdims=True) & (abs(x) < 1).any(self.axes, keepdims=True)
        return unbounded_where(
            may_overflow(largest, x.dtype) | zero_times_infinity, around(exact, size, factors, x.dtype)
        )


@dataclass(frozen=True)
class RowTotal(OverAxes):
    """A reduction that is broadcast back to its operand's shape, so that what combines the two can be fused."""

    kind: Literal["sum", "max", "min"]

    def reference(self, *operands: Array) -> Array:
        return np.broadcast_to(Reduce(self.axes, self.kind).reference(*operands), operands[0].shape)

    def summation(self, shapes: Sequence[Shape]) -> Summation | None:
        once = Reduce(self.axes, self.kind).summation(shapes)
        return once and once._replace(total=lambda x: np.broadcast_to(once.total(x), x.shape))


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
        below = x - x.max(self.axes, keepdims=True, initial=-np.inf)
        logarithm = below - np.log(np.exp(below).sum(self.axes, keepdims=True))
        if self.kind == "log_softmax":
            return logarithm, 2 - logarithm
        return np.exp(logarithm), np.exp(logarithm) * (2 - below / 16)
