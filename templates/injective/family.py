"""What the injective schedules share: one loop nest over the output."""

import math
from functools import cached_property

import numpy as np

from tuner.backends.plan import Plan
from tuner.templates.formula import Formula, inline
from tuner.templates.schedule import Schedule
from tuner.templates.space import Knobs, Pick


class InjectiveSchedule(Schedule[Knobs]):
    @cached_property
    def formula(self) -> Formula:
        workload = self.workload
        return inline(workload, len(workload.nodes) - 1, range(len(workload.output.shape)), self.strides)

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        return self.formula.merged_axes()

    @cached_property
    def extents(self) -> list[int]:
        return [self.formula.extent(group) for group in self.groups]

    @property
    def elements(self) -> int:
        return math.prod(self.extents)

    @cached_property
    def native_lanes(self) -> int:
        """Lanes of the widest dtype that fill a vector register."""
        return self.device.vector_bytes // max(np.dtype(node.dtype).itemsize for node in self.workload.nodes)


class Empty(Schedule[None]):
    """Any workload whose result has no elements."""

    template = "empty"
    version = 1

    def knobs(self, pick: Pick) -> None:
        return None

    def lower(self, knobs: None) -> Plan:
        return self.finish(self.binder(), ())
