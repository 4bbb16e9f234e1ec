"""Spares a reduction the enlarged image that it reads, as in an argmax over resized class scores.

A kernel has one anchor, so the resize cannot join the reduction whole. Its outermost pass can: that is a weighted
sum of a few whole rows, which is written here with gathers and arithmetic.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tuner.graph.nodes import Nodes
from tuner.templates.operators.elementwise import Elementwise, Where
from tuner.templates.operators.indexed import Gather
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.workload import Input, Node
from tuner.templates.reduction.meaning import OverAxes
from tuner.templates.resize.meaning.operator import Resize

_LEAST_ELEMENTS = 1 << 18
"""A smaller image stays in the cache."""
_MOST_TAPS = 4


def stream_resizes(nodes: Nodes, results: Sequence[int]) -> tuple[Nodes, list[int]]:
    """The new nodes, and the results' numbers in them. Arguments keep their numbers."""
    live, readers = nodes.sources(results), defaultdict(set)
    for number in live:
        for operand in nodes[number].operands:
            readers[operand].add(number)

    def is_only_reduced(number: int, axes: Sequence[int]) -> bool:
        while len(readers[number]) == 1 and number not in results:
            shape, (number,) = nodes[number].shape, readers[number]
            if isinstance(op := nodes[number].op, OverAxes):
                return set(op.axes).isdisjoint(axes)
            if not isinstance(op, Elementwise) or nodes[number].shape != shape:
                break
        return False

    chosen = {
        n
        for n in live
        if isinstance(op := nodes[n].op, Resize) and is_only_reduced(n, op.axes) and _gains(nodes, n, op)
    }
    if not chosen:
        return nodes, list(results)
    new, numbers = Nodes(nodes.folds), dict[int, int]()
    for number in sorted({*nodes.arguments, *live}):
        node = nodes[number]._replace(operands=tuple(numbers[each] for each in nodes[number].operands))
        if number in nodes.constants:
            numbers[number] = new.constant(nodes.constants[number])
        elif isinstance(node.op, Input):
            numbers[number] = new.argument(node.shape, node.dtype)
        else:
            numbers[number] = _split(new, node) if number in chosen else new.add(*node)
    return new, [numbers[number] for number in results]


def _gains(nodes: Nodes, number: int, op: Resize) -> bool:
    node, axis = nodes[number], op.axes[0]
    shape = nodes[node.operands[0]].shape
    return (
        node.dtype in ("float32", "float64")
        and op.mode != "area"  # its weights hang on the other axes
        and math.prod(node.shape) >= _LEAST_ELEMENTS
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
