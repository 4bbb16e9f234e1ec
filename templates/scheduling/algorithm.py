"""One way to compute a workload: when it applies, how it packs constants, its error bounds, and its schedule."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import ClassVar, Generic

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.grammar import Buffer, Kernel
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.device import Array, Device
from tuner.backends.runtime.plan import Launch, Plan, Shape, Slot
from tuner.templates.operators.tolerances import Bounds
from tuner.templates.operators.workload import Workload
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.sizing import Sizing
from tuner.templates.scheduling.space import Knobs, Pick, Space

Strides = Mapping[int, Shape]
"""Strides in elements, for each input that is not contiguous, by its position."""


@dataclass(frozen=True)
class Packing(ABC):
    """The layout in which a kernel reads constant weights. Kernels whose packings are equal share one copy."""

    shape: Shape
    dtype: str

    @abstractmethod
    def pack(self, weights: Array) -> Array:
        """Converts the weights from the user's layout to an array of this shape and dtype."""


class Algorithm(ABC, Generic[Knobs]):
    """An instance is for one workload on one device."""

    name: ClassVar[str]
    """This algorithm's value for the `algorithm` knob."""
    version: int = 1
    """Raise it when a config comes to mean other code. Records hold that of a workload's first algorithm."""

    takes_open_lengths: bool = False
    """Whether `knobs` and `lower` work on size expressions. If not, it is tried only for fixed shapes."""

    def __init__(
        self, workload: Workload, device: Device, sizing: Sizing | None = None, strides: Strides | None = None
    ) -> None:
        self.workload = workload
        self.device = device
        self.sizing = sizing or Sizing()
        self.strides = strides or {}

    def applies(self) -> bool:
        """Whether it can compute the workload on the device. No other method is called unless it can."""
        return True

    def is_preferred(self) -> bool:
        """Whether it should be the default, over the algorithms before it in the registry."""
        return False

    def packing(self) -> Packing | None:
        """The packing of the anchor's weights, if they are constant. It must not depend on a knob."""
        return None

    def bounds(self, *operands: Array) -> Bounds | None:
        """The lowest and highest acceptable values of the anchor, or None if the operator's own bounds hold."""
        return None

    @abstractmethod
    def knobs(self, pick: Pick) -> Knobs: ...

    @abstractmethod
    def lower(self, knobs: Knobs) -> Plan: ...

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        """Summarises the loops that `lower` would build. Without this, the cost model sees only knobs and workload."""
        return LoopFeatures(1, 1, 1, 1)

    def edits(self) -> list[str]:
        """Strings that change whenever a user-defined operator or template is edited."""
        return [
            text for op, operands, _, dtype, *_ in self.workload.nodes if (text := op.revision(dtype, len(operands)))
        ]

    # What follows is for subclasses to use.

    @property
    def template(self) -> str:
        """The template's name in records."""
        return f"{self.name}.{'gpu' if self.device.groups else 'cpu'}"

    @property
    def space(self) -> Space[Knobs]:
        # Not cached: the space refers back to the algorithm, and that cycle would keep its tables alive.
        return Space(self.knobs, self.sizing.typical)

    @cached_property
    def packings(self) -> Mapping[int, Packing]:
        """The packings, keyed by the position of the packed input."""
        position = self.workload.constant_weights
        packing = None if position is None else self.packing()
        return {position: packing} if position is not None and packing else {}

    @cached_property
    def inputs(self) -> tuple[Slot, ...]:
        """The input slots. A strided input is passed as the flat span of memory that contains it."""
        slots = list(self.workload.inputs)
        for position, strides in self.strides.items():
            span = 1 + sum((n - 1) * stride for n, stride in zip(slots[position].shape, strides, strict=True))
            slots[position] = slots[position]._replace(shape=(span,))
        for position, packing in self.packings.items():
            slots[position] = slots[position]._replace(shape=packing.shape, dtype=packing.dtype)
        return tuple(slots)

    @cached_property
    def outputs(self) -> tuple[Buffer, ...]:
        return tuple(Buffer(slot.name, ir.type_of(slot.dtype)) for slot in self.workload.outputs)

    @property
    def output(self) -> Buffer:
        """The first output. Any others have the same shape."""
        return self.outputs[0]

    def typical(self, size: Size) -> int:
        """The magnitude of a size, for picking knobs."""
        return self.sizing.typical(size)

    @cached_property
    def bytes_moved(self) -> int:
        """At the typical lengths."""
        return self.typical(self.workload.nbytes)

    def binder(self, *others: Slot) -> Binder:
        # 64-bit arithmetic is slow on GPUs. Half the range is left for the overshoot of a work-group.
        # A fused node counts too: a broadcast can be far larger than any array in memory.
        binder, nodes = Binder(self.sizing), self.workload.nodes[: -1 if self.workload.count else None]
        if self.device.groups:
            shapes = [slot.shape for slot in (*self.inputs, *others)] + [node.shape for node in nodes]
            largest = reduce(upper_bound, dict.fromkeys(map(math.prod, shapes)))
            # Only the first variant is narrow, and a plan that binds a count has no other.
            is_first = not (self.sizing.relaxed or self.sizing.relaxes_all or self.workload.count)
            if (is_first or isinstance(largest, int)) and binder.assumes_at_most(largest, (1 << 30) - 1):
                binder.index_type = ir.I32
        return binder

    def finish(self, binder: Binder, launches: Sequence[Kernel], temporaries: Sequence[Slot] = ()) -> Plan:
        steps, outputs = (*binder.first_launches, *map(Launch, launches)), self.workload.outputs
        return Plan(
            self.inputs, outputs, steps, tuple(temporaries), binder.constants, binder.needs, tuple(binder.computed)
        )
