"""The knobs of a resize on a CPU, and their defaults. `rows.py` has the loop nest that they shape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple, get_args

from tuner.backends.ir.expressions import BLOCK_BYTES
from tuner.backends.ir.grammar import U8, Type, type_of
from tuner.backends.ir.sizes.symbols import Size, dims_of
from tuner.templates.fusion.formula import Strided
from tuner.templates.fusion.reads import Read
from tuner.templates.resize.arithmetic import Arithmetic
from tuner.templates.resize.cpu.window_shapes import Method, Reach, Shape, shape_for
from tuner.templates.resize.family import BorderedResize, Dimension
from tuner.templates.resize.open_taps import OpenTaps
from tuner.templates.scheduling.knobs import Stores, pick_stores, pick_tasks
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_below, round_up
from tuner.templates.scheduling.space import Pick

Row = Literal["pixels", "channels"]
_METHODS = (*get_args(Method), "pixel", "none", "columns")
_MOST_WINDOWED_CHANNELS = 64
_OPERATIONS_PER_ROW = 100
_MOST_BAND_ROWS = 32
_TILES = (0, 256, 1024, 4096, 16384)


class Order(NamedTuple):
    """The passes, by their dimensions. They run in the order of these fields."""

    early: tuple[int, ...]  # blend whole input rows
    horizontal: int | None  # along the row
    late: int | None  # blends rows from the ring

    @property
    def dimensions(self) -> list[int]:
        return [d for d in (*self.early, self.horizontal, self.late) if d is not None]


class Horizontal(NamedTuple):
    staged: Type | None  # the element type of the staged row; None if the pass reads the input directly
    shape: Shape | None  # None when pixels are blended one by one
    parts: int
    rows: int
    fused: bool
    by_columns: bool = False


@dataclass(frozen=True)
class Knobs:
    order: Order
    arithmetic: dict[int, Arithmetic]
    vector_bytes: int
    width: Any  # of a tile, in pixels
    horizontal: Horizontal
    lanes: int
    stores: Stores
    ahead: int
    tasks: Any


class CpuResizeKnobs(BorderedResize[Knobs]):
    def knobs(self, pick: Pick) -> Knobs:
        device, output = self.device, self.workload.output
        order = self._pick_order(pick)
        passes = order.dimensions
        fixed = pick("fixed_point", (False, True), True, lambda f: not f or self.formats.allows_fixed)
        arithmetic = {d: self.formats.arithmetic(fixed, d == passes[0], d == passes[-1]) for d in passes}
        widest = device.vector_bytes
        vector_bytes = pick("vector_bytes", (16, 32, 64), widest, lambda n: widest // 2 <= n <= widest)

        across, pixel = self._along_row(order)
        row = across.size * pixel
        width = self._pick_width(pick, order, arithmetic[passes[-1]].operand.itemsize)
        tile = self.typical(width * pixel)
        horizontal = self._pick_horizontal(pick, order, arithmetic, vector_bytes, width)

        itemsize = self.output.type.itemsize
        native = vector_bytes // max(type_of(self.dtype).itemsize, 1 if self.op.mode == "nearest" else 4)
        lanes = pick(
            "lanes",
            (1, 2, 4, 8, 16, 32, 64, 128),
            max(native, 64 // itemsize),
            lambda n: min(native, power_below(tile)) <= n <= min(8 * native, tile),
        )
        stores = pick_stores(pick, self, row * itemsize, lanes * itemsize)
        uncached = self.bytes_moved > device.cache_bytes[1]
        # Shrinking a large input is bound by reads, which jump between rows too fast for the hardware prefetcher.
        read_bound = self.bytes_moved > max(8 * self.typical(output.nbytes), device.cache_bytes[2] // 2)
        ahead = pick("prefetch_bytes", (0, 512, 2048, 16384), 16384 * read_bound, lambda n: n == 0 or uncached)

        # Each task starts with an empty ring buffer, so too many tasks repeat each other's work.
        strips, late = max(1, self.elements // tile), None if order.late is None else self.taps(order.late)
        refill = (late.count + horizontal.rows - 2) * late.size / late.length if late else 0
        work, pieces = self.bytes_moved + int(self._cost(order)), math.prod(self.after.loops) // (width * pixel)
        work = self.workload.nbytes * ceil_div(work, self.bytes_moved) if self.workload.dims else work
        tasks = pick_tasks(pick, device, work, pieces, worthwhile=int(strips / max(32 * refill, 1)))
        return Knobs(order, arithmetic, vector_bytes, width, horizontal, lanes, stores, ahead, tasks)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        order, (staged, shape, parts, rows, fused, by_columns) = knobs.order, knobs.horizontal
        tile = knobs.width * self._along_row(order)[1]
        late = None if order.late is None else self.taps(order.late)
        # Rows that are resampled together include some that no tap reads, and each task refills the ring.
        repeats = 1.0
        if late:
            needed = min(late.length, late.size * late.count)
            repeats = min(late.length, late.size * round_up(late.count, rows)) / needed
            repeats += knobs.tasks * (late.count + rows - 2) * tile * late.size / (self.elements * needed)
        operations, temporary = self.elements / tile * _OPERATIONS_PER_ROW, 0.0
        for d, produced in self._elements_by_pass(order):
            arithmetic = knobs.arithmetic[d]
            taps = self.taps(d)
            elements = produced * (1 if d == order.late else repeats)
            lanes = knobs.vector_bytes // arithmetic.operand.itemsize
            if d == order.horizontal and shape:
                each = shape.cost(taps.count) * (1 + 1 / rows) / 2 + 3 / (shape.outputs * parts * rows)
            else:
                lanes = min(lanes, knobs.lanes, self.channels if d == order.horizontal and not by_columns else lanes)
                each = (2 * taps.count + 1) / lanes + (taps.count + 2) / knobs.lanes
            operations += elements * each * max(arithmetic.limbs, 1)
            if d == order.horizontal:
                copied = taps.length / taps.size * staged.itemsize if staged else 0
                temporary = elements * (copied + (0 if fused else arithmetic.result.itemsize))
        rows_held = rows + (late.count - 1 if late else 0) + rows * bool(staged)
        lanes = shape.outputs * parts if fused and shape else knobs.lanes
        return LoopFeatures(
            operations=operations + 2 * temporary / knobs.vector_bytes,
            vector_bytes=lanes * self.output.type.itemsize,
            inner_iterations=tile / lanes,
            tasks=knobs.tasks,
            working_bytes=tile * rows_held * knobs.arithmetic[order.dimensions[-1]].operand.itemsize,
            temporary_bytes=temporary,
            sums=parts * rows,
        )

    def _along_row(self, order: Order) -> tuple[Dimension, Any]:
        """The dimension that a row runs along, and the elements in one of its pixels."""
        return (self.dimensions[-1], 1) if order.horizontal is None else (self.dimensions[-2], self.channels)

    @cached_property
    def _orders(self) -> dict[tuple[Row, bool], Order]:
        orders: dict[tuple[Row, bool], Order] = {}
        rows: tuple[Row, ...] = get_args(Row) if self.typical(self.channels) >= 8 else ("pixels",)
        resized = [d for d in reversed(range(len(self.dimensions))) if self.dimensions[d].taps]
        for row in rows:
            horizontal, between = (resized[0], resized[1:]) if row == "pixels" else (None, resized)
            for ring in (False, True) if between else (False,):
                order = Order(tuple(between[ring:]), horizontal, between[0] if ring else None)
                if self.allows(order.dimensions):
                    orders[row, ring] = order
        return orders

    def _pick_order(self, pick: Pick) -> Order:
        orders = self._orders
        # A row is the last resized axis with its channels, or just the channels if there are many.
        many, possible = self.typical(self.channels) >= 256, {row for row, _ in orders}
        row: Row = pick("row", get_args(Row), "channels" if many else "pixels", possible.__contains__)
        # With a ring, input rows are resampled first and kept; without, they are blended first.
        rings = [ring for ring in (True, False) if (row, ring) in orders]
        cheaper = row == "pixels" and min(rings, key=lambda ring: self._cost(orders[row, ring]))
        return orders[row, pick("ring", (False, True), cheaper, rings.__contains__)]

    def _elements_by_pass(self, order: Order) -> Iterator[tuple[int, int]]:
        """Yields each pass's dimension, and the number of elements that the pass produces."""
        extents = [self.typical(dimension.length) for dimension in self.dimensions]
        for d in order.dimensions:
            if d != order.horizontal:  # rows that no tap reads are skipped
                extents[d] = min(extents[d], self.taps(d).size * self.taps(d).count)
        for d in order.dimensions:
            extents[d] = self.taps(d).size
            yield d, math.prod(extents)

    def _cost(self, order: Order) -> float:
        """Estimates the element operations of an order. A horizontal tap costs twice as much as a vertical one."""
        cost = 0.0
        for d, elements in self._elements_by_pass(order):
            if self.op.mode == "nearest":
                weight = 0 if d in order.early else 1 + (d == order.late)
            else:  # all but the last pass store their results, and an early one reads them from further away
                weight = self.taps(d).count + (2 if d in order.early else 1)
            cost += elements * weight * (2 if d == order.horizontal and self.typical(self.channels) < 8 else 1)
        return cost

    def _pick_width(self, pick: Pick, order: Order, itemsize: int) -> Any:
        """Picks the tile width. Tiling keeps the ring in cache, or splits a few long rows among threads."""
        across, pixel = self._along_row(order)
        if dims_of([across.length, across.size, pixel]) or isinstance(across.taps, OpenTaps):
            pick("tile", _TILES, 0, lambda n: n == 0)
            return across.size
        row = across.size * pixel
        rows_held = (1 if order.late is None else self.taps(order.late).count) + across.length / across.size
        fitting = int(self.device.cache_bytes[1] / 4 / rows_held / itemsize)
        if self.elements < 4 * self.device.threads * row:
            fitting = min(fitting, 4096)
        default = 0 if row <= fitting else max(256, fitting)
        tile = pick("tile", _TILES, default, lambda n: n == 0 or pixel <= n < row)
        even = ceil_div(across.size, ceil_div(row, tile or row))
        return min(across.size, round_up(even, 64 // math.gcd(64, pixel)))

    @cached_property
    def _reach(self) -> Reach:
        return Reach(self.table(-2), self.channels, self.sizing)

    @cached_property
    def _reads_plainly(self) -> bool:
        """Whether the input is a plain strided load. If not, overlapping windows would recompute its fused work."""
        (first, *others), row = self.before.terms, self.dimensions[-2].loops + self.dimensions[-1].loops
        if others or not isinstance(first, Strided):
            return False
        return len(Read.bind(None, first.at, self.before, [row]).axes[0]) <= 1

    def _pick_horizontal(
        self, pick: Pick, order: Order, by_pass: dict[int, Arithmetic], vector_bytes: int, width: Size
    ) -> Horizontal:
        taps, channels, element = self.taps(-2), self.typical(self.channels), type_of(self.dtype)
        tile, is_open = self.typical(width * self._along_row(order)[1]), isinstance(self.table(-2), OpenTaps)
        arithmetic, along = by_pass[len(self.dimensions) - 2], order.horizontal is not None
        lanes = vector_bytes // arithmetic.operand.itemsize

        # A staged row is a padded copy in scratch: of the early passes' blend, or of the input, converted.
        blends = bool(order.early) and self.op.mode != "nearest"
        is_short = round_up(taps.count, arithmetic.step) > taps.length or (is_open and self.sizing.relaxes_all)
        needed = along and (blends or is_short)
        helps = taps.length * channels < 2 * lanes or (element.kind == "f" and element != arithmetic.operand)
        helps |= not self._reads_plainly
        stage = pick("stage", (False, True), helps, lambda s: s == needed or (s and along))
        staged = None if not stage else by_pass[order.early[-1]].result if blends else arithmetic.operand

        shapes: dict[str, Shape] = {}
        has_windows = isinstance(self.channels, int) and channels <= _MOST_WINDOWED_CHANNELS
        grain = math.gcd(taps.size, tile // channels)
        for name in get_args(Method) if along and has_windows else ():
            shape = shape_for(name, staged or element, arithmetic, vector_bytes, self._reach, grain)
            readable = shape and (stage or shape.row_needed(taps.count, channels) <= taps.length * channels)
            if shape and readable and shape.depth < 2 * max(taps.count, 2):
                shapes[name] = shape
        costs = {method: shape.cost(taps.count) for method, shape in shapes.items()}
        if not along:
            costs["none"] = 0
        elif channels >= 4 or not has_windows:
            vectors = ceil_div(channels, min(power_below(channels), lanes // arithmetic.step))
            costs["pixel"] = (taps.count * 2 / arithmetic.step + 3) * vectors / channels
        best = min(costs, key=costs.__getitem__)
        if along and self._allows_columns(order, arithmetic, width, stage and not blends):
            # It beats every method that does not depend on the ratio, unless that has wider vectors than a band.
            is_wide = vector_bytes > _MOST_BAND_ROWS or isinstance(self.table(-2).count, int)
            best = "columns" if is_open and not (is_wide and best in shapes and shapes[best].picks) else best
            costs["columns"] = 0
        method = pick("horizontal", _METHODS, best, costs.__contains__)
        shape, by_columns = shapes.get(method), method == "columns"

        # When fused, each vector is written to the output at once, so arithmetic overlaps memory latency.
        late = None if order.late is None else self.taps(order.late)
        min_parts = shape.depth // arithmetic.step if shape else 1
        fusable = (
            along
            and not by_columns
            and (shape is None or (shape.outputs == shape.slots and min_parts * shape.slots <= tile))
        )
        streams = self.typical(self.workload.output.nbytes) > self.device.cache_bytes[1] and tile % 16 == 0
        wanted = late is None or (streams and arithmetic.step == 1 and late.size > late.length)
        fused = pick("fuse", (False, True), wanted, lambda f: fusable or not f)

        # Each accumulator takes a register. Narrow results are cheaper to round and pack several at a time.
        sums, registers = max(arithmetic.limbs, 1) * min_parts, 16 if vector_bytes == 64 else 8
        narrows = arithmetic.result.bits < 32 and arithmetic.limbs == 1

        def unrolls(n: int) -> bool:
            return shape is not None and n * sums <= 8 and (not fused or n * min_parts * shape.slots <= tile)

        unroll = pick("unroll", (1, 2, 4), 2 if narrows or fused else 1, lambda n: n == 1 or unrolls(n))
        skips = late is not None and late.length > late.size * late.count
        rows = pick(
            "rows",
            (1, 2, 4),
            power_below(late.count) if late and skips else 4 if arithmetic.step == 2 or late else 2,
            lambda n: n == 1 or (shape is not None and not fused and n * unroll * sums <= registers),
        )
        rows = min(vector_bytes, _MOST_BAND_ROWS) if by_columns else rows
        return Horizontal(staged, shape, unroll * min_parts, rows, fused, by_columns)

    def _allows_columns(self, order: Order, arithmetic: Arithmetic, width: Size, converts: bool) -> bool:
        across, down = self.dimensions[-2], self.dimensions[-3:-2]
        if not (down and isinstance(self.channels, int) and self.channels <= 4 and width == across.size):
            return False
        height = self.taps(order.late).length if order.late is not None else self.typical(down[0].size)
        narrowest = min(self.typical(across.length), self.typical(across.size)) * self.channels
        is_bytes = arithmetic.step == 2 and arithmetic.result == U8 and self.op.rounds_each_pass(self.dtype)
        is_large = height >= _MOST_BAND_ROWS and narrowest >= BLOCK_BYTES
        return is_bytes and is_large and not converts and not self.sizing.relaxes_all
