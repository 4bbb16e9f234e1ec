"""What a resize computes, and its error bounds."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from functools import reduce
from typing import Any, Self

import numpy as np

from tuner.backends.ir.sizes.functions import is_at_least, upper_bound
from tuner.backends.ir.sizes.symbols import Size, Symbolic, dims_of
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.tolerances import finite_magnitudes, may_overflow, unbounded_where
from tuner.templates.operators.workload import EXTENT, Epilogue, Node, Operator
from tuner.templates.resize.meaning.coordinates import Axis, OpenAxis
from tuner.templates.resize.meaning.options import Options
from tuner.templates.resize.meaning.precision import float_dtype, gain, library_weights
from tuner.templates.resize.meaning.taps import Taps, taps_for

Ratio = tuple[Any, Any]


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

    def library_order(self, shape: Shape, cases: Mapping[Size, bool] = {}) -> tuple[int, ...]:
        """The axes in the order that the library resizes them, which matters when it rounds after each pass.

        The width goes first, except that Pillow 13 starts with a height that loses over twice as many pixels.
        """
        height_first = self._starts_with_height(shape)
        return self.axes if cases.get(height_first, height_first) else self.axes[::-1]

    def _starts_with_height(self, shape: Shape) -> Size:
        if self.like != "pillow" or len(self.axes) != 2 or self.mode == "nearest":
            return 0
        down, across = (shape[axis] - size for axis, size in zip(self.axes, self.sizes, strict=True))
        return is_at_least(down - 1, upper_bound(0, 2 * across))

    def cases(self, operand: Node) -> Sequence[Size]:
        condition = self._starts_with_height(operand.shape)
        return [condition] * (self.rounds_each_pass(operand.dtype) and not isinstance(condition, int))

    def with_sizes(self, change: Callable[[Symbolic], Size]) -> Self:
        changed = super().with_sizes(change)
        scales = (pair if dims_of(pair) or 0 in pair else Fraction(*pair).as_integer_ratio() for pair in changed.scales)
        return replace(changed, scales=tuple(scales))

    def open_axes(self, shape: Shape) -> dict[int, OpenAxis]:
        """The resized axes of an operand of this shape, keyed by axis number."""
        return {
            number: OpenAxis(shape[number], size, *scale, (Fraction(*start), Fraction(*end)))
            for number, size, scale, (start, end) in zip(self.axes, self.sizes, self.scales, self.roi, strict=True)
        }

    def resized_axes(self, shape: Shape) -> dict[int, Axis]:
        """Those of them whose lengths and scale are known."""
        return {
            number: Axis(each.length, each.size, Fraction(each.above, each.below), each.roi)
            for number, each in self.open_axes(shape).items()
            if not dims_of(each[:4])
        }

    @property
    def grows(self) -> Size:
        """1 if any axis is enlarged, and else 0."""
        return reduce(upper_bound, (is_at_least(above, below + 1) for above, below in self.scales), 0)

    def tables(self, shape: Shape, dtype: str) -> dict[int, Taps]:
        grows = self.grows != 0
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
