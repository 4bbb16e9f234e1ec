"""The loops of one grid item over the reduced elements.

Vectors lie either along the reduced axis, giving one result, or across it, giving one result per lane.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, lane_values, minimum, select
from tuner.backends.ir.grammar import I32, I64, Const, Expr, Index, Type, Var, splat
from tuner.backends.ir.sizes.symbols import Size, is_nonnegative
from tuner.templates.lowering.folds import State, across_lanes, identity_element, merged
from tuner.templates.lowering.teams import Team, tree
from tuner.templates.operators.elementwise import magnitude
from tuner.templates.scheduling.loops import ceil_div

MOST_KEPT = 8
"""The vectors that a member of a team keeps between passes."""
_RUN = 4
_BLOCK = 4 * _RUN
"""Compensated summation, in blocks of 16 steps. A block is summed as four runs of four."""
_CARRIES_EVERY = 256
"""In blocks. Left to grow, the error would have rounding errors that matter."""


class VectorPosition(NamedTuple):
    copy: int  # which of the item's vectors
    position: Index
    unvisited: Expr | None = None  # in a tail vector that overlaps the previous one, the lanes not yet visited
    turn: Index = 0  # how many vectors the item has visited before


Values = Callable[[VectorPosition], Expr]


@dataclass(frozen=True)
class Vectorisation:
    along: bool
    lanes: int
    copies: int
    team: int = 1  # work-items that share one result
    keeps: bool = False  # values are held between passes: in scratch, or in the registers of a team
    sums_partials: bool = False  # the terms are partial sums, so even a short sum is compensated

    @property
    def stride(self) -> int:
        """The number of reduced elements that one iteration covers."""
        return self.team * (self.lanes * self.copies if self.along else 1)


@dataclass(frozen=True)
class Sweep:
    k: Builder
    vectors: Vectorisation
    element: Type
    place_type: Type  # of the positions that argmax and argmin keep
    length: Size
    start: Index  # this item's range: whole iterations, then the tail if it `is_last`
    stop: Index
    is_last: Expr | None  # None where there is one part
    team: Team

    def vector_positions(self) -> Iterator[VectorPosition]:
        yield from self._main_loop(self.start, self.stop)
        yield from self._tail()

    def keep(self, values: Values) -> Values:
        """Stores the values in scratch for a later pass, if `keeps` is set, and returns a function that reads them."""
        k, vectors = self.k, self.vectors
        along, lanes, copies, team = vectors.along, vectors.lanes, vectors.copies, vectors.team
        if not self.vectors.keeps:
            return values
        length = self.length * (1 if along else lanes * copies)
        kept = k.allocate("kept", self.element, ceil_div(length, lanes * team) * lanes if team > 1 else length)

        def place(vector: VectorPosition) -> Index:
            if team > 1:
                return vector.turn * lanes
            return vector.position if along else (vector.position * copies + vector.copy) * lanes

        for vector in self.vector_positions():
            k.store(kept, place(vector), values(vector))
        return lambda vector: k.load(kept, place(vector), lanes)

    def fold(self, kind: str, values: Values) -> list[Expr]:
        """Reduces the values to one result per copy. Along the reduced axis, all copies get the same scalar."""
        k, vectors, states = self.k, self.vectors, self._states(kind)
        is_long = vectors.sums_partials or not is_nonnegative(_BLOCK * vectors.stride - self.length)
        if kind == "sum" and self.element.kind == "f" and is_long:
            self._compensated_sum(values, [total for (total,) in states])
        else:
            self._accumulate(kind, states, values, self._main_loop(self.start, self.stop))
        self._accumulate(kind, states, values, self._tail())
        ends: list[State] = [tuple(map(k.let, state)) for state in states]
        if vectors.along:
            ends = [self.team.merged(k, kind, across_lanes(k, kind, tree(k, kind, ends)))] * vectors.copies
        else:
            ends = [self.team.merged(k, kind, end) for end in ends]
        return [convert(end[1], I64) if len(end) > 1 else end[0] for end in ends]

    def _main_loop(self, start: Index, stop: Index) -> Iterator[VectorPosition]:
        vectors = self.vectors
        unroll = MOST_KEPT if vectors.keeps and vectors.team > 1 else 1  # so that the kept values can be registers
        with self.k.loop("step", start, stop, vectors.stride, unroll) as step:
            for copy in range(vectors.copies):
                position = self.k.let(step + self._offset(copy)) if vectors.along else step + self.team.member
                yield VectorPosition(copy, position, turn=step // (vectors.lanes * vectors.team) + copy)

    def _offset(self, copy: int) -> Index:
        return (self.team.member + copy * self.vectors.team) * self.vectors.lanes

    def _tail(self) -> Iterator[VectorPosition]:
        k, lanes, tail_length = self.k, self.vectors.lanes, self.length % self.vectors.stride
        step, first = lanes * self.vectors.team, self.length - tail_length

        def at(copy: int, wanted: Expr) -> VectorPosition:
            position = k.let(minimum(wanted, self.length - lanes))
            unvisited = lane_values(I32, range(lanes)) >= convert(wanted - position, I32)
            return VectorPosition(copy, position, k.let(unvisited), first // step + copy)

        def each() -> Iterator[VectorPosition]:
            if tail_length and not self.vectors.along:
                with k.when((position := k.let(self.team.member + first)) < self.length):
                    yield from (VectorPosition(copy, position) for copy in range(self.vectors.copies))
            elif isinstance(tail_length, int):
                yield from (at(n, k.let(self._offset(n) + first)) for n in range(math.ceil(tail_length / step)))
            else:
                with k.loop("tail", self._offset(0) + first, self.length, step) as wanted:
                    yield at(0, wanted)

        if tail_length and self.is_last is not None:
            with k.when(self.is_last):
                yield from each()
        else:
            yield from each()

    def _states(self, kind: str) -> list[tuple[Var, ...]]:
        starts = [identity_element(kind, self.element.times(self.vectors.lanes))]
        if kind.startswith("arg"):
            starts.append(Const(self.place_type.times(self.vectors.lanes), 0))
        return [tuple(self.k.variable(start, "so_far") for start in starts) for _ in range(self.vectors.copies)]

    def _accumulate(
        self, kind: str, states: Sequence[tuple[Var, ...]], values: Values, vector_positions: Iterator[VectorPosition]
    ) -> None:
        k, lanes = self.k, self.vectors.lanes
        for vector in vector_positions:
            state, value = states[vector.copy], values(vector)
            new = [
                k.let(
                    value
                    if vector.unvisited is None
                    else select(vector.unvisited, value, identity_element(kind, value.type))
                )
            ]
            if len(state) > 1:
                position = splat(convert(k.index(vector.position), state[1].type), lanes)
                new.append(position + lane_values(position.type, range(lanes)) if self.vectors.along else position)
            for variable, updated in zip(state, merged(k, kind, state, tuple(new), in_order=True), strict=True):
                k.assign(variable, updated)

    def _compensated_sum(self, values: Values, totals: Sequence[Var]) -> None:
        k, errors, stride = self.k, self._states("sum"), self.vectors.stride
        run, block = (stride, stride) if self.vectors.sums_partials else (_RUN * stride, _BLOCK * stride)
        with k.loop("block", self.start, self.stop, block) as first:
            sums = self._states("sum")
            with k.loop("run", first, minimum(first + block, self.stop), run) as start:
                runs = self._states("sum")
                self._accumulate("sum", runs, values, self._main_loop(start, minimum(start + run, self.stop)))
                for (total,), (part,) in zip(sums, runs, strict=True):
                    k.assign(total, total + part)
            for total, (error,), (part,) in zip(totals, errors, sums, strict=True):
                rounded = k.let(total + part)
                taken = k.let(rounded - total)
                k.assign(error, error + ((total - (rounded - taken)) + (part - taken)))
                k.assign(total, rounded)
            if not is_nonnegative(_CARRIES_EVERY * block - self.length):
                with k.when((first // block % _CARRIES_EVERY).eq(_CARRIES_EVERY - 1)):
                    self._carry(totals, errors)
        self._carry(totals, errors)

    def _carry(self, totals: Sequence[Var], errors: Sequence[tuple[Var, ...]]) -> None:
        """Moves what it can of each error into its total."""
        for total, (error,) in zip(totals, errors, strict=True):
            before = self.k.let(total)
            self.k.assign(total, select(magnitude(error) < math.inf, total + error, total))
            self.k.assign(error, error - (total - before))
