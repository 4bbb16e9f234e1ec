"""What a resize computes, and its error bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from fractions import Fraction

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.tolerances import finite_magnitudes, may_overflow, unbounded_where
from tuner.templates.operators.workload import EXTENT, Epilogue, Operator, Shape
from tuner.templates.resize.meaning.coordinates import Axis
from tuner.templates.resize.meaning.options import Options
from tuner.templates.resize.meaning.precision import float_dtype, gain, library_weights
from tuner.templates.resize.meaning.taps import Taps, taps_for

Ratio = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class Resize(Options, Operator):
    """`axes` are in order, and hold only those that change. The other tuples have an entry for each."""

    axes: tuple[int, ...]
    sizes: Shape = field(metadata=EXTENT)
    scales: tuple[Ratio, ...] = field(metadata=EXTENT)
    roi: tuple[tuple[Ratio, Ratio], ...] = field(metadata=EXTENT)
    is_anchor = True
    epilogue = Epilogue.WHOLE_ROWS

    @property
    def copies_bits(self) -> bool:  # type: ignore[override]
        return self.mode == "nearest"

    def moved_operands(self, count: int) -> range:
        return range(self.mode == "nearest")

    def row_axis(self, order: Sequence[int]) -> int:
        return max(self.axes, key=order.index)

    def arguments(self) -> str:
        changed = (f.name for f in fields(Options)[1:] if getattr(self, f.name) != f.default)
        return " ".join([self.mode, *(f"{name}={getattr(self, name)}" for name in changed)])

    def rounds_each_pass(self, dtype: str) -> bool:
        """Pillow and torch resize 8-bit images in integers, and make them uint8 again between the passes."""
        as_library = self.like == "pillow" or (self.like == "torch" and self.mode != "area")
        return as_library and dtype == "uint8" and self.mode != "nearest" and len(self.axes) <= 2

    def library_order(self, shape: Shape) -> tuple[int, ...]:
        """The axes in the order that the library resizes them, which matters when it rounds after each pass.

        The width goes first, except that Pillow 13 starts with a height that loses over twice as many pixels.
        """
        lost = [shape[axis] - size for axis, size in zip(self.axes, self.sizes, strict=True)]
        return self.axes if self.like == "pillow" and lost[0] > max(0, 2 * lost[-1]) else self.axes[::-1]

    def resized_axes(self, shape: Shape) -> dict[int, Axis]:
        """The resized axes of an operand of this shape, keyed by axis number."""
        return {
            number: Axis(shape[number], size, Fraction(*scale), (Fraction(*start), Fraction(*end)))
            for number, size, scale, (start, end) in zip(self.axes, self.sizes, self.scales, self.roi, strict=True)
        }

    def tables(self, shape: Shape, dtype: str) -> dict[int, Taps]:
        grows = any(numerator > denominator for numerator, denominator in self.scales)
        return {number: taps_for(axis, self, dtype, grows) for number, axis in self.resized_axes(shape).items()}

    def reference(self, *operands: Array) -> Array:
        (x,) = operands
        dtype = x.dtype
        tables = self.tables(x.shape, dtype.name)
        if self.mode == "nearest":
            for axis, taps in tables.items():
                x = x.take(taps.starts, axis)
            return x
        if self.rounds_each_pass(dtype.name):
            for axis in self.library_order(x.shape):
                taps = tables[axis]
                weights, bits = library_weights(taps, self.like)
                x = np.clip((_weighted_sum(x, axis, taps.starts, weights) + (1 << bits - 1)) >> bits, 0, 255)
            return x.astype(dtype)
        return _rounded(_in_float64(x, tables), dtype)

    def bounds(self, *operands: Array) -> tuple[Array, Array] | None:
        (x,) = operands
        if self.mode == "nearest" or self.rounds_each_pass(x.dtype.name):
            return None
        tables = self.tables(x.shape, x.dtype.name)
        exact = _in_float64(x, tables)
        if x.dtype.kind != "f":
            return _rounded(np.rint(exact) - 1, x.dtype), _rounded(np.rint(exact) + 1, x.dtype)
        # One rounding for each product, each sum and each weight, relative to the sum of magnitudes.
        absolute = {axis: Taps(t.starts, np.abs(t.weights), t.length) for axis, t in tables.items()}
        working = np.finfo(float_dtype(x.dtype.name, tables.values()))
        roundings = sum(taps.count + 2 for taps in tables.values())
        magnitudes = finite_magnitudes(x)
        slack = roundings * (float(working.eps) * _in_float64(magnitudes, absolute) + float(working.tiny))
        bounds = _rounded(exact - slack, x.dtype), _rounded(exact + slack, x.dtype)
        too_large = may_overflow(magnitudes * math.prod(map(gain, tables.values())), working.dtype)
        return unbounded_where(_in_float64(too_large, absolute) > 0, bounds) if too_large.any() else bounds


def _weighted_sum(x: Array, axis: int, starts: Array, weights: Array) -> Array:
    """One pass. A tap of weight zero contributes nothing, not even a NaN."""
    along = (-1,) + (1,) * (x.ndim - 1 - axis)
    total = np.zeros((*x.shape[:axis], len(starts), *x.shape[axis + 1 :]), weights.dtype)
    for tap, column in enumerate(weights.T):
        weight = column.reshape(along)
        np.add(total, x.take(starts + tap, axis) * weight, out=total, where=column.all() or weight != 0)
    return total


def _in_float64(x: Array, tables: dict[int, Taps]) -> Array:
    for axis, taps in sorted(tables.items(), key=lambda table: table[1].size / table[1].length):
        x = _weighted_sum(x, axis, taps.starts, taps.weights)
    return x


def _rounded(x: Array, dtype: np.dtype[np.generic]) -> Array:
    if dtype.kind != "f":
        limits = np.iinfo(dtype.name)
        x = np.clip(np.rint(x), limits.min, limits.max)
    return x.astype(dtype)
