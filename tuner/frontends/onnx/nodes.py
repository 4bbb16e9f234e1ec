"""A model's nodes as one list, with its local functions inlined, in an order in which they can run."""

import graphlib
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import onnx

from tuner.errors import ModelError
from tuner.frontends.model import MAX_MODEL_NODES, refuse_huge

LAST_OPSET = onnx.defs.onnx_opset_version()
_STANDARD = ("", "ai.onnx")
_WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "output_padding", "output_shape", "pads", "strides")


class Value(NamedTuple):
    name: str
    scope: int = 0  # 0 for the graph, and another number for each call of a function


class Node(NamedTuple):
    operator: str  # with its domain, unless that is ONNX's own
    name: str
    inputs: tuple[Value | None, ...]  # None for one that is left out
    outputs: tuple[Value | None, ...]
    attributes: Mapping[str, onnx.AttributeProto]
    opset: int  # the opset of the graph or function that holds the node; 0 if there is none

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"


class _Body(NamedTuple):
    """The graph, or one call of a function."""

    nodes: Iterator[onnx.NodeProto]
    opset: int
    scope: int
    arguments: Mapping[str, Value | None]
    attributes: Mapping[str, onnx.AttributeProto]

    def value(self, name: str) -> Value | None:
        return self.arguments.get(name, Value(name, self.scope)) if name else None

    def bind(self, node: onnx.NodeProto) -> Node:
        """The node with this body's values and attributes. References to attributes that the call lacks are dropped."""
        found = {a.name: self.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        return Node(
            node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}",
            node.name or ", ".join(map(str, node.output)),
            tuple(map(self.value, node.input)),
            tuple(map(self.value, node.output)),
            {name: each for name, each in found.items() if each is not None},
            self.opset,
        )


def nodes_of(source: str, model: onnx.ModelProto) -> list[Node]:
    """Inlines functions. `onnx.inliner` would drop default attributes, and skip or rewrite those of another opset."""
    refuse_huge(source, len(model.graph.node))
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    nodes, scopes, opset = list[Node](), itertools.count(1), _opset(model.opset_import)
    bodies = [_Body(iter(model.graph.node), opset, 0, {}, {})]
    while bodies:
        if (written := next(bodies[-1].nodes, None)) is None:
            bodies.pop()
            continue
        node, scope = bodies[-1].bind(written), next(scopes)
        if scope > MAX_MODEL_NODES:
            raise ModelError(
                f"{source} has over {MAX_MODEL_NODES:,} nodes with those of its functions; that is the limit"
            )
        if (function := functions.get((written.domain, written.op_type, written.overload))) is None:
            nodes.append(node._replace(attributes=_with_defaults(node)))
            continue
        if len(bodies) > len(functions):
            raise ModelError(f"{source}, {node}: its function calls itself, which ONNX forbids")
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ModelError(f"{source}, {node}: it has more inputs or outputs than its function")
        arguments = dict(itertools.zip_longest(function.input, node.inputs))
        attributes = {**{each.name: each for each in function.attribute_proto}, **node.attributes}
        bodies.append(_Body(iter(function.node), _opset(function.opset_import) or opset, scope, arguments, attributes))
        for inner, outer in zip(function.output, node.outputs, strict=False):
            if outer:
                nodes.append(Node("Identity", node.name, (bodies[-1].value(inner),), (outer,), {}, LAST_OPSET))
    return _in_order(source, nodes)


def _opset(imports: Iterable[onnx.OperatorSetIdProto]) -> int:
    """Of several imports of a domain, the highest counts."""
    return max((each.version for each in imports if each.domain in _STANDARD), default=0)


def _with_defaults(node: Node) -> dict[str, onnx.AttributeProto]:
    """The node's attributes, with float defaults added, and without empty window attributes or tools' private ones."""
    given = {
        name: each
        for name, each in node.attributes.items()
        if not (str(name).startswith("__") or (name in _WINDOW_ATTRIBUTES and not (each.s or each.ints or each.i)))
    }
    return {**_float_defaults(str(node.operator), min(node.opset, LAST_OPSET)), **given}


@cache
def _float_defaults(operator: str, opset: int) -> dict[str, onnx.AttributeProto]:
    """An operator's default float attributes. ONNX Runtime had some operators early, so the opset may lack it."""
    for version in (max(opset, 1), LAST_OPSET):
        if onnx.defs.has(operator, version):
            defaults = {name: a.default_value for name, a in onnx.defs.get_schema(operator, version).attributes.items()}
            return {name: each for name, each in defaults.items() if each.type == onnx.AttributeProto.FLOAT}
    return {}


def _in_order(source: str, nodes: Sequence[Node]) -> list[Node]:
    """Sorts the nodes topologically, keeping the written order where possible."""
    writers: dict[Value | None, int] = {}
    for number, node in enumerate(nodes):
        for value in filter(None, node.outputs):
            if writers.setdefault(value, number) != number:
                raise ModelError(f"{source}, {node}: {value.name!r} is also written by {nodes[writers[value]]}")
    sorter = graphlib.TopologicalSorter(
        {number: [writers[value] for value in node.inputs if value in writers] for number, node in enumerate(nodes)}
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise ModelError(f"{source}, {nodes[error.args[1][0]]}: it depends on its own result") from None
    ordered, ready = [], list[int]()
    while sorter.is_active():
        for number in sorter.get_ready():
            heapq.heappush(ready, number)
        sorter.done(number := heapq.heappop(ready))
        ordered.append(nodes[number])
    return ordered
