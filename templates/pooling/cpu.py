"""Pooling on a CPU.

for each block of channels and of lines: copy its input with the padding, unless it can be read in place
    for each tile of it: for each tap: update the tile's vectors
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Expr, Index, splat
from tuner.backends.ir.sizes.symbols import Size, least
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.reads import Along, Read, Run
from tuner.templates.lowering.padded_tile import PaddedTile, Staging, can_lie_in_place
from tuner.templates.pooling.family import PoolingAlgorithm
from tuner.templates.scheduling.knobs import evened_out, pick_tasks, prefetch_output
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import Span, ceil_div, share, unflatten
from tuner.templates.scheduling.space import Pick

_POWERS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 1024)


@dataclass(frozen=True)
class Knobs:
    lanes: int
    tile: int
    unrolled: bool
    staged: bool
    line_blocks: Any
    channel_blocks: Any
    prefetches: bool
    tasks: Any


class CpuPooling(PoolingAlgorithm[Knobs]):
    def applies(self) -> bool:
        return not self.device.groups and super().applies()

    def _steps(self, lanes: int, tile: int) -> list[int]:
        """The extent of one tile along each axis."""
        steps = [1] * len(self.extents)
        steps[self.vector_axis], steps[self.tile_axis] = lanes, tile
        return steps

    def _tile_counts(self, steps: Sequence[int]) -> tuple[Any, Any]:
        """The number of tiles along the first spatial axis, and along the channels."""
        return ceil_div(self.extents[1], steps[1]), ceil_div(self.extents[-1], steps[-1])

    def _padded_tile_bytes(self, lines: Size, channels: Size) -> int:
        reaches = [self.window.reach(0, lines), *map(self.window.reach, range(1, len(self.op.kernel)))]
        return self.typical(math.prod(reaches) * channels) * self.element.itemsize

    def knobs(self, pick: Pick) -> Knobs:
        device, window, native = self.device, self.window, self.native_lanes
        widest = min(self.most_lanes, native)
        lanes = pick("lanes", (1, 2, 4, 8, 16, 32, 64), native, lambda n: widest // 4 < n <= widest)
        tiles, longest = (1, 2, 3, 4, 5, 6, 7, 8, 10), min(self.most_tile, device.vector_registers // 3 + 1)
        wanted = min((n for n in tiles if n <= longest), key=lambda n: ceil_div(self.most_tile, n) * (n + 2))
        tile = pick("tile", tiles, wanted, lambda n: n <= longest)
        unrolled = pick(
            "unrolled", (False, True), bool(self.weights) or window.taps <= 9, lambda u: window.taps <= 49 or not u
        )
        direct = can_lie_in_place(self.source, window)
        staged = pick(
            "staged", (False, True), not direct or self.source.stride(self.vector_axis) != 1, lambda s: s or direct
        )

        steps = self._steps(lanes, tile)
        lines, channels = self._tile_counts(steps)
        # For sequential reads, a block takes all channels if they are innermost, and otherwise one plane.
        # A large window reads each pixel many times, which gains more from two cache lines' worth that stay in L1.
        wanted = 1 if self.vector_axis == -2 else 1024 if window.taps <= 9 else 128 // device.vector_bytes
        width = pick("block_channels", _POWERS, wanted, lambda n: n < 2 * self.typical(channels))
        capacity = device.cache_bytes[0] if self.vector_axis == -2 else device.cache_bytes[1] // 2
        fitting = [
            n for n in _POWERS if self._padded_tile_bytes(n * steps[1], least(width, channels) * steps[-1]) <= capacity
        ]
        height = pick(
            "block_lines", _POWERS, max(fitting, default=1), lambda n: not isinstance(lines, int) or n < 2 * lines
        )
        line_blocks, channel_blocks = ceil_div(lines, height), ceil_div(channels, width)
        others = self.extents[0] * channel_blocks
        line_blocks = evened_out(line_blocks, lines, others, device.threads, 4)
        uncached = self.bytes_moved > device.cache_bytes[1]
        prefetches = pick("prefetch_output", (False, True), False, lambda p: uncached or not p)
        tasks = pick_tasks(pick, device, self.workload.work * (1 + window.taps // 8), others * line_blocks)
        return Knobs(lanes, tile, unrolled, staged, line_blocks, channel_blocks, prefetches, tasks)

    def _block(self, knobs: Knobs) -> tuple[Any, Any]:
        """The maximum number of lines and channels in one block."""
        lines, channels = self._tile_counts(steps := self._steps(knobs.lanes, knobs.tile))
        return ceil_div(lines, knobs.line_blocks) * steps[1], ceil_div(channels, knobs.channel_blocks) * steps[-1]

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        tiles = math.prod(map(ceil_div, self.extents, self._steps(knobs.lanes, knobs.tile)))
        tile_bytes = self._padded_tile_bytes(*self._block(knobs))
        copied = knobs.staged * tile_bytes * self.extents[0] * knobs.line_blocks * knobs.channel_blocks
        each = self.window.taps * (knobs.tile + 2) + knobs.tile * len(self.workload.nodes)
        return LoopFeatures(
            operations=tiles * each + 2 * copied / self.device.vector_bytes,
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_iterations=self._block(knobs)[1] / knobs.lanes,
            tasks=knobs.tasks,
            working_bytes=tile_bytes,
            temporary_bytes=copied,
            sums=knobs.tile,
        )

    def lower(self, knobs: Knobs) -> Plan:
        k, steps, extents = Builder(self.workload.symbol), self._steps(knobs.lanes, knobs.tile), self.extents
        blocks, interleaved = [extents[0], knobs.channel_blocks, knobs.line_blocks], self.vector_axis == -1
        with k.parallel(knobs.tasks) as task, k.loop("piece", *share(k, task, knobs.tasks, math.prod(blocks))) as piece:
            batch, channel_block, line_block = unflatten(k, piece, blocks)
            spans: list[Span] = [(0, n) for n in extents]
            for axis, block, count in ((1, line_block, knobs.line_blocks), (-1, channel_block, knobs.channel_blocks)):
                if count != 1:
                    first, end = share(k, k.index(block), count, ceil_div(extents[axis], steps[axis]))
                    start = k.let(minimum(first * steps[axis], extents[axis] - steps[axis]))
                    spans[axis] = start, k.let(minimum(end * steps[axis], extents[axis]))
            if knobs.staged:
                fill, lanes = self.start(), knobs.lanes if interleaved else self.native_lanes
                staging = Staging(k, self.window, fill, *self._block(knobs), interleaved, lanes)
                staging.copy(self.source, batch, spans[1], spans[-1])
                padded = staging.tile(spans[1], spans[-1])
            else:
                padded = PaddedTile.in_place(k, self.source, batch)
            with ExitStack() as loops:
                at, spatial = [batch] * len(extents), range(1, len(extents) - 1)
                for axis in (*spatial, -1) if interleaved else (-1, *spatial):
                    x = loops.enter_context(k.loop("x", *spans[axis], steps[axis]))
                    at[axis] = k.let(minimum(x, extents[axis] - steps[axis])) if extents[axis] % steps[axis] else x
                self._tile(k, padded, at, knobs)
        return self.finish(self.binder_for(knobs.lanes, knobs.tile), [k.finish()])

    def _tile(self, k: Builder, padded: PaddedTile, at: Sequence[Index], knobs: Knobs) -> None:
        window = self.window
        corner = k.let(padded.origin + padded.offset(at[1:-1], window.strides) + at[-1] * padded.pitches[-1])
        strides = [0, *(pitch * stride for pitch, stride in zip(padded.pitches, (*window.strides, 1), strict=True))]

        def load(number: int, tap: Sequence[Index]) -> Expr:
            start = corner + (padded.offset(tap, window.dilations) + number * strides[self.tile_axis])
            read = Read(padded.buffer, start, ((Run(None, strides[self.vector_axis]),),))
            return splat(read.load(k, [Along(0, range(knobs.lanes))], knobs.lanes), knobs.lanes)

        for number in range(knobs.tile * knobs.prefetches):
            prefetch_output(k, self.outputs, self.result.target.position(self.shifted(at, number)), knobs.lanes)
        self.tile(k, at, knobs.lanes, knobs.tile, knobs.unrolled, load)
