"""The operators that ONNX defines as functions of others."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from tuner.errors import ModelError
from tuner.frontends.onnx.nodes import Node
from tuner.graph.tensor import Tensor


@cache
def schema_of(domain: str, op_type: str, opset: int) -> Any:
    """The operator's schema, if it has a definition. Otherwise None."""
    if not (
        isinstance(domain, str)
        and isinstance(op_type, str)
        and 0 < opset < 1 << 31
        and onnx.defs.has(op_type, opset, domain)
    ):
        return None
    schema: Any = onnx.defs.get_schema(op_type, opset, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def operators_used(schema: Any) -> Iterator[str]:
    """Those of a definition that is the same for every node."""
    if schema.has_function:
        yield from (each.op_type for each in schema.function_body.node)


def definition_of(node: Node, inputs: Sequence[Any]) -> onnx.FunctionProto:
    """The function for a node's attributes, and for the types and the fixed lengths of its inputs."""
    schema = schema_of(node.domain, node.op_type, node.opset)
    if schema.has_context_dependent_function:
        taken, given = (
            [f"{kind}{n}" * bool(value) for n, value in enumerate(values)]
            for kind, values in (("x", node.inputs), ("y", node.outputs))
        )
        proto = onnx.helper.make_node(node.op_type, taken, given, domain=node.domain)
        proto.attribute.extend(_renamed(attribute, name) for name, attribute in node.attributes.items())
        text = schema.get_context_dependent_function_with_opset_version(
            _nearest(schema.context_dependent_function_opset_versions, node.opset),
            proto.SerializeToString(),
            [_type_of(x).SerializeToString() for x in inputs],
        )
    else:
        text = schema.get_function_with_opset_version(_nearest(schema.function_opset_versions, node.opset))
    if not text:
        raise ModelError("ONNX has no definition of it for these inputs and attributes")
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    defaults = ((name, each.default_value) for name, each in schema.attributes.items() if each.default_value.type)
    function.attribute_proto.extend(_renamed(value, name) for name, value in defaults)
    return function


def half_outputs(node: Node, inputs: Sequence[Any]) -> list[bool]:
    """For each output, whether its type is float16: that of an input, or the first input's where none sets it."""
    schema = schema_of(node.domain, node.op_type, node.opset)
    dtypes = {own.type_str: x.dtype for own, x in zip(schema.inputs, inputs, strict=False) if isinstance(x, Tensor)}
    first = next(iter(dtypes.values()), None)
    return [dtypes.get(own.type_str, first) == np.float16 and "tensor(float16)" in own.types for own in schema.outputs]


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((each for each in versions if each <= opset), default=min(versions))


def _renamed(attribute: onnx.AttributeProto, name: str) -> onnx.AttributeProto:
    copy = onnx.AttributeProto()
    copy.CopyFrom(attribute)
    copy.name = name
    return copy


def _type_of(x: object) -> onnx.TypeProto:
    if not isinstance(x, Tensor):
        return onnx.TypeProto()
    shape = [n if isinstance(n, int) else None for n in x.shape]
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(x.dtype), shape)
