"""Cuts a graph into workloads. Nodes that no result needs are dropped."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from tuner.backends.ir.sizes.lengths import estimate
from tuner.graph.nodes import Nodes
from tuner.passes.casts import is_widening
from tuner.passes.layouts import is_transposing
from tuner.passes.steps import Step, step_of
from tuner.templates.fusion.output_map import can_fuse_epilogue
from tuner.templates.operators.bits import Threefry
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.indexed import Iota, Length
from tuner.templates.operators.stencil import Stencil
from tuner.templates.operators.views import Reshape, View
from tuner.templates.operators.workload import Epilogue, Input
from tuner.templates.reduction.meaning import Normalise, OverAxes, RowTotal

MAX_FUSED = 64
"""The most operators in one kernel, which bounds the depth of every recursion over it."""
_MOST_TERMS = 160
"""Bounds a kernel's code size, since an operator is computed once for each view through which it is read."""
_MOST_READS = 48
"""The limit on a kernel's inputs, since OpenCL guarantees room for only 128 arguments."""
_MOST_RESULTS = 4
"""The limit on a kernel's results, each of which is one more stream of stores."""
_LARGE_MASK = 1 << 20
"""In elements. From this size on, each reader computes a value that depends only on positions, and it is not stored."""

Path = tuple[tuple[int, int], ...]
"""The views between a kernel's result and a node: each view's number, and the operand that leads to the node."""


@dataclass(eq=False)
class _Group:
    results: list[int]  # the first is its last node
    members: set[int] = field(default_factory=set)
    reads: set[int] = field(default_factory=set)
    terms: int = 0
    anchor: int | None = None

    @property
    def root(self) -> int:
        return self.results[0]


def fuse(nodes: Nodes, results: Sequence[int], moved: Collection[int], several_results: bool) -> tuple[Step, ...]:
    """From the results backwards, a node joins the kernel that reads it, if there is only one.

    Views and widening casts cost less to repeat than to store, so they join every kernel that reads them. With
    `several_results`, a node that must be stored may join the first kernel that reads it, which then writes it too.
    The `moved` values are stored with their channels last.
    """
    fusion = _Fusion(nodes, results, moved, several_results)
    while True:
        groups = fusion.groups()
        steps = tuple(step_of(nodes, group.results, group.members, moved) for group in groups)
        # A node that joined a kernel after its anchor may have split the loops in a way that the anchor cannot follow.
        misfits = {
            group.anchor
            for group, step in zip(groups, steps, strict=True)
            if group.anchor is not None and group.anchor != group.root and not can_fuse_epilogue(step.workload)
        }
        misfits |= {number for group in groups for number in fusion.stray_codes(group)}
        if not misfits:
            return steps
        fusion.unfused |= misfits


