"""Keeps the tensors between a network's layers with their channels last, where a convolution's vectors lie.

Operators keep their meaning. A kernel's result gains a transpose, and each kernel that reads it the inverse: fusion
turns both into strides.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from tuner.passes.fusion import Step
from tuner.templates.contraction.meaning import Conv
from tuner.templates.fusion.formula import Strided, inline
from tuner.templates.fusion.output_map import can_fuse_epilogue, map_output
from tuner.templates.operators.views import Transpose
from tuner.templates.operators.workload import LAYOUT, Node, Workload

_LEAST_CHANNELS = 8
"""Fewer would leave most of a vector empty."""


def channels_last(steps: Sequence[Step], fixed: Collection[int]) -> tuple[Step, ...]:
    """It starts at each convolution, and spreads forwards. The `fixed` values are seen from outside."""
    steps, readers, moved = list(steps), defaultdict(list), set[int]()
    for number, step in enumerate(steps):
        for value in step.reads:
            readers[value].append(number)
    for number, (workload, reads, (writes,)) in enumerate(steps):
        shape = workload.output.shape
        if writes in fixed or len(shape) < 3 or shape[1] < _LEAST_CHANNELS or max(shape[2:]) <= 1 or min(shape) < 1:
            continue
        sources = [workload.inputs[position].name for position, value in enumerate(reads) if value in moved]
        if not (sources or any(isinstance(node.op, Conv) for node in workload.nodes)):
            continue
        writer = _writing_last(workload)
        if not _suits(writer, sources):
            continue
        moved.add(writes)
        steps[number] = Step(writer, reads, (writes,))
        for each in readers[writes]:
            reader = _reading_last(steps[each].workload, steps[each].reads.index(writes))
            steps[each] = steps[each]._replace(workload=reader)
    return tuple(steps)


def _suits(workload: Workload, sources: Sequence[str]) -> bool:
    """Whether a kernel that writes its channels last runs along channels that it reads, or that it makes."""
    if workload.anchor is None:
        formula = inline(workload, len(workload.nodes) - 1, {})
        reads = (term for term in formula.terms if isinstance(term, Strided) and term.buffer)
        return any(read.buffer and read.buffer.name in sources and read.at.strides[-1] == 1 for read in reads)
    output_map = map_output(workload, {}) if can_fuse_epilogue(workload) else None
    makes = isinstance(workload.nodes[workload.anchor].op, Conv)
    return bool(output_map and output_map.order[-1] == 1 and (sources or makes))


def _transposed(number: int, node: Node, axes: tuple[int, ...]) -> Node:
    return Node(Transpose(axes), (number,), tuple(node.shape[axis] for axis in axes), node.dtype, LAYOUT)


def _writing_last(workload: Workload) -> Workload:
    *_, root = nodes = workload.nodes
    return Workload((*nodes, _transposed(len(nodes) - 1, root, (0, *range(2, len(root.shape)), 1))))


def _reading_last(workload: Workload, position: int) -> Workload:
    nodes, count = list(workload.nodes), len(workload.inputs)
    (batch, channels, *spatial), rank = nodes[position].shape, len(nodes[position].shape)
    nodes[position] = nodes[position]._replace(shape=(batch, *spatial, channels))
    back = _transposed(position, nodes[position], (0, rank - 1, *range(1, rank - 1)))
    body = [
        node._replace(operands=tuple(count if n == position else n + (n >= count) for n in node.operands))
        for node in nodes[count:]
    ]
    return Workload((*nodes[:count], back, *body))
