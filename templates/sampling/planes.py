"""Vectors along the channels: the image packed for them, and a square tile of results on its way to the output."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, minimum
from tuner.backends.ir.grammar import Buffer, Expr, Index, Kernel, Type
from tuner.backends.runtime.plan import Slot
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.lowering.transposes import transposed
from tuner.templates.sampling.family import SamplingAlgorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, repeat, unflatten
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Knobs:
    lanes: int  # also the points in a tile
    vectors: int  # in a block of channels
    packs: bool
    grid: Grid  # a row for each block of each image or region, and a column for each tile

    @property
    def block(self) -> int:
        return self.lanes * self.vectors


class ChannelsAlgorithm(SamplingAlgorithm[Knobs]):
    """The packed image is (batch, blocks, pixels + 1, a block's channels). The extra pixel is the border's value."""

    @cached_property
    def pixels(self) -> Any:
        return math.prod(self.lengths)

    @cached_property
    def image(self) -> Accessor:
        return self.reader(0, [[0], range(2, 2 + len(self.lengths)), [1]])

    def pick_knobs(self, pick: Pick, vectors: int, packs: bool | None, reads: int) -> Knobs:
        """`vectors` and `packs` are defaults, and None forces packing. A result takes about so many `reads`."""
        device, channels = self.device, self.typical(self.channels)
        native = device.vector_bytes // self.real.itemsize if device.is_host else 1
        shortest = min(channels, self.typical(self.points), self.typical(self.pixels))
        lanes = pick("lanes", (1, 2, 4, 8, 16), native, lambda n: n <= shortest)
        vectors = pick(
            "vectors", (1, 2, 4, 8, 16), vectors if device.is_host else 1, lambda n: n * lanes < 2 * channels
        )
        packs = packs is None or pick("pack", (False, True), packs)
        rows, work = (
            self.node.shape[0] * ceil_div(self.channels, lanes * vectors),
            math.prod(self.node.shape) * 2 * reads,
        )
        tile = lanes * lanes * (vectors + 1) * self.real.itemsize + 16 * lanes * reads
        return Knobs(lanes, vectors, packs, pick_grid(pick, device, rows, ceil_div(self.points, lanes), work, tile))

    def features(self, knobs: Knobs, reads: int) -> LoopFeatures:
        packed = knobs.packs * math.prod(self.operands[0].shape)
        return LoopFeatures(
            operations=(math.prod(self.node.shape) * (6 + reads * (3 + 6 / knobs.vectors)) + 6 * packed) / knobs.lanes,
            vector_bytes=knobs.lanes * self.real.itemsize,
            inner_iterations=knobs.lanes,
            tasks=self.typical(knobs.grid.rows * knobs.grid.columns if knobs.grid.group else knobs.grid.tasks),
            group=math.prod(knobs.grid.group or ()),
            working_bytes=self.pixels * knobs.block * self.real.itemsize,
            temporary_bytes=packed * self.real.itemsize,
            sums=knobs.vectors,
        )

    def start(self, knobs: Knobs) -> tuple[Binder, list[Slot]]:
        """The binder, with what the tiles need, and the packed image's slot if there is one."""
        shape = self.operands[0].shape[0], ceil_div(self.channels, knobs.block), self.pixels + 1, knobs.block
        slots = [Slot("packed", shape, self.working.dtype.name)] * knobs.packs
        binder = self.binder(*slots)
        for extent in (self.channels, self.points, self.pixels):
            binder.need(extent, knobs.lanes)
        return binder, slots

    def first_channel(self, k: Builder, knobs: Knobs, block: Index, vector: Index) -> Expr:
        """The last vector overlaps the one before."""
        return k.let(minimum(block * knobs.block + vector * knobs.lanes, self.channels - knobs.lanes))

    def pixel_reader(self, k: Builder, knobs: Knobs, batch: Index, block: Index) -> Callable[[Index, Index], Expr]:
        """A function that takes a pixel's flat position and the number of a vector in the block, and reads it."""
        if not knobs.packs:
            return lambda pixel, vector: self.image.read(
                k, [batch, pixel, self.first_channel(k, knobs, block, vector)], knobs.lanes
            )
        start = k.let((batch * ceil_div(self.channels, knobs.block) + block) * (self.pixels + 1) * knobs.block)
        packed = Buffer("packed", self.working)
        return lambda pixel, vector: k.load(packed, start + pixel * knobs.block + vector * knobs.lanes, knobs.lanes)

    def pack(self, knobs: Knobs, index_type: Type, fill: Accessor | None) -> Kernel:
        k, lanes, packed = Builder("pack_kernel", index_type), knobs.lanes, Buffer("packed", self.working)
        extents = self.operands[0].shape[0], ceil_div(self.channels, knobs.block)
        grid = Grid(math.prod(extents), ceil_div(self.pixels, lanes), knobs.grid.tasks, knobs.grid.group)
        with grid.items(k) as (plane, tile), k.loop("vector", 0, knobs.vectors) as vector:
            (batch, block), first = unflatten(k, plane, extents), k.let(minimum(tile * lanes, self.pixels - lanes))
            channel, start = (
                self.first_channel(k, knobs, block, vector),
                k.let(plane * (self.pixels + 1) * knobs.block + vector * lanes),
            )
            by_pixels = self.image.stride(-1) == 1
            places: list[Sequence[Index]] = [
                [batch, first + n, channel] if by_pixels else [batch, first, channel + n] for n in range(lanes)
            ]
            rows = [
                k.let(convert(self.image.along(k, at, -1 if by_pixels else -2, lanes), self.working)) for at in places
            ]
            for n, pixel in enumerate(rows if by_pixels else transposed(k, rows)):
                k.store(packed, start + (first + n) * knobs.block, pixel)
            if fill:
                with k.when(tile.eq(0)):
                    k.store(
                        packed, start + self.pixels * knobs.block, convert(fill.read(k, [channel], lanes), self.working)
                    )
        return k.finish()

    def write_tile(self, k: Builder, knobs: Knobs, tile: Buffer, row: Index, block: Index, first: Index) -> None:
        """`tile` holds (points, channels of the block), for the points from `first` on."""
        result, lanes = self.writer([[0], range(2, len(self.node.shape)), [1]]), knobs.lanes
        for vector in repeat(k, "vector", knobs.vectors, knobs.vectors == 1):
            channel, start = self.first_channel(k, knobs, block, vector), vector * lanes
            if lanes == 1 or result.is_contiguous(-1):
                with k.loop("point", 0, lanes) as at:
                    result.write(k, [row, first + at, channel], k.load(tile, start + at * knobs.block, lanes))
            elif result.is_contiguous(-2):
                rows = transposed(k, [k.load(tile, start + n * knobs.block, lanes) for n in range(lanes)])
                for n, values in enumerate(rows):  # the loop below has one copy of the epilogue
                    k.store(tile, start + n * knobs.block, values)
                with k.loop("channel", 0, lanes) as own:
                    result.write(k, [row, first, channel + own], k.load(tile, start + own * knobs.block, lanes), -2)
            else:
                with k.loop("point", 0, lanes) as at, k.loop("channel", 0, lanes) as own:
                    result.write(k, [row, first + at, channel + own], k.load(tile, start + at * knobs.block + own))
