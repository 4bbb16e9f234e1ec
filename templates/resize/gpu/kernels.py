"""One launch of a resize on a GPU. Each work-item computes one vector in each of a few rows.

With a tile, the work-group first stores in local memory the rows that the last pass will read. Where rows roll, a
work-item keeps those rows in registers.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import lane_values, minimum, select
from tuner.backends.ir.grammar import Buffer, Expr, Index, Kernel, Type
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.loops import ceil_div, flatten, round_up, unflatten, vector_or_scalars


@dataclass(frozen=True)
class Tiling:
    lanes: int
    rows: int
    group: tuple[int, int]


class Tile(NamedTuple):
    firsts: Buffer  # the first input row of each band
    span: int  # the most rows that a band reads
    length: Index  # of the input


@dataclass(frozen=True)
class Layout:
    name: str
    index_type: Type
    source: Accessor
    result: Writer | Buffer  # the output, or a temporary
    outer: tuple[Index, ...]
    width: Index
    channels: Index
    within_pixel: bool  # no vector spans two pixels
    passes: tuple[tuple[int, Pass], ...]
    tiling: Tiling
    tile: Tile | None
    rolls: bool

    @property
    def length(self) -> Index:
        return self.width * self.channels


class _Column(NamedTuple):
    """Where a vector lies in a row."""

    x: Expr
    lanes: int
    pixel: Expr
    channel: Expr


def kernel(layout: Layout) -> Kernel:
    k = Builder(layout.name, layout.index_type)
    if layout.tile:
        _through_tile(k, layout, layout.tile)
    elif layout.rolls:
        _rolling(k, layout)
    else:
        _direct(k, layout)
    return k.finish()


def _direct(k: Builder, layout: Layout) -> None:
    tiling, rows = layout.tiling, math.prod(layout.outer)
    with k.grid((ceil_div(layout.length, tiling.lanes), ceil_div(rows, tiling.rows)), tiling.group) as (item, band):
        for column in _columns(k, layout, item):
            with k.loop("row", band * tiling.rows, minimum((band + 1) * tiling.rows, rows)) as row:
                at = unflatten(k, row, layout.outer)
                _write(k, layout, at, column, _blend(k, layout, layout.passes, [*at, column.pixel], column))


def _rolling(k: Builder, layout: Layout) -> None:
    tiling, (*earlier, (axis, last)) = layout.tiling, layout.passes
    bands = [ceil_div(n, tiling.rows) if number == axis else n for number, n in enumerate(layout.outer)]
    taps = last.taps
    assert isinstance(taps, int)
    with k.grid((ceil_div(layout.length, tiling.lanes), math.prod(bands)), tiling.group) as (item, item_y):
        band = unflatten(k, item_y, bands)
        top = k.let(band[axis] * tiling.rows, "top")

        def in_row(row: Index) -> list[Index]:
            return [*band[:axis], row, *band[axis + 1 :]]

        def blended(row: Index, column: _Column) -> Expr:
            nearest = row if last.last is None else minimum(row, last.last)
            return _blend(k, layout, earlier, [*in_row(nearest), column.pixel], column)

        for column in _columns(k, layout, item):
            first = k.variable(k.load_index(last.starts, top), "first")
            held = [k.variable(blended(first + tap, column), "held") for tap in range(taps)]
            with k.loop("row", top, minimum(top + tiling.rows, layout.outer[axis])) as row:
                start = k.load_index(last.starts, row)
                overlaps = (start >= first) & (start < first + taps)
                with k.loop("new", select(overlaps, first + taps, start), start + taps) as new:
                    for variable, value in zip(held, [*held[1:], blended(new, column)], strict=True):
                        k.assign(variable, value)
                k.assign(first, start)
                _write(k, layout, in_row(row), column, last.blend_held(k, row, held))


def _through_tile(k: Builder, layout: Layout, tile: Tile) -> None:
    tiling, (across, down), (*earlier, (axis, last)) = layout.tiling, layout.tiling.group, layout.passes
    height, pitch, size = down * tiling.rows, across * tiling.lanes, layout.outer[axis]
    bands = [ceil_div(n, height) if number == axis else n for number, n in enumerate(layout.outer)]
    local_tile = k.allocate("tile", earlier[-1][1].arithmetic.result, tile.span * pitch, "local")
    grid = round_up(ceil_div(layout.length, tiling.lanes), across), math.prod(bands) * down
    with k.grid(grid, tiling.group) as (item, item_y):
        band, local_row = unflatten(k, k.let(item_y // down), bands), k.let(item_y % down, "member")
        first, left = k.load_index(tile.firsts, band[axis]), k.let(item // across * pitch, "left")

        def in_row(row: Index) -> list[Index]:
            return [*band[:axis], row, *band[axis + 1 :]]

        for column in _columns(k, layout, item):
            with k.loop("row", first + local_row, minimum(first + tile.span, tile.length), down) as row:
                value = _blend(k, layout, earlier, [*in_row(row), column.pixel], column)
                k.store(local_tile, (row - first) * pitch + (column.x - left), value)
        if down > 1:  # a work-item reads only its own column
            k.barrier()
        top = k.let(band[axis] * height, "top")
        for column in _columns(k, layout, item):

            def fetch(row: Index, column: _Column = column) -> Expr:
                return k.load(local_tile, (row - first) * pitch + (column.x - left), column.lanes)

            with k.loop("row", top + local_row, minimum(top + height, size), down) as row:
                _write(k, layout, in_row(row), column, last.blend(k, row, column.lanes, fetch))


def _columns(k: Builder, layout: Layout, item: Expr) -> Iterator[_Column]:
    for x, lanes in vector_or_scalars(k, k.let(item * layout.tiling.lanes), layout.length, layout.tiling.lanes):
        element = x if layout.within_pixel else x + lane_values(k.index_type, range(lanes))
        yield _Column(x, lanes, k.let(element // layout.channels, "pixel"), k.let(element % layout.channels, "channel"))


def _write(k: Builder, layout: Layout, row: Sequence[Index], column: _Column, value: Expr) -> None:
    if isinstance(layout.result, Writer):
        layout.result.write(k, [*row, column.x], value)
    else:
        k.store(layout.result, flatten([*row, column.x], [*layout.outer, layout.length]), value)


def _blend(
    k: Builder, layout: Layout, passes: Sequence[tuple[int, Pass]], at: Sequence[Index], column: _Column
) -> Expr:
    """The value at a pixel after these passes. The first pass is the innermost loop."""
    if not passes:
        # Where the row has not been resampled, its lanes are still neighbours.
        x = column.x if at[-1] is column.pixel else at[-1] * layout.channels + column.channel
        return layout.source.read(k, [*at[:-1], x], column.lanes)
    axis, last = passes[-1]
    return last.blend(
        k,
        at[axis],
        column.lanes,
        lambda tap: _blend(k, layout, passes[:-1], [*at[:axis], tap, *at[axis + 1 :]], column),
    )
