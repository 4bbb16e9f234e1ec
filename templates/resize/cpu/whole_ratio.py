"""Shrinks by a whole number. Every pixel of a row then has the same weights, so taps are fixed shuffles.

for each output row, for each block of its pixels:
    load the block's part of each input row, and blend those in registers
    for each tap: shuffle, and add
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from operator import add
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, concatenate, convert, narrow, shuffle
from tuner.backends.ir.grammar import I16, U8, U16, Const, Expr, Index, type_of
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.resize.arithmetic import Floating
from tuner.templates.resize.family import BorderedResize
from tuner.templates.resize.meaning.coordinates import row_chunks
from tuner.templates.resize.meaning.taps import Taps
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.knobs import Stores, pick_stores, pick_tasks, prefetch_output
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import counted, share, vectors
from tuner.templates.scheduling.space import Pick

_MOST_RATIO = 4
_MOST_CHANNELS = 4
_MOST_TAPS = 5
_MOST_EDGE = 2
_BITS = 4
"""Bytes are summed exactly in 16 bits if each axis's weights are multiples of one over 2 to this power."""
_MOST_EXACT = 1 << 20
"""On an axis up to this long, a library's float32 positions are exact."""


class Period(NamedTuple):
    """Output pixel i is the sum over t of weights[t] * input[ratio * i + offset + t], but near the two ends."""

    ratio: int
    offset: int
    weights: tuple[float, ...]
    edges: tuple[int, int]  # the pixels at the start and at the end that differ

    @classmethod
    def of(cls, taps: Taps) -> "Period | None":
        if taps.size < 4 * _MOST_EDGE or taps.count > _MOST_TAPS:
            return None
        middle = taps.size // 2
        ratio, weights = int(taps.starts[middle + 1] - taps.starts[middle]), taps.weights[middle]
        offset, others = int(taps.starts[middle]) - ratio * middle, list[int]()
        for chunk in row_chunks(taps.size, taps.count):
            part, pixels = slice(chunk.start, chunk.stop), np.arange(chunk.start, chunk.stop)
            differs = (taps.starts[part] != ratio * pixels + offset) | (taps.weights[part] != weights).any(1)
            others += pixels[differs][: 2 * _MOST_EDGE + 1].tolist()
            if not 1 < ratio <= _MOST_RATIO or any(_MOST_EDGE <= n < taps.size - _MOST_EDGE for n in others):
                return None
        first = max((n + 1 for n in others if n < middle), default=0)
        last = max((taps.size - n for n in others if n > middle), default=0)
        return cls(ratio, offset, tuple(weights.tolist()), (first, last))

    @property
    def bits(self) -> int | None:
        """The fewest fractional bits that hold the weights, if they are small, whole and the same for all pixels."""
        exact = (n for n in range(_BITS + 1) if all(w >= 0 and w * 2**n % 1 == 0 for w in self.weights))
        return None if any(self.edges) else next(exact, None)


@dataclass(frozen=True)
class Knobs:
    lanes: int  # in a vector of sums
    pixels: int  # in a block
    stores: Stores
    prefetches: bool
    tasks: Any


