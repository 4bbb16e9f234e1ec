"""Passes of one item over the reduced elements.

Its vectors lie along the reduced axis, and make one result; or across it, and each lane makes its own.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, lane_values, minimum, select, shuffle
from tuner.backends.ir.grammar import I32, I64, Const, Expr, Index, Type, Var, splat
from tuner.templates.lowering.folds import State, merged, nothing
from tuner.templates.operators.elementwise import magnitude

_RUN = 4
_BLOCK = 4 * _RUN
"""Compensated summation, in blocks of 16 steps. A block is summed as four runs of four."""


class Spot(NamedTuple):
    copy: int  # which of the item's vectors
    position: Index
    fresh: Expr | None = None  # in a last vector that steps back, the lanes that have not been seen


Values = Callable[[Spot], Expr]


@dataclass(frozen=True)
class Vectorisation:
    along: bool
    lanes: int
    copies: int
    team: int = 1  # work-items that share one result
    keeps: bool = False  # values are held in scratch between passes
    joins_parts: bool = False  # its terms are sums already, so even a few are compensated

    @property
    def stride(self) -> int:
        """The reduced elements that one round covers."""
        return self.lanes * self.copies * self.team if self.along else 1


@dataclass(frozen=True)
class Sweep:
    k: Builder
    vectors: Vectorisation
    element: Type
    length: int
    start: Index  # this item's part: whole rounds, and then the rest if it `is_last`
    stop: Index
    is_last: Expr | None  # None where there is one part
    member: Index

    def spots(self) -> Iterator[Spot]:
        yield from self._rounds(self.start, self.stop)
        yield from self._rest()

    def keep(self, values: Values) -> Values:
        """The same values, for a later pass."""
        k, (along, lanes, copies) = (
            self.k,
            (self.vectors.along, self.vectors.lanes, self.vectors.copies),
        )
        if not self.vectors.keeps:
            return values
        kept = k.allocate("kept", self.element, self.length * (1 if along else lanes * copies))

        def place(spot: Spot) -> Index:
            return spot.position if along else (spot.position * copies + spot.copy) * lanes

        for spot in self.spots():
            k.store(kept, place(spot), values(spot))
        return lambda spot: k.load(kept, place(spot), lanes)

    def fold(self, kind: str, values: Values) -> list[Expr]:
        """A result for each copy. Along the axis they are all one scalar."""
        k, vectors, states = self.k, self.vectors, self._states(kind)
        is_long = vectors.joins_parts or self.length > _BLOCK * vectors.stride
        if kind == "sum" and self.element.kind == "f" and is_long:
            self._long_sum(values, [total for (total,) in states])
        else:
            self._take(kind, states, values, self._rounds(self.start, self.stop))
        self._take(kind, states, values, self._rest())
        ends: list[State] = [tuple(map(k.let, state)) for state in states]
        if vectors.along:
            ends = [self._joined(kind, ends)] * vectors.copies
        return [convert(end[1], I64) if len(end) > 1 else end[0] for end in ends]

    def _rounds(self, start: Index, stop: Index) -> Iterator[Spot]:
        vectors = self.vectors
        with self.k.loop("step", start, stop, vectors.stride) as step:
            for copy in range(vectors.copies):
                yield Spot(copy, self.k.let(step + self._offset(copy)) if vectors.along else step)

    def _offset(self, copy: int) -> Index:
        return (self.member + copy * self.vectors.team) * self.vectors.lanes

    def _rest(self) -> Iterator[Spot]:
        k, lanes, left = self.k, self.vectors.lanes, self.length % self.vectors.stride
        copies = math.ceil(left / (lanes * self.vectors.team))

        def each() -> Iterator[Spot]:
            for copy in range(copies):
                wanted = k.let(self._offset(copy) + (self.length - left))
                position = k.let(minimum(wanted, self.length - lanes))
                yield Spot(copy, position, k.let(lane_values(I32, range(lanes)) >= convert(wanted - position, I32)))

        if copies and self.is_last is not None:
            with k.when(self.is_last):
                yield from each()
        else:
            yield from each()

    def _states(self, kind: str) -> list[tuple[Var, ...]]:
        starts = [nothing(kind, self.element.times(self.vectors.lanes))]
        if kind.startswith("arg"):
            starts.append(Const((I32 if self.length < 1 << 31 else I64).times(self.vectors.lanes), 0))
        return [tuple(self.k.variable(start, "so_far") for start in starts) for _ in range(self.vectors.copies)]

    def _take(self, kind: str, states: Sequence[tuple[Var, ...]], values: Values, spots: Iterator[Spot]) -> None:
        k, lanes = self.k, self.vectors.lanes
        for spot in spots:
            state, value = states[spot.copy], values(spot)
            new = [k.let(value if spot.fresh is None else select(spot.fresh, value, nothing(kind, value.type)))]
            if len(state) > 1:
                position = splat(convert(k.index(spot.position), state[1].type), lanes)
                new.append(position + lane_values(position.type, range(lanes)) if self.vectors.along else position)
            for variable, updated in zip(state, merged(k, kind, state, tuple(new), in_order=True), strict=True):
                k.assign(variable, updated)

    def _long_sum(self, values: Values, totals: Sequence[Var]) -> None:
        k, errors, stride = self.k, self._states("sum"), self.vectors.stride
        run, block = (stride, stride) if self.vectors.joins_parts else (_RUN * stride, _BLOCK * stride)
        with k.loop("block", self.start, self.stop, block) as first:
            sums = self._states("sum")
            with k.loop("run", first, minimum(first + block, self.stop), run) as start:
                runs = self._states("sum")
                self._take("sum", runs, values, self._rounds(start, minimum(start + run, self.stop)))
                for (total,), (part,) in zip(sums, runs, strict=True):
                    k.assign(total, total + part)
            for total, (error,), (part,) in zip(totals, errors, sums, strict=True):
                rounded = k.let(total + part)
                taken = k.let(rounded - total)
                k.assign(error, error + ((total - (rounded - taken)) + (part - taken)))
                k.assign(total, rounded)
        for total, (error,) in zip(totals, errors, strict=True):
            k.assign(total, select(magnitude(error) < math.inf, total + error, total))

    def _joined(self, kind: str, states: list[State]) -> State:
        """Merges the copies, then the lanes, then the team's members, each in pairs."""
        k, team = self.k, self.vectors.team
        while len(states) > 1:
            states = [merged(k, kind, a, b) for a, b in zip(states[::2], states[1::2], strict=True)]
        state = states[0]
        while half := state[0].type.lanes // 2:
            low, high = (tuple(k.let(shuffle([x], range(n, n + half))) for x in state) for n in (0, half))
            state = merged(k, kind, low, high)
        if team == 1:
            return state
        shared = [k.allocate("shared", x.type, team, "local") for x in state]
        for buffer, x in zip(shared, state, strict=True):
            k.store(buffer, self.member, x)
        while team := team // 2:
            k.barrier()
            with k.when(k.index(self.member) < team):
                low, high = (tuple(k.load(buffer, self.member + n) for buffer in shared) for n in (0, team))
                for buffer, x in zip(shared, merged(k, kind, low, high), strict=True):
                    k.store(buffer, self.member, x)
        k.barrier()
        return tuple(k.load(buffer, 0) for buffer in shared)
