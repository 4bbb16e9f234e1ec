"""Non-maximum suppression without a sort. An item takes one class of one batch, and gathers its eligible boxes.

Each round then passes over them once. It drops those that overlap the last choice, and finds the best of the others.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, count, lane_values, maximum, minimum, select, zeros
from tuner.backends.ir.grammar import I64, Const, Expr, Var, splat
from tuner.backends.runtime.plan import Plan, Slot
from tuner.templates.lowering.folds import State, across_lanes, merged
from tuner.templates.operators.elementwise import truth
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loops import vectors_then_scalars
from tuner.templates.scheduling.space import Pick
from tuner.templates.sort.family import OrderAlgorithm, Span, key_of


@dataclass(frozen=True)
class Knobs:
    lanes: int
    grid: Grid


class Suppression(OrderAlgorithm[Knobs]):
    name = "suppression"

    def knobs(self, pick: Pick) -> Knobs:
        lanes = pick("lanes", (1, 4, 8, 16), self.native_lanes if self.device.is_host else 4)
        batches, classes, _ = self.node.shape
        return Knobs(lanes, pick_grid(pick, self.device, batches, classes, 8 * self.rows * self.length))

    def lower(self, knobs: Knobs) -> Plan:
        (_, classes, room), lanes, slots = self.node.shape, knobs.lanes, list[Slot]()
        binder = self.binder(Slot("padded", (self.rows, self.length + lanes), "int8"))
        k = Builder(self.workload.symbol, binder.index_type)
        with knobs.grid.items(k) as (batch, label):
            item, types = k.let(batch * classes + label), (self.key, self.place, *[self.element] * 4)
            keys, places, *sides = (self.own_memory(k, slots, of, self.length + lanes, item, self.rows) for of in types)
            found = self._gather(k, batch, label, lanes, keys, places, sides)
            threshold, most = (self.reader(operand, [[]]).read(k, [0]) for operand in (6, 7))
            rounds = k.let(k.index(maximum(minimum(most, convert(k.index(minimum(found, room)), I64)), 0)))
            last = [k.variable(zeros(self.element), "side") for _ in sides]  # an empty box, which meets none
            chosen, result = k.variable(0, "chosen"), Span(self.output, k.let(item * room))
            with k.loop("round", 0, rounds) as number, k.when(chosen.eq(number)):
                key, at = self._best_left(k, lanes, found, keys, sides, last, threshold)
                with k.when(key.ne(0)):
                    result.store(k, chosen, places.load(k, at := k.index(at)))
                    keys.store(k, at, Const(self.key, 0))
                    for variable, side in zip(last, sides, strict=True):
                        k.assign(variable, side.load(k, at))
                    k.assign(chosen, chosen + 1)
            with k.loop("rest", chosen, room) as rest:
                result.store(k, rest, Const(I64, -1))
        return self.finish(binder, [k.finish()], slots)

    def _gather(
        self, k: Builder, batch: Expr, label: Expr, width: int, keys: Span, places: Span, sides: Sequence[Span]
    ) -> Expr:
        """Stores the eligible boxes, and returns their count. A key of 0 marks a box that is gone, and the padding."""
        scores, eligible = (self.reader(operand, [[0], [1], [2]]) for operand in (0, 1))
        found = k.variable(0, "found")
        for first, lanes in vectors_then_scalars(k, 0, self.length, width):
            with (
                k.when(count(truth(eligible.read(k, [batch, label, first], lanes))) > 0),
                k.loop("box", first, first + lanes) as box,
                k.when(truth(eligible.read(k, [batch, label, box]))),
            ):
                keys.store(k, found, key_of(k, scores.read(k, [batch, label, box]), self.operands[0].dtype))
                places.store(k, found, box)
                for operand, side in enumerate(sides, 2):
                    side.store(k, found, self.reader(operand, [[0], [1]]).read(k, [batch, box]))
                k.assign(found, found + 1)
        for span in (keys, *sides):
            span.store(k, found, zeros(span.buffer.type.times(width)))
        return k.let(found)

    def _best_left(
        self,
        k: Builder,
        lanes: int,
        found: Expr,
        keys: Span,
        sides: Sequence[Span],
        last: Sequence[Var],
        threshold: Expr,
    ) -> State:
        """Drops the boxes that overlap the `last`, and returns the key and the position of the best one left."""
        best = tuple(k.variable(Const(of.times(lanes), 0), "best") for of in (self.key, self.place))
        last_area = k.let((last[2] - last[0]) * (last[3] - last[1]))
        with k.loop("at", 0, found, lanes) as at:
            own = [side.load(k, at, lanes) for side in sides]
            height, width = (
                k.let(
                    select(own[n + 2] < last[n + 2], own[n + 2], last[n + 2])
                    - select(own[n] > last[n], own[n], last[n])
                )
                for n in (0, 1)
            )
            area, common = (own[2] - own[0]) * (own[3] - own[1]), k.let(height * width)
            overlaps = (height > 0.0) & (width > 0.0) & (common / (area + last_area - common) > threshold)
            keys.store(k, at, key := k.let(select(overlaps, 0, keys.load(k, at, lanes))))
            positions = splat(convert(at, self.place), lanes) + lane_values(self.place, range(lanes))
            for variable, value in zip(best, merged(k, "argmax", best, (key, positions), in_order=True), strict=True):
                k.assign(variable, value)
        return across_lanes(k, "argmax", best)
