"""Bytes on AVX2 at the speed of `pmaddubsw`, which is exact only for small weights, where a few weights are large.

Each large word is split into two small ones, and the second joins a list for its column. The rows lie in the lanes, so
that one entry of that list is one more step for one column.

for each block of columns, for each panel of rows:
    copy what the rows' windows see, and transpose it
    for each group of columns:
        for each four columns, for each word: sums[column][vector] += weights[column] . left[vector]
        for each entry of these columns' lists: do the same
        transpose the sums, and write them
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import BLOCK_BYTES, minimum
from tuner.backends.ir.grammar import Buffer, Expr, Index, splat
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import aligned_empty
from tuner.backends.runtime.plan import Plan
from tuner.templates.contraction.family import Product
from tuner.templates.contraction.integer.algorithms import InWords
from tuner.templates.contraction.meaning import FEW_IN, in_words, large
from tuner.templates.contraction.packing import Panels
from tuner.templates.lowering.microkernel.cpu import multiply
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.staged import Staged
from tuner.templates.lowering.transposes import transposed_pieces
from tuner.templates.lowering.windows import nearest_pixel
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.knobs import evened_out
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_below, round_up, share, unflatten, vectors
from tuner.templates.scheduling.space import Pick

_COLUMNS = 4
"""In a register tile."""
_PLACES = 256
"""An entry holds its step times this, plus its column modulo this."""
_AHEAD = 512
_PIECE = BLOCK_BYTES // 4


@dataclass(frozen=True)
class SplitWords(Panels):
    """Small words as (columns / 4, steps, 4), then where each column's list starts, and then the lists' entries.

    An entry is its place, and then its word.
    """

    columns: int = 0
    steps: int = 0

    @classmethod
    def of_product(cls, columns: int, steps: int) -> "SplitWords":
        length = columns * steps + columns + 1 + 2 * (columns * steps // FEW_IN)
        return cls((1, 1, 1, length), "int32", columns, steps)

    @property
    def starts(self) -> int:
        return self.columns * self.steps

    def pack(self, weights: Array) -> Array:
        quads = in_words(weights, 4)
        quads = quads.transpose(1, 0, 2) if weights.ndim == 2 else np.moveaxis(quads, 1, -2)
        quads = np.ascontiguousarray(quads).reshape(self.columns, self.steps, 4)
        columns, steps = found = np.nonzero(large(quads))
        halves = quads[found] >> 1
        quads[found] -= halves
        words = quads.view(np.int32).reshape(-1, _COLUMNS, self.steps).transpose(0, 2, 1)
        starts = self.starts + self.columns + 1 + 2 * np.searchsorted(columns, np.arange(self.columns + 1))
        entries = np.stack([steps * _PLACES + columns % _PLACES, halves.view(np.int32)[:, 0]], 1)
        packed = aligned_empty(self.shape, np.dtype(self.dtype))
        flat = packed.reshape(-1)
        flat[: starts[-1]], flat[starts[-1] :] = np.concatenate([words, starts, entries], None, dtype=np.int32), 0
        return packed


@dataclass(frozen=True)
class Knobs:
    vectors: int  # of rows, in a panel
    group: int  # columns
    column_blocks: Any
    unroll: int
    grid: Grid


class _Panel(NamedTuple):
    batch: Index
    top: Expr
    rows: Expr
    left: Staged  # (step, row)
    sums: Staged  # (column, row)


class Outliers(InWords[Knobs]):
    name, count = "dot_outliers", 4

    @property
    def product(self) -> Product:
        return self.products[0]

    @property
    def are_small(self) -> bool:
        return True

    def applies(self) -> bool:
        if self.device.groups or self.large_words != "few" or self.workload.constant_weights is None:
            return False
        if not super().applies() or (product := self.product).groups > 1 or not product.result.is_contiguous(-1):
            return False
        return bool(product.columns % _COLUMNS == 0 and product.columns >= self.native_lanes)

    def is_preferred(self) -> bool:
        """It does a quarter less than `dot_pairs`, but also on the rows that fill up a vector, and it transposes."""
        product, lanes = self.product, self.native_lanes
        rows, steps, columns = self.typical(product.rows), product.steps, product.columns
        own = round_up(rows, lanes) * (3.2 * steps * columns + 8 * columns + 12 * steps)
        return bool(product.left.stride(-1) == 1 and product.depth >= 4 and own < rows * 4 * steps * columns)

    def packing(self) -> SplitWords:
        shape = self.operands[1].shape
        columns, depth, *kernel = shape if len(shape) > 2 else shape[::-1]
        return SplitWords.of_product(columns, ceil_div(depth, 4) * int(np.prod(kernel)))

    def knobs(self, pick: Pick) -> Knobs:
        product, lanes, device = self.product, self.native_lanes, self.device
        count = pick(
            "tile_vectors", (1, 2, 4), device.vector_registers // 8, lambda n: 8 * n <= device.vector_registers
        )
        sizes = [n for n in (8, 16, 32, 64) if lanes <= n <= product.columns] or [lanes]
        wanted = min(sizes, key=lambda n: ceil_div(product.columns, n) * (n + 1 + (n > 4 * lanes) * n))
        group = pick("group_columns", (4, 8, 16, 32, 64), wanted, lambda n: n in sizes)
        groups, panels = ceil_div(product.columns, group), product.batches * ceil_div(product.rows, lanes * count)
        # Each block stages the panel again, and its weights should stay in the cache from one panel to the next.
        wanted = max(128, device.cache_bytes[1] // 2 // (4 * product.steps))
        width = pick("block_columns", (64, 128, 256, 512, 1024, 4096), power_below(wanted))
        blocks = ceil_div(product.columns, width)
        blocks = evened_out(blocks, groups, blocks * panels, device.threads, 8)
        unroll = pick("unroll", (1, 2, 4), 2)
        work = product.batches * product.rows * product.columns * (2 + product.steps // 2)
        return Knobs(count, group, blocks, unroll, pick_grid(pick, device, blocks, panels, work))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        product, lanes = self.product, self.native_lanes
        count = product.batches * ceil_div(product.rows, lanes)
        return LoopFeatures(
            operations=count * product.steps * (3 * round_up(product.columns, knobs.group) + 8 * knobs.column_blocks),
            vector_bytes=4 * lanes,
            inner_iterations=product.steps / knobs.unroll,
            tasks=self.typical(knobs.grid.tasks),
            working_bytes=4 * product.steps * ceil_div(product.columns, knobs.column_blocks),
            sums=_COLUMNS * knobs.vectors,
        )

    @property
    def _weights(self) -> Buffer:
        assert self.product.right.plain
        assert self.product.right.plain.buffer
        return self.product.right.plain.buffer

    def lower(self, knobs: Knobs) -> Plan:
        k, product, lanes = Builder(self.workload.symbol), self.product, self.native_lanes
        height = lanes * knobs.vectors
        left = Staged.allocate(k, self.element, round_up(product.steps, lanes), height, lanes)
        sums = Staged.allocate(k, self.element, knobs.group, height, lanes)
        with knobs.grid.items(k) as (block, number):
            batch, down = unflatten(k, number, [product.batches, ceil_div(product.rows, height)])
            panel = _Panel(batch, top := k.let(down * height), k.let(minimum(product.rows - top, height)), left, sums)
            self._stage(k, panel)
            with k.loop(
                "group", *share(k, block, knobs.column_blocks, ceil_div(product.columns, knobs.group))
            ) as group:
                first = k.let(minimum(group * knobs.group, product.columns - knobs.group))
                with k.when(panel.rows > height - lanes):
                    self._multiply(k, knobs, panel, first, 0, knobs.vectors)
                if knobs.vectors > 1:
                    with k.otherwise(), k.loop("row", 0, panel.rows, lanes) as row:
                        self._multiply(k, knobs, panel, first, row, 1)
                self._write(k, knobs, panel, first)
        return self.finish(self.binder(), [k.finish()])

    def _stage(self, k: Builder, panel: _Panel) -> None:
        """Lanes past the last row repeat it."""
        product, lanes, window = self.product, self.native_lanes, self.product.window
        seen, wide = (
            Staged.allocate(k, self.element, lanes, product.steps, lanes),
            min(lanes, power_below(product.depth)),
        )
        with k.loop("first", 0, panel.rows, lanes) as first:
            with k.loop("row", 0, lanes) as row:
                pixel = unflatten(k, k.let(minimum(panel.top + first + row, product.rows - 1)), window.results)
                with k.loop("tap", 0, window.taps) as tap, ExitStack() as branch:
                    nearest, is_inside = nearest_pixel(k, window, pixel, unflatten(k, tap, window.kernel))
                    if is_inside is not None:
                        with k.when(is_inside ^ 1):
                            for word in vectors(k, 0, product.depth, wide):
                                seen.store(row, tap * product.depth + word, product.padding(self.element.times(wide)))
                        branch.enter_context(k.otherwise())
                    for word in vectors(k, 0, product.depth, wide):
                        words = product.left.read(k, [panel.batch, *nearest, word], wide)
                        seen.store(row, tap * product.depth + word, words)
            with k.loop("step", 0, product.steps, _PIECE) as step:
                for n, words in enumerate(transposed_pieces(k, [seen.load(row, step, _PIECE) for row in range(lanes)])):
                    panel.left.store(step + n, first, words)

    def _multiply(self, k: Builder, knobs: Knobs, panel: _Panel, first: Expr, row: Index, count: int) -> None:
        """Fills the sums of a group of columns, for `count` vectors from a row."""
        product, lanes, weights, places = self.product, self.native_lanes, self._weights, range(count)

        def step(weight: Expr, codes: Expr, total: Expr) -> Expr:
            return product.step(codes, splat(weight, lanes), total)

        with k.loop("column", 0, knobs.group, _COLUMNS) as column:
            start, sums = (
                k.let((first + column) * product.steps),
                Sums.zeroed(k, _COLUMNS, count, self.element.times(lanes), step),
            )
            multiply(
                sums,
                lambda n, at: k.load(weights, start + at * _COLUMNS + n),
                lambda vector, at: panel.left.load(at, row + vector * lanes, lanes),
                (0, product.steps),
                knobs.unroll,
                lambda at: k.prefetch(weights, start + at * _COLUMNS + _AHEAD),
            )
            for n, totals in enumerate(sums.rows):
                for vector in places:
                    panel.sums.store(column + n, row + vector * lanes, totals[vector])
        ends = (k.load_index(weights, self.packing().starts + first + n) for n in (0, knobs.group))
        with k.loop("entry", next(ends), next(ends), 2) as entry:
            place, weight = k.load_index(weights, entry), k.load(weights, entry + 1)
            own = k.let((place - first) & (_PLACES - 1))
            for at in (row + vector * lanes for vector in places):
                codes = panel.left.load(place // _PLACES, at, lanes)
                panel.sums.store(own, at, step(weight, codes, panel.sums.load(own, at, lanes)))

    def _write(self, k: Builder, knobs: Knobs, panel: _Panel, first: Expr) -> None:
        lanes = self.native_lanes
        results = Staged.allocate(k, self.element, panel.sums.pitch, knobs.group, lanes)
        with k.loop("row", 0, panel.rows, _PIECE) as top, k.loop("column", 0, knobs.group, lanes) as column:
            for n, sums in enumerate(
                transposed_pieces(k, [panel.sums.load(column + n, top, _PIECE) for n in range(lanes)])
            ):
                results.store(top + n, column, sums)
        with k.loop("row", 0, panel.rows) as row:
            self.product.result.write(k, [panel.batch, panel.top + row, first], results.load(row, 0, knobs.group))
