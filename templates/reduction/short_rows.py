"""Row totals over rows that are too short for a vector, such as RGB pixels. Each lane takes a row.

for each `lanes` rows:
    reduce them side by side, with strided reads
    for each vector of their elements: give each lane its row's total, compute the epilogue, and store
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum, shuffle
from tuner.backends.runtime.plan import Plan
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.lowering.folds import combined, identity_element
from tuner.templates.reduction.meaning import RowTotal
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div
from tuner.templates.scheduling.space import Pick

_LONGEST = 16
_PREFERRED_BELOW = 8


@dataclass(frozen=True)
class Knobs:
    lanes: int
    grid: Grid


class ShortRows(AnchoredAlgorithm[Knobs]):
    name = "short_rows"
    takes_open_lengths = True

    @cached_property
    def op(self) -> RowTotal:
        assert isinstance(self.node.op, RowTotal)
        return self.node.op

    @cached_property
    def groups(self) -> list[range]:
        """The axes that number the rows, and those of a row."""
        return [range(min(self.op.axes)), range(min(self.op.axes), len(self.node.shape))]

    @cached_property
    def extents(self) -> list[Any]:
        return [math.prod(self.node.shape[axis] for axis in group) for group in self.groups]

    def applies(self) -> bool:
        is_short = isinstance(self.extents[1], int) and self.extents[1] <= _LONGEST
        return is_short and self.writer([range(len(self.node.shape))]).is_contiguous(0)

    def is_preferred(self) -> bool:
        return self.device.is_host and self.extents[1] < _PREFERRED_BELOW

    def knobs(self, pick: Pick) -> Knobs:
        rows, widest = self.extents[0], 16 if self.device.groups else 2 * self.native_lanes
        lanes = pick(
            "lanes", (1, 2, 4, 8, 16, 32, 64), self.native_lanes, lambda n: n <= min(self.typical(rows), widest)
        )
        return Knobs(lanes, pick_grid(pick, self.device, 1, ceil_div(rows, lanes), 2 * self.workload.nbytes))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        (rows, length), grid = self.extents, knobs.grid
        assert isinstance(grid.tasks, int)
        registers = ceil_div(knobs.lanes, self.native_lanes)
        return LoopFeatures(
            operations=rows / knobs.lanes * length * registers * (len(self.workload.nodes) + length),
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_iterations=length,
            tasks=ceil_div(rows, knobs.lanes) if grid.group else grid.tasks,
            group=math.prod(grid.group or ()),
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, (rows, length), lanes = self.binder(), self.extents, knobs.lanes
        binder.need(rows, lanes)
        source, result = self.reader(0, self.groups), self.writer(self.groups)
        k = Builder(self.workload.symbol, binder.index_type)
        with knobs.grid.items(k) as (_, item):
            top = k.let(minimum(item * lanes, rows - lanes))  # the last item overlaps the previous one
            totals = identity_element(self.op.kind, self.element.times(lanes))
            for column in range(length):
                totals = k.let(combined(self.op.kind, totals, k.let(source.along(k, [top, column], -2, lanes))))
            for start in range(0, length * lanes, lanes):
                down, across = zip(*(divmod(element, length) for element in range(start, start + lanes)), strict=True)
                own = k.let(shuffle([totals], down))
                values = result.values(k, [top, 0], lanes, anchor=own, spread={-2: down, -1: across})
                result.store(k, result.target.position([top, 0]) + start, values)
        return self.finish(binder, [k.finish()])
