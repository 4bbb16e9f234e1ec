"""Hands one integer to the runner, as a count."""

from dataclasses import replace

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.sizes.symbols import MAX_LENGTH
from tuner.backends.runtime.plan import BindCount, Plan, Slot
from tuner.templates.compaction.family import OFFSETS
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.scheduling.grid import Grid
from tuner.templates.scheduling.space import Pick


class AsLengthAlgorithm(AnchoredAlgorithm[None]):
    name = "as_length"
    takes_open_lengths = True

    def knobs(self, pick: Pick) -> None:
        return None

    def lower(self, knobs: None) -> Plan:
        binder, count = self.binder(), self.workload.count
        assert count
        k = Builder(self.workload.symbol, binder.index_type)
        with Grid(1, 1, 1, (1, 1) if self.device.groups else None).items(k):
            k.store(OFFSETS, 0, self.reader(0, [[]]).read(k, [0]))
        plan = self.finish(binder, [k.finish()], [Slot(OFFSETS.name, (1,), "int64")])
        return replace(plan, steps=(*plan.steps, BindCount(count, OFFSETS.name, count.max or MAX_LENGTH)))
