"""The horizontal pass on a CPU, where each lane of a vector needs other taps.

A vector of taps is put together from one or more loads of neighbouring elements, its windows:

    block    each 16-byte block of the vector has a window of 16 bytes, and a byte shuffle picks from it
    shared   all blocks pick from one such window: for enlarging
    vector   one window as wide as the vector, and a permute of 32-bit words
    double   the same from a window twice as wide: for shrinking by up to two
    gather   a load for each lane, which works for anything
    dotN     a window holds N taps of one output, and lanes are added up at the end: for one channel

Where a window cannot feed every lane, the spare lanes are computed and dropped. The host works out where
each window starts, what each lane picks and its weight, so the kernel is the same for every ratio.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tuner.backends.builder import Builder
from tuner.backends.device import Array
from tuner.backends.expressions import BLOCK_BYTES, bitcast, concatenate, convert, permute, shuffle
from tuner.backends.ir import U8, U32, Buffer, Expr, Index, Type
from tuner.templates.loops import ceil_div, repeat
from tuner.templates.resize.arithmetic import Arithmetic
from tuner.templates.resize.passes import Formats
from tuner.templates.resize.taps import Taps
from tuner.templates.schedule import Binder

Method = Literal["block", "shared", "vector", "double", "gather", "dot2", "dot4", "dot8", "dot16"]
Fetch = Callable[[Index, int], Expr]
"""Loads so many neighbouring elements of a row."""

_ZERO_BYTE = 128


class Shape(NamedTuple):
    """How a vector of taps is put together."""

    lanes: int  # taps in it
    windows: int
    window: int  # elements in each
    depth: int  # taps of one output
    live: int  # outputs of one window that are kept
    picks: Type | None  # the unit of the permute, if there is one

    @property
    def slots(self) -> int:
        """Outputs that the vector has room for."""
        return self.lanes // self.depth

    @property
    def outputs(self) -> int:
        return self.slots if self.picks is None else self.live * self.windows

    def cost(self, taps: int) -> float:
        """Roughly, instructions for each output element."""
        permutes = 0 if self.picks is None else 4 if self.window > self.lanes and self.picks == U32 else 1
        return (
            ceil_div(taps, self.depth) * (1.5 * self.windows + permutes + 2) + self.windows + 1
        ) / self.outputs


class Reach:
    """How far apart the taps of neighbouring outputs lie."""

    def __init__(self, taps: Taps, channels: int) -> None:
        self.channels = channels
        self._travelled = np.concatenate([[0], np.abs(taps.starts[1:] - taps.starts[:-1]).cumsum()])
        self._jumps = {0: 0}

    def span(self, outputs: int, depth: int) -> int:
        """The most elements that one step reads, for so many outputs that start at a multiple of that."""
        channels = self.channels
        if channels % outputs == 0:
            return outputs + (depth - 1) * channels
        pixels = outputs // channels - 1 if outputs % channels == 0 else ceil_div(outputs - 1, channels)
        pixels = min(pixels, len(self._travelled) - 1)
        if pixels not in self._jumps:
            self._jumps[pixels] = int((self._travelled[pixels:] - self._travelled[:-pixels]).max())
        return (self._jumps[pixels] + depth) * channels


def shape_for(
    method: Method, held: Type, arithmetic: Arithmetic, vector_bytes: int, reach: Reach
) -> Shape | None:
    """None if the method cannot resample a row of `held` elements."""
    operand, step = arithmetic.operand, arithmetic.step
    lanes = vector_bytes // operand.itemsize
    if method == "gather":
        return Shape(lanes, lanes, 1, step, 1, None)
    if method.startswith("dot"):
        depth = int(method[3:])
        possible = reach.channels == 1 and arithmetic.limbs and depth <= lanes
        return Shape(lanes, lanes // depth, depth, depth, 1, None) if possible else None
    if method != "block" and vector_bytes == BLOCK_BYTES:
        return None
    if method in ("block", "shared"):
        windows = vector_bytes // BLOCK_BYTES if method == "block" else 1
        window, picks = BLOCK_BYTES // held.itemsize, U8
    elif held == operand and held.bits >= 32:
        windows, window, picks = 1, lanes * (2 if method == "double" else 1), U32
    else:
        return None
    room = lanes // step // windows
    whole_pixels = room - room % reach.channels
    for live in (room, whole_pixels, room * 3 // 4, whole_pixels - reach.channels, room // 2, reach.channels):
        if room / 4 < live <= room and reach.span(live, step) <= window:
            return Shape(lanes, windows, window, step, live, picks)
    return None


def row_needed(shape: Shape, taps: Taps, channels: int) -> int:
    """The elements that a row must have for every window to lie inside it."""
    steps = ceil_div(taps.count, shape.depth)
    return max(steps * shape.depth * channels, shape.window + (steps - 1) * shape.depth * channels)


@dataclass(frozen=True)
class Windows:
    arithmetic: Arithmetic
    shape: Shape
    parts: int  # vectors of taps in one iteration
    iterations: Index  # in one tile
    steps: Index
    unrolled: bool
    advance: Index
    bases: Buffer
    picks: Buffer | None
    weights: Buffer

    @classmethod
    def bind(
        cls,
        formats: Formats,
        arithmetic: Arithmetic,
        shape: Shape,
        parts: int,
        taps: Taps,
        channels: int,
        pixels: Array,
        origins: Array,
        row: tuple[Type, int],
        binder: Binder,
    ) -> "Windows":
        """`pixels` are each tile's output pixels, and `origins` the input pixel that its row starts at.

        `row` is the type and the length of the rows that are read. `taps` must be padded to whole steps.
        """
        held, length = row
        arithmetic, weights = formats.weigh(arithmetic, taps, binder)
        tiles, elements = len(pixels), pixels.shape[1] * channels
        steps, advance = taps.count // shape.depth, shape.depth * channels
        iterations = ceil_div(elements, parts * shape.outputs)

        # Spare lanes repeat their neighbour, and so stay inside its window.
        slot, room = np.arange(iterations * parts * shape.slots), shape.slots // shape.windows
        if shape.outputs < shape.slots:
            slot = slot // room * shape.live + np.minimum(slot % room, shape.live - 1)
        column, channel = np.divmod(np.minimum(slot, elements - 1), channels)
        pixel = pixels[:, column]
        first = (taps.starts[pixel] - origins[:, None]) * channels + channel

        picks = None
        if shape.picks is None:
            bases = first if shape.window > 1 else first[..., None] + np.arange(shape.depth) * channels
        else:
            # A window at the end of the row starts early, so that its last step still lies inside.
            first = first.reshape(-1, room)
            bases = np.minimum(
                np.minimum.reduce(first.T.copy()), length - shape.window - (steps - 1) * advance
            )
            lookup = _picks_by_place(shape, held, arithmetic.operand, channels)
            picks = binder.table("picks", lookup.take(first - bases[:, None], axis=0))

        # By tile and iteration, then step, part, limb and lane. One output's taps move as a unit.
        units = weights.view(f"V{shape.depth * weights.itemsize}").take(
            pixel.reshape(-1, parts, shape.slots), 0
        )
        ordered = np.ascontiguousarray(units.transpose(0, 4, 1, 3, 2)).view(weights.dtype)
        assert len(ordered) == tiles * iterations
        unrolled = formats.unrolls(steps)
        return cls(
            arithmetic,
            shape,
            parts,
            binder.size(iterations),
            steps if unrolled else binder.size(steps),
            unrolled,
            advance if channels <= 4 else binder.size(advance),
            binder.table("bases", bases.astype(np.int32 if length < 1 << 31 else np.int64)),
            picks,
            binder.table("weights", ordered),
        )

    @property
    def overhang(self) -> int:
        """The most elements that are stored past the end of a tile."""
        return self.parts * self.shape.slots * 2

    def resample(
        self, k: Builder, tile: Index, rows: Sequence[Fetch], store: Callable[[int, Index, Expr], None]
    ) -> None:
        """Resamples a tile of several rows at once, which share the loads from the tables."""
        arithmetic, shape, parts = self.arithmetic, self.shape, range(self.parts)
        with k.loop("x", 0, self.iterations) as x:
            iteration = k.let(tile * self.iterations + x)
            vector = [iteration * self.parts + part for part in parts]
            bases = [
                [k.load_index(self.bases, v * shape.windows + w) for w in range(shape.windows)]
                for v in vector
            ]
            picks = [self._picks(k, v) for v in vector]
            sums = [[arithmetic.begin(k, shape.lanes // arithmetic.step) for _ in parts] for _ in rows]
            for step in repeat(k, "tap", self.steps, self.unrolled):
                for part in parts:
                    entry = ((iteration * self.steps + step) * self.parts + part) * arithmetic.limbs
                    weights = [
                        k.load(self.weights, (entry + limb) * shape.lanes, shape.lanes)
                        for limb in range(arithmetic.limbs)
                    ]
                    for fetch, row_sums in zip(rows, sums, strict=True):
                        loads = [fetch(base + step * self.advance, shape.window) for base in bases[part]]
                        arithmetic.add(k, row_sums[part], self._taps(loads, picks[part]), weights)
            for row, row_sums in enumerate(sums):
                totals = concatenate([arithmetic.total(part_sums) for part_sums in row_sums])
                store(row, x * (self.parts * shape.outputs), self._finish(k, k.let(totals)))

    def _picks(self, k: Builder, vector: Expr) -> Expr | None:
        if self.picks is None:
            return None
        units = self.shape.lanes * self.arithmetic.operand.itemsize // self.picks.type.itemsize
        return k.load(self.picks, vector * units, units)

    def _taps(self, loads: Sequence[Expr], picks: Expr | None) -> Expr:
        held, operand = loads[0].type.scalar, self.arithmetic.operand
        if picks is None:
            return self.arithmetic.prepare(concatenate(loads))
        table = bitcast(concatenate(loads), picks.type.scalar)
        if table.type.lanes < picks.type.lanes:
            table = concatenate([table] * (picks.type.lanes // table.type.lanes))
        picked = permute(table, picks)
        if held.bits == operand.bits:
            return self.arithmetic.prepare(bitcast(picked, held))
        # The shuffle has already widened each element with zeros.
        wide = bitcast(picked, Type("i", operand.bits))
        if held.kind == "u":
            return convert(wide, operand)
        return self.arithmetic.prepare(bitcast(convert(wide, held.unsigned), held))

    def _finish(self, k: Builder, totals: Expr) -> Expr:
        shape = self.shape
        while totals.type.lanes > self.parts * shape.slots:
            even, odd = (shuffle([totals], range(first, totals.type.lanes, 2)) for first in (0, 1))
            totals = k.let(even + odd)
        result = self.arithmetic.finish(k, totals)
        if shape.outputs == shape.slots:
            return result
        lanes, room = result.type.lanes, shape.slots // shape.windows
        return shuffle([result], sorted(range(lanes), key=lambda lane: lane % room >= shape.live))


def _picks_by_place(shape: Shape, held: Type, operand: Type, channels: int) -> Array:
    """For each place in a window, the picks of an output whose first tap is there."""
    assert shape.picks
    unit = shape.picks.itemsize
    places = np.arange(shape.window)[:, None, None] + np.arange(shape.depth)[:, None] * channels
    within = np.arange(operand.itemsize // unit)
    picks = np.where(within < held.itemsize // unit, places * (held.itemsize // unit) + within, _ZERO_BYTE)
    return picks.astype(shape.picks.dtype)
