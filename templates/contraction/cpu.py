"""Contractions on a CPU.

for each block of rows and columns, for each block of channels:
    pack the block's part of each operand, unless it is read in place or is already packed
    for each tile of rows, for each panel of columns:
        for each tap and channel: sums[row][vector] += left[row] * right[vector]
        add the earlier channels' partial sums, then save them or write the result

There is no tail loop: the last tile and the last vector are shifted back to overlap the previous one.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import reduce
from operator import or_
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import Buffer, Expr, Index, Var
from tuner.backends.ir.sizes.functions import is_at_least
from tuner.backends.ir.sizes.symbols import Size, least
from tuner.backends.runtime.plan import Plan
from tuner.templates.contraction.cpu_knobs import Knobs, pick_knobs
from tuner.templates.contraction.cpu_scratch import EpilogueBuffer, pack_panels
from tuner.templates.contraction.family import ContractionAlgorithm
from tuner.templates.contraction.packing import panel_width
from tuner.templates.lowering.microkernel.cpu import multiply, step_cycles
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.padded_tile import PaddedTile, Staging
from tuner.templates.lowering.windows import nearest_pixel
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import Span, ceil_div, flatten, power_below, repeat, share, unflatten
from tuner.templates.scheduling.space import Pick

_WIDE = 4
_PREFETCHED_FROM = 256 << 10
"""Constant weights of this many bytes or more are prefetched.

In a model the weights come from memory; timed alone, a kernel finds them cached.
"""


class _Scratch(NamedTuple):
    """One task's scratch buffers."""

    panels: Buffer  # of the right operand
    partial: Buffer  # sums over the earlier blocks of channels
    epilogue: EpilogueBuffer
    packed_left: Var  # the id of the block of each operand that is now packed in scratch
    packed_right: Var


class _Block(NamedTuple):
    """A cache block: a range of row tiles, a range of column panels, and the channels being accumulated."""

    batch: Index
    group: Index
    tiles: Span
    panels: Span
    rows: Span
    columns: Span
    depth_block: Index
    channels: Span


class _Tile(NamedTuple):
    number: Expr
    panel: Expr
    top: Expr  # its first row
    columns: Sequence[Expr]  # the first column of each vector


