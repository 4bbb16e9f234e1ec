"""Cuts a graph into workloads. Nodes that no result needs are dropped."""

import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from tuner.graph.nodes import Nodes
from tuner.passes.casts import is_widening
from tuner.templates.fusion.output_map import can_fuse_epilogue
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.indexed import Iota
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Epilogue, Input, Node, Workload

MAX_FUSED = 64
"""The most operators in one kernel, which bounds the depth of every recursion over it."""
_MOST_TERMS = 160
"""An operator is computed once for each way in which it is viewed. This bounds a kernel's code."""
_MOST_READS = 48
"""OpenCL promises room for only 128 arguments."""

Path = tuple[tuple[int, int], ...]
"""The views between a kernel's result and a node: each one's number, and which of its operands leads on."""


class Step(NamedTuple):
    workload: Workload
    reads: tuple[int, ...]  # the values that are its inputs
    writes: tuple[int, ...]


@dataclass(eq=False)
class _Group:
    root: int
    members: set[int] = field(default_factory=set)
    reads: set[int] = field(default_factory=set)
    terms: int = 0
    anchor: int | None = None


def fuse(nodes: Nodes, results: Sequence[int]) -> tuple[Step, ...]:
    """From the results backwards, a node joins the kernel that reads it, if there is only one.

    Views and widening casts cost less to repeat than to store, so they join every kernel that reads them.
    """
    apart = set(results)
    while True:
        groups = _groups(nodes, nodes.sources(results), apart)
        steps = tuple(_step(nodes, group.root, group.members) for group in groups)
        # What joined a kernel after its anchor did may have cut its loops in a way that the anchor cannot follow.
        anchors = [
            (group.anchor, step) for group, step in zip(groups, steps, strict=True) if group.anchor != group.root
        ]
        misfits = {anchor for anchor, step in anchors if anchor is not None and not can_fuse_epilogue(step.workload)}
        if not misfits:
            return steps
        apart |= misfits


def _groups(nodes: Nodes, live: Sequence[int], apart: Collection[int]) -> list[_Group]:
    groups, epilogues = [], _epilogues(nodes, live)
    uses: dict[int, dict[_Group, set[Path]]] = defaultdict(lambda: defaultdict(set))

    def takes(group: _Group, number: int, paths: int) -> bool:
        node = nodes[number]
        reads = len(group.reads.union(node.operands))
        if len(group.members) == MAX_FUSED or group.terms + paths > _MOST_TERMS or reads > _MOST_READS:
            return False
        if node.op.is_anchor:
            return group.anchor is None and can_fuse_epilogue(
                _step(nodes, group.root, {*group.members, number}).workload
            )
        if number not in epilogues:
            return True
        # A layer's epilogue stays with it, where this kernel would repeat it for each element that it broadcasts to.
        is_smaller = math.prod(node.shape) < math.prod(nodes[group.root].shape)
        return group.anchor is None and not (is_smaller and epilogues[number] is Epilogue.ANY_ORDER)

    for number in reversed(live):
        node, used = nodes[number], uses.pop(number, {})
        if isinstance(node.op, Input):
            continue
        repeats = isinstance(node.op, View | Iota) or is_widening(nodes, node)
        if (
            number in apart
            or (len(used) > 1 and not repeats)
            or not all(takes(group, number, len(paths)) for group, paths in used.items())
        ):
            groups.append(_Group(number))
            used = {groups[-1]: {()}}
        for group, paths in used.items():
            group.members.add(number)
            group.reads = group.reads.union(node.operands) - {number}
            group.terms += len(paths)
            group.anchor = number if node.op.is_anchor else group.anchor
            for position, operand in enumerate(node.operands):
                in_place = isinstance(node.op, Elementwise)
                uses[operand][group] |= paths if in_place else {(*path, (number, position)) for path in paths}
    return groups[::-1]


def _epilogues(nodes: Nodes, live: Sequence[int]) -> dict[int, Epilogue]:
    """Arithmetic that can be done as an anchor's result is stored, with how that anchor fuses.

    That beats doing it in the next one's loads. It ends at a value that anything but arithmetic also reads.
    """
    readers = defaultdict(list)
    for number in live:
        for operand in set(nodes[number].operands):
            readers[operand].append(nodes[number].op)
    fresh: dict[int, Epilogue] = {}
    for number in live:
        node = nodes[number]
        if node.op.epilogue is not Epilogue.NONE:
            fresh[number] = node.op.epilogue
        elif isinstance(node.op, Elementwise) and not is_widening(nodes, node):
            for each in filter(fresh.__contains__, node.operands):
                in_place = math.prod(nodes[each].shape) == math.prod(node.shape)
                if in_place and all(isinstance(op, Elementwise) for op in readers[each]):
                    fresh[number] = fresh[each]
    return fresh


def _step(nodes: Sequence[Node], root: int, group: Collection[int]) -> Step:
    """Numbers nodes by a walk from the root, so that the order they were written in does not matter."""
    walked: dict[int, None] = {}

    def walk(number: int) -> None:
        if number not in walked:
            for operand in nodes[number].operands if number in group else ():
                walk(operand)
            walked[number] = None

    walk(root)
    reads = [number for number in walked if number not in group]
    members = [number for number in walked if number in group]
    renumbered = {number: position for position, number in enumerate(reads + members)}
    inputs = [Node(Input(position), (), nodes[n].shape, nodes[n].dtype) for position, n in enumerate(reads)]
    body = [nodes[n]._replace(operands=tuple(renumbered[operand] for operand in nodes[n].operands)) for n in members]
    return Step(Workload((*inputs, *body)), tuple(reads), (root,))
