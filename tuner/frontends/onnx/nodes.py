"""A model's nodes as lists, with functions inlined, in an order in which they can run."""

import graphlib
import heapq
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import onnx

from tuner.errors import ModelError
from tuner.frontends.model import MAX_MODEL_NODES, refuse_huge
from tuner.frontends.onnx.tensors import Stored

LAST_OPSET = onnx.defs.onnx_opset_version()
MAX_DEPTH = 16
"""Of graphs within graphs."""
_WINDOW_ATTRIBUTES = ("auto_pad", "dilations", "kernel_shape", "output_padding", "output_shape", "pads", "strides")


class Value(NamedTuple):
    name: str
    scope: int = 0  # 0 for the model's graph, and another number for each subgraph and each call of a function


class Node(NamedTuple):
    domain: str  # empty for ONNX's own
    op_type: str
    name: str
    inputs: tuple[Value | None, ...]  # None for one that is left out
    outputs: tuple[Value | None, ...]
    attributes: Mapping[str, onnx.AttributeProto]
    graphs: Mapping[str, "Subgraph"]  # the attributes that are graphs
    scope: "Scope"

    @property
    def operator(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type

    @property
    def opset(self) -> int:
        """That of its domain in the graph or function that holds it; 0 if there is none."""
        return self.scope.opsets.get(self.domain, 0)

    @property
    def reads(self) -> list[Value]:
        return [*filter(None, self.inputs), *(value for graph in self.graphs.values() for value in graph.free)]

    def __str__(self) -> str:
        return f"{self.operator} node {self.name!r}"


class Subgraph(NamedTuple):
    nodes: Sequence[Node]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    free: tuple[Value, ...]  # what it reads from the graphs around it


class Scope(NamedTuple):
    """Where the names in a graph, or in one call of a function, lead."""

    number: int
    opsets: Mapping[str, int]
    names: Mapping[str, Value | None]  # its own; any other is its parent's
    attributes: Mapping[str, onnx.AttributeProto]
    parent: "Scope | None" = None
    calls: int = 0  # the functions and the graphs that it lies in
    graphs: int = 0

    def value(self, name: str) -> Value | None:
        if not name or name in self.names:
            return self.names.get(name)
        return self.parent.value(name) if self.parent else Value(name, self.number)


def everywhere(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, and those of their graphs."""
    for node in nodes:
        yield node
        for graph in node.graphs.values():
            yield from everywhere(graph.nodes)


class Inliner:
    """Inlines functions. `onnx.inliner` would drop default attributes, and skip or rewrite those of another opset."""

    def __init__(self, source: str, model: onnx.ModelProto) -> None:
        refuse_huge(source, len(model.graph.node))
        self._source, self._scopes, self._read = source, itertools.count(1), 0
        self._functions = {(each.domain, each.name, each.overload): each for each in model.functions}
        self.stored: dict[Value, Stored] = {Value(name): tensor for name, tensor in _initializers(model.graph).items()}
        self.nodes = self._inlined(model.graph.node, Scope(0, _opsets(model.opset_import), {}, {}))

    def call(self, function: onnx.FunctionProto, node: Node) -> list[Node]:
        """The nodes of an operator's definition, which read the node's inputs and write its outputs."""
        self._read = 0
        scope, returning = self._entered(function, node)
        return [*self._inlined(function.node, scope._replace(parent=node.scope)), *returning]

    def _entered(self, function: onnx.FunctionProto, node: Node) -> tuple[Scope, list[Node]]:
        """The scope of a call, and the nodes that hand its results back."""
        if len(node.inputs) > len(function.input) or len(node.outputs) > len(function.output):
            raise ModelError(f"{self._source}, {node}: it has more inputs or outputs than its function")
        number, outer = next(self._scopes), node.scope
        names: dict[str, Value | None] = {
            name: Value(name, number) for each in function.node for name in each.output if name
        }
        names |= dict(itertools.zip_longest(function.input, node.inputs))
        attributes = {**{each.name: each for each in function.attribute_proto}, **node.attributes}
        opsets = {**outer.opsets, **_opsets(function.opset_import)}
        scope = Scope(number, opsets, names, attributes, None, outer.calls + 1, outer.graphs)
        latest = scope._replace(opsets={"": LAST_OPSET})
        results = (
            (scope.value(inner), value) for inner, value in zip(function.output, node.outputs, strict=False) if value
        )
        return scope, [Node("", "Identity", node.name, (inner,), (value,), {}, {}, latest) for inner, value in results]

    def _inlined(self, written: Iterable[onnx.NodeProto], scope: Scope) -> list[Node]:
        nodes, bodies = list[Node](), [(iter(written), scope)]
        while bodies:
            if (proto := next(bodies[-1][0], None)) is None:
                bodies.pop()
                continue
            node, self._read = self._bound(proto, bodies[-1][1]), self._read + 1
            if self._read > MAX_MODEL_NODES:
                raise ModelError(
                    f"{self._source} has over {MAX_MODEL_NODES:,} nodes with those of its functions; that is the limit"
                )
            if (function := self._functions.get((proto.domain, proto.op_type, proto.overload))) is None:
                graphs = {
                    name: self._subgraph(each.g, node) for name, each in node.attributes.items() if each.HasField("g")
                }
                nodes.append(node._replace(attributes=_with_defaults(node), graphs=graphs))
                continue
            if node.scope.calls >= len(self._functions):
                raise ModelError(f"{self._source}, {node}: its function calls itself, which ONNX forbids")
            inner, returning = self._entered(function, node)
            bodies.append((iter(function.node), inner))
            nodes += returning
        return _in_order(self._source, nodes)

    def _bound(self, node: onnx.NodeProto, scope: Scope) -> Node:
        """The node with a scope's values and attributes. References to attributes that the call lacks are dropped."""
        found = {a.name: scope.attributes.get(a.ref_attr_name) if a.ref_attr_name else a for a in node.attribute}
        return Node(
            _domain(node.domain),
            node.op_type,
            node.name or ", ".join(map(str, node.output)),
            tuple(map(scope.value, node.input)),
            tuple(map(scope.value, node.output)),
            {name: each for name, each in found.items() if each is not None},
            {},
            scope,
        )

    def _subgraph(self, graph: onnx.GraphProto, node: Node) -> Subgraph:
        if node.scope.graphs >= MAX_DEPTH:
            raise ModelError(f"{self._source}, {node}: its graphs are nested over {MAX_DEPTH} deep, which is the limit")
        number, stored = next(self._scopes), _initializers(graph)
        own = [*stored, *(each.name for each in graph.input), *(name for each in graph.node for name in each.output)]
        names = {name: Value(name, number) for name in own if name}
        scope = node.scope._replace(number=number, names=names, parent=node.scope, graphs=node.scope.graphs + 1)
        self.stored |= {names[name]: tensor for name, tensor in stored.items() if name}
        nodes = self._inlined(graph.node, scope)
        inputs, outputs = (
            tuple(scope.value(each.name) or Value("") for each in listed) for listed in (graph.input, graph.output)
        )
        read = dict.fromkeys([*(value for each in nodes for value in each.reads), *outputs])
        return Subgraph(nodes, inputs, outputs, tuple(value for value in read if value.scope < number))


def _initializers(graph: onnx.GraphProto) -> dict[str, Stored]:
    dense: dict[str, Stored] = {tensor.name: tensor for tensor in graph.initializer}
    return dense | {tensor.values.name: tensor for tensor in graph.sparse_initializer}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    """Of several imports of a domain, the highest counts."""
    return {_domain(each.domain): each.version for each in sorted(imports, key=lambda each: each.version)}


def needed_for(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """The nodes that these values depend on."""
    wanted, kept = set(outputs), []
    for node in reversed(nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(node.reads)
            kept.append(node)
    return kept[::-1]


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
        {number: [writers[value] for value in node.reads if value in writers] for number, node in enumerate(nodes)}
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
