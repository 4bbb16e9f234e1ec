"""A product with only a few rows, on work-groups. Its time is that of reading the right operand once.

A team of work-items shares the depth of each vector of columns, so that many loads are in flight. Where the right
operand is contiguous along the depth, its vectors lie that way, and a team takes one column.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum, shuffle
from tuner.backends.ir.grammar import Expr, Index
from tuner.backends.ir.sizes.symbols import content
from tuner.backends.runtime.plan import Plan
from tuner.templates.contraction.family import ContractionAlgorithm, Product
from tuner.templates.contraction.gpu.parts import Parts, outputs_of
from tuner.templates.contraction.gpu.tiles import FEW_ROWS
from tuner.templates.contraction.packing import panel_width
from tuner.templates.lowering.folds import across_lanes
from tuner.templates.lowering.microkernel.gpu import QUAD
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.teams import Team
from tuner.templates.operators.window import Window
from tuner.templates.scheduling.knobs import BUSY_ITEMS, pick_parts, possible_parts
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_above, power_below, unflatten
from tuner.templates.scheduling.space import Pick

_MOST_ROWS = 16
_SIDES = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_MOST_TURNS = 32
"""Of a work-item's loop, before the default splits the depth to have more loads in flight."""


@dataclass(frozen=True)
class Knobs:
    lanes: int  # along the columns
    rows: int
    across: int  # teams in a work-group
    team: int
    unroll: int
    parts: Parts


