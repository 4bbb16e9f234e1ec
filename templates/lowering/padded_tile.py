"""The part of a padded image that a CPU task's windows read: in place in the input, or copied to scratch."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import maximum, minimum
from tuner.backends.ir.grammar import Buffer, Expr, Index, splat
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.plan import Shape
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.lowering.windows import inside
from tuner.templates.operators.affine import dense_strides
from tuner.templates.operators.window import Window
from tuner.templates.scheduling.loops import Span, power_below, vectors, vectors_then_scalars


class PaddedTile(NamedTuple):
    buffer: Buffer
    origin: Index
    pitches: Shape  # of each spatial axis, then of the channels

    @classmethod
    def in_place(cls, k: Builder, source: Accessor, batch: Index) -> "PaddedTile":
        """A tile read in place. `source` has the axes (batch, spatial axes, channel) and passes `can_lie_in_place`."""
        read = source.plain
        assert read
        assert read.buffer
        others = range(1, len(read.axes))
        return cls(read.buffer, k.let(read.position([batch, *(0 for _ in others)])), tuple(map(read.stride, others)))

    def offset(self, coordinates: Sequence[Index], steps: Sequence[int]) -> Index:
        """The buffer offset of `coordinate * step` elements along each spatial axis."""
        return sum(at * (step * pitch) for at, step, pitch in zip(coordinates, steps, self.pitches, strict=False))


def can_lie_in_place(source: Accessor, window: Window) -> bool:
    read = source.plain
    return bool(read and not window.is_padded and all(len(runs) <= 1 for runs in read.axes[1:]))


class Staging:
    """Scratch for the padded input of a few output lines. A line is one index of the first spatial axis."""

    def __init__(
        self, k: Builder, window: Window, fill: Expr, lines: Size, channels: Size, interleaved: bool, lanes: int
    ) -> None:
        """With `interleaved` (channels-last) storage, each copy must cover at least `lanes` channels."""
        self.k, self.window, self.fill, self.interleaved, self.lanes = k, window, splat(fill, lanes), interleaved, lanes
        extents = [window.reach(0, lines), *map(window.reach, range(1, len(window.kernel)))]
        # Pixels whose stride is a multiple of 2 KiB map to a few cache sets.
        pitch = channels + 16 * (channels * fill.type.itemsize % 2048 == 0)
        shape = [*extents, pitch] if interleaved else [channels, *extents]
        dense = dense_strides(shape)
        self.pitches = dense if interleaved else (*dense[1:], dense[0])
        self.buffer = k.allocate("band", fill.type, dense[0] * shape[0] + lanes)

    def tile(self, lines: Span, channels: Span) -> PaddedTile:
        start = lines[0] * (self.window.strides[0] * self.pitches[0]) + channels[0] * self.pitches[-1]
        return PaddedTile(self.buffer, self.k.let(0 - start), self.pitches)

    def copy(self, source: Accessor, batch: Index, lines: Span, channels: Span) -> None:
        """Copies the input row by row. Padding may overrun a row's end, which the next row then overwrites."""
        k = self.k
        window = self.window
        tile = self.tile(lines, channels)
        last = len(self.window.kernel) - 1
        top = lines[0] * window.strides[0]
        spans: list[Span] = [(top, top + window.reach(0, lines[1] - lines[0]))]
        spans += [(0, window.reach(axis)) for axis in range(1, last + 1)]
        with ExitStack() as loops:
            plane = [] if self.interleaved else [loops.enter_context(k.loop("channel", *channels))]
            outer = [loops.enter_context(k.loop("line", *span)) for span in spans[:-1]]
            row = k.let(tile.origin + tile.offset(outer, [1] * last) + (plane or channels)[0] * self.pitches[-1])
            coords = [k.let(at - before) for at, before in zip(outer, window.before, strict=False)]
            if (is_inside := inside(window, coords)) is not None:
                with k.when(is_inside ^ 1):
                    self._pad(row, *spans[-1])
                loops.enter_context(k.otherwise())
            self._row(source, row, [batch, *coords], spans[-1], plane[0] if plane else channels)

    def _row(self, source: Accessor, row: Expr, at: Sequence[Index], span: Span, channels: Span | Expr) -> None:
        k, window, (start, stop) = self.k, self.window, span
        before, low, high = window.before[-1], start, stop
        if is_padded := window.pads(len(window.kernel) - 1):
            low, high = (minimum(maximum(start, end), stop) for end in (before, before + window.lengths[-1]))
            self._pad(row, start, low)
        if isinstance(channels, tuple):
            with k.loop("x", low, high) as x:
                for channel in vectors(k, *channels, self.lanes):
                    value = source.read(k, [*at, x - before, channel], self.lanes)
                    k.store(self.buffer, row + x * self.pitches[-2] + (channel - channels[0]), value)
        elif isinstance(low, int) and isinstance(high, int):
            lanes = min(self.lanes, power_below(high - low))
            for each in vectors(k, low, high, lanes):
                k.store(self.buffer, row + each, source.along(k, [*at, each - before, channels], -2, lanes))
        else:
            for x, lanes in vectors_then_scalars(k, low, high, self.lanes):
                k.store(self.buffer, row + x, source.along(k, [*at, x - before, channels], -2, lanes))
        if is_padded:
            self._pad(row, high, stop)

    def _pad(self, row: Expr, start: Index, stop: Index) -> None:
        with self.k.loop("x", start * self.pitches[-2], stop * self.pitches[-2], self.lanes) as x:
            self.k.store(self.buffer, row + x, self.fill)
