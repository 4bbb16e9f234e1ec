"""Resize on a CPU: turns the knobs into the tables and the layout of the loop nest in `rows.py`."""

import numpy as np

from tuner.backends.ir.grammar import type_of
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.resize.cpu.knobs import CpuResizeKnobs, Knobs
from tuner.templates.resize.cpu.rows import Layout, Pixels, Ring, Stage, rows_kernel
from tuner.templates.resize.cpu.windows import Tiles, Windows
from tuner.templates.resize.family import Dimension
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import ceil_div, power_below, round_up


class CpuResize(CpuResizeKnobs):
    name = "resize"

    def applies(self) -> bool:
        return not self.device.groups

    def lower(self, knobs: Knobs) -> Plan:
        binder, order, dimensions = self.binder(), knobs.order, self.dimensions
        across, pixel = self._along_row(order)
        inner, width, tile = 1 if order.horizontal is None else 2, across.size, knobs.width * pixel
        # A single row gets an outer axis of length 1, so that a strip always has an axis to iterate over.
        outer = dimensions[:-inner] or [Dimension((), 1, None, -1)]
        groups = [d.loops for d in outer] + [sum((d.loops for d in dimensions[-inner:]), ())]
        down = len(outer) - 1 if order.late is None else order.late

        horizontal, stage = (None, None) if order.horizontal is None else self._bind_horizontal(knobs, binder)
        ring, late = None, None
        if order.late is not None or (horizontal and not knobs.horizontal.fused):
            ring, late = self._bind_ring(knobs, tile + (horizontal.overhang if horizontal else 0), binder)
        layout = Layout(
            name=self.workload.symbol,
            source=Accessor.bind(self.before, groups, binder),
            result=Writer.bind(self.after, self.outputs, groups, binder),
            outer=tuple(binder.size(d.size) for d in outer),
            down=down,
            last_row=binder.size((outer[down].length if late else outer[down].size) - 1),
            row=binder.size(width * pixel),
            tile=binder.size(tile),
            tiles=binder.size(ceil_div(width, knobs.width)),
            early=tuple((d, self._bind_pass(knobs, d, binder)) for d in order.early),
            stage=stage,
            horizontal=horizontal,
            ring=ring,
            late=late,
            rows=knobs.horizontal.rows,
            fused=knobs.horizontal.fused,
            lanes=knobs.lanes,
            stores=knobs.stores,
            realigns=knobs.stores in ("aligned", "streaming") and self._has_unaligned_rows(width * pixel),
            ahead=knobs.ahead,
            tasks=binder.size(knobs.tasks),
        )
        return self.finish(binder, [rows_kernel(layout, binder.variables), *self.border_kernels(binder)])

    def _has_unaligned_rows(self, row: int) -> bool:
        """Whether some output row, of `row` elements, does not start on a cache line."""
        offset, strides = self.after.target
        return any(n * self.output.type.itemsize % 64 for n in (row, offset, *(s for s in strides if s > row)))

    def _bind_pass(self, knobs: Knobs, d: int, binder: Binder, ring: tuple[int, int] | None = None) -> Pass:
        return Pass.bind(self.formats, knobs.arithmetic[d], self.taps(d), binder, knobs.vector_bytes, ring)

    def _bind_ring(self, knobs: Knobs, elements: int, binder: Binder) -> tuple[Ring, Pass | None]:
        order, rows, pitch = knobs.order, knobs.horizontal.rows, round_up(elements, 64)
        element, late = type_of(self.dtype), None
        if order.late is not None:
            rows += round_up(self.taps(order.late).count, knobs.arithmetic[order.late].step) - 1
            late = self._bind_pass(knobs, order.late, binder, (rows, pitch))
            if len(order.dimensions) > 1:
                element = knobs.arithmetic[order.dimensions[-2]].result
        counted = late is not None and not late.unrolled
        has_zeros = late is not None and late.reads_zero_row
        return Ring(element, binder.size(rows) if counted else rows, binder.size(pitch), has_zeros), late

    def _bind_horizontal(self, knobs: Knobs, binder: Binder) -> tuple[Windows | Pixels, Stage | None]:
        d, channels, (staged, shape, parts, _, fused) = len(self.dimensions) - 2, self.channels, knobs.horizontal
        taps = self.taps(d).padded(shape.depth if shape else knobs.arithmetic[d].step)
        firsts = np.minimum(np.arange(0, taps.size, knobs.width), taps.size - knobs.width)
        origins, length, stage = np.zeros(len(firsts), np.int64), taps.length * channels, None
        if staged:
            # Every tile stages the same number of pixels, from its own origin.
            starts = np.lib.stride_tricks.sliding_window_view(taps.starts, knobs.width)[firsts]
            span = int((starts.max(axis=1) - starts.min(axis=1)).max()) + taps.count
            copied = min(span, taps.length)
            origins = np.minimum(starts.min(axis=1), taps.length - copied, dtype=np.int64)
            length = max(span * channels, shape.row_needed(taps.count, channels) if shape else 0)
            stage = Stage(
                type=staged,
                origins=binder.table("origins", origins * channels),
                copied=binder.size(copied * channels),
                length=binder.size(length),
                lanes=min(knobs.lanes, power_below(copied * channels)),
            )
        if shape:
            tiles = Tiles(firsts, knobs.width, origins, channels, staged or type_of(self.dtype), length, exact=fused)
            return Windows.bind(self.formats, knobs.arithmetic[d], shape, parts, taps, tiles, binder), stage
        lanes = min(knobs.lanes, power_below(channels))
        return Pixels(self._bind_pass(knobs, d, binder), binder.size(channels), binder.size(knobs.width), lanes), stage
