"""The table of weights for one resized axis. Both backends, and the reference, read these tables."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.resize.meaning.coordinates import Axis, nearest_pixels, on_line, pixel_dtype, positions, row_chunks
from tuner.templates.resize.meaning.options import Options

ROUNDING_NOISE = 1e-14
"""A weight below this is a zero of the filter that floating point missed."""


@dataclass(frozen=True, eq=False)
class Taps:
    """Output pixel i is the sum over t of weights[i, t] * input[starts[i] + t]."""

    starts: Array
    weights: Array
    length: int  # of the input
    uncut: "Taps | None" = None  # the full table that this one was cut from, which sets the precision

    @property
    def size(self) -> int:
        return len(self.starts)

    @property
    def count(self) -> int:
        return int(self.weights.shape[1])

    def padded(self, multiple: int) -> "Taps":
        """Pads the tap count to a multiple with zero weights. Taps pass the input's end only if it is too short."""
        extra = -self.count % multiple
        if not extra:
            return self
        count = self.count + extra
        starts = np.minimum(self.starts, max(self.length - count, 0))
        weights = np.zeros(self.size * count)
        first = np.arange(0, len(weights), count) + (self.starts - starts)
        weights[first[:, None] + np.arange(self.count)] = self.weights
        return replace(self, starts=starts, weights=weights.reshape(self.size, count))

    def cut(self, pixels: range) -> "Taps":
        """The table for these output pixels only."""
        if pixels == range(self.size):
            return self
        kept = slice(pixels.start, pixels.stop if pixels.stop >= 0 else None, pixels.step)
        return Taps(self.starts[kept], self.weights[kept], self.length, self)


def taps_for(axis: Axis, options: Options, dtype: str, any_axis_grows: bool) -> Taps:
    if axis.is_unchanged or options.mode == "nearest":
        starts = np.arange(axis.size) if axis.is_unchanged else nearest_pixels(axis, options)
        return Taps(starts, np.broadcast_to(1.0, (axis.size, 1)), axis.length)
    weigh: Callable[[range], tuple[Array, Array]]
    if options.mode != "area":
        weigh = partial(_filtered, axis, options, dtype)
    elif options.like == "torch":
        weigh = partial(_whole_pixels, axis)
    elif options.like == "pillow":
        weigh = partial(_box, axis)
    elif options.like == "opencv" and any_axis_grows:
        weigh = partial(_two_overlaps, axis)
    else:
        weigh = partial(_overlaps, axis)
    drop = options.exclude_outside or options.mode == "area"
    return _table(axis, lru_cache(1)(lambda pixels: _within_input(*weigh(pixels), axis.length, drop)))


def filter_radius(options: Options) -> int:
    return {"linear": 1, "cubic": 2, "lanczos": 4 if options.like == "opencv" else 3}[options.mode]


def polynomial_weight(x: Any, options: Options, where: Callable[..., Any] = np.where) -> Any:
    """The linear or cubic filter at distances within its radius: on arrays, or, given `select`, in the IR."""
    if options.mode == "linear":
        return 1.0 - x
    a = options.cubic_coeff_a
    return (x - 1.0) * where(x < 1.0, ((a + 2) * x - 1.0) * x - 1.0, a * (x - 2.0) * (x - 2.0))


def _filtered(axis: Axis, options: Options, dtype: str, pixels: range) -> tuple[Array, Array]:
    radius, widening = filter_radius(options), max(float(1 / axis.scale), 1) if options.antialias else 1
    reach = math.ceil(radius * widening)
    whole, fraction = positions(axis, options, dtype, pixels)
    x = np.abs(np.arange(1 - reach, reach + 1) - fraction[:, None]) / widening
    weights = np.sinc(x) * np.sinc(x / radius) if options.mode == "lanczos" else polynomial_weight(x, options)
    weights[(x >= radius) | (np.abs(weights) < ROUNDING_NOISE)] = 0
    return whole + (1 - reach), weights


