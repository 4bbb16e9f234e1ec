"""Where each output pixel lies in the input: exactly, or with a library's rounding."""

import math
import operator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.sizes.functions import either, is_at_least, is_equal, upper_bound
from tuner.backends.ir.sizes.symbols import greatest, least
from tuner.backends.runtime.device import Array
from tuner.templates.resize.meaning.options import Coordinates, Options

_CHUNK_ENTRIES = 1 << 16


def row_chunks(count: int, each: int = 1) -> list[range]:
    """Splits a table's rows into chunks, so that temporaries stay small. A row has `each` entries."""
    step = max(1, _CHUNK_ENTRIES // each)
    return [range(start, min(start + step, count)) for start in range(0, count, step)]


def pixel_dtype(length: int) -> type[np.signedinteger[Any]]:
    return np.int32 if length < 1 << 30 else np.int64


class Axis(NamedTuple):
    """One resized axis."""

    length: int
    size: int  # of the result
    scale: Fraction
    roi: tuple[Fraction, Fraction]

    @property
    def is_unchanged(self) -> bool:
        return self.size == self.length and self.scale == 1 and self.roi == (Fraction(0), Fraction(1))


def simplest_fraction(value: float | np.floating[Any]) -> Fraction:
    """The fraction with the smallest denominator that rounds to a float in its own precision."""
    if value == math.floor(value):
        return Fraction(int(value))
    below, above = (Fraction(float(np.nextafter(value, type(value)(end)))) for end in (-np.inf, np.inf))
    exact = Fraction(float(value))
    return _simplest_between((below + exact) / 2, (exact + above) / 2)


def _simplest_between(low: Fraction, high: Fraction) -> Fraction:
    whole = math.floor(low)
    if whole + 1 < high:
        return Fraction(whole + 1)
    if whole == low:
        return whole + Fraction(1, math.floor(1 / (high - whole)) + 1)
    return whole + 1 / _simplest_between(1 / (high - whole), 1 / (low - whole))


class OpenAxis(NamedTuple):
    """A resized axis whose lengths may be expressions. Its scale is `above / below`."""

    length: Any
    size: Any
    above: Any
    below: Any
    roi: tuple[Fraction, Fraction]

    def line(self, mode: Coordinates) -> tuple[Any, Any, Any]:
        """(a, b, d), such that output pixel i lies at (a * i + b) / d."""
        length, size, above, below, (start, end) = self
        is_single, last = is_equal(size, 1), length - 1
        match mode:
            case "half_pixel":
                return 2 * below, below - above, 2 * above
            case "pytorch_half_pixel":
                return 2 * below, either(is_single, 0, below - above), 2 * above
            case "half_pixel_symmetric":
                return 2 * below, last * above - (size - 1) * below, 2 * above
            case "asymmetric":
                return below, 0, above
            case "tf_half_pixel_for_nn":
                return 2 * below, below, 2 * above
            case "align_corners":
                return last, 0, upper_bound(size - 1, 1)
            case "tf_crop_and_resize":
                unit, steps = math.lcm(start.denominator, end.denominator), either(is_single, 2, size - 1)
                first, span = int(start * unit), int((end - start) * unit)
                return span * last, (first * steps + span * is_single) * last, unit * steps

    def inside(self) -> tuple[Any, Any]:
        """Under tf_crop_and_resize, the range of output pixels that lie within the input."""
        a, b, d = self._replace(length=2).line("tf_crop_and_resize")  # they lie between 0 and 1
        if a < 0:
            a, b = -a, d - b
        is_within = is_at_least(b, 0) * is_at_least(d, b)
        first, end = (-(b // a), (d - b) // a + 1) if a else (0, self.size * is_within)
        is_single = is_equal(self.length, 1)  # every position is then 0
        return either(is_single, 0, greatest(first, 0)), either(is_single, self.size, least(end, self.size))


def _line(axis: Axis, mode: Coordinates) -> tuple[Fraction, Fraction]:
    """Output pixel i lies at slope * i + intercept."""
    a, b, d = OpenAxis(axis.length, axis.size, *axis.scale.as_integer_ratio(), axis.roi).line(mode)
    return Fraction(a, d), Fraction(b, d)


def on_line(slope: Fraction, intercept: Fraction, pixels: range) -> tuple[Array, int]:
    """The numerators of slope * i + intercept for each i of `pixels`, and their denominator."""
    denominator = math.lcm(slope.denominator, intercept.denominator)
    a, b = (x.numerator * (denominator // x.denominator) for x in (slope, intercept))
    fits = abs(a) * pixels.stop + abs(b) + denominator < 1 << 61
    return np.arange(pixels.start, pixels.stop, dtype=np.int64 if fits else object) * a + b, denominator


def _is_inside(axis: Axis, numerators: Array, denominator: int) -> Array:
    return np.asarray((numerators >= 0) & (-(-numerators // denominator) < axis.length), bool)


def _exact(axis: Axis, mode: Coordinates, pixels: range) -> tuple[Array, int]:
    numerators, denominator = on_line(*_line(axis, mode), pixels)
    if mode == "tf_crop_and_resize":  # the pixels outside are replaced afterwards
        numerators = np.where(_is_inside(axis, numerators, denominator), numerators, 0)
    return numerators, denominator


def nearest_pixels(axis: Axis, options: Options) -> Array:
    table, previous = np.empty(axis.size, pixel_dtype(axis.length)), 0.0
    for pixels in row_chunks(axis.size):
        found = _library_pixels(axis, options, pixels, previous)
        if found is None:
            found = rounded_position(*_exact(axis, options.coordinate_transformation_mode, pixels), options)
        table[pixels.start : pixels.stop], previous = np.clip(found // 1, 0, axis.length - 1), found[-1]
    return table


def rounded_position(n: Any, d: Any, options: Options, divide: Any = operator.floordiv) -> Any:
    """The pixel nearest to n / d. `divide` must round down."""
    match options.nearest_mode:
        case "floor":
            return divide(n, d)
        case "ceil":
            return divide(n + d - 1, d)
        case "round_prefer_ceil":
            return divide(2 * n + d, 2 * d)
        case "round_prefer_floor":
            return divide(2 * n + d - 1, 2 * d)


def _library_pixels(axis: Axis, options: Options, pixels: range, previous: float) -> Array | None:
    """The positions that a library rounds down, in its floating point, if it has this form of nearest.

    Pillow's positions are a running sum, which continues from the `previous` position.
    """
    i, ratio = np.arange(pixels.start, pixels.stop, dtype=np.float64), 1 / float(axis.scale)
    single = np.float32(ratio)
    match options.like, options.coordinate_transformation_mode, options.nearest_mode:
        case "torch" | "tensorflow", "asymmetric", "floor":
            return i.astype(np.float32) * single
        case "torch" | "tensorflow", "tf_half_pixel_for_nn", "floor":
            return (i + 0.5).astype(np.float32) * single
        case "tensorflow", "align_corners", "round_prefer_ceil":
            position = i.astype(np.float32) * np.float32((axis.length - 1) / max(axis.size - 1, 1))
            return np.asarray(position, np.float64) + 0.5
        case "opencv", "asymmetric", "floor":
            return i * ratio
        case "pillow", "tf_half_pixel_for_nn", "floor":
            steps = np.full(len(pixels), float(1 / axis.scale))
            steps[0] = previous + steps[0] if pixels.start else steps[0] / 2
            return np.cumsum(steps)
    return None


def positions(axis: Axis, options: Options, dtype: str, pixels: range) -> tuple[Array, Array]:
    """For interpolation: the input pixel at or before each output pixel, and the fractional offset from it."""
    rounded = _library_positions(axis, options, dtype, pixels)
    if rounded is not None:
        whole = np.floor(rounded)
        return whole.astype(np.int64), (rounded - whole).astype(np.float64)
    n, d = _exact(axis, options.coordinate_transformation_mode, pixels)
    return np.asarray(n // d, np.int64), np.asarray(n % d / d, np.float64)


def has_single_positions(options: Options, dtype: str) -> bool:
    """Whether the library works out the positions for interpolation in float32."""
    single = options.like == "tensorflow" or (options.like == "torch" and dtype in ("float16", "float32"))
    mode = options.coordinate_transformation_mode
    return single and not options.antialias and mode in ("half_pixel", "asymmetric", "align_corners")


def _library_positions(axis: Axis, options: Options, dtype: str, pixels: range) -> Array | None:
    """Positions for the libraries that work them out in float32, whose error shows on long axes."""
    mode = options.coordinate_transformation_mode
    if not has_single_positions(options, dtype):
        return None
    i, slope = np.arange(pixels.start, pixels.stop).astype(np.float32), np.float32(_line(axis, mode)[0])
    if mode != "half_pixel":
        rounded = i * slope
    elif options.like == "torch":  # with a fused multiply-add
        rounded = ((i + 0.5).astype(np.float64) * slope - 0.5).astype(np.float32)
    else:
        rounded = (i + 0.5) * slope - 0.5
    if options.like == "tensorflow" and options.mode == "cubic":  # from a table of 1,024 steps
        return np.asarray(np.rint(rounded * 1024) / 1024)
    return rounded
