"""Radix sort from the lowest digit, on threads. A task sorts whole rows."""

from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert
from tuner.backends.ir.grammar import Const, Expr, Index
from tuner.backends.runtime.plan import Plan
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loops import ceil_div, vectors_then_scalars
from tuner.templates.scheduling.space import Pick
from tuner.templates.sort.family import SortAlgorithm, Span


@dataclass(frozen=True)
class Knobs:
    bits: int  # in a digit
    lanes: int
    grid: Grid


class RadixSort(SortAlgorithm[Knobs]):
    name = "radix_sort"

    def applies(self) -> bool:
        return not self.device.groups

    def is_preferred(self) -> bool:
        """Each pass has 256 counters or more to add up, whatever the length."""
        return self.typical(self.length) > 32 * self.element.itemsize

    def knobs(self, pick: Pick) -> Knobs:
        is_long = self.typical(self.length) >= 8192 and self.element.bits > 16
        bits = pick("digit_bits", (8, 11, 16), 11 if is_long else 8, lambda n: n <= self.element.bits)
        lanes = self.device.vector_bytes // self.key.itemsize
        return Knobs(bits, lanes, pick_grid(pick, self.device, self.rows, 1, 64 * self.rows * self.length))

    def lower(self, knobs: Knobs) -> Plan:
        binder, length, digits, bins = (
            self.binder(),
            self.length,
            ceil_div(self.element.bits, knobs.bits),
            1 << knobs.bits,
        )
        k = Builder(self.workload.symbol, binder.index_type)
        keys, places = ([Span(k.allocate("held", of, length)) for _ in range(2)] for of in (self.key, self.place))
        starts = Span(k.allocate("starts", self.place, digits * bins))

        def counter(key: Expr, digit: int) -> Index:
            return k.let(k.index(key >> digit * knobs.bits & bins - 1) + digit * bins)

        with knobs.grid.items(k) as (row, _):
            with k.loop("bin", 0, digits * bins, knobs.lanes) as at:
                starts.store(k, at, Const(self.place.times(knobs.lanes), 0))
            for at, lanes in vectors_then_scalars(k, 0, length, knobs.lanes):
                keys[0].store(k, at, self.keys(k, row, at, lanes))
            with k.loop("at", 0, length) as at:
                key = keys[0].load(k, at)
                for own in [counter(key, digit) for digit in range(digits)]:
                    starts.store(k, own, starts.load(k, own) + 1)
            totals = [k.variable(Const(self.place, 0), "total") for _ in range(digits)]
            with k.loop("bin", 0, bins) as at:
                for digit, total in enumerate(totals):
                    found = starts.load(k, at + digit * bins)
                    starts.store(k, at + digit * bins, total)
                    k.assign(total, total + found)
            for digit in range(digits):
                source, target = digit % 2, 1 - digit % 2
                with k.loop("at", 0, length) as at:
                    key = keys[source].load(k, at)
                    to = starts.load(k, own := counter(key, digit))
                    starts.store(k, own, to + 1)
                    places[target].store(
                        k, k.index(to), places[source].load(k, at) if digit else convert(at, self.place)
                    )
                    if digit < digits - 1:
                        keys[target].store(k, k.index(to), key)
            for at, lanes in vectors_then_scalars(k, 0, self.op.count, knobs.lanes):
                Span(self.output).store(k, row * self.op.count + at, places[digits % 2].load(k, at, lanes))
        return self.finish(binder, [k.finish()])
