"""Lets operators that only choose among their operands' elements work on codes.

quantize(move(dequantize(x)) / scale)   becomes   move(x)

if both conversions have the same scale and zero point. A move is a view, a concatenation, a gather, a where, a nearest
resize or a max pool.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from tuner.graph.nodes import Nodes
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.operators.quantisation import Dequantize, Quantize
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.pooling.meaning import Pool

_MOST_MOVES = 8


def moved_codes(context: Context, number: int) -> Replacement | None:
    nodes, (op, operands, _, dtype, *_) = context.nodes, context.nodes[number]
    if not isinstance(op, Quantize) or nodes[operands[0]].op != Ufunc("divide"):
        return None
    (x, scale), zero = nodes[operands[0]].operands, operands[1]
    if not all(each in nodes.constants and not nodes[each].shape for each in (zero, scale)):
        return None
    codes = np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, dtype=dtype)
    zero_point, step = nodes.constants[zero], nodes.constants[scale]

    def is_of_codes(number: int, depth: int) -> bool:
        node = nodes[number]
        if isinstance(node.op, Dequantize):
            return node.operands[1:] == (zero, scale)
        moved = _moved(nodes, number)
        return bool(depth and moved) and all(is_of_codes(node.operands[position], depth - 1) for position in moved)

    if not (step > 0 and is_of_codes(x, _MOST_MOVES)):
        return None
    with np.errstate(all="ignore"):  # in float16, a code may not survive both conversions
        survive = (op.reference(Dequantize().reference(codes, zero_point, step) / step, zero_point) == codes).all()
    return Replacement(number, partial(_on_codes, nodes, x, dtype)) if survive else None


def _moved(nodes: Nodes, number: int) -> range:
    op, operands, *_ = nodes[number]
    return range(1) if isinstance(op, Pool) and op.kind == "max" else op.moved_operands(len(operands))


def _on_codes(old: Nodes, number: int, dtype: str, new: Nodes, numbers: Mapping[int, int]) -> int:
    node, moved = old[number], _moved(old, number)
    if isinstance(node.op, Dequantize):
        return numbers[node.operands[0]]
    operands = [
        _on_codes(old, each, dtype, new, numbers) if position in moved else numbers[each]
        for position, each in enumerate(node.operands)
    ]
    return new.add(node.op, operands, node.shape, dtype, node.label)
