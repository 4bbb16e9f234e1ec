"""Cast propagation: keeps data narrow for as long as it can, without changing any result.

    widen(x) -> move -> y          becomes   x -> move -> widen
    x -> move -> narrow            becomes   narrow(x) -> move
    x -> widen -> cast             becomes   x -> cast, or just x

A move is an operator whose result is made of its operands' elements. Sibling casts merge, as equal nodes do.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from tuner.graph.nodes import Nodes
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Input, Node


@cache
def holds(wide: str, narrow: str) -> bool:
    """Whether `wide` can represent every value of `narrow`. Unlike in NumPy, int64 to float64 is not safe."""
    to, source = np.dtype(wide), np.dtype(narrow)
    return np.can_cast(source, to) and not (source.kind in "iu" and to.kind == "f" and source.itemsize == 8)


def is_widening(nodes: Sequence[Node], node: Node) -> bool:
    if not isinstance(node.op, Cast):
        return False
    source = nodes[node.operands[0]].dtype
    return holds(node.dtype, source) and np.dtype(source).itemsize < np.dtype(node.dtype).itemsize


def flood_fill(nodes: Nodes, results: Sequence[int]) -> tuple[Nodes, list[int]]:
    """The new nodes, and the results' numbers in them. Arguments keep their numbers."""
    changed = any(isinstance(node.op, Cast) for node in nodes)
    while changed:
        sweep = _Sweep(nodes)
        results = sweep.run(results)
        nodes, changed = sweep.new, sweep.changed
    return nodes, list(results)


class _Sweep:
    """One pass, which moves each narrowing cast as early as it can go, and then each widening cast as late."""

    def __init__(self, old: Nodes) -> None:
        self.old, self.new, self.changed = old, Nodes(old.folds), False

    def run(self, results: Sequence[int]) -> list[int]:
        old, new, numbers = self.old, self.new, dict[int, int]()
        narrowed = self.narrowed(results)
        for number in old.sources([*old.arguments, *results]):
            node, new.current_name = old[number], old.names.get(number, "")
            operands = [numbers[operand] for operand in node.operands]
            if number in old.constants:
                numbers[number] = new.constant(old.constants[number])
            elif isinstance(node.op, Input):
                numbers[number] = new.argument(node.shape, node.dtype)
            elif isinstance(node.op, Cast):
                numbers[number] = self.cast(operands[0], node.dtype)
            elif number in narrowed:
                to, crossed = narrowed[number]
                operands = [self.cast(each, to) if n in crossed else each for n, each in enumerate(operands)]
                numbers[number], self.changed = self.copy(node, operands, to), True
            else:
                numbers[number] = self.widened_late(node, operands)
        return [numbers[result] for result in results]

    def copy(self, node: Node, operands: Sequence[int], dtype: str) -> int:
        return self.new.add(node.op, operands, node.shape, dtype, node.label, node.note)

    def cast(self, number: int, to: str) -> int:
        node = self.new[number]
        if isinstance(node.op, Cast) and holds(node.dtype, source := self.new[node.operands[0]].dtype):
            # An integer wraps where a float saturates, so a float in the middle may matter.
            saturates = node.dtype.startswith("float") and not source.startswith("float") and "int" in to
            if node.dtype != to and (not saturates or holds(to, source)):
                self.changed = True
                return self.cast(node.operands[0], to)
        return number if node.dtype == to else self.new.add(Cast(to), [number], node.shape, to, "cast")

    def narrowed(self, results: Sequence[int]) -> dict[int, tuple[str, range]]:
        """The moves whose every reader narrows them to one dtype: that dtype, and the operands to narrow instead."""
        wanted: dict[int, set[str | None]] = defaultdict(set, {result: {None} for result in results})
        found = {}
        for number in reversed(self.old.sources(results)):
            node, (to, *others) = self.old[number], wanted[number]
            crossed = self.crossed(node, to) if to and not others else range(0)
            if to and crossed:
                found[number] = to, crossed
            elif isinstance(node.op, Cast):
                shrinks = np.dtype(node.dtype).itemsize < np.dtype(self.old[node.operands[0]].dtype).itemsize
                to, crossed = node.dtype, range(shrinks)
            for position, operand in enumerate(node.operands):
                wanted[operand].add(to if position in crossed else None)
        return found

    def crossed(self, node: Node, to: str) -> range:
        """The operands that a narrowing cast of this node may be applied to instead."""
        if node.op == Ufunc("maximum") and (floor := self.old.constants.get(node.operands[1])) is not None:
            # A relu commutes with a cast that preserves order and zero. Wrapping casts and casts to bool do not.
            keeps_order = to.startswith("float") or (node.dtype.startswith("float") and to != "bool")
            return range(2 * (keeps_order and not any(floor.tobytes())))
        return node.op.moved_operands(len(node.operands))

    def widened_late(self, node: Node, operands: Sequence[int]) -> int:
        picks = node.op in (Ufunc("maximum"), Ufunc("minimum"))
        moved = range(2) if picks else node.op.moved_operands(len(operands))
        casts = [cast for position in moved if is_widening(self.new, cast := self.new[operands[position]])]
        for dtype in dict.fromkeys(self.new[cast.operands[0]].dtype for cast in casts):
            narrow = [self.as_narrow(each, dtype) if n in moved else each for n, each in enumerate(operands)]
            if None not in narrow:
                self.changed = True
                return self.cast(self.copy(node, [each for each in narrow if each is not None], dtype), node.dtype)
        return self.copy(node, operands, node.dtype)

    def as_narrow(self, number: int, dtype: str) -> int | None:
        """A node of `dtype` that widens exactly to the node `number`, or None if there is none."""
        node = self.new[number]
        if is_widening(self.new, node):
            return self.cast(node.operands[0], dtype) if holds(dtype, self.new[node.operands[0]].dtype) else None
        if number in self.new.constants:
            with np.errstate(all="ignore"):
                narrow = np.asarray(Cast(dtype).reference(wide := self.new.constants[number]))
            return self.new.constant(narrow) if narrow.astype(wide.dtype).tobytes() == wide.tobytes() else None
        if isinstance(node.op, View) and node.operands[0] in self.new.constants:
            source = self.as_narrow(node.operands[0], dtype)
            return None if source is None else self.copy(node, [source], dtype)
        return None