class _Fusion:
    def __init__(self, nodes: Nodes, results: Sequence[int], moved: Collection[int], several_results: bool) -> None:
        self.nodes, self.results, self.moved, self.several_results = nodes, set(results), moved, several_results
        self.live = nodes.sources(results)
        self.readers = nodes.readers(self.live)
        self.epilogues, self.positional = self._epilogues(), self._positional()
        # The nodes that must end a kernel.
        apart = (nodes[n] for n in self.live if nodes[n].op.is_control or isinstance(nodes[n].op, Stencil))
        self.unfused = {each for node in apart for each in node.operands}

    def groups(self) -> list[_Group]:
        nodes, groups = self.nodes, []
        uses: dict[int, dict[_Group, set[Path]]] = defaultdict(lambda: defaultdict(set))
        for number in reversed(self.live):
            node, used = nodes[number], uses.pop(number, {})
            if isinstance(node.op, Input) or node.op.is_control:
                continue
            if not (joined := self._groups_to_join(number, used)):
                groups.append(_Group([number]))
                joined = {groups[-1]: {()}}
            for group, paths in joined.items():
                group.members.add(number)
                group.reads = group.reads.union(node.operands) - {number}
                group.terms += len(paths)
                group.anchor = number if node.op.is_anchor else group.anchor
                for position, operand in enumerate(node.operands):
                    in_place = isinstance(node.op, Elementwise)
                    uses[operand][group] |= paths if in_place else {(*path, (number, position)) for path in paths}
        return groups[::-1]

    def stray_codes(self, group: _Group) -> Iterator[int]:
        """Quantisations in the group that belong to another kernel's epilogue, which would then store wide values."""
        for number in group.members.difference(group.results):
            if self.nodes[number].op.encodes and number in self.epilogues:
                source = number
                while not self.nodes[source].op.is_anchor:
                    operands = self.nodes[source].operands
                    source = next(filter(self.epilogues.__contains__, operands), operands[0])
                yield from [number] * (source != group.anchor)

    def _groups_to_join(self, number: int, used: Mapping[_Group, set[Path]]) -> Mapping[_Group, set[Path]]:
        """The reading kernels that the node is fused into. If there are none, it gets a kernel of its own."""
        node = self.nodes[number]
        if number in self.unfused or not used:
            return {}
        is_large_mask = number in self.positional and estimate(math.prod(node.shape)) >= _LARGE_MASK
        repeats = isinstance(node.op, View | Iota | Length) or self._widens(number) or is_large_mask
        if number not in self.results and (len(used) == 1 or repeats):
            return used if all(self._can_join(group, number, paths) for group, paths in used.items()) else {}
        first = min(used, key=lambda group: group.root)
        paths = used[first] | {()}
        if not (
            self.several_results
            and self._can_write(first, number, used[first])
            and self._can_join(first, number, paths)
        ):
            return {}
        first.results.append(number)
        return {first: paths}

    def _can_write(self, group: _Group, number: int, paths: set[Path]) -> bool:
        """Whether the kernel's loops already pass over each element of the node, where they write their result."""
        nodes, root, shape = self.nodes, group.root, self.nodes[number].shape
        if (
            shape != nodes[root].shape
            or nodes[number].op.finds_count
            or nodes[root].op.finds_count
            or (number in self.moved) != (root in self.moved)
        ):
            return False
        # Any other path goes through a view, or through an anchor that reads many elements for one result.
        return len(group.results) < _MOST_RESULTS and any(
            all(isinstance(nodes[n].op, Normalise | RowTotal) and nodes[n].shape == shape for n, _ in path)
            for path in paths
        )

    def _can_join(self, group: _Group, number: int, paths: set[Path]) -> bool:
        nodes, node = self.nodes, self.nodes[number]
        reads = len(group.reads.union(node.operands))
        if len(group.members) == MAX_FUSED or group.terms + len(paths) > _MOST_TERMS or reads > _MOST_READS:
            return False
        if node.op.is_anchor:
            return group.anchor is None and can_fuse_epilogue(
                step_of(nodes, group.results, {*group.members, number}, self.moved).workload
            )
        is_smaller = estimate(math.prod(node.shape)) < estimate(math.prod(nodes[group.root].shape))
        if node.op.encodes and (is_smaller or (group.anchor is not None and any(paths))):
            return False  # each code is read many times
        if self._is_on_both_sides(group, paths) and (node.op.approximates(node.dtype) or is_transposing(nodes, number)):
            return False  # it would be computed twice, which costs more than storing it
        if number not in self.epilogues:
            return True
        if group.anchor is not None:
            # A reduction may compute the node from a value that is stored anyway, such as `y * y` in a normalisation.
            is_shared = any(each in self.epilogues and len(self.readers[each]) > 1 for each in node.operands)
            return isinstance(nodes[group.anchor].op, OverAxes) and is_shared and len(self.readers[number]) == 1
        # An epilogue stays with its layer if this kernel would recompute it for each element that it broadcasts to.
        return not (is_smaller and self.epilogues[number] is Epilogue.ANY_ORDER)

    def _widens(self, number: int) -> bool:
        return self.nodes[number].op.decodes or is_widening(self.nodes, self.nodes[number])

    def _is_on_both_sides(self, group: _Group, paths: set[Path]) -> bool:
        """Whether a reduction and its epilogue both read the node that these paths lead to."""
        if group.anchor is None or not isinstance(self.nodes[group.anchor].op, Normalise | RowTotal):
            return False
        return len({any(number == group.anchor for number, _ in path) for path in paths}) > 1

    def _positional(self) -> set[int]:
        """What cheap arithmetic makes from positions, scalars and small constants, such as a causal mask."""
        found = set[int]()
        for number in self.live:
            op, operands, shape, dtype, *_ = self.nodes[number]
            is_cheap = isinstance(op, View | Iota | Length | Elementwise) and not op.approximates(dtype)
            is_small = math.prod(shape) == 1 or (
                number in self.nodes.constants and math.prod(shape) <= _LARGE_MASK // 16
            )
            if is_small or (is_cheap and not isinstance(op, Threefry) and found.issuperset(operands)):
                found.add(number)
        return found

    def _epilogues(self) -> dict[int, Epilogue]:
        """The elementwise nodes that can run in an anchor's epilogue, each with that anchor's kind of epilogue.

        That is faster than running them in the next kernel's loads. An epilogue ends at a value that has a
        non-elementwise reader, other than a reshape that keeps its rows.
        """
        nodes, found, reshaped = self.nodes, dict[int, Epilogue](), set[int]()
        for number in self.live:
            node = nodes[number]
            if node.op.epilogue is not Epilogue.NONE:
                found[number] = node.op.epilogue
            elif isinstance(node.op, Elementwise) and not self._widens(number):
                for each in filter(found.__contains__, node.operands):
                    in_place = math.prod(nodes[each].shape) == math.prod(node.shape)
                    if in_place and self._has_elementwise_readers(each):
                        found[number] = found[each]
            elif isinstance(node.op, Reshape) and found.get(source := node.operands[0]) is Epilogue.ANY_ORDER:
                keeps_rows = node.shape[-1:] == nodes[source].shape[-1:] and len(self.readers[source]) == 1
                if keeps_rows and source not in self.results:
                    reshaped.add(number)
                    found[number] = Epilogue.ANY_ORDER
        return {number: kind for number, kind in found.items() if number not in reshaped}

    def _has_elementwise_readers(self, number: int) -> bool:
        return all(isinstance(self.nodes[each].op, Elementwise) for each in self.readers[number])
