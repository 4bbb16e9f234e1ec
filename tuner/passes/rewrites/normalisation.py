"""Finds a layer or instance normalisation in the nodes that spell it out, which would take two kernels.

c = x - mean(x);  c / sqrt(mean(c * c) + epsilon)   becomes   standardise(x)
"""

import math

from tuner.graph.nodes import Nodes
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.reduction.meaning import Normalise, Reduce


def normalisation(context: Context, number: int) -> Replacement | None:
    nodes, node = context.nodes, context.nodes[number]
    if node.dtype not in ("float32", "float64") or not (scaled := _over_root(nodes, number)):
        return None
    centred, shifted = scaled
    if not (difference := _operands(nodes, centred, "subtract")) or not (total := _operands(nodes, shifted, "add")):
        return None
    (x, mean), (variance, epsilon) = difference, sorted(total, key=nodes.constants.__contains__)
    if not (first := _mean(nodes, mean)) or not (second := _mean(nodes, variance)):
        return None
    if first != (x, second[1]) or nodes[x].shape != node.shape or not _is_square(nodes, second[0], centred):
        return None
    if (added := _scalar(nodes, epsilon)) is None or not 0 <= added < math.inf:
        return None
    op = Normalise(first[1], "standardise", added)
    return Replacement(number, lambda new, numbers: new.add(op, [numbers[x]], node.shape, node.dtype, "layer_norm"))


def _operands(nodes: Nodes, number: int, function: str) -> tuple[int, ...]:
    """Those of a node if it applies the function, and else none."""
    return nodes[number].operands if nodes[number].op == Ufunc(function) else ()


def _scalar(nodes: Nodes, number: int) -> float | None:
    return (
        float(nodes.constants[number].item())
        if number in nodes.constants and nodes.constants[number].size == 1
        else None
    )


def _over_root(nodes: Nodes, number: int) -> tuple[int, int] | None:
    """The a and b of a / sqrt(b), or of a * (1 / sqrt(b))."""
    if (quotient := _operands(nodes, number, "divide")) and (root := _operands(nodes, quotient[1], "sqrt")):
        return quotient[0], root[0]
    factors = _operands(nodes, number, "multiply")
    for a, inverse in (factors, factors[::-1]) if factors else ():
        if (found := _over_root(nodes, inverse) if _operands(nodes, inverse, "divide") else None) and _scalar(
            nodes, found[0]
        ) == 1:
            return a, found[1]
    return None


def _mean(nodes: Nodes, number: int) -> tuple[int, tuple[int, ...]] | None:
    """What a node is the mean of, and the axes."""
    if not (quotient := _operands(nodes, number, "divide")):
        return None
    op, operands, shape, *_ = nodes[quotient[0]]
    if not (isinstance(op, Reduce) and op.kind == "sum" and shape == nodes[number].shape):
        return None
    count = math.prod(nodes[operands[0]].shape[axis] for axis in op.axes)
    return (operands[0], op.axes) if isinstance(count, int) and _scalar(nodes, quotient[1]) == count else None


def _is_square(nodes: Nodes, number: int, of: int) -> bool:
    power = _operands(nodes, number, "power")
    is_power = bool(power) and power[0] == of and _scalar(nodes, power[1]) == 2
    return (is_power or _operands(nodes, number, "multiply") == (of, of)) and nodes[number].shape == nodes[of].shape
