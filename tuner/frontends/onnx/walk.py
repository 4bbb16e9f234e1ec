"""Traces a list of nodes, by calling each one's function in `OPERATORS`, or else by walking its definition."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx

from tuner.errors import ModelError
from tuner.frontends.arithmetic import widened
from tuner.frontends.model import blaming
from tuner.frontends.onnx.control import Closure
from tuner.frontends.onnx.definitions import definition_of, half_outputs, schema_of
from tuner.frontends.onnx.nodes import Inliner, Node, Subgraph, Value
from tuner.frontends.onnx.operators import OPERATORS
from tuner.frontends.onnx.random import Stream
from tuner.frontends.onnx.sequences import TensorSequence
from tuner.frontends.onnx.tensors import Stored, array_of
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing


@cache
def _parameters(convert: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.signature(convert).parameters


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [each.decode() for each in value]
    return value.decode() if isinstance(value, bytes) else array_of(value) if isinstance(value, Stored) else value


@dataclass(frozen=True)
class Walk:
    inliner: Inliner
    place: str  # for messages
    stream: Stream
    is_definition: bool = False  # its nodes stand for one node of the model

    def run(self, nodes: Sequence[Node], given: Mapping[Value, Any], outputs: Sequence[Value]) -> list[Any]:
        """A value is a tensor, a `TensorSequence`, or None for an empty optional."""
        graph, values = tracing.get(), dict(given)
        assert graph
        outer_name = graph.nodes.current_name
        unread = Counter([*(value for node in nodes for value in node.reads), *outputs])

        def read(value: Value) -> Any:
            if value not in values:
                if value not in self.inliner.stored:
                    raise ModelError(f"{value.name!r} is not an input, an initializer or a node's output")
                values[value] = graph.tensor(array_of(self.inliner.stored[value]))
            return values[value]

        for node in nodes:
            if not self.is_definition:
                graph.nodes.current_name = node.name
            with blaming(self.place, str(node)):
                results = self._converted(node, [read(value) if value else None for value in node.inputs], values)
                for position, value in enumerate(node.outputs):
                    if value:
                        result = results[position]
                        values[value] = result if isinstance(result, TensorSequence | None) else graph.tensor(result)
            unread.subtract(node.reads)
            for spent in (value for value in node.reads if not unread[value]):
                values.pop(spent, None)  # a constant that has been folded into another is then freed
        graph.nodes.current_name = outer_name
        with blaming(self.place, "its outputs"):
            return list(map(read, outputs))

    def _converted(self, node: Node, inputs: Sequence[Any], values: Mapping[Value, Any]) -> list[Any]:
        stream = self.stream.of(next(filter(None, node.outputs), Value("")).name)
        if node.operator not in OPERATORS:
            inner = replace(self, place="in its definition", stream=stream, is_definition=True)
            return inner._defined(node, inputs, values)
        convert, keywords = OPERATORS[node.operator], {name: _attribute(each) for name, each in node.attributes.items()}
        keywords |= {name: self._closure(name, graph, values, stream) for name, graph in node.graphs.items()}
        outputs = max((count for count, value in enumerate(node.outputs, 1) if value), default=1)
        context = {"opset": node.opset, "outputs": outputs, "stream": stream}
        keywords |= {name: each for name, each in context.items() if name in _parameters(convert).keys() - keywords}
        with np.errstate(all="ignore"):
            results = convert(*inputs, **keywords)
        return list(results) if type(results) in (list, tuple) else [results]

    def _defined(self, node: Node, inputs: Sequence[Any], values: Mapping[Value, Any]) -> list[Any]:
        """Like any operator of several steps, it computes float16 in float32, and rounds once."""
        if schema_of(node.domain, node.op_type, node.opset) is None:
            raise ModelError("its operator is not supported")
        wide = [widened(x) if isinstance(x, Tensor) else x for x in inputs]
        given = {value: values[value] for value in node.reads if value in values}
        given |= {value: x for value, x in zip(node.inputs, wide, strict=True) if value}
        outputs = list(filter(None, node.outputs))
        found = dict(
            zip(outputs, self.run(self.inliner.call(definition_of(node, wide), node), given, outputs), strict=True)
        )
        pairs = zip(node.outputs, half_outputs(node, inputs), strict=False)
        return [value and (found[value].astype(np.float16) if is_half else found[value]) for value, is_half in pairs]

    def _closure(self, name: str, graph: Subgraph, values: Mapping[Value, Any], stream: Stream) -> Closure:
        free = {value: values[value] for value in graph.free if value in values}
        return Closure(partial(self._call, name, graph, free, stream), len(graph.inputs), len(graph.outputs))

    def _call(
        self,
        name: str,
        graph: Subgraph,
        free: Mapping[Value, Any],
        stream: Stream,
        inputs: Sequence[Any],
        iteration: Tensor | None,
    ) -> list[Any]:
        given = {**free, **dict(zip(graph.inputs, inputs, strict=True))}
        stream = stream._replace(tensors=(*stream.tensors, *([] if iteration is None else [iteration])))
        return replace(self, place=f"in its {name}", stream=stream).run(graph.nodes, given, graph.outputs)
