"""Fuses the outermost pass of an enlarging resize into the reduction that reads it.

    argmax(resize(scores, rows and columns))   becomes   argmax(a weighted sum of rows of resize(scores, columns))

The enlarged image is then never stored. A kernel has one anchor, so the pass is written as gathers and arithmetic.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuner.backends.ir.sizes.lengths import estimate
from tuner.graph.nodes import Nodes
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.operators.elementwise import Elementwise, Where
from tuner.templates.operators.indexed import Gather
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.workload import Node
from tuner.templates.reduction.meaning import OverAxes
from tuner.templates.resize.meaning.operator import Resize

_LEAST_ELEMENTS = 1 << 18
"""A smaller image stays in the cache, so the rewrite gains nothing."""
_MOST_TAPS = 4


def resize_into_reduction(context: Context, number: int) -> Replacement | None:
    node = context.nodes[number]
    if not (isinstance(op := node.op, Resize) and _is_only_reduced(context, number, op.axes)):
        return None
    if not _is_profitable(context.nodes, number, op):
        return None
    return Replacement(number, lambda new, numbers: _split(new, node._replace(operands=(numbers[node.operands[0]],))))


def _is_only_reduced(context: Context, number: int, axes: Sequence[int]) -> bool:
    """Whether only elementwise operators lie between the node and a reduction over none of these axes."""
    nodes = context.nodes
    while (reader := context.only_reader(number)) is not None:
        if isinstance(op := nodes[reader].op, OverAxes):
            return set(op.axes).isdisjoint(axes)
        if not isinstance(op, Elementwise) or nodes[reader].shape != nodes[number].shape:
            break
        number = reader
    return False


def _is_profitable(nodes: Nodes, number: int, op: Resize) -> bool:
    node, axis = nodes[number], op.axes[0]
    shape = nodes[node.operands[0]].shape
    return (
        node.dtype in ("float32", "float64")
        and op.mode != "area"  # its weights depend on the other axes
        and axis in op.resized_axes(shape)
        and estimate(math.prod(node.shape)) >= _LEAST_ELEMENTS
        and axis < len(shape) - 1
        and node.shape[axis] >= 2 * shape[axis]
        and op.tables(shape, node.dtype)[axis].count <= _MOST_TAPS
    )


def _split(nodes: Nodes, node: Node) -> int:
    op, (rows,) = node.op, node.operands
    assert isinstance(op, Resize)
    axis, shape = op.axes[0], nodes[rows].shape
    taps, down = op.tables(shape, node.dtype)[axis], [-1 if each == axis else 1 for each in range(len(shape))]
    if len(op.axes) > 1:
        inner = replace(op, axes=op.axes[1:], sizes=op.sizes[1:], scales=op.scales[1:], roi=op.roi[1:])
        rows = nodes.add(inner, [rows], (*shape[: axis + 1], *node.shape[axis + 1 :]), node.dtype, node.label)

    def add(operator: Elementwise | Gather, *operands: int) -> int:
        return nodes.add(operator, operands, node.shape, node.dtype, node.label)

    total = None
    for tap, column in enumerate(taps.weights.T.astype(node.dtype)):
        term = add(Gather(axis), rows, nodes.constant((taps.starts + tap).astype(np.int32).reshape(down)))
        if op.mode != "nearest":
            term = add(Ufunc("multiply"), term, weights := nodes.constant(column.reshape(down)))
            if not column.all():  # a tap of weight zero contributes nothing, not even a NaN
                term = add(Where(), weights, term, nodes.constant(np.zeros((), node.dtype)))
        total = term if total is None else add(Ufunc("add"), total, term)
    assert total is not None
    return total
