"""A transpose through local memory, so that neighbouring work-items both read and write neighbouring addresses.

for each block, a work-group:
    loads it down its columns, which are contiguous in the input, into local memory
    waits, then computes the rest of the formula along its rows, and stores
"""

from collections.abc import Iterator
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import lane_values
from tuner.backends.ir.grammar import Expr, Index, Kernel, Type
from tuner.templates.fusion.accessor import Writer
from tuner.templates.fusion.reads import Read
from tuner.templates.scheduling.grid import Grid
from tuner.templates.scheduling.loops import ceil_div, unflatten, vector_or_scalars


class Block(NamedTuple):
    axis: int  # along which the input is contiguous
    height: int
    width: int
    lanes: int


def staged_kernel(
    name: str,
    index_type: Type,
    result: Writer,
    extents: tuple[Index, ...],
    terms: tuple[int, ...],
    block: Block,
    grid: Grid,
) -> Kernel:
    assert grid.group
    k, (axis, height, width, lanes), (across, down) = Builder(name, index_type), block, grid.group
    *outer, length = extents
    rows = outer.pop(axis)
    reads = {n: read for n in terms if isinstance(read := result.after.terms[n], Read)}
    pitch = height + 1  # odd, so that a row of the block lies in as many banks as it can
    tiles = {number: k.allocate("tile", read.type, width * pitch, "local") for number, read in reads.items()}
    with k.grid((grid.columns * across, grid.rows * down), grid.group) as (item_x, item_y):
        *others, band = unflatten(k, k.let(item_y // down), [*outer, ceil_div(rows, height)])
        top, left = k.let(band * height, "top"), k.let(item_x // across * width, "left")
        local_id = k.let(item_y % down * across + item_x % across, "member")

        def own_vectors(lines: int, each: int) -> Iterator[tuple[Expr, Expr]]:
            """Yields (line, offset) for this work-item's share of the vectors in `lines` lines of `each` elements."""
            with k.loop("vector", local_id, lines * each // lanes, across * down) as vector:
                yield k.let(vector // (each // lanes)), k.let(vector % (each // lanes) * lanes)

        for column, offset in own_vectors(width, height):
            with k.when(left + column < length):
                for y, used in vector_or_scalars(k, top + offset, rows, lanes):
                    for number, read in reads.items():
                        assert read.buffer
                        position = read.position([*others[:axis], y, *others[axis:], left + column])
                        k.store(tiles[number], column * pitch + (y - top), k.load(read.buffer, position, used))
        k.barrier()
        for row, offset in own_vectors(height, width):
            with k.when(top + row < rows):
                for x, used in vector_or_scalars(k, left + offset, length, lanes):
                    offsets = k.let((x - left + lane_values(index_type, range(used))) * pitch + row)
                    at = [*others[:axis], top + row, *others[axis:], x]
                    loaded = {number: k.load(tile, offsets) for number, tile in tiles.items()}
                    result.store(k, result.target.position(at), result.values(k, at, used, loaded=loaded))
    return k.finish()
