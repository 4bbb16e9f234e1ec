"""An enlargement on work-groups. A work-item goes down a band of rows, and resizes each input row once."""

import math
from functools import cached_property

from tuner.backends.ir.sizes.symbols import content
from tuner.templates.resize.gpu.kernels import Tiling
from tuner.templates.resize.gpu.schedule import GpuResize, Knobs
from tuner.templates.scheduling.knobs import pick_group
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_below
from tuner.templates.scheduling.space import Pick

_ITEMS_FOR_A_UNIT = 1024
"""Enough work-items to hide a GPU's latency. With more than so many, bands are taller."""


class RollingRows(GpuResize):
    name = "rolling_rows"
    rolls = True

    @cached_property
    def _order(self) -> list[int]:
        """The outermost axis comes last."""
        return [d for d, dimension in enumerate(self.dimensions) if dimension.taps][::-1]

    def applies(self) -> bool:
        if not super().applies() or self.op.mode == "nearest" or not self._order:
            return False
        has_rows = self._order[-1] < len(self.dimensions) - 2 and self.allows(self._order)
        return has_rows and all(self.formats.unrolls(self.taps(d).count) for d in self._order)

    def is_preferred(self) -> bool:
        taps = self.taps(self._order[-1])
        return not self.device.is_host and self.typical(taps.size) > self.typical(taps.length)

    def knobs(self, pick: Pick) -> Knobs:
        row, height = self.dimensions[-2].size * self.channels, self.typical(self.taps(self._order[-1]).size)
        # Lanes of different pixels each hold their own positions and weights, in registers.
        gathers = 1 if content(self.channels) % 4 == 0 else math.prod(self.taps(d).count for d in self._order[:-1])
        widest = min(4, 16 // self.output.type.itemsize, power_below(8 // gathers))
        wanted = 16 if self.device.is_host else math.gcd(content(row), widest)
        lanes = pick("lanes", (1, 2, 4, 8, 16), wanted, lambda n: n <= self.typical(row))
        vectors, lines = ceil_div(self.typical(row), lanes), max(1, self.elements // self.typical(row))
        wanted = min(32, max(4, power_below(vectors * lines // (self.device.threads * _ITEMS_FOR_A_UNIT))))
        rows = pick("rows", (1, 2, 4, 8, 16, 32, 64), wanted, lambda n: n < 2 * height)
        group = pick_group(pick, self.device, vectors, ceil_div(lines, rows), (16, 1) if self.device.is_host else None)
        return Knobs(self._order, False, False, Tiling(lanes, rows, group))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        tiling, (*earlier, last) = knobs.tiling, map(self.taps, self._order)
        new_rows = last.count / tiling.rows + min(last.count, self.typical(last.length) / self.typical(last.size))
        reads = new_rows * math.prod(taps.count for taps in earlier) / math.gcd(tiling.lanes, content(self.channels))
        return super().loop_features(knobs)._replace(operations=self.elements * (reads + 4 * last.count / tiling.lanes))
