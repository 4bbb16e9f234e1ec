"""Attention for one query at a time, as in decoding. Keys and values are read once, in place, in vectors."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import lane_values, minimum, select, shuffle, zeros
from tuner.backends.ir.grammar import Buffer, Expr, Index, splat
from tuner.backends.runtime.plan import Plan
from tuner.templates.attention.family import AttentionAlgorithm, greater
from tuner.templates.attention.meaning import MOST_KEYS
from tuner.templates.lowering.folds import across_lanes
from tuner.templates.lowering.microkernel.sums import Sums, multiply_add
from tuner.templates.lowering.staged import Part, Staged
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import repeat
from tuner.templates.scheduling.space import Pick

_MOST_VECTORS = 8


@dataclass(frozen=True)
class Knobs:
    lanes: int
    keys: int  # in a block, at most
    grid: Grid


class AttentionRows(AttentionAlgorithm[Knobs]):
    name = "attention_rows"

    @property
    def _many(self) -> Any:
        """Stands for many queries among the extents that a variant relaxes."""
        return -1 - self.rows

    def is_preferred(self) -> bool:
        return self.typical(self.rows) <= self.few_rows and self._many not in self.sizing.relaxed

    def knobs(self, pick: Pick) -> Knobs:
        native = min(16, self.native_lanes) if self.device.is_host else 4
        lanes = pick("lanes", (1, 2, 4, 8, 16), native, lambda n: n <= native and self.depth % n == self.width % n == 0)
        keys = pick(
            "block_keys",
            (16, 32, 64, 128, MOST_KEYS),
            64 if self.device.is_host else 16,
            lambda n: n <= 64 or not self.device.groups,
        )
        scratch = (self.depth + self.width + len(self.operands) * (keys + 2 * lanes * lanes)) * self.element.itemsize
        work = self.multiplications * self.element.itemsize
        return Knobs(lanes, keys, pick_grid(pick, self.device, self.batches, self.rows, work, scratch))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        return LoopFeatures(
            operations=(3 * self.multiplications + self.batches * self.rows * self.length * 64) / knobs.lanes,
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_iterations=knobs.keys,
            tasks=self.typical(self.batches * self.rows if knobs.grid.group else knobs.grid.tasks),
            group=math.prod(knobs.grid.group or ()),
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, lanes, of = self.binder(), knobs.lanes, self.element.times(knobs.lanes)
        if self.is_preferred() and not self.sizing.is_relaxed(self.rows):
            binder.need_margin(self._many, self.few_rows - self.rows)
        k = Builder(self.workload.symbol, binder.index_type)
        query = Staged.allocate(k, self.element, 1, self.depth, lanes)
        weights, sums = (k.allocate("held", self.element, n) for n in (knobs.keys, self.width))
        with knobs.grid.items(k) as (batch, row):
            query.fill(self.matrices[0], [batch], Part(row, 1), Part(0, self.depth), -1)
            largest, total = k.variable(self.lowest(1), "largest"), k.variable(zeros(of), "total")
            with k.loop("column", 0, self.width, lanes) as column:
                k.store(sums, column, zeros(of))
            with self.key_blocks(k, knobs.keys, lanes) as keys:
                new = k.let(greater(self._score(k, knobs, query, weights, batch, row, keys), largest))
                scale = self.weight(k, largest, new)
                k.assign(largest, new)
                k.assign(total, total * scale)
                with k.loop("key", 0, keys.length, lanes) as key:
                    k.store(weights, key, weight := self.weight(k, k.load(weights, key, lanes), new))
                    k.assign(total, total + weight)
                self._add_values(k, lanes, weights, sums, scale, batch, keys)
            (whole,), step = across_lanes(k, "sum", (k.let(total),)), lanes if self.result.is_contiguous(-1) else 1
            with k.loop("column", 0, self.width, step) as column:
                self.result.write(k, [batch, row, column], self.normalised(k, k.load(sums, column, step), whole))
        return self.finish(binder, [k.finish()])

    def _score(
        self, k: Builder, knobs: Knobs, query: Staged, scores: Buffer, batch: Index, row: Expr, keys: Part
    ) -> Expr:
        """Stores a block's adjusted scores, padded with -inf, and returns the highest."""
        lanes, others, staged = knobs.lanes, self.step_operands, {}
        for n in (n for n in others if self.operands[n].shape[-1] != 1):
            staged[n], line = (
                Staged.allocate(k, self.type_of_operand(n), 1, knobs.keys, lanes),
                self.place_in(n, batch, row, 0)[1],
            )
            staged[n].fill(self.matrices[n], [batch], Part(line, 1), keys, -1)
        shared = {n: self.matrices[n].read(k, self.place_in(n, batch, row, 0)) for n in others if n not in staged}
        highest, square = k.variable(self.lowest(lanes), "highest"), k.allocate("square", self.element, lanes * lanes)
        with k.loop("key", keys.start, keys.stop, lanes) as first:
            with k.loop("lane", 0, lanes) as lane:
                key, total = k.let(minimum(first + lane, keys.stop - 1)), k.variable(zeros(highest.type), "total")
                for part in repeat(k, "vector", self.depth // lanes, self.depth <= _MOST_VECTORS * lanes):
                    channels = self.matrices[1].along(k, [batch, part * lanes, key], -2, lanes)
                    k.assign(total, multiply_add(channels, query.load(0, part * lanes, lanes), total))
                k.store(square, lane * lanes, total)
            given = shared | {n: each.load(0, first - keys.start, lanes) for n, each in staged.items()}
            products = _totals(k, [k.load(square, n * lanes, lanes) for n in range(lanes)])
            is_key = lane_values(k.index_type, range(lanes)) < keys.stop - first
            score = k.let(select(is_key, self.adjusted(k, products, [given[n] for n in others]), -math.inf))
            k.store(scores, first - keys.start, score)
            k.assign(highest, greater(score, highest))
        return across_lanes(k, "max", (k.let(highest),))[0]

    def _add_values(
        self, k: Builder, lanes: int, weights: Buffer, held: Buffer, scale: Expr, batch: Index, keys: Part
    ) -> None:
        count = self.width // lanes
        together = max(n for n in range(1, _MOST_VECTORS + 1) if count % n == 0)
        with k.loop("column", 0, self.width, together * lanes) as first:
            sums = Sums.zeroed(k, 1, together, self.element.times(lanes))
            columns = [first + n * lanes for n in range(together)]
            with k.loop("key", keys.start, keys.stop) as key:
                values = [self.matrices[2].read(k, [batch, key, column], lanes) for column in columns]
                sums.add_products([k.load(weights, key - keys.start)], values)
            for column, total in zip(columns, sums, strict=True):
                k.store(held, column, k.load(held, column, lanes) * splat(scale, lanes) + total)


def _totals(k: Builder, vectors: Sequence[Expr]) -> Expr:
    """A vector whose n-th lane is the sum of the n-th vector. There are as many of those as lanes."""
    lanes = len(vectors)
    while len(vectors) > 1:
        pairs = zip(vectors[::2], vectors[1::2], strict=True)
        vectors = [
            k.let(shuffle(pair, range(0, 2 * lanes, 2)) + shuffle(pair, range(1, 2 * lanes, 2))) for pair in pairs
        ]
    return vectors[0]
