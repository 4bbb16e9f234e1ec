"""What sampling computes. The order of every operation is fixed, so all kernels give the reference's bits."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.indexed import in_range
from tuner.templates.operators.workload import Epilogue, Operator

Mode = Literal["nearest", "linear", "cubic"]
Border = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
"""What lies outside the image, by the names of `np.pad`."""

TAPS: dict[Mode, int] = {"nearest": 1, "linear": 2, "cubic": 4}
FARTHEST = 2.0**29
"""Coordinates are clamped to this on either side, so that positions fit in 32 bits. NaN becomes the lowest."""
MOST_SAMPLES = 1024.0
"""The most samples along one axis of a bin, where the size of a region decides their number."""
_CUBIC = -0.75


def weights_of(mode: Mode, t: Any, keep: Callable[[Any], Any]) -> list[Any]:
    """The weights of the taps around a point that is `t` past a pixel. It works on arrays and on IR alike."""
    if mode == "linear":
        return [keep(1.0 - t), t]
    near = [keep((x * (_CUBIC + 2) - (_CUBIC + 3)) * x * x + 1.0) for x in (t, keep(1.0 - t))]
    far = [keep(x * x * (1.0 - x) * _CUBIC) for x in (keep(1.0 - t), t)]
    return [far[0], *near, far[1]]


def interpolated(
    weights: Sequence[Sequence[Any]], pixel: Callable[[tuple[int, ...]], Any], at: tuple[int, ...] = ()
) -> Any:
    """The sum over the taps of each axis, the last axis first. Without weights there is one tap."""
    if len(at) == len(weights):
        return pixel(at)
    if not weights[len(at)]:
        return interpolated(weights, pixel, (*at, 0))
    terms = (interpolated(weights, pixel, (*at, tap)) * weight for tap, weight in enumerate(weights[len(at)]))
    return reduce(lambda total, term: total + term, terms)


@dataclass(frozen=True)
class Sample(Operator):
    """Interpolates an image of (batch, channels, spatial axes) at given points, in units of pixels.

    The second operand has each channel's value for a constant border. The others are the coordinates on each spatial
    axis, as (batch, the result's spatial axes). The nearest pixel is found with ties to even. An image of 8- or 16-bit
    integers is interpolated in float32, and rounded with saturation.
    """

    mode: Mode
    border: Border

    is_anchor = True
    epilogue = Epilogue.ANY_ORDER

    def arguments(self) -> str:
        return f"mode={self.mode} border={self.border}"

    def reference(self, *operands: Array) -> Array:
        image, fill, *coordinates = operands
        pixels, firsts, weights = np.moveaxis(image, 1, -1), [], []
        batch = np.arange(len(image)).reshape(-1, *[1] * (coordinates[0].ndim - 1))
        for given in coordinates:
            x = np.where(given > FARTHEST, FARTHEST, np.where(given > -FARTHEST, given, -FARTHEST))
            whole = np.rint(x) if self.mode == "nearest" else np.floor(x)
            firsts.append(whole.astype(np.int64) - (self.mode == "cubic"))
            weights.append([] if self.mode == "nearest" else weights_of(self.mode, (x - whole)[..., None], np.asarray))

        def pixel(taps: tuple[int, ...]) -> Array:
            places = [(first + tap, n) for first, tap, n in zip(firsts, taps, image.shape[2:], strict=True)]
            value = pixels[(batch, *(_folded(at, n, self.border) for at, n in places))]
            if self.border == "constant":
                value = np.where(np.all([(at >= 0) & (at < n) for at, n in places], 0)[..., None], value, fill)
            return np.asarray(value, image.dtype if self.mode == "nearest" else coordinates[0].dtype)

        result: Array = np.moveaxis(interpolated(weights, pixel), -1, 1)
        if result.dtype == image.dtype:
            return result
        return np.asarray(np.rint(result).clip(np.iinfo(image.dtype).min, np.iinfo(image.dtype).max), image.dtype)


def _folded(at: Array, length: int, border: Border) -> Array:
    """The pixel that a position outside the image repeats."""
    if border in ("constant", "edge"):
        return at.clip(0, length - 1)
    period = {"wrap": length, "symmetric": 2 * length, "reflect": max(2 * length - 2, 1)}[border]
    at = at % period
    return at if border == "wrap" else np.minimum(at, period - (border == "symmetric") - at)


@dataclass(frozen=True)
class RoiAlign(Operator):
    """Pools bilinear samples of an image over the bins of each region.

    After the image come, for each region, its image in the batch, its top and left, and its bins' height and width.
    A bin has `samples` samples along each axis, or with 0 as many as it is pixels long.
    """

    bins: tuple[int, int]
    samples: int
    mode: Literal["avg", "max"]

    is_anchor = True
    epilogue = Epilogue.ANY_ORDER

    @property
    def name(self) -> str:
        return "roi_align"

    def arguments(self) -> str:
        return f"mode={self.mode} sampling_ratio={self.samples}"

    def index_limits(self, shapes: Sequence[Shape]) -> dict[int, int]:
        return {1: shapes[0][0]}

    def reference(self, *operands: Array) -> Array:
        image, batches, *regions = operands
        result = np.zeros((len(batches), *self.bins, image.shape[1]), image.dtype)
        pixels = np.ascontiguousarray(np.moveaxis(image, 1, -1))
        for number, batch in enumerate(in_range(batches, len(image))):
            rows, columns = (
                self._samples(regions[axis][number], regions[axis + 2][number], axis, image.shape[2 + axis])
                for axis in (0, 1)
            )
            for place, (row, column) in enumerate((row, column) for row in rows for column in columns):
                terms = [
                    pixels[batch, y[:, None], x] * (a[:, None] * b)[..., None] for y, a in row[1] for x, b in column[1]
                ]
                value = reduce(np.add if self.mode == "avg" else _greater, terms)
                value = np.where((row[0][:, None] & column[0])[..., None], value, 0)
                result[number] = (
                    result[number] + value
                    if self.mode == "avg"
                    else _greater(result[number], value)
                    if place
                    else value
                )
            if self.mode == "avg":
                result[number] /= max(len(rows) * len(columns), 1)
        return np.moveaxis(result, -1, 1)

    def _samples(self, start: Any, size: Any, axis: int, length: int) -> list[tuple[Array, list[tuple[Array, Array]]]]:
        """For each sample of a bin, and for all bins along the axis: whether it is inside, and its taps and weights."""
        count, real, found = (
            self.samples or (math.ceil(min(size, MOST_SAMPLES)) if size > 0 else 0),
            size.dtype.type,
            [],
        )
        for sample in range(count):
            x = start + np.arange(self.bins[axis], dtype=real) * size + real(sample + 0.5) * size / real(count)
            clamped = np.where(x > length - 1, real(length - 1), np.where(x > 0, x, real(0)))
            low, t = np.floor(clamped).astype(np.int64), clamped - np.floor(clamped)
            found.append(((x >= -1) & (x <= length), [(low, 1 - t), (np.minimum(low + 1, length - 1), t)]))
        return found


def _greater(a: Array, b: Array) -> Array:
    """NaN propagates."""
    return np.where((a > b) | (a != a), a, b)
