"""One pass of Pillow's resize for images of 16 and 32 bits."""

from dataclasses import dataclass

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.resize.meaning.coordinates import Axis
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.options import preset
from tuner.templates.resize.meaning.taps import Taps, filter_radius


@dataclass(frozen=True, kw_only=True)
class WidePass(Resize):
    """A resize along one axis, in float64, with no fused multiply-add. Ties round away from zero.

    Many sums are near a tie, where the last bit of a weight decides the pixel. So the weights are computed in
    Pillow's order too, unless a keyword has changed its filter.
    """

    def tables(self, shape: Shape, dtype: str) -> dict[int, Taps]:
        own = preset("pillow", self.mode, True, "half_pixel") | {"coordinate_transformation_mode": "half_pixel"}
        if self.mode != "cubic":
            del own["cubic_coeff_a"]
        if self.mode == "area" or not own.items() <= vars(self).items():
            return super().tables(shape, dtype)
        return {number: self._taps(axis) for number, axis in self.resized_axes(shape).items()}

    def _taps(self, axis: Axis) -> Taps:
        ratio = float(1 / axis.scale)
        widening, centres = max(ratio, 1.0), (np.arange(axis.size)[:, None] + 0.5) * ratio
        reach = filter_radius(self) * widening
        first = np.maximum((centres - reach + 0.5).astype(np.int64), 0)
        end = np.minimum((centres + reach + 0.5).astype(np.int64), axis.length)
        count = int((end - first).max())
        pixels = np.minimum(first, axis.length - count) + np.arange(count)
        weights = self._filter(np.abs((pixels - centres + 0.5) * (1.0 / widening)))
        weights[(pixels < first) | (pixels >= end)] = 0
        return Taps(pixels[:, 0].copy(), weights / np.cumsum(weights, axis=1)[:, -1:], axis.length)

    def _filter(self, x: Array) -> Array:
        if self.mode == "linear":
            weights = 1.0 - x
        elif self.mode == "cubic":
            weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)
        else:
            weights = np.sinc(x) * np.sinc(x / 3)
        return np.where(x < filter_radius(self), weights, 0.0)

    def reference(self, *operands: Array) -> Array:
        (x,) = operands
        ((axis, taps),) = self.tables(x.shape, x.dtype.name).items()
        along = (-1,) + (1,) * (x.ndim - 1 - axis)
        total = sum(
            x.take(taps.starts + tap, axis) * column.reshape(along) for tap, column in enumerate(taps.weights.T)
        )
        limits = np.iinfo(x.dtype)
        return np.asarray(np.clip(total + np.copysign(0.5, total), limits.min, limits.max), x.dtype)
