"""What every schedule is: knobs, and a way from their values to a Plan."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Generic

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.grammar import Buffer, Kernel
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Launch, Plan, Slot
from tuner.templates.operators.workload import Shape, Workload, digest
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.space import Config, Knobs, Pick, Space

Strides = Mapping[int, Shape]
"""Strides in elements, for each input that is not contiguous, by its position."""


class Schedule(ABC, Generic[Knobs]):
    template: str
    version: int
    """Raise it when a config comes to mean other code, so that old times no longer count as this code's."""

    def __init__(
        self,
        workload: Workload,
        device: Device,
        general: bool = False,
        strides: Strides | None = None,
        steady: bool = False,
    ) -> None:
        """A `steady` kernel is a general one that gives up some speed, so that nearly all sizes share its code."""
        self.workload = workload
        self.device = device
        self.general = general or steady
        self.strides = strides or {}
        self.steady = steady

    @abstractmethod
    def knobs(self, pick: Pick) -> Knobs: ...

    @abstractmethod
    def lower(self, knobs: Knobs) -> Plan: ...

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        """The loop nest that `lower` would build. Without this, the cost model sees only knobs and the workload."""
        return LoopFeatures(1, 1, 1, 1)

    def edits(self) -> list[str]:
        """Texts that change when code from outside the project does."""
        return [
            text for op, operands, _, dtype, *_ in self.workload.nodes if (text := op.revision(dtype, len(operands)))
        ]

    @cached_property
    def recorded_version(self) -> int:
        """Users' code has no version that could be trusted to rise, so a hash stands for one."""
        edits = self.edits()
        return int(digest([self.version, edits])[:7], 16) if edits else self.version

    @property
    def space(self) -> Space[Knobs]:
        # Not cached: the space refers back to the schedule, and that cycle would keep its tables alive.
        return Space(self.knobs)

    def plan(self, config: Config | None = None) -> Plan:
        """The plan for a config of the space, or for its default."""
        space = self.space
        return self.lower(space.default_knobs if config is None else space.read(config))

    @cached_property
    def inputs(self) -> tuple[Slot, ...]:
        """An input with strides is passed as the flat stretch of memory that it lies in."""
        slots = list(self.workload.inputs)
        for position, strides in self.strides.items():
            span = 1 + sum((n - 1) * stride for n, stride in zip(slots[position].shape, strides, strict=True))
            slots[position] = slots[position]._replace(shape=(span,))
        return tuple(slots)

    @property
    def output(self) -> Buffer:
        return Buffer(self.workload.output.name, ir.type_of(self.workload.output.dtype))

    @property
    def bytes_moved(self) -> int:
        return sum(abs(slot.nbytes) for slot in (*self.workload.inputs, self.workload.output))

    def binder(self, *others: Slot) -> Binder:
        # 64-bit arithmetic is slow on GPUs. Half the range is left for the overshoot of a work-group.
        # A fused node counts too: a broadcast can be far larger than any array in memory.
        shapes = [slot.shape for slot in (*self.inputs, *others)] + [node.shape for node in self.workload.nodes]
        small = all(math.prod(shape) < 1 << 30 for shape in shapes)
        return Binder(self.general, ir.I32 if self.device.groups and small else ir.I64)

    def finish(self, binder: Binder, launches: Sequence[Kernel], temporaries: Sequence[Slot] = ()) -> Plan:
        return Plan(
            self.inputs,
            (self.workload.output,),
            tuple(map(Launch, launches)),
            tuple(temporaries),
            binder.constants,
            binder.sizes,
        )
