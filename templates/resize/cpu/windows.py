"""The horizontal pass on a CPU, in the shapes of `window_shapes.py`.

The host works out where each window starts, what each lane picks and its weight, so the kernel is the same for
every ratio.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, concatenate, convert, count, lane_values, minimum, permute, shuffle
from tuner.backends.ir.grammar import Buffer, Expr, Index, Type, Var
from tuner.backends.runtime.device import Array
from tuner.templates.resize.arithmetic import Arithmetic, Floating
from tuner.templates.resize.cpu.window_shapes import Shape
from tuner.templates.resize.meaning.coordinates import pixel_dtype, row_chunks
from tuner.templates.resize.meaning.taps import Taps
from tuner.templates.resize.passes import Formats
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import ceil_div, repeat

Fetch = Callable[[Index, int], Expr]
"""Loads adjacent elements of a row, given a position and a count."""
Sink = Callable[[int, Index, Expr], None]
"""Stores results, given the row's index, the offset in the tile, and the vector."""

_ZERO_BYTE = 128


class Tiles(NamedTuple):
    firsts: Array  # the first output pixel of each tile
    width: int
    origins: Array  # the input pixel that each tile's row starts at
    channels: int
    element: Type  # the element type of the rows that are read
    length: int  # of those rows
    exact: bool  # nothing may be stored past a tile's end, so the last vector overlaps the previous one


