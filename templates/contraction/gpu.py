"""Contractions on work-groups. Each work-item keeps a tile of sums in registers.

for each tap, for each slab of channels:
    the work-group copies the slab of each operand to local memory, unless they are read in place
    for each channel: sums[row][vector] += left[row] * right[vector]

A work-item's rows and vectors are interleaved with its neighbours'.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from tuner.backends.builder import Builder
from tuner.backends.expressions import minimum, zeros
from tuner.backends.ir import Expr, Index, Kernel, Type, Var
from tuner.backends.plan import Plan
from tuner.templates.contraction.arithmetic import multiply_add, only_where
from tuner.templates.contraction.family import ContractionSchedule, Product
from tuner.templates.loops import ceil_div, power_above, unflatten
from tuner.templates.nest import Nest
from tuner.templates.space import Pick

_SIDES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Knobs:
    product: Product
    lanes: int
    rows: int
    vectors: int
    rows_first: bool  # neighbouring work-items have neighbouring rows, not columns
    down: int  # work-items of a group along the rows
    across: int
    slab: int  # channels in local memory, or 0
    unroll: int

    @property
    def height(self) -> int:
        return self.rows * self.down

    @property
    def width(self) -> int:
        return self.lanes * self.vectors * self.across

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_div(self.product.rows, self.height), ceil_div(self.product.columns, self.width)


class GpuContraction(ContractionSchedule[Knobs]):
    template = "contraction.gpu"
    version = 1

    def knobs(self, pick: Pick) -> Knobs:
        product, limits, host = self.pick_product(pick), self.device.groups, self.device.is_host
        assert limits
        itemsize, direct = self.element.itemsize, product.result.is_contiguous(-1)
        lanes = pick("lanes", (1, 2, 4, 8, 16), self.native_lanes, lambda n: n <= product.most_lanes)
        count, most = ceil_div(product.columns, lanes), 24 * self.native_lanes if host else 128
        wanted = (4 if self.native_lanes >= 16 else 2) if host else 1
        vectors = pick("tile_vectors", (1, 2, 4), wanted, lambda n: n <= count)
        rows = pick(
            "tile_rows",
            (1, 2, 4, 6, 8),
            6 if host else 4,
            lambda n: n == 1 or (n <= product.rows and n * vectors * lanes <= most),
        )
        rows_first = pick("rows_first", (False, True), host or not direct)
        tall, wide = (min(limits.items, n) for n in limits.items_by_axis[:: 1 if rows_first else -1])
        wide, tall = (
            min(wide, power_above(ceil_div(count, vectors))),
            min(tall, power_above(ceil_div(product.rows, rows))),
        )
        across = pick("group_columns", _SIDES, 1 if host else 16 if direct else 8, lambda n: n <= wide)
        items = min(limits.items, limits.private_bytes // (rows * vectors * lanes * itemsize))
        down = pick("group_rows", _SIDES, 1 if host else 256 // across, lambda n: n <= min(tall, items // across))
        each = (rows * down + 1 + lanes * vectors * across) * itemsize
        slab = pick(
            "local_tile",
            (0, 4, 8, 16, 32),
            0 if host or min(down, across) == 1 else 16,
            lambda n: n == 0 or (n * each <= limits.local_bytes and n < max(5, 2 * product.depth)),
        )
        unroll = pick("unroll", (1, 2, 4, 8), 1 if host else 4, lambda n: n <= (slab or product.depth))
        return Knobs(product, lanes, rows, vectors, rows_first, down, across, slab, unroll)

    def nest(self, knobs: Knobs) -> Nest:
        product, (down, across), items = knobs.product, knobs.blocks, knobs.down * knobs.across
        groups, sums = product.batches * product.groups * down * across, knobs.rows * knobs.vectors
        loads = (knobs.height + knobs.width / knobs.lanes) / items if knobs.slab else knobs.rows + knobs.vectors
        each = sums * ceil_div(knobs.lanes, self.native_lanes) + knobs.rows + knobs.vectors + 3 * loads
        return Nest(
            operations=groups * items * product.steps * each,
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_turns=(knobs.slab or product.depth) / knobs.unroll,
            tasks=groups,
            group=items,
            working_bytes=knobs.slab * (knobs.height + knobs.width) * self.element.itemsize,
            sums=sums,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder = self.binder()
        k = Builder(self.workload.symbol, binder.index_type)
        return self.finish(binder, [_Kernel(k, knobs, self.element, self.device.has_fma).build()])


class _Kernel:
    """The attributes that `build` sets say where the work-item is. Rows and vectors count from its group's."""

    def __init__(self, k: Builder, knobs: Knobs, element: Type, has_fma: bool) -> None:
        self.k, self.knobs, self.product, self.element, self.has_fma = k, knobs, knobs.product, element, has_fma

    def build(self) -> Kernel:
        k, knobs, product, order = self.k, self.knobs, self.product, 1 if self.knobs.rows_first else -1
        (first, second), (fast, slow) = (knobs.down, knobs.across)[::order], knobs.blocks[::order]
        with k.grid((fast * first, product.batches * product.groups * slow * second), (first, second)) as (x, y):
            self.batch, self.group, block = unflatten(k, k.let(y // second), [product.batches, product.groups, slow])
            row_block, column_block = (x // first, block)[::order]
            self.top, self.left = k.let(row_block * knobs.height), k.let(column_block * knobs.width)
            self.member = k.let(y % second * first + x % first, "member")
            row, vector = (x % first, y % second)[::order]
            rows = [k.let(row + n * knobs.down) for n in range(knobs.rows)]
            vectors = [k.let(vector + n * knobs.across) for n in range(knobs.vectors)]
            self.sums = [[k.variable(zeros(self.element.times(knobs.lanes)), "sum") for _ in vectors] for _ in rows]
            (self.through_local_memory if knobs.slab else self.in_place)(rows, vectors)
            self.write(rows[0], vectors[0])
        return k.finish()

    def pixel(self, row: Index) -> list[Index]:
        return unflatten(
            self.k, self.k.let(minimum(self.top + row, self.product.rows - 1)), self.product.window.results
        )

    def column(self, vector: Index) -> Expr:
        return self.k.let(minimum(self.left + vector * self.knobs.lanes, self.product.columns - self.knobs.lanes))

    def read_left(self, pixel: Sequence[Index], taps: Sequence[Index], channel: Index) -> Expr:
        at = [self.batch, *pixel, self.group * self.product.depth + channel]
        return self.product.window.read(self.k, self.product.left, at, taps, zeros(self.element))

    def multiply(self, left: Sequence[Expr], right: Sequence[Expr]) -> None:
        for sums, value in zip(self.sums, left, strict=True):
            for total, vector in zip(sums, right, strict=True):
                self.k.assign(total, multiply_add(value, vector, total, self.has_fma))

    def tap(self, rows: Sequence[Expr], taps: Sequence[Index]) -> AbstractContextManager[None]:
        window = self.product.window
        if not window.skips_padding:
            return nullcontext()
        return only_where(self.k, self.sums, [window.counts(self.k, self.pixel(row), taps) for row in rows])

    def in_place(self, rows: Sequence[Expr], vectors: Sequence[Expr]) -> None:
        k, knobs, product = self.k, self.knobs, self.product
        pixels, starts = list(map(self.pixel, rows)), [product.start(k, self.group, self.column(n)) for n in vectors]
        with k.loop("tap", 0, product.window.taps) as tap:
            taps = unflatten(k, tap, product.window.kernel)
            with self.tap(rows, taps), k.loop("channel", 0, product.depth, unroll=knobs.unroll) as channel:
                right = [product.read_right(k, self.batch, tap, channel, start, knobs.lanes) for start in starts]
                self.multiply([self.read_left(pixel, taps, channel) for pixel in pixels], right)

    def through_local_memory(self, rows: Sequence[Expr], vectors: Sequence[Expr]) -> None:
        k, knobs, product, slab, lanes = self.k, self.knobs, self.product, self.knobs.slab, self.knobs.lanes
        pitch, items = knobs.height + 1, knobs.down * knobs.across  # an odd pitch spreads a column over the banks
        left = k.allocate("left", self.element, slab * pitch, "local")
        right = k.allocate("right", self.element, slab * knobs.width, "local")

        def share(element: Expr, count: int, by_channel: bool) -> tuple[Expr, Expr]:
            """A channel of the slab, and a row or a vector, so that neighbours read neighbours."""
            return (element % slab, element // slab) if by_channel else (element // count, element % count)

        with k.loop("tap", 0, product.window.taps) as tap, k.loop("first", 0, product.depth, slab) as first:
            taps = unflatten(k, tap, product.window.kernel)
            used = k.let(minimum(product.depth - first, slab)) if product.depth % slab else k.index(slab)
            with k.loop("element", self.member, slab * knobs.height, items) as element:
                channel, row = map(k.let, share(element, knobs.height, product.left.stride(-1) == 1))
                with k.when(channel < used):
                    k.store(left, channel * pitch + row, self.read_left(self.pixel(row), taps, first + channel))
            with k.loop("element", self.member, slab * knobs.width // lanes, items) as element:
                channel, vector = map(k.let, share(element, knobs.width // lanes, product.right.stride(-1) != 1))
                with k.when(channel < used):
                    start = product.start(k, self.group, self.column(vector))
                    value = product.read_right(k, self.batch, tap, first + channel, start, lanes)
                    k.store(right, channel * knobs.width + vector * lanes, value)
            k.barrier()
            with self.tap(rows, taps), k.loop("channel", 0, used, unroll=knobs.unroll) as channel:
                self.multiply(
                    [k.load(left, channel * pitch + row) for row in rows],
                    [k.load(right, channel * knobs.width + vector * lanes, lanes) for vector in vectors],
                )
            k.barrier()

    def write(self, first_row: Expr, first_vector: Expr) -> None:
        """Through private memory, so that the code of what is fused after the product is there once."""
        k, knobs, product, lanes = self.k, self.knobs, self.product, self.knobs.lanes
        flat: list[Var] = [total for sums in self.sums for total in sums]
        held, width = (
            k.allocate("sums", self.element, len(flat) * lanes),
            lanes if product.result.is_contiguous(-1) else 1,
        )
        for position, total in enumerate(flat):
            k.store(held, position * lanes, total)
        with k.loop("number", 0, len(flat) * lanes, width, 1 if len(flat) * lanes > 16 * width else 16) as number:
            row = k.let(first_row + number // (lanes * knobs.vectors) * knobs.down + self.top)
            vector = k.let(first_vector + number // lanes % knobs.vectors * knobs.across)
            with k.when((row < product.rows) & (self.left + vector * lanes < product.columns)):
                column = self.group * product.columns + self.column(vector) + (number % lanes if width < lanes else 0)
                product.result.write(k, [self.batch, row, k.let(column)], k.load(held, number, width))
