"""Reads vectors of a formula's value. A schedule that reads and writes through accessors is fused for free."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import count, lane_values, select
from tuner.backends.ir.grammar import F32, U8, Buffer, Expr, Index, Type, splat, type_of
from tuner.backends.ir.sizes.symbols import Size
from tuner.templates.fusion.formula import Anchored, Applied, Choice, Formula, Lookup, Strided, Term, Weighted
from tuner.templates.fusion.reads import Along, Read, Run, branches, is_vector
from tuner.templates.fusion.window_sums import window_sum
from tuner.templates.operators.elementwise import Where, truth
from tuner.templates.operators.indexed import checked_index
from tuner.templates.operators.window import Window

Spread = Mapping[int, Sequence[int]]
"""For each axis that a vector spans, counted from the end, each lane's offset from the position."""


class _Choice(NamedTuple):
    coordinate: Read
    ends: tuple[Index, ...]  # of all parts but the last
    parts: tuple[int, ...]
    element: Type


class _Lookup(NamedTuple):
    source: "Accessor"
    start: Read
    indices: tuple[tuple[int, Index, Index], ...]


class _Weighted(NamedTuple):
    source: "Accessor"
    weights: "Accessor"
    window: Window
    coordinates: tuple[Read, ...]
    start: Read


_Bound: TypeAlias = Read | Applied | _Choice | _Lookup | _Weighted | None
"""None is the anchor's value."""


@dataclass(frozen=True)
class Accessor:
    terms: tuple[_Bound, ...]

    @classmethod
    def bind(cls, formula: Formula, groups: Sequence[Sequence[int]]) -> "Accessor":
        """An accessor with one axis for each group of the formula's axes. Any grouping is valid."""
        read = partial(Read.bind, formula=formula, groups=groups)

        def bind(term: Term) -> _Bound:
            match term:
                case Strided(buffer, at):
                    return read(buffer, at)
                case Choice(coordinate, ends, parts, dtype):
                    return _Choice(read(None, coordinate), ends[:-1], parts, type_of(dtype))
                case Lookup(source, at, indices):
                    return _Lookup(cls.bind(source, [range(len(source.axes))]), read(None, at), indices)
                case Weighted(source, weights, window, coordinates, at):
                    image, taps = (cls.bind(each, [[n] for n in range(len(each.axes))]) for each in (source, weights))
                    return _Weighted(image, taps, window, tuple(read(None, c) for c in coordinates), read(None, at))
            return None if isinstance(term, Anchored) else term

        return cls(tuple(map(bind, formula.terms)))

    def read(
        self, k: Builder, at: Sequence[Index], lanes: int = 1, *, spread: Spread | None = None, ahead: int = 0
    ) -> Expr:
        """Reads `lanes` adjacent elements along the last axis, unless `spread` or a vector in `at` places the lanes.

        `ahead` is the prefetch distance in bytes.
        """
        reader = _Reader(self, k, _located(at, lanes, spread), lanes, None, ahead)
        return splat(reader.value(len(self.terms) - 1, {}), lanes)

    def along(self, k: Builder, at: Sequence[Index], axis: int, lanes: int, ahead: int = 0) -> Expr:
        """Reads `lanes` adjacent elements along an axis, counted from the end."""
        return self.read(k, at, lanes, spread={axis: range(lanes)}, ahead=ahead)

    @property
    def plain(self) -> Read | None:
        """The accessor's only term if that is a plain buffer read, else None."""
        first = self.terms[0]
        return first if len(self.terms) == 1 and isinstance(first, Read) and first.buffer else None

    @cached_property
    def _positions(self) -> list[Read]:
        held = (
            t.coordinate if isinstance(t, _Choice) else t.start if isinstance(t, _Lookup | _Weighted) else t
            for t in self.terms
        )
        return [each for each in held if isinstance(each, Read)]

    def stride(self, axis: int) -> Size:
        """The stride along an axis, taken from the read that depends on the most axes."""
        return max(self._positions, key=lambda read: sum(map(bool, read.axes))).stride(axis)

    def has_constant_stride(self, axis: int) -> bool:
        """Whether every read has a constant stride along the whole axis."""
        return all(len(read.axes[axis]) <= 1 for read in self._positions)


@dataclass(frozen=True)
class Writer:
    """Applies the fused epilogue to an anchor's values, and stores the results in the outputs."""

    after: Accessor
    outputs: tuple[Buffer, ...]
    results: tuple[int, ...]  # the term that each output gets
    target: Read

    @classmethod
    def bind(cls, formula: Formula, outputs: Sequence[Buffer], groups: Sequence[Sequence[int]]) -> "Writer":
        target = Read.bind(None, formula.target, formula, groups)
        results = len(formula.terms) - 1, *(term for _, term in formula.others)
        return cls(Accessor.bind(formula, groups), tuple(outputs), results, target)

    def is_contiguous(self, axis: int) -> bool:
        return self.target.axes[axis] == (Run(None, 1),)

    def write(self, k: Builder, at: Sequence[Index], value: Expr, axis: int = -1, lanes: int | None = None) -> None:
        """Writes a vector whose lanes are adjacent along `axis`, counted from the end, and contiguous in the output.

        Given `lanes`, the value may be one scalar for all of them.
        """
        lanes = lanes or value.type.lanes
        self.store(k, self.target.position(at), self.values(k, at, lanes, anchor=value, spread={axis: range(lanes)}))

    def values(
        self,
        k: Builder,
        at: Sequence[Index],
        lanes: int = 1,
        *,
        anchor: Expr | None = None,
        spread: Spread | None = None,
        ahead: int = 0,
        loaded: Mapping[int, Expr] | None = None,
    ) -> list[Expr]:
        """Computes each output's value, like `Accessor.read`. `loaded` has terms that the schedule read itself."""
        reader, known = _Reader(self.after, k, _located(at, lanes, spread), lanes, anchor, ahead), dict(loaded or {})
        return [splat(reader.value(term, known), lanes) for term in self.results]

    def store(self, k: Builder, position: Index, values: Sequence[Expr], streaming: bool = False) -> None:
        for output, value in zip(self.outputs, values, strict=True):
            k.store(output, position, value, streaming=streaming)