class MatrixVector(ContractionAlgorithm[Knobs]):
    name = "matrix_vector"

    @cached_property
    def product(self) -> Product:
        return min(self.products, key=lambda product: self.sizing.lengths[product.rows])

    def applies(self) -> bool:
        if not (self.device.groups and super().applies()):
            return False
        product = self.product
        is_plain = product.groups == 1 and product.window == Window.pointwise(product.rows)
        return is_plain and not (isinstance(product.rows, int) and product.rows > _MOST_ROWS)

    @property
    def _many(self) -> Any:
        """Stands for many rows among the extents that a variant relaxes."""
        return -1 - self.product.rows

    def is_preferred(self) -> bool:
        product, sizing = self.product, self.sizing
        has_few = sizing.expects_at_most(product.rows, FEW_ROWS) and self._many not in sizing.relaxed
        rows = product.rows * (product.batches if product.shares_right else 1)
        return not self.device.is_host and has_few and self.typical(rows) <= FEW_ROWS

    @cached_property
    def _along_depth(self) -> bool:
        product = self.product
        return not product.packed and product.right.stride(-2) == 1 and product.right.stride(-1) != 1

    @cached_property
    def _quad(self) -> int:
        """The steps that a work-item takes at once, with one load of the left operand."""
        quad = min(QUAD, self.native_lanes)
        return quad if content(self.product.depth) % quad == 0 else 1

    def knobs(self, pick: Pick) -> Knobs:
        product, limits, units = self.product, self.device.groups, self.device.threads
        assert limits
        batches, height, columns = map(self.typical, (product.batches, product.rows, product.columns))
        quads, widest = (
            ceil_div(self.typical(product.depth), self._quad),
            1 if self._along_depth else panel_width(columns),
        )
        lanes = pick("lanes", (1, 2, 4, 8, 16), min(QUAD, self.native_lanes), lambda n: n <= widest)
        rows = pick("tile_rows", (1, 2, 4), power_above(height), lambda n: n <= power_above(height))
        vectors, blocks = ceil_div(columns, lanes), batches * ceil_div(height, rows)
        room = limits.local_bytes // (rows * lanes * self.element.itemsize)
        items = min(limits.items, room, _SIDES[-1], limits.items_by_axis[0])
        # A GPU reads 32 bytes at least. A narrower work-group wastes some, which costs less than a second launch.
        sector = 1 if self._along_depth else max(1, 32 // (lanes * self.element.itemsize))
        wanted = min(4 * sector, power_below(blocks * vectors // units)) if blocks * vectors >= units else sector
        wanted = max(wanted, BUSY_ITEMS // power_below(quads))
        across = pick("group_columns", _SIDES, wanted, lambda n: n == 1 or n <= min(items, power_above(vectors)))
        groups = blocks * ceil_div(vectors, across)
        possible = possible_parts(self.device, usual := batches * height * columns, quads)
        filling = min(ceil_div(units, groups), quads * across // BUSY_ITEMS)
        wanted = max(filling, min(ceil_div(8 * units, groups), quads * across // (items * _MOST_TURNS)))
        parts = Parts(product, self.element, pick_parts(pick, outputs_of(product), usual, possible, wanted))
        own = ceil_div(quads, self.typical(parts.count))

        def is_allowed(team: int) -> bool:
            """PoCL 3.1 aborts on some barriers in a work-group of two."""
            return team == 1 or (2 < team * across <= items and team <= power_above(own))

        team = pick("team", _SIDES, max(power_below(own), BUSY_ITEMS // across), is_allowed)
        return Knobs(lanes, rows, across, team, pick("unroll", (1, 2, 4, 8), 2 if rows > 1 else 4), parts)

    def _extents(self, knobs: Knobs) -> list[Any]:
        """Of the work-groups."""
        product = self.product
        blocks = ceil_div(product.rows, knobs.rows), ceil_div(product.columns, knobs.lanes * knobs.across)
        return [knobs.parts.count, product.batches, *blocks]

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        parts, *others = map(self.typical, self._extents(knobs))
        groups, turns = parts * others[0] * others[1] * others[2], self.typical(self.product.depth) / parts / knobs.team
        return LoopFeatures(
            operations=groups * knobs.team * knobs.across * (turns * (knobs.rows * knobs.lanes + 3) + 20 * knobs.rows),
            vector_bytes=(self._quad if self._along_depth else knobs.lanes) * self.element.itemsize,
            inner_iterations=turns / self._quad / knobs.unroll,
            tasks=groups,
            group=knobs.team * knobs.across,
            sums=knobs.rows,
        )

    def lower(self, knobs: Knobs) -> Plan:
        product, parts, lanes, extents = self.product, knobs.parts, knobs.lanes, self._extents(knobs)
        binder, items = self.binder(*parts.temporaries), knobs.team * knobs.across
        binder.need(product.columns, lanes)
        if self.is_preferred():
            binder.need_margin(self._many, _MOST_ROWS - product.rows)
        k = Builder(self.workload.symbol, binder.index_type)
        with k.grid([extents[0] * extents[1] * extents[2] * extents[3] * items], [items]) as (item,):
            part, batch, down, across = unflatten(k, k.let(item // items), extents)
            sides = [knobs.across, knobs.team][:: 1 if self._along_depth else -1]
            number, member = unflatten(k, k.let(item % items), sides)[:: 1 if self._along_depth else -1]
            team = Team(knobs.team, member, knobs.across, number, self._along_depth)
            wanted = k.let((across * knobs.across + number) * lanes)
            column, top = k.let(minimum(wanted, product.columns - lanes)), k.let(down * knobs.rows)
            rows = [k.let(minimum(top + n, product.rows - 1)) for n in range(knobs.rows)]
            totals = self._sums(k, knobs, parts.span(k, part, product.depth // self._quad), batch, rows, column, member)
            totals = [team.merged(k, "sum", (total,))[0] for total in totals]
            held, result = k.allocate("totals", self.element, knobs.rows * lanes), parts.writer()
            for n, total in enumerate(totals):
                k.store(held, n * lanes, total)
            wide, count = lanes if result.is_contiguous(-1) else 1, knobs.rows * lanes
            with (
                k.when(k.index(member).eq(0) & (wanted < product.columns)),
                k.loop("n", 0, count, wide, count // wide) as at,
            ):
                place = [part * product.batches + batch, top + at // lanes, column + at % lanes]
                with k.when(top + at // lanes < product.rows):
                    result.write(k, place, k.load(held, at, wide))
        joins = parts.joins(binder, self.workload.symbol, self.device)
        return self.finish(binder, [k.finish(), *joins], parts.temporaries)

    def _sums(
        self,
        k: Builder,
        knobs: Knobs,
        span: tuple[Index, Index],
        batch: Index,
        rows: list[Expr],
        column: Expr,
        member: Index,
    ) -> list[Expr]:
        """One work-item's share of each row's sum."""
        product, quad, start = self.product, self._quad, self.product.start(k, 0, column)
        lanes = quad if self._along_depth else knobs.lanes
        sums = Sums.zeroed(k, knobs.rows, 1, self.element.times(lanes), product.step)
        with k.loop("step", (span[0] + member) * quad, span[1] * quad, knobs.team * quad, knobs.unroll) as step:
            lefts = [k.let(product.left.read(k, [batch, row, step], quad)) for row in rows]
            if self._along_depth:
                sums.add_products(lefts, [k.let(product.right.along(k, [batch, 0, step, start], -2, quad))])
            for n in () if self._along_depth else range(quad):
                right = k.let(product.read_right(k, batch, 0, step + n, start, knobs.lanes))
                sums.add_products([shuffle([left], [n]) for left in lefts], [right])
        return [across_lanes(k, "sum", (total,))[0] if self._along_depth else total for total in sums]
