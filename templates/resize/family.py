"""What the resize schedules share: the axes in the order that they are looped over."""

import math
from functools import cached_property
from typing import Any, NamedTuple

from tuner.backends.ir.grammar import Kernel
from tuner.backends.runtime.plan import Shape
from tuner.templates.fusion.formula import Formula
from tuner.templates.fusion.output_map import OutputMap, map_output, operand_formula
from tuner.templates.lowering.fills import FillingAlgorithm
from tuner.templates.operators.affine import Range
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.open_taps import OpenTaps
from tuner.templates.resize.passes import Formats, Table
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.space import Knobs


class Dimension(NamedTuple):
    """One resized axis, or a run of axes that keep their lengths."""

    loops: tuple[int, ...]  # axes of the formulas
    size: Any
    taps: Table | None
    axis: int  # of the operator

    @property
    def length(self) -> Any:
        return self.taps.length if self.taps else self.size


class Counts(NamedTuple):
    """A resized axis at the typical lengths."""

    size: int
    length: int
    count: int  # type: ignore[assignment]


class ResizeAlgorithm(Algorithm[Knobs]):
    @property
    def takes_open_lengths(self) -> bool:  # type: ignore[override]
        computed = (taps for taps in self.tables.values() if isinstance(taps, OpenTaps))
        return all(taps.fits_64_bits and (self.device.has_float64 or not taps.uses_float64) for taps in computed)

    @cached_property
    def output_map(self) -> OutputMap:
        output_map = map_output(self.workload, self.strides)
        assert output_map, "fusion lets only such a resize join a kernel"
        return output_map

    @cached_property
    def before(self) -> Formula:
        needed = zip(self.input_shape, self.output_map.ranges, strict=True)
        ranges = [Range(0, n) if axis in self.op.axes else span for axis, (n, span) in enumerate(needed)]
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
    def tables(self) -> dict[int, Table]:
        """The taps of each resized axis, keyed by the operator's axis, for the pixels that the output needs."""
        op, tables = self.op, dict[int, Table]()
        # OpenCV's area mode treats each axis according to all of them.
        is_coupled = (op.mode, op.like) == ("area", "opencv") and not isinstance(op.grows, int)
        known = {} if is_coupled else op.tables(self.input_shape, self.dtype)
        for number, axis in op.open_axes(self.input_shape).items():
            span: Any = self.output_map.ranges[number]
            is_known = number in known
            tables[number] = (
                known[number].cut(range(span.start, span.stop, span.step))
                if is_known
                else OpenTaps(op, self.dtype, axis)
            )
        return tables

    @cached_property
    def dimensions(self) -> list[Dimension]:
        """The dimensions, outermost first. The last is not resized, and is called the channels; it may be 1 long."""
        order, tables = self.output_map.order, self.tables
        dimensions, kept = [], []
        for loop, axis in enumerate(order):
            if axis not in tables:
                kept.append(loop)
                continue
            if self.before.extent(kept) != 1:
                dimensions.append(Dimension(tuple(kept), self.before.extent(kept), None, -1))
            dimensions.append(Dimension((loop,), tables[axis].size, tables[axis], axis))
            kept = []
        return [*dimensions, Dimension(tuple(kept), self.before.extent(kept), None, -1)]

    def table(self, dimension: int) -> Table:
        taps = self.dimensions[dimension].taps
        assert taps
        return taps

    def taps(self, dimension: int) -> Counts:
        taps = self.table(dimension)
        return Counts(self.typical(taps.size), self.typical(taps.length), max(1, self.sizing.lengths[taps.count]))

    @property
    def channels(self) -> Any:
        return self.dimensions[-1].size

    @property
    def elements(self) -> int:
        """At the typical lengths."""
        return self.typical(math.prod(self.after.loops))

    @cached_property
    def formats(self) -> Formats:
        tables = [d.taps for d in self.dimensions if d.taps]
        return Formats(self.op, self.dtype, tables, self.device, self.sizing)

    def allows(self, order: list[int]) -> bool:
        """Whether the passes may run over these dimensions in this order."""
        axes = tuple(self.dimensions[d].axis for d in order)
        return not self.op.rounds_each_pass(self.dtype) or axes == self.op.library_order(
            self.input_shape, self.sizing.cases
        )


class BorderedResize(ResizeAlgorithm[Knobs], FillingAlgorithm[Knobs]):
    def border_kernels(self, binder: Binder) -> list[Kernel]:
        """Kernels that write the parts of the output that the resize does not cover."""
        return [self.fill(self, formula, binder, f"border{n}") for n, formula in enumerate(self.output_map.border)]
