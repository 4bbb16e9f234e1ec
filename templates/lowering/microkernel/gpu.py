"""The micro-kernel on a GPU. Each work-item keeps a tile of accumulators, interleaved with its neighbours' tiles.

for each slab of the depth:
    the work-group copies the slab of each operand to local memory, unless they are read in place
    for each step: sums[row][vector] += left[row] * right[vector]
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Expr, Index
from tuner.backends.ir.sizes.symbols import Size
from tuner.templates.lowering.microkernel.sums import Sums


@dataclass(frozen=True)
class GroupTile:
    """The part of a product that one work-group computes."""

    lanes: int
    rows: int  # of a work-item's tile
    vectors: int
    down: int  # work-items along the rows
    across: int
    slab: int  # steps of the depth in local memory, or 0 to read in place
    unroll: int

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.lanes * self.vectors * self.across


class Item(NamedTuple):
    """A work-item's place in its group. Rows and vectors count from the corner of the group's tile."""

    number: Expr
    rows: list[Expr]
    vectors: list[Expr]

    @classmethod
    def at(cls, k: Builder, tile: GroupTile, number: Expr, row: Expr, vector: Expr) -> "Item":
        """Builds the item from its first row and its first vector."""
        rows = [k.let(row + n * tile.down) for n in range(tile.rows)]
        return cls(number, rows, [k.let(vector + n * tile.across) for n in range(tile.vectors)])


class Operand(NamedTuple):
    line: Callable[[Expr], Callable[[Index], Expr]]  # maps a row or vector to a function that reads it by step
    is_contiguous_in_depth: bool


def multiply(sums: Sums, tile: GroupTile, item: Item, left: Operand, right: Operand, depth: Size) -> None:
    """Adds the products of `depth` steps. Every work-item of the group must call it."""
    if tile.slab:
        _through_local_memory(sums, tile, item, left, right, depth)
        return
    rows, vectors = list(map(left.line, item.rows)), list(map(right.line, item.vectors))
    with sums.k.loop("step", 0, depth, unroll=tile.unroll) as step:
        columns = [read(step) for read in vectors]
        sums.add_products([read(step) for read in rows], columns)


def _through_local_memory(sums: Sums, tile: GroupTile, item: Item, left: Operand, right: Operand, depth: Size) -> None:
    k, slab, lanes, element = sums.k, tile.slab, tile.lanes, sums.rows[0][0].type.scalar
    pitch = tile.height + 1  # an odd pitch spreads a column over the banks
    left_slab = k.allocate("left", element, slab * pitch, "local")
    right_slab = k.allocate("right", element, slab * tile.width, "local")

    def share(operand: Operand, lines: int, used: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Yields this work-item's (step, line) pairs of a slab, ordered so that the loads coalesce."""
        with k.loop("element", item.number, slab * lines, tile.down * tile.across) as n:
            step, line = map(
                k.let, (n % slab, n // slab) if operand.is_contiguous_in_depth else (n // lines, n % lines)
            )
            with k.when(step < used):
                yield step, line

    with k.loop("first", 0, depth, slab) as first:
        used = k.let(minimum(depth - first, slab)) if depth % slab else k.index(slab)
        for step, row in share(left, tile.height, used):
            k.store(left_slab, step * pitch + row, left.line(row)(first + step))
        for step, vector in share(right, tile.width // lanes, used):
            k.store(right_slab, step * tile.width + vector * lanes, right.line(vector)(first + step))
        k.barrier()
        with k.loop("step", 0, used, unroll=tile.unroll) as step:
            sums.add_products(
                [k.load(left_slab, step * pitch + row) for row in item.rows],
                [k.load(right_slab, step * tile.width + vector * lanes, lanes) for vector in item.vectors],
            )
        k.barrier()


def results(sums: Sums, tile: GroupTile, item: Item, width: int) -> Iterator[tuple[Expr, Expr, Index, Expr]]:
    """Yields each accumulator's row, vector, first lane and value, `width` lanes at a time.

    It yields once, in a loop over private memory, so that the caller's epilogue is not repeated for each register.
    """
    k, lanes = sums.k, tile.lanes
    count = tile.rows * tile.vectors * lanes
    spilled = k.allocate("sums", sums.rows[0][0].type.scalar, count)
    sums.store(spilled, 0)
    with k.loop("number", 0, count, width, 1 if count > 16 * width else 16) as number:
        row = k.let(item.rows[0] + number // (lanes * tile.vectors) * tile.down)
        vector = k.let(item.vectors[0] + number // lanes % tile.vectors * tile.across)
        yield row, vector, number % lanes if width < lanes else 0, k.load(spilled, number, width)