def _overlaps(axis: Axis, pixels: range) -> tuple[Array, Array]:
    """Weights each input pixel by how much of it the output pixel covers."""
    ratio = 1 / axis.scale
    edges, denominator = on_line(ratio, Fraction(0), range(pixels.start, pixels.stop + 1))
    first = edges[:-1] // denominator
    left = (first[:, None] + np.arange(math.ceil(ratio) + 1)) * denominator
    covered = np.minimum(left + denominator, edges[1:, None]) - np.maximum(left, edges[:-1, None])
    return first.astype(np.int64), np.maximum(covered, 0).astype(np.float64)


def _whole_pixels(axis: Axis, pixels: range) -> tuple[Array, Array]:
    """Weights equally every input pixel that the output pixel touches, like torch's adaptive pooling."""
    first, weights = _overlaps(axis._replace(scale=Fraction(axis.size, axis.length)), pixels)
    return first, np.sign(weights)


def _two_overlaps(axis: Axis, pixels: range) -> tuple[Array, Array]:
    """OpenCV's area when it enlarges, in its float64 arithmetic."""
    i, scale = np.arange(pixels.start, pixels.stop), float(axis.scale)
    first = np.floor(i * (1 / scale))
    second = np.maximum(i + 1 - (first + 1) * scale, 0).astype(np.float32).astype(np.float64) % 1
    return first.astype(np.int64), np.stack([1 - second, second], axis=1)


def _box(axis: Axis, pixels: range) -> tuple[Array, Array]:
    """Pillow's box, in its float64 arithmetic, which decides the pixels that lie just on an edge."""
    ratio = float(1 / axis.scale)
    width, centres = max(ratio, 1), (np.arange(pixels.start, pixels.stop)[:, None] + 0.5) * ratio
    first, end = np.floor(centres - width / 2 + 0.5), np.floor(centres + width / 2 + 0.5)
    taps = first + np.arange(math.ceil(width) + 1)
    x = (taps - centres + 0.5) * (1 / width)
    return first[:, 0].astype(np.int64), ((x > -0.5) & (x <= 0.5) & (taps < end)).astype(np.float64)


class _TapChunk(NamedTuple):
    """The taps of some output pixels."""

    inputs: Array  # the input pixel of each tap
    weights: Array
    totals: Array
    low: Array  # the first and the last input pixel whose weight is not zero
    high: Array


def _within_input(first: Array, weights: Array, length: int, drop: bool) -> _TapChunk:
    """Drops the taps outside the input, or moves them onto its edge."""
    size, reach = weights.shape
    pixels = first[:, None] + np.arange(reach)
    inside = np.minimum(np.maximum(pixels, 0), length - 1)
    if drop:
        weights = weights * (inside == pixels)
    totals = weights @ np.ones(reach)
    if not totals.all():  # nothing is left of the filter, so take the middle of it
        weights[totals == 0] = np.arange(reach) == (reach - 1) // 2
        totals[totals == 0] = 1

    used, rows = weights != 0, np.arange(size)
    low, high = inside[rows, used.argmax(axis=1)], inside[rows, reach - 1 - used[:, ::-1].argmax(axis=1)]
    return _TapChunk(inside, weights, totals, low, high)


def _table(axis: Axis, taps_of: Callable[[range], _TapChunk]) -> Taps:
    """Builds the table, with the fewest taps that suffice for every pixel, and weights that sum to one."""
    parts = row_chunks(axis.size)
    count = max(int((each.high - each.low).max()) for each in map(taps_of, parts)) + 1
    starts, table, furthest = np.empty(axis.size, pixel_dtype(axis.length)), np.empty((axis.size, count)), 0
    for pixels in parts:
        (inputs, weights, totals, low, high), rows = taps_of(pixels), slice(pixels.start, pixels.stop)
        # Non-decreasing starts let a schedule reuse the rows that it has already resampled.
        running = np.maximum.accumulate(np.maximum(high - (count - 1), furthest))
        starts[rows], furthest = np.minimum(running, low), running[-1]
        columns = np.minimum(np.maximum(inputs - starts[rows, None], 0), count - 1)
        places = columns + (np.arange(len(pixels)) * count)[:, None]
        sums = np.bincount(places.ravel(), weights.ravel(), len(pixels) * count)
        table[rows] = sums.reshape(-1, count) / totals[:, None]
    return Taps(starts, table, axis.length)
