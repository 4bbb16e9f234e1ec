"""Running sums and products. Each item walks down the summed axis with a block of columns."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, minimum
from tuner.backends.ir.grammar import Const, Expr, Index, Kernel, Type, type_of
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import inline
from tuner.templates.fusion.output_map import map_output
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.workload import Node
from tuner.templates.scan.meaning import Cumsum
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.knobs import pick_columns, pick_group
from tuner.templates.scheduling.loops import ceil_div, power_above
from tuner.templates.scheduling.space import Pick

_MOST_PLANES = 32


@dataclass(frozen=True)
class Knobs:
    lanes: int
    block: int  # columns per item, or planes per work-group if there is a tile
    grid: Grid
    tile: int  # elements of local memory, or 0


class CumsumAlgorithm(Algorithm[Knobs]):
    name = "cumsum"
    takes_open_lengths = True

    @property
    def version(self) -> int:  # type: ignore[override]
        return 2 if self.device.groups else 1

    @cached_property
    def node(self) -> Node:
        return next(node for node in self.workload.nodes if node.op.is_anchor)

    @cached_property
    def op(self) -> Cumsum:
        assert isinstance(self.node.op, Cumsum)
        return self.node.op

    @cached_property
    def groups(self) -> list[range]:
        """The axes before the summed one, that one, and those after it."""
        axis = self.op.axis
        return [range(axis), range(axis, axis + 1), range(axis + 1, len(self.node.shape))]

    @cached_property
    def extents(self) -> list[Any]:
        return [math.prod(self.node.shape[axis] for axis in group) for group in self.groups]

    def knobs(self, pick: Pick) -> Knobs:
        planes, _, width = self.extents
        lanes, block = pick_columns(pick, self.device, width, type_of(self.node.dtype).itemsize)
        tile = 0
        if limits := self.device.groups:
            capacity = limits.local_bytes // type_of(self.node.dtype).itemsize - _MOST_PLANES
            wanted = 2048 if limits.lockstep else 0
            tile = pick("local_tile", (0, 128, 512, 2048), wanted, lambda n: n == 0 or (width == 1 and n <= capacity))
        if tile:
            rows = min(power_above(self.typical(planes)), _MOST_PLANES, tile // 32)
            return Knobs(
                lanes, rows, Grid(ceil_div(planes, rows), 1, 1, pick_group(pick, self.device, tile // rows, rows)), tile
            )
        totals = block * type_of(self.node.dtype).itemsize
        grid = pick_grid(pick, self.device, planes, ceil_div(width, block), self.workload.nbytes, totals)
        return Knobs(lanes, block, grid, 0)

    def lower(self, knobs: Knobs) -> Plan:
        binder, output_map = self.binder(), map_output(self.workload, self.strides)
        assert output_map
        binder.need(self.extents[2], knobs.lanes)
        kernel = (_staged if knobs.tile else _kernel)(
            Accessor.bind(inline(self.workload, self.node.operands[0], self.strides), self.groups),
            Writer.bind(output_map.after, self.outputs, self.groups),
            self.node.dtype,
            Ufunc(self.op.function),
            self.extents[1],
            self.extents[0 if knobs.tile else 2],
            knobs,
            binder.index_type,
        )
        return self.finish(binder, [kernel])


def _identity(combine: Ufunc, of: Type) -> Expr:
    """For a sum of floats it is -0.0, which preserves the sign of either zero."""
    value = np.array(-0.0 if combine.function == "add" else 1).astype(of.dtype)
    return bitcast(Const(of.unsigned, int(value.view(of.unsigned.dtype))), of)


def _kernel(
    source: Accessor,
    result: Writer,
    dtype: str,
    combine: Ufunc,
    length: Index,
    width: Index,
    knobs: Knobs,
    index_type: Type,
) -> Kernel:
    k, lanes, element = Builder("cumsum_kernel", index_type), knobs.lanes, type_of(dtype)
    totals = k.allocate("totals", element, knobs.block)
    with knobs.grid.items(k) as (plane, column):
        left = k.let(column * knobs.block)
        used = lanes if knobs.block == lanes else k.let(minimum(width - left, knobs.block))
        with k.loop("x", 0, used, lanes) as x:
            k.store(totals, x, _identity(combine, element.times(lanes)))
        with k.loop("step", 0, length) as step, k.loop("x", 0, used, lanes) as x:
            at = [plane, step, k.let(minimum(left + x, width - lanes))]
            total = k.let(combine.compute(k, dtype, k.load(totals, x, lanes), source.read(k, at, lanes)))
            k.store(totals, x, total)
            result.write(k, at, total)
    return k.finish()


def _staged(
    source: Accessor,
    result: Writer,
    dtype: str,
    combine: Ufunc,
    length: Index,
    planes: Index,
    knobs: Knobs,
    index_type: Type,
) -> Kernel:
    """Scans the last axis. A work-group stages a chunk of several planes locally, and one work-item sums each."""
    assert knobs.grid.group
    k, element, (across, down) = Builder("cumsum_kernel", index_type), type_of(dtype), knobs.grid.group
    steps = knobs.tile // knobs.block
    tile = k.allocate("tile", element, knobs.block * (steps + 1), "local")  # a row starts with its total so far
    with k.grid((across, knobs.grid.rows * down), (across, down)) as (item_x, item_y):
        local_id, top = k.let(item_y % down * across + item_x, "member"), k.let(item_y // down * knobs.block)
        rows = k.let(minimum(planes - top, knobs.block))

        def elements(start: Expr) -> Iterator[tuple[list[Index], Expr]]:
            """Yields the tensor position and the tile offset of each element that this work-item copies."""
            with k.loop("i", local_id, rows * steps, across * down) as i, k.when(start + i % steps < length):
                yield [top + i // steps, start + i % steps, 0], k.let(i + i // steps + 1)

        with k.loop("row", local_id, rows, across * down) as row:
            k.store(tile, row * (steps + 1), _identity(combine, element))
        with k.loop("start", 0, length, steps) as start:
            for at, offset in elements(start):
                k.store(tile, offset, source.read(k, at))
            k.barrier()
            with k.loop("row", local_id, rows, across * down) as row:
                first = k.let(row * (steps + 1))
                total = k.variable(k.load(tile, first), "total")
                with k.loop("step", first + 1, first + 1 + minimum(length - start, steps)) as step:
                    k.assign(total, combine.compute(k, dtype, total, k.load(tile, step)))
                    k.store(tile, step, total)
                k.store(tile, first, total)
            k.barrier()
            for at, offset in elements(start):
                result.write(k, at, k.load(tile, offset))
    return k.finish()
