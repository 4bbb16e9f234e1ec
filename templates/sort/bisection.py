"""Searches a sorted vector. The lanes of a vector search side by side, so their loads overlap."""

import math
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum, select
from tuner.backends.ir.grammar import Const
from tuner.backends.runtime.plan import Plan
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loops import ceil_div, vector_or_scalars
from tuner.templates.scheduling.space import Pick
from tuner.templates.sort.family import OrderAlgorithm, Span, bit_length, key_of
from tuner.templates.sort.meaning import SearchSorted


@dataclass(frozen=True)
class Knobs:
    lanes: int
    grid: Grid


class Bisection(OrderAlgorithm[Knobs]):
    name = "bisection"

    def knobs(self, pick: Pick) -> Knobs:
        values = math.prod(self.node.shape)
        lanes = pick("lanes", (1, 4, 8, 16), 16 if self.device.is_host else 1, lambda n: n <= self.typical(values))
        return Knobs(lanes, pick_grid(pick, self.device, 1, ceil_div(values, lanes), 128 * values))

    def lower(self, knobs: Knobs) -> Plan:
        binder, op, dtype, steps = self.binder(), self.node.op, self.operands[0].dtype, bit_length(self.length)
        assert isinstance(op, SearchSorted)
        table, values = self.reader(0, [[0]]), self.reader(1, [range(len(self.node.shape))])
        k = Builder(self.workload.symbol, binder.index_type)
        with knobs.grid.items(k) as (_, column):
            for at, lanes in vector_or_scalars(k, k.let(column * knobs.lanes), math.prod(self.node.shape), knobs.lanes):
                wanted = key_of(k, values.read(k, [at], lanes), dtype)
                found = k.variable(Const(k.index_type.times(lanes), 0), "found")
                with k.loop("step", 0, steps) as step:
                    probe = k.let(found + (1 << steps - 1 - step))
                    key = key_of(k, table.read(k, [k.let(minimum(probe, self.length) - 1)], lanes), dtype)
                    k.assign(
                        found,
                        select((probe <= self.length) & (key <= wanted if op.right else key < wanted), probe, found),
                    )
                Span(self.output).store(k, at, found)
        return self.finish(binder, [k.finish()])
