"""Sampling with a point in each lane, which suits a few channels and GPUs.

Where all of a vector's taps are inside the image, each lane loads a row of taps at once, with all its channels if those
are interleaved. Elsewhere every tap is a gather.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, concatenate, convert, count, minimum, select, shuffle
from tuner.backends.ir.grammar import U32, Buffer, Expr, Index, splat
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.sampling.family import PointsAlgorithm, Taps, all_of
from tuner.templates.sampling.meaning import interpolated
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_above, repeat, unflatten, vectors
from tuner.templates.scheduling.space import Pick

_TILE_SIDE = 64
_TILE_LENGTHS = (1, 2, 4, 8, 16, 32, 64, 128)
_MOST_INTERLEAVED = 4
_MOST_SPANS = 4
"""With more rows of taps than this, as in three dimensions, loading them whole takes too much code."""

Pixels = Callable[[Index], Expr]
"""Gives the interpolated vector of a channel."""


@dataclass(frozen=True)
class Knobs:
    lanes: int
    spans: bool
    width: int  # of the tile of results that an item computes
    height: int
    channels: int  # that an item computes, or 0 for all
    grid: Grid


class PixelSampling(PointsAlgorithm[Knobs]):
    name = "pixel_sampling"

    @cached_property
    def _groups(self) -> list[Sequence[int]]:
        """The result's batch, channels, rows and columns."""
        last = len(self.node.shape) - 1
        return [[0], [1], range(2, last), [last]]

    @cached_property
    def _image(self) -> Accessor:
        return self.reader(0, [[axis] for axis in range(2 + len(self.lengths))])

    @cached_property
    def _result(self) -> Writer:
        return self.writer(self._groups)

    @cached_property
    def _is_few(self) -> bool:
        """Whether the channels are so few that each gets its own code."""
        return isinstance(self.channels, int) and self.channels <= _MOST_INTERLEAVED

    @cached_property
    def _pitch(self) -> int:
        """The elements from one pixel of a row to the next, if a row of taps can be loaded whole. Otherwise 0."""
        plain = self._image.plain
        if not plain or max(map(len, plain.axes)) > 1 or self.count ** (len(self.lengths) - 1) > _MOST_SPANS:
            return 0
        pitch = plain.stride(-1)
        is_interleaved = self._is_few and plain.stride(1) == 1 and pitch == self.channels
        return pitch if isinstance(pitch, int) and (is_interleaved or pitch == 1) and self._span(pitch) <= 16 else 0

    def _span(self, pitch: int) -> int:
        """The elements that a lane loads for a row of taps: a power of two, of 32 bits or more."""
        return max(power_above(self.count * pitch), 4 // self.element.itemsize)

    def knobs(self, pick: Pick) -> Knobs:
        device, (batch, channels, *outer, columns) = self.device, self.node.shape
        rows, usual, native = math.prod(outer), self.typical(columns), device.vector_bytes // self.real.itemsize
        lanes = pick("lanes", (1, 4, 8, 16), 1 if device.groups else native, lambda n: n <= usual)
        spans = pick("load_spans", (False, True), True, lambda s: not s or bool(self._pitch and not device.groups))
        # A rotated row crosses many rows of the image, which the next rows of a square tile find in the cache.
        side = _TILE_SIDE if device.is_host else 1
        vectors = pick("tile_vectors", _TILE_LENGTHS, side // lanes, lambda n: n == 1 or n * lanes < 2 * usual)
        width, height = lanes * vectors, pick("tile_rows", _TILE_LENGTHS, side, lambda n: n <= self.typical(rows))
        split = pick(
            "block_channels", (0, 1, 4, 16), 4, lambda n: n == 0 or (not self._is_few and n < self.typical(channels))
        )
        items = batch * (ceil_div(channels, split) if split else 1) * ceil_div(rows, height), ceil_div(columns, width)
        work = math.prod(self.node.shape) * 4 * self.count ** len(self.lengths)
        return Knobs(lanes, spans, width, height, split, pick_grid(pick, device, *items, work))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        loads = self.count ** (len(self.lengths) - knobs.spans) / (self._pitch if knobs.spans else 1)
        return LoopFeatures(
            operations=math.prod(self.node.shape) * (2 * loads + 3 * self.count ** len(self.lengths) / knobs.lanes),
            vector_bytes=knobs.lanes * self.real.itemsize,
            inner_iterations=knobs.width / knobs.lanes,
            tasks=self.typical(knobs.grid.rows * knobs.grid.columns if knobs.grid.group else knobs.grid.tasks),
            group=math.prod(knobs.grid.group or ()),
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, (batches, channels, *outer, columns), lanes = self.binder(), self.node.shape, knobs.lanes
        binder.need(columns, lanes)
        rows, groups = math.prod(outer), [[0], range(1, len(outer) + 1), [len(outer) + 1]]
        of = self.offset_type(binder, math.prod(self.operands[0].shape[1:])) if knobs.spans else binder.index_type
        k, split = Builder(self.workload.symbol, binder.index_type), knobs.channels
        offsets = k.allocate("offsets", of, knobs.spans * (knobs.width + lanes))
        with knobs.grid.items(k) as (item, column):
            extents = [batches, ceil_div(channels, split) if split else 1, ceil_div(rows, knobs.height)]
            batch, block, band = unflatten(k, item, extents)
            own = (k.let(block * split), k.let(minimum(block * split + split, channels))) if split else (0, channels)
            top, left = k.let(band * knobs.height), k.let(column * knobs.width)
            right = k.let(minimum(left + knobs.width, columns))
            with k.loop("row", top, minimum(top + knobs.height, rows)) as row:
                # After this loop, each lane's offset is a scalar load. Extracting it from a register costs more.
                for x in vectors(k, left, right, lanes) if knobs.spans else ():
                    self._keep_offsets(k, self.taps(k, groups, [batch, row, x], lanes), offsets, x - left + lanes)
                for x in vectors(k, left, right, lanes):
                    taps = self.taps(k, groups, [batch, row, x], lanes)
                    for pixels in self._cases(k, knobs, taps, batch, (offsets, k.let(x - left + lanes))):
                        self._write(k, pixels, [batch, row, x], own, lanes)
        return self.finish(binder, [k.finish()])

    def _cases(
        self, k: Builder, knobs: Knobs, taps: Sequence[Taps], batch: Index, offsets: tuple[Buffer, Expr]
    ) -> Iterator[Pixels]:
        """Yields in each branch how pixels are read there."""
        if not knobs.spans:
            yield self._gathered(k, taps, batch)
            return
        reaches = [*[self.count] * (len(taps) - 1), ceil_div(self._span(self._pitch), self._pitch)]
        with k.when(
            count(all_of([each.is_inside(0, n - 1) for each, n in zip(taps, reaches, strict=True)])).eq(knobs.lanes)
        ):
            yield self._from_spans(k, taps, batch, offsets)
        with k.otherwise():
            if self.op.border != "constant":
                yield self._gathered(k, taps, batch)
                return
            with k.when(count(all_of([each.is_inside(self.count - 1, 0) for each in taps])) > 0):
                yield self._gathered(k, taps, batch)
            with k.otherwise():
                yield lambda channel: self._sum(k, taps, lambda _: splat(self._fill(k, channel), knobs.lanes))

    def _fill(self, k: Builder, channel: Index) -> Expr:
        return self.reader(1, [[0]]).read(k, [channel])

    def _sum(self, k: Builder, taps: Sequence[Taps], pixel: Callable[[tuple[int, ...]], Expr]) -> Expr:
        return k.let(interpolated([each.weights for each in taps], lambda at: k.let(convert(pixel(at), self.working))))

    def _gathered(self, k: Builder, taps: Sequence[Taps], batch: Index) -> Pixels:
        border, lanes = self.op.border, taps[0].first.type.lanes
        places = [[k.let(k.index(each.place(k, tap, border))) for tap in range(self.count)] for each in taps]

        def pixel(channel: Index, at: tuple[int, ...]) -> Expr:
            value = self._image.read(
                k, [batch, channel, *(own[tap] for own, tap in zip(places, at, strict=True))], lanes
            )
            if border != "constant":
                return value
            is_inside = all_of([each.is_inside(tap, tap) for each, tap in zip(taps, at, strict=True)])
            return select(is_inside, value, self._fill(k, channel))

        return lambda channel: self._sum(k, taps, partial(pixel, channel))

    def _keep_offsets(self, k: Builder, taps: Sequence[Taps], offsets: Buffer, at: Expr) -> None:
        """Stores where in a channel each lane's first tap is."""
        assert self._image.plain
        terms = [convert(each.first, offsets.type) * self._image.plain.stride(2 + n) for n, each in enumerate(taps)]
        k.store(offsets, at, sum(terms[1:], terms[0]))

    def _from_spans(self, k: Builder, taps: Sequence[Taps], batch: Index, held: tuple[Buffer, Expr]) -> Pixels:
        plain, pitch, lanes = self._image.plain, self._pitch, taps[0].first.type.lanes
        assert plain
        buffer, strides = plain.buffer, [plain.stride(axis) for axis in range(2, len(plain.axes))]
        assert buffer

        def load(channel: Index) -> dict[tuple[int, ...], Callable[[int], Expr]]:
            start, found = k.let(plain.position([batch, channel, *[0] * len(taps)])), {}
            offsets = [k.let(start + k.load_index(held[0], held[1] + lane)) for lane in range(lanes)]
            for row in itertools.product(range(self.count), repeat=len(taps) - 1):
                shift = sum(tap * stride for tap, stride in zip(row, strides, strict=False))
                found[row] = _columns(k, [k.load(buffer, offset + shift, self._span(pitch)) for offset in offsets])
            return found

        shared = load(0) if pitch > 1 else {}

        def pixels(channel: Index) -> Expr:
            rows, within = (shared, channel) if shared and isinstance(channel, int) else (load(channel), 0)
            return self._sum(k, taps, lambda at: rows[at[:-1]](at[-1] * pitch + within))

        return pixels

    def _write(self, k: Builder, pixels: Pixels, at: Sequence[Index], own: tuple[Index, Index], lanes: int) -> None:
        (batch, row, x), result, channels = at, self._result, self.channels
        is_interleaved = self._is_few and result.is_contiguous(1) and result.target.axes[-1] == ((None, channels),)
        if is_interleaved and lanes > 1:
            planes = [self.rounded(k, pixels(channel)) for channel in range(channels)]
            for part in range(channels):
                places = [divmod(n, channels) for n in range(part * lanes, (part + 1) * lanes)]
                spread = {-1: [lane for lane, _ in places], -3: [channel for _, channel in places]}
                value = k.let(shuffle(planes, (channel * lanes + lane for lane, channel in places)))
                values = result.values(k, [batch, 0, row, x], lanes, anchor=value, spread=spread)
                result.store(k, result.target.position([batch, 0, row, x]) + part * lanes, values)
            return
        for step in repeat(k, "channel", own[1] - own[0], self._is_few):
            channel = step if self._is_few else k.let(own[0] + step)
            value = self.rounded(k, pixels(channel))
            if lanes == 1 or result.is_contiguous(-1):
                result.write(k, [batch, channel, row, x], value)
                continue
            k.store(held := k.allocate("results", self.element, lanes), 0, value)
            with k.loop("lane", 0, lanes) as lane:
                result.write(k, [batch, channel, row, x + lane], k.load(held, lane))


def _columns(k: Builder, spans: Sequence[Expr]) -> Callable[[int], Expr]:
    """A function that gives the n-th element of every span, as a vector. Narrow elements move as 32-bit words."""
    element = spans[0].type.scalar
    per_word = max(1, 4 // element.itemsize)
    words = [k.let(bitcast(span, U32)) if per_word > 1 else span for span in spans]
    width, whole = words[0].type.lanes, k.let(concatenate(words))

    def column(n: int) -> Expr:
        word = k.let(shuffle([whole], range(n // per_word, whole.type.lanes, width)))
        return (
            bitcast(convert(word >> n % per_word * element.bits, element.unsigned), element) if per_word > 1 else word
        )

    return column
