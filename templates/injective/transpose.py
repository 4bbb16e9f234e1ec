"""Injective operators that transpose: vectors are loaded down the output's columns, and transposed in registers.

for each block of rows and columns, for each tile of it:
    load `depth` rows of each of `lanes` columns, and interleave them into rows
    for each row: compute the rest of the formula, and store

On a GPU a block is transposed in local memory instead, by `local_transpose.py`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import BLOCK_BYTES, concatenate, minimum
from tuner.backends.ir.grammar import Buffer, Index, Kernel, Type
from tuner.templates.fusion.accessor import Writer
from tuner.templates.fusion.formula import Choice, Strided
from tuner.templates.fusion.reads import SMALL, Read
from tuner.templates.injective.family import InjectiveAlgorithm
from tuner.templates.injective.local_transpose import Block, staged_kernel
from tuner.templates.lowering.transposes import transposed
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.knobs import Stores, pick_group, pick_stores, prefetch_output
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, unflatten
from tuner.templates.scheduling.space import Pick


class TransposedReads(NamedTuple):
    axis: int  # the group of loops along which these reads are contiguous
    reads: dict[int, Buffer]  # keyed by the term's index


@dataclass(frozen=True)
class Knobs:
    depth: int
    lanes: int
    height: int  # of a block
    width: int
    stores: Stores
    ahead: int
    grid: Grid
    staged: bool


@dataclass(frozen=True)
class Layout:
    name: str
    index_type: Type
    result: Writer
    extents: tuple[Index, ...]
    axis: int
    transposed_terms: tuple[int, ...]
    knobs: Knobs


class TiledTranspose(InjectiveAlgorithm[Knobs]):
    name = "transpose"

    @property
    def version(self) -> int:  # type: ignore[override]
        return 2 if self.device.groups else 1

    def applies(self) -> bool:
        return self.transposed_reads is not None

    @cached_property
    def transposed_reads(self) -> TransposedReads | None:
        """The reads that are strided along the output's rows but contiguous along another axis, or None."""
        terms, (*outer, row) = self.formula.terms, self.groups
        if self.typical(self.extents[-1]) < SMALL or any(isinstance(term, Choice) for term in terms):
            return None
        for axis, group in enumerate(outer):
            reads = {
                number: term.buffer
                for number, term in enumerate(terms)
                if isinstance(term, Strided) and term.buffer
                if term.at.strides[group[-1]] == 1 and self.typical(term.at.strides[row[-1]]) > SMALL
            }
            if reads and self.typical(self.extents[axis]) >= SMALL:
                return TransposedReads(axis, reads)
        return None

    def knobs(self, pick: Pick) -> Knobs:
        assert self.transposed_reads
        device, output, (axis, reads) = self.device, self.workload.output, self.transposed_reads
        rows, length, itemsize = (
            self.typical(self.extents[axis]),
            self.typical(self.extents[-1]),
            self.output.type.itemsize,
        )
        block = BLOCK_BYTES // max(buffer.type.itemsize for buffer in reads.values())
        local = (
            device.groups.local_bytes // sum(buffer.type.itemsize for buffer in reads.values()) if device.groups else 0
        )
        staged = bool(device.groups) and pick(
            "local_tile", (False, True), not device.is_host, lambda s: local >= 20 or not s
        )
        depth = pick("depth", (2, 4, 8, 16), block, lambda n: n == 2 if staged else n <= min(rows, length, 2 * block))
        widest = min(length, 16 if device.groups else max(depth, 4 * self.native_lanes))
        lanes = pick(
            "lanes",
            (1,) * bool(device.groups) + (2, 4, 8, 16, 32, 64),
            max(1, 4 // itemsize) if staged else 64 // itemsize if device.is_host else depth,
            lambda n: n <= 4 if staged else depth <= n <= widest,
        )
        sizes = (4, 8, 16, 32, 64, 128, 256, 1024)
        side = 32 * lanes if staged else 64 if device.is_host else 4
        height = pick(
            "height", sizes, side, lambda n: depth <= n < 2 * rows and not (staged and (n + 1) * min(n, 32) > local)
        )
        # Columns whose stride is a multiple of 1 KiB map to a few cache sets, and evict each other.
        read = self.formula.terms[next(iter(reads))]
        assert isinstance(read, Strided)
        pitch = self.typical(read.at.strides[self.groups[-1][-1]]) * BLOCK_BYTES // block
        width = pick(
            "width",
            sizes,
            side if staged or (device.is_host and pitch % 1024) else lanes,
            lambda n: lanes <= n < 2 * length and not (staged and (height + 1) * n > local),
        )
        stores: Stores = "plain"
        ahead = 0
        if not device.groups:
            # A streaming store pays only where it fills a cache line.
            whole_lines = self.extents[-1] * itemsize % 64 == 0 and lanes * itemsize >= 64
            stores = pick_stores(pick, self, 64, lanes * itemsize * whole_lines, scattered=pitch < 1024 <= length)
            uncached = self.bytes_moved > device.cache_bytes[1]
            ahead = pick("prefetch_bytes", (0, 64, 256, 1024), 0, lambda n: n == 0 or uncached)
        bands = self.elements // (self.extents[axis] * self.extents[-1]) * ceil_div(self.extents[axis], height)
        columns = ceil_div(self.extents[-1], width)
        grid = Grid(bands, columns, 1, pick_group(pick, device, width // lanes, height)) if staged else None
        grid = grid or pick_grid(pick, device, bands, columns, 2 * output.nbytes)
        return Knobs(depth, lanes, height, width, stores, ahead, grid, staged)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        assert isinstance(knobs.grid.tasks, int)
        registers, itemsize = ceil_div(knobs.lanes, self.native_lanes), self.output.type.itemsize
        each = 1 / knobs.depth + registers * (knobs.depth.bit_length() + len(self.workload.nodes)) / knobs.lanes
        return LoopFeatures(
            operations=self.elements * each,
            vector_bytes=knobs.lanes * itemsize,
            inner_iterations=knobs.width / knobs.lanes,
            tasks=knobs.grid.tasks,
            group=math.prod(knobs.grid.group or ()),
            working_bytes=knobs.height * knobs.width * itemsize,
            sums=registers * knobs.depth,
        )

    def kernel(self, knobs: Knobs, binder: Binder, name: str) -> Kernel:
        assert self.transposed_reads
        result = Writer.bind(self.formula, self.outputs, self.groups)
        extents, (axis, reads) = tuple(self.extents), self.transposed_reads
        if knobs.staged:
            block = Block(axis, knobs.height, knobs.width, knobs.lanes)
            return staged_kernel(name, binder.index_type, result, extents, tuple(reads), block, knobs.grid)
        binder.need(extents[-1], knobs.lanes)
        binder.need(extents[axis], knobs.depth)
        return _kernel(Layout(name, binder.index_type, result, extents, axis, tuple(reads), knobs))


def _kernel(layout: Layout) -> Kernel:
    k, knobs, axis = Builder(layout.name, layout.index_type), layout.knobs, layout.axis
    *outer, length = layout.extents
    rows = outer.pop(axis)
    with knobs.grid.items(k) as (band, column):
        *others, band_number = unflatten(k, band, [*outer, ceil_div(rows, knobs.height)])
        top, left = k.let(band_number * knobs.height), k.let(column * knobs.width)
        # The last tile in each direction is shifted back to overlap the previous one.
        with (
            k.loop("y", top, minimum(top + knobs.height, rows), knobs.depth) as y,
            k.loop("x", left, minimum(left + knobs.width, length), knobs.lanes) as x,
        ):
            corner = k.let(minimum(y, rows - knobs.depth)), k.let(minimum(x, length - knobs.lanes))
            _tile(k, layout, [*others[:axis], corner[0], *others[axis:], corner[1]])
    return k.finish()


def _tile(k: Builder, layout: Layout, corner: Sequence[Index]) -> None:
    knobs, result, rows_by_term = layout.knobs, layout.result, {}
    for number in layout.transposed_terms:
        read = result.after.terms[number]
        assert isinstance(read, Read)
        assert read.buffer
        first, pitch = k.let(read.position(corner)), read.axes[-1][0].stride
        columns = [k.load(read.buffer, first + lane * pitch, knobs.depth) for lane in range(knobs.lanes)]
        for lane in range(knobs.lanes if knobs.ahead else 0):
            k.prefetch(read.buffer, first + lane * pitch + knobs.ahead // read.type.itemsize)
        rows_by_term[number] = transposed(k, [concatenate(columns[i :: knobs.depth]) for i in range(knobs.depth)])
    for row in range(knobs.depth):
        at = [position + row if axis == layout.axis else position for axis, position in enumerate(corner)]
        values = result.values(k, at, knobs.lanes, loaded={number: rows[row] for number, rows in rows_by_term.items()})
        if knobs.stores == "prefetched":
            prefetch_output(k, result.outputs, result.target.position(at), knobs.lanes)
        result.store(k, result.target.position(at), values, streaming=knobs.stores == "streaming")
