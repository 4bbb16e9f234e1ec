"""Contractions on work-groups: each takes a tile of the result, and runs the micro-kernel for each tap."""

from collections.abc import Callable
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum, zeros
from tuner.backends.ir.grammar import Expr, Index
from tuner.backends.runtime.plan import Plan
from tuner.templates.contraction.family import ContractionAlgorithm, Product
from tuner.templates.contraction.packing import panel_width
from tuner.templates.lowering.microkernel.gpu import GroupTile, Item, Operand, multiply, results
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.windows import contributes, read_tap
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_above, unflatten
from tuner.templates.scheduling.space import Pick

_SIDES = (1, 2, 4, 8, 16, 32, 64)


@dataclass(frozen=True)
class Knobs(GroupTile):
    product: Product
    rows_first: bool  # neighbouring work-items have neighbouring rows, not columns

    @property
    def blocks(self) -> tuple[int, int]:
        return ceil_div(self.product.rows, self.height), ceil_div(self.product.columns, self.width)


@dataclass(frozen=True)
class _Block:
    """A work-group's tile. Rows and vectors past the end of the product are clamped to the last ones."""

    k: Builder
    knobs: Knobs
    batch: Index
    group: Index
    top: Expr
    left: Expr

    def pixel(self, row: Index) -> list[Index]:
        product = self.knobs.product
        return unflatten(self.k, self.k.let(minimum(self.top + row, product.rows - 1)), product.window.results)

    def column(self, vector: Index) -> Expr:
        lanes = self.knobs.lanes
        return self.k.let(minimum(self.left + vector * lanes, self.knobs.product.columns - lanes))


class GpuContraction(ContractionAlgorithm[Knobs]):
    def applies(self) -> bool:
        return bool(self.device.groups) and super().applies()

    def knobs(self, pick: Pick) -> Knobs:
        product, limits, host = self.pick_product(pick), self.device.groups, self.device.is_host
        assert limits
        itemsize, direct = self.element.itemsize, product.result.is_contiguous(-1)
        height, depth, columns = map(self.typical, (product.rows, product.depth, product.columns))
        lanes = pick("lanes", (1, 2, 4, 8, 16), self.native_lanes, lambda n: n <= panel_width(columns))
        count, most = ceil_div(columns, lanes), 24 * self.native_lanes if host else 128
        wanted = (4 if self.native_lanes >= 16 else 2) if host else 1
        vectors = pick("tile_vectors", (1, 2, 4), wanted, lambda n: n <= count)
        rows = pick(
            "tile_rows",
            (1, 2, 4, 6, 8),
            6 if host else 4,
            lambda n: n == 1 or (n <= height and n * vectors * lanes <= most),
        )
        rows_first = pick("rows_first", (False, True), host or not direct)
        tall, wide = (min(limits.items, n) for n in limits.items_by_axis[:: 1 if rows_first else -1])
        wide, tall = (
            min(wide, power_above(ceil_div(count, vectors))),
            min(tall, power_above(ceil_div(height, rows))),
        )
        across = pick("group_columns", _SIDES, 1 if host else 16 if direct else 8, lambda n: n <= wide)
        items = min(limits.items, limits.private_bytes // (rows * vectors * lanes * itemsize))
        down = pick("group_rows", _SIDES, 1 if host else 256 // across, lambda n: n <= min(tall, items // across))
        each = (rows * down + 1 + lanes * vectors * across) * itemsize
        can_share = down * across != 2  # PoCL 3.1 aborts on some barriers in a work-group of two
        slab = pick(
            "local_tile",
            (0, 4, 8, 16, 32),
            0 if host or min(down, across) == 1 else 16,
            lambda n: n == 0 or (can_share and n * each <= limits.local_bytes and n < max(5, 2 * depth)),
        )
        unroll = pick("unroll", (1, 2, 4, 8), 1 if host else 4, lambda n: n <= (slab or depth))
        return Knobs(lanes, rows, vectors, down, across, slab, unroll, product, rows_first)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        product, (down, across), items = knobs.product, knobs.blocks, knobs.down * knobs.across
        groups, sums = product.batches * product.groups * down * across, knobs.rows * knobs.vectors
        loads = (knobs.height + knobs.width / knobs.lanes) / items if knobs.slab else knobs.rows + knobs.vectors
        each = sums * ceil_div(knobs.lanes, self.native_lanes) + knobs.rows + knobs.vectors + 3 * loads
        return LoopFeatures(
            operations=groups * items * product.steps * each,
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_iterations=(knobs.slab or product.depth) / knobs.unroll,
            tasks=groups,
            group=items,
            working_bytes=knobs.slab * (knobs.height + knobs.width) * self.element.itemsize,
            sums=sums,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, product, order = self.binder(), knobs.product, 1 if knobs.rows_first else -1
        binder.need(product.columns, knobs.lanes)
        k = Builder(self.workload.symbol, binder.index_type)
        (first, second), (fast, slow) = (knobs.down, knobs.across)[::order], knobs.blocks[::order]
        with k.grid((fast * first, product.batches * product.groups * slow * second), (first, second)) as (x, y):
            batch, group, number = unflatten(k, k.let(y // second), [product.batches, product.groups, slow])
            down, across = (x // first, number)[::order]
            block = _Block(k, knobs, batch, group, k.let(down * knobs.height), k.let(across * knobs.width))
            item = Item.at(k, knobs, k.let(y % second * first + x % first, "member"), *(x % first, y % second)[::order])
            sums = Sums.zeroed(k, knobs.rows, knobs.vectors, self.element.times(knobs.lanes))
            with k.loop("tap", 0, product.window.taps) as tap:
                self._add_tap(sums, block, item, tap)
            width = knobs.lanes if product.result.is_contiguous(-1) else 1
            for row, vector, lane, value in results(sums, knobs, item, width):
                with k.when((block.top + row < product.rows) & (block.left + vector * knobs.lanes < product.columns)):
                    column = k.let(group * product.columns + block.column(vector) + lane)
                    product.result.write(k, [batch, k.let(block.top + row), column], value)
        return self.finish(binder, [k.finish()])

    def _add_tap(self, sums: Sums, block: _Block, item: Item, tap: Expr) -> None:
        k, knobs, product, window = block.k, block.knobs, block.knobs.product, block.knobs.product.window
        taps = unflatten(k, tap, window.kernel)

        def left(row: Expr) -> Callable[[Index], Expr]:
            pixel, first, zero = block.pixel(row), block.group * product.depth, zeros(self.element)
            return lambda step: read_tap(k, window, product.left, [block.batch, *pixel, first + step], taps, zero)

        def right(vector: Expr) -> Callable[[Index], Expr]:
            start = product.start(k, block.group, block.column(vector))
            return lambda step: product.read_right(k, block.batch, tap, step, start, knobs.lanes)

        operands = Operand(left, product.left.stride(-1) == 1), Operand(right, product.right.stride(-1) != 1)
        counts = [contributes(k, window, block.pixel(row), taps) if window.skips_padding else None for row in item.rows]
        with sums.only_where(counts):
            multiply(sums, knobs, item, *operands, product.depth)
