"""Pooling on a CPU.

for each block of channels and of lines: copy its input with the padding, unless it can be read in place
    for each tile of it: for each tap: update the tile's vectors
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Expr, Index, splat
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.reads import Along, Read, Run
from tuner.templates.lowering.padded_tile import PaddedTile, Staging, can_lie_in_place
from tuner.templates.pooling.family import PoolingAlgorithm
from tuner.templates.scheduling.knobs import pick_tasks, prefetch_output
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
    line_blocks: int
    channel_blocks: int
    prefetches: bool
    tasks: int


class CpuPooling(PoolingAlgorithm[Knobs]):
    def applies(self) -> bool:
        return not self.device.groups and super().applies()

    def _steps(self, lanes: int, tile: int) -> list[int]:
        """How far one tile reaches along each axis."""
        steps = [1] * len(self.extents)
        steps[self.vector_axis], steps[self.tile_axis] = lanes, tile
        return steps

    def _units(self, steps: Sequence[int]) -> tuple[int, int]:
        """Tiles along the first spatial axis, and along the channels."""
        return ceil_div(self.extents[1], steps[1]), ceil_div(self.extents[-1], steps[-1])

    def _band_bytes(self, lines: int, channels: int) -> int:
        reaches = [self.window.reach(0, lines), *map(self.window.reach, range(1, len(self.op.kernel)))]
        return math.prod(n for n in reaches if isinstance(n, int)) * channels * self.element.itemsize

    def knobs(self, pick: Pick) -> Knobs:
        device, window, native = self.device, self.window, self.native_lanes
        widest = min(self.most_lanes, native)
        lanes = pick("lanes", (1, 2, 4, 8, 16, 32, 64), native, lambda n: widest // 4 < n <= widest)
        tiles, longest = (1, 2, 3, 4, 5, 6, 7, 8, 10), min(self.most_tile, device.vector_registers // 3 + 1)
        wanted = min((n for n in tiles if n <= longest), key=lambda n: ceil_div(self.most_tile, n) * (n + 2))
        tile = pick("tile", tiles, wanted, lambda n: n <= longest)
        unrolled = pick("unrolled", (False, True), window.taps <= 9, lambda u: window.taps <= 49 or not u)
        direct = can_lie_in_place(self.source, window)
        staged = pick(
            "staged", (False, True), not direct or self.source.stride(self.vector_axis) != 1, lambda s: s or direct
        )

        steps = self._steps(lanes, tile)
        lines, channels = self._units(steps)
        # Whole pixels are read in one stream, and so are planes one at a time.
        wanted = 1 if self.vector_axis == -2 else 1024
        width = pick("block_channels", _POWERS, wanted, lambda n: n < 2 * channels)
        room = device.cache_bytes[0] if self.vector_axis == -2 else device.cache_bytes[1] // 2
        fitting = [n for n in _POWERS if self._band_bytes(n * steps[1], min(width, channels) * steps[-1]) <= room]
        height = pick("block_lines", _POWERS, max(fitting, default=1), lambda n: n < 2 * lines)
        line_blocks, channel_blocks = ceil_div(lines, height), ceil_div(channels, width)
        if (others := self.extents[0] * channel_blocks) % device.threads and others < 4 * device.threads:
            line_blocks = min(lines, ceil_div(line_blocks, device.threads) * device.threads)
        uncached = self.bytes_moved > device.cache_bytes[1]
        prefetches = pick("prefetch_output", (False, True), False, lambda p: uncached or not p)
        tasks = pick_tasks(pick, device, self.bytes_moved * (1 + window.taps // 8), others * line_blocks)
        return Knobs(lanes, tile, unrolled, staged, line_blocks, channel_blocks, prefetches, tasks)

    def _block(self, knobs: Knobs) -> tuple[int, int]:
        """The most lines and channels in one."""
        lines, channels = self._units(steps := self._steps(knobs.lanes, knobs.tile))
        return ceil_div(lines, knobs.line_blocks) * steps[1], ceil_div(channels, knobs.channel_blocks) * steps[-1]

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        tiles = math.prod(map(ceil_div, self.extents, self._steps(knobs.lanes, knobs.tile)))
        band = self._band_bytes(*self._block(knobs))
        copied = knobs.staged * band * self.extents[0] * knobs.line_blocks * knobs.channel_blocks
        each = self.window.taps * (knobs.tile + 2) + knobs.tile * len(self.workload.nodes)
        return LoopFeatures(
            operations=tiles * each + 2 * copied / self.device.vector_bytes,
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_turns=self._block(knobs)[1] / knobs.lanes,
            tasks=knobs.tasks,
            working_bytes=band,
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
                if count > 1:
                    first, end = share(k, k.index(block), count, ceil_div(extents[axis], steps[axis]))
                    start = k.let(minimum(first * steps[axis], extents[axis] - steps[axis]))
                    spans[axis] = start, k.let(minimum(end * steps[axis], extents[axis]))
            if knobs.staged:
                fill, lanes = self.start(), knobs.lanes if interleaved else self.native_lanes
                staging = Staging(k, self.window, fill, *self._block(knobs), interleaved, lanes)
                staging.copy(self.source, batch, spans[1], spans[-1])
                band = staging.band(spans[1], spans[-1])
            else:
                band = PaddedTile.in_place(k, self.source, batch)
            with ExitStack() as loops:
                at, spatial = [batch] * len(extents), range(1, len(extents) - 1)
                for axis in (*spatial, -1) if interleaved else (-1, *spatial):
                    x = loops.enter_context(k.loop("x", *spans[axis], steps[axis]))
                    at[axis] = k.let(minimum(x, extents[axis] - steps[axis])) if extents[axis] % steps[axis] else x
                self._tile(k, band, at, knobs)
        return self.finish(self.binder(), [k.finish()])

    def _tile(self, k: Builder, band: PaddedTile, at: Sequence[Index], knobs: Knobs) -> None:
        window = self.window
        corner = k.let(band.origin + band.offset(at[1:-1], window.strides) + at[-1] * band.pitches[-1])
        apart = [0, *(pitch * stride for pitch, stride in zip(band.pitches, (*window.strides, 1), strict=True))]

        def load(number: int, tap: Sequence[Index]) -> Expr:
            start = corner + (band.offset(tap, window.dilations) + number * apart[self.tile_axis])
            read = Read(band.buffer, start, ((Run(None, apart[self.vector_axis]),),))
            return splat(read.load(k, [Along(0, range(knobs.lanes))], knobs.lanes), knobs.lanes)

        for number in range(knobs.tile * knobs.prefetches):
            prefetch_output(k, self.outputs, self.result.target.position(self.moved(at, number)), knobs.lanes)
        self.tile(k, at, knobs.lanes, knobs.tile, knobs.unrolled, load)
