"""Contractions on a CPU.

for each block of rows and columns, for each block of channels:
    pack the block's part of each operand, unless it is read in place or is still there
    for each tile of rows, for each panel of columns:
        for each tap and channel: sums[row][vector] += left[row] * right[vector]
        add the earlier channels' sums, and keep them or write them out

The last tile steps back over its neighbour, and so does the last vector.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from tuner.backends.builder import Builder
from tuner.backends.expressions import minimum, zeros
from tuner.backends.ir import Expr, Index, Kernel, Type, Var
from tuner.backends.plan import Plan
from tuner.templates.band import Band, Span, Staging
from tuner.templates.contraction.arithmetic import multiply_add, only_where
from tuner.templates.contraction.cpu_knobs import Knobs, pick_knobs, step_cycles
from tuner.templates.contraction.family import ContractionSchedule
from tuner.templates.contraction.moving import Drain, pack_panels
from tuner.templates.contraction.packing import panel_width
from tuner.templates.loops import ceil_div, flatten, power_below, repeat, share, unflatten
from tuner.templates.nest import Nest
from tuner.templates.reduction.folds import combined
from tuner.templates.space import Pick

_FEW_CHANNELS = 4
_PREFETCHED_FROM = 256 << 10
"""Bytes of constant weights. A model's come from memory, though a kernel that is timed alone finds them cached."""


class CpuContraction(ContractionSchedule[Knobs]):
    template = "contraction.cpu"
    version = 1

    def knobs(self, pick: Pick) -> Knobs:
        fused = len(self.landing.after.terms) - 1
        return pick_knobs(pick, self.pick_product(pick), self.device, self.element.itemsize, fused)

    def nest(self, knobs: Knobs) -> Nest:
        product, (tiles, panels, channels), itemsize = knobs.product, knobs.block, self.element.itemsize
        outer, sums = product.batches * product.groups, knobs.rows * knobs.vectors
        left = knobs.stages_left * product.rows * product.depth * (knobs.column_blocks if knobs.columns_outside else 1)
        again = min(knobs.row_blocks, knobs.tasks) if knobs.columns_outside else knobs.row_blocks
        right = knobs.stages_right * product.steps * product.columns * again
        each = 2 * product.steps * step_cycles(knobs.rows, knobs.vectors)
        each += sums * (2 * knobs.depth_blocks + len(self.landing.after.terms) + 2 * (knobs.stores != "registers"))
        return Nest(
            operations=outer * (knobs.tiles * knobs.panels * each + 4 * (left + right) / self.native_lanes),
            vector_bytes=knobs.lanes * itemsize,
            inner_turns=channels / knobs.unroll,
            tasks=knobs.tasks,
            working_bytes=channels * itemsize * (tiles * knobs.rows + panels * knobs.width * product.window.taps),
            temporary_bytes=outer * (left + right) * itemsize,
            sums=sums,
        )

    def lower(self, knobs: Knobs) -> Plan:
        kernel = _Kernel(self.workload.symbol, knobs, self.element, self.native_lanes, self.device.has_fma).build()
        return self.finish(self.binder(), [kernel])


