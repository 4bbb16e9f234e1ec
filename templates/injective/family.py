"""What the injective schedules share: one loop nest over the output, or over a part of it."""

import math
from abc import abstractmethod
from functools import cached_property
from typing import Any

import numpy as np

from tuner.backends.ir.grammar import Kernel
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.formula import Formula, inline_results
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.space import Knobs, Pick


class InjectiveAlgorithm(Algorithm[Knobs]):
    takes_open_lengths = True

    @cached_property
    def formula(self) -> Formula:
        return inline_results(self.workload, self.strides).by_loop()

    @cached_property
    def groups(self) -> list[tuple[int, ...]]:
        """The groups of merged loops. The last group is a row, which is contiguous in the output."""
        groups = self.formula.merged_loops()
        return groups if groups and self.formula.target.strides[groups[-1][-1]] == 1 else [*groups, ()]

    @cached_property
    def extents(self) -> list[Any]:
        return [self.formula.extent(group) for group in self.groups]

    @property
    def elements(self) -> Any:
        return math.prod(self.extents)

    @cached_property
    def native_lanes(self) -> int:
        """Lanes of the widest dtype that fill a vector register. Small tensors, such as row indices, are left out."""
        size = self.typical(math.prod(self.workload.output.shape))
        large = [node for node in self.workload.nodes if 4 * self.typical(math.prod(node.shape)) >= size]
        return self.device.vector_bytes // max(np.dtype(node.dtype).itemsize for node in large)

    @abstractmethod
    def kernel(self, knobs: Knobs, binder: Binder, name: str) -> Kernel: ...

    def lower(self, knobs: Knobs) -> Plan:
        binder = self.binder()
        return self.finish(binder, [self.kernel(knobs, binder, self.workload.symbol)])


class Empty(Algorithm[None]):
    """Any workload whose result has no elements."""

    name = template = "empty"

    def knobs(self, pick: Pick) -> None:
        return None

    def lower(self, knobs: None) -> Plan:
        return self.finish(Binder(self.sizing), ())
