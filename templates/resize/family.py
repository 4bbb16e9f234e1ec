"""What the resize schedules share: the axes in the order that they are looped over."""

import math
from functools import cached_property
from typing import NamedTuple

from tuner.backends.ir.grammar import Kernel
from tuner.templates.fusion.formula import Formula
from tuner.templates.fusion.output_map import OutputMap, map_output, operand_formula
from tuner.templates.lowering.fills import FillingAlgorithm
from tuner.templates.operators.workload import Shape
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.taps import Taps, filter_radius
from tuner.templates.resize.passes import Formats
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.space import Knobs


class Dimension(NamedTuple):
    """One resized axis, or a run of axes that keep their lengths."""

    loops: tuple[int, ...]  # axes of the formulas
    size: int
    taps: Taps | None
    axis: int  # of the operator

    @property
    def length(self) -> int:
        return self.taps.length if self.taps else self.size


class ResizeAlgorithm(Algorithm[Knobs]):
    @cached_property
    def output_map(self) -> OutputMap:
        output_map = map_output(self.workload, self.strides)
        assert output_map, "fusion lets only such a resize join a kernel"
        return output_map

    @cached_property
    def before(self) -> Formula:
        needed = zip(self.input_shape, self.output_map.ranges, strict=True)
        ranges = [range(n) if axis in self.op.axes else span for axis, (n, span) in enumerate(needed)]
        return operand_formula(self.workload, self.strides, self.output_map.order, ranges)

    @property
    def after(self) -> Formula:
        return self.output_map.after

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

    @cached_property
    def tables(self) -> dict[int, Taps]:
        """The taps of each resized axis, keyed by the operator's axis, for the pixels that the output needs."""
        tables = self.op.tables(self.input_shape, self.dtype)
        if self.steady and self.op.mode not in ("nearest", "area") and not self.op.antialias:
            # Some ratios need fewer taps than the filter has.
            tables = {axis: taps.padded(2 * filter_radius(self.op)) for axis, taps in tables.items()}
        return {axis: taps.cut(self.output_map.ranges[axis]) for axis, taps in tables.items()}

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """The dimensions, outermost first. The last is not resized, and is called the channels; it may be 1 long."""
        order, tables = self.output_map.order, self.tables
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
        return math.prod(self.after.loops)

    @cached_property
    def formats(self) -> Formats:
        tables = [d.taps for d in self.dimensions if d.taps]
        return Formats(self.op, self.dtype, tables, self.device, self.general, self.steady)

    def allows(self, order: list[int]) -> bool:
        """Whether the passes may run over these dimensions in this order."""
        axes = tuple(self.dimensions[d].axis for d in order)
        return not self.op.rounds_each_pass(self.dtype) or axes == self.op.library_order(self.input_shape)


class BorderedResize(ResizeAlgorithm[Knobs], FillingAlgorithm[Knobs]):
    def border_kernels(self, binder: Binder) -> list[Kernel]:
        """Kernels that write the parts of the output that the resize does not cover."""
        return [self.fill(self, formula, binder, f"border{n}") for n, formula in enumerate(self.output_map.border)]
