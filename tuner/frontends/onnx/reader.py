"""Reads an ONNX model, and walks its nodes."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tuner.errors import ModelError
from tuner.frontends.model import Declared, Model, blaming, refuse_unsupported
from tuner.frontends.onnx.external_data import load_external_data
from tuner.frontends.onnx.nodes import LAST_OPSET, Node, Value, nodes_of
from tuner.frontends.onnx.operators import OPERATORS
from tuner.frontends.onnx.tensors import Stored, array_of, dtype_of
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing

FIRST_OPSET = 9


def read_onnx(given: Path | onnx.ModelProto) -> Model:
    source = str(given) if isinstance(given, Path) else "the model"
    try:
        model = onnx.load(given, "protobuf", load_external_data=False) if isinstance(given, Path) else given
    except (OSError, DecodeError, RuntimeError, ValueError) as error:
        raise ModelError(f"cannot read {source} as an ONNX model: {getattr(error, 'strerror', error)}") from None
    graph = model.graph
    if not graph.output:
        raise ModelError(f"{source} has no outputs; is it an ONNX model, and is it whole?")
    nodes = nodes_of(source, model)
    refuse_unsupported(source, (node.operator for node in nodes if node.operator not in OPERATORS))
    for operator, opset in {(node.operator, node.opset) for node in nodes}:
        # An older opset is accepted if its operators have only gained dtypes since, which holds from opset 7 on.
        if not 0 < opset <= LAST_OPSET or (opset < 7 and _has_changed(operator, opset)):
            raise ModelError(
                f"{source} has opset {opset or None}; "
                f"convert it to one from {FIRST_OPSET} to {LAST_OPSET} (onnx.version_converter)"
            )
    stored: dict[Value, Stored] = {Value(tensor.name): tensor for tensor in graph.initializer}
    stored |= {Value(tensor.values.name): tensor for tensor in graph.sparse_initializer}
    if isinstance(given, Path):
        for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(stored, nodes)):
            with blaming(source, f"tensor {tensor.name!r}"):
                load_external_data(tensor, given)
    inputs = []
    for value in graph.input:
        has_default = Value(value.name) in stored
        with suppress(*[ModelError] * has_default):  # an input of an unsupported type keeps its default
            inputs.append(_declared(source, value)._replace(has_default=has_default))
    build = _Build(source, nodes, stored, tuple(Value(output.name) for output in graph.output))
    return Model(source, tuple(inputs), build, tuple(output.name for output in graph.output))


def _tensors(stored: Mapping[Value, Stored], nodes: Sequence[Node]) -> Iterator[onnx.TensorProto]:
    attributes = (each for node in nodes for each in node.attributes.values())
    for tensor in (*stored.values(), *(tensor for each in attributes for tensor in (each.t, each.sparse_tensor))):
        yield from (tensor.values, tensor.indices) if isinstance(tensor, onnx.SparseTensorProto) else (tensor,)


def _has_changed(operator: str, opset: int) -> bool:
    try:
        return onnx.defs.get_schema(operator, FIRST_OPSET).since_version > opset
    except onnx.defs.SchemaError:
        return True


def _declared(source: str, value: onnx.ValueInfoProto) -> Declared:
    with blaming(source, f"input {value.name!r}"):
        if not value.type.HasField("tensor_type"):
            raise ModelError("it is a sequence, a map or an optional, and only tensors are supported")
        kind = value.type.tensor_type
        lengths = (n.dim_value if n.HasField("dim_value") and n.dim_value >= 0 else n.dim_param for n in kind.shape.dim)
        shape = tuple(None if n in ("", "?", "-1", "None") else n for n in lengths)  # exporters' placeholders
        return Declared(value.name, shape if kind.HasField("shape") else None, dtype_of(kind.elem_type))


@cache
def _parameters(convert: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.signature(convert).parameters


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else array_of(value) if isinstance(value, Stored) else value


def _converted(node: Node, inputs: Sequence[Tensor | None]) -> list[Any]:
    convert, keywords = OPERATORS[node.operator], {name: _attribute(each) for name, each in node.attributes.items()}
    outputs = max((count for count, value in enumerate(node.outputs, 1) if value), default=1)
    context = {"opset": node.opset, "outputs": outputs}
    keywords |= {name: each for name, each in context.items() if name in _parameters(convert)}
    with np.errstate(all="ignore"):
        results = convert(*inputs, **keywords)
    return results if isinstance(results, list) else [results]


@dataclass(frozen=True)
class _Build:
    source: str
    nodes: Sequence[Node]
    stored: Mapping[Value, Stored]
    outputs: tuple[Value, ...]

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        graph = tracing.get()
        assert graph
        values = {Value(name): tensor for name, tensor in inputs.items()}
        unread = Counter([*(value for node in self.nodes for value in node.inputs), *self.outputs])

        def read(value: Value) -> Tensor:
            if value not in values:
                if value not in self.stored:
                    raise ModelError(f"{value.name!r} is not an input, an initializer or a node's output")
                values[value] = graph.tensor(array_of(self.stored[value]))
            return values[value]

        for node in self.nodes:
            with blaming(self.source, str(node)):
                results = _converted(node, [read(value) if value else None for value in node.inputs])
                for position, value in enumerate(node.outputs):
                    if value:
                        values[value] = graph.tensor(results[position])
            unread.subtract(node.inputs)
            for spent in (value for value in node.inputs if value and not unread[value]):
                values.pop(spent, None)  # a constant that has been folded into another is then freed
        with blaming(self.source, "its outputs"):
            return [read(output) for output in self.outputs]
