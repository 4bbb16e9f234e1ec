"""Updates by index. After a copy, each item owns some rows and columns, and applies their updates in order."""

import math
from dataclasses import dataclass
from functools import cached_property

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Buffer, Index, Kernel, Type
from tuner.backends.runtime.plan import Plan, Shape
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.fusion.formula import inline
from tuner.templates.lowering.fills import FillingAlgorithm
from tuner.templates.operators.indexed import checked_index
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.scatter.meaning import FUNCTIONS, Scatter
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.knobs import pick_columns
from tuner.templates.scheduling.loops import ceil_div, flatten, vectors_then_scalars
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Knobs:
    lanes: int
    block: int
    grid: Grid  # each grid row is a band of output rows


@dataclass(frozen=True)
class Layout:
    index_type: Type
    updates: Accessor
    indices: tuple[Accessor, ...]
    lengths: tuple[Index, ...]
    count: Index
    width: Index
    combine: Ufunc | None
    dtype: str
    output: Buffer
    knobs: Knobs


class ScatterAlgorithm(FillingAlgorithm[Knobs]):
    name = "scatter"
    takes_open_lengths = True

    @cached_property
    def updates(self) -> Shape:
        return self.workload.nodes[self.workload.nodes[-1].operands[1]].shape

    def knobs(self, pick: Pick) -> Knobs:
        (count, width), device, itemsize = self.updates, self.device, self.output.type.itemsize
        lanes, block = pick_columns(pick, device, width, itemsize)
        rows, columns = self.typical(math.prod(self.workload.output.shape) // width), ceil_div(width, block)
        # Every band reads all the indices, so use only enough bands to keep the device busy.
        wanted = (
            (device.threads if self.typical(width) >= 16 else 1)
            if device.is_host
            else ceil_div(4096, self.typical(columns))
        )
        bands = pick("bands", (1, 2, 4, 8, 16, 64, 256, 1024, 4096), wanted, lambda n: n <= rows)
        return Knobs(lanes, block, pick_grid(pick, device, bands, columns, 3 * count * width * itemsize))

    def lower(self, knobs: Knobs) -> Plan:
        binder, node = self.binder(), self.workload.nodes[-1]
        assert isinstance(node.op, Scatter)
        data, updates, *indices = (inline(self.workload, operand, self.strides) for operand in node.operands)
        copying = self.fill(self, data, binder, "copy_kernel")
        layout = Layout(
            index_type=binder.index_type,
            updates=Accessor.bind(updates, [[0], [1]]),
            indices=tuple(Accessor.bind(index, [[0]]) for index in indices),
            lengths=node.shape[: len(indices)],
            count=self.updates[0],
            width=self.updates[1],
            combine=Ufunc(FUNCTIONS[node.op.reduction]) if node.op.reduction in FUNCTIONS else None,
            dtype=node.dtype,
            output=self.output,
            knobs=knobs,
        )
        return self.finish(binder, [copying, _kernel(layout)])


def _kernel(layout: Layout) -> Kernel:
    k, knobs = Builder("scatter_kernel", layout.index_type), layout.knobs
    with knobs.grid.items(k) as (band, column):
        height = k.let(ceil_div(math.prod(layout.lengths), knobs.grid.rows))
        top, left = k.let(band * height), k.let(column * knobs.block)
        with k.loop("update", 0, layout.count) as update:
            picks = zip(layout.indices, layout.lengths, strict=True)
            row = k.let(flatten([checked_index(k, each.read(k, [update]), n) for each, n in picks], layout.lengths))
            with k.when((row >= top) & (row < top + height)):
                for x, lanes in vectors_then_scalars(k, left, minimum(left + knobs.block, layout.width), knobs.lanes):
                    position, value = k.let(row * layout.width + x), layout.updates.read(k, [update, x], lanes)
                    if layout.combine:
                        value = layout.combine.compute(k, layout.dtype, k.load(layout.output, position, lanes), value)
                    k.store(layout.output, position, value)
    return k.finish()
