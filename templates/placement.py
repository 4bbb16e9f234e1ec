"""Follows a kernel's loop axes back through broadcasts and views."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from tuner.templates.injective.views import View
from tuner.templates.workload import Node, Shape


class Move(NamedTuple):
    axis: int
    step: int


class Placement(NamedTuple):
    """Which element of a node each iteration of a loop nest reads."""

    origin: Shape  # the element at the first iteration
    moves: tuple[Move | None, ...]  # what one step of each loop does to it

    @classmethod
    def over(cls, shape: Shape, axes: Sequence[int | None]) -> "Placement":
        """One loop for each of these axes."""
        moves = (None if axis is None or shape[axis] == 1 else Move(axis, 1) for axis in axes)
        return cls((0,) * len(shape), tuple(moves))

    def of_operand(self, node: Node, operand: Node) -> "Placement":
        if node.shape == operand.shape and not isinstance(node.op, View):
            return self
        if isinstance(node.op, View):
            starts, sources = node.op.layout(len(operand.shape))
        else:
            added = len(node.shape) - len(operand.shape)
            starts = (0,) * len(operand.shape)
            sources = (None,) * added + tuple(None if n == 1 else (a, 1) for a, n in enumerate(operand.shape))
        origin = list(starts)
        for position, source in zip(self.origin, sources, strict=True):
            if source:
                origin[source[0]] += position * source[1]
        moves = [
            Move(source[0], source[1] * move.step) if move and (source := sources[move.axis]) else None
            for move in self.moves
        ]
        return Placement(tuple(origin), tuple(moves))

    def visits_once(self, loops: Shape, shape: Shape) -> bool:
        """Whether loops of these extents run forwards over every element of the node, once each."""
        return math.prod(loops) == math.prod(shape) and all(
            n == 1 or (move is not None and move.step == 1 and shape[move.axis] == n)
            for n, move in zip(loops, self.moves, strict=True)
        )
