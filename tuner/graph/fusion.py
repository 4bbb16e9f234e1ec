"""Cuts a graph into workloads. Nodes that no result needs are dropped."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.templates.placement import Placement
from tuner.templates.workload import Input, Node, Workload

MAX_FUSED = 48
"""The most operators in one kernel, which bounds its code and the depth of every recursion over it."""


class Step(NamedTuple):
    workload: Workload
    reads: tuple[int, ...]  # the values that are its inputs
    writes: int


@dataclass(eq=False)
class _Group:
    root: int
    members: set[int] = field(default_factory=set)
    has_anchor: bool = False


def fuse(nodes: Sequence[Node], results: Sequence[int]) -> tuple[Step, ...]:
    """From the results backwards, a node joins the kernel that reads it, if there is only one.

    An anchor joins only if each of its elements becomes one element of that kernel's output.
    """
    groups: list[_Group] = []
    uses: dict[int, set[tuple[_Group, Placement | None]]] = defaultdict(set)
    for number in reversed(range(len(nodes))):
        node, used = nodes[number], uses.pop(number, set())
        if isinstance(node.op, Input) or not (used or number in results):
            continue
        group, at = next(iter(used), (None, None))
        at = at if len(used) == 1 else None
        if (
            group is None
            or number in results
            or len(group.members) == MAX_FUSED
            or any(other is not group for other, _ in used)
            or (node.op.is_anchor and (group.has_anchor or not _one_to_one(at, nodes[group.root], node)))
        ):
            group, at = _Group(number), Placement.over(node.shape, range(len(node.shape)))
            groups.append(group)
        group.members.add(number)
        group.has_anchor |= node.op.is_anchor
        for operand in node.operands:
            uses[operand].add((group, None if at is None or node.op.is_anchor else at.of_operand(node, nodes[operand])))
    return tuple(_step(nodes, group) for group in reversed(groups))


def _one_to_one(at: Placement | None, root: Node, anchor: Node) -> bool:
    return at is not None and at.visits_once(root.shape, anchor.shape)


def _step(nodes: Sequence[Node], group: _Group) -> Step:
    """Numbers nodes by a walk from the root, so that the order they were written in does not matter."""
    walked: dict[int, None] = {}

    def walk(number: int) -> None:
        if number not in walked:
            for operand in nodes[number].operands if number in group.members else ():
                walk(operand)
            walked[number] = None

    walk(group.root)
    reads = [number for number in walked if number not in group.members]
    members = [number for number in walked if number in group.members]
    renumbered = {number: position for position, number in enumerate(reads + members)}
    inputs = [Node(Input(position), (), *nodes[number][2:]) for position, number in enumerate(reads)]
    body = [nodes[n]._replace(operands=tuple(renumbered[operand] for operand in nodes[n].operands)) for n in members]
    return Step(Workload((*inputs, *body)), tuple(reads), group.root)
