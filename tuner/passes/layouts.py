"""Chooses the values that are stored with their channels last, the axis that a convolution's vectors lie along.

The choice starts at each convolution, or at a window or a resize whose input has its channels last already, and
spreads forwards. It takes effect only for a value that fusion leaves between two kernels, and no operator changes its
meaning.
"""

import math
from collections.abc import Collection, Mapping

from tuner.backends.ir.sizes.lengths import estimate
from tuner.graph.nodes import Nodes
from tuner.passes.steps import step_of
from tuner.templates.contraction.blocks.meaning import BlockMatmul
from tuner.templates.contraction.meaning import Conv, Matmul
from tuner.templates.fusion.output_map import can_fuse_epilogue
from tuner.templates.operators.affine import dense_strides
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.views import View
from tuner.templates.operators.window import Windowed, is_depthwise
from tuner.templates.resize.meaning.operator import Resize

_LEAST_CHANNELS = 8
"""Fewer channels would leave most of a vector empty."""


def channels_last(nodes: Nodes, results: Collection[int]) -> frozenset[int]:
    """The nodes to store with their channels last. The `results` and the operands of a loop keep their layout."""
    channels: dict[int, int] = {}  # for each node that comes from a convolution, the axis that its channels are on
    moved, outside = set[int](), set(results)
    live = nodes.sources(results)
    outside.update(operand for number in live if nodes[number].op.is_control for operand in nodes[number].operands)
    for number in live:
        axis, (op, _, shape, *_) = _channel_axis(nodes, number, channels), nodes[number]
        if axis is None or number in outside or estimate(shape[axis]) < _LEAST_CHANNELS or 0 in shape:
            continue
        if axis == 1 and math.prod(shape[2:]) != 1:
            if op.is_anchor and not can_fuse_epilogue(step_of(nodes, [number], [number], [number]).workload):
                continue
            moved.add(number)
        elif math.prod(shape[2:]) == 1:  # all layouts are equal here, so there is none to propagate
            continue
        channels[number] = axis
    return frozenset(moved)


def is_transposing(nodes: Nodes, number: int) -> bool:
    """Whether a node is a view whose rows are strided in its operand, while another of its axes is contiguous."""
    op, operands, shape, *_ = nodes[number]
    if not isinstance(op, View):
        return False
    strides = op.view(nodes[operands[0]].shape).strides
    steps = [abs(estimate(step)) for n, step in zip(shape, strides, strict=True) if n not in (0, 1)]
    return 1 in steps[:-1] and steps[-1] > 1


def _channel_axis(nodes: Nodes, number: int, channels: Mapping[int, int]) -> int | None:
    op, operands, shape, *_ = nodes[number]
    if isinstance(op, Conv) and not is_depthwise(*(nodes[operand].shape for operand in operands)):
        return 1
    sources = operands[:1] if op.is_anchor else operands
    source = next((operand for operand in sources if operand in channels), None)
    if source is None and isinstance(op, Windowed | Resize) and _is_from_tokens(nodes, operands[0]):
        return 1
    if source is None or isinstance(op, Matmul | BlockMatmul):
        return None
    axis, before = channels[source], nodes[source].shape
    if isinstance(op, View):
        return _axis_after(nodes, number, axis)
    if isinstance(op, Elementwise):
        return axis + len(shape) - len(before)
    return axis if len(shape) == len(before) else None


def _axis_after(nodes: Nodes, view: int, axis: int) -> int | None:
    """The axis of a view that runs along this axis of its operand."""
    op, (operand,), shape, *_ = nodes[view]
    assert isinstance(op, View)
    steps = zip(shape, op.view(before := nodes[operand].shape).strides, strict=True)
    return next((a for a, (n, step) in enumerate(steps) if n != 1 and step == dense_strides(before)[axis]), None)


def _is_from_tokens(nodes: Nodes, number: int) -> bool:
    """Whether an image is a view of a computed value whose last axis is the channels, as in a vision transformer."""
    views = []
    while isinstance(nodes[number].op, View):
        views.append(number)
        (number,) = nodes[number].operands
    axis: int | None = len(nodes[number].shape) - 1 if nodes[number].operands and nodes[number].shape else None
    for view in reversed(views):
        axis = None if axis is None else _axis_after(nodes, view, axis)
    return bool(views) and axis == 1 and len(nodes[views[0]].shape) > 2
