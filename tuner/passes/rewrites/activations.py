"""Finds GELU and SiLU in the nodes that spell them out, however those are grouped.

x * (1 + erf(x / sqrt(2))) / 2, its form with tanh, and x * sigmoid(y)   become   x * gate

GELU's arithmetic around its function is a polynomial of low degree, so its values at a few points identify it.
"""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.graph.nodes import Nodes
from tuner.passes.rewrites.rewriter import Context, Replacement
from tuner.templates.operators.gates import GeluGate, SiluGate, inner
from tuner.templates.operators.ufuncs import Ufunc

_ARITHMETIC = tuple(map(Ufunc, ("add", "multiply", "divide")))
_MOST_STEPS = 6
_NAN = np.asarray(np.nan)
_POINTS = np.linspace(0.1, 6, 16)


def activation(context: Context, number: int) -> Replacement | None:
    node = context.nodes[number]
    if node.dtype != "float32" or not context.device.has_fma:
        return None
    if node.op in (Ufunc("erf"), Ufunc("tanh")):
        return _gelu(context, number)
    reader = context.only_reader(number)
    if node.op != Ufunc("sigmoid") or reader is None or context.nodes[reader].op != Ufunc("multiply"):
        return None
    return Replacement(number, lambda new, numbers: new.add(SiluGate(), [numbers[node.operands[0]]], *node[2:]))


def _gelu(context: Context, number: int) -> Replacement | None:
    nodes, (op, operands, shape, *_) = context.nodes, context.nodes[number]
    wanted = inner(op.name, _POINTS)
    x = next((n for n in _upstream(nodes, operands[0]) if _is(nodes, operands[0], {n: _POINTS}, wanted)), None)
    if x is None or nodes[x].shape != shape:
        return None
    last: int | None = number
    for _ in range(_MOST_STEPS):
        if last is None or nodes[last].shape != shape:
            break
        if _is(nodes, last, {x: _POINTS, number: (odd := np.sin(_POINTS))}, _POINTS * (1 + odd) / 2):
            return Replacement(last, partial(_build, op.name, x))
        last = context.only_reader(last)
    return None


def _build(function: str, source: int, new: Nodes, numbers: Mapping[int, int]) -> int:
    shape = new[x := numbers[source]].shape
    gate = new.add(GeluGate(function), [x], shape, "float32", "gelu")
    return new.add(Ufunc("multiply"), [x, gate], shape, "float32", "gelu")


def _upstream(nodes: Nodes, number: int) -> Iterator[int]:
    for _ in range(_MOST_STEPS):
        if nodes[number].op not in _ARITHMETIC:
            return
        yield (number := min(nodes[number].operands, key=nodes.constants.__contains__))


def _is(nodes: Nodes, number: int, given: Mapping[int, Array], wanted: Array) -> bool:
    """Whether a node has the wanted values, but for the rounding of its constants, when others have those given."""

    def value(number: int, steps: int) -> Array:
        op, operands, *_ = nodes[number]
        if number in given:
            return given[number]
        if number in nodes.constants and nodes.constants[number].size == 1:
            return np.asarray(nodes.constants[number].item(), np.float64)
        return op.reference(*(value(each, steps - 1) for each in operands)) if steps and op in _ARITHMETIC else _NAN

    with np.errstate(all="ignore"):
        return np.allclose(value(number, _MOST_STEPS), wanted, rtol=2e-7, atol=0)
