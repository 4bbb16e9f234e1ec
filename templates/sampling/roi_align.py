"""RoI align, with channels in the lanes. An item computes a tile of one region's bins, for a block of channels."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property, partial, reduce
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, floor, maximum, minimum, select, zeros
from tuner.backends.ir.grammar import I32, Const, Expr, Index
from tuner.backends.runtime.plan import Plan
from tuner.templates.lowering.folds import combined
from tuner.templates.operators.indexed import checked_index
from tuner.templates.sampling.meaning import MOST_SAMPLES, RoiAlign
from tuner.templates.sampling.planes import ChannelsAlgorithm, Knobs
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, unflatten
from tuner.templates.scheduling.space import Pick


class _Axis(NamedTuple):
    """A region along one axis of the image."""

    start: Expr
    size: Expr  # of a bin
    samples: Expr  # in a bin
    length: Index

    def sample(self, k: Builder, number: Index, sample: Expr) -> tuple[Expr, list[tuple[Expr, Expr]]]:
        """Whether a sample of a bin is inside, and its two pixels with their weights."""
        real = self.size.type
        bin_at, sample_at, count, last = (
            convert(k.index(n), real) for n in (number, sample, self.samples, self.length - 1)
        )
        x = k.let(self.start + bin_at * self.size + (sample_at + 0.5) * self.size / count)
        clamped = k.let(select(x > last, last, select(x > 0.0, x, 0.0)))
        low, t = k.let(minimum(k.index(convert(clamped, I32)), self.length - 1)), k.let(clamped - floor(clamped))
        is_inside = k.let((x >= -1.0) & (x <= convert(k.index(self.length), real)))
        return is_inside, [(low, k.let(1.0 - t)), (k.let(minimum(low + 1, self.length - 1)), t)]


class RoiAlignAlgorithm(ChannelsAlgorithm):
    name = "roi_align"

    @cached_property
    def op(self) -> RoiAlign:
        assert isinstance(self.node.op, RoiAlign)
        return self.node.op

    @property
    def _reads(self) -> int:
        return 4 * (self.op.samples or 2) ** 2

    def knobs(self, pick: Pick) -> Knobs:
        reads = self.typical(self.node.shape[0]) * self.points * self._reads
        pays = self.image.stride(-1) != 1 and 8 * reads >= self.typical(self.operands[0].shape[0] * self.pixels)
        return self.pick_knobs(pick, 8, pays and self.device.is_host, self._reads)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        return self.features(knobs, self._reads)

    def lower(self, knobs: Knobs) -> Plan:
        (binder, slots), lanes = self.start(knobs), knobs.lanes
        k = Builder(self.workload.symbol, binder.index_type)
        tile = k.allocate("tile", self.real, lanes * knobs.block)
        with knobs.grid.items(k) as (row, column):
            # The regions of one block follow each other, so that its part of the image stays in the cache.
            block, region = unflatten(k, row, [ceil_div(self.channels, knobs.block), self.node.shape[0]])
            batch, *given = (k.let(self.reader(operand, [[0]]).read(k, [region])) for operand in range(1, 6))
            read = self.pixel_reader(k, knobs, k.let(checked_index(k, batch, self.operands[0].shape[0])), block)
            axes = [_Axis(given[n], given[n + 2], self._count(k, given[n + 2]), self.lengths[n]) for n in (0, 1)]
            first = k.let(minimum(column * lanes, self.points - lanes))
            with k.loop("bin", first, first + lanes) as number:
                for vector, value in enumerate(self._pooled(k, knobs, read, axes, unflatten(k, number, self.op.bins))):
                    k.store(tile, (number - first) * knobs.block + vector * lanes, value)
            self.write_tile(k, knobs, tile, region, block, first)
        packing = [self.pack(knobs, binder.index_type, None)] if knobs.packs else []
        return self.finish(binder, [*packing, k.finish()], slots)

    def _count(self, k: Builder, size: Expr) -> Expr:
        if self.op.samples:
            return k.index(self.op.samples)
        clamped = select(size > MOST_SAMPLES, MOST_SAMPLES, select(size > 0.0, size, 0.0))
        return k.let(0 - k.index(convert(floor(0.0 - clamped), I32)))

    def _pooled(
        self, k: Builder, knobs: Knobs, read: Callable[[Index, Index], Expr], axes: Sequence[_Axis], at: Sequence[Index]
    ) -> list[Expr]:
        """One bin's vectors."""
        of, kind, (rows, columns) = self.real.times(knobs.lanes), "sum" if self.op.mode == "avg" else "max", axes
        count, combine = k.let(rows.samples * columns.samples), partial(combined, kind)
        initial = zeros(of) if kind == "sum" else select(count > 0, Const(of, -math.inf), 0.0)
        totals = [k.variable(initial, "total") for _ in range(knobs.vectors)]
        with k.loop("y", 0, rows.samples) as down:
            is_row_inside, ys = rows.sample(k, at[0], down)
            with k.loop("x", 0, columns.samples) as across:
                is_column_inside, xs = columns.sample(k, at[1], across)
                with k.when(is_row_inside & is_column_inside):
                    taps = [(k.let(y * columns.length + x), k.let(a * b)) for y, a in ys for x, b in xs]
                    for vector, total in enumerate(totals):
                        terms = (k.let(read(pixel, vector) * weight) for pixel, weight in taps)
                        k.assign(total, combine(total, reduce(lambda a, b: k.let(combine(a, b)), terms)))
                with k.otherwise():
                    for total in totals:
                        k.assign(total, combine(total, zeros(of)))
        return [total / convert(k.index(maximum(count, 1)), self.real) if kind == "sum" else total for total in totals]
