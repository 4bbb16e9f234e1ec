"""Applies rules to a graph, in one sweep."""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Device
from tuner.graph.nodes import Nodes
from tuner.passes.layouts import channels_last
from tuner.templates.operators.workload import Input


class Context:
    """What a rule looks at."""

    def __init__(self, nodes: Nodes, results: Sequence[int], device: Device, typical: Lengths) -> None:
        self.nodes, self.device, self.typical = nodes, device, typical
        self.live = nodes.sources(results)
        self._results, self._readers = set(results), nodes.readers(self.live)

    @cached_property
    def channels_last(self) -> frozenset[int]:
        """The nodes that would be stored with their channels last."""
        return channels_last(self.nodes, self._results)

    def readers_of(self, number: int) -> list[int] | None:
        """The node's readers in order, or None if it is a result."""
        return None if number in self._results else self._readers[number]

    def only_reader(self, number: int) -> int | None:
        """The node's one reader, or None if it has several or is a result."""
        return readers[0] if (readers := self.readers_of(number)) and len(readers) == 1 else None


class Replacement(NamedTuple):
    node: int
    build: Callable[[Nodes, Mapping[int, int]], int]
    """Adds nodes to the new graph, given the new numbers of all earlier nodes. Returns the replacement for `node`."""


Rule = Callable[[Context, int], Replacement | None]
"""Tries to match a pattern that starts at a node."""


def rewrite(
    nodes: Nodes, results: Sequence[int], rules: Sequence[Rule], device: Device, typical: Lengths
) -> tuple[Nodes, list[int]]:
    """The new nodes, and the results' numbers in them. Arguments keep their numbers."""
    context = Context(nodes, results, device, typical)
    builds = dict(found for number in context.live for rule in rules if (found := rule(context, number)))
    if not builds:
        return nodes, list(results)
    new, numbers = Nodes(nodes.folds), dict[int, int]()
    for number in sorted({*nodes.arguments, *context.live}):
        node, new.current_name = nodes[number], nodes.names.get(number, "")
        if number in builds:
            numbers[number] = builds[number](new, numbers)
        elif number in nodes.constants:
            numbers[number] = new.constant(nodes.constants[number])
        elif isinstance(node.op, Input):
            numbers[number] = new.argument(node.shape, node.dtype)
        else:
            numbers[number] = new.add(*node._replace(operands=tuple(numbers[each] for each in node.operands)))
    return new, [numbers[number] for number in results]
