"""Pooling on a GPU. Each work-item computes a short tile of vectors, whose windows share loads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Expr, Index
from tuner.backends.runtime.plan import Plan
from tuner.templates.lowering.windows import read_tap
from tuner.templates.pooling.family import PoolingAlgorithm
from tuner.templates.scheduling.knobs import BUSY_ITEMS, pick_group
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, unflatten
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Knobs:
    lanes: int
    tile: int
    unrolled: bool
    group: tuple[int, int]


class GpuPooling(PoolingAlgorithm[Knobs]):
    def applies(self) -> bool:
        return bool(self.device.groups) and super().applies()

    def _counts(self, lanes: int, tile: int) -> dict[int, int]:
        """Work-items along each axis, counted from the end. The vector's axis comes last."""
        steps, axes = {self.vector_axis: lanes, self.tile_axis: tile}, range(-len(self.extents), 0)
        order = sorted(axes, key=lambda axis: (axis == self.vector_axis, axis > -len(self.extents), axis != -1))
        return {axis: ceil_div(self.extents[axis], steps.get(axis, 1)) for axis in order}

    def _items(self, lanes: int, tile: int) -> int:
        return self.typical(math.prod(self._counts(lanes, tile).values()))

    def knobs(self, pick: Pick) -> Knobs:
        wanted = min(self.native_lanes, 16)
        if not self.device.is_host:  # a vector of pixels needs a gather, and its loads do not coalesce
            wanted = math.gcd(wanted, self.most_lanes) if self.vector_axis == -1 else 1
        lanes = pick("lanes", (1, 2, 4, 8, 16), wanted, lambda n: n <= self.most_lanes)
        wanted = 4 if self.window.taps <= 25 else 1
        while wanted > 1 and not self.device.is_host and self._items(lanes, wanted) < BUSY_ITEMS * self.device.threads:
            wanted //= 2
        tile = pick("tile", (1, 2, 4, 8), wanted, lambda n: n <= self.most_tile)
        unrolled = pick("unrolled", (False, True), False, lambda u: self.window.taps <= 25 or not u)
        *outer, columns = self._counts(lanes, tile).values()
        return Knobs(lanes, tile, unrolled, pick_group(pick, self.device, columns, math.prod(outer)))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        items = self._items(knobs.lanes, knobs.tile)
        return LoopFeatures(
            operations=items * self.window.taps * (knobs.tile + 6),
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_iterations=self.window.taps,
            tasks=ceil_div(items, math.prod(knobs.group)),
            group=math.prod(knobs.group),
            sums=knobs.tile,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, lanes = self.binder_for(knobs.lanes, knobs.tile), knobs.lanes
        counts = self._counts(lanes, knobs.tile)
        k, (*outer, columns) = Builder(self.workload.symbol, binder.index_type), counts.values()
        with k.grid((columns, math.prod(outer)), knobs.group) as (column, row):
            at = [each for _, each in sorted(zip(counts, [*unflatten(k, row, outer), column], strict=True))]
            for axis, step in ((self.vector_axis, lanes), (self.tile_axis, knobs.tile)):
                at[axis] = k.let(minimum(at[axis] * step, self.extents[axis] - step))

            def load(number: int, tap: Sequence[Index]) -> Expr:
                place = self.lanes_at(k, self.shifted(at, number), lanes)
                return read_tap(k, self.window, self.source, place, tap, self.start(), lanes)

            self.tile(k, at, lanes, knobs.tile, knobs.unrolled, load)
        return self.finish(binder, [k.finish()])
