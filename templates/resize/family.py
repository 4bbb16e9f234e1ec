"""What the resize schedules share: the axes in the order that they are looped over."""

import math
from functools import cached_property
from typing import NamedTuple

from tuner.backends.ir import Buffer, type_of
from tuner.templates.formula import Formula, around_anchor
from tuner.templates.resize.meaning import Resize
from tuner.templates.resize.passes import Formats
from tuner.templates.resize.taps import Taps
from tuner.templates.schedule import Schedule
from tuner.templates.space import Knobs
from tuner.templates.workload import Shape


class Dimension(NamedTuple):
    """One resized axis, or a run of axes that keep their lengths."""

    loops: tuple[int, ...]  # of the formulas
    size: int
    taps: Taps | None
    axis: int  # of the operator

    @property
    def length(self) -> int:
        return self.taps.length if self.taps else self.size


class ResizeSchedule(Schedule[Knobs]):
    @cached_property
    def _around(self) -> tuple[list[int], Formula, Formula]:
        return around_anchor(self.workload, self.strides)

    @property
    def before(self) -> Formula:
        return self._around[1]

    @property
    def after(self) -> Formula:
        return self._around[2]

    @cached_property
    def op(self) -> Resize:
        return next(node.op for node in self.workload.nodes if isinstance(node.op, Resize))

    @cached_property
    def dtype(self) -> str:
        return next(node.dtype for node in self.workload.nodes if node.op is self.op)

    @cached_property
    def input_shape(self) -> Shape:
        nodes = self.workload.nodes
        return next(nodes[node.operands[0]].shape for node in nodes if node.op is self.op)

    @property
    def output(self) -> Buffer:
        return Buffer(self.workload.output.name, type_of(self.workload.output.dtype))

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """Outermost first. The last keeps its length, and is called the channels; it may be 1 long."""
        order, tables = self._around[0], self.op.tables(self.input_shape, self.dtype)
        dimensions, kept = [], []
        for loop, axis in enumerate(order):
            if axis not in tables:
                kept.append(loop)
                continue
            if self.before.extent(kept) > 1:
                dimensions.append(Dimension(tuple(kept), self.before.extent(kept), None, -1))
            dimensions.append(Dimension((loop,), tables[axis].size, tables[axis], axis))
            kept = []
        return [*dimensions, Dimension(tuple(kept), self.before.extent(kept), None, -1)]

    def taps(self, dimension: int) -> Taps:
        taps = self.dimensions[dimension].taps
        assert taps
        return taps

    @property
    def channels(self) -> int:
        return self.dimensions[-1].size

    @property
    def elements(self) -> int:
        return math.prod(self.workload.output.shape)

    @cached_property
    def formats(self) -> Formats:
        return Formats(self.op, self.dtype, [d.taps for d in self.dimensions if d.taps], self.device, self.general)

    def allows(self, order: list[int]) -> bool:
        """Whether the passes may run over these dimensions in this order."""
        axes = tuple(self.dimensions[d].axis for d in order)
        return not self.op.rounds_each_pass(self.dtype) or axes == self.op.library_order(self.input_shape)
