"""The base of schedules that adapt to any layout of their operands and their result."""

from collections.abc import Sequence
from functools import cached_property

from tuner.backends.ir.grammar import Buffer, Type, type_of
from tuner.backends.runtime.plan import Slot
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import Formula, inline
from tuner.templates.fusion.output_map import OutputMap, map_output
from tuner.templates.operators.window import Windowed
from tuner.templates.operators.workload import Node
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.space import Knobs

Groups = Sequence[Sequence[int]]
"""For each axis of an accessor, the node's axes that are merged into it."""


class AnchoredAlgorithm(Algorithm[Knobs]):
    def binder(self, *others: Slot) -> Binder:
        if isinstance(op := self.node.op, Windowed):  # the index type must also hold coordinates in the padding
            others += (Slot("padding", (sum(op.pads + op.strides + op.dilations),), self.node.dtype),)
        return super().binder(*others)

    @cached_property
    def node(self) -> Node:
        assert self.workload.anchor is not None
        return self.workload.nodes[self.workload.anchor]

    @cached_property
    def operands(self) -> list[Node]:
        return [self.workload.nodes[number] for number in self.node.operands]

    @cached_property
    def element(self) -> Type:
        return type_of(self.node.op.working_dtype(self.operands[0].dtype))

    @property
    def native_lanes(self) -> int:
        return self.device.vector_bytes // self.element.itemsize

    @cached_property
    def output_map(self) -> OutputMap:
        output_map = map_output(self.workload, self.strides)
        assert output_map
        return output_map

    @cached_property
    def _formulas(self) -> list[Formula]:
        return [self._formula(number) for number in self.node.operands]

    def _formula(self, number: int) -> Formula:
        if number in self.packings:
            slot = self.inputs[number]
            return Formula.of_buffer(Buffer(slot.name, type_of(slot.dtype)), slot.shape)
        dtype = self.workload.nodes[number].dtype
        return inline(self.workload, number, self.strides).converted(dtype, self.read_as(dtype))

    def read_as(self, dtype: str) -> str:
        """The dtype in which the readers give an operand of this one."""
        return self.node.op.working_dtype(dtype)

    def reader(self, operand: int, groups: Groups) -> Accessor:
        """An accessor for an operand, as type `element`. Packed weights keep their packing's axes and dtype."""
        return Accessor.bind(self._formulas[operand], groups)

    def writer(self, groups: Groups) -> Writer:
        placed = [[self.output_map.order.index(axis) for axis in group] for group in groups]
        return Writer.bind(self.output_map.after, self.outputs, placed)