class CpuContraction(ContractionAlgorithm[Knobs]):
    def applies(self) -> bool:
        return not self.device.groups and super().applies()

    def knobs(self, pick: Pick) -> Knobs:
        fused = len(self.output_map.after.terms) - 1
        writes_codes = any(node.op.encodes for node in self.workload.nodes[self.workload.anchor :])
        return pick_knobs(pick, self.pick_product(pick), self.device, self.element.itemsize, fused, writes_codes)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        product, (tiles, panels, channels), itemsize = knobs.product, knobs.block, self.element.itemsize
        outer, sums = product.batches * product.groups, knobs.rows * knobs.vectors
        left = knobs.stages_left * product.rows * product.depth * (knobs.column_blocks if knobs.columns_outside else 1)
        right_packings = min(knobs.row_blocks, knobs.tasks) if knobs.columns_outside else knobs.row_blocks
        right = knobs.stages_right * product.steps * product.columns * right_packings
        each = 2 * product.steps * step_cycles(knobs.rows, knobs.vectors)
        each += sums * (2 * knobs.depth_blocks + len(self.output_map.after.terms) + 2 * (knobs.stores != "registers"))
        return LoopFeatures(
            operations=outer * (knobs.tiles * knobs.panels * each + 4 * (left + right) / self.native_lanes),
            vector_bytes=knobs.lanes * itemsize,
            inner_iterations=channels / knobs.unroll,
            tasks=knobs.tasks,
            working_bytes=channels * itemsize * (tiles * knobs.rows + panels * knobs.width * product.window.taps),
            temporary_bytes=outer * (left + right) * itemsize,
            sums=sums,
        )

    def lower(self, knobs: Knobs) -> Plan:
        k, product, order = Builder(self.workload.symbol), knobs.product, -1 if knobs.columns_outside else 1
        blocks = [product.batches, product.groups, *[knobs.row_blocks, knobs.column_blocks][::order]]
        binder = self.binder()
        binder.need(product.rows, max(knobs.rows, power_below(min(self.native_lanes, knobs.least_rows))))
        binder.need(product.columns, knobs.lanes)
        if knobs.stages_left or knobs.stages_right:
            binder.need(product.depth, min(self.native_lanes, power_below(knobs.least_depth)))
        with k.parallel(knobs.tasks) as task:
            scratch = self._scratch(k, knobs)
            with k.loop("piece", *share(k, task, knobs.tasks, math.prod(blocks))) as piece:
                batch, group, *numbers = unflatten(k, piece, blocks)
                self._block(k, knobs, scratch, batch, group, *numbers[::order])
        return self.finish(binder, [k.finish()])

    def _scratch(self, k: Builder, knobs: Knobs) -> _Scratch:
        product, (tiles, panels, channels) = knobs.product, knobs.block
        packed = knobs.stages_right * panels * product.window.taps * channels * knobs.width
        partial = is_at_least(knobs.depth_blocks, 2) * tiles * panels * knobs.rows * knobs.width
        down, across = {"registers": (0, 0), "tile": (1, 1)}.get(knobs.stores, (tiles, panels))
        together = _WIDE if knobs.stores == "wide" else 1
        return _Scratch(
            k.allocate("panels", self.element, packed),
            k.allocate("partial", self.element, partial),
            EpilogueBuffer(k, product, self.element, down * knobs.rows, across * knobs.width, knobs.lanes, together),
            k.variable(-1, "held_left"),
            k.variable(-1, "held_right"),
        )

    def _block(
        self, k: Builder, knobs: Knobs, scratch: _Scratch, batch: Index, group: Index, down: Index, across: Index
    ) -> None:
        product, order = knobs.product, -1 if knobs.panels_outside else 1
        tiles = _part(k, down, knobs.row_blocks, knobs.tiles)
        panels = _part(k, across, knobs.column_blocks, knobs.panels)
        rows = _covered(k, tiles, knobs.rows, knobs.rows, product.rows)
        columns = _covered(k, panels, knobs.width, knobs.lanes, product.columns)
        for depth_block in repeat(k, "depth_block", knobs.depth_blocks, knobs.depth_blocks == 1):
            channels = _part(k, depth_block, knobs.depth_blocks, product.depth)
            block = _Block(batch, group, tiles, panels, rows, columns, depth_block, channels)
            left = self._left(k, knobs, block, scratch.packed_left, down)
            if knobs.stages_right:
                with _unless_packed(k, knobs, block, scratch.packed_right, across, knobs.column_blocks):
                    pack_panels(k, knobs, scratch.panels, batch, group, panels, channels)
            with ExitStack() as loops:
                spans = [("tile", tiles), ("panel", panels)][::order]
                number, panel = [loops.enter_context(k.loop(name, *span)) for name, span in spans][::order]
                tile = _tile_at(k, knobs, block, number, panel)
                sums = Sums.zeroed(k, knobs.rows, knobs.vectors, self.element.times(knobs.lanes), product.step)
                _accumulate(sums, knobs, left, scratch.panels, block, tile)
                _finish(sums, knobs, scratch, block, tile)
        if knobs.keeps_block:
            scratch.epilogue.write(batch, group, rows, columns, min(self.native_lanes, knobs.least_rows))

    def _left(self, k: Builder, knobs: Knobs, block: _Block, packed_id: Var, row_block: Index) -> PaddedTile:
        """The block's part of the left operand."""
        product, lanes, (tiles, _, channels) = knobs.product, self.native_lanes, knobs.block
        if not knobs.stages_left:
            return PaddedTile.in_place(k, product.left, block.batch)
        line = math.prod(product.window.results[1:])  # rows in one step of the first spatial axis
        interleaved = product.left.stride(-1) == 1 or product.left.stride(-2) != 1
        lanes = min(lanes, power_below(knobs.least_depth)) if interleaved else lanes
        lines = least(product.window.results[0], ceil_div(tiles * knobs.rows - 1, line) + 1)
        staging = Staging(k, product.window, product.padding(self.element), lines, channels, interleaved, lanes)
        first, end = (block.group * product.depth + each for each in block.channels)
        part = (block.rows[0] // line, ceil_div(block.rows[1], line)), (first, end)
        with _unless_packed(k, knobs, block, packed_id, row_block, knobs.row_blocks):
            staging.copy(product.left, block.batch, *part)
        return staging.tile(*part)


@contextmanager
def _unless_packed(
    k: Builder, knobs: Knobs, block: _Block, packed_id: Var, number: Index, count: Size
) -> Iterator[None]:
    """Skips the packing of an operand's block if the task packed that one last."""
    counts = [knobs.product.batches, knobs.product.groups, count, knobs.depth_blocks]
    wanted = k.let(flatten([block.batch, block.group, number, block.depth_block], counts))
    with k.when(packed_id.ne(wanted)):
        yield
        k.assign(packed_id, wanted)


def _tile_at(k: Builder, knobs: Knobs, block: _Block, number: Expr, panel: Expr) -> _Tile:
    product = knobs.product
    top = _clamped_start(k, number * knobs.rows, knobs.rows, product.rows, knobs.rows)
    columns = [
        _clamped_start(k, panel * knobs.width + vector * knobs.lanes, knobs.lanes, product.columns, knobs.width)
        for vector in range(knobs.vectors)
    ]
    for row in range(knobs.rows * knobs.prefetches):
        for column in columns:
            at = [block.batch, top + row, column + block.group * product.columns]
            for output in product.result.outputs:
                k.prefetch(output, product.result.target.position(at))
    return _Tile(number, panel, top, columns)


def _accumulate(sums: Sums, knobs: Knobs, padded: PaddedTile, panels: Buffer, block: _Block, tile: _Tile) -> None:
    """Adds the products of every tap, over the block's channels."""
    k, product, window = sums.k, knobs.product, knobs.product.window
    rows = _row_starts(k, knobs, padded, block.group, tile.top)
    starts = [product.start(k, block.group, column) for column in tile.columns]
    upcoming = _upcoming_weights(k, knobs, block, tile, starts[0])
    with ExitStack() as loops:
        taps = [loops.enter_context(k.loop("tap", 0, n)) if n > 1 else 0 for n in window.kernel]
        tap, offset = flatten(taps, window.kernel), padded.offset(taps, window.dilations)

        def left(row: int, channel: Index) -> Expr:
            return k.load(padded.buffer, rows[row] + offset + channel * padded.pitches[-1])

        def right(vector: int, channel: Index) -> Expr:
            if not knobs.stages_right:
                return product.read_right(k, block.batch, tap, channel, starts[vector], knobs.lanes)
            at = [tile.panel - block.panels[0], tap, channel - block.channels[0]]
            step = flatten(at, [1, window.taps, knobs.block[2]])
            return k.load(panels, step * knobs.width + vector * knobs.lanes, knobs.lanes)

        def prefetch(channel: Index) -> None:
            if upcoming:
                k.prefetch(upcoming[0], product.packed_step(upcoming[1], tap, channel))

        if window.skips_padding and window.is_padded:
            pixels = [unflatten(k, tile.top + row, window.results) for row in range(knobs.rows)]
            nearest, are_inside = zip(*(nearest_pixel(k, window, pixel, taps) for pixel in pixels), strict=True)
            if not knobs.stages_left:  # a row that sees the padding reads some pixel, and its products are dropped
                origin = padded.origin + block.group * (product.depth * padded.pitches[-1])
                rows, offset = [k.let(origin + padded.offset(at, [1] * len(at))) for at in nearest], 0
            loops.enter_context(k.when(reduce(or_, are_inside)))
            loops.enter_context(sums.only_where(are_inside))
        multiply(sums, left, right, block.channels, knobs.unroll, prefetch)


def _finish(sums: Sums, knobs: Knobs, scratch: _Scratch, block: _Block, tile: _Tile) -> None:
    """Adds the earlier depth blocks' partial sums. Writes the result after the last block, else saves the sums."""
    k, product = sums.k, knobs.product
    with ExitStack() as last:
        if knobs.depth_blocks != 1:
            place = (tile.number - block.tiles[0]) * knobs.block[1] + (tile.panel - block.panels[0])
            start = k.let(place * (knobs.rows * knobs.width))
            with k.when(k.index(block.depth_block) > 0):
                sums.add_stored(scratch.partial, start)
            with k.when(k.index(block.depth_block) < knobs.depth_blocks - 1):
                sums.store(scratch.partial, start)
            last.enter_context(k.otherwise())
        corner = (tile.top, tile.columns[0]) if knobs.stores == "tile" else (block.rows[0], block.columns[0])
        places = ((tile.top + row, column) for row in range(knobs.rows) for column in tile.columns)
        for (row, column), total in zip(places, sums, strict=True):
            if knobs.stores == "registers":
                product.result.write(k, [block.batch, row, column + block.group * product.columns], k.let(total))
            else:
                scratch.epilogue.keep(row - corner[0], column - corner[1], total)
        if knobs.stores == "tile":
            spans = (tile.top, tile.top + knobs.rows), (tile.columns[0], tile.columns[-1] + knobs.lanes)
            scratch.epilogue.write(block.batch, block.group, *spans, knobs.rows)


def _row_starts(k: Builder, knobs: Knobs, padded: PaddedTile, group: Index, top: Expr) -> list[Expr]:
    """The offset of each row's first tap in the padded tile."""
    window, origin = knobs.product.window, padded.origin + group * (knobs.product.depth * padded.pitches[-1])

    def start(row: Expr) -> Expr:
        return k.let(origin + padded.offset(unflatten(k, row, window.results), window.strides), "row")

    if len(window.results) > 1 and window.results[-1] % knobs.rows:
        return [start(top + row) for row in range(knobs.rows)]
    first = start(top)
    return [first + row * window.strides[-1] * padded.pitches[-2] for row in range(knobs.rows)]


def _upcoming_weights(k: Builder, knobs: Knobs, block: _Block, tile: _Tile, start: Expr) -> tuple[Buffer, Expr] | None:
    """The upcoming weight panel that this row tile prefetches. None unless the weights are packed and large."""
    product, weights = knobs.product, knobs.product.right.plain
    if not (product.packed and weights and weights.buffer):
        return None
    if product.steps * product.columns * weights.type.itemsize < _PREFETCHED_FROM:
        return None
    width = panel_width(product.columns)
    panel, panels = product.steps * width, ceil_div(knobs.width, width)
    distance = knobs.block[2] * width if knobs.depth_blocks > 1 and knobs.block[1] == 1 else panels * panel
    return weights.buffer, k.let(start + distance + minimum(tile.number - block.tiles[0], panels - 1) * panel, "ahead")


def _part(k: Builder, number: Index, parts: Size, total: Size) -> Span:
    if parts == 1:
        return 0, total
    if isinstance(parts, int) and total % parts == 0:
        first = k.let(number * (total // parts), "first")
        return first, first + total // parts
    return share(k, k.index(number), parts, total)


def _covered(k: Builder, units: Span, size: int, min_size: int, total: Size) -> Span:
    """The range of rows or columns that a range of tiles or panels covers."""
    start, stop = minimum(units[0] * size, total - min_size), minimum(units[1] * size, total)
    return (start, stop) if isinstance(start, int) else (k.let(start), k.let(stop))


def _clamped_start(k: Builder, start: Expr, size: int, total: Size, multiple: int) -> Expr:
    return k.let(minimum(start, total - size) if total % multiple else start)
