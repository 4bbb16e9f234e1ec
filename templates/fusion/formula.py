"""Flattens fused operators into elementwise terms over strided reads of the kernel's inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from tuner.backends.ir.grammar import Buffer, type_of
from tuner.templates.operators.affine import Box, Linear, NotLinearError, broadcasting, dense_strides
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.indexed import Concatenate, Gather, Iota
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Input, Shape, Workload
from tuner.templates.scheduling.algorithm import Strides


class Strided(NamedTuple):
    buffer: Buffer | None  # without one, the value is the position itself
    at: Linear


class Applied(NamedTuple):
    op: Elementwise
    operands: tuple[int, ...]  # earlier terms
    dtype: str  # of the last operand


class Choice(NamedTuple):
    """Selects the first part whose end is above the coordinate. The other parts must not be evaluated."""

    coordinate: Linear
    ends: tuple[int, ...]
    parts: tuple[int, ...]
    dtype: str


class Lookup(NamedTuple):
    """An element of another formula, at the flat position `at + sum(index * stride)`."""

    source: "Formula"
    at: Linear
    indices: tuple[tuple[int, int, int], ...]  # a term, the length of its axis, and the stride


class Anchored(NamedTuple):
    """The value that the schedule itself has computed."""

    coordinates: tuple[Linear, ...] | None  # None if the anchor's coordinates are not linear in the loops
    box: Box  # the iterations that need it


Term: TypeAlias = Strided | Applied | Choice | Lookup | Anchored


@dataclass(frozen=True)
class Formula:
    loops: Shape
    terms: tuple[Term, ...]  # the last is the result
    root: int  # the node whose value the formula computes
    target: Linear  # the position in that node of each iteration's element
    axes: tuple[tuple[int, ...], ...]  # for each requested axis, the loops that it was split into
    cuts: frozenset[tuple[int, int]] = frozenset()  # (loop, iteration) pairs where a `Choice` switches parts
    others: tuple[tuple[int, int], ...] = ()  # further nodes of the root's shape, each with its term

    @classmethod
    def of_buffer(cls, buffer: Buffer, shape: Shape) -> "Formula":
        at = Linear(0, dense_strides(shape))
        return cls(shape, (Strided(buffer, at),), 0, at, ()).by_loop()

    def by_loop(self) -> "Formula":
        """The same formula, with one axis for each loop."""
        return replace(self, axes=tuple((loop,) for loop in range(len(self.loops))))

    def converted(self, source: str, to: str) -> "Formula":
        """The same formula, with its result cast from one dtype to another."""
        cast = Applied(Cast(to), (len(self.terms) - 1,), source)
        return self if source == to else replace(self, terms=(*self.terms, cast))

    def loops_of(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(loop for axis in axes for loop in self.axes[axis])

    def extent(self, axes: Iterable[int]) -> int:
        return math.prod(self.loops[loop] for loop in self.loops_of(axes))

    def merged_loops(self) -> list[tuple[int, ...]]:
        """Groups adjacent loops that can be merged, because every position has a constant stride across them."""
        positions = [self.target] + [
            term.coordinate if isinstance(term, Choice) else term.at
            for term in self.terms
            if isinstance(term, Strided | Choice | Lookup)
        ]
        groups: list[tuple[int, ...]] = []
        for loop, n in enumerate(self.loops):
            if n == 1:
                continue
            if groups and all(each.strides[groups[-1][-1]] == each.strides[loop] * n for each in positions):
                groups[-1] += (loop,)
            else:
                groups.append((loop,))
        return groups


def inline(
    workload: Workload,
    root: int,
    strides: Strides,
    loops: Shape | None = None,
    at: Linear | None = None,
    others: Sequence[int] = (),
) -> Formula:
    """The formula for node `root` at position `at`, which is linear in `loops`; by default, the whole node in order.

    A reshape may make one loop span two axes of its operand. That loop is split if it makes the position linear.
    """
    loops = workload.nodes[root].shape if loops is None else loops
    at = at or Linear(0, dense_strides(loops))
    owners = list(range(rank := len(loops)))
    while True:
        inliner = _Inliner(workload, strides, loops)
        try:
            if 0 in loops:  # nothing is ever read
                inliner.terms.append(Strided(None, Linear(0, (0,) * len(loops))))
                terms = [0] * len(others)
            else:
                terms = [inliner.visit(other, at, inliner.whole) for other in others]
                inliner.visit(root, at, inliner.whole)
        except _SplitError as asked:
            loop, inner = asked.args
            loops, at = (*loops[:loop], loops[loop] // inner, inner, *loops[loop + 1 :]), at.split(loop, inner)
            owners.insert(loop, owners[loop])
            continue
        axes = tuple(tuple(loop for loop, owner in enumerate(owners) if owner == axis) for axis in range(rank))
        cuts = frozenset(inliner.cuts)
        return Formula(loops, tuple(inliner.terms), root, at, axes, cuts, tuple(zip(others, terms, strict=True)))


def inline_results(workload: Workload, strides: Strides) -> Formula:
    return inline(workload, len(workload.nodes) - 1, strides, others=workload.other_results)


def restricted(workload: Workload, formula: Formula, box: Box, strides: Strides) -> Formula:
    """Restricts a formula to a box, with one axis for each loop. Choices that are constant in the box are removed."""
    others = [node for node, _ in formula.others]
    return inline(workload, formula.root, strides, tuple(map(len, box)), formula.target.from_corner(box), others)


class _SplitError(Exception):
    """Restarts inlining, with one loop split in two."""


class _Inliner:
    def __init__(self, workload: Workload, strides: Strides, loops: Shape) -> None:
        self.workload, self.strides, self.whole = workload, strides, tuple(map(range, loops))
        self.terms: list[Term] = []
        self.cuts: set[tuple[int, int]] = set()
        self.known: dict[tuple[int, Linear, Box], int] = {}

    def visit(self, number: int, at: Linear, box: Box) -> int:
        key = number, at.within(box), box
        if key not in self.known:
            try:
                term = self.term(*key)
            except NotLinearError as error:
                if error.split and box[error.split[0]] == self.whole[error.split[0]]:
                    raise _SplitError(*error.split) from None
                if self.workload.nodes[number].op.is_anchor:
                    term = Anchored(None, box)
                else:  # inline the node with its own loops, whose counters come from dividing the position
                    term = Lookup(inline(self.workload, number, self.strides), key[1], ())
            if not isinstance(term, int):
                self.terms.append(term)
            self.known[key] = term if isinstance(term, int) else len(self.terms) - 1
        return self.known[key]

    def term(self, number: int, at: Linear, box: Box) -> Term | int:
        """Returns a new term, or the index of an existing term with the same value."""
        nodes = self.workload.nodes
        node = nodes[number]
        match op := node.op:
            case Input():
                if number in self.strides:
                    at = at.through(node.shape, Linear(0, self.strides[number]), box)
                return Strided(Buffer(self.workload.inputs[number].name, type_of(node.dtype)), at)
            case Iota():
                return Strided(None, at)
            case View():
                view = op.view(nodes[node.operands[0]].shape)
                return self.visit(node.operands[0], at.through(node.shape, view, box), box)
            case Elementwise():
                return Applied(op, self.broadcast(node.operands, node.shape, at, box), nodes[node.operands[-1]].dtype)
            case Concatenate():
                return self.choice(number, op.axis, at, box)
            case Gather():
                data, *indices = node.operands
                shape, picked = nodes[data].shape, slice(op.axis, op.axis + len(indices))
                start = at.through(node.shape, op.view(shape, len(indices), node.shape), box)
                terms = self.broadcast(indices, node.shape, at, box)
                picks = zip(terms, shape[picked], dense_strides(shape)[picked], strict=True)
                return Lookup(inline(self.workload, data, self.strides), start, tuple(picks))
        return Anchored(tuple(at.coordinates(node.shape, box)), box)

    def broadcast(self, operands: Sequence[int], shape: Shape, at: Linear, box: Box) -> tuple[int, ...]:
        places = [at.through(shape, broadcasting(self.workload.nodes[i].shape, shape), box) for i in operands]
        return tuple(self.visit(operand, place, box) for operand, place in zip(operands, places, strict=True))

    def choice(self, number: int, axis: int, at: Linear, box: Box) -> Choice | int:
        node = self.workload.nodes[number]
        inner = math.prod(node.shape[axis + 1 :])
        coordinates = at.coordinates((math.prod(node.shape[:axis]), node.shape[axis], inner), box)
        ends, parts, start = [], [], 0
        for operand in node.operands:
            length = self.workload.nodes[operand].shape[axis]
            if (part := coordinates[1].between(start, start + length, box)) is not None:
                place = Linear(-start * inner, (length * inner, inner, 1)).of(coordinates, len(box))
                ends.append(start + length)
                parts.append(self.visit(operand, place, part))
                self.cuts |= {(loop, span.start) for loop, span in enumerate(part) if span.start != box[loop].start}
            start += length
        return parts[0] if len(parts) == 1 else Choice(coordinates[1], tuple(ends), tuple(parts), node.dtype)