@dataclass(frozen=True)
class Windows:
    arithmetic: Arithmetic
    shape: Shape
    parts: int  # vectors of taps in one iteration
    iterations: Index  # in one tile
    last: Index | None  # where the last iteration stores, if it overlaps the previous one
    steps: Index
    unrolled: bool
    advance: Index
    bases: Buffer | int  # each window's start, or a constant stride between windows
    picks: Buffer | Expr | None  # a constant if every vector uses the same permutation
    weights: Buffer

    @classmethod
    def bind(
        cls,
        formats: Formats,
        arithmetic: Arithmetic,
        shape: Shape,
        parts: int,
        taps: Taps,
        tiles: Tiles,
        binder: Binder,
    ) -> "Windows":
        """Builds the tables and binds them. `taps` must be padded to whole steps."""
        channels, exact = tiles.channels, tiles.exact
        formats.state_needs(arithmetic, binder)
        arithmetic, weights = formats.weigh(arithmetic, taps)
        elements, stride = tiles.width * channels, parts * shape.outputs
        steps, advance = taps.count // shape.depth, shape.depth * channels
        iterations = ceil_div(elements, stride)

        rows = len(tiles.firsts) * iterations
        lookup = shape.picks and picks_by_offset(shape, tiles.element, channels, arithmetic.operand)
        units = weights.view(f"V{shape.depth * weights.itemsize}")  # one output's taps move as a unit
        tables: list[Array] = []
        for chunk in row_chunks(rows, parts * shape.slots):
            made = _table_rows(shape, parts, taps, tiles, chunk, lookup, units)
            tables = tables or [np.empty((rows, *each.shape[1:]), each.dtype) for each in made]
            for table, each in zip(tables, made, strict=True):
                table[chunk.start : chunk.stop] = each
        bases, chosen, ordered = tables[0].reshape(-1), tables[1].reshape(rows * parts, -1), tables[2]

        picks: Buffer | Expr | None = None
        if shape.picks:
            # With an integer ratio every vector has the same picks, so the permute becomes a constant shuffle.
            fixed = np.array_equal(chosen[1:], chosen[:-1])
            picks = lane_values(shape.picks, chosen[0].tolist()) if fixed else binder.table("picks", chosen)
        spacing = int(bases[:2].sum())
        even = bases[0] == 0 and (np.diff(bases) == spacing).all()
        unrolled = formats.unrolls(steps)
        return cls(
            arithmetic,
            shape,
            parts,
            iterations,
            elements - stride if exact and elements % stride else None,
            steps,
            unrolled,
            advance,
            spacing if even else binder.table("bases", bases),
            picks,
            binder.table("weights", ordered.view(weights.dtype)),
        )

    @property
    def overhang(self) -> int:
        """The most elements that are stored past the end of a tile."""
        return self.parts * self.shape.slots * 2

    def resample(self, k: Builder, tile: Index, rows: Sequence[Fetch], sink: Sink) -> None:
        """Resamples a tile of several rows at once, which share the loads from the tables."""
        arithmetic, shape, parts = self.arithmetic, self.shape, range(self.parts)
        with k.loop("x", 0, self.iterations) as x:
            iteration = k.let(tile * self.iterations + x)
            sums = [[arithmetic.begin(k, shape.lanes // arithmetic.step) for _ in parts] for _ in rows]
            if isinstance(arithmetic, Floating) and arithmetic.guarded:
                # A zero weight matters only if its tap is NaN or infinite, and then some sum is NaN.
                self._add_taps(k, replace(arithmetic, guarded=False), iteration, rows, sums, self.unrolled)
                every = [total for row_sums in sums for (total,) in row_sums]
                with k.when(count(reduce(operator.or_, [total.ne(total) for total in every])) > 0):
                    for total in every:
                        k.assign(total, -0.0)
                    self._add_taps(k, arithmetic, iteration, rows, sums, unrolled=False)
            else:
                self._add_taps(k, arithmetic, iteration, rows, sums, self.unrolled)
            position = x * (self.parts * shape.outputs)
            for row, row_sums in enumerate(sums):
                totals = concatenate([arithmetic.total(part_sums) for part_sums in row_sums])
                value = k.let(self._finish(k, k.let(totals)))
                sink(row, position if self.last is None else k.let(minimum(position, self.last)), value)

    def _add_taps(
        self,
        k: Builder,
        arithmetic: Arithmetic,
        iteration: Expr,
        rows: Sequence[Fetch],
        sums: Sequence[Sequence[Sequence[Var]]],
        unrolled: bool,
    ) -> None:
        shape = self.shape
        vectors = [iteration * self.parts + part for part in range(self.parts)]
        bases = [[self._base(k, v * shape.windows + w) for w in range(shape.windows)] for v in vectors]
        picks = [self._picks(k, vector) for vector in vectors]
        for step in repeat(k, "tap", self.steps, unrolled):
            for part in range(self.parts):
                entry = ((iteration * self.steps + step) * self.parts + part) * arithmetic.limbs
                limbs = range(arithmetic.limbs)
                weights = [k.load(self.weights, (entry + limb) * shape.lanes, shape.lanes) for limb in limbs]
                for fetch, row_sums in zip(rows, sums, strict=True):
                    loads = [fetch(base + step * self.advance, shape.window) for base in bases[part]]
                    arithmetic.add(k, row_sums[part], self._taps(loads, picks[part]), weights)

    def _base(self, k: Builder, window: Expr) -> Expr:
        return window * self.bases if isinstance(self.bases, int) else k.load_index(self.bases, window)

    def _picks(self, k: Builder, vector: Expr) -> Expr | None:
        if not isinstance(self.picks, Buffer):
            return self.picks
        units = self.shape.lanes * self.arithmetic.operand.itemsize // self.picks.type.itemsize
        return k.load(self.picks, vector * units, units)

    def _taps(self, loads: Sequence[Expr], picks: Expr | None) -> Expr:
        element, operand = loads[0].type.scalar, self.arithmetic.operand
        if picks is None:
            return self.arithmetic.prepare(concatenate(loads))
        table = bitcast(concatenate(loads), picks.type.scalar)
        if table.type.lanes < picks.type.lanes:
            table = concatenate([table] * (picks.type.lanes // table.type.lanes))
        picked = permute(table, picks)
        if element.bits == operand.bits:
            return self.arithmetic.prepare(bitcast(picked, element))
        # The shuffle has already widened each element with zeros.
        wide = bitcast(picked, Type("i", operand.bits))
        if element.kind == "u":
            return convert(wide, operand)
        return self.arithmetic.prepare(bitcast(convert(wide, element.unsigned), element))

    def _finish(self, k: Builder, totals: Expr) -> Expr:
        shape = self.shape
        while totals.type.lanes > self.parts * shape.slots:
            even, odd = (shuffle([totals], range(first, totals.type.lanes, 2)) for first in (0, 1))
            totals = k.let(even + odd)
        result = self.arithmetic.finish(k, totals)
        if shape.outputs == shape.slots:
            return result
        lanes, slots_per_window = result.type.lanes, shape.slots // shape.windows
        return shuffle([result], sorted(range(lanes), key=lambda lane: lane % slots_per_window >= shape.live))


def _table_rows(
    shape: Shape, parts: int, taps: Taps, tiles: Tiles, rows: range, lookup: Array | None, weights: Array
) -> tuple[Array, Array, Array]:
    """Computes the bases, picks and weights for a range of iterations, numbered across all tiles."""
    channels, slots_per_window = tiles.channels, shape.slots // shape.windows
    elements, stride = tiles.width * channels, parts * shape.outputs
    tile, iteration = np.divmod(np.arange(rows.start, rows.stop)[:, None], ceil_div(elements, stride))
    slot = np.arange(parts * shape.slots)
    if shape.outputs < shape.slots:  # spare lanes repeat their neighbour, and so stay inside its window
        slot = slot // slots_per_window * shape.live + np.minimum(slot % slots_per_window, shape.live - 1)
    start = np.minimum(iteration * stride, elements - stride) if tiles.exact else iteration * stride
    column, channel = np.divmod(np.minimum(start + slot, elements - 1), channels)
    pixel = tiles.firsts[tile] + column
    first = (taps.starts[pixel] - tiles.origins[tile]) * channels + channel
    if lookup is None:
        bases = first if shape.window > 1 else first[..., None] + np.arange(shape.depth) * channels
        picks = np.empty((len(rows), 0))
    else:
        # A window at the end of the row starts early, so that its last step still lies inside.
        first = first.reshape(-1, slots_per_window)
        last = tiles.length - shape.window - (taps.count - shape.depth) * channels
        bases = np.minimum(np.minimum.reduce(first.T.copy()), last)
        picks = lookup.take(first - bases[:, None], axis=0).reshape(len(rows), -1)
    # Within an iteration, weights are ordered by step, part, limb and lane.
    ordered = weights.take(pixel.reshape(-1, parts, shape.slots), 0).transpose(0, 4, 1, 3, 2)
    return bases.reshape(len(rows), -1).astype(pixel_dtype(tiles.length)), picks, ordered


def picks_by_offset(shape: Shape, element: Type, channels: int, operand: Type) -> Array:
    """For each offset in a window, the picks of an output whose first tap is at that offset."""
    assert shape.picks
    unit = shape.picks.itemsize
    offsets = np.arange(shape.window)[:, None, None] + np.arange(shape.depth)[:, None] * channels
    within = np.arange(operand.itemsize // unit)
    picks = np.where(within < element.itemsize // unit, offsets * (element.itemsize // unit) + within, _ZERO_BYTE)
    return picks.astype(shape.picks.dtype)
