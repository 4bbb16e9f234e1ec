"""Reductions on either kind of device. The operand is seen as (outer, reduced, inner), whatever its layout.

A grid item reduces one part of the reduced axis, for one result or a few vectors of results along the inner axis.
If there are several parts, a second launch reduces their results.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum
from tuner.backends.ir.grammar import I32, I64, Buffer, Expr, Kernel
from tuner.backends.ir.sizes.symbols import least
from tuner.backends.runtime.plan import Plan, Slot
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import Anchored, Formula
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.reduction.meaning import Normalise, OverAxes, Reduce, RowTotal
from tuner.templates.reduction.normalisations import normalised
from tuner.templates.reduction.sweep import MOST_KEPT, Sweep, Vectorisation, VectorPosition
from tuner.templates.reduction.teams import Teams, team_items
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.grid import Grid, pick_grid
from tuner.templates.scheduling.knobs import busy_group, pick_flat_group
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, power_above, power_below, share
from tuner.templates.scheduling.space import Pick


class Extents(NamedTuple):
    outer: Any
    length: Any
    inner: Any


@dataclass(frozen=True)
class Knobs:
    vectors: Vectorisation
    parts: int
    ahead: int
    grid: Grid


class Reduction(AnchoredAlgorithm[Knobs]):
    name = "reduction"
    takes_open_lengths = True

    @cached_property
    def op(self) -> OverAxes:
        assert isinstance(self.node.op, OverAxes)
        return self.node.op

    @cached_property
    def groups(self) -> list[list[int]]:
        """The outer, reduced and inner axes. Inner axes are the output's last, while all reads have one stride."""
        shape, axes = self.operands[0].shape, self.op.axes
        order = [axis for axis in self.output_map.order if shape[axis] != 1]
        kept, reduced = [axis for axis in order if axis not in axes], [axis for axis in order if axis in axes]
        if isinstance(self.op, Reduce):
            by_axis = self.reader(0, [[each] for each in range(len(shape))])
            reduced.sort(key=lambda axis: -self.typical(by_axis.stride(axis)))
        inner: list[int] = []
        while kept and (result := self.writer([wider := [kept[-1], *inner]])).is_contiguous(0):
            if inner and not (self.reader(0, [wider]).has_constant_stride(0) and result.after.has_constant_stride(0)):
                break
            kept, inner = kept[:-1], wider
        return [kept, reduced, inner]

    @cached_property
    def extents(self) -> Extents:
        return Extents(*(math.prod(self.operands[0].shape[axis] for axis in group) for group in self.groups))

    @cached_property
    def source(self) -> Accessor:
        return self.reader(0, self.groups)

    @cached_property
    def result(self) -> Writer:
        return self.writer(self.groups)

    def knobs(self, pick: Pick) -> Knobs:
        (outer, length, inner), device, limits = map(self.typical, self.extents), self.device, self.device.groups
        normalises, nbytes = not isinstance(self.op, Reduce), outer * length * inner * self.element.itemsize
        is_last = self.extents.inner == 1
        suits = is_last or (self.source.stride(1) == 1 and length >= 8)
        along = pick("along", (False, True), suits, lambda a: a == is_last or not (is_last or normalises))
        vector_extent = inner if not along else 1 if normalises and not self.result.is_contiguous(1) else length
        native = min(self.native_lanes, 16) if limits else self.native_lanes
        wanted = native if device.is_host else math.gcd(native, vector_extent)
        widest = min(vector_extent, 16 if limits else 2 * native)
        lanes = pick("lanes", (1, 2, 4, 8, 16, 32, 64), wanted, lambda n: min(widest, native // 4) // 2 < n <= widest)
        results = outer * (inner if along else ceil_div(inner, lanes))
        teams = Teams(device, along, lanes, self.element.itemsize, results, length)
        team = teams.pick_size(pick) if limits else 1
        count = ceil_div(vector_extent, lanes * (team if along else 1))
        wanted = min(4, count // 2) if along else 4 if count > 8 else math.gcd(count, 4)
        most = count if along or team == 1 else 1
        copies = pick("vectors", (1, 2, 4, 8), wanted if device.is_host else 1, lambda n: n <= most)
        held = length * (1 if along else lanes * copies) * self.element.itemsize
        has_room = not limits and held <= device.cache_bytes[1] // 2
        if team > 1:
            has_room = along and isinstance(self.extents.length, int) and count <= MOST_KEPT
        can_keep = isinstance(self.op, Normalise) and has_room
        keeps = pick("keep", (False, True), can_keep, lambda keep: can_keep or not keep)
        vectors = Vectorisation(along, lanes, copies, team, keeps)

        columns, rounds = inner if along else ceil_div(inner, lanes * copies), length // vectors.stride
        # Splitting into parts gives idle threads work. On wide rows it also limits the number of memory streams.
        items = device.threads * (8 if device.is_host else 2048)
        wanted = min(items // (outer * columns * team), nbytes >> 17 if device.is_host else rounds // 16)
        if device.is_host and not along and columns > 1 and nbytes > device.cache_bytes[1]:
            wanted = max(wanted, min(length // 16, length * inner * self.element.itemsize >> 16))
        if not device.is_host and team > 1:
            wanted = max(
                wanted, min(power_above(ceil_div(device.threads * teams.in_a_group(team), results)), rounds // 4)
            )
        splits = isinstance(self.op, Reduce) and not self.op.kind.startswith("arg")
        parts = pick("parts", (1, 2, 4, 8, 16, 64, 256, 1024), wanted, lambda n: n == 1 or (splits and 4 * n <= rounds))
        uncached = not limits and nbytes > device.cache_bytes[1]
        ahead = pick("prefetch_bytes", (0, 256, 1024, 4096), 0, lambda n: n == 0 or uncached)
        height, width = self.extents.outer * parts, ceil_div(self.extents.inner, 1 if along else lanes * copies)
        work = math.prod(self.extents) * self.element.itemsize * (1 + 3 * normalises)
        if team == 1:
            return Knobs(vectors, parts, ahead, pick_grid(pick, device, height, width, work))
        most = min(teams.most_items // team, power_above(results * parts))
        group = pick_flat_group(pick, teams.in_a_group(team), most)
        return Knobs(vectors, parts, ahead, Grid(height, width, 1, group))

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        vectors, (outer, length, inner), grid = knobs.vectors, self.extents, knobs.grid
        registers, items = ceil_div(vectors.lanes, self.native_lanes), outer * inner * knobs.parts
        each = len(self.workload.nodes) * (4 if isinstance(self.op, Normalise) else 1) * registers + 2 / vectors.copies
        assert isinstance(grid.tasks, int)
        return LoopFeatures(
            operations=items
            * (length / knobs.parts / vectors.lanes * each + 20 * (vectors.along or vectors.team > 1) * vectors.team),
            vector_bytes=vectors.lanes * self.element.itemsize,
            inner_iterations=length / knobs.parts / vectors.stride,
            tasks=items if grid.group else grid.tasks,
            group=vectors.team * math.prod(grid.group or ()),
            working_bytes=vectors.keeps * length * self.element.itemsize,
            temporary_bytes=(knobs.parts > 1) * items * self.element.itemsize,
            sums=registers * vectors.copies,
        )

    def lower(self, knobs: Knobs) -> Plan:
        binder, (outer, _, inner), parts = self.binder(), self.extents, knobs.parts
        if parts == 1:
            return self.finish(binder, [self._kernel(binder, self.source, self.result, self.extents, knobs)])
        slot, axes = Slot("parts", (outer, parts, inner), self.node.dtype), [[0], [1], [2]]
        buffer = Buffer(slot.name, self.element)
        held = Formula.of_buffer(buffer, slot.shape)
        to_parts = Writer.bind(replace(held, terms=(Anchored(None, ()),)), [buffer], axes)
        kernels = [
            self._kernel(binder, self.source, to_parts, self.extents, knobs),
            self._kernel(binder, Accessor.bind(held, axes), self.result, Extents(*slot.shape), self._joining(knobs)),
        ]
        return self.finish(binder, kernels, [slot])

    def _joining(self, knobs: Knobs) -> Knobs:
        """The knobs of the launch that reduces the parts."""
        (outer, _, inner), parts, group, team = self.extents, knobs.parts, knobs.grid.group, 1
        lanes = min(knobs.vectors.lanes, power_below(parts if inner == 1 else self.typical(inner)))
        columns = ceil_div(inner, lanes)
        if group:
            teams = Teams(self.device, inner == 1, lanes, self.element.itemsize, self.typical(outer * columns), parts)
            if (team := teams.pick_size(Pick.like({}))) > 1:
                group = teams.in_a_group(team), 1
            elif knobs.vectors.team > 1:
                group = min(busy_group(self.device), power_above(self.typical(columns))), 1
        grid = Grid(outer, columns, least(outer * columns, self.device.threads), group)
        return Knobs(Vectorisation(inner == 1, lanes, 1, team, sums_partials=True), 1, 0, grid)

    def _kernel(self, binder: Binder, source: Accessor, result: Writer, extents: Extents, knobs: Knobs) -> Kernel:
        k, op, vectors = Builder(self.workload.symbol, binder.index_type), self.op, knobs.vectors
        (_, length, inner), lanes, axis = extents, vectors.lanes, -2 if vectors.along else -1
        binder.need(length if vectors.along else inner, lanes)
        finds_place = isinstance(op, Reduce) and op.kind.startswith("arg")
        place_type = I32 if finds_place and binder.assumes_at_most(length, (1 << 31) - 1) else I64
        with team_items(k, knobs.grid, vectors) as (row, column, team):
            outer, part = k.let(row // knobs.parts), k.let(row % knobs.parts)
            start, stop = (each * vectors.stride for each in share(k, part, knobs.parts, length // vectors.stride))
            is_last = part.eq(knobs.parts - 1) if knobs.parts > 1 else None
            sweep = Sweep(k, vectors, self.element, place_type, length, start, stop, is_last, team)
            columns = [
                column if vectors.along else k.let(minimum((column * vectors.copies + copy) * lanes, inner - lanes))
                for copy in range(vectors.copies)
            ]

            def read(vector: VectorPosition) -> Expr:
                return source.along(k, [outer, vector.position, columns[vector.copy]], axis, lanes, knobs.ahead)

            if isinstance(op, Normalise):
                values = normalised(op, sweep, read if source.plain and vectors.team == 1 else sweep.keep(read))
                for vector in sweep.vector_positions():
                    result.write(k, [outer, vector.position, columns[vector.copy]], k.let(values(vector)), axis)
            elif isinstance(op, RowTotal):
                totals = sweep.fold(op.kind, read)
                for vector in sweep.vector_positions():
                    result.write(k, [outer, vector.position, columns[vector.copy]], totals[vector.copy], axis, lanes)
            else:
                assert isinstance(op, Reduce)
                totals = sweep.fold(op.kind, read)
                with k.when(k.index(team.member).eq(0)):
                    for at, total in dict(zip(columns, totals, strict=True)).items():
                        result.write(k, [outer, part, at], k.let(total))
        return k.finish()
