"""Merges three products of one operand with constant matrices, such as attention's queries, keys and values.

    x @ a + p, x @ b + q, x @ c + r   become slices of   x @ [a b c] + [p q r]

One launch then reads x once, and gives the threads more to share. The slices are free, as views.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tuner.graph.nodes import Nodes
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.contraction.blocks.meaning import BlockMatmul
from tuner.templates.contraction.meaning import Matmul
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import Slice, View

_COUNT = 3


class _Layer(NamedTuple):
    product: int
    bias: int | None
    last: int


def siblings(context: Context, number: int) -> Replacement | None:
    nodes = context.nodes
    if not (own := _layer(context, number)) or number in nodes.fixed:
        return None
    x, op = nodes[number].operands[0], nodes[number].op
    readers = (each for each in context.readers_of(x) or () if nodes[each].op == op and nodes[each].operands[0] == x)
    layers = [layer for each in readers if (layer := _layer(context, each))]
    if len(layers) != _COUNT or len({nodes[nodes[each.product].operands[1]].dtype for each in layers}) > 1:
        return None
    return Replacement(own.last, partial(_build, nodes, layers, own))


def _layer(context: Context, number: int) -> _Layer | None:
    """A product with weights of its own, and perhaps a bias. It has no other epilogue, which merging would lose."""
    nodes, (op, operands, shape, *_) = context.nodes, context.nodes[number]
    if (
        not isinstance(op, Matmul | BlockMatmul)
        or operands[1] not in nodes.constants
        or len(nodes[operands[1]].shape) != 2
    ):
        return None
    layer = _Layer(number, None, number)
    if (reader := context.only_reader(number)) is not None and nodes[reader].op == Ufunc("add"):
        biases = [
            each for each in nodes[reader].operands if each in nodes.constants and nodes[each].shape == shape[-1:]
        ]
        layer = _Layer(number, biases[0], reader) if biases else layer
    readers = context.readers_of(layer.last)
    is_viewed = readers is not None and all(isinstance(nodes[n].op, View) or nodes[n].op.is_anchor for n in readers)
    return layer if is_viewed and context.only_reader(operands[1]) == number else None


def _build(old: Nodes, layers: Sequence[_Layer], own: _Layer, new: Nodes, numbers: Mapping[int, int]) -> int:
    shape, dtype = old[own.product].shape, old[own.product].dtype
    widths, earlier = (
        [old[each.product].shape[-1] for each in layers],
        [each.last for each in layers if each.last in numbers],
    )
    merged = new[numbers[earlier[0]]].operands[0] if earlier else _merged(old, layers, new, numbers)
    starts = (*[0] * (len(shape) - 1), sum(widths[: layers.index(own)]))
    return new.add(
        Slice(tuple((axis, 1) for axis in range(len(shape))), starts, shape), [merged], shape, dtype, "slice"
    )


def _merged(old: Nodes, layers: Sequence[_Layer], new: Nodes, numbers: Mapping[int, int]) -> int:
    op, (x, _), shape, dtype, label, _ = old[layers[0].product]
    weights = np.concatenate([old.constants[old[each.product].operands[1]] for each in layers], 1)
    whole = (*shape[:-1], weights.shape[1])
    product = new.add(op, [numbers[x], new.constant(weights)], whole, dtype, label)
    if all(each.bias is None for each in layers):
        return product
    # Adding -0.0 changes nothing.
    biases = [-np.zeros(old[n].shape[-1], dtype) if bias is None else old.constants[bias] for n, bias, _ in layers]
    return new.add(Ufunc("add"), [product, new.constant(np.concatenate(biases))], whole, dtype, "add")
