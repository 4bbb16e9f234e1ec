"""Makes lengths of the integers in a tensor. One that depends on the data becomes a `Dim`, which each call finds."""

import math
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.symbols import Size, dims_of, least
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.device import Array
from tuner.errors import ArgumentTypeError
from tuner.graph import shape_arithmetic
from tuner.graph.graph import Graph, Value
from tuner.templates.compaction.meaning import AsLength
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.indexed import Concatenate
from tuner.templates.operators.views import Slice, View

_INT64 = np.dtype(np.int64)
_TYPICAL = 128
_MOST_EVALUATED = 1 << 16
"""A typical length is worked out from the examples if the nodes on the way have no more elements than this."""
_DEEPEST = 32


@dataclass(frozen=True)
class _Unknown:
    """An element of a node."""

    number: int
    index: tuple[int, ...]


def elements_of(x: Value, name: str) -> list[Any]:
    """Each integer of a short tensor, flattened: a size if it is known while tracing, and else an int64 scalar."""
    if x.dtype.kind not in "biu":
        raise ArgumentTypeError(f"{name} has dtype {x.dtype}, and must be whole numbers; cast it first")
    if dims_of(x.shape):
        dims_of(x.shape)[0].refuse(f"the number of entries in {name}")
    if x.graph.pins_lengths:
        with suppress(ArgumentTypeError):
            return list(map(int, np.asarray(x).flat))
    with tracing_user(None):
        return [_scalar(x, each) if isinstance(each, _Unknown) else each for each in _elements(x.graph, x.number).flat]


def as_length(x: Any, name: str, most: Size | None = None) -> Size:
    """One of `elements_of` as a size. If it is a tensor, a call fails where it is negative, or is above `most`."""
    if not isinstance(x, Value):
        return x  # type: ignore[no-any-return]
    if not isinstance(element := elements_of(x, name)[0], Value):
        return element  # type: ignore[no-any-return]
    graph = x.graph
    with tracing_user(None):
        length = graph.new_count("length", name, _typical(element, most), most)
        graph.node(AsLength(), [element], (length, 0), _INT64)
        graph.check(length, f"{name} must not be negative")
        if most is not None:
            graph.check(most - length, f"{name} must be at most {most}")
    graph.sizes[element.number] = np.array([length], object).reshape(())
    return length


def _typical(x: Value, most: Size | None) -> Size:
    graph, needed = x.graph, x.graph.arguments_of(x.number)
    if needed is not None and needed <= (examples := graph.examples | graph.number_examples).keys():
        computed = (graph.nodes[n] for n in graph.nodes.sources([x.number]))
        if sum(math.prod(node.shape) for node in computed) <= _MOST_EVALUATED:
            return max(int(graph.nodes.value(x.number, examples)), 0)
    return _TYPICAL if most is None else least(_TYPICAL, most)


def _scalar(like: Value, element: _Unknown) -> Any:
    graph = like.graph
    x = type(like)(graph, element.number, np.dtype(graph.nodes[element.number].dtype))
    x = x.derived(Slice((), element.index, ()), [x], (), x.dtype) if x.ndim else x
    x = x if x.dtype == _INT64 else x.derived(Cast("int64"), [x], (), _INT64)
    return graph.sizes[x.number].item() if x.number in graph.sizes else x


def _elements(graph: Graph, root: int) -> Array:
    """Follows views, joins and elementwise operators back, so that a shape keeps its known entries."""
    nodes = graph.nodes

    @cache
    def visit(number: int, depth: int) -> Array:
        op, operands, shape, dtype, *_ = nodes[number]
        if number in graph.sizes:
            return graph.sizes[number]
        if number in nodes.fixed:
            return np.array(list(map(int, nodes.value(number).flat)), object).reshape(shape)
        own = np.array([_Unknown(number, index) for index in np.ndindex(shape)], object).reshape(shape)
        if depth > _DEEPEST or not isinstance(op, View | Concatenate | Elementwise) or not _is_short(graph, number):
            return own
        given = [visit(operand, depth + 1) for operand in operands]
        if not isinstance(op, Elementwise) or op == Cast("int64"):
            return given[0] if isinstance(op, Cast) else np.asarray(op.reference(*given), object)
        for index in np.ndindex(shape):
            scalars = [np.broadcast_to(each, shape)[(*index, ...)] for each in given]
            if not any(isinstance(each.item(), _Unknown) for each in scalars):
                folded = shape_arithmetic.fold(op, scalars, nodes[operands[-1]].dtype, dtype)
                own[index] = folded.values.item() if folded and not folded.margins else own[index]
        return own

    return visit(root, 0)


def _is_short(graph: Graph, number: int) -> bool:
    """Whether a node and its operands are a few integers or bools."""
    nodes = [graph.nodes[each] for each in (number, *graph.nodes[number].operands)]
    return all(
        node.dtype in ("bool", "int32", "int64")
        and not node.sizes()
        and math.prod(node.shape) <= shape_arithmetic.MOST_ELEMENTS
        for node in nodes
    )
