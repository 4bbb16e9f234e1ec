"""Flattens fused operators into elementwise terms over strided reads of the kernel's inputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends.ir import Buffer, type_of
from tuner.templates.injective.elementwise import Elementwise
from tuner.templates.injective.views import View
from tuner.templates.placement import Placement
from tuner.templates.schedule import Strides
from tuner.templates.workload import Input, Shape, Workload


class Strided(NamedTuple):
    buffer: Buffer
    offset: int
    strides: Shape  # one for each loop


class Applied(NamedTuple):
    op: Elementwise
    operands: tuple[int, ...]  # earlier terms
    dtype: str  # of the last operand


class Anchored(NamedTuple):
    """The value that the schedule itself has computed."""

    placement: Placement


@dataclass(frozen=True)
class Formula:
    loops: Shape
    terms: tuple[Strided | Applied | Anchored, ...]  # the last is the result

    def merged_axes(self) -> list[tuple[int, ...]]:
        """The loops, with neighbours joined wherever every read runs straight through them."""
        reads = [term.strides for term in self.terms if isinstance(term, Strided)]
        groups: list[tuple[int, ...]] = []
        for axis, n in enumerate(self.loops):
            if n == 1:
                continue
            if groups and all(strides[groups[-1][-1]] == strides[axis] * n for strides in reads):
                groups[-1] += (axis,)
            else:
                groups.append((axis,))
        return groups or [()]

    def extent(self, axes: Sequence[int]) -> int:
        return math.prod(self.loops[axis] for axis in axes)


def inline(workload: Workload, root: int, axes: Sequence[int | None], strides: Strides) -> Formula:
    """The value of node `root`, in loops over these of its axes. None is a loop of one iteration."""
    nodes = workload.nodes
    terms: list[Strided | Applied | Anchored] = []
    known: dict[tuple[int, Placement], int] = {}

    def visit(number: int, at: Placement) -> int:
        node = nodes[number]
        if isinstance(node.op, View):
            return visit(node.operands[0], at.of_operand(node, nodes[node.operands[0]]))
        if (number, at) not in known:
            if isinstance(node.op, Input):
                steps = strides.get(number) or [math.prod(node.shape[a + 1 :]) for a in range(len(node.shape))]
                buffer = Buffer(workload.inputs[number].name, type_of(node.dtype))
                offset = sum(position * step for position, step in zip(at.origin, steps, strict=True))
                terms.append(Strided(buffer, offset, tuple(m.step * steps[m.axis] if m else 0 for m in at.moves)))
            elif isinstance(node.op, Elementwise):
                operands = tuple(visit(i, at.of_operand(node, nodes[i])) for i in node.operands)
                terms.append(Applied(node.op, operands, nodes[node.operands[-1]].dtype))
            else:
                terms.append(Anchored(at))
            known[number, at] = len(terms) - 1
        return known[number, at]

    shape = nodes[root].shape
    visit(root, Placement.over(shape, axes))
    return Formula(tuple(1 if axis is None else shape[axis] for axis in axes), tuple(terms))


def around_anchor(workload: Workload, strides: Strides) -> tuple[list[int], Formula, Formula]:
    """The anchor's axes in the order that the output holds them, and what is fused before and after it.

    Both formulas loop over the axes in that order, so a transpose after the anchor becomes strided reads
    before it, and the output is always written straight through.
    """
    assert workload.anchor is not None
    anchor, last = workload.nodes[workload.anchor], len(workload.nodes) - 1
    after = inline(workload, last, range(len(workload.output.shape)), strides)
    placement = next(term.placement for term in after.terms if isinstance(term, Anchored))
    output_axis = {move.axis: axis for axis, move in enumerate(placement.moves) if move}
    moved = iter(output_axis)
    order = [next(moved) if axis in output_axis else axis for axis in range(len(anchor.shape))]
    loops = [output_axis.get(axis) for axis in order]
    if loops != list(range(len(workload.output.shape))):
        after = inline(workload, last, loops, strides)
    return order, inline(workload, anchor.operands[0], order, strides), after
