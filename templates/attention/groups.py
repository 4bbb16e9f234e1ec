"""Attention on work-groups. Each takes a block of queries, and a team of its work-items shares each query.

stage the queries in local memory
for each block of keys: stage them, and their values
    a work-item scores a few keys for its queries, and the team finds each query's largest score
    it stores their weights in local memory
    sums[query][vector] += weights[query][key] * values[key][vector], for its own vectors of columns

Where the queries are too few to fill the device, the keys are split into parts, which a second launch joins.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import concatenate, minimum, select, shuffle, zeros
from tuner.backends.ir.grammar import Buffer, Expr, Index, Kernel
from tuner.backends.runtime.plan import Plan, Slot
from tuner.templates.attention.family import AttentionAlgorithm, greater
from tuner.templates.lowering.microkernel.gpu import QUAD
from tuner.templates.lowering.microkernel.sums import Sums, multiply_add
from tuner.templates.lowering.teams import Team
from tuner.templates.scheduling.knobs import BUSY_ITEMS, busy_group, pick_parts, possible_parts
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_above, round_up, share, unflatten
from tuner.templates.scheduling.space import Pick

_TEAMS = (4, 8, 16, 32, 64)
_COUNTS = (1, 2, 4, 8, 16, 32)
_TILE_SIDES = (1, 2, 4)
_MOST_SUMS = 64
"""Of a work-item."""


@dataclass(frozen=True)
class Knobs:
    team: int
    teams: int
    rows: int  # queries of a team
    keys: int  # of a work-item, in a block
    lanes: int  # along the columns
    parts: Any

    @property
    def height(self) -> int:
        return self.teams * self.rows

    @property
    def block(self) -> int:
        return self.team * self.keys


class _Local(NamedTuple):
    """A matrix in local memory. Its lines are padded, which spreads a column over the banks."""

    k: Builder
    buffer: Buffer
    length: int

    def load(self, line: Index, position: Index, lanes: int) -> Expr:
        return self.k.load(self.buffer, line * (self.length + QUAD) + position, lanes)

    def store(self, line: Index, position: Index, value: Expr) -> None:
        self.k.store(self.buffer, line * (self.length + QUAD) + position, value)


class AttentionGroups(AttentionAlgorithm[Knobs]):
    name = "attention_groups"

    def _local_shapes(self, height: int, block: int) -> list[tuple[int, int]]:
        """Of the queries, the keys, the values and the weights."""
        return [(height, self.depth), (block, self.depth), (block, self.width), (height, block)]

    def _fits(self, team: int, teams: int = 1, rows: int = 1, keys: int = 1) -> bool:
        limits, height = self.device.groups, teams * rows
        assert limits
        elements = sum(lines * (n + QUAD) for lines, n in self._local_shapes(height, team * keys)) + 2 * height * team
        has_items = team * teams <= min(limits.items, limits.items_by_axis[0], 256)
        has_registers = rows * ceil_div(self.width, team) <= _MOST_SUMS
        return has_items and has_registers and elements * self.element.itemsize <= limits.local_bytes

    def applies(self) -> bool:
        return bool(self.device.groups) and self.depth > 0 and any(map(self._fits, _TEAMS))

    def is_preferred(self) -> bool:
        return not self.device.is_host

    @cached_property
    def _outputs(self) -> Any:
        return self.batches * self.rows * self.width

    @cached_property
    def _default(self) -> tuple[int, ...]:
        """The shape that reads local memory least, with as many queries as leave a work-group for each compute unit."""
        batches, queries, length = map(self.typical, (self.batches, self.rows, self.length))
        filling = (n for n in (64, 32, 16) if batches * ceil_div(queries, n) >= self.device.threads)
        height = min(next(filling, 8), power_above(queries))
        items = BUSY_ITEMS * (2 if height > 8 else 1)

        def cost(shape: tuple[int, ...]) -> tuple[int, float]:
            team, teams, rows, keys = shape
            wasted = round_up(length, team * keys) / length * round_up(queries, teams * rows) / queries
            return max(0, items - team * teams), wasted * self._reads(*shape)

        shapes = itertools.product(_TEAMS, _COUNTS, _TILE_SIDES, _TILE_SIDES)
        return min((each for each in shapes if each[1] * each[2] <= height and self._fits(*each)), key=cost)

    def _reads(self, team: int, teams: int, rows: int, keys: int) -> float:
        """Of local memory, for one score. Staging a vector counts as four, and the team's merge as its size."""
        vectors, staged = ceil_div(self.width, QUAD * team), (self.depth + self.width) / (teams * rows)
        return (
            self.depth / QUAD * (1 / rows + 1 / keys) + team * (vectors / rows + 1 / QUAD + 1 / (rows * keys)) + staged
        )

    def knobs(self, pick: Pick) -> Knobs:
        units, (batches, queries, length) = (
            self.device.threads,
            map(self.typical, (self.batches, self.rows, self.length)),
        )
        team = pick("team", _TEAMS, self._default[0], self._fits)
        teams = pick("teams", _COUNTS, self._default[1], lambda n: n < 2 * queries and self._fits(team, n))
        rows = pick(
            "tile_rows",
            _TILE_SIDES,
            self._default[2],
            lambda n: n == 1 or (n * teams < 2 * queries and self._fits(team, teams, n)),
        )
        keys = pick(
            "tile_keys",
            _TILE_SIDES,
            self._default[3],
            lambda n: n == 1 or (n * team < 2 * length and self._fits(team, teams, rows, n)),
        )
        lanes = pick("lanes", (1, 2, 4), min(self.native_lanes, self.width // team), lambda n: self.width % n == 0)
        possible = possible_parts(self.device, usual := batches * queries * self.width, ceil_div(length, team * keys))
        wanted = 1 if self.device.is_host else ceil_div(units, batches * ceil_div(queries, teams * rows))
        return Knobs(team, teams, rows, keys, lanes, pick_parts(pick, self._outputs, usual, possible, wanted))

    def _extents(self, knobs: Knobs) -> list[Any]:
        """Of the work-groups."""
        return [knobs.parts, self.batches, ceil_div(self.rows, knobs.height)]

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        parts, groups = self.typical(knobs.parts), self.typical(math.prod(self._extents(knobs)))
        each = knobs.height * (
            self.depth + self.width + 30 + 3 * self._reads(knobs.team, knobs.teams, knobs.rows, knobs.keys)
        )
        local = sum(map(math.prod, self._local_shapes(knobs.height, knobs.block)))
        return LoopFeatures(
            operations=groups * (1 + self.length) / parts * each,
            vector_bytes=knobs.lanes * self.element.itemsize,
            inner_iterations=knobs.block,
            tasks=groups,
            group=knobs.team * knobs.teams,
            working_bytes=local * self.element.itemsize,
            temporary_bytes=(parts > 1) * parts * self._outputs * self.element.itemsize,
            sums=knobs.rows * knobs.keys,
        )

    def lower(self, knobs: Knobs) -> Plan:
        lines, dtype = knobs.parts * self.batches * self.rows, self.element.dtype.name
        temporaries = [Slot("sums", (lines, self.width), dtype), Slot("states", (lines, 2), dtype)] * (knobs.parts != 1)
        binder, name = self.binder(*temporaries), self.workload.symbol
        kernels = [self._attend(Builder(name, binder.index_type), knobs)]
        if temporaries:
            kernels.append(self._join(Builder(f"{name}_join", binder.index_type), knobs))
        return self.finish(binder, kernels, temporaries)

    def _attend(self, k: Builder, knobs: Knobs) -> Kernel:
        extents, items, lanes = self._extents(knobs), knobs.team * knobs.teams, knobs.lanes
        queries, keys, values, weights = (
            _Local(k, k.allocate("staged", self.element, lines * (length + QUAD), "local"), length)
            for lines, length in self._local_shapes(knobs.height, knobs.block)
        )
        with k.grid([math.prod(extents) * items], [items]) as (item,):
            (part, batch, down), number = unflatten(k, k.let(item // items), extents), k.let(item % items)
            team = Team(knobs.team, k.let(number % knobs.team), knobs.teams, k.let(number // knobs.team))
            top, lines = k.let(down * knobs.height), [k.let(team.number + n * knobs.teams) for n in range(knobs.rows)]
            rows = [k.let(minimum(top + line, self.rows - 1)) for line in lines]
            wanted = [
                k.let((team.member + n * knobs.team) * lanes) for n in range(ceil_div(self.width, lanes * knobs.team))
            ]
            columns = [k.let(minimum(column, self.width - lanes)) for column in wanted]

            def stage(local: _Local, operand: int, first: Expr, count: int) -> None:
                self._stage(local, operand, batch, first, count, number, items)

            stage(queries, 0, top, knobs.height)
            largest = k.variable(self.lowest(knobs.rows), "largest")
            totals = k.variable(zeros(largest.type), "totals")  # this work-item's share
            sums = Sums.zeroed(k, knobs.rows, len(columns), self.element.times(lanes))
            with k.loop("block", *share(k, k.index(part), knobs.parts, ceil_div(self.length, knobs.block))) as block:
                first = k.let(block * knobs.block)
                k.barrier()
                stage(keys, 1, first, knobs.block)
                stage(values, 2, first, knobs.block)
                k.barrier()
                own = [k.let(team.member + n * knobs.team) for n in range(knobs.keys)]
                products = self._products(k, queries, lines, keys, own)
                scores = [
                    self._scores(k, each, batch, rows, k.let(first + key))
                    for key, each in zip(own, products, strict=True)
                ]
                highest = k.let(largest)
                for score in scores:
                    highest = k.let(greater(score, highest))
                (new,) = team.merged(k, "max", (highest,))
                scale = self.weight(k, largest, new)
                k.assign(largest, new)
                k.assign(totals, totals * scale)
                for key, score in zip(own, scores, strict=True):
                    k.assign(totals, totals + (weight := self.weight(k, score, new)))
                    for n, line in enumerate(lines):
                        weights.store(line, key, shuffle([weight], [n]))
                k.barrier()
                self._add_values(sums, scale, weights, lines, values, columns)
            (total,) = team.merged(k, "sum", (k.let(totals),))
            for n, (line, row) in enumerate(zip(lines, sums.rows, strict=True)):
                state = shuffle([largest], [n]), k.let(shuffle([total], [n]))
                for column, value in zip(wanted, row, strict=True):
                    with k.when((top + line < self.rows) & (column < self.width)):
                        self._write(k, knobs, (part, batch, k.let(top + line), column), value, state)
        return k.finish()

    def _stage(
        self, local: _Local, operand: int, batch: Index, first: Expr, count: int, number: Expr, items: int
    ) -> None:
        """Copies so many queries, keys or values. Those past the end are zeros."""
        k, matrix, order = local.k, self.matrices[operand], -1 if operand == 1 else 1
        axis, extent = -2 if operand == 1 else -1, self.length if operand else self.rows
        is_contiguous = matrix.stride(axis) == 1
        lanes = math.gcd(local.length, QUAD, self.native_lanes) if is_contiguous else 1
        vectors = local.length // lanes
        turns = ceil_div(count * vectors, items)
        with (
            k.loop("turn", 0, turns, unroll=min(turns, 8)) as turn,
            k.when((n := k.let(turn * items + number)) < count * vectors),
        ):
            line, vector = (n // vectors, n % vectors) if is_contiguous else (n % count, n // count)
            at = (k.let(minimum(first + line, extent - 1)), k.let(vector * lanes))[::order]
            value = matrix.along(k, [batch, *at], axis, lanes)
            local.store(line, vector * lanes, select(first + line < extent, value, 0.0))

    def _products(
        self, k: Builder, queries: _Local, lines: Sequence[Expr], keys: _Local, own: Sequence[Expr]
    ) -> list[Expr]:
        """For each of a work-item's keys, a vector of its products with the queries."""
        sums, quad = Sums.zeroed(k, len(own), len(lines), self.element), math.gcd(self.depth, QUAD)
        with k.loop("channel", 0, self.depth, quad, 4) as channel:
            left, right = ([each.load(n, channel, quad) for n in at] for each, at in ((keys, own), (queries, lines)))
            for lane in range(quad):
                sums.add_products([shuffle([x], [lane]) for x in left], [shuffle([x], [lane]) for x in right])
        return [k.let(concatenate(row)) for row in sums.rows]

    def _scores(self, k: Builder, products: Expr, batch: Index, rows: Sequence[Expr], key: Expr) -> Expr:
        """A key past the end gets no weight."""
        nearest = k.let(minimum(key, self.length - 1))
        others = [
            k.let(concatenate([self.matrices[n].read(k, self.place_in(n, batch, row, nearest)) for row in rows]))
            for n in self.step_operands
        ]
        return k.let(select(key < self.length, self.adjusted(k, products, others), -math.inf))

    def _add_values(
        self, sums: Sums, scale: Expr, weights: _Local, lines: Sequence[Expr], values: _Local, columns: Sequence[Expr]
    ) -> None:
        k, of = sums.k, sums.rows[0][0].type
        added = Sums.zeroed(k, len(lines), len(columns), of)
        with k.loop("key", 0, weights.length, QUAD, 2) as key:
            quads = [weights.load(line, key, QUAD) for line in lines]
            for lane in range(QUAD):
                row = [values.load(key + lane, column, of.lanes) for column in columns]
                added.add_products([shuffle([quad], [lane]) for quad in quads], row)
        for n, (old, new) in enumerate(zip(sums.rows, added.rows, strict=True)):
            for total, part in zip(old, new, strict=True):
                k.assign(total, multiply_add(total, shuffle([scale], [n]), part))

    def _write(self, k: Builder, knobs: Knobs, at: Sequence[Index], sums: Expr, state: tuple[Expr, Expr]) -> None:
        """`at` is the part, batch, query and column. The state is the largest score and the total weight."""
        part, batch, row, column = at
        if knobs.parts == 1:
            self._write_result(k, at[1:], self.normalised(k, sums, state[1]))
            return
        line = k.let((part * self.batches + batch) * self.rows + row)
        k.store(Buffer("sums", self.element), line * self.width + column, sums)
        with k.when(k.index(column).eq(0)):
            k.store(Buffer("states", self.element), line * 2, concatenate(state))

    def _write_result(self, k: Builder, at: Sequence[Index], value: Expr) -> None:
        if self.result.is_contiguous(-1):
            self.result.write(k, at, value)
        for lane in () if self.result.is_contiguous(-1) else range(value.type.lanes):
            self.result.write(k, [*at[:2], at[2] + lane], k.let(shuffle([value], [lane])))

    def _join(self, k: Builder, knobs: Knobs) -> Kernel:
        lanes = math.gcd(self.width, QUAD, self.native_lanes)
        extents = [self.batches, self.rows, self.width // lanes]
        with k.grid([math.prod(extents)], [busy_group(self.device)]) as (item,):
            batch, row, vector = unflatten(k, item, extents)
            largest, total = k.variable(self.lowest(1), "largest"), k.variable(zeros(self.element), "total")
            sums = k.variable(zeros(self.element.times(lanes)), "sums")
            with k.loop("part", 0, knobs.parts, unroll=4) as part:
                line = k.let((part * self.batches + batch) * self.rows + row)
                state = k.load(Buffer("states", self.element), line * 2, 2)
                own = k.load(Buffer("sums", self.element), line * self.width + vector * lanes, lanes)
                new = k.let(greater(highest := k.let(shuffle([state], [0])), largest))
                earlier, later = self.weight(k, largest, new), self.weight(k, highest, new)
                k.assign(largest, new)
                k.assign(total, total * earlier + shuffle([state], [1]) * later)
                k.assign(sums, sums * earlier + own * later)
            self._write_result(k, [batch, row, k.let(vector * lanes)], self.normalised(k, sums, total))
        return k.finish()
