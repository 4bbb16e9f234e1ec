"""Keeps the weights narrow in a layer whose other operand is float.

x @ dequantize(w)   becomes   block_matmul(x, the codes, scales and zero points of w, in blocks)

Any other layer dequantises its weights as it reads them.
"""

from collections.abc import Mapping

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.graph.nodes import Nodes
from tuner.passes.quantised.factors import BYTES, Adder, factor_of
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.contraction.blocks.meaning import BlockMatmul
from tuner.templates.contraction.meaning import Conv, Matmul
from tuner.templates.operators.views import Transpose
from tuner.templates.operators.window import is_depthwise
from tuner.templates.scheduling.loops import round_up

_LEAST_BLOCK = 16


def narrow_weights(context: Context, number: int) -> Replacement | None:
    nodes, node = context.nodes, context.nodes[number]
    if (
        not isinstance(node.op, Matmul | Conv)
        or node.op.accumulator != "float32"
        or node.operands[1] not in nodes.fixed
    ):
        return None
    (x, weights), w = node.operands, factor_of(nodes, node.operands[1])
    if w.zero is None or w.scale is None or nodes[w.codes].dtype not in BYTES:
        return None
    if isinstance(node.op, Conv):
        return None if w.views else _outputs_last(nodes, number)
    if len(nodes[weights].shape) != 2:
        return None
    codes, zeros, scales = (w.viewed(nodes.value(each)) for each in (w.codes, w.zero, w.scale))
    if not (found := _in_blocks(codes, zeros, scales)):
        return None
    op, words = found

    def build(new: Nodes, numbers: Mapping[int, int]) -> int:
        return Adder(new, numbers, node.label).add(op, [numbers[x], words], node.shape, node.dtype)

    return Replacement(number, build)


def _in_blocks(codes: Array, zeros: Array, scales: Array) -> tuple[BlockMatmul, Array] | None:
    """Finds the width of the codes and the length of a block from their values. None if the blocks are too short."""
    changes = [np.flatnonzero((x[1:] != x[:-1]).any(1)) + 1 for x in (zeros, scales) if x.strides[0]]
    block = int(np.gcd.reduce(np.concatenate([[0], *changes]))) or round_up(len(codes), _LEAST_BLOCK)
    if block % _LEAST_BLOCK:
        return None
    low, high = int(codes.min()), int(codes.max())
    bits = next(n for n in (2, 4, 8) if max(high, -low - 1) < 2 ** (n - (low < 0)))
    offset = 2 ** (bits - 1) * (low < 0)
    zeros = zeros[::block].astype(np.int32) + offset
    op = BlockMatmul("float32", bits, block, int(zeros[0, 0]) if (zeros == zeros[0, 0]).all() else None)
    return op, op.encoded(codes.view(np.uint8) + np.uint8(offset), scales[::block], zeros)


def _outputs_last(nodes: Nodes, number: int) -> Replacement | None:
    """Stores a convolution's codes in the order in which its kernels read vectors of them."""
    node, weights = nodes[number], nodes[nodes[number].operands[1]]
    rank = len(weights.shape)
    order = (*range(2, rank), 1, 0)

    def build(new: Nodes, numbers: Mapping[int, int]) -> int:
        adder = Adder(new, numbers, weights.label)
        if is_depthwise(nodes[node.operands[0]].shape, weights.shape):  # these are too few to matter
            read = adder.number(nodes.value(node.operands[1]))
        else:
            parts = (np.array(nodes.value(each), ndmin=rank).transpose(order) for each in weights.operands)
            stored = adder.add(weights.op, list(parts), tuple(weights.shape[axis] for axis in order), weights.dtype)
            read = adder.add(Transpose(tuple(map(order.index, range(rank)))), [stored], weights.shape, weights.dtype)
        return new.add(*node._replace(operands=(numbers[node.operands[0]], read)))

    return Replacement(number, build)
