"""A 3x3 convolution by Winograd's transforms on a CPU, with channels in the lanes.

for each block of tiles and of columns:
    for each strip of tiles: stage its pixels, and transform them
    for each panel of columns:
        for each point: sums[point][tile][column] = pixels[point][tile] @ weights[point][column]
        for each strip of tiles: transform its sums into results, and write those
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import count, maximum, minimum, select, zeros
from tuner.backends.ir.grammar import Expr, Index
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import least
from tuner.backends.runtime.plan import Plan
from tuner.templates.contraction.cpu_scratch import EpilogueBuffer
from tuner.templates.contraction.packing import panel_width
from tuner.templates.contraction.winograd.choice import best_tile
from tuner.templates.contraction.winograd.family import WinogradAlgorithm
from tuner.templates.contraction.winograd.transforms import Transforms
from tuner.templates.lowering.microkernel.cpu import ROWS, VECTORS, multiply, step_cycles, tile_shapes
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.staged import Part, Staged
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.knobs import evened_out
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_below, share, unflatten
from tuner.templates.scheduling.space import Pick

_STAGED_CHANNELS = 64


@dataclass(frozen=True)
class Knobs:
    lanes: int
    rows: int  # tiles in a register tile
    vectors: int  # in a panel
    tiles: int  # in a block, at most
    tile_blocks: Any
    column_blocks: Any
    grid: Grid

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


class _Strip(NamedTuple):
    """Neighbouring tiles of one row."""

    batch: Index
    top: Expr
    left: Expr
    tiles: Expr
    first: Expr  # the number of its first tile in the block


class _Points(NamedTuple):
    """Scratch of (point, tile, channel)."""

    staged: Staged
    plane: int

    @classmethod
    def allocate(cls, algorithm: "CpuWinograd", k: Builder, knobs: Knobs, channels: int) -> "_Points":
        # An odd number of cache lines in a plane spreads a tile's points over the cache's sets.
        plane = 16 * (ceil_div(knobs.tiles * channels, 16) | 1) if knobs.lanes > 1 else knobs.tiles * channels
        buffer = k.allocate("points", algorithm.element, algorithm.transforms.side**2 * plane)
        return cls(Staged(k, buffer, channels, knobs.lanes), plane)

    def load(self, point: Index, tile: Index, channel: Index, lanes: int = 1) -> Expr:
        return self.staged.load(tile, point * self.plane + channel, lanes)

    def store(self, point: Index, tile: Index, channel: Index, value: Expr) -> None:
        self.staged.store(tile, point * self.plane + channel, value)


class CpuWinograd(WinogradAlgorithm[Knobs]):
    def applies(self) -> bool:
        return not self.device.groups and super().applies()

    def is_preferred(self) -> bool:
        batch, columns, height, width = map(self.typical, self.node.shape)
        return best_tile(self.device, batch, self.product.depth, columns, height, width) == self.transforms.results

    def knobs(self, pick: Pick) -> Knobs:
        device, (depth, columns) = self.device, (self.product.depth, self.product.columns)
        points, total = self.transforms.side**2, math.prod(self.counts)
        widest = min(panel_width(min(depth, columns)), self.native_lanes)
        lanes = pick("lanes", (1, 2, 4, 8, 16), widest, lambda n: widest // 2 <= n <= widest)
        usual, registers = (
            self.typical(total),
            device.vector_registers - (not device.has_fma) - self.product.step_registers,
        )
        shapes = tile_shapes(usual, 1, ceil_div(columns, lanes), registers, False)
        across = pick("tile_vectors", VECTORS, shapes[0][1], lambda n: any(n == v for _, v in shapes))
        rows = pick("tile_rows", ROWS, next(m for m, n in shapes if n == across), lambda m: (m, across) in shapes)
        # Every block reads all the weights. Where those stay in the cache, the block's points should fit beside them.
        wanted = 24 if 4 * points * depth * columns <= device.cache_bytes[1] else 48
        units = pick("block_tiles", (1, 2, 4, 6, 8, 12, 16, 32), ceil_div(wanted, rows))
        all_units, panels = ceil_div(total, rows), ceil_div(columns, lanes * across)
        tile_blocks = ceil_div(all_units, units)
        by_columns = panels > 1 and ceil_div(usual, rows * units) < device.threads * (1 + (depth > 128))
        if pick("split_columns", (False, True), by_columns, lambda split: panels > 1 or not split):
            column_blocks = min(panels, max(2, device.threads))
            tile_blocks = upper_bound(tile_blocks, least(all_units, device.threads // column_blocks))
        else:
            column_blocks, tile_blocks = 1, evened_out(tile_blocks, all_units, tile_blocks, device.threads, 8)
        work = total * points * depth * columns // 2
        grid = pick_grid(pick, device, column_blocks, tile_blocks, work)
        return Knobs(lanes, rows, across, rows * units, tile_blocks, column_blocks, grid)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        total, points, depth, columns = (
            math.prod(self.counts),
            self.transforms.side**2,
            self.product.depth,
            self.product.columns,
        )
        steps = ceil_div(total, knobs.rows) * ceil_div(columns, knobs.width) * points * depth
        moved = total * points * (depth * knobs.column_blocks + columns)
        return LoopFeatures(
            operations=2 * steps * step_cycles(knobs.rows, knobs.vectors) + 10 * moved / knobs.lanes,
            vector_bytes=4 * knobs.lanes,
            inner_iterations=depth,
            tasks=self.typical(knobs.grid.tasks),
            working_bytes=4 * points * knobs.tiles * (depth + knobs.width),
            temporary_bytes=4 * moved,
            sums=knobs.rows * knobs.vectors,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, total, columns = self.binder(), math.prod(self.counts), self.product.columns
        k = Builder(self.workload.symbol, binder.index_type)
        pixels, sums = (_Points.allocate(self, k, knobs, n) for n in (self.product.depth, knobs.width))
        with knobs.grid.items(k) as (column_block, tile_block):
            first, end = share(k, tile_block, knobs.tile_blocks, ceil_div(total, knobs.rows))
            tiles = k.let(first * knobs.rows), k.let(minimum(end * knobs.rows, total))
            with self._strips(k, tiles) as strip:
                self._transform_pixels(k, knobs, strip, pixels)
            with k.loop("panel", *share(k, column_block, knobs.column_blocks, ceil_div(columns, knobs.width))) as panel:
                self._multiply(k, knobs, pixels, sums, k.let(tiles[1] - tiles[0]), panel)
                with self._strips(k, tiles) as strip:
                    self._write(k, knobs, strip, sums, panel)
        return self.finish(binder, [k.finish()])

    @contextmanager
    def _strips(self, k: Builder, tiles: tuple[Expr, Expr]) -> Iterator[_Strip]:
        across, step = self.counts[2], self.transforms.results
        with k.loop("strip", tiles[0] // across, ceil_div(tiles[1], across)) as strip:
            (batch, down), start = unflatten(k, strip, self.counts[:2]), k.let(strip * across)
            first, end = k.let(maximum(tiles[0], start)), k.let(minimum(tiles[1], start + across))
            yield _Strip(
                batch, k.let(down * step), k.let((first - start) * step), k.let(end - first), k.let(first - tiles[0])
            )

    def _longest_strip(self, knobs: Knobs) -> int:
        return min(knobs.tiles, self.counts[2]) if isinstance(self.counts[2], int) else knobs.tiles

    def _transform_pixels(self, k: Builder, knobs: Knobs, strip: _Strip, points: _Points) -> None:
        window, side, step, lanes = self.product.window, self.transforms.side, self.transforms.results, knobs.lanes
        chunk, pitch = min(_STAGED_CHANNELS, self.product.depth), self._longest_strip(knobs) * step + 2
        staged, half = (
            Staged.allocate(k, self.element, side * pitch, chunk, lanes),
            Staged.allocate(k, self.element, side, side * lanes, lanes),
        )
        start, length = k.let(strip.left - window.before[1]), k.let(strip.tiles * step + 2)
        low, high = (k.let(minimum(maximum(n - start, 0), length)) for n in (0, window.lengths[1]))
        with k.loop("chunk", 0, self.product.depth, chunk) as wanted:
            first = k.let(minimum(wanted, self.product.depth - chunk))
            with k.loop("line", 0, side) as line:
                y, own = k.let(strip.top + line - window.before[0]), staged.from_line(line * pitch)
                is_inside = k.let((y >= 0) & (y < window.lengths[0]) & (low < high))
                for span in ((0, select(is_inside, low, high)), (high, length)):
                    with k.loop("x", span[0] * staged.pitch, span[1] * staged.pitch, lanes) as x:
                        own.store(0, x, self.product.padding(self.element.times(lanes)))
                with k.when(is_inside):
                    own.from_line(low).fill(
                        self.product.left, [strip.batch, y], Part(start + low, high - low), Part(first, chunk), -1
                    )
            with k.loop("tile", 0, strip.tiles) as tile, k.loop("channel", 0, chunk, lanes) as ahead:
                channel = k.let(minimum(ahead, chunk - lanes))
                with k.loop("x", 0, side, unroll=side) as x:
                    column = [staged.load(n * pitch + tile * step + x, channel, lanes) for n in range(side)]
                    for n, value in enumerate(self.transforms.of_pixels(k, column)):
                        half.store(n, x * lanes, value)
                with k.loop("y", 0, side) as y:
                    row = [half.load(y, n * lanes, lanes) for n in range(side)]
                    for n, value in enumerate(self.transforms.of_pixels(k, row)):
                        points.store(y * side + n, strip.first + tile, first + channel, value)

    def _column(self, k: Builder, knobs: Knobs, panel: Expr, vector: Index) -> Expr:
        """The last vector overlaps the one before."""
        return k.let(minimum(panel * knobs.width + vector * knobs.lanes, self.product.columns - knobs.lanes))

    def _multiply(self, k: Builder, knobs: Knobs, pixels: _Points, held: _Points, tiles: Expr, panel: Expr) -> None:
        depth, weights, pitch = self.product.depth, self.product.right, panel_width(self.product.columns)
        assert weights.plain
        buffer = weights.plain.buffer
        assert buffer
        with k.loop("point", 0, self.transforms.side**2) as point, k.loop("tile", 0, tiles, knobs.rows) as tile:
            starts = [self.weights_at(k, self._column(k, knobs, panel, n), point) for n in range(knobs.vectors)]
            # Each register tile prefetches one vector's weights for the next point.
            upcoming = self.weights_at(
                k, self._column(k, knobs, panel, tile // knobs.rows * pitch // knobs.lanes % knobs.vectors), point + 1
            )
            lines = [k.let(minimum(tile + row, tiles - 1)) for row in range(knobs.rows)]
            sums = Sums.zeroed(k, knobs.rows, knobs.vectors, self.element.times(knobs.lanes), self.product.step)
            multiply(
                sums,
                lambda row, channel: pixels.load(point, lines[row], channel),
                lambda vector, channel: k.load(buffer, starts[vector] + channel * pitch, knobs.lanes),
                (0, depth),
                prefetch=lambda channel: k.prefetch(buffer, upcoming + channel * pitch),
            )
            for row, totals in enumerate(sums.rows):
                for vector, total in enumerate(totals):
                    held.store(point, tile + row, vector * knobs.lanes, total)

    def _write(self, k: Builder, knobs: Knobs, strip: _Strip, sums: _Points, panel: Expr) -> None:
        side, step, lanes, (height, width) = (
            self.transforms.side,
            self.transforms.results,
            knobs.lanes,
            self.node.shape[2:],
        )
        pitch, half = self._longest_strip(knobs) * step, Staged.allocate(k, self.element, step, side * lanes, lanes)
        is_float = self.element.kind == "f"
        results = EpilogueBuffer(k, self.product, self.element, step * pitch, knobs.width, lanes)
        columns = self._column(k, knobs, panel, 0), k.let(self._column(k, knobs, panel, knobs.vectors - 1) + lanes)
        with k.loop("tile", 0, strip.tiles) as tile, k.loop("vector", 0, knobs.vectors) as vector:
            column, probe = self._column(k, knobs, panel, vector), k.variable(zeros(self.element.times(lanes)), "probe")
            with k.loop("x", 0, side, unroll=side) as x:
                line = [sums.load(n * side + x, strip.first + tile, vector * lanes, lanes) for n in range(side)]
                for n, value in enumerate(self.transforms.of_sums(k, line)):
                    half.store(n, x * lanes, value)
            with k.loop("y", 0, step, unroll=step) as y:
                row = self.transforms.of_sums(k, [half.load(y, n * lanes, lanes) for n in range(side)])
                for n, value in enumerate(row):
                    results.keep(y * pitch + tile * step + n, column - columns[0], value)
                if is_float:
                    k.assign(probe, probe + reduce(add, row))
            if is_float:
                with (
                    k.when(count((probe - probe).eq(0.0)) < lanes),
                    k.loop("y", 0, step) as y,
                    k.loop("x", tile * step, (tile + 1) * step) as x,
                ):
                    pixel = [minimum(strip.top + y, height - 1), minimum(strip.left + x, width - 1)]
                    results.keep(y * pitch + x, column - columns[0], self.direct(k, strip.batch, pixel, column, lanes))
        length, widest = (
            k.let(minimum(strip.tiles * step, width - strip.left)),
            min(lanes, power_below(self.typical(width))),
        )
        with k.loop("y", 0, minimum(step, height - strip.top)) as y, ExitStack() as branch:
            first = k.let((strip.top + y) * width + strip.left)
            if widest > 1 and self.product.result.is_contiguous(-2):
                with k.when(length < widest):
                    results.write(strip.batch, 0, (first, first + length), columns, 1, y * pitch)
                branch.enter_context(k.otherwise())
            results.write(strip.batch, 0, (first, first + length), columns, widest, y * pitch)


# The weights are packed for one size of tile, so each size is an algorithm.
class CpuWinograd2(CpuWinograd):
    name, transforms = "winograd_2", Transforms(2)


class CpuWinograd4(CpuWinograd):
    name, transforms = "winograd_4", Transforms(4)


class CpuWinograd6(CpuWinograd):
    name, transforms = "winograd_6", Transforms(6)
