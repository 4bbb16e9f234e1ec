"""Injective operators on a CPU. Rows are split into blocks, which tasks share and process with vector loops."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Index, Kernel
from tuner.backends.ir.sizes.functions import either, is_at_least
from tuner.backends.ir.sizes.symbols import dims_of, least
from tuner.templates.fusion.accessor import Writer
from tuner.templates.fusion.formula import Formula, restricted
from tuner.templates.injective.family import InjectiveAlgorithm
from tuner.templates.operators.affine import Range, whole_box
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.knobs import Stores, pick_stores, pick_tasks, prefetch_output
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, counted, power_below, round_up, share, vectors
from tuner.templates.scheduling.space import Pick

_MOST_CHANNELS = 8
_MOST_SEGMENTS = 16


@dataclass(frozen=True)
class Knobs:
    fold: bool
    channels: int
    lanes: int
    unroll: int
    stores: Stores
    ahead: int
    tasks: Any


@dataclass(frozen=True)
class Segment:
    """A column range of every row, within which no concatenation switches to its next operand."""

    result: Writer
    length: Index
    block: Index
    lanes: int


@dataclass(frozen=True)
class Layout:
    name: str
    outer: tuple[Index, ...]
    segments: tuple[Segment, ...]
    blocks: Index  # in a segment
    tasks: Index
    fold: bool
    channels: int
    unroll: int
    stores: Stores
    realigns: bool
    ahead: int


class CpuInjective(InjectiveAlgorithm[Knobs]):
    name = "injective"

    def applies(self) -> bool:
        return not self.device.groups

    def knobs(self, pick: Pick) -> Knobs:
        extents, device, output = self.extents, self.device, self.workload.output
        itemsize = np.dtype(output.dtype).itemsize
        # A last axis too short for a vector, such as RGB, can be folded into the lanes of the axis before.
        foldable = len(extents) > 1 and isinstance(extents[-1], int) and extents[-1] <= _MOST_CHANNELS
        foldable = foldable and self.formula.target.strides[self.groups[-2][-1]] == extents[-1]
        wanted = foldable and self.typical(extents[-2]) > extents[-1]
        fold = pick("fold", (False, True), wanted, lambda f: foldable or not f)
        channels, row = (extents[-1], extents[-2]) if fold else (1, extents[-1])

        native, length = self.native_lanes, self.typical(row)
        lanes = pick(
            "lanes",
            (1, 2, 4, 8, 16, 32, 64, 128),
            native if fold else 64 * native // device.vector_bytes,
            lambda n: min(native // 4, (length + 1) // 2) <= n <= min(4 * native, length),
        )
        unroll = pick("unroll", (1, 2, 4), 1, lambda n: n == 1 or (n * lanes <= length and not fold))
        stores = pick_stores(pick, self, row * channels * itemsize, lanes * itemsize)
        uncached = self.bytes_moved > device.cache_bytes[1]
        ahead = pick("prefetch_bytes", (0, 256, 1024, 4096), 0, lambda n: n == 0 or uncached)
        tasks = pick_tasks(pick, device, self.workload.work, ceil_div(self.elements, 256))
        return Knobs(fold, channels, lanes, unroll, stores, ahead, tasks)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        row = self.extents[-2 if knobs.fold else -1]
        registers = ceil_div(knobs.lanes, self.native_lanes) * knobs.channels
        iterations = self.elements / (knobs.lanes * knobs.channels)
        return LoopFeatures(
            operations=iterations * (registers * len(self.workload.nodes) + 2 / knobs.unroll),
            vector_bytes=self.workload.output.nbytes / iterations,
            inner_iterations=row / knobs.lanes / knobs.unroll,
            tasks=knobs.tasks,
            sums=registers * knobs.unroll,
        )

    def kernel(self, knobs: Knobs, binder: Binder, name: str) -> Kernel:
        row = len(self.groups) - 1 - knobs.fold
        outer, length = self.extents[:row], self.extents[row]
        # Enough blocks that tasks get even shares, each starting on a cache line.
        rows, grain = math.prod(outer), max(64, knobs.lanes)
        parts = either(is_at_least(rows, 8 * knobs.tasks), 1, knobs.tasks)
        blocks = ceil_div(length, round_up(ceil_div(length, parts), grain))
        segments = []
        for formula in self._segments(self.groups[row]):
            extent, result = formula.extent(self.groups[row]), Writer.bind(formula, self.outputs, self.groups)
            block, lanes = (
                round_up(ceil_div(extent, blocks), grain),
                min(knobs.lanes, power_below(self.typical(extent))),
            )
            binder.need(extent, lanes)
            segments.append(Segment(result, extent, block, lanes))
        starts_anywhere = bool(outer or self.formula.target.offset or self.formula.cuts)
        layout = Layout(
            name=name,
            outer=tuple(outer),
            segments=tuple(segments),
            blocks=blocks,
            tasks=least(knobs.tasks, rows * blocks),
            fold=knobs.fold,
            channels=knobs.channels,
            unroll=knobs.unroll,
            stores=knobs.stores,
            realigns=knobs.stores in ("aligned", "streaming") and starts_anywhere,
            ahead=knobs.ahead,
        )
        return _kernel(layout)

    def _segments(self, row: Sequence[int]) -> list[Formula]:
        formula = self.formula
        cuts: list[Any] = [position for loop, position in formula.cuts if (loop,) == row]
        if not 0 < len(cuts) < _MOST_SEGMENTS or dims_of([*cuts, formula.loops[row[0]]]):
            return [formula]
        loop, whole = row[0], whole_box(formula.loops)
        spans = [Range(start, stop - start) for start, stop in pairwise([0, *sorted(cuts), formula.loops[loop]])]
        return [
            restricted(self.workload, formula, (*whole[:loop], span, *whole[loop + 1 :]), self.strides)
            for span in spans
        ]


def _kernel(layout: Layout) -> Kernel:
    k = Builder(layout.name)
    with k.parallel(layout.tasks) as task:
        first, end = share(k, task, layout.tasks, math.prod(layout.outer, start=layout.blocks))
        for *row, block in counted(k, first, end, [*layout.outer, layout.blocks]):
            for segment in layout.segments:
                _sweep(k, layout, segment, row, 0 if layout.blocks == 1 else k.let(block * segment.block))
    return k.finish()


def _sweep(k: Builder, layout: Layout, segment: Segment, row: Sequence[Index], start: Index) -> None:
    result, lanes, channels, folded = segment.result, segment.lanes, layout.channels, [0] * layout.fold
    row_start = k.let(result.target.position([*row, 0, *folded]), "row")
    stop = minimum(start + segment.block, segment.length)
    for x in vectors(k, start, stop, lanes, layout.unroll, row_start // channels if layout.realigns else None):
        for part in range(channels):
            elements = range(part * lanes, (part + 1) * lanes)
            spread = {-2: [e // channels for e in elements], -1: [e % channels for e in elements]} if folded else None
            values = result.values(k, [*row, x, *folded], lanes, spread=spread, ahead=layout.ahead)
            position = row_start + x * channels + elements[0]
            if layout.stores == "prefetched":
                prefetch_output(k, result.outputs, position, lanes)
            result.store(k, position, values, streaming=layout.stores == "streaming")
