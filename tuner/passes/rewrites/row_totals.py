"""Lets a reduction over rows share a kernel with the arithmetic that scales or shifts those rows.

    x / sqrt(sum(x * x, keepdims) + e)   becomes   x / sqrt(row_total(x * x) + e)

A `RowTotal` has the shape of its operand, so what follows it is an ordinary epilogue. The kernel reads each row
twice, the second time from the cache, and still does the arithmetic on a total once for each row.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from tuner.backends.ir.sizes.lengths import estimate
from tuner.backends.runtime.plan import Shape
from tuner.graph.nodes import Nodes
from tuner.passes.layouts import is_transposing
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.operators.affine import dense_strides
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Node
from tuner.templates.reduction.meaning import Reduce, RowTotal

_LONG_ROW_BYTES = 256 << 10
"""In bytes. A longer row is worth splitting among idle threads, which only a plain reduction can do."""
_MOST_STEPS = 16
"""Limits the length of the arithmetic on a total, and the depth of the search for a shared source."""


def row_total(context: Context, number: int) -> Replacement | None:
    nodes, total = context.nodes, context.nodes[number]
    if not isinstance(op := total.op, Reduce) or op.kind not in ("sum", "max", "min"):
        return None
    shape = nodes[total.operands[0]].shape
    rows, length = math.prod(total.shape), math.prod(shape[min(op.axes) :])
    if not rows or rows * length != math.prod(shape):  # the reduced axes are not the last
        return None
    is_long = not isinstance(length, int) or length * np.dtype(total.dtype).itemsize > _LONG_ROW_BYTES
    if estimate(rows) < context.device.threads and is_long:
        return None

    chain = [number]
    while (reader := context.only_reader(chain[-1])) is not None and _is_on_totals(nodes, reader, chain[-1], total):
        chain.append(reader)
    if reader is None or len(chain) > _MOST_STEPS or not _is_shaped_like(nodes[chain[-1]].shape, total.shape):
        return None
    if not isinstance(nodes[reader].op, Elementwise) or nodes[reader].shape != shape:
        return None
    # The rewrite gains only if the reader uses the rows again, and so finds them in the cache.
    reduced, combined = (_sources(nodes, nodes[each].operands, shape) for each in (number, reader))
    if reduced.isdisjoint(combined):
        return None
    # Rows that are strided in memory are better left to a reduction across them, and to a tiled transpose.
    if any(is_transposing(nodes, each) or each in context.channels_last for each in reduced | combined):
        return None
    if _is_transposed_next(context, reader):
        return None
    return Replacement(chain[-1], partial(_spread, nodes, chain, RowTotal(op.axes, op.kind), shape))


def _is_transposed_next(context: Context, number: int) -> bool:
    """Whether a transpose would be fused after the node."""
    while (reader := context.only_reader(number)) is not None:
        if is_transposing(context.nodes, reader):
            return True
        if context.nodes[reader].op.is_anchor:
            break
        number = reader
    return False


def _is_shaped_like(shape: Shape, totals: Shape) -> bool:
    return (1,) * (len(totals) - len(shape)) + shape == totals


def _is_on_totals(nodes: Nodes, number: int, previous: int, total: Node) -> bool:
    """Whether a node has one element for each row, in the rows' order, and would mean the same for whole rows."""
    node = nodes[number]
    if math.prod(node.shape) != math.prod(total.shape) or len(node.shape) > len(total.shape):
        return False
    if isinstance(node.op, View):
        steps = zip(node.shape, node.op.view(nodes[previous].shape).strides, dense_strides(node.shape), strict=True)
        return all(n == 1 or stride == dense for n, stride, dense in steps)
    others = (nodes[operand].shape for operand in node.operands if operand != previous)
    are_scalars = all(math.prod(shape) == 1 for shape in others)
    return isinstance(node.op, Elementwise) and (are_scalars or _is_shaped_like(node.shape, total.shape))


def _sources(nodes: Nodes, numbers: Sequence[int], shape: Shape) -> set[int]:
    """The given nodes of this shape, and the nodes of this shape that they are computed from elementwise."""
    found, level = set[int](), set(numbers)
    for _ in range(_MOST_STEPS):
        level = {number for number in level - found if nodes[number].shape == shape}
        found |= level
        level = {operand for n in level if isinstance(nodes[n].op, Elementwise) for operand in nodes[n].operands}
    return found


def _spread(
    old: Nodes, chain: Sequence[int], op: RowTotal, shape: Shape, new: Nodes, numbers: Mapping[int, int]
) -> int:
    total = old[chain[0]]
    result = new.add(op, [numbers[total.operands[0]]], shape, total.dtype, total.label)
    for previous, number in pairwise(chain):
        if not isinstance((node := old[number]).op, View):
            operands = tuple(result if operand == previous else numbers[operand] for operand in node.operands)
            result = new.add(*node._replace(operands=operands, shape=shape))
    return result
