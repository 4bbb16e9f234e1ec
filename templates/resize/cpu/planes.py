"""Resizes many small planes, whose rows are too short for the loop nest of `rows.py`.

A vector holds neighbouring results of a plane, across the ends of its rows. Where their taps lie is the same in every
plane, so a first launch works that out, and it stays in registers over a block of planes:

for each block of planes, for each vector of a plane:
    for each plane of the block, for each row of taps: load a few windows of the input, and permute each tap out of them

A vector whose taps fit no such windows gathers them.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, minimum, permute, select
from tuner.backends.ir.grammar import F32, I32, U32, Buffer, Expr, Index, type_of
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.resize.family import ResizeAlgorithm
from tuner.templates.resize.open_tables import TableKernel
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div
from tuner.templates.scheduling.space import Pick

_MOST_TAPS = 4
_MOST_PIXELS = 1 << 16
LEAST_PLANES = 8
WIDEST = 96
"""Longer rows suit the general algorithm. With more taps that gains sooner, since it resamples each input row once."""


@dataclass(frozen=True)
class Knobs:
    lanes: int
    window: int  # elements
    windows: tuple[int, ...]  # the numbers of windows that have code of their own
    planes: int  # in a block
    grid: Grid


class _Tables(NamedTuple):
    """By vector."""

    counts: Buffer  # of its windows
    bases: Buffer  # where each starts
    picks: Buffer  # each lane's first tap, among the windows laid end to end
    offsets: Buffer  # the same in the plane
    weights: Buffer  # by tap, down and then across


class SmallPlanes(ResizeAlgorithm[Knobs]):
    name = "small_planes"

    @cached_property
    def _groups(self) -> list[Sequence[int]]:
        planes, down, across, _ = self.dimensions
        return [planes.loops, down.loops + across.loops]

    @cached_property
    def _source(self) -> Accessor:
        return Accessor.bind(self.before, self._groups)

    @cached_property
    def _result(self) -> Writer:
        return Writer.bind(self.after, self.outputs, self._groups)

    @property
    def _pixels(self) -> Any:
        """In a plane of the result."""
        return self.table(1).size * self.table(2).size

    @property
    def _room(self) -> Any:
        """The elements of a plane that the first row of taps may lie in."""
        return (self.table(1).length - self.table(1).count + 1) * self.table(2).length

    @property
    def _weights(self) -> list[int]:
        """The number that a pixel has down, and across."""
        return [self.taps(d).count * (self.op.mode != "nearest") for d in (1, 2)]

    def applies(self) -> bool:
        if self.device.groups or self.sizing.relaxed or self.sizing.relaxes_all or self.output_map.border:
            return False
        if [bool(d.taps) for d in self.dimensions] != [False, True, True, False] or self.channels != 1:
            return False
        if type_of(self.dtype).bits != 32 or self.formats.arithmetic(False, True, True).operand != type_of(self.dtype):
            return False
        down, across, plain, lanes = self.taps(1), self.taps(2), self._source.plain, self.device.vector_bytes // 4
        if not all(isinstance(n := taps.count, int) and n <= _MOST_TAPS for taps in self.tables.values()):
            return False
        is_small = max(down.length * across.length, down.size * across.size) <= _MOST_PIXELS
        fills = (
            min(self.typical(self._pixels), self.sizing.lengths[self._room]) >= lanes and across.length >= across.count
        )
        is_dense = bool(plain and plain.axes[-1] == ((None, 1),)) and self._result.is_contiguous(-1)
        return is_small and fills and is_dense and lanes >= 8

    def is_preferred(self) -> bool:
        size, _, count = self.taps(2)
        if self.device.vector_bytes > 32:
            widest = WIDEST // (3 if count > 2 else 1)
        else:  # with open lengths, the general algorithm is slow on short rows
            widest = 0 if count > 2 else WIDEST if self.workload.dims else 32 // count
        return self.typical(self.dimensions[0].size) >= LEAST_PLANES and size <= widest

    def knobs(self, pick: Pick) -> Knobs:
        lanes, (size, length, _), planes = self.device.vector_bytes // 4, self.taps(2), self.dimensions[0].size
        # AVX-512 permutes from two registers at once.
        fits = self.sizing.lengths[self._room] >= 2 * lanes
        doubles = pick("double_windows", (False, True), size < length, lambda d: not d or (lanes == 16 and fits))
        most = pick("most_windows", (2, 3, 4, 6), 3 if size >= length else 4 if doubles else 6)
        block = pick("block_planes", (2, 4, 8, 16, 64), lanes, lambda n: n == 2 or n < 2 * self.typical(planes))
        grid = pick_grid(
            pick, self.device, ceil_div(planes, block), ceil_div(self._pixels, lanes), self.workload.nbytes
        )
        return Knobs(lanes, lanes << doubles, tuple(n for n in (1, 2, 3, 4, 6) if n <= most), block, grid)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        down, across = self.taps(1), self.taps(2)
        windows = 1 + knobs.lanes * across.length / across.size / knobs.window
        return LoopFeatures(
            operations=self.elements
            / knobs.lanes
            * (down.count * (across.count * (windows + 1) + windows) + 16 / knobs.planes),
            vector_bytes=4 * knobs.lanes,
            inner_iterations=knobs.planes,
            tasks=self.typical(knobs.grid.tasks),
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, k, lanes = self.binder(), Builder(self.workload.symbol), knobs.lanes
        passes = [
            Pass.bind(self.formats, self.formats.arithmetic(False, True, True), self.table(d), binder) for d in (1, 2)
        ]
        tables, (down, across) = self._tables(knobs, passes, binder), (self.table(d) for d in (1, 2))
        margins = [self._pixels - lanes, self._room - knobs.window, across.length - across.count]
        margins += [_MOST_PIXELS - n for n in (self._pixels, down.length * across.length)]
        for margin in margins:  # one key stands for all, so that the next variant is the general algorithm
            binder.need_margin(self.workload.nbytes, margin)
        with knobs.grid.items(k) as (block, vector), ExitStack() as cases:
            taps = self._weights
            weights = [k.load(tables.weights, (vector * sum(taps) + n) * lanes, lanes) for n in range(sum(taps))]
            by_axis = [weights[: taps[0]], weights[taps[0] :]]
            planes = partial(
                self._planes, k, knobs, passes, by_axis, block, k.let(minimum(vector * lanes, self._pixels - lanes))
            )
            count, picks = k.load(tables.counts, vector), k.load(tables.picks, vector * lanes, lanes)
            for windows in knobs.windows:
                with k.when(count <= windows):
                    bases = [k.load_index(tables.bases, vector * knobs.windows[-1] + n) for n in range(windows)]
                    planes(partial(self._permuted, k, knobs, bases, picks))
                cases.enter_context(k.otherwise())
            offsets = k.let(k.load_index(tables.offsets, vector * lanes, lanes))
            planes(lambda plane, row: lambda tap: self._source.read(k, [plane, offsets + (row + tap)], lanes))
        return self.finish(binder, [k.finish()])

    def _planes(
        self,
        k: Builder,
        knobs: Knobs,
        passes: Sequence[Pass],
        weights: Sequence[Sequence[Expr]],
        block: Expr,
        place: Expr,
        taps_of: Callable[[Expr, Index], Callable[[int], Expr]],
    ) -> None:
        """`taps_of` takes a plane and the offset of a row of taps, and returns a function that reads a tap of it."""

        def blend(axis: int, tap_at: Callable[[int], Expr]) -> Expr:
            arithmetic = passes[axis].arithmetic
            sums = arithmetic.begin(k, knobs.lanes)
            for tap in range(self.table(axis + 1).count):
                arithmetic.add(k, sums, tap_at(tap), weights[axis][tap : tap + 1])
            return k.let(arithmetic.total(sums))

        with k.loop(
            "plane", block * knobs.planes, minimum((block + 1) * knobs.planes, self.dimensions[0].size)
        ) as plane:
            value = blend(0, lambda row: blend(1, taps_of(plane, row * self.table(2).length)))
            self._result.write(k, [plane, place], value)

    def _permuted(
        self, k: Builder, knobs: Knobs, bases: Sequence[Expr], picks: Expr, plane: Expr, row: Index
    ) -> Callable[[int], Expr]:
        windows = [k.let(bitcast(self._source.read(k, [plane, base + row], knobs.window), U32)) for base in bases]

        def tap_at(tap: int) -> Expr:
            within = k.let((picks & knobs.window - 1) + tap & knobs.window - 1)
            value = permute(windows[0], within)
            for number, window in enumerate(windows[1:], 1):
                value = select(picks >= number * knobs.window, permute(window, within), value)
            return k.let(bitcast(value, type_of(self.dtype)))

        return tap_at

    def _tables(self, knobs: Knobs, passes: Sequence[Pass], binder: Binder) -> _Tables:
        """Each window starts at the first tap that no earlier one holds."""
        kernel, lanes, most = TableKernel("windows_kernel", binder, self.device), knobs.lanes, knobs.windows[-1]
        k, vectors, taps = (
            kernel.k,
            ceil_div(self._pixels, lanes),
            self._weights,
        )
        entries = [(I32, 1), (I32, most), (U32, lanes), (I32, lanes), (F32, lanes * max(sum(taps), 1))]
        pairs = [kernel.new(name, of, vectors * n) for name, (of, n) in zip(_Tables._fields, entries, strict=True)]
        own, (_, width, _), beyond = _Tables(*(each for _, each in pairs)), self.dimensions[1:], most * knobs.window
        with kernel.share(vectors, vectors * lanes) as span, k.loop("vector", *span) as vector:
            first = k.let(vector * lanes)
            with k.loop("lane", 0, lanes) as lane:
                pixel = k.let(minimum(first, self._pixels - lanes) + lane)
                at = [k.let(pixel // width.size), k.let(pixel % width.size)]
                y, x = (k.load_index(kernel.own(each.starts), n) for each, n in zip(passes, at, strict=True))
                k.store(own.offsets, first + lane, convert(y * width.length + x, I32))
                k.store(own.picks, first + lane, convert(k.index(beyond), U32))
                for number, (axis, tap) in enumerate((d, n) for d in (0, 1) for n in range(taps[d])):
                    weight = k.load(kernel.own(passes[axis].weights), at[axis] * taps[axis] + tap)
                    k.store(own.weights, (vector * sum(taps) + number) * lanes + lane, weight)
            with k.loop("window", 0, most + 1) as window:
                lowest = k.variable(self._room, "lowest")
                with k.loop("lane", first, first + lanes) as lane, k.when(k.load(own.picks, lane).eq(beyond)):
                    k.assign(lowest, minimum(lowest, k.load_index(own.offsets, lane)))
                with k.when(lowest < self._room):
                    k.store(own.counts, vector, convert(window + 1, I32))
                with k.when(window < most):
                    base = k.let(minimum(lowest, self._room - knobs.window))
                    k.store(own.bases, vector * most + window, convert(base, I32))
                    with k.loop("lane", first, first + lanes) as lane:
                        within = k.let(k.load_index(own.offsets, lane) - base)
                        with k.when(
                            k.load(own.picks, lane).eq(beyond) & (within <= knobs.window - self.table(2).count)
                        ):
                            k.store(own.picks, lane, convert(window * knobs.window + within, U32))
        return _Tables(*(each for each, _ in pairs))
