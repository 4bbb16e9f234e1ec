"""Resize on a CPU: turns the knobs into the tables and the layout of the loop nest in `rows.py`."""

from typing import Any

import numpy as np

from tuner.backends.ir.expressions import BLOCK_BYTES
from tuner.backends.ir.grammar import type_of
from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Plan
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.resize.cpu.columns import Columns
from tuner.templates.resize.cpu.knobs import CpuResizeKnobs, Knobs
from tuner.templates.resize.cpu.open_windows import open_windows
from tuner.templates.resize.cpu.rows import Layout, Pixels, Ring, Stage, rows_kernel
from tuner.templates.resize.cpu.windows import Tiles, Windows
from tuner.templates.resize.family import Dimension
from tuner.templates.resize.meaning.taps import Taps
from tuner.templates.resize.open_taps import OpenTaps
from tuner.templates.resize.passes import Pass, Table
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import ceil_div, power_below, round_up
from tuner.templates.scheduling.sizing import ANY_EXTENT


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
        height = outer[down].length if late else outer[down].size
        _need(binder, tile, knobs.lanes)
        _need(binder, height, knobs.horizontal.rows * knobs.horizontal.by_columns)
        layout = Layout(
            name=self.workload.symbol,
            source=Accessor.bind(self.before, groups),
            result=Writer.bind(self.after, self.outputs, groups),
            outer=tuple(d.size for d in outer),
            down=down,
            last_row=height - 1,
            row=width * pixel,
            tile=tile,
            tiles=1 if width == knobs.width else ceil_div(width, knobs.width),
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
            tasks=knobs.tasks,
        )
        return self.finish(binder, [rows_kernel(layout), *self.border_kernels(binder)])

    def _has_unaligned_rows(self, row: Size) -> bool:
        """Whether some output row, of `row` elements, does not start on a cache line."""
        offset, strides = self.after.target
        return any(
            n * self.output.type.itemsize % 64
            for n in (row, offset, *(s for s in strides if self.typical(s) > self.typical(row)))
        )

    def _bind_pass(self, knobs: Knobs, d: int, binder: Binder, ring: tuple[Size, Size] | None = None) -> Pass:
        return Pass.bind(self.formats, knobs.arithmetic[d], self.table(d), binder, knobs.vector_bytes, ring)

    def _bind_ring(self, knobs: Knobs, elements: Size, binder: Binder) -> tuple[Ring, Pass | None]:
        order, rows, pitch = knobs.order, knobs.horizontal.rows, round_up(elements, 64)
        element, late = type_of(self.dtype), None
        if order.late is not None:
            rows += round_up(self.table(order.late).count, knobs.arithmetic[order.late].step) - 1
            late = self._bind_pass(knobs, order.late, binder, (rows, pitch))
            if len(order.dimensions) > 1:
                element = knobs.arithmetic[order.dimensions[-2]].result
        has_zeros = late is not None and late.reads_zero_row
        return Ring(element, rows, pitch, has_zeros), late

    def _bind_horizontal(self, knobs: Knobs, binder: Binder) -> tuple[Windows | Pixels | Columns, Stage | None]:
        d, channels, (staged, shape, parts, rows, fused, by_columns) = (
            len(self.dimensions) - 2,
            self.channels,
            knobs.horizontal,
        )
        arithmetic, element = knobs.arithmetic[d], staged or type_of(self.dtype)
        taps = self.table(d).padded(shape.depth if shape else arithmetic.step)
        firsts, origins, copied, span = _tiles(taps, knobs.width, bool(staged))
        length, stage = taps.length * channels, None
        if staged:
            length = upper_bound(span * channels, shape.row_needed(taps.count, channels) if shape else 0)
            lanes = min(knobs.lanes, power_below(self.typical(copied * channels)))
            _need(binder, copied * channels, lanes)
            table = binder.table("origins", origins) if origins.any() else None
            stage = Stage(staged, table, channels, copied * channels, length, lanes)
        if by_columns:
            for extent in (taps.length, taps.size):
                _need(binder, extent * channels, BLOCK_BYTES)
            return Columns(self._bind_pass(knobs, d, binder), channels, taps.length, taps.size, rows), stage
        if not shape:
            lanes = min(knobs.lanes, power_below(self.typical(channels)))
            _need(binder, channels, lanes)
            return Pixels(self._bind_pass(knobs, d, binder), channels, knobs.width, lanes), stage
        if isinstance(taps, Taps):
            tiles = Tiles(firsts, knobs.width, origins, channels, element, length, exact=fused)
            return Windows.bind(self.formats, arithmetic, shape, parts, taps, tiles, binder), stage
        self._reach.state_needs(shape, binder)
        windows = open_windows(self.formats, arithmetic, shape, parts, taps, (element, channels, length), fused, binder)
        _need(binder, taps.size * channels, parts * shape.outputs * fused)
        if not staged:
            binder.need_margin(ANY_EXTENT, length - shape.row_needed(taps.count, channels))
        return windows, stage


def _need(binder: Binder, extent: Size, at_least: int) -> None:
    """Images that are too small in any way share one slow variant."""
    if at_least > 1 and not isinstance(extent, int):
        binder.need_margin(ANY_EXTENT, extent - at_least)


def _tiles(taps: Table, width: Any, are_staged: bool) -> tuple[Array, Array, Any, Any]:
    """Each tile's first output pixel and first staged input pixel, then the pixels that it copies and that it reads."""
    if isinstance(taps, OpenTaps):
        return np.zeros(1, np.int64), np.zeros(1, np.int64), taps.length, upper_bound(taps.length, taps.count)
    firsts = np.minimum(np.arange(0, taps.size, width), taps.size - width)
    if not are_staged:
        return firsts, np.zeros(len(firsts), np.int64), 0, 0
    # Every tile stages the same number of pixels, from its own origin.
    starts = np.lib.stride_tricks.sliding_window_view(taps.starts, width)[firsts]
    span = int((starts.max(axis=1) - starts.min(axis=1)).max()) + taps.count
    copied = min(span, taps.length)
    return firsts, np.minimum(starts.min(axis=1), taps.length - copied, dtype=np.int64), copied, span
