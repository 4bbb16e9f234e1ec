"""Resize on work-groups: its knobs, and its launches. The passes share one launch, or have one each."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from tuner.backends.ir.grammar import Buffer
from tuner.backends.ir.sizes.symbols import content
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Plan, Slot
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import Formula
from tuner.templates.resize.arithmetic import Arithmetic
from tuner.templates.resize.family import BorderedResize
from tuner.templates.resize.gpu.kernels import Layout, Tile, Tiling, kernel
from tuner.templates.resize.meaning.taps import Taps
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.knobs import pick_group
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div
from tuner.templates.scheduling.space import Pick

_ROWS = (1, 2, 4, 8, 16, 32)


@dataclass(frozen=True)
class Knobs:
    order: list[int]
    separate: bool
    tiled: bool
    tiling: Tiling


class GpuResize(BorderedResize[Knobs]):
    name = "resize"
    version = 2
    rolls = False

    def applies(self) -> bool:
        return bool(self.device.groups)

    def _extents(self, order: Sequence[int]) -> list[list[Any]]:
        """The extents of the dimensions after each pass."""
        return [
            [d.size if number in order[: done + 1] else d.length for number, d in enumerate(self.dimensions)]
            for done in range(len(order))
        ]

    def _separate_cost(self, order: Sequence[int]) -> int:
        """The cost in taps of separate passes, counting a round trip through memory as four."""
        counts = [self.taps(d).count for d in order]
        return sum(
            self.typical(math.prod(n)) * (count + 4) for n, count in zip(self._extents(order), counts, strict=True)
        )

    def _tiled_cost(self, order: Sequence[int], height: int) -> float:
        """The cost in taps with a tile of `height` output rows. A tap in local memory counts as half."""
        last = self.taps(order[-1])
        earlier = math.prod(self.taps(d).count for d in order[:-1])
        return self.elements * (earlier * self._bands(order[-1], height)[1] / min(height, last.size) + last.count / 2)

    @cached_property
    def _bands(self) -> Callable[[int, int], tuple[Array, int]]:
        dimensions = self.dimensions

        @cache
        def bands(dimension: int, height: int) -> tuple[Array, int]:
            """The first input row of each band of `height` output rows, and the most rows that any band reads."""
            taps = dimensions[dimension].taps
            assert isinstance(taps, Taps)
            edges = np.arange(0, taps.size, height)
            firsts = np.minimum.reduceat(taps.starts, edges)
            return firsts, int((np.maximum.reduceat(taps.starts, edges) - firsts).max()) + taps.count

        return bands

    def _arithmetic(self, order: Sequence[int]) -> list[Arithmetic]:
        return [self.formats.arithmetic(False, d == order[0], d == order[-1]) for d in order]

    def knobs(self, pick: Pick) -> Knobs:
        limits, host = self.device.groups, self.device.is_host
        assert limits
        resized = [d for d, dimension in enumerate(self.dimensions) if dimension.taps]
        several = len(resized) > 1 and self.op.mode != "nearest"
        orders = {False: resized, True: resized[::-1]}
        cheaper = self._separate_cost(orders[True]) <= self._separate_cost(orders[False])
        order = orders[pick("inner_first", (False, True), cheaper, lambda i: (i or several) and self.allows(orders[i]))]
        temp_itemsize = self._arithmetic(order)[0].result.itemsize
        row, last = self.typical(self.dimensions[-2].size * self.channels), order[-1]

        def fits(columns: int, height: int) -> bool:
            return self._bands(last, height)[1] * columns * temp_itemsize <= limits.local_bytes

        # Fused, a work-item reads the product of the passes' taps. Separate passes go through memory, and a tile
        # keeps the rows that the last pass reads in local memory.
        fused = self.elements * math.prod(self.taps(d).count for d in resized)
        separate_cost = self._separate_cost(order)
        can_tile = several and last < len(self.dimensions) - 2 and isinstance(self.table(last), Taps) and fits(8, 1)
        tiled_cost = self._tiled_cost(order, 32) if can_tile and fits(32, 32) else math.inf
        can_separate = (
            several
            and max(self.typical(math.prod(n)) for n in self._extents(order)[:-1]) * temp_itemsize
            <= limits.allocation_bytes
        )
        separate = pick(
            "separate_passes",
            (False, True),
            separate_cost < min(fused, tiled_cost),
            lambda s: can_separate if s else fused < 50 * separate_cost or can_tile or not can_separate,
        )
        tiled = pick(
            "local_tile",
            (False, True),
            tiled_cost < fused * (1 if host else 0.7),
            lambda t: can_tile and not separate if t else separate or fused < 50 * separate_cost or not can_tile,
        )

        # On a GPU, a vector that takes several loads keeps neighbouring work-items' accesses from coalescing.
        whole = math.gcd(
            content(self.channels), self.device.vector_bytes // temp_itemsize if host else 16 // temp_itemsize
        )
        wanted = (16 if whole < 4 else whole) if host else whole
        lanes = pick("lanes", (1, 2, 4, 8, 16), wanted, lambda n: n <= row and (not tiled or fits(8 * n, 1)))
        height = self.taps(last).size if tiled else max(1, self.elements // row)
        wanted = 32 if host else 4
        rows = pick("rows", _ROWS, wanted, lambda n: n < 2 * height and (not tiled or fits(8 * lanes, n)))
        group = pick_group(
            pick,
            self.device,
            ceil_div(row, lanes),
            ceil_div(height, rows),
            (16, 1) if host else (32, 8) if tiled else None,
            lambda across, down: not tiled or fits(across * lanes, down * rows),
        )
        return Knobs(order, separate, tiled, Tiling(lanes, rows, group))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        tiling, (across, down) = knobs.tiling, knobs.tiling.group
        row, taps = self.dimensions[-2].size * self.channels, math.prod(t.count for t in self.formats.tables)
        reads: float = self._separate_cost(knobs.order) if knobs.separate else self.elements * taps
        local_tile_bytes = 0
        if knobs.tiled:
            reads = self._tiled_cost(knobs.order, down * tiling.rows)
            local_tile_bytes = 4 * self._bands(knobs.order[-1], down * tiling.rows)[1] * across * tiling.lanes
        return LoopFeatures(
            operations=reads / math.gcd(tiling.lanes, self.channels) + 8 * self.elements / tiling.lanes / tiling.rows,
            vector_bytes=tiling.lanes * self.output.type.itemsize,
            inner_iterations=tiling.rows,
            tasks=ceil_div(row, tiling.lanes * across) * ceil_div(self.elements // row, tiling.rows * down),
            group=across * down,
            working_bytes=local_tile_bytes,
            temporary_bytes=8 * sum(map(math.prod, self._extents(knobs.order)[:-1])) * knobs.separate,
        )

    def _tile(self, knobs: Knobs, binder: Binder) -> Tile:
        last, height = knobs.order[-1], knobs.tiling.rows * knobs.tiling.group[1]
        firsts, span = self._bands(last, height)
        table = binder.table("firsts", firsts.astype(binder.index_type.dtype))
        return Tile(table, span, self.taps(last).length)

    def lower(self, knobs: Knobs) -> Plan:
        order, dimensions, channels = knobs.order, self.dimensions, self.channels
        arithmetic, extents = self._arithmetic(order), self._extents(order)
        ends = range(1, len(order) + 1) if knobs.separate else [len(order)]
        temporaries = [
            Slot(f"pass{end}", tuple(extents[end - 1]), arithmetic[end - 1].result.dtype.name) for end in ends[:-1]
        ]
        binder = self.binder(*temporaries)
        groups = [d.loops for d in dimensions[:-2]] + [dimensions[-2].loops + dimensions[-1].loops]

        layouts, source = [], Accessor.bind(self.before, groups)
        for (start, end), temporary in itertools.zip_longest(itertools.pairwise([0, *ends]), temporaries):
            *outer, width = extents[end - 1][:-1]
            output = Buffer(temporary.name, arithmetic[end - 1].result) if temporary else self.output
            layouts.append(
                Layout(
                    name=f"{self.workload.symbol}{end}",
                    index_type=binder.index_type,
                    source=source,
                    result=output if temporary else Writer.bind(self.after, self.outputs, groups),
                    outer=tuple(outer),
                    width=width,
                    channels=channels,
                    within_pixel=channels % knobs.tiling.lanes == 0,
                    passes=tuple(
                        (d, Pass.bind(self.formats, how, self.table(d), binder))
                        for d, how in zip(order[start:end], arithmetic[start:end], strict=True)
                    ),
                    tiling=knobs.tiling,
                    tile=self._tile(knobs, binder) if knobs.tiled else None,
                    rolls=self.rolls,
                )
            )
            if temporary:
                rank = len(dimensions)
                by_row = [(d,) for d in range(rank - 2)] + [(rank - 2, rank - 1)]
                source = Accessor.bind(Formula.of_buffer(output, temporary.shape), by_row)
        kernels = [kernel(layout) for layout in layouts]
        return self.finish(binder, [*kernels, *self.border_kernels(binder)], temporaries)
