"""Flattens fused operators into elementwise terms over strided reads of the kernel's inputs."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from tuner.backends.ir.grammar import Buffer, type_of
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.affine import AxisMap, Box, Linear, NotLinearError, Position, dense_strides, whole_box
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.indexed import Concatenate, Gather, Iota, Length
from tuner.templates.operators.quantisation import Dequantize, Quantize, RoundTrip
from tuner.templates.operators.stencil import Stencil
from tuner.templates.operators.views import Reshape, View
from tuner.templates.operators.window import Window
from tuner.templates.operators.workload import Input, Node, Workload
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
    ends: Shape
    parts: tuple[int, ...]
    dtype: str


class Lookup(NamedTuple):
    """An element of another formula, at the flat position `at + sum(index * stride)`."""

    source: "Formula"
    at: Linear
    indices: tuple[tuple[int, Size, Size], ...]  # a term, the length of its axis, and the stride


class Weighted(NamedTuple):
    """A weighted sum over a window of another formula, whose axes are batch, channel and the spatial ones."""

    source: "Formula"
    weights: "Formula"  # (taps, channels)
    window: Window
    coordinates: tuple[Linear, ...]
    at: Linear  # the flat position with the channels last, which is the order that is cheapest to read in


class Anchored(NamedTuple):
    """The value that the schedule itself has computed."""

    coordinates: tuple[Linear, ...] | None  # None if the anchor's coordinates are not linear in the loops
    box: Box  # the iterations that need it


Term: TypeAlias = Strided | Applied | Choice | Lookup | Weighted | Anchored


@dataclass(frozen=True)
class Formula:
    loops: Shape
    terms: tuple[Term, ...]  # the last is the result
    root: int  # the node whose value the formula computes
    position: Position  # in that node, of each iteration's element
    axes: tuple[tuple[int, ...], ...]  # for each requested axis, the loops that it was split into
    cuts: frozenset[tuple[int, Size]] = frozenset()  # (loop, iteration) pairs where a `Choice` switches parts
    others: tuple[tuple[int, int], ...] = ()  # further nodes of the root's shape, each with its term

    @classmethod
    def of_buffer(cls, buffer: Buffer, shape: Shape) -> "Formula":
        at = Linear(0, dense_strides(shape))
        return cls(shape, (Strided(buffer, at),), 0, Position(at), ()).by_loop()

    @property
    def target(self) -> Linear:
        return self.position.flat

    def by_loop(self) -> "Formula":
        """The same formula, with one axis for each loop."""
        return replace(self, axes=tuple((loop,) for loop in range(len(self.loops))))

    def converted(self, source: str, to: str) -> "Formula":
        """The same formula, with its result cast from one dtype to another."""
        cast = Applied(Cast(to), (len(self.terms) - 1,), source)
        return self if source == to else replace(self, terms=(*self.terms, cast))

    def loops_of(self, axes: Iterable[int]) -> tuple[int, ...]:
        return tuple(loop for axis in axes for loop in self.axes[axis])

    def extent(self, axes: Iterable[int]) -> Any:
        return math.prod(self.loops[loop] for loop in self.loops_of(axes))

    def merged_loops(self) -> list[tuple[int, ...]]:
        """Groups adjacent loops that can be merged, because every position has a constant stride across them."""
        positions = [self.target] + [
            term.coordinate if isinstance(term, Choice) else term.at
            for term in self.terms
            if isinstance(term, Strided | Choice | Lookup)
        ]
        positions += [each for term in self.terms if isinstance(term, Weighted) for each in term.coordinates]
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
    at: Position | None = None,
    others: Sequence[int] = (),
) -> Formula:
    """The formula for node `root` at position `at`, which is linear in `loops`; by default, the whole node in order.

    A reshape may make one loop span two axes of its operand. That loop is split if it makes the position linear.
    """
    loops = workload.nodes[root].shape if loops is None else loops
    at = at or Position.everywhere(loops, with_coordinates=bool(workload.dims or strides))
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
            loops, at = (
                (*loops[:loop], loops[loop] // inner, inner, *loops[loop + 1 :]),
                at.mapped(partial(Linear.split, loop=loop, inner=inner)),
            )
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
    at = formula.position.mapped(partial(Linear.from_corner, box=box))
    return inline(workload, formula.root, strides, tuple(span.length for span in box), at, others)


def _round_trip(nodes: Sequence[Node], node: Node) -> tuple[RoundTrip, Sequence[int]] | None:
    """The operator and the operands that skip the codes, if they are made in this kernel."""
    codes, zero, scale = nodes[node.operands[0]], *node.operands[1:]
    if not isinstance(codes.op, Quantize) or codes.operands[1] != zero:
        return None
    is_single = nodes[x := codes.operands[0]].dtype == node.dtype == "float32"
    return (RoundTrip(codes.op), (x, zero, scale)) if is_single else None


class _SplitError(Exception):
    """Restarts inlining, with one loop split in two."""


class _Inliner:
    def __init__(self, workload: Workload, strides: Strides, loops: Shape) -> None:
        self.workload, self.strides, self.whole = workload, strides, whole_box(loops)
        self.terms: list[Term] = []
        self.cuts: set[tuple[int, Size]] = set()
        self.known: dict[tuple[int, Position, Box], int] = {}

    def visit(self, number: int, at: Position, box: Box) -> int:
        key = number, at.mapped(partial(Linear.within, box=box)), box
        if key not in self.known:
            try:
                term = self.term(*key)
            except NotLinearError as error:
                if error.split and box[error.split[0]] == self.whole[error.split[0]]:
                    raise _SplitError(*error.split) from None
                if self.workload.nodes[number].op.is_anchor:
                    term = Anchored(None, box)
                else:  # inline the node with its own loops, whose counters come from dividing the position
                    term = Lookup(inline(self.workload, number, self.strides), key[1].flat, ())
            if not isinstance(term, int):
                self.terms.append(term)
            self.known[key] = term if isinstance(term, int) else len(self.terms) - 1
        return self.known[key]

    def term(self, number: int, at: Position, box: Box) -> Term | int:
        """Returns a new term, or the index of an existing term with the same value."""
        nodes = self.workload.nodes
        node = nodes[number]
        match op := node.op:
            case Input():
                flat = (
                    at.through(node.shape, Linear(0, self.strides[number]), box) if number in self.strides else at.flat
                )
                return Strided(Buffer(self.workload.inputs[number].name, type_of(node.dtype)), flat)
            case Iota():
                return Strided(None, at.flat)
            case Length():
                return Strided(None, Linear(op.size, (0,) * len(box)))
            case Reshape():
                return self.visit(node.operands[0], at.reshaped(node.shape, nodes[node.operands[0]].shape, box), box)
            case View():
                view = op.axis_map(nodes[node.operands[0]].shape)
                return self.visit(node.operands[0], at.viewed(node.shape, view, box), box)
            case Dequantize() if (trip := _round_trip(nodes, node)) is not None:
                return Applied(trip[0], self.broadcast(trip[1], node.shape, at, box), node.dtype)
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
                source = inline(self.workload, data, self.strides)
                # An empty source is a stand-in of another type. Any index into it is out of range.
                return Lookup(source.converted("int64", node.dtype) if 0 in shape else source, start, tuple(picks))
            case Stencil():
                source, weights = (inline(self.workload, operand, self.strides) for operand in node.operands)
                places, order = tuple(at.split_into(node.shape, box)), (0, *range(2, len(node.shape)), 1)
                last = Position.of([places[a] for a in order], tuple(node.shape[a] for a in order), len(box))
                return Weighted(source, weights, op.window(nodes[node.operands[0]].shape), places, last.flat)
        return Anchored(tuple(at.split_into(node.shape, box)), box)

    def broadcast(self, operands: Sequence[int], shape: Shape, at: Position, box: Box) -> tuple[int, ...]:
        shapes = (self.workload.nodes[operand].shape for operand in operands)
        places = [at.viewed(shape, AxisMap.broadcasting(own, shape), box) for own in shapes]
        return tuple(self.visit(operand, place, box) for operand, place in zip(operands, places, strict=True))

    def choice(self, number: int, axis: int, at: Position, box: Box) -> Choice | int:
        node = self.workload.nodes[number]
        if len(filled := [operand for operand in node.operands if self.workload.nodes[operand].shape[axis]]) == 1:
            return self.visit(filled[0], at, box)  # as an open pad is where its width is 0
        shape, along = node.shape, axis
        if at.coordinates is None:  # the other axes need not be told apart
            shape, along = (math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])), 1
        coordinates = list(at.split_into(shape, box))
        coordinate, ends, parts, start = coordinates[along], [], [], 0
        for operand in node.operands:
            length = self.workload.nodes[operand].shape[axis]
            if length and (part := coordinate.between(start, start + length, box)) is not None:
                coordinates[along] = coordinate._replace(offset=coordinate.offset - start)
                place = Position.of(coordinates, (*shape[:along], length, *shape[along + 1 :]), len(box))
                ends.append(start + length)
                parts.append(self.visit(operand, place if at.coordinates else Position(place.flat), part))
                self.cuts |= {(loop, span.start) for loop, span in enumerate(part) if span.start != box[loop].start}
            start += length
        if not parts:  # an open length can only be 0, so nothing is read
            return self.visit(filled[0], at, box)
        return parts[0] if len(parts) == 1 else Choice(coordinate, tuple(ends), tuple(parts), node.dtype)
