"""Turns a group of a graph's nodes into a canonical workload."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tuner.backends.ir.sizes.symbols import Size
from tuner.graph.nodes import Nodes
from tuner.templates.operators.views import Transpose
from tuner.templates.operators.workload import LAYOUT, Input, Node, Workload


class Step(NamedTuple):
    workload: Workload
    reads: tuple[int, ...]  # the values that are its inputs
    writes: tuple[int, ...]
    margins: tuple[Size, ...] = ()  # where one is negative, no call reaches the step
    nodes: tuple[str, ...] = ()  # the names of the model's nodes that it computes, the anchor's first


def step_of(nodes: Nodes, results: Sequence[int], members: Collection[int], moved: Collection[int]) -> Step:
    """Numbers nodes by a walk from the first result, so that the order they were written in does not matter.

    A `moved` value is stored with its channels last. A transpose is added where it is read and where it is written,
    and the accessors turn both into strides.
    """
    walked: dict[int, None] = {}

    def walk(number: int) -> None:
        if number not in walked:
            for operand in nodes[number].operands if number in members else ():
                walk(operand)
            walked[number] = None

    walk(results[0])
    reads, weights = [number for number in walked if number not in members], _constant_weights(nodes, members)
    body = [
        Node(
            Input(position, n == weights),
            (),
            _channels_last(nodes[n].shape) if n in moved else nodes[n].shape,
            nodes[n].dtype,
        )
        for position, n in enumerate(reads)
    ]
    places = {number: position for position, number in enumerate(reads)}

    def add(number: int, node: Node) -> None:
        places[number] = len(body)
        body.append(node)

    def transpose(number: int, axes: tuple[int, ...]) -> None:
        source = body[places[number]]
        add(
            number, Node(Transpose(axes), (places[number],), tuple(source.shape[a] for a in axes), source.dtype, LAYOUT)
        )

    for number in filter(moved.__contains__, reads):
        transpose(number, (0, (rank := len(nodes[number].shape)) - 1, *range(1, rank - 1)))
    for number in filter(members.__contains__, walked):
        add(number, nodes[number]._replace(operands=tuple(places[operand] for operand in nodes[number].operands)))
    others = sorted(results[1:], key=places.__getitem__)
    for number in filter(moved.__contains__, (*others, results[0])):
        transpose(number, _channels_last(tuple(range(len(nodes[number].shape)))))
    names = (nodes.names.get(number) for number in sorted(members, key=lambda n: (not nodes[n].op.is_anchor, n)))
    workload = Workload(tuple(body), tuple(places[n] for n in others))
    return Step(workload, tuple(reads), (results[0], *others), (), tuple(dict.fromkeys(filter(None, names))))


def _channels_last(axes: tuple[int, ...]) -> tuple[int, ...]:
    return axes[0], *axes[2:], axes[1]


def _constant_weights(nodes: Nodes, members: Collection[int]) -> int | None:
    """The constant that the anchor takes as its weights, if nothing else in the kernel reads it."""
    for number in members:
        op, operands, *_ = nodes[number]
        if op.weights is not None and (weights := operands[op.weights]) in nodes.constants:
            uses = Counter(operand for member in members for operand in nodes[member].operands)
            return weights if uses[weights] == 1 else None
    return None
