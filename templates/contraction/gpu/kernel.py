"""The kernel of a product on work-groups: each takes a tile of the results, and a part of the depth."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import and_
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import maximum, minimum
from tuner.backends.ir.grammar import Expr, Index, Kernel
from tuner.backends.ir.sizes.symbols import content
from tuner.templates.contraction.family import Product
from tuner.templates.contraction.gpu.parts import Parts
from tuner.templates.lowering.microkernel.gpu import GroupTile, Item, Reader, multiply_slabs, results
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.windows import contributes, nearest_pixel, read_tap
from tuner.templates.scheduling.loops import ceil_div, round_up, unflatten


def rows_of(product: Product) -> Any:
    """Batches that share their right operand count as rows of one matrix."""
    return product.rows * (product.batches if product.shares_right else 1)


def matrices_of(product: Product) -> Any:
    return product.groups * (1 if product.shares_right else product.batches)


def tap_steps(product: Product, slab: int) -> Any:
    """The steps that slabs hold for each tap. They run on from one tap into the next, unless taps may be skipped."""
    return round_up(product.depth, slab) if slab and product.window.skips_padding else product.depth


@dataclass(frozen=True)
class Tiling:
    tile: GroupTile
    rows_first: bool  # neighbouring work-items have neighbouring rows, not columns
    parts: Parts

    @property
    def product(self) -> Product:
        return self.parts.product

    @property
    def blocks(self) -> tuple[Any, Any]:
        return ceil_div(rows_of(self.product), self.tile.height), ceil_div(self.product.columns, self.tile.width)

    @property
    def groups(self) -> Any:
        return self.parts.count * matrices_of(self.product) * self.blocks[0] * self.blocks[1]

    def kernel(self, k: Builder, is_unrolled: bool) -> Kernel:
        """`is_unrolled` says whether the epilogue is repeated for each register."""
        tile, product, order = self.tile, self.product, 1 if self.rows_first else -1
        (first, second), (fast, slow) = (tile.down, tile.across)[::order], self.blocks[::order]
        extents = [self.parts.count, 1 if product.shares_right else product.batches, product.groups, slow]
        height = self.parts.count * matrices_of(product) * slow * second
        with k.grid((fast * first, height), (first, second)) as (x, y):
            part, batch, group, number = unflatten(k, k.let(y // second), extents)
            part = part if self.parts.is_split else 0
            down, across = (x // first, number)[::order]
            place = map(k.let, (x % first, y % second)[::order])
            item = Item(tile, k.let(y % second * first + x % first, "member"), *place)
            sums = Sums.zeroed(k, tile.rows, tile.vectors, self.parts.element.times(tile.lanes), product.step)
            corner = k.let(down * tile.height), k.let(across * tile.width)
            block = _Block(k, self.parts, item, sums, part, batch, group, *corner)
            if tile.slab:
                block.add_slabs()
            else:
                block.add_in_place()
            block.write(is_unrolled)
        return k.finish()


@dataclass(frozen=True)
class _Block:
    """A work-group's tile. Rows and vectors past the end of the product are clamped to the last ones."""

    k: Builder
    parts: Parts
    item: Item
    sums: Sums
    part: Index
    batch: Index
    group: Index
    top: Expr
    left: Expr

    @property
    def product(self) -> Product:
        return self.parts.product

    def _place(self, row: Expr) -> list[Index]:
        """The batch, and the row in it."""
        product = self.product
        is_folded = product.shares_right and product.batches != 1
        return unflatten(self.k, row, [product.batches, product.rows]) if is_folded else [self.batch, row]

    def _pixel(self, row: Index, lanes: int = 1) -> list[Index]:
        """The batch, and the coordinates in it."""
        batch, own = self._place(self.k.let(minimum(self.top + row, rows_of(self.product) - lanes)))
        return [batch, *unflatten(self.k, self.k.index(own), self.product.window.results)]

    def _column(self, vector: Index) -> Expr:
        lanes = self.item.tile.lanes
        return self.k.let(minimum(self.left + vector * lanes, self.product.columns - lanes))

    def _skipping(self, tap: Expr) -> AbstractContextManager[object]:
        """Undoes the products of a tap for the rows where it does not count."""
        k, window = self.k, self.product.window
        if not window.skips_padding:
            return nullcontext()
        taps, rows = unflatten(k, tap, window.kernel), map(self.item.row, range(self.item.tile.rows))
        return self.sums.only_where([contributes(k, window, self._pixel(row)[1:], taps) for row in rows])

    def add_in_place(self) -> None:
        k, tile, product, depth = self.k, self.item.tile, self.product, self.product.depth
        pixels = [self._pixel(self.item.row(n)) for n in range(tile.rows)]
        starts = [product.start(k, self.group, self._column(self.item.vector(n))) for n in range(tile.vectors)]
        (first, end), fill = self.parts.span(k, self.part, product.steps), product.padding(self.parts.element)
        with k.loop("tap", 0, product.window.taps) as tap, self._skipping(tap):
            taps = unflatten(k, tap, product.window.kernel)
            own = maximum(first - tap * depth, 0), minimum(end - tap * depth, depth)
            start, stop = own if self.parts.is_split else (0, depth)
            with k.loop("step", start, stop, unroll=tile.unroll) as step:
                columns = [product.read_right(k, self.batch, tap, step, start, tile.lanes) for start in starts]
                places = ([*pixel, self.group * depth + step] for pixel in pixels)
                self.sums.add_products(
                    [read_tap(k, product.window, product.left, at, taps, fill) for at in places], columns
                )

    @cached_property
    def _tap_steps(self) -> Any:
        return tap_steps(self.product, self.item.tile.slab)

    def add_slabs(self) -> None:
        k, slab = self.k, self.item.tile.slab
        span = self.parts.span(k, self.part, ceil_div(self.product.window.taps * self._tap_steps, slab))

        def around(number: Expr) -> AbstractContextManager[object]:
            return self._skipping(number * slab // self._tap_steps)

        multiply_slabs(self.sums, self.item, (self._left_line, self._right_line), span, around)

    def _step(self, number: Expr, step: Expr) -> tuple[Index, Expr, list[Expr]]:
        """The tap and the channel at a step of a slab, and the conditions for them to exist."""
        k, slab, span, product = self.k, self.item.tile.slab, self._tap_steps, self.product
        taps, first = product.window.taps, number * slab
        tap: Index
        if taps == 1:
            tap, channel = 0, k.let(first + step)
        elif content(span) % slab == 0:
            tap, channel = k.let(first // span), k.let(first % span + step)
        else:
            tap, channel = k.let((first + step) // span), k.let((first + step) % span)
            return tap, channel, [tap < taps]
        return tap, channel, [channel < product.depth] * (content(product.depth) % slab != 0)

    def _left_line(self, row: Expr) -> Reader:
        k, product, (along_depth, lanes) = self.k, self.product, self.item.tile.left
        batch, *pixel = self._pixel(row, 1 if along_depth else lanes)

        def read(number: Expr, step: Expr) -> Iterator[Expr]:
            tap, channel, conditions = self._step(number, step)
            seen, is_inside = nearest_pixel(k, product.window, pixel, unflatten(k, k.index(tap), product.window.kernel))
            with self._where([*conditions, is_inside]):
                aligned = channel // lanes * lanes if along_depth else channel  # the same, but the accessor can tell
                at = [batch, *seen, self.group * product.depth + aligned]
                yield product.left.along(k, at, -1 if along_depth else -2, lanes)
            if product.fill and is_inside is not None:
                with k.otherwise():
                    yield product.padding(self.parts.element.times(lanes))

        return read

    def _right_line(self, column: Expr) -> Reader:
        k, product, tile = self.k, self.product, self.item.tile
        along_depth, lanes = tile.right
        start = product.start(k, self.group, k.let(self._column(column // tile.lanes) + column % tile.lanes))

        def read(number: Expr, step: Expr) -> Iterator[Expr]:
            tap, channel, conditions = self._step(number, step)
            with self._where([*conditions]):
                if along_depth:
                    yield product.right.along(k, [self.batch, tap, channel, start], -2, lanes)
                else:
                    yield product.read_right(k, self.batch, tap, channel, start, lanes)

        return read

    def _where(self, conditions: list[Expr | None]) -> AbstractContextManager[object]:
        tests = [each for each in conditions if each is not None]
        return self.k.when(reduce(and_, tests)) if tests else nullcontext()

    def write(self, is_unrolled: bool) -> None:
        k, tile, product, result = self.k, self.item.tile, self.product, self.parts.writer()
        wide = tile.lanes if result.is_contiguous(-1) else 1
        tall = tile.run if wide == 1 and result.is_contiguous(-2) and content(product.rows) % tile.run == 0 else 1
        for row, vector, lane, value in results(self.sums, self.item, (tall, wide), is_unrolled):
            with k.when((self.top + row < rows_of(product)) & (self.left + vector * tile.lanes < product.columns)):
                batch, own = self._place(k.let(self.top + row))
                at = [
                    self.part * product.batches + batch,
                    own,
                    k.let(self.group * product.columns + self._column(vector) + lane),
                ]
                result.write(k, at, value, -2 if tall > 1 else -1)
