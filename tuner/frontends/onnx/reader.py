"""Reads an ONNX model, and checks that it is supported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

from tuner.errors import ModelError
from tuner.frontends.model import Declared, Model, blaming, chosen_outputs, refuse_unsupported
from tuner.frontends.onnx.definitions import operators_used, schema_of
from tuner.frontends.onnx.external_data import load_external_data
from tuner.frontends.onnx.nodes import LAST_OPSET, Inliner, Node, Value, everywhere, needed_for
from tuner.frontends.onnx.operators import OPERATORS
from tuner.frontends.onnx.random import Stream
from tuner.frontends.onnx.tensors import Stored, stored_dtype
from tuner.frontends.onnx.walk import Walk
from tuner.graph.tensor import Tensor

FIRST_OPSET = 9


def read_onnx(given: Path | onnx.ModelProto, outputs: Sequence[str] | None = None) -> Model:
    """`outputs` names the values to return, which need not be the model's own. Only what they need is read."""
    source = str(given) if isinstance(given, Path) else "the model"
    try:
        model = onnx.load(given, "protobuf", load_external_data=False) if isinstance(given, Path) else given
    except (OSError, DecodeError, RuntimeError, ValueError) as error:
        raise ModelError(f"cannot read {source} as an ONNX model: {getattr(error, 'strerror', error)}") from None
    graph = model.graph
    if not graph.output:
        raise ModelError(f"{source} has no outputs; is it an ONNX model, and is it whole?")
    inliner, names = Inliner(source, model), [output.name for output in graph.output]
    nodes, stored = inliner.nodes, inliner.stored
    if outputs is not None:
        others = [*(each.name for each in graph.input), *(each.name for each in graph.initializer)]
        names = chosen_outputs(
            outputs, names, {*others, *(name for node in graph.node for name in node.output if name)}
        )
        nodes = needed_for(nodes, map(Value, names))
    _check_operators(source, list(everywhere(nodes)))
    if isinstance(given, Path):
        for tensor in filter(onnx.external_data_helper.uses_external_data, _tensors(stored, everywhere(nodes))):
            with blaming(source, f"tensor {tensor.name!r}"):
                load_external_data(tensor, given)
    inputs = []
    for value in graph.input:
        has_default = Value(value.name) in stored
        with suppress(*[ModelError] * has_default):  # an input of an unsupported type keeps its default
            inputs.append(_declared(source, value)._replace(has_default=has_default))
    return Model(source, tuple(inputs), partial(_build, Walk(inliner, source, Stream()), nodes, names), tuple(names))


def _check_operators(source: str, nodes: Sequence[Node]) -> None:
    def is_supported(node: Node) -> bool:
        schema = node.operator in OPERATORS or schema_of(node.domain, node.op_type, node.opset)
        return schema is True or bool(schema and OPERATORS.keys() >= set(operators_used(schema)))

    refuse_unsupported(source, (node.operator for node in nodes if not is_supported(node)))
    for operator, opset in {(node.operator, node.opset) for node in nodes if not node.domain}:
        # An older opset is accepted if its operators have only gained dtypes since, which holds from opset 7 on.
        if not 0 < opset <= LAST_OPSET or (opset < 7 and _has_changed(operator, opset)):
            raise ModelError(
                f"{source} has opset {opset or None}; "
                f"convert it to one from {FIRST_OPSET} to {LAST_OPSET} (onnx.version_converter)"
            )


def _build(walk: Walk, nodes: Sequence[Node], names: Sequence[str], inputs: Mapping[str, Tensor]) -> list[Tensor]:
    results = walk.run(nodes, {Value(name): x for name, x in inputs.items()}, list(map(Value, names)))
    for name, result in zip(names, results, strict=True):
        if not isinstance(result, Tensor):
            raise ModelError(
                f"{walk.place}, output {name!r}: it is a sequence or an optional; choose tensors with outputs="
            )
    return results


def _tensors(stored: Mapping[Value, Stored], nodes: Iterable[Node]) -> Iterator[onnx.TensorProto]:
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
        return Declared(value.name, shape if kind.HasField("shape") else None, stored_dtype(kind.elem_type))
