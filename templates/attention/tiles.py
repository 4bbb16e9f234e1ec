"""Attention with a query in each lane, so the softmax needs no sum across lanes.

for each block of queries: stage it, transposed
    for each block of keys: stage them, and their values
        for each tile of queries:
            unless a mask hides them: scores[key][vector] = sum(keys[key][channel] * queries[channel][vector])
            adjust the scores, and turn them into weights
            sums[column][vector] += values[key][column] * weights[key][vector]
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import reduce
from operator import add, and_, or_
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import count, minimum, zeros
from tuner.backends.ir.grammar import BOOL, Const, Expr, Index
from tuner.backends.runtime.plan import Plan
from tuner.templates.attention.family import AttentionAlgorithm, greater
from tuner.templates.lowering.microkernel.cpu import multiply, step_cycles
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.staged import Part, Staged
from tuner.templates.lowering.transposes import transposed
from tuner.templates.operators.functions import least_exponent
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.knobs import evened_out
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, round_up, share, vectors
from tuner.templates.scheduling.space import Pick

_LANES = (1, 2, 4, 8, 16)
_NARROW_ROWS = 8
"""The rows of a register tile that is one vector wide, which serves the queries that fill no whole tile."""


@dataclass(frozen=True)
class Knobs:
    lanes: int
    vectors: int  # of queries, in a register tile
    rows: int  # keys, or columns of the values, in a register tile
    tiles: int  # in a block of queries, at most
    keys: int  # in a block, at most
    blocks: Any  # of queries
    grid: Grid

    @property
    def tile(self) -> int:
        return self.lanes * self.vectors


class _Scratch(NamedTuple):
    queries: Staged  # (channel, query)
    keys: Staged  # (key, channel)
    values: Staged  # (key, column)
    scores: Staged  # (key, query of the tile), and later their weights
    sums: Staged  # (column, query)
    state: Staged  # (the largest score and then the total weight, query)


class _Tile(NamedTuple):
    batch: Index
    first: Expr  # its first query
    places: Sequence[Expr]  # of each vector, in the block of queries
    keys: Part
    rows: int


class AttentionTiles(AttentionAlgorithm[Knobs]):
    name = "attention_tiles"

    def knobs(self, pick: Pick) -> Knobs:
        device, usual, registers = self.device, self.typical(self.rows), self.device.vector_registers

        def scratch(queries: int, keys: int) -> int:
            others = 2 * (len(self.operands) - 2) * (keys + 16) * min(queries, 64)
            return ((self.depth + self.width + 32) * (queries + keys) + others) * self.element.itemsize

        def fits(queries: int, keys: int = 2) -> bool:
            """The narrowest work-group has 8 items, each with its own scratch."""
            return not device.groups or 8 * scratch(queries, keys) <= device.groups.private_bytes

        native = max(n for n in _LANES if n == 1 or (n <= self.native_lanes and device.is_host and fits(2 * n)))
        lanes = pick("lanes", _LANES, native, lambda n: native // 2 <= n <= native)
        most = ceil_div(usual, lanes) if native > 1 else 1
        across = pick(
            "tile_vectors", (1, 2, 3, 4), registers // 8, lambda n: n == 1 or (n <= most and fits(2 * n * lanes))
        )
        tile = lanes * across
        rows = pick(
            "tile_rows", (2, 4, 6, 8), 6, lambda n: n == 2 or ((n + 1) * across + 2 <= registers and fits(tile, n))
        )
        wanted = 4 if device.groups else 16
        keys = rows * pick(
            "block_keys", (1, 4, 8, 16, 32), wanted, lambda n: fits(tile, n * rows) if n > 1 else bool(device.groups)
        )
        keys = min(keys, round_up(self.length, rows)) if isinstance(self.length, int) else keys
        all_tiles, wanted = ceil_div(self.rows, tile), 1 if device.groups else 256 // tile
        most = self.typical(all_tiles)
        tiles = pick(
            "block_tiles", (1, 2, 4, 8, 16), wanted, lambda n: n == 1 or (n < 2 * most and fits(n * tile, keys))
        )
        blocks = ceil_div(all_tiles, tiles)
        blocks = blocks if device.groups else evened_out(blocks, all_tiles, self.batches * blocks, device.threads, 8)
        grid = pick_grid(pick, device, self.batches, blocks, self.multiplications // 2, scratch(tiles * tile, keys))
        return Knobs(lanes, across, rows, tiles, keys, blocks, grid)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        scores = self.batches * ceil_div(self.rows, knobs.lanes) * self.length
        each = 2 * (self.depth + self.width) * step_cycles(knobs.rows, knobs.vectors) / (knobs.rows * knobs.vectors)
        staged = self.batches * knobs.blocks * self.length * (self.depth + self.width) / knobs.lanes
        return LoopFeatures(
            operations=scores * (each + 24 + 4 * self.width / knobs.keys) + 4 * staged,
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_iterations=min(self.depth, knobs.keys),
            tasks=self.typical(self.batches * knobs.blocks if knobs.grid.group else knobs.grid.tasks),
            group=math.prod(knobs.grid.group or ()),
            working_bytes=(self.depth + self.width) * (knobs.tiles * knobs.tile + knobs.keys) * self.element.itemsize,
            sums=knobs.rows * knobs.vectors,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder = self.binder()
        if self.typical(self.rows) > self.few_rows:  # fewer queries get the other algorithm
            binder.need(self.rows, self.few_rows + 1)
        k, most = Builder(self.workload.symbol, binder.index_type), knobs.tiles * knobs.tile
        sizes = [(self.depth, most), (knobs.keys, self.depth), (knobs.keys, self.width)]
        sizes += [(knobs.keys + _NARROW_ROWS, knobs.tile), (self.width, most), (2, most)]
        scratch = _Scratch(*(Staged.allocate(k, self.element, *size, knobs.lanes) for size in sizes))
        with knobs.grid.items(k) as (batch, block):
            first, end = share(k, block, knobs.blocks, ceil_div(self.rows, knobs.tile))
            top, bottom = k.let(first * knobs.tile), k.let(minimum(end * knobs.tile, self.rows))
            scratch.queries.fill(self.matrices[0], [batch], Part(0, self.depth), Part(top, k.let(bottom - top)), -2)
            with k.loop("query", 0, bottom - top, knobs.lanes) as place:
                scratch.state.store(0, place, self.lowest(knobs.lanes))
                scratch.state.store(1, place, zero := zeros(self.element.times(knobs.lanes)))
                with k.loop("column", 0, self.width) as column:
                    scratch.sums.store(column, place, zero)
            with self.key_blocks(k, knobs.keys, knobs.rows) as keys:
                scratch.keys.fill(self.matrices[1], [batch], keys, Part(0, self.depth), -2)
                scratch.values.fill(self.matrices[2], [batch], keys, Part(0, self.width), -1)
                for places, rows in self._tiles(k, knobs, k.let(bottom - top)):
                    tile = _Tile(batch, k.let(top + places[0]), places, keys, rows)
                    by_query = (n for n in self.step_operands if self.operands[n].shape[-2] != 1)
                    staged = {n: self._staged(k, knobs, tile, n) for n in by_query}
                    with self._unless_hidden(k, knobs, tile, staged):
                        self._score(k, knobs, scratch, tile)
                    for scales in self._weigh(k, knobs, scratch, tile, staged):
                        self._add_values(k, knobs, scratch, tile, scales)
            with k.loop("query", top, bottom, knobs.lanes) as query:
                self._write(k, knobs.lanes, scratch, batch, query, k.let(query - top))
        return self.finish(binder, [k.finish()])

    def _tiles(self, k: Builder, knobs: Knobs, queries: Expr) -> Iterator[tuple[list[Expr], int]]:
        """Yields the places of a tile's vectors, and its rows: whole tiles, and then single vectors."""
        whole = k.let(round_up(queries, knobs.lanes) // knobs.tile * knobs.tile)
        with k.loop("tile", 0, whole, knobs.tile) as place:
            yield [k.let(place + n * knobs.lanes) for n in range(knobs.vectors)], knobs.rows
        if ceil_div(self.rows, knobs.lanes) % knobs.vectors != 0:
            with k.loop("vector", whole, queries, knobs.lanes) as place:
                yield [place], _NARROW_ROWS

    def _sums(self, k: Builder, knobs: Knobs, tile: _Tile, rows: int) -> Sums:
        return Sums.zeroed(k, rows, len(tile.places), self.element.times(knobs.lanes))

    @contextmanager
    def _unless_hidden(self, k: Builder, knobs: Knobs, tile: _Tile, staged: Mapping[int, Staged]) -> Iterator[None]:
        """Skips the body where a mask replaces every score of the tile, as a causal one does above the diagonal."""
        masks = {n: keeps for n, keeps in self.op.masks.items() if n in staged and self.operands[n].shape[-1] != 1}
        with ExitStack() as shown:
            for n, keeps in masks.items():
                is_kept = k.variable(Const(BOOL.times(knobs.lanes), False), "is_kept")
                with k.loop("key", 0, tile.keys.length) as key:
                    mask = [staged[n].load(key, v * knobs.lanes, knobs.lanes) for v in range(len(tile.places))]
                    k.assign(is_kept, reduce(or_, (each.ne(0) if keeps else each.eq(0) for each in mask), is_kept))
                shown.enter_context(k.when(count(is_kept) > 0))
            yield

    def _score(self, k: Builder, knobs: Knobs, scratch: _Scratch, tile: _Tile) -> None:
        with k.loop("key", 0, tile.keys.length, tile.rows) as key:
            sums = self._sums(k, knobs, tile, tile.rows)
            lines = [k.let(minimum(key + row, tile.keys.length - 1)) for row in range(tile.rows)]
            multiply(
                sums,
                lambda row, channel: scratch.keys.load(lines[row], channel),
                lambda vector, channel: scratch.queries.load(channel, tile.places[vector], knobs.lanes),
                (0, self.depth),
            )
            for row, totals in enumerate(sums.rows):
                for vector, total in enumerate(totals):
                    scratch.scores.store(key + row, vector * knobs.lanes, total)

    def _weigh(
        self, k: Builder, knobs: Knobs, scratch: _Scratch, tile: _Tile, staged: Mapping[int, Staged]
    ) -> Iterator[list[Expr]]:
        """Turns the scores into weights, and yields the factors for the earlier sums. A masked block yields nothing."""
        lanes, others = knobs.lanes, self.step_operands
        before = [scratch.state.load(0, place, lanes) for place in tile.places]
        highest = [k.variable(self.lowest(lanes), "highest") for _ in before]
        probes = [k.variable(zeros(each.type), "probe") for each in before]  # NaN if any score is
        with k.loop("key", 0, tile.keys.length) as key:
            at = {n: self.place_in(n, tile.batch, 0, tile.keys.start + key) for n in others}
            shared = {n: self.matrices[n].read(k, at[n]) for n in others if n not in staged}
            for vector, (high, probe) in enumerate(zip(highest, probes, strict=True)):
                lines = {n: 0 if self.operands[n].shape[-1] == 1 else key for n in staged}
                given = shared | {n: each.load(lines[n], vector * lanes, lanes) for n, each in staged.items()}
                score = self.adjusted(k, scratch.scores.load(key, vector * lanes, lanes), [given[n] for n in others])
                if self.op.steps:
                    scratch.scores.store(key, vector * lanes, score)
                k.assign(high, greater(score, high))
                k.assign(probe, probe + score)
        with ExitStack() as needed:
            if any(self.operands[n].shape[-1] != 1 for n in others):
                tests = [high - old < least_exponent(old) for high, old in zip(highest, before, strict=True)]
                both = k.let(reduce(add, probes))
                needed.enter_context(k.when(count(reduce(and_, tests, both.eq(both))) < lanes))
            largest = [k.let(greater(high, old)) for high, old in zip(highest, before, strict=True)]
            scales = [self.weight(k, old, new) for old, new in zip(before, largest, strict=True)]
            totals = [k.variable(zeros(each.type), "total") for each in before]
            with k.loop("key", 0, tile.keys.length) as key:
                for vector, total in enumerate(totals):
                    weight = self.weight(k, scratch.scores.load(key, vector * lanes, lanes), largest[vector])
                    scratch.scores.store(key, vector * lanes, weight)
                    k.assign(total, total + weight)
            for place, new, scale, total in zip(tile.places, largest, scales, totals, strict=True):
                scratch.state.store(0, place, new)
                scratch.state.store(1, place, scratch.state.load(1, place, lanes) * scale + total)
            yield scales

    def _staged(self, k: Builder, knobs: Knobs, tile: _Tile, operand: int) -> Staged:
        """The tile's part of an operand of the steps, laid out like the scores."""
        queries = len(tile.places) * knobs.lanes
        staged = Staged.allocate(k, self.type_of_operand(operand), knobs.keys, queries, knobs.lanes)
        keys = Part(0, 1) if self.operands[operand].shape[-1] == 1 else tile.keys
        staged.fill(
            self.matrices[operand],
            [tile.batch],
            keys,
            Part(tile.first, k.let(minimum(queries, self.rows - tile.first))),
            -2,
        )
        return staged

    def _add_values(self, k: Builder, knobs: Knobs, scratch: _Scratch, tile: _Tile, scales: Sequence[Expr]) -> None:
        def columns(first: Index, rows: int) -> None:
            sums = self._sums(k, knobs, tile, rows)
            multiply(
                sums,
                lambda row, key: scratch.values.load(key, first + row),
                lambda vector, key: scratch.scores.load(key, vector * knobs.lanes, knobs.lanes),
                (0, tile.keys.length),
            )
            for row, totals in enumerate(sums.rows):
                for place, scale, total in zip(tile.places, scales, totals, strict=True):
                    scratch.sums.store(
                        first + row, place, scratch.sums.load(first + row, place, knobs.lanes) * scale + total
                    )

        rest = self.width % tile.rows
        with k.loop("column", 0, self.width - rest, tile.rows) as first:
            columns(first, tile.rows)
        if rest:
            columns(self.width - rest, rest)

    def _write(self, k: Builder, lanes: int, scratch: _Scratch, batch: Index, query: Expr, place: Expr) -> None:
        """Writes the results of one vector of queries."""
        side = lanes if self.result.is_contiguous(-1) and self.width >= lanes else 1
        total, square = scratch.state.load(1, place, lanes), k.allocate("square", self.element, side * lanes)
        for column in vectors(k, 0, self.width, side):
            results = [self.normalised(k, scratch.sums.load(column + n, place, lanes), total) for n in range(side)]
            for n, values in enumerate(transposed(k, results)):
                k.store(square, n * lanes, values)
            with k.loop("row", query, minimum(query + lanes, self.rows)) as row:
                self.result.write(k, [batch, row, column], k.load(square, (row - query) * side, side))