class _Kernel:
    """The attributes that `build` sets say where its loops are."""

    def __init__(self, name: str, knobs: Knobs, element: Type, native: int, has_fma: bool) -> None:
        self.k, self.knobs, self.product = Builder(name), knobs, knobs.product
        self.element, self.native, self.has_fma = element, native, has_fma
        self.line = math.prod(self.product.window.results[1:])  # rows in one step of the first spatial axis

    def build(self) -> Kernel:
        k, knobs, product, (tiles, panels, channels) = self.k, self.knobs, self.product, self.knobs.block
        order = -1 if knobs.columns_outside else 1
        blocks = [product.batches, product.groups, *[knobs.row_blocks, knobs.column_blocks][::order]]
        with k.parallel(knobs.tasks) as task:
            held = k.variable(-1, "held_left"), k.variable(-1, "held_right")
            self.packed = k.allocate(
                "panels", self.element, knobs.stages_right * panels * product.window.taps * channels * knobs.width
            )
            self.partial = k.allocate(
                "partial", self.element, (knobs.depth_blocks > 1) * tiles * panels * knobs.rows * knobs.width
            )
            counts = {"registers": (0, 0), "tile": (1, 1), "block": (tiles, panels)}[knobs.stores]
            self.drain = Drain(k, product, self.element, counts[0] * knobs.rows, counts[1] * knobs.width, knobs.lanes)
            with k.loop("piece", *share(k, task, knobs.tasks, math.prod(blocks))) as piece:
                self.batch, self.group, *block = unflatten(k, piece, blocks)
                row_block, column_block = block[::order]
                self.tiles = _part(k, row_block, knobs.row_blocks, knobs.tiles)
                self.panels = _part(k, column_block, knobs.column_blocks, knobs.panels)
                self.rows = _covered(k, self.tiles, knobs.rows, knobs.rows, product.rows)
                self.columns = _covered(k, self.panels, knobs.width, knobs.lanes, product.columns)
                for self.depth_block in repeat(k, "depth_block", knobs.depth_blocks, knobs.depth_blocks == 1):
                    self.channels = _part(k, self.depth_block, knobs.depth_blocks, product.depth)
                    self.band = self.left_band(held[0], row_block)
                    if knobs.stages_right:
                        with self.unless_held(held[1], column_block, knobs.column_blocks):
                            where = self.batch, self.group, self.panels, self.channels
                            pack_panels(k, knobs, self.packed, *where)
                    order = -1 if knobs.panels_outside else 1
                    with ExitStack() as loops:
                        spans = [("tile", self.tiles), ("panel", self.panels)][::order]
                        self.tile(*[loops.enter_context(k.loop(name, *span)) for name, span in spans][::order])
                if knobs.stores == "block":
                    least = min(product.rows, max(1, knobs.tiles // knobs.row_blocks - 1) * knobs.rows)
                    self.drain.write(self.batch, self.group, self.rows, self.columns, min(self.native, least))
        return k.finish()

    @contextmanager
    def unless_held(self, held: Var, block: Index, blocks: int) -> Iterator[None]:
        counts = [self.product.batches, self.product.groups, blocks, self.knobs.depth_blocks]
        wanted = self.k.let(flatten([self.batch, self.group, block, self.depth_block], counts))
        with self.k.when(held.ne(wanted)):
            yield
            self.k.assign(held, wanted)

    def left_band(self, held: Var, row_block: Index) -> Band:
        k, knobs, product, line = self.k, self.knobs, self.product, self.line
        if not knobs.stages_left:
            return Band.in_place(k, product.left, self.batch)
        tiles, _, most = knobs.block
        interleaved = product.left.stride(-1) == 1 or product.left.stride(-2) != 1
        lanes = min(self.native, power_below(product.depth // knobs.depth_blocks)) if interleaved else self.native
        lines = min(product.window.results[0], ceil_div(tiles * knobs.rows - 1, line) + 1)
        staging = Staging(k, product.window, zeros(self.element), lines, most, interleaved, lanes)
        first, end = (self.group * product.depth + each for each in self.channels)
        part = (self.rows[0] // line, ceil_div(self.rows[1], line)), (first, end)
        with self.unless_held(held, row_block, knobs.row_blocks):
            staging.copy(product.left, self.batch, *part)
        return staging.band(*part)

    def tile(self, tile: Expr, panel: Expr) -> None:
        k, knobs, product = self.k, self.knobs, self.product
        top = _stepped(k, tile * knobs.rows, knobs.rows, product.rows, knobs.rows)
        columns = [
            _stepped(k, panel * knobs.width + vector * knobs.lanes, knobs.lanes, product.columns, knobs.width)
            for vector in range(knobs.vectors)
        ]
        places = [(top + row, column) for row in range(knobs.rows) for column in columns]
        for row, column in places if knobs.prefetches else ():
            at = [self.batch, row, column + self.group * product.columns]
            k.prefetch(product.result.output, product.result.target.position(at))
        sums = [k.variable(zeros(self.element.times(knobs.lanes)), "sum") for _ in places]
        self.multiply(sums, top, tile, panel, columns)
        with ExitStack() as last:
            if knobs.depth_blocks > 1:
                first = k.let(((tile - self.tiles[0]) * knobs.block[1] + (panel - self.panels[0])) * len(sums))
                with k.when(k.index(self.depth_block) > 0):
                    for n, total in enumerate(sums):
                        k.assign(
                            total, combined("sum", total, k.load(self.partial, (first + n) * knobs.lanes, knobs.lanes))
                        )
                with k.when(k.index(self.depth_block) < knobs.depth_blocks - 1):
                    for n, total in enumerate(sums):
                        k.store(self.partial, (first + n) * knobs.lanes, total)
                last.enter_context(k.otherwise())
            corner = places[0] if knobs.stores == "tile" else (self.rows[0], self.columns[0])
            for (row, column), total in zip(places, sums, strict=True):
                if knobs.stores == "registers":
                    product.result.write(k, [self.batch, row, column + self.group * product.columns], k.let(total))
                else:
                    self.drain.keep(row - corner[0], column - corner[1], total)
            if knobs.stores == "tile":
                spans = (top, top + knobs.rows), (columns[0], columns[-1] + knobs.lanes)
                self.drain.write(self.batch, self.group, *spans, knobs.rows)

    def row_starts(self, top: Expr) -> list[Expr]:
        """Where each row's first tap lies in the band."""
        k, band, window, rows = self.k, self.band, self.product.window, self.knobs.rows
        origin = band.origin + self.group * (self.product.depth * band.pitches[-1])

        def start(row: Expr) -> Expr:
            return k.let(origin + band.offset(unflatten(k, row, window.results), window.strides), "row")

        if len(window.results) > 1 and window.results[-1] % rows:
            return [start(top + row) for row in range(rows)]
        first = start(top)
        return [first + row * window.strides[-1] * band.pitches[-2] for row in range(rows)]

    def multiply(self, sums: Sequence[Var], top: Expr, tile: Expr, panel: Expr, columns: Sequence[Expr]) -> None:
        k, knobs, product, band, window = self.k, self.knobs, self.product, self.band, self.product.window
        rows = self.row_starts(top)
        starts, ahead = [product.start(k, self.group, column) for column in columns], None
        if product.packed and product.steps * product.columns * self.element.itemsize >= _PREFETCHED_FROM:
            ahead = self.ahead(tile, starts[0])
        with ExitStack() as loops:
            taps = [loops.enter_context(k.loop("tap", 0, n)) if n > 1 else 0 for n in window.kernel]
            tap, offset = flatten(taps, window.kernel), band.offset(taps, window.dilations)
            if window.skips_padding:
                counts = [window.counts(k, unflatten(k, top + row, window.results), taps) for row in range(len(rows))]
                by_row = [sums[n : n + len(columns)] for n in range(0, len(sums), len(columns))]
                loops.enter_context(only_where(k, by_row, counts))
            for channel in self.each_channel():
                if knobs.stages_right:
                    step = flatten(
                        [panel - self.panels[0], tap, channel - self.channels[0]], [1, window.taps, knobs.block[2]]
                    )
                    right = [
                        k.load(self.packed, step * knobs.width + n * knobs.lanes, knobs.lanes)
                        for n in range(len(starts))
                    ]
                else:
                    right = list(
                        map(partial(product.read_right, k, self.batch, tap, channel, lanes=knobs.lanes), starts)
                    )
                if ahead is not None:
                    assert product.right.plain
                    assert product.right.plain.buffer
                    k.prefetch(
                        product.right.plain.buffer,
                        ahead + (tap * product.depth + channel) * panel_width(product.columns),
                    )
                for number, row in enumerate(rows):
                    left = k.load(band.buffer, row + (offset + channel * band.pitches[-1]))
                    for total, vector in zip(sums[number * len(right) :], right, strict=False):
                        k.assign(total, multiply_add(left, vector, total, self.has_fma))

    def each_channel(self) -> Iterator[Index]:
        if self.product.depth <= _FEW_CHANNELS:
            yield from range(self.product.depth)
        else:
            with self.k.loop("channel", *self.channels, unroll=self.knobs.unroll) as channel:
                yield channel

    def ahead(self, tile: Expr, start: Expr) -> Expr:
        """The weights that come next. Each tile of rows asks for one of their streams."""
        knobs, width = self.knobs, panel_width(self.product.columns)
        stream, streams = self.product.steps * width, ceil_div(knobs.width, width)
        onward = knobs.block[2] * width if knobs.depth_blocks > 1 and knobs.block[1] == 1 else streams * stream
        return self.k.let(start + onward + minimum(tile - self.tiles[0], streams - 1) * stream, "ahead")


def _part(k: Builder, number: Index, parts: int, total: int) -> Span:
    if parts == 1:
        return 0, total
    if total % parts == 0:
        first = k.let(number * (total // parts), "first")
        return first, first + total // parts
    return share(k, k.index(number), parts, total)


def _covered(k: Builder, units: Span, size: int, least: int, total: int) -> Span:
    """The rows or the columns of these tiles or panels."""
    start, stop = minimum(units[0] * size, total - least), minimum(units[1] * size, total)
    return (start, stop) if isinstance(start, int) else (k.let(start), k.let(stop))


def _stepped(k: Builder, start: Expr, size: int, total: int, multiple: int) -> Expr:
    return k.let(minimum(start, total - size) if total % multiple else start)
