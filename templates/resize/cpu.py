"""Resize on a CPU: the knobs, their defaults, and the tables for the loop nest in `rows.py`."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np

from tuner.backends.ir import Type, type_of
from tuner.backends.plan import Plan
from tuner.templates.accessor import Accessor
from tuner.templates.knobs import Stores, pick_stores, pick_tasks
from tuner.templates.loops import ceil_div, power_below, round_up
from tuner.templates.resize.arithmetic import Arithmetic
from tuner.templates.resize.family import Dimension, ResizeSchedule
from tuner.templates.resize.passes import Pass
from tuner.templates.resize.rows import Layout, Pixels, Stage, rows_kernel
from tuner.templates.resize.windows import Method, Reach, Shape, Windows, row_needed, shape_for
from tuner.templates.schedule import Binder
from tuner.templates.space import Pick

Row = Literal["pixels", "channels"]
_METHODS = (*get_args(Method), "pixel", "none")


@dataclass(frozen=True)
class Order:
    """The passes, by their dimensions. They run in the order of these fields."""

    early: tuple[int, ...]  # blend whole input rows
    horizontal: int | None  # along the row
    late: int | None  # blends rows from the ring

    @property
    def dimensions(self) -> list[int]:
        return [d for d in (*self.early, self.horizontal, self.late) if d is not None]


@dataclass(frozen=True)
class Knobs:
    order: Order
    arithmetic: dict[int, Arithmetic]
    staged: Type | None
    shape: Shape | None
    parts: int
    rows: int
    lanes: int
    width: int
    stores: Stores
    tasks: int


class CpuResize(ResizeSchedule[Knobs]):
    template = "resize.cpu"
    version = 1

    @cached_property
    def reach(self) -> Reach:
        taps = self.dimensions[-2].taps
        assert taps
        return Reach(taps, self.channels)

    def _order(self, row: Row, ring: bool) -> Order | None:
        resized = [d for d in reversed(range(len(self.dimensions))) if self.dimensions[d].taps]
        horizontal = resized.pop(0) if row == "pixels" else None
        if ring and not resized:
            return None
        order = Order(tuple(resized[ring:]), horizontal, resized[0] if ring else None)
        return order if self.allows(order.dimensions) else None

    def _cost(self, order: Order | None) -> float:
        """Roughly, vector operations. A horizontal tap costs a few times as much as one between rows."""
        if order is None:
            return math.inf
        extents = [dimension.length for dimension in self.dimensions]
        for d, dimension in enumerate(self.dimensions):
            if dimension.taps:  # pixels that no tap reads are skipped, except along a row
                skipped = dimension.size * dimension.taps.count
                extents[d] = extents[d] if d == order.horizontal else min(extents[d], skipped)
        cost = 0.0
        for d in order.dimensions:
            taps = self.dimensions[d].taps
            assert taps
            extents[d] = taps.size
            cost += (
                math.prod(extents)
                * (taps.count + 1)
                * (3 if d == order.horizontal and self.channels < 8 else 1)
            )
        return cost + self.elements * (order.late is None and order.horizontal is not None)

    def knobs(self, pick: Pick) -> Knobs:
        device, formats, channels = self.device, self.formats, self.channels
        element = type_of(self.dtype)

        # A row is the last resized axis with its channels, or, where they are many, the channels alone.
        def has_order(row: Row) -> bool:
            return (row == "pixels" or channels >= 8) and any(
                self._order(row, ring) for ring in (False, True)
            )

        row: Row = pick("row", get_args(Row), "channels" if channels >= 256 else "pixels", has_order)
        # With a ring, input rows are resampled first and kept; without, they are blended first.
        orders = {ring: self._order(row, ring) for ring in (False, True)}
        cheaper = row == "pixels" and self._cost(orders[True]) <= self._cost(orders[False])
        order = orders[pick("ring", (False, True), cheaper, lambda ring: orders[ring] is not None)]
        assert order
        choice = not self.op.rounds_each_pass(self.dtype) and formats.allows_fixed
        fixed = pick("fixed_point", (False, True), True, lambda f: choice or not f)
        passes = order.dimensions
        arithmetic = {d: formats.arithmetic(fixed, d == passes[0], d == passes[-1]) for d in passes}
        vector_bytes = pick(
            "vector_bytes",
            (16, 32, 64),
            device.vector_bytes,
            lambda n: device.vector_bytes // 2 <= n <= device.vector_bytes,
        )
        staged, shape, parts, rows = self._pick_horizontal(pick, order, arithmetic, vector_bytes)

        # Rows are cut into tiles, for a ring that stays in the cache, or to share a few long rows.
        across = self.dimensions[-1 if order.horizontal is None else -2]
        pixel = 1 if order.horizontal is None else channels
        late = self.dimensions[order.late].taps if order.late is not None else None
        held = (late.count if late else 1) + across.length / across.size
        fitting = int(device.cache_bytes[1] / 4 / held / arithmetic[passes[-1]].operand.itemsize)
        whole = across.size * pixel
        if self.elements < 4 * device.threads * whole:
            fitting = min(fitting, 4096)
        tile = pick(
            "tile",
            (0, 256, 1024, 4096, 16384),
            0 if whole <= fitting else max(256, fitting),
            lambda n: n == 0 or pixel <= n < whole,
        )
        width = min(
            across.size,
            round_up(ceil_div(across.size, ceil_div(whole, tile or whole)), 64 // math.gcd(64, pixel)),
        )

        native = vector_bytes // (4 if element.bits < 32 and self.op.mode != "nearest" else element.itemsize)
        narrowest = self.output.type.itemsize
        lanes = pick(
            "lanes",
            (1, 2, 4, 8, 16, 32, 64, 128),
            min(4 * native, max(native, 64 // narrowest)),
            lambda n: min(native, power_below(width * pixel)) <= n <= min(8 * native, width * pixel),
        )
        stores = pick_stores(pick, device, self.workload.output.nbytes, whole * narrowest, lanes * narrowest)
        work = self.bytes_moved + int(self._cost(order))
        tasks = pick_tasks(pick, device, work, self.elements // (width * pixel))
        return Knobs(order, arithmetic, staged, shape, parts, rows, lanes, width, stores, tasks)

    def _pick_horizontal(
        self, pick: Pick, order: Order, arithmetics: dict[int, Arithmetic], vector_bytes: int
    ) -> tuple[Type | None, Shape | None, int, int]:
        """The type of the staged row if there is one, the windows, their number and the rows done at once."""
        taps, channels = self.dimensions[-2].taps, self.channels
        assert taps
        along, element = order.horizontal is not None, type_of(self.dtype)
        arithmetic = arithmetics[len(self.dimensions) - 2]

        # A staged row is a copy in scratch: of the early passes' blend, or of the input, already converted.
        short = taps.length * channels < 2 * vector_bytes or taps.length <= taps.count
        needed = along and (bool(order.early) or short)
        converts = element.kind == "f" and element != arithmetic.operand
        stage = pick("stage", (False, True), converts, lambda s: s == needed or (s and along))
        staged = (
            None if not stage else arithmetics[order.early[-1]].result if order.early else arithmetic.operand
        )

        shapes: dict[str, Shape | None] = {}
        costs = {
            "pixel": (taps.count * 2 / arithmetic.step + 3) * self._pixel_vectors(arithmetic, vector_bytes)
        }
        for method in get_args(Method) if along and channels <= 64 else ():
            shape = shapes[method] = shape_for(
                method, staged or element, arithmetic, vector_bytes, self.reach
            )
            if shape and shape.depth < 2 * max(taps.count, 2):
                if stage or row_needed(shape, taps, channels) <= taps.length * channels:
                    costs[method] = shape.cost(taps.count)
        if channels < 4 and len(costs) > 1:
            del costs["pixel"]
        if not along:
            costs = {"none": 0}
        shape = shapes.get(
            pick("horizontal", _METHODS, min(costs, key=costs.__getitem__), costs.__contains__)
        )

        # Each sum takes a register. Narrow results, and dot's, are cheaper to finish several at a time.
        least = shape.depth // arithmetic.step if shape else 1
        sums = max(arithmetic.limbs, 1) * least
        narrows = arithmetic.result.bits < 32 and arithmetic.limbs == 1
        unroll = pick(
            "unroll",
            (1, 2, 4),
            2 if narrows else 1,
            lambda n: n == 1 or (shape is not None and n * sums <= 8),
        )
        late = self.dimensions[order.late].taps if order.late is not None else None
        skips = late is not None and late.length > late.size * late.count
        rows = pick(
            "rows",
            (1, 2, 4),
            power_below(late.count) if late and skips else 4 if arithmetic.step == 2 and late else 2,
            lambda n: n == 1 or (shape is not None and n * unroll * sums <= 8 + 8 * (vector_bytes == 64)),
        )
        return staged, shape, unroll * least, rows

    def _pixel_vectors(self, arithmetic: Arithmetic, vector_bytes: int) -> float:
        """Vector operations for each element, when pixels are blended one by one."""
        lanes = min(
            power_below(self.channels), vector_bytes // arithmetic.operand.itemsize // arithmetic.step
        )
        return ceil_div(self.channels, lanes) / self.channels

    def lower(self, knobs: Knobs) -> Plan:
        binder, order, dimensions = self.binder(), knobs.order, self.dimensions
        inner = 1 if order.horizontal is None else 2
        across, pixel = dimensions[-inner], 1 if order.horizontal is None else self.channels
        # A lone row gets an axis of one row, so that there is always one to walk down.
        outer = dimensions[:-inner] or [Dimension((), 1, None, -1)]
        groups = [d.loops for d in outer] + [sum((d.loops for d in dimensions[-inner:]), ())]
        down = len(outer) - 1 if order.late is None else order.late

        def bind(d: int) -> Pass:
            taps = dimensions[d].taps
            assert taps
            return Pass.bind(self.formats, knobs.arithmetic[d], taps, binder)

        late = None if order.late is None else bind(order.late)
        ring_rows = knobs.rows
        if late:
            taps = dimensions[down].taps
            assert taps
            ring_rows += round_up(taps.count, late.arithmetic.step) - 1
        horizontal, stage = (None, None) if order.horizontal is None else self._bind_horizontal(knobs, binder)
        overhang = horizontal.overhang if isinstance(horizontal, Windows) else 0
        counted = late is not None and not late.unrolled
        layout = Layout(
            name=self.workload.symbol,
            source=Accessor.bind(self.before, groups, binder),
            result=Accessor.bind(self.after, groups, binder),
            output=self.output,
            outer=tuple(binder.size(d.size) for d in outer),
            down=down,
            last_row=binder.size((outer[down].length if late else outer[down].size) - 1),
            row=binder.size(across.size * pixel),
            tile=binder.size(knobs.width * pixel),
            tiles=binder.size(ceil_div(across.size, knobs.width)),
            early=tuple((d, bind(d)) for d in order.early),
            stage=stage,
            horizontal=horizontal,
            late=late,
            ring_type=knobs.arithmetic[order.dimensions[-2]].result
            if late and len(order.dimensions) > 1
            else type_of(self.dtype),
            # Taps that are counted at run time find their rows with a mask, not a division.
            ring_rows=binder.size(1 << (ring_rows - 1).bit_length()) if counted else ring_rows,
            ring_masked=counted,
            ring_pitch=binder.size(round_up(knobs.width * pixel + overhang, 64)),
            rows=knobs.rows,
            lanes=knobs.lanes,
            stores=knobs.stores,
            tasks=binder.size(knobs.tasks),
        )
        return self.finish(binder, [rows_kernel(layout, binder.variables)])

    def _bind_horizontal(self, knobs: Knobs, binder: Binder) -> tuple[Windows | Pixels, Stage | None]:
        taps, channels, shape = self.dimensions[-2].taps, self.channels, knobs.shape
        assert taps
        arithmetic = knobs.arithmetic[len(self.dimensions) - 2]
        taps = taps.padded(shape.depth if shape else arithmetic.step)
        firsts = np.minimum(np.arange(0, taps.size, knobs.width), taps.size - knobs.width)
        pixels = firsts[:, None] + np.arange(knobs.width)

        origins, length, stage = np.zeros(len(pixels), np.int64), taps.length * channels, None
        if knobs.staged:
            # Every tile stages the same number of pixels, from its own origin.
            starts = taps.starts[pixels]
            span = int((starts.max(axis=1) - starts.min(axis=1)).max()) + taps.count
            copied = min(span, taps.length)
            origins = np.minimum(starts.min(axis=1), taps.length - copied)
            length = max(span * channels, row_needed(shape, taps, channels) if shape else 0)
            stage = Stage(
                type=knobs.staged,
                origins=binder.table("origins", origins * channels),
                copied=binder.size(copied * channels),
                length=binder.size(length),
                lanes=min(knobs.lanes, power_below(copied * channels)),
            )
        if shape:
            row = (knobs.staged or type_of(self.dtype), length)
            bound = Windows.bind(
                self.formats, arithmetic, shape, knobs.parts, taps, channels, pixels, origins, row, binder
            )
            return bound, stage
        blend = Pass.bind(self.formats, arithmetic, taps, binder)
        lanes = min(knobs.lanes, power_below(channels))
        return Pixels(blend, binder.size(channels), binder.size(knobs.width), lanes), stage
