"""Injective operators on a CPU: rows are cut into blocks, tasks share the blocks, and vectors sweep each."""

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from tuner.backends.builder import Builder
from tuner.backends.expressions import minimum
from tuner.backends.ir import Buffer, Index, Kernel, Var, type_of
from tuner.backends.plan import Plan
from tuner.templates.accessor import Accessor
from tuner.templates.injective.family import InjectiveSchedule
from tuner.templates.knobs import Stores, pick_stores, pick_tasks, prefetch_output
from tuner.templates.loops import ceil_div, flatten, round_up, share, unflatten, vectors
from tuner.templates.nest import Nest
from tuner.templates.space import Pick

_MOST_CHANNELS = 8


@dataclass(frozen=True)
class Knobs:
    channels: int
    lanes: int
    unroll: int
    stores: Stores
    ahead: int
    tasks: int


@dataclass(frozen=True)
class Layout:
    name: str
    value: Accessor
    output: Buffer
    outer: tuple[Index, ...]
    length: Index  # of a row
    block: Index
    blocks: Index  # in a row
    tasks: Index
    channels: int
    lanes: int
    unroll: int
    stores: Stores
    ahead: int


class CpuInjective(InjectiveSchedule[Knobs]):
    template = "injective.cpu"
    version = 1

    def knobs(self, pick: Pick) -> Knobs:
        extents, device, output = self.extents, self.device, self.workload.output
        itemsize = np.dtype(output.dtype).itemsize
        # A last axis too short for a vector, such as RGB, can be folded into the lanes of the axis before.
        foldable = len(extents) > 1 and extents[-1] <= _MOST_CHANNELS
        fold = pick("fold", (False, True), foldable and extents[-2] > extents[-1], lambda f: foldable or not f)
        channels, length = (extents[-1], extents[-2]) if fold else (1, extents[-1])

        native = self.native_lanes
        lanes = pick(
            "lanes",
            (1, 2, 4, 8, 16, 32, 64, 128),
            native if fold else 64 * native // device.vector_bytes,
            lambda n: min(native // 4, (length + 1) // 2) <= n <= min(4 * native, length),
        )
        unroll = pick("unroll", (1, 2, 4), 1, lambda n: n == 1 or (n * lanes <= length and not fold))
        stores = pick_stores(pick, device, output.nbytes, length * channels * itemsize, lanes * itemsize, self.general)
        uncached = self.bytes_moved > device.cache_bytes[1]
        ahead = pick("prefetch_bytes", (0, 256, 1024, 4096), 0, lambda n: n == 0 or uncached)
        tasks = pick_tasks(pick, device, self.bytes_moved, ceil_div(self.elements, 256))
        return Knobs(channels, lanes, unroll, stores, ahead, tasks)

    def nest(self, knobs: Knobs) -> Nest:
        row = self.extents[-2 if knobs.channels > 1 else -1]
        registers = ceil_div(knobs.lanes, self.native_lanes) * knobs.channels
        turns = self.elements / (knobs.lanes * knobs.channels)
        return Nest(
            operations=turns * (registers * len(self.workload.nodes) + 2 / knobs.unroll),
            vector_bytes=self.workload.output.nbytes / turns,
            inner_turns=row / knobs.lanes / knobs.unroll,
            tasks=knobs.tasks,
            sums=registers * knobs.unroll,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, output = self.binder(), self.workload.output
        *outer, length = self.extents[:-1] if knobs.channels > 1 else self.extents
        # Enough blocks that tasks get even shares, each starting on a cache line.
        rows = math.prod(outer)
        block = round_up(ceil_div(length, 1 if rows >= 8 * knobs.tasks else knobs.tasks), max(64, knobs.lanes))
        blocks = ceil_div(length, block)
        layout = Layout(
            name=self.workload.symbol,
            value=Accessor.bind(self.formula, self.groups, binder),
            output=Buffer(output.name, type_of(output.dtype)),
            outer=tuple(map(binder.size, outer)),
            length=binder.size(length),
            block=binder.size(block),
            blocks=binder.size(blocks),
            tasks=binder.size(min(knobs.tasks, rows * blocks)),
            channels=knobs.channels,
            lanes=knobs.lanes,
            unroll=knobs.unroll,
            stores=knobs.stores,
            ahead=knobs.ahead,
        )
        return self.finish(binder, [_kernel(layout, binder.variables)])


@lru_cache(maxsize=256)
def _kernel(layout: Layout, sizes: tuple[Var, ...]) -> Kernel:
    k, lanes, channels = Builder(layout.name), layout.lanes, layout.channels
    with k.parallel(layout.tasks) as task:
        first, end = share(k, task, layout.tasks, math.prod(layout.outer, start=layout.blocks))
        with k.loop("piece", first, end) as piece:
            *row, block = unflatten(k, piece, [*layout.outer, layout.blocks])
            row_start = k.let(flatten(row, layout.outer) * layout.length, "row")
            start = 0 if layout.blocks == 1 else k.let(block * layout.block)
            stop = minimum(start + layout.block, layout.length)
            origin = row_start if layout.stores in ("aligned", "streaming") and row else None
            for x in vectors(k, start, stop, lanes, layout.unroll, origin):
                for part in range(channels):
                    elements = range(part * lanes, (part + 1) * lanes)
                    if channels == 1:
                        value = layout.value.read(k, [*row, x], lanes, ahead=layout.ahead)
                    else:
                        spread = {-2: [e // channels for e in elements], -1: [e % channels for e in elements]}
                        value = layout.value.read(k, [*row, x, 0], lanes, spread=spread, ahead=layout.ahead)
                    position = (row_start + x) * channels + elements[0]
                    if layout.stores == "prefetched":
                        prefetch_output(k, layout.output, position, lanes)
                    k.store(layout.output, position, value, streaming=layout.stores == "streaming")
    return k.finish(sizes)
