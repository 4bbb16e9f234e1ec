"""Finds attention in the nodes that spell it out, so that its scores never exist in full.

    softmax(q @ k * scale + mask) @ v   becomes   attention(q, k, v, scale, mask)

Between the two products there may also be casts of floats, reshapes of the batch axes, and a `where` that zeroes the
weights of whole rows, as exporters write for rows that are wholly masked.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from tuner.backends.ir.sizes.lengths import estimate
from tuner.backends.runtime.plan import Shape
from tuner.graph.nodes import Nodes
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.attention.meaning import STEPS, Attention
from tuner.templates.contraction.meaning import Matmul
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Where
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import Reshape, Slice
from tuner.templates.reduction.meaning import Normalise

_MOST_STEPS = 10
_WIDEST = 512
"""The limit on a head's width, since a block of queries, keys and values should stay in the cache."""
_FEW_ROWS = 8
"""With a fixed number of queries below this, the scores are small, and the products read any layout well."""
_WIDEST_ON_A_GPU, _LARGE_ON_A_GPU = 128, 1 << 26
"""Local memory holds too few wider heads for a full work-group, so those are fused only if they have so many scores."""


class _Match(NamedTuple):
    first: int  # the product that gives the scores
    steps: list[tuple[int, int]]  # each node from there to the softmax, and the position of the scores in its operands
    last: int  # the product with the values
    zeroes_nan: bool
    row_mask: int | None  # a `where` whose condition has one element for each row


def attention(context: Context, number: int) -> Replacement | None:
    nodes, (op, operands, shape, *_) = context.nodes, context.nodes[number]
    if not (isinstance(op, Normalise) and op.kind == "softmax" and op.axes == (len(shape) - 1,) and len(shape) > 1):
        return None
    if not (source := _scores(context, operands[0], _MOST_STEPS)) or not (use := _use(context, number)):
        return None
    match = _Match(*(*source, *use))
    widths = nodes[nodes[match.first].operands[0]].shape[-1], nodes[match.last].shape[-1]
    if not all(isinstance(n, int) and n <= _WIDEST for n in widths) or (
        isinstance(shape[-2], int) and shape[-2] < _FEW_ROWS
    ):
        return None
    if not context.device.is_host and max(widths) > _WIDEST_ON_A_GPU and estimate(math.prod(shape)) < _LARGE_ON_A_GPU:
        return None
    chain = [match.first, *(n for n, _ in match.steps), number]
    if any(np.dtype(nodes[n].dtype).itemsize > np.dtype(nodes[match.last].dtype).itemsize for n in chain):
        return None
    return Replacement(match.last, partial(_build, nodes, match))


def _keeps_matrices(nodes: Nodes, number: int) -> bool:
    op, operands, shape, dtype, *_ = nodes[number]
    if isinstance(op, Cast):
        return dtype.startswith("float") and nodes[operands[0]].dtype.startswith("float")
    return isinstance(op, Reshape) and shape[-2:] == nodes[operands[0]].shape[-2:]


def _scores(context: Context, number: int, depth: int) -> tuple[int, list[tuple[int, int]]] | None:
    """The product that a node comes from, and the steps since then. Nothing else may read any of them."""
    nodes, (op, operands, shape, dtype, *_) = context.nodes, context.nodes[number]
    if not depth or context.only_reader(number) is None or not dtype.startswith("float"):
        return None
    if isinstance(op, Matmul):
        return number, []
    positions: Sequence[int] = [0] * _keeps_matrices(nodes, number)
    if isinstance(op, Ufunc | Where):
        positions = [n for n in STEPS.get(op.name, ()) if nodes[operands[n]].shape == shape]
    for position in positions:
        if operands.count(operands[position]) == 1 and (found := _scores(context, operands[position], depth - 1)):
            return found[0], [*found[1], (number, position)]
    return None


def _use(context: Context, number: int) -> tuple[int, bool, int | None] | None:
    """Follows the softmax to the product that takes it as its first operand."""
    nodes, zeroes_nan, row_mask = context.nodes, False, None
    while (readers := context.readers_of(number)) is not None:
        reader, (op, operands, shape, *_) = readers[-1], nodes[readers[-1]]
        if (
            isinstance(op, Where)
            and operands[2] == number
            and shape == nodes[number].shape
            and _is_zero(nodes, operands[1])
        ):
            condition = nodes[operands[0]]
            if condition[:2] == (Ufunc("not_equal"), (number, number)) and context.only_reader(operands[0]) == reader:
                zeroes_nan, readers = True, [each for each in readers if each != operands[0]]
            elif condition.shape[-1:] in ((), (1,)) and row_mask is None:
                row_mask = reader
            else:
                return None
        elif not (isinstance(op, Matmul) and operands[1] != number) and not _keeps_matrices(nodes, reader):
            return None
        if readers != [reader]:
            return None
        if isinstance(op, Matmul):
            return reader, zeroes_nan, row_mask
        number = reader
    return None


def _is_zero(nodes: Nodes, number: int) -> bool:
    return number in nodes.constants and nodes.constants[number].size == 1 and not nodes.constants[number].any()


def _build(old: Nodes, match: _Match, new: Nodes, numbers: Mapping[int, int]) -> int:
    last, chain = old[match.last], [match.first, *(number for number, _ in match.steps)]
    # Splitting an axis keeps every read strided, so the anchor takes the batch shape with the most axes.
    batch = max((old[number].shape[:-2] for number in (*chain, match.last)), key=len)

    def reshaped(number: int, shape: Shape) -> int:
        return (
            number
            if new[number].shape == shape
            else new.add(Reshape(shape), [number], shape, new[number].dtype, "attention")
        )

    def matrices(operand: int, reader: int) -> int:
        """An operand of a node, broadcast over that node's batch."""
        number, given = numbers[operand], old[operand].shape
        shape = (*old[reader].shape[:-2], *(1, 1, *given)[-2:])
        if shape != given:
            pairs = enumerate(zip(given, shape[len(shape) - len(given) :], strict=True))
            sources = (*[None] * (len(shape) - len(given)), *((axis, 1) if m == n else None for axis, (m, n) in pairs))
            number = new.add(Slice(sources, (0,) * len(given), shape), [number], shape, old[operand].dtype, "attention")
        return reshaped(number, (*batch, *shape[-2:]))

    steps = [(number, position) for number, position in match.steps if not _keeps_matrices(old, number)]
    operands = [
        *(matrices(each, match.first) for each in old[match.first].operands),
        matrices(last.operands[1], match.last),
    ]
    for number, position in steps:
        others = [matrices(each, number) for n, each in enumerate(old[number].operands) if n != position]
        if isinstance(old[number].op, Where) and new[others[0]].dtype != "bool":
            others[0] = new.add(Cast("bool"), others[:1], new[others[0]].shape, "bool", "attention")
        operands += others
    op = Attention(tuple((old[number].op.name, position) for number, position in steps), match.zeroes_nan, last.dtype)
    result = new.add(op, operands, shape := (*batch, *last.shape[-2:]), last.dtype, "attention")
    if match.row_mask is not None:
        mask, zero = matrices(old[match.row_mask].operands[0], match.row_mask), new.constant(np.zeros((), last.dtype))
        result = new.add(Where(), [mask, zero, result], shape, last.dtype, "attention")
    return reshaped(result, last.shape)
