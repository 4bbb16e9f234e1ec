"""Resize on work-groups: a work-item makes a vector in each of a few rows, in one launch or one for each pass."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from tuner.backends.builder import Builder
from tuner.backends.expressions import lane_values, minimum
from tuner.backends.ir import Buffer, Expr, Index, Kernel, Type, Var
from tuner.backends.plan import Plan, Slot
from tuner.templates.accessor import Accessor, Writer
from tuner.templates.formula import Formula
from tuner.templates.knobs import pick_group
from tuner.templates.loops import ceil_div, unflatten, vector_or_scalars
from tuner.templates.nest import Nest
from tuner.templates.resize.family import ResizeSchedule
from tuner.templates.resize.passes import Pass
from tuner.templates.space import Pick


@dataclass(frozen=True)
class Tiling:
    lanes: int
    rows: int
    group: tuple[int, int]


@dataclass(frozen=True)
class Knobs:
    order: list[int]
    separate: bool
    tiling: Tiling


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


class GpuResize(ResizeSchedule[Knobs]):
    template = "resize.gpu"
    version = 1

    def _extents(self, order: Sequence[int]) -> list[list[int]]:
        """The extents of the dimensions after each pass."""
        return [
            [d.size if number in order[: done + 1] else d.length for number, d in enumerate(self.dimensions)]
            for done in range(len(order))
        ]

    def _taps_apart(self, order: Sequence[int]) -> int:
        """The taps of separate passes, counting a trip through memory as a few."""
        counts = [self.taps(d).count for d in order]
        return sum(math.prod(n) * (count + 4) for n, count in zip(self._extents(order), counts, strict=True))

    def knobs(self, pick: Pick) -> Knobs:
        assert self.device.groups
        resized = [d for d, dimension in enumerate(self.dimensions) if dimension.taps]
        several = len(resized) > 1 and self.op.mode != "nearest"
        orders = {False: resized, True: resized[::-1]}
        cheaper = self._taps_apart(orders[True]) <= self._taps_apart(orders[False])
        order = orders[pick("inner_first", (False, True), cheaper, lambda i: (i or several) and self.allows(orders[i]))]
        # Fused, a work-item reads the product of the passes' taps; separate passes go through memory.
        fused_taps = self.elements * math.prod(taps.count for taps in self.formats.tables)
        apart = self._taps_apart(order)
        separate = pick(
            "separate_passes",
            (False, True),
            apart < fused_taps,
            lambda s: several if s else fused_taps < 50 * apart,
        )

        row = self.dimensions[-2].size * self.channels
        lanes = 1 if self.device.groups.lockstep else min(8, self.channels) if self.channels % 4 == 0 else 4
        lanes = pick("lanes", (1, 2, 4, 8, 16), lanes, lambda n: n <= row)
        rows = pick("rows", (1, 2, 4, 8), 4, lambda n: n * row <= self.elements)
        group = pick_group(pick, self.device, ceil_div(row, lanes), ceil_div(self.elements // row, rows))
        return Knobs(order, separate, Tiling(lanes, rows, group))

    def nest(self, knobs: Knobs) -> Nest:
        tiling, (across, down) = knobs.tiling, knobs.tiling.group
        row, taps = self.dimensions[-2].size * self.channels, math.prod(t.count for t in self.formats.tables)
        reads = self._taps_apart(knobs.order) if knobs.separate else self.elements * taps
        return Nest(
            operations=reads / math.gcd(tiling.lanes, self.channels) + 8 * self.elements / tiling.lanes / tiling.rows,
            vector_bytes=tiling.lanes * self.output.type.itemsize,
            inner_turns=tiling.rows,
            tasks=ceil_div(row, tiling.lanes * across) * ceil_div(self.elements // row, tiling.rows * down),
            group=across * down,
            temporary_bytes=8 * sum(map(math.prod, self._extents(knobs.order)[:-1])) * knobs.separate,
        )

    def lower(self, knobs: Knobs) -> Plan:
        order, dimensions, channels = knobs.order, self.dimensions, self.channels
        arithmetic = [self.formats.arithmetic(False, d == order[0], d == order[-1]) for d in order]
        extents = self._extents(order)
        ends = range(1, len(order) + 1) if knobs.separate else [len(order)]
        temporaries = [
            Slot(f"pass{end}", tuple(extents[end - 1]), arithmetic[end - 1].result.dtype.name) for end in ends[:-1]
        ]
        binder = self.binder(*temporaries)
        groups = [d.loops for d in dimensions[:-2]] + [dimensions[-2].loops + dimensions[-1].loops]

        layouts, source = [], Accessor.bind(self.before, groups, binder)
        for (start, end), temporary in itertools.zip_longest(itertools.pairwise([0, *ends]), temporaries):
            *outer, width = map(binder.size, extents[end - 1][:-1])
            output = Buffer(temporary.name, arithmetic[end - 1].result) if temporary else self.output
            layouts.append(
                Layout(
                    name=f"{self.workload.symbol}{end}",
                    index_type=binder.index_type,
                    source=source,
                    result=output if temporary else Writer.bind(self.after, output, groups, binder),
                    outer=tuple(outer),
                    width=width,
                    channels=binder.small(channels),
                    within_pixel=channels % knobs.tiling.lanes == 0,
                    passes=tuple(
                        (d, Pass.bind(self.formats, how, self.taps(d), binder))
                        for d, how in zip(order[start:end], arithmetic[start:end], strict=True)
                    ),
                    tiling=knobs.tiling,
                )
            )
            if temporary:
                rank = len(dimensions)
                by_row = [(d,) for d in range(rank - 2)] + [(rank - 2, rank - 1)]
                source = Accessor.bind(Formula.of_buffer(output, temporary.shape), by_row, binder)
        kernels = [_kernel(layout, binder.variables) for layout in layouts]
        return self.finish(binder, [*kernels, *self.border_kernels(binder)], temporaries)


@lru_cache(maxsize=256)
def _kernel(layout: Layout, sizes: tuple[Var, ...]) -> Kernel:
    k, tiling = Builder(layout.name, layout.index_type), layout.tiling
    length, rows = layout.width * layout.channels, math.prod(layout.outer)
    with k.grid((ceil_div(length, tiling.lanes), ceil_div(rows, tiling.rows)), tiling.group) as (column, band):
        for x, lanes in vector_or_scalars(k, k.let(column * tiling.lanes), length, tiling.lanes):
            element = x if layout.within_pixel else x + lane_values(k.index_type, range(lanes))
            pixel, channel = (
                k.let(element // layout.channels, "pixel"),
                k.let(element % layout.channels, "channel"),
            )
            with k.loop("row", band * tiling.rows, minimum((band + 1) * tiling.rows, rows)) as row:
                at = unflatten(k, row, layout.outer)
                value = _blend(k, layout, layout.passes, [*at, pixel], channel, lanes)
                if isinstance(layout.result, Writer):
                    layout.result.write(k, [*at, x], value)
                else:
                    k.store(layout.result, row * length + x, value)
    return k.finish(sizes)


def _blend(
    k: Builder,
    layout: Layout,
    passes: Sequence[tuple[int, Pass]],
    at: Sequence[Index],
    channel: Expr,
    lanes: int,
) -> Expr:
    """The value at a pixel after these passes. The first is the innermost loop."""
    if not passes:
        return layout.source.read(k, [*at[:-1], at[-1] * layout.channels + channel], lanes)
    axis, last = passes[-1]
    return last.blend(
        k,
        at[axis],
        lanes,
        lambda tap: _blend(k, layout, passes[:-1], [*at[:axis], tap, *at[axis + 1 :]], channel, lanes),
    )
