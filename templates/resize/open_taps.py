"""The taps of an axis with open lengths, computed in the IR. It follows `meaning/taps.py`, mode by mode."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, floor, maximum, minimum, rint, select
from tuner.backends.ir.grammar import F32, F64, I64, Const, Expr, literal
from tuner.backends.ir.sizes.functions import in_lowest_terms, is_equal, upper_bound
from tuner.backends.ir.sizes.symbols import Size, content
from tuner.templates.operators import trigonometry
from tuner.templates.operators.elementwise import magnitude
from tuner.templates.resize.meaning.coordinates import OpenAxis, has_single_positions, rounded_position
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.taps import ROUNDING_NOISE, filter_radius, polynomial_weight
from tuner.templates.scheduling.loops import ceil_div, round_up

_LARGEST_FACTOR = 1 << 30
"""A scale or a region with a larger denominator could overflow the 64-bit positions."""


class Filter(NamedTuple):
    """One output pixel's taps, before those outside the input are dealt with and the weights are normalised."""

    first: Expr  # the input pixel of tap 0
    weight: Callable[[Expr], Expr]  # of a tap, as float64


@dataclass(frozen=True)
class OpenTaps:
    op: Resize
    dtype: str
    axis: OpenAxis
    multiple: int = 1

    @property
    def size(self) -> Any:
        return self.axis.size

    @property
    def length(self) -> Any:
        return self.axis.length

    @cached_property
    def reach(self) -> Any:
        """An upper bound on the taps of one pixel."""
        op, (length, size, above, below, _) = self.op, self.axis
        if op.mode == "area":
            return 1 + (ceil_div(length, size) if op.like == "torch" else ceil_div(below, above))
        width = 1 if op.mode == "nearest" else 2 * filter_radius(op)
        return upper_bound(width, ceil_div(width * below, above)) if op.antialias else width

    @cached_property
    def count(self) -> Any:
        return round_up(self.reach, self.multiple)

    def padded(self, multiple: int) -> "OpenTaps":
        return replace(self, multiple=math.lcm(self.multiple, multiple))

    @cached_property
    def line(self) -> tuple[Any, Any, Any]:
        return self.axis.line(self.op.coordinate_transformation_mode)

    @property
    def fits_64_bits(self) -> bool:
        return all(content(each) < _LARGEST_FACTOR for each in self.line)

    @property
    def uses_float64(self) -> bool:
        return self.op.mode != "nearest" or self.op.like is not None

    @cached_property
    def slope(self) -> tuple[Size, Size]:
        """The input pixels from one output pixel to the next, as a fraction."""
        a, _, d = (self.length, 0, self.size) if (self.op.mode, self.op.like) == ("area", "torch") else self.line
        return in_lowest_terms(a, d)

    @property
    def has_exact_starts(self) -> bool:
        """Whether no rounding can move a pixel's first tap, on an axis of up to a million pixels."""
        is_power = all(isinstance(n, int) and n.bit_count() == 1 for n in self.slope)
        return is_power or not (self.op.like or self.op.antialias)

    @property
    def is_sequential(self) -> bool:
        """Whether each pixel's position is a running sum, as in Pillow's nearest."""
        return self._nearest_form == ("pillow", "tf_half_pixel_for_nn", "floor") and self.op.mode == "nearest"

    @property
    def _nearest_form(self) -> tuple[str | None, str, str]:
        return self.op.like, self.op.coordinate_transformation_mode, self.op.nearest_mode

    @property
    def ratio(self) -> Expr:
        """The inverse of the scale."""
        return _real(self.axis.below) / _real(self.axis.above)

    def nearest(self, k: Builder, i: Expr, running: Expr) -> Expr:
        """The input pixel of output pixel `i`. `running` is Pillow's position for it."""
        inverse, single = 1.0 / (_real(self.axis.above) / _real(self.axis.below)), convert(i, F32)
        match self._nearest_form:
            case "torch" | "tensorflow", "asymmetric", "floor":
                found = single * convert(inverse, F32)
            case "torch" | "tensorflow", "tf_half_pixel_for_nn", "floor":
                found = convert(convert(i, F64) + 0.5, F32) * convert(inverse, F32)
            case "tensorflow", "align_corners", "round_prefer_ceil":
                found = convert(single * self._single_slope, F64) + 0.5
            case "opencv", "asymmetric", "floor":
                found = convert(i, F64) * inverse
            case "pillow", "tf_half_pixel_for_nn", "floor":
                found = running
            case _:
                found = rounded_position(*self._exact(k, i), self.op, lambda n, d: _floor_divide(k, n, d))
        return k.let(minimum(maximum(self._unless_unchanged(convert(found, I64), i), 0), self.length - 1))

    def filter(self, k: Builder, i: Expr) -> Filter:
        op = self.op
        if op.mode != "area":
            return self._filtered(k, i)
        if op.like == "pillow":
            return self._box(k, i)
        exact = self._overlaps(k, i)
        if op.like != "opencv" or op.grows == 0:
            return exact
        two, grows = self._two_overlaps(k, i), literal(I64, op.grows).ne(0)
        first = k.let(select(grows, two.first, exact.first))
        return Filter(first, lambda tap: select(grows, two.weight(tap), exact.weight(tap)))

    @property
    def _single_slope(self) -> Expr:
        return convert(_real(self.line[0]) / _real(self.line[2]), F32)

    def _unless_unchanged(self, value: Expr, identity: Expr) -> Expr:
        length, size, above, below, roi = self.axis
        is_unchanged = is_equal(length, size) * is_equal(above, below) * (roi == (Fraction(0), Fraction(1)))
        return value if is_unchanged == 0 else select(literal(I64, is_unchanged).ne(0), identity, value)

    def _exact(self, k: Builder, i: Expr) -> tuple[Expr, Expr]:
        """The position as a numerator and a denominator."""
        a, b, d = (literal(I64, each) for each in self.line)
        n = k.let(i * a + b)
        if self.op.coordinate_transformation_mode == "tf_crop_and_resize":  # the pixels outside are replaced afterwards
            n = k.let(select((n >= 0) & (n <= d * (self.length - 1)), n, 0))
        return n, d

    def _position(self, k: Builder, i: Expr) -> tuple[Expr, Expr]:
        """The input pixel at or before the position, and the fraction from there."""
        op = self.op
        if not has_single_positions(op, self.dtype):
            n, d = self._exact(k, i)
            whole = _floor_divide(k, n, d)
            return whole, convert(n - whole * d, F64) / convert(d, F64)
        single, slope = convert(i, F32), self._single_slope
        if op.coordinate_transformation_mode != "half_pixel":
            rounded = single * slope
        elif op.like == "torch":  # with a fused multiply-add
            rounded = convert(convert(single + 0.5, F64) * convert(slope, F64) - 0.5, F32)
        else:
            rounded = (single + 0.5) * slope - 0.5
        if op.like == "tensorflow" and op.mode == "cubic":
            rounded = rint(rounded * 1024.0) * (1 / 1024)
        rounded = k.let(rounded)
        return convert(floor(rounded), I64), convert(rounded - floor(rounded), F64)

    def _filtered(self, k: Builder, i: Expr) -> Filter:
        op, radius = self.op, float(filter_radius(self.op))
        whole, fraction = self._position(k, i)
        whole, fraction = (
            k.let(self._unless_unchanged(whole, i)),
            k.let(self._unless_unchanged(fraction, Const(F64, 0.0))),
        )
        widening = k.let(select(self.ratio > 1.0, self.ratio, 1.0)) if op.antialias else Const(F64, 1.0)
        offset = k.let(floor(fraction - radius * widening) + 1.0) if op.antialias else Const(F64, 1 - radius)

        narrowing = k.let(1.0 / widening)

        def weight(tap: Expr) -> Expr:
            x = k.let(magnitude(k.let(offset + convert(tap, F64) - fraction)) * narrowing)
            value = k.let(
                _sinc(k, x) * _sinc(k, x / radius) if op.mode == "lanczos" else polynomial_weight(x, op, select)
            )
            return select((x < radius) & (magnitude(value) >= ROUNDING_NOISE), value, 0.0)

        return Filter(k.let(whole + convert(offset, I64)), weight)

    def _overlaps(self, k: Builder, i: Expr) -> Filter:
        is_whole = self.op.like == "torch"
        a, d = (self.length, self.size) if is_whole else (self.axis.below, self.axis.above)
        edge = k.let(i * a)
        first = k.let(edge // d)

        def weight(tap: Expr) -> Expr:
            left = k.let((first + tap) * d)
            covered = k.let(maximum(minimum(left + d, edge + a) - maximum(left, edge), 0))
            return convert(k.let(minimum(covered, 1)) if is_whole else covered, F64)

        return Filter(first, weight)

    def _two_overlaps(self, k: Builder, i: Expr) -> Filter:
        scale, place = k.let(_real(self.axis.above) / _real(self.axis.below)), k.let(convert(i, F64))
        first = k.let(floor(place * (1.0 / scale)))
        over = k.let(place + 1.0 - (first + 1.0) * scale)
        over = k.let(convert(convert(select(over > 0.0, over, 0.0), F32), F64))
        second = k.let(over - floor(over))
        return Filter(convert(first, I64), lambda tap: select(tap.eq(0), 1.0 - second, select(tap.eq(1), second, 0.0)))

    def _box(self, k: Builder, i: Expr) -> Filter:
        ratio = k.let(self.ratio)
        width, centre = k.let(select(ratio > 1.0, ratio, 1.0)), k.let((convert(i, F64) + 0.5) * ratio)
        first, end = k.let(floor(centre - width / 2.0 + 0.5)), k.let(floor(centre + width / 2.0 + 0.5))

        def weight(tap: Expr) -> Expr:
            pixel = k.let(first + convert(tap, F64))
            x = k.let((pixel - centre + 0.5) * (1.0 / width))
            return convert((x > -0.5) & (x <= 0.5) & (pixel < end), F64)

        return Filter(k.let(convert(first, I64)), weight)


def _real(size: Size) -> Expr:
    return convert(literal(I64, size), F64)


def _floor_divide(k: Builder, n: Expr, d: Expr) -> Expr:
    """The IR divides only numbers that are not negative."""
    n = k.let(n)
    quotient = k.let(select(n < 0, d - 1 - n, n) // d)
    return k.let(select(n < 0, 0 - quotient, quotient))


def _sinc(k: Builder, x: Expr) -> Expr:
    angle = k.let(x * math.pi)
    return select(angle.eq(0.0), 1.0, trigonometry.sin(k, angle) / angle)