def _located(at: Sequence[Index], lanes: int, spread: Spread | None) -> list[Along]:
    if spread is None:
        spread = {} if any(map(is_vector, at)) else {-1: range(lanes)}
    return [Along(position, spread.get(axis, ())) for axis, position in enumerate(at, -len(at))]


@dataclass(frozen=True)
class _Reader:
    """Evaluates terms at one position. A value that is the same in all lanes stays a scalar."""

    accessor: Accessor
    k: Builder
    where: Sequence[Along]
    lanes: int
    anchor: Expr | None = None
    ahead: int = 0

    def value(self, number: int, known: dict[int, Expr]) -> Expr:
        if number not in known:
            k, value = self.k, partial(self.value, known=known)
            match self.accessor.terms[number]:
                case Read() as term:
                    known[number] = term.load(k, self.where, self.lanes, self.ahead)
                case Applied(Where(), (test, x, y), dtype) if self.lanes > 1 and not is_vector(value(test)):
                    # With one condition for all lanes, the side that is not chosen is never loaded.
                    sides = [partial(self.value, side, dict(known)) for side in (x, y)]
                    chosen = type_of(dtype).times(self.lanes)
                    known[number] = branches(k, chosen, [(truth(known[test]), sides[0])], sides[1])
                case Applied(op, operands, dtype):
                    known[number] = k.let(op.compute(k, dtype, *map(value, operands)))
                case _Choice() as term:
                    known[number] = self.choose(number, term, known)
                case _Lookup(source, start, indices):
                    position, steps = start.locate(k, self.where, self.lanes)
                    for index, length, stride in indices:
                        position += checked_index(k, value(index), length) * stride
                    first = k.let(position + min(steps))
                    known[number] = self.other(source, [Along(first, [n - min(steps) for n in steps])])
                case _Weighted(source, weights, window, coordinates, _):
                    at = [each.locate(k, self.where, self.lanes) for each in coordinates]
                    loads = partial(self.other, source), partial(self.other, weights)
                    known[number] = window_sum(k, window, at, *loads, F32.times(self.lanes))
                case None:
                    assert self.anchor is not None
                    known[number] = self.anchor
        return known[number]

    def other(self, accessor: Accessor, where: Sequence[Along]) -> Expr:
        return _Reader(accessor, self.k, where, self.lanes).value(len(accessor.terms) - 1, {})

    def choose(self, number: int, term: _Choice, known: dict[int, Expr]) -> Expr:
        k, of = self.k, term.element.times(self.lanes)
        position, steps = term.coordinate.locate(k, self.where, self.lanes)
        ends = [end for end in term.ends if isinstance(end, int)]
        if isinstance(position, int) and len(ends) == len(term.ends) and not any(is_vector(p) for p, _ in self.where):
            return self.interleave([term.parts[bisect.bisect(ends, position + step)] for step in steps])
        parts = [partial(self.value, part, dict(known)) for part in term.parts]
        position = k.let(position)
        if not (any(steps) or is_vector(position)):
            return branches(
                k, of, [(position < end, part) for end, part in zip(term.ends, parts, strict=False)], parts[-1]
            )
        cases = []
        for part, start, end in zip(parts, (0, *term.ends), (*term.ends, None), strict=True):
            if is_vector(position):
                each = k.index(Along(position, steps).exact(k))
                inside = count(each >= start if end is None else (each >= start) & (each < end)).eq(self.lanes)
            else:
                inside = position + min(steps) >= start
                inside = inside if end is None else inside & (position + max(steps) < end)
            cases.append((inside, part))
        return branches(k, of, cases, partial(self.lane_by_lane, number, term.element))

    def interleave(self, parts: Sequence[int]) -> Expr:
        """Reads each lane from its own part. While one part is read, the other lanes repeat one of its positions."""
        result = None
        for part in dict.fromkeys(parts):
            own = [lane for lane, each in enumerate(parts) if each == part]
            stand_ins = [own[min(bisect.bisect_left(own, lane), len(own) - 1)] for lane in range(self.lanes)]
            where = [Along(position, steps and [steps[lane] for lane in stand_ins]) for position, steps in self.where]
            value = _Reader(self.accessor, self.k, where, self.lanes).value(part, {})
            is_own = lane_values(U8, (int(each == part) for each in parts)).ne(0)
            result = value if result is None else self.k.let(select(is_own, value, result))
        assert result is not None
        return result

    def lane_by_lane(self, number: int, element: Type) -> Expr:
        k, tables = self.k, {}
        for axis, along in enumerate(self.where):
            if is_vector(positions := along.exact(k)):
                tables[axis] = k.allocate("positions", k.index_type, self.lanes)
                k.store(tables[axis], 0, k.index(positions))
        values = k.allocate("lanes", element, self.lanes)
        with k.loop("lane", 0, self.lanes) as lane:
            where = [Along(k.load(tables[n], lane) if n in tables else a.position) for n, a in enumerate(self.where)]
            k.store(values, lane, _Reader(self.accessor, k, where, 1).value(number, {}))
        return k.load(values, 0, self.lanes)
