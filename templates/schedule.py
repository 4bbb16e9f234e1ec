"""What every schedule is: knobs, and a way from their values to a Plan."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Generic

from tuner.backends import ir
from tuner.backends.device import Array, Device
from tuner.backends.ir import Buffer, Index, Kernel, Var
from tuner.backends.plan import Launch, Plan, Slot
from tuner.templates.nest import Nest
from tuner.templates.space import Config, Knobs, Pick, Space
from tuner.templates.workload import Shape, Workload, digest

Strides = Mapping[int, Shape]
"""Strides in elements, for each input that is not contiguous, by its position."""

SMALL = 4
"""A stride or an extent up to this shapes the code, so it is a constant even in a general kernel."""


class Binder:
    """Hands a kernel its sizes and tables.

    A size is a constant in a kernel for one shape, and a run-time argument in a general kernel. A schedule
    binds them into a hashable layout and builds its kernel from that alone, so that shapes whose layouts are
    equal share a kernel.
    """

    def __init__(self, general: bool, index_type: ir.Type) -> None:
        self.general = general
        self.opaque = False  # not even small sizes are constants
        self.index_type = index_type
        self.sizes: dict[str, int] = {}
        self.constants: dict[str, Array] = {}

    def size(self, value: int) -> Index:
        if not self.general:
            return int(value)
        name = f"size{len(self.sizes)}"
        self.sizes[name] = int(value)
        return Var(self.index_type, name)

    def small(self, value: int) -> Index:
        return int(value) if abs(value) <= SMALL and not self.opaque else self.size(value)

    def table(self, name: str, content: Array) -> Buffer:
        name = f"{name}{len(self.constants)}"
        self.constants[name] = content
        return Buffer(name, ir.type_of(content.dtype))

    @property
    def variables(self) -> tuple[Var, ...]:
        return tuple(Var(self.index_type, name) for name in self.sizes)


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

    def nest(self, knobs: Knobs) -> Nest:
        """The loop nest that `lower` would build. Without this, the cost model sees only knobs and the workload."""
        return Nest(1, 1, 1, 1)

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
            self.workload.output,
            tuple(map(Launch, launches)),
            tuple(temporaries),
            binder.constants,
            binder.sizes,
        )
