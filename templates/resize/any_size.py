"""One kernel for every size of a resize or an injective workload: element by element, with all sizes at run time.

It is slow. A program with open dimensions uses it for the sizes, mostly tiny, that have no faster kernel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Expr, Index, Kernel, Type, Var
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import Formula, inline_results
from tuner.templates.operators.workload import Workload
from tuner.templates.resize.family import ResizeAlgorithm
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loops import unflatten
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Layout:
    index_type: Type
    grid: Grid
    extents: tuple[Index, ...]
    result: Writer
    source: Accessor | None
    passes: tuple[tuple[int, Pass], ...]


def any_size_plan(workload: Workload, device: Device) -> Plan | None:
    """The any-size plan, or None if the workload is neither a resize nor injective."""
    if workload.anchor is None or isinstance(workload.nodes[workload.anchor].op, Resize):
        algorithm = _AnySize(workload, device, steady=True)
        return algorithm.lower(algorithm.space.default_knobs)
    return None


class _AnySize(ResizeAlgorithm[Grid]):
    def knobs(self, pick: Pick) -> Grid:
        return pick_grid(pick, self.device, 1024, 8, self.bytes_moved)

    def lower(self, knobs: Grid) -> Plan:
        binder, workload = self.binder(), self.workload
        binder.opaque = True
        if workload.anchor is None:
            whole = inline_results(workload, {})
            return self.finish(binder, [self._kernel(knobs, binder, whole)])
        # Loop in the resize's own axis order: the output's order is ambiguous when some axes have length 1.
        groups = [[self.output_map.order.index(axis)] for axis in range(len(self.input_shape))]
        exact = self.op.rounds_each_pass(self.dtype)
        order = self.op.library_order(self.input_shape) if exact else self.op.axes[::-1]
        arithmetic_by_axis = {
            axis: self.formats.arithmetic(False, axis == order[0], axis == order[-1]) for axis in order
        }
        passes = tuple(
            (axis, Pass.bind(self.formats, how, self.tables[axis], binder)) for axis, how in arithmetic_by_axis.items()
        )
        source = Accessor.bind(self.before, groups, binder)
        kernels = [self._kernel(knobs, binder, self.after, groups, source, passes)]
        return self.finish(binder, kernels + [self._kernel(knobs, binder, part) for part in self.output_map.border])

    def _kernel(
        self,
        grid: Grid,
        binder: Binder,
        formula: Formula,
        groups: Sequence[Sequence[int]] = (),
        source: Accessor | None = None,
        passes: tuple[tuple[int, Pass], ...] = (),
    ) -> Kernel:
        groups = groups or [[axis] for axis in range(len(formula.axes))] or [[]]
        *outer, length = extents = [formula.extent(group) for group in groups]
        grid = Grid(math.prod(outer), length, grid.tasks, grid.group).bind(binder)
        result = Writer.bind(formula, self.outputs, groups, binder)
        layout = Layout(binder.index_type, grid, tuple(map(binder.size, extents)), result, source, passes)
        return _kernel(layout, binder.variables)


@lru_cache(maxsize=64)
def _kernel(layout: Layout, sizes: tuple[Var, ...]) -> Kernel:
    k, result = Builder("any_size_kernel", layout.index_type), layout.result

    def blended(source: Accessor, at: Sequence[Index], passes: Sequence[tuple[int, Pass]]) -> Expr:
        if not passes:
            return source.read(k, at)
        axis, last = passes[-1]
        return last.blend(k, at[axis], 1, lambda tap: blended(source, [*at[:axis], tap, *at[axis + 1 :]], passes[:-1]))

    with layout.grid.items(k) as (row, column):
        at = [*unflatten(k, row, layout.extents[:-1]), column]
        anchor = blended(layout.source, at, layout.passes) if layout.source else None
        result.store(k, result.target.position(at), result.values(k, at, anchor=anchor))
    return k.finish(sizes)
