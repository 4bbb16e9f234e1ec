"""The micro-kernel on a GPU. Each work-item keeps a tile of accumulators, interleaved with its neighbours' tiles.

for each slab of the depth:
    the work-group copies the slab of each operand to local memory
    it starts to load the next slab into registers, if it prefetches
    for each step: sums[row][vector] += left[row] * right[vector]
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import shuffle, zeros
from tuner.backends.ir.grammar import Buffer, Expr, Index, Type
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.scheduling.loops import ceil_div

QUAD = 4
"""The elements that one read of local memory takes. Slabs hold whole quads, and their lines are padded by one."""


class Loads(NamedTuple):
    """How an operand's slab is loaded. Neighbouring work-items take neighbouring vectors, so that loads coalesce."""

    along_depth: bool  # and not along the operand's rows, or its columns
    lanes: int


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
    prefetches: bool
    left: Loads
    right: Loads

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.lanes * self.vectors * self.across

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def run(self) -> int:
        """How many of a work-item's rows are adjacent. One read of a slab that lies along the rows gives them all."""
        return math.gcd(self.rows, QUAD) if self.slab and not self.left.along_depth else 1

    @property
    def local_elements(self) -> tuple[int, int]:
        """The left slab keeps the order that its operand has. The right one is (step, column)."""
        left = self.height * (self.slab + QUAD) if self.left.along_depth else self.slab * (self.height + QUAD)
        return left, self.slab * (self.width + QUAD)

    @property
    def loads(self) -> tuple[int, int]:
        """How many vectors of each slab fall to a work-item."""
        pairs = (self.height, self.left), (self.width, self.right)
        left, right = (ceil_div(lines * self.slab // each.lanes, self.items) for lines, each in pairs)
        return left, right


class Item(NamedTuple):
    """A work-item's place in its group. Rows and vectors count from the corner of the group's tile."""

    tile: GroupTile
    number: Expr
    y: Expr
    x: Expr

    def row(self, n: Index) -> Expr:
        run = self.tile.run
        return self.y * run + n // run * (run * self.tile.down) + n % run

    def vector(self, n: Index) -> Expr:
        return self.x + n * self.tile.across


Reader = Callable[[Expr, Expr], Iterator[Expr]]
"""Takes a slab's number and a step in it, and yields the vector there, in a branch that skips what counts as zero."""
Lines = Callable[[Expr], Reader]
"""Takes a row of the left operand, or a column of the right one."""


class _Share:
    """The vectors of an operand's slabs that one work-item moves to local memory, by way of registers."""

    def __init__(self, k: Builder, item: Item, element: Type, lines: Lines, is_left: bool) -> None:
        tile, self._k = item.tile, k
        self._loads, length = (tile.left, tile.height) if is_left else (tile.right, tile.width)
        self.buffer: Buffer = k.allocate("slab", element, tile.local_elements[not is_left], "local")
        self._depth_is_last = is_left and self._loads.along_depth
        self.pitch = (tile.slab if self._depth_is_last else length) + QUAD
        along_depth, lanes = self._loads
        fast, count, self._vectors = (tile.slab if along_depth else length) // lanes, length * tile.slab // lanes, []
        for first in range(0, count, tile.items):
            number = k.let(item.number + first)
            line, step = (k.let(number // fast), k.let(number % fast * lanes))[:: 1 if along_depth else -1]
            is_own = number < count if first + tile.items > count else None
            self._vectors.append((is_own, line, step, lines(line), k.variable(zeros(element.times(lanes)), "held")))

    def load(self, slab: Expr) -> None:
        for is_own, _, step, read, held in self._vectors:
            self._k.assign(held, zeros(held.type))
            with self._where(is_own):
                for value in read(slab, step):
                    self._k.assign(held, value)

    def store(self) -> None:
        k = self._k
        for is_own, line, step, _, held in self._vectors:
            with self._where(is_own):
                if self._depth_is_last:
                    k.store(self.buffer, line * self.pitch + step, held)
                elif self._loads.along_depth:
                    for lane in range(held.type.lanes):
                        k.store(self.buffer, (step + lane) * self.pitch + line, shuffle([held], [lane]))
                else:
                    k.store(self.buffer, step * self.pitch + line, held)

    def _where(self, condition: Expr | None) -> AbstractContextManager[object]:
        return ExitStack() if condition is None else self._k.when(condition)


def multiply_slabs(
    sums: Sums,
    item: Item,
    operands: tuple[Lines, Lines],
    slabs: tuple[Index, Index],
    around: Callable[[Expr], AbstractContextManager[object]],
) -> None:
    """Adds the products of a range of slabs, each inside `around(slab)`. Every work-item of the group must call it."""
    k, tile, element, (first, end) = sums.k, item.tile, sums.rows[0][0].type.scalar, slabs
    shares = [_Share(k, item, element, lines, is_left) for lines, is_left in zip(operands, (True, False), strict=True)]
    with k.loop("slab", first, end + int(tile.prefetches)) as loaded:
        with k.when(loaded < end):
            for share in shares:
                share.load(loaded)
        if tile.prefetches:
            with k.when(loaded > first), around(k.let(loaded - 1)):
                _add_slab(sums, item, *shares)
        k.barrier()
        for share in shares:
            share.store()
        k.barrier()
        if not tile.prefetches:
            with around(loaded):
                _add_slab(sums, item, *shares)


def _add_slab(sums: Sums, item: Item, left: _Share, right: _Share) -> None:
    k, tile = sums.k, item.tile
    with k.loop("step", 0, tile.slab, QUAD, tile.unroll) as first:
        along = range(tile.rows) if tile.left.along_depth else ()
        quads = [k.load(left.buffer, item.row(n) * left.pitch + first, QUAD) for n in along]
        for step in range(QUAD):
            scalars = [shuffle([quad], [step]) for quad in quads]
            for n in () if quads else range(0, tile.rows, tile.run):
                run = k.load(left.buffer, (first + step) * left.pitch + item.row(n), tile.run)
                scalars += [shuffle([run], [lane]) for lane in range(tile.run)]
            places = [(first + step) * right.pitch + item.vector(n) * tile.lanes for n in range(tile.vectors)]
            sums.add_products(scalars, [k.load(right.buffer, place, tile.lanes) for place in places])


def results(
    sums: Sums, item: Item, shape: tuple[int, int], is_unrolled: bool
) -> Iterator[tuple[Expr, Expr, Index, Expr]]:
    """Yields the row, the vector, the first lane and the value of each piece of the accumulators.

    A piece has this `shape`: a run of rows by one lane, or one row by a vector or a lane. It yields once, in a loop
    over private memory, so the IR holds the caller's epilogue once. Unrolled, that loop keeps the values in registers.
    """
    k, tile, (tall, wide) = sums.k, item.tile, shape
    count, lanes, size = tile.rows * tile.vectors * tile.lanes, tile.lanes, tall * wide
    spilled = k.allocate("sums", sums.rows[0][0].type.scalar, count)
    if tall == 1:
        sums.store(spilled, 0)
    else:
        runs = (column for n in range(0, tile.rows, tall) for column in zip(*sums.rows[n : n + tall], strict=True))
        pieces = (shuffle(run, range(lane, tall * lanes, lanes)) for run in runs for lane in range(lanes))
        for place, piece in enumerate(pieces):
            k.store(spilled, place * tall, piece)
    with k.loop("number", 0, count, size, count // size if is_unrolled or count <= 16 * size else 1) as number:
        row = k.let(item.row(number // (tall * lanes * tile.vectors) * tall))
        vector = k.let(item.vector(number // (tall * lanes) % tile.vectors))
        yield row, vector, number // tall % lanes if wide < lanes else 0, k.load(spilled, number, size)
