"""Reads an ONNX model, and walks its nodes."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from tuner.errors import ModelError
from tuner.frontends.model import Declared, Model, blaming, refuse_huge, refuse_unsupported
from tuner.frontends.onnx.operators import OPERATORS
from tuner.frontends.onnx.tensors import array_of, dtype_of
from tuner.graph.program import tracing
from tuner.graph.tensor import Tensor

FIRST_OPSET = 9
_STANDARD = ("", "ai.onnx")


def read_onnx(given: Path | onnx.ModelProto) -> Model:
    source = str(given) if isinstance(given, Path) else "the model"
    try:
        model = onnx.load(given, "protobuf") if isinstance(given, Path) else given
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
    except (OSError, DecodeError, RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"cannot read {source} as an ONNX model: {getattr(error, 'strerror', error)}") from None
    graph, last = model.graph, onnx.defs.onnx_opset_version()
    if not graph.output:
        raise ModelError(f"{source} has no outputs; is it an ONNX model, and is it whole?")
    refuse_huge(source, len(graph.node))
    names = [node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}" for node in graph.node]
    refuse_unsupported(source, (name for name in names if name not in OPERATORS))
    opset = next((each.version for each in model.opset_import if each.domain in _STANDARD), None)
    # An older model will do if its operators have at most gained dtypes since, as they did from opset 7 on.
    if not opset or opset > last or (opset < 7 and any(_has_changed(name, opset) for name in set(names))):
        raise ModelError(
            f"{source} has opset {opset}; convert it to one from {FIRST_OPSET} to {last} (onnx.version_converter)"
        )
    stored = {tensor.name for tensor in graph.initializer}
    inputs = tuple(_declared(source, value) for value in graph.input if value.name not in stored)
    build = _Build(source, graph, opset, tuple(each.name for each in inputs))
    return Model(source, inputs, build, len(graph.output), reads_shapes=not {"Shape", "Size"}.isdisjoint(names))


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
        shape = tuple(None if n in ("", "?") else n for n in lengths)
        return Declared(value.name, shape if kind.HasField("shape") else None, dtype_of(kind.elem_type))


@cache
def _parameters(convert: Callable[..., Any]) -> Mapping[str, Any]:
    return inspect.signature(convert).parameters


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    return (
        value.decode()
        if isinstance(value, bytes)
        else array_of(value)
        if isinstance(value, onnx.TensorProto)
        else value
    )


@dataclass(frozen=True)
class _Build:
    source: str
    graph: onnx.GraphProto
    opset: int
    inputs: tuple[str, ...]

    def __call__(self, *tensors: Tensor) -> list[Tensor]:
        graph, stored = tracing.get(), {tensor.name: tensor for tensor in self.graph.initializer}
        assert graph
        values, first = dict(zip(self.inputs, tensors, strict=True)), len(graph.nodes)
        unread = Counter(
            [*(name for node in self.graph.node for name in node.input), *(y.name for y in self.graph.output)]
        )
        uses = Counter[int]()  # that each of our nodes has yet to come

        def define(name: str, tensor: Tensor) -> None:
            values[name] = tensor
            uses[tensor.number] += unread[name]

        def value(name: str) -> Tensor:
            if name not in values:
                if name not in stored:
                    raise ModelError(f"{name!r} is not an input, an initializer or an earlier node's output")
                define(name, graph.tensor(array_of(stored[name])))
            return values[name]

        for node in self.graph.node:
            with blaming(self.source, f"{node.op_type} node {node.name or ', '.join(map(str, node.output))!r}"):
                convert, keywords = OPERATORS[node.op_type], {each.name: _attribute(each) for each in node.attribute}
                context = {"opset": self.opset, "outputs": len(node.output)}
                keywords |= {name: each for name, each in context.items() if name in _parameters(convert)}
                with np.errstate(all="ignore"):
                    results = convert(*(value(name) if name else None for name in node.input), **keywords)
                results = results if isinstance(results, list) else [results]
                spent = [values[name].number for name in node.input if name]
                for position, name in enumerate(node.output):
                    if name:
                        define(name, graph.tensor(results[position]))
            uses.subtract(spent)
            for number in spent:  # weights that have been packed are not held twice
                if number >= first and not uses[number]:
                    graph.nodes.release(number)
        with blaming(self.source, "its outputs"):
            return [value(output.name) for output in self.graph.output]
