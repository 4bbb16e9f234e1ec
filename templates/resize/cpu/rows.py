"""The loop nest of a resize on a CPU. The ring is a circular buffer of horizontally resampled rows.

    for each strip (one tile of one plane), and each output row of it:
        for each input row that this row needs and the ring does not yet hold:
            blend the early passes into a staged row     if there are any
            resample that row, or the input's, into the ring
        blend the ring's rows into the output            fused: inside the last row's resampling

A task's memory is the ring and the staged rows, whatever the height of the image.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import BLOCK_BYTES, maximum, minimum, select, zeros
from tuner.backends.ir.grammar import Buffer, Expr, Index, Kernel, Type
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.resize.arithmetic import Arithmetic
from tuner.templates.resize.cpu.columns import Columns
from tuner.templates.resize.cpu.windows import Fetch, Sink, Windows
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.knobs import Stores, prefetch_output
from tuner.templates.scheduling.loops import ceil_div, share, unflatten, vectors


@dataclass(frozen=True)
class Stage:
    type: Type
    origins: Buffer | None  # the input pixel that each tile's copy starts at, unless all are 0
    channels: Index
    copied: Index
    length: Index  # with the zeros that windows may read after the copy
    lanes: int


@dataclass(frozen=True)
class Ring:
    type: Type
    rows: Index
    pitch: Index
    has_zeros: bool  # an extra row of zeros, which zero-weight taps read instead of their own row


@dataclass(frozen=True)
class Pixels:
    """The horizontal pass for pixels with enough channels to fill a vector."""

    blend: Pass
    channels: Index
    width: Index
    lanes: int
    overhang = 0

    @property
    def arithmetic(self) -> Arithmetic:
        return self.blend.arithmetic

    def resample(self, k: Builder, left: Index, origin: Index, row: Fetch, sink: Sink) -> None:
        """`left` is the tile's first output element, and `origin` the input element that `row` starts at."""
        first = k.let(left // self.channels)
        with k.loop("pixel", 0, self.width) as pixel:
            for c in vectors(k, 0, self.channels, self.lanes):
                fetch = partial(self._tap, row, c - origin)
                sink(0, pixel * self.channels + c, self.blend.blend(k, first + pixel, self.lanes, fetch))

    def _tap(self, row: Fetch, offset: Index, pixel: Index) -> Expr:
        return row(pixel * self.channels + offset, self.lanes)


@dataclass(frozen=True)
class Layout:
    name: str
    source: Accessor
    result: Writer
    outer: tuple[Index, ...]  # the output's axes outside the row
    down: int  # the outer axis that a strip iterates over
    last_row: Index  # the index of the last row that feeds the ring
    row: Index  # elements in an output row
    tile: Index
    tiles: Index
    early: tuple[tuple[int, Pass], ...]
    stage: Stage | None
    horizontal: Windows | Pixels | Columns | None
    ring: Ring | None
    late: Pass | None
    rows: int  # resampled at once
    fused: bool
    lanes: int
    stores: Stores
    realigns: bool  # rows do not start on a cache line, so stores are shifted to aligned addresses
    ahead: int
    tasks: Index


def rows_kernel(layout: Layout) -> Kernel:
    k, height = Builder(layout.name), layout.outer[layout.down]
    planes = [n for axis, n in enumerate(layout.outer) if axis != layout.down]
    with k.parallel(layout.tasks) as task:
        ring, staged = _scratch(k, layout)
        first, end = share(k, task, layout.tasks, math.prod(planes, start=layout.tiles * height))
        with k.loop("strip", first // height, ceil_div(end, height)) as strip:
            *plane, tile = unflatten(k, strip, [*planes, layout.tiles])
            top, bottom = maximum(first - strip * height, 0), minimum(end - strip * height, height)
            _Strip(k, layout, ring, staged, plane, tile).walk(top, bottom)
    # Optimising the transposes of `Columns` takes longer than shrinking a hundred photos, and gains nothing.
    return k.finish("quick" if isinstance(layout.horizontal, Columns) else "full")


def _scratch(k: Builder, layout: Layout) -> tuple[Buffer | None, list[Buffer]]:
    """Allocates the ring and the staged rows. Padding is zeroed: its weight is zero, but it could hold a NaN."""
    memory, staged = None, []
    if ring := layout.ring:
        end = (ring.rows + int(ring.has_zeros)) * ring.pitch
        memory = k.allocate("ring", ring.type, end)
        with k.loop("x", ring.rows * ring.pitch, end, 16) as x:
            k.store(memory, x, zeros(ring.type.times(16)))
    if (stage := layout.stage) and not isinstance(layout.horizontal, Columns):
        staged = [k.allocate("staged", stage.type, stage.length) for _ in range(layout.rows)]
        with k.loop("x", stage.copied, stage.length) as x:
            for row in staged:
                k.store(row, x, zeros(stage.type))
    return memory, staged


@dataclass
class _Strip:
    k: Builder
    layout: Layout
    ring: Buffer | None
    staged: Sequence[Buffer]
    plane: Sequence[Index]
    tile: Index

    def __post_init__(self) -> None:
        # The last tile is shifted back to overlap the previous one, so that all have the same width.
        layout = self.layout
        self.left = self.k.let(minimum(self.tile * layout.tile, layout.row - layout.tile), "left")

    def at(self, y: Index) -> list[Index]:
        return [*self.plane[: self.layout.down], y, *self.plane[self.layout.down :]]

    def walk(self, top: Index, bottom: Index) -> None:
        k, layout, late = self.k, self.layout, self.layout.late
        ready, previous = k.variable(0, "ready"), k.variable(0, "previous")
        with k.loop("y", top, bottom) as y:
            if not layout.ring:
                if layout.horizontal:
                    self.resample([y], lambda _, x, value: self.write(y, x, value))
                else:
                    self.finish_row(y)
                return
            needed = k.load_index(late.starts, y) if late else y
            end = k.let(needed + (late.taps if late else 1))
            # A crop may run backwards, and then no row in the ring can be reused.
            k.assign(ready, select(needed < previous, needed, maximum(ready, needed)))
            k.assign(previous, needed)
            with k.loop("source", ready, end - int(layout.fused), layout.rows) as source:
                if isinstance(layout.horizontal, Columns):
                    self.fill_band(layout.horizontal, source, layout.last_row + 1 if late else bottom)
                else:
                    self.fill(source)
                k.assign(ready, source + layout.rows)
            if not layout.fused:
                self.finish_row(y)
                return
            with k.when(ready < end):
                self.fill(ready, y)
                k.assign(ready, end)
            with k.otherwise():
                self.finish_row(y)

    def fill(self, source: Expr, completes: Expr | None = None) -> None:
        """Resamples rows into the ring, starting at `source`. Also writes output row `completes`, if given."""
        k, ring, memory = self.k, self.layout.ring, self.ring
        assert ring
        assert memory
        rows = [source + i for i in range(self.layout.rows)]
        ring_offsets = [k.let(row % ring.rows * ring.pitch) for row in rows]

        def sink(row: int, x: Index, value: Expr) -> None:
            k.store(memory, ring_offsets[row] + x, value)
            if completes is not None:
                self.write(completes, x, self.finished(completes, x, value.type.lanes))

        self.resample([k.let(minimum(row, self.layout.last_row)) for row in rows], sink)

    def fill_band(self, columns: Columns, source: Expr, needed: Index) -> None:
        """Resamples a band of rows into the ring, starting at `source`. Those from `needed` on are never read."""
        k, layout, ring, memory, stage = self.k, self.layout, self.layout.ring, self.ring, self.layout.stage
        assert ring
        assert memory
        top = k.let(minimum(source, layout.last_row + 1 - columns.rows), "top")
        wanted = source - top, k.let(minimum(needed - top, columns.rows))
        band, plain = k.allocate("band", ring.type, columns.rows * layout.tile), layout.source.plain
        if stage:
            staged = k.allocate("staged", stage.type, columns.rows * stage.copied)
            with k.loop("row", *wanted) as row:
                for x in vectors(k, 0, stage.copied, stage.lanes):
                    k.store(staged, row * stage.copied + x, self.blend_early(self.at(top + row), x, stage.lanes))

        def fetch(row: int, x: Index) -> Expr:
            if stage:
                return k.load(staged, x + row * stage.copied, BLOCK_BYTES)
            return self.blend_early(self.at(top + row), x, BLOCK_BYTES)

        def prefetch(offset: Index) -> None:
            if plain and plain.buffer and not stage:
                k.prefetch(plain.buffer, plain.position([*self.at(top + columns.rows), 0]) + offset)

        columns.resample(k, fetch, lambda row, x, value: k.store(band, x + row * layout.tile, value), prefetch)
        with k.loop("row", *wanted) as row:
            place = k.let((top + row) % ring.rows * ring.pitch)
            for x in vectors(k, 0, layout.tile, BLOCK_BYTES):
                k.store(memory, place + x, k.load(band, row * layout.tile + x, BLOCK_BYTES))

    def resample(self, rows: Sequence[Index], sink: Sink) -> None:
        """Runs the early passes and the horizontal one on the tile of these rows."""
        k, layout, horizontal, stage = self.k, self.layout, self.layout.horizontal, self.layout.stage
        fetches: list[Fetch] = [partial(self.blend_early, self.at(row)) for row in rows]
        if horizontal is None:
            for x in vectors(k, 0, layout.tile, layout.lanes):
                sink(0, x, fetches[0](self.left + x, layout.lanes))
            return
        assert not isinstance(horizontal, Columns)
        origin: Index = 0
        if stage:
            origin = k.load_index(stage.origins, self.tile) * stage.channels if stage.origins else 0
            for fetch, staged in zip(fetches, self.staged, strict=True):
                for x in vectors(k, 0, stage.copied, stage.lanes):
                    value = fetch(origin + x, stage.lanes)
                    k.store(staged, x, value if layout.early else horizontal.arithmetic.prepare(value))
            fetches = [partial(k.load, staged) for staged in self.staged]
        if isinstance(horizontal, Windows):
            horizontal.resample(k, self.tile, fetches, sink)
        else:
            horizontal.resample(k, self.left, origin, fetches[0], sink)

    def blend_early(self, at: Sequence[Index], x: Index, lanes: int, passes: int | None = None) -> Expr:
        """Computes elements of a row after the first `passes` early passes; by default, after all of them."""
        passes = len(self.layout.early) if passes is None else passes
        if not passes:
            return self.layout.source.read(self.k, [*at, x], lanes, ahead=self.layout.ahead)
        axis, blend = self.layout.early[passes - 1]

        def fetch(tap: Index) -> Expr:
            return self.blend_early([*at[:axis], tap, *at[axis + 1 :]], x, lanes, passes - 1)

        return blend.blend(self.k, at[axis], lanes, fetch)

    def finished(self, y: Expr, x: Index, lanes: int) -> Expr:
        """Computes elements of an output row. If there is a ring, it must already hold the row's inputs."""
        k, ring, memory = self.k, self.layout.ring, self.ring
        if ring is None or memory is None:
            return self.blend_early(self.at(y), self.left + x, lanes)
        if self.layout.late is None:
            return k.load(memory, y % ring.rows * ring.pitch + x, lanes)
        return self.layout.late.blend(k, y, lanes, lambda ring_offset: k.load(memory, ring_offset + x, lanes))

    def start(self, y: Expr) -> Expr:
        return self.k.let(self.layout.result.target.position([*self.at(y), self.left]), "start")

    def finish_row(self, y: Expr) -> None:
        k, layout = self.k, self.layout
        if layout.realigns and layout.stores == "streaming":
            for output in layout.result.outputs:
                for back in (1, layout.lanes, 2 * layout.lanes, -layout.lanes):
                    k.prefetch(output, self.start(y) + layout.tile - back)
        for x in vectors(k, 0, layout.tile, layout.lanes, origin=self.start(y) if layout.realigns else None):
            self.write(y, x, self.finished(y, x, layout.lanes))

    def write(self, y: Expr, x: Index, value: Expr) -> None:
        k, layout, lanes = self.k, self.layout, value.type.lanes
        values = list(map(k.let, layout.result.values(k, [*self.at(y), self.left + x], lanes, anchor=value)))
        store = partial(layout.result.store, k, self.start(y) + x, values)
        if layout.stores == "prefetched":
            prefetch_output(k, layout.result.outputs, self.start(y) + x, lanes)
        if layout.realigns and layout.stores == "streaming":
            # Mixing streaming and plain stores in a cache line is slow, and the row's two ends need plain stores.
            with k.when((k.index(x) >= lanes) & (k.index(x) + 2 * lanes <= layout.tile)):
                store(streaming=True)
            with k.otherwise():
                store()
        else:
            store(streaming=layout.stores == "streaming")
