"""Running sums. Each item walks down the summed axis with a block of columns."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

import numpy as np

from tuner.backends.builder import Builder
from tuner.backends.device import Array
from tuner.backends.expressions import bitcast, minimum
from tuner.backends.ir import Const, Index, Kernel, Type, Var, type_of
from tuner.backends.plan import Plan
from tuner.templates.accessor import Accessor, Writer
from tuner.templates.formula import inline
from tuner.templates.grid import Grid, pick_grid
from tuner.templates.injective.ufuncs import Ufunc
from tuner.templates.knobs import pick_columns
from tuner.templates.landing import land
from tuner.templates.loops import ceil_div
from tuner.templates.schedule import Schedule
from tuner.templates.space import Pick
from tuner.templates.workload import Node, Operator


@dataclass(frozen=True)
class Cumsum(Operator):
    axis: int
    is_anchor = True
    fuses_after = "in order"

    def reference(self, *operands: Array) -> Array:
        return np.cumsum(operands[0], self.axis, operands[0].dtype)


@dataclass(frozen=True)
class Knobs:
    lanes: int
    block: int
    grid: Grid


class CumsumSchedule(Schedule[Knobs]):
    version = 1

    @property
    def template(self) -> str:  # type: ignore[override]
        return "cumsum.gpu" if self.device.groups else "cumsum.cpu"

    @cached_property
    def node(self) -> Node:
        return next(node for node in self.workload.nodes if node.op.is_anchor)

    @cached_property
    def groups(self) -> list[range]:
        """The axes before the summed one, that one, and those after it."""
        assert isinstance(self.node.op, Cumsum)
        axis = self.node.op.axis
        return [range(axis), range(axis, axis + 1), range(axis + 1, len(self.node.shape))]

    @cached_property
    def extents(self) -> list[int]:
        return [math.prod(self.node.shape[axis] for axis in group) for group in self.groups]

    def knobs(self, pick: Pick) -> Knobs:
        planes, _, width = self.extents
        lanes, block = pick_columns(pick, self.device, width, type_of(self.node.dtype).itemsize)
        return Knobs(lanes, block, pick_grid(pick, self.device, planes, ceil_div(width, block), self.bytes_moved))

    def lower(self, knobs: Knobs) -> Plan:
        binder, landing = self.binder(), land(self.workload, self.strides)
        assert landing
        kernel = _kernel(
            Accessor.bind(inline(self.workload, self.node.operands[0], self.strides), self.groups, binder),
            Writer.bind(landing.after, self.output, self.groups, binder),
            self.node.dtype,
            *map(binder.size, self.extents[1:]),
            replace(knobs, grid=knobs.grid.bind(binder)),
            binder.index_type,
            binder.variables,
        )
        return self.finish(binder, [kernel])


@lru_cache(maxsize=64)
def _kernel(
    source: Accessor,
    result: Writer,
    dtype: str,
    length: Index,
    width: Index,
    knobs: Knobs,
    index_type: Type,
    sizes: tuple[Var, ...],
) -> Kernel:
    k, lanes, element = Builder("cumsum_kernel", index_type), knobs.lanes, type_of(dtype)
    # Adding to -0.0 changes no float, not even 0.0.
    nothing = bitcast(Const(element.unsigned.times(lanes), (element.kind == "f") << element.bits - 1), element)
    totals = k.allocate("totals", element, knobs.block)
    with knobs.grid.items(k) as (plane, column):
        left = k.let(column * knobs.block)
        used = lanes if knobs.block == lanes else k.let(minimum(width - left, knobs.block))
        with k.loop("x", 0, used, lanes) as x:
            k.store(totals, x, nothing)
        with k.loop("step", 0, length) as step, k.loop("x", 0, used, lanes) as x:
            at = [plane, step, k.let(minimum(left + x, width - lanes))]
            total = k.let(Ufunc("add").compute(k, dtype, k.load(totals, x, lanes), source.read(k, at, lanes)))
            k.store(totals, x, total)
            result.write(k, at, total)
    return k.finish(sizes)
