"""The loop nest of a resize on a CPU.

    for each strip (one tile of one plane), and each output row of it:
        for each input row that this row needs and the ring does not yet hold:
            blend the early passes into a staged row     if there are any
            resample that row, or the input's, into the ring
        blend the ring's rows into the output

A task's memory is the ring and the staged rows, whatever the height of the image.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

from tuner.backends.builder import Builder
from tuner.backends.expressions import maximum, minimum, select, zeros
from tuner.backends.ir import Buffer, Expr, Index, Kernel, Type, Var
from tuner.templates.accessor import Accessor
from tuner.templates.knobs import Stores
from tuner.templates.loops import ceil_div, flatten, round_up, share, unflatten, vectors
from tuner.templates.resize.passes import Pass
from tuner.templates.resize.windows import Fetch, Windows


@dataclass(frozen=True)
class Stage:
    type: Type
    origins: Buffer  # where each tile's copy starts in the input row
    copied: Index
    length: Index  # with the zeros that windows may read after the copy
    lanes: int


@dataclass(frozen=True)
class Pixels:
    """The horizontal pass for pixels with enough channels to fill a vector."""

    blend: Pass
    channels: Index
    width: Index
    lanes: int

    def resample(
        self, k: Builder, left: Index, origin: Index, row: Fetch, store: Callable[[Index, Expr], None]
    ) -> None:
        """`left` is the tile's first output element, and `origin` the input element that `row` starts at."""
        first = k.let(left // self.channels)
        with k.loop("pixel", 0, self.width) as pixel:
            for c in vectors(k, 0, self.channels, self.lanes):
                fetch = partial(self._tap, row, c - origin)
                store(pixel * self.channels + c, self.blend.blend(k, first + pixel, self.lanes, fetch))

    def _tap(self, row: Fetch, offset: Index, pixel: Index) -> Expr:
        return row(pixel * self.channels + offset, self.lanes)


@dataclass(frozen=True)
class Layout:
    name: str
    source: Accessor
    result: Accessor
    output: Buffer
    outer: tuple[Index, ...]  # the output's axes outside the row
    down: int  # the one that a strip walks down
    last_row: Index  # of the rows that feed the ring
    row: Index  # elements in an output row
    tile: Index
    tiles: Index
    early: tuple[tuple[int, Pass], ...]
    stage: Stage | None
    horizontal: Windows | Pixels | None
    late: Pass | None
    ring_type: Type
    ring_rows: Index
    ring_masked: bool
    ring_pitch: Index
    rows: int  # resampled at once
    lanes: int
    stores: Stores
    tasks: Index


@lru_cache(maxsize=256)
def rows_kernel(layout: Layout, sizes: tuple[Var, ...]) -> Kernel:
    nest = _Nest(layout)
    k, height = nest.k, layout.outer[layout.down]
    planes = [n for axis, n in enumerate(layout.outer) if axis != layout.down]
    with k.parallel(layout.tasks) as task:
        nest.clear_padding()
        first, end = share(k, task, layout.tasks, math.prod(planes, start=layout.tiles * height))
        with k.loop("strip", first // height, ceil_div(end, height)) as strip:
            *plane, tile = unflatten(k, strip, [*planes, layout.tiles])
            nest.strip(plane, tile, maximum(first - strip * height, 0), minimum(end - strip * height, height))
    return k.finish(sizes)


class _Nest:
    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.k = k = Builder(layout.name)
        if layout.horizontal or layout.late:
            self.ring = k.allocate("ring", layout.ring_type, layout.ring_rows * layout.ring_pitch)
        if stage := layout.stage:
            self.staged = [
                k.allocate("staged", stage.type, round_up(stage.length, 64)) for _ in range(layout.rows)
            ]

    def clear_padding(self) -> None:
        """Padding has weight zero, but stale memory could hold a NaN."""
        if stage := self.layout.stage:
            with self.k.loop("x", stage.copied, stage.length) as x:
                for staged in self.staged:
                    self.k.store(staged, x, zeros(stage.type))

    def strip(self, plane: Sequence[Index], tile: Index, top: Index, bottom: Index) -> None:
        k, layout, late = self.k, self.layout, self.layout.late
        # The last tile steps back over its neighbour, so that all are of one width.
        left = k.let(minimum(tile * layout.tile, layout.row - layout.tile), "left")

        def at(y: Index) -> list[Index]:
            return [*plane[: layout.down], y, *plane[layout.down :]]

        ready, previous = k.variable(0, "ready"), k.variable(0, "previous")
        with k.loop("y", top, bottom) as y:
            if layout.horizontal or late:
                needed = k.load_index(late.starts, y) if late else y
                # A crop may run backwards, and then nothing in the ring is of use.
                k.assign(ready, select(needed < previous, needed, maximum(ready, needed)))
                k.assign(previous, needed)
                with k.loop("source", ready, needed + (late.taps if late else 1), layout.rows) as source:
                    rows = [source + i for i in range(layout.rows)]
                    self.fill([at(k.let(minimum(row, layout.last_row))) for row in rows], rows, tile, left)
                    k.assign(ready, source + layout.rows)

            start = k.let(flatten(at(y), layout.outer) * layout.row + left, "start")
            for x in vectors(
                k, 0, layout.tile, layout.lanes, origin=None if layout.stores == "plain" else start
            ):
                if late:
                    value = late.blend(k, y, layout.lanes, partial(self.from_ring, x))
                elif layout.horizontal:
                    value = self.from_ring(x, y)
                else:
                    value = self.blend_early(at(y), left + x, layout.lanes)
                value = layout.result.read(k, [*at(y), left + x], layout.lanes, anchor=value)
                k.store(layout.output, start + x, value, streaming=layout.stores == "streaming")

    def ring_row(self, row: Index) -> Index:
        layout = self.layout
        return (
            self.k.index(row) & layout.ring_rows - 1 if layout.ring_masked else row % layout.ring_rows
        ) * layout.ring_pitch

    def from_ring(self, x: Index, row: Index) -> Expr:
        return self.k.load(self.ring, self.ring_row(row) + x, self.layout.lanes)

    def blend_early(self, at: Sequence[Index], x: Index, lanes: int, passes: int | None = None) -> Expr:
        """Elements of a row after the first so many early passes, or after all of them."""
        passes = len(self.layout.early) if passes is None else passes
        if not passes:
            return self.layout.source.read(self.k, [*at, x], lanes)
        axis, blend = self.layout.early[passes - 1]
        return blend.blend(
            self.k,
            at[axis],
            lanes,
            lambda tap: self.blend_early([*at[:axis], tap, *at[axis + 1 :]], x, lanes, passes - 1),
        )

    def fill(
        self, sources: Sequence[Sequence[Index]], rows: Sequence[Index], tile: Index, left: Index
    ) -> None:
        """Resamples the rows at `sources` into these rows of the ring."""
        k, layout, horizontal, stage = self.k, self.layout, self.layout.horizontal, self.layout.stage
        targets = [k.let(self.ring_row(row)) for row in rows]

        def store(row: int, x: Index, value: Expr) -> None:
            k.store(self.ring, targets[row] + x, value)

        if horizontal is None:
            for x in vectors(k, 0, layout.tile, layout.lanes):
                store(0, x, self.blend_early(sources[0], left + x, layout.lanes))
            return

        origin: Index = 0
        fetches: list[Fetch] = [partial(self.blend_early, at) for at in sources]
        if stage:
            arithmetic = (horizontal if isinstance(horizontal, Windows) else horizontal.blend).arithmetic
            origin = k.load_index(stage.origins, tile)
            for fetch, staged in zip(fetches, self.staged, strict=True):
                for x in vectors(k, 0, stage.copied, stage.lanes):
                    value = fetch(origin + x, stage.lanes)
                    k.store(staged, x, value if layout.early else arithmetic.prepare(value))
            fetches = [partial(k.load, staged) for staged in self.staged]
        if isinstance(horizontal, Windows):
            horizontal.resample(k, tile, fetches, store)
        else:
            horizontal.resample(k, left, origin, fetches[0], partial(store, 0))