class WholeRatio(BorderedResize[Knobs]):
    name = "whole_ratio"

    def _period(self, dimension: int) -> Period | None:
        if isinstance(taps := self.table(dimension), Taps):
            return Period.of(taps)
        if self.sizing.cases or not (
            taps.has_exact_starts and all(isinstance(n, int) for n in (*taps.line, *taps.slope))
        ):
            return None
        if any(min(self.sizing.lengths.of((each.size, each.length))) < 1 for each in self.tables.values()):
            return None
        period = Period.of(self._typical_tables[self.dimensions[dimension].axis])
        return period if period and not any(period.edges) else None

    @cached_property
    def _typical_tables(self) -> dict[int, Taps]:
        lengths = self.sizing.lengths
        return self.op.with_sizes(lengths.__getitem__).tables(lengths.of(self.input_shape), self.dtype)

    @cached_property
    def _down(self) -> list[int]:
        """The resized dimensions outside the row."""
        return [d for d, dimension in enumerate(self.dimensions[:-2]) if dimension.taps]

    @cached_property
    def _periods(self) -> list[Period | None]:
        return [self._period(d) for d in (-2, *self._down)]

    @property
    def _sums_bytes(self) -> bool:
        return self.dtype == "uint8" and self.op.mode != "nearest"

    def applies(self) -> bool:
        is_narrow = isinstance(self.channels, int) and self.channels <= _MOST_CHANNELS
        if self.device.groups or self.sizing.relaxed or self.sizing.relaxes_all or not is_narrow or len(self._down) > 1:
            return False
        if self.op.rounds_each_pass(self.dtype) or not (
            self.op.mode == "nearest" or self.dtype in ("uint8", "float32")
        ):
            return False
        if not all(isinstance(n := taps.count, int) and n <= _MOST_TAPS for taps in self.tables.values()):
            return False
        if not (period := self._periods[0]) or self.taps(-2).size - sum(period.edges) < self._block(self._lanes):
            return False
        return not self._sums_bytes or all(each and each.bits is not None for each in self._periods)

    def is_preferred(self) -> bool:
        return self.elements >= 2 * self.device.threads * self.taps(-2).size * self.typical(self.channels)

    @property
    def _lanes(self) -> int:
        return self.device.vector_bytes // (type_of(self.dtype).itemsize * (1 + self._sums_bytes))

    def _block(self, lanes: int) -> int:
        """The fewest pixels that fill whole vectors of the result."""
        return math.lcm(lanes * (1 + self._sums_bytes), self.channels) // int(self.channels)

    def knobs(self, pick: Pick) -> Knobs:
        lanes = pick("lanes", (2, 4, 8, 16, 32, 64), self._lanes, lambda n: self._lanes // 2 <= n <= self._lanes)
        row, itemsize = self.dimensions[-2].size * self.channels, self.output.type.itemsize
        stores = pick_stores(pick, self, row * itemsize, lanes * itemsize)
        uncached = self.bytes_moved > self.device.threads * self.device.cache_bytes[1]
        prefetches = pick("prefetch_rows", (False, True), uncached, lambda p: bool(self._down) or not p)
        tasks = pick_tasks(pick, self.device, self.workload.nbytes, math.prod(d.size for d in self.dimensions[:-2]))
        return Knobs(lanes, self._block(lanes), stores, prefetches, tasks)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        across = self.taps(-2)
        loads = across.length / across.size * math.prod(self.taps(d).count for d in self._down)
        return LoopFeatures(
            operations=self.elements / knobs.lanes * (2 * loads + 3 * across.count + 2),
            vector_bytes=knobs.lanes * self.output.type.itemsize,
            inner_iterations=across.size / knobs.pixels,
            tasks=knobs.tasks,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, (*outer, across, _), channels = self.binder(), self.dimensions, self.channels
        k, period, groups = Builder(self.workload.symbol), self._periods[0], [d.loops for d in outer]
        assert period
        self._state_needs(knobs, binder)
        groups.append(across.loops + self.dimensions[-1].loops)
        source, result = Accessor.bind(self.before, groups), Writer.bind(self.after, self.outputs, groups)
        downs = [] if self._sums_bytes else [self._pass(d, binder) for d in self._down]
        edges = self._pass(len(outer), binder) if any(period.edges) else None
        extents, end = [d.size for d in outer], across.size - period.edges[1]
        with k.parallel(knobs.tasks) as task:
            for at in counted(k, *share(k, task, knobs.tasks, math.prod(extents)), extents):
                fetch = partial(self._blended, k, knobs, source, downs, at)
                for x in vectors(k, period.edges[0], k.index(end), knobs.pixels):
                    values = self._block_of(
                        k, knobs, period, fetch, k.let((x * period.ratio + period.offset) * channels)
                    )
                    for number, value in enumerate(values):
                        self._write(k, knobs, result, [*at, x * channels + number * value.type.lanes], value)
                for start, stop in ((0, period.edges[0]), (end, across.size)) if edges else ():
                    assert edges
                    with k.loop("x", start, stop) as x, k.loop("channel", 0, channels) as channel:
                        value = edges.blend(k, x, 1, partial(_of_channel, fetch, channels, channel))
                        result.write(k, [*at, x * channels + channel], value)
        return self.finish(binder, [k.finish(), *self.border_kernels(binder)])

    def _state_needs(self, knobs: Knobs, binder: Binder) -> None:
        """One key stands for all of them, so that the next variant is the general algorithm."""
        key = self.workload.nbytes
        binder.need_margin(key, self.dimensions[-2].size - knobs.pixels)
        for d, period in zip((-2, *self._down), self._periods, strict=True):
            if period and not isinstance(taps := self.table(d), Taps):
                last = period.ratio * (taps.size - 1) + period.offset + len(period.weights)
                for margin in (taps.length - last, _MOST_EXACT - taps.length):
                    binder.need_margin(key, margin)

    def _pass(self, d: int, binder: Binder) -> Pass:
        arithmetic = self.formats.arithmetic(False, True, True)
        return Pass.bind(self.formats, arithmetic, self.table(d), binder, self.device.vector_bytes)

    def _blended(
        self,
        k: Builder,
        knobs: Knobs,
        source: Accessor,
        downs: Sequence[Pass],
        at: Sequence[Index],
        x: Index,
        lanes: int,
    ) -> Expr:
        """Elements of the input's width, after the pass across rows. Bytes become whole sums of 16 bits."""
        if not self._down:
            return k.let(convert(source.read(k, [*at, x], lanes), U16 if self._sums_bytes else type_of(self.dtype)))
        (d,), plain, (size, length, _) = self._down, source.plain, self.taps(self._down[0])

        def row(y: Index) -> Expr:
            if knobs.prefetches and plain and plain.buffer:  # what the next output row reads
                k.prefetch(plain.buffer, plain.position([*at[:d], y + max(1, round(length / size)), *at[d + 1 :], x]))
            return source.read(k, [*at[:d], y, *at[d + 1 :], x], lanes)

        if downs:
            return downs[0].blend(k, at[d], lanes, row)
        period = self._periods[1]
        assert period
        return _whole_sum(k, period, lambda tap: convert(row(at[d] * period.ratio + (period.offset + tap)), U16))

    def _block_of(
        self, k: Builder, knobs: Knobs, period: Period, fetch: Callable[[Index, int], Expr], start: Expr
    ) -> list[Expr]:
        """A block's results, as vectors. Its first tap is at `start`."""
        lanes, channels, loaded = knobs.lanes, self.channels, dict[int, Expr]()
        last = ((knobs.pixels - 1) * period.ratio + len(period.weights)) * channels - lanes

        def taps(first: int, tap: int) -> Expr:
            wanted = [
                (n // channels * period.ratio + tap) * channels + n % channels for n in range(first, first + lanes)
            ]
            bases = [min(n - n % lanes, last) for n in wanted]  # the last vector overlaps the one before
            sources = list(dict.fromkeys(bases))
            loaded.update({base: fetch(start + base, lanes) for base in sources if base not in loaded})
            picks = (sources.index(base) * lanes + n - base for n, base in zip(wanted, bases, strict=True))
            return k.let(shuffle([loaded[base] for base in sources], picks))

        firsts = range(0, knobs.pixels * channels, lanes)
        if not self._sums_bytes:
            return [self._weighted(k, period, partial(taps, first)) for first in firsts]
        sums = [_whole_sum(k, period, partial(taps, first)) for first in firsts]
        if bits := sum(each.bits or 0 for each in self._periods if each):  # halves go to even
            sums = [k.let((total + ((1 << bits - 1) - 1) + (total >> bits & 1)) >> bits) for total in sums]
        return [k.let(narrow(bitcast(concatenate(sums[n : n + 2]), I16), U8)) for n in range(0, len(sums), 2)]

    def _weighted(self, k: Builder, period: Period, taps: Callable[[int], Expr]) -> Expr:
        arithmetic = self.formats.arithmetic(False, True, True)
        if not isinstance(arithmetic, Floating):
            return taps(0)
        terms = [(taps(tap), Const(arithmetic.operand, weight)) for tap, weight in enumerate(period.weights) if weight]
        sums = arithmetic.begin(k, terms[0][0].type.lanes)
        for values, weight in terms:
            replace(arithmetic, guarded=False).add(k, sums, values, [weight])
        return k.let(arithmetic.total(sums))

    def _write(self, k: Builder, knobs: Knobs, result: Writer, at: Sequence[Index], value: Expr) -> None:
        position, lanes = k.let(result.target.position(at)), value.type.lanes
        if knobs.stores == "prefetched":
            prefetch_output(k, result.outputs, position, lanes)
        result.store(k, position, result.values(k, at, lanes, anchor=value), knobs.stores == "streaming")


def _of_channel(fetch: Callable[[Index, int], Expr], channels: int, channel: Expr, pixel: Index) -> Expr:
    return fetch(pixel * channels + channel, 1)


def _whole_sum(k: Builder, period: Period, taps: Callable[[int], Expr]) -> Expr:
    factors = (int(weight * 2 ** (period.bits or 0)) for weight in period.weights)
    return k.let(reduce(add, (taps(tap) * factor for tap, factor in enumerate(factors) if factor)))
