"""Merge sort, in which every pass is parallel. Short runs are sorted by counting the smaller keys beside each."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, count, lane_values, maximum, minimum, select
from tuner.backends.ir.grammar import I32, I64, Buffer, Expr, Index, Kernel, Type
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.plan import Block, Launch, Plan, Slot
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loops import ceil_div, power_above, round_up
from tuner.templates.scheduling.space import Pick
from tuner.templates.sort.family import SortAlgorithm, Span, bit_length, highest

_PASS = Buffer("pass_number", I64)


@dataclass(frozen=True)
class Knobs:
    run: int
    lanes: int
    chunk: int  # the results that one item of a merge writes
    grid: Grid


class _Half(NamedTuple):
    """One row in one of the two buffers that the passes alternate between."""

    keys: Span
    places: Span


class MergeSort(SortAlgorithm[Knobs]):
    name = "merge_sort"

    def knobs(self, pick: Pick) -> Knobs:
        longest, is_host = max(2, power_above(self.typical(self.length))), self.device.is_host
        run = pick("run", (2, 4, 8, 16, 32, 64, 128, 256), 128 if is_host else 64, lambda n: n <= longest)
        lanes = pick("lanes", (1, 2, 4, 8, 16), self.device.vector_bytes // self.key.itemsize, lambda n: n <= run)
        chunk = pick("chunk", (2, 4, 8, 16, 64, 256), 256 if is_host else 8, lambda n: n <= 2 * run)
        return Knobs(
            run, lanes, chunk, pick_grid(pick, self.device, self.rows, self.length, 64 * self.rows * self.length)
        )

    def lower(self, knobs: Knobs) -> Plan:
        shape, passes = (2, self.rows, round_up(self.length, knobs.run)), bit_length((self.length - 1) // knobs.run)
        slots = [Slot("keys", shape, self.key.dtype.name), Slot("places", shape, self.place.dtype.name)]
        binder = self.binder(*slots)
        index = binder.index_type
        steps = [Launch(self._keys(knobs, index)), Launch(self._runs(knobs, index))]
        merges = (
            [Block((Launch(self._merge(knobs, index)), Launch(self._next(knobs, index))), passes)] if passes else []
        )
        plan = self.finish(binder, [self._result(knobs, index, passes)], [*slots, Slot(_PASS.name, (1,), "int64")])
        return replace(plan, steps=(*steps, *merges, *plan.steps))

    def _half(self, k: Builder, knobs: Knobs, half: Index, row: Expr) -> _Half:
        start = k.let((row + half * self.rows) * round_up(self.length, knobs.run))
        return _Half(Span(Buffer("keys", self.key), start), Span(Buffer("places", self.place), start))

    def _keys(self, knobs: Knobs, index: Type) -> Kernel:
        """Fills the second half. A row is padded to whole runs with keys that sort last."""
        k = Builder("keys_kernel", index)
        with replace(knobs.grid, columns=round_up(self.length, knobs.run)).items(k) as (row, at):
            key = self.keys(k, row, k.let(minimum(at, self.length - 1)))
            self._half(k, knobs, 1, row).keys.store(k, at, select(at < self.length, key, highest(self.key)))
            with k.when((row + at).eq(0)):
                k.store(_PASS, 0, convert(at, I64))
        return k.finish()

    def _runs(self, knobs: Knobs, index: Type) -> Kernel:
        k = Builder("runs_kernel", index)
        with knobs.grid.items(k) as (row, at):
            source, target = (self._half(k, knobs, half, row) for half in (1, 0))
            key, start, rank = source.keys.load(k, at), k.let(at - at % knobs.run), k.variable(0, "rank")
            with k.loop("other", 0, knobs.run, knobs.lanes) as other:
                others = source.keys.load(k, start + other, knobs.lanes)
                is_earlier = lane_values(I32, range(knobs.lanes)) < convert(at - start - other, I32)
                k.assign(rank, rank + k.index(count((others < key) | (others.eq(key) & is_earlier))))
            target.keys.store(k, start + rank, key)
            target.places.store(k, start + rank, at)
        return k.finish()

    def _merge(self, knobs: Knobs, index: Type) -> Kernel:
        """An item finds by bisection how many results before its chunk come from the left run, and merges on."""
        k = Builder("merge_kernel", index)
        with replace(knobs.grid, columns=ceil_div(self.length, knobs.chunk)).items(k) as (row, chunk):
            number, first = k.load_index(_PASS, 0), k.let(chunk * knobs.chunk)
            source, target = (self._half(k, knobs, half, row) for half in (number & 1, number + 1 & 1))
            width = k.let(knobs.run << number)
            start = k.let(first - first % (2 * width))
            middle, end = (k.let(minimum(start + n * width, self.length)) for n in (1, 2))
            low, high = (
                k.variable(maximum(start, first - (end - middle)), "low"),
                k.variable(minimum(first, middle), "high"),
            )
            with k.loop("step", 0, number + knobs.run.bit_length()), k.when(low < high):
                probe = k.let((low + high) // 2)
                is_taken = k.let(source.keys.load(k, probe) <= source.keys.load(k, middle + first - probe - 1))
                k.assign(low, select(is_taken, probe + 1, low))
                k.assign(high, select(is_taken, high, probe))
            left, right = low, k.variable(middle + first - low, "right")
            with k.loop("at", first, minimum(first + knobs.chunk, end)) as at:
                a, b = (source.keys.load(k, minimum(side, end - 1)) for side in (left, right))
                is_left = k.let((left < middle) & ((right >= end) | (a <= b)))
                target.keys.store(k, at, select(is_left, a, b))
                target.places.store(k, at, source.places.load(k, select(is_left, left, right)))
                k.assign(left, left + convert(is_left, index))
                k.assign(right, right + 1 - convert(is_left, index))
        return k.finish()

    def _next(self, knobs: Knobs, index: Type) -> Kernel:
        k = Builder("next_pass_kernel", index)
        with Grid(1, 1, 1, knobs.grid.group and (1, 1)).items(k):
            k.store(_PASS, 0, k.load(_PASS, 0) + 1)
        return k.finish()

    def _result(self, knobs: Knobs, index: Type, passes: Size) -> Kernel:
        k = Builder(self.workload.symbol, index)
        with replace(knobs.grid, columns=self.op.count).items(k) as (row, at):
            places = self._half(k, knobs, passes % 2, row).places
            Span(self.output).store(k, row * self.op.count + at, places.load(k, at))
        return k.finish()
