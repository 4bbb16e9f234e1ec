"""Interval arithmetic: propagates an anchor's error bounds through the operators that are fused after it."""

from collections.abc import Sequence
from functools import reduce
from itertools import product

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.evaluation import evaluate_node
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.custom import CustomElementwise
from tuner.templates.operators.elementwise import Elementwise, Where
from tuner.templates.operators.quantisation import Dequantize, Quantize
from tuner.templates.operators.tolerances import Bounds, unbounded_where
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.workload import Node, Workload

_MONOTONIC = {
    *("add", "subtract", "negative", "sign", "minimum", "maximum", "floor", "ceil", "rint", "less", "less_equal"),
    *("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "normal_cdf", "gelugate"),
    *("arcsin", "arccos", "arctan", "sinh", "arcsinh", "arccosh", "arctanh"),
}
_MONOTONIC_BESIDE_ZERO = {"multiply", "divide", "floor_divide", "absolute", "power", "cosh", "arctan2"}
"""Monotonic in each float operand on either side of zero. A function in neither set is not assumed monotonic."""
_WAVES = (Ufunc("sin"), Ufunc("cos"))


def carried(workload: Workload, values: Sequence[Array], bounds: Bounds) -> list[Bounds]:
    """The range of each result, given every node's reference value and the anchor's range."""
    assert workload.anchor is not None
    if workload.anchor == len(workload.nodes) - 1:
        return [bounds, *((values[number], values[number]) for number in workload.other_results)]
    low, high = bounds
    if low.dtype.kind != "f" and (low is high or (high.astype(object if low.itemsize == 8 else int) - low <= 2).all()):
        # An element of the result depends on one element of the anchor, so a few integers can each be tried.
        ends = () if low is high else bounds
        tried = [values, *(_values(workload, values, end) for end in ends)]
        return [_span([each[number] for each in tried]) for number in workload.results]
    if low.dtype.kind == "f" and not workload.nodes[workload.anchor].op.copies_bits:
        # The sign of a zero depends on the order of a sum, or of a maximum.
        low, high = np.where(low == 0, -abs(low), low), np.where(high == 0, abs(high), high)
    ranges = {workload.anchor: (low, high)}
    for number, node in enumerate(workload.nodes):
        if ranges.keys() & node.operands:
            operands = [ranges.get(each) or (values[each], values[each]) for each in node.operands]
            if isinstance(node.op, Elementwise):
                ranges[number] = _elementwise_range(
                    node, operands, values[number], [each in ranges for each in node.operands]
                )
            else:
                ranges[number] = _moved_range(node, operands)
    return [ranges.get(number) or (values[number], values[number]) for number in workload.results]


def _values(workload: Workload, values: Sequence[Array], anchor: Array) -> list[Array]:
    """Every node's value, for another value of the anchor."""
    changed = {workload.anchor: anchor}
    for number, node in enumerate(workload.nodes):
        if changed.keys() & node.operands:
            changed[number] = evaluate_node(node, [changed.get(each, values[each]) for each in node.operands])
    return [changed.get(number, value) for number, value in enumerate(values)]


def _moved_range(node: Node, operands: Sequence[Bounds]) -> Bounds:
    low, high = (np.asarray(node.op.reference(*ends)) for ends in zip(*operands, strict=True))
    indices = [operands[position] for position in node.op.index_limits([ends[0].shape for ends in operands])]
    unsure = reduce(np.logical_or, map(_varies, indices), np.asarray(False))
    return unbounded_where(np.broadcast_to(unsure, low.shape), (low, high))


def _elementwise_range(node: Node, operands: Sequence[Bounds], value: Array, may_vary: Sequence[bool]) -> Bounds:
    """An elementwise node's range, from the corners of its operands' ranges. It is unbounded where not monotonic."""
    varying = [_varies(ends) if may else np.asarray(False) for ends, may in zip(operands, may_vary, strict=True)]
    corners = list(product(*(ends[: 1 + varies.any()] for ends, varies in zip(operands, varying, strict=True))))
    if len(corners) == 1:
        return value, value
    found = [value, *(end for corner in corners for end in node.op.bounds(*corner) or [node.op.reference(*corner)])]
    low, high = _span(found)
    if isinstance(node.op, CustomElementwise) and low.dtype.kind == "f":  # an extreme may lie between the corners
        width = np.nan_to_num(high - low, nan=0, posinf=0)
        low, high = low - width, high + width
    if node.op in _WAVES:  # their slope is at most 1
        width = np.nan_to_num(operands[0][1] - operands[0][0], nan=0, posinf=2)
        low, high = low - width, high + width
    unsure = _not_monotonic(node, operands, varying, corners)
    for (least, most), varies in zip(operands, varying, strict=True):
        unsure = unsure | (varies & (least == -np.inf) & (most == np.inf))
    low, high = unbounded_where(np.broadcast_to(unsure, low.shape), (low, high))
    # An approximation gives the same bits in every kernel, so equal operands leave it no tolerance.
    varies = reduce(np.logical_or, varying)
    return np.where(varies, low, value), np.where(varies, high, value)


def _not_monotonic(
    node: Node, operands: Sequence[Bounds], varying: Sequence[Array], corners: list[tuple[Array, ...]]
) -> Array:
    """Where the operator may not be monotonic within its operands' ranges."""
    op, dtype, never = node.op, operands[0][0].dtype, np.asarray(False)
    at_zero = [varies & (low <= 0) & (high >= 0) for (low, high), varies in zip(operands, varying, strict=True)]
    if isinstance(op, Where) or op == Cast("bool") or op.name == "logical_not":
        return at_zero[0] if dtype.kind != "b" else never
    if isinstance(op, Quantize | Dequantize):
        return varying[1]
    if isinstance(op, CustomElementwise):
        return reduce(np.logical_or, at_zero)
    if isinstance(op, Cast):
        wraps = dtype.kind != "f" and np.dtype(op.dtype).kind != "f"
        return np.logical_or(*(op.reference(end) != end for end in operands[0])) if wraps else never
    if op.name in ("equal", "not_equal"):
        (low, high), (other_low, other_high) = operands
        return np.asarray((low <= other_high) & (other_low <= high))
    if dtype.kind == "b" or op.name in ("minimum", "maximum", "less", "less_equal", "sign"):
        return never
    if dtype.kind == "f" and op.name in ("remainder", "fmod"):
        return _differ([np.floor_divide(*corner) for corner in corners]) | at_zero[0] | at_zero[1]
    if dtype.kind == "f" and (op.name in _MONOTONIC or op in _WAVES):
        return never
    if dtype.kind == "f" and op.name in _MONOTONIC_BESIDE_ZERO:
        alternates = varying[-1] & (operands[0][0] < 0) & (op.name == "power")
        return np.asarray(reduce(np.logical_or, at_zero) | alternates)
    return np.asarray(True)


def _varies(ends: Bounds) -> Array:
    low, high = ends
    return np.asarray((low < high) | (np.signbit(low) > np.signbit(high)) if low.dtype.kind == "f" else low != high)


def _differ(arrays: Sequence[Array]) -> Array:
    return np.asarray(reduce(np.minimum, arrays) != reduce(np.maximum, arrays))


def _span(arrays: Sequence[Array]) -> Bounds:
    """The narrowest range that holds them all. It is unbounded where only some are NaN."""
    low, high = (np.asarray(reduce(extreme, arrays)) for extreme in (np.minimum, np.maximum))
    if low.dtype.kind != "f":
        return low, high
    negative = [np.signbit(array) for array in arrays]
    low = np.where((low == 0) & reduce(np.logical_or, negative), -abs(low), low)
    high = np.where((high == 0) & ~reduce(np.logical_and, negative), abs(high), high)
    return unbounded_where(np.isnan(low) & ~np.isnan(reduce(np.fmin, arrays)), (low, high))
