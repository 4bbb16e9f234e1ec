"""Reads a frozen TensorFlow graph. Its inputs are the placeholders, and its outputs the nodes that nothing reads."""

import graphlib
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from tensorboard.compat.proto import graph_pb2, types_pb2
from tensorboard.util.tensor_util import make_ndarray

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import add_all, divide, power, rounded_once, widened
from tuner.frontends.model import Declared, Model, blaming, refuse_huge, refuse_unsupported
from tuner.graph.arguments import as_axis, whole_number, whole_numbers
from tuner.graph.spec import NUMBERS
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing

_FLOATS = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}
_DTYPES = {types_pb2.DataType.Value(f"DT_{_FLOATS.get(name, name.upper())}"): dtype for dtype, name in NUMBERS.items()}


def read_graph(path: Path) -> Model:
    try:
        data = path.read_bytes()
        nodes = graph_pb2.GraphDef.FromString(data).node
    except (OSError, DecodeError) as error:
        cause = getattr(error, "strerror", f"{error}; a SavedModel must be frozen first")
        raise ModelError(f"cannot read {path} as a frozen TensorFlow graph: {cause}") from None
    refuse_huge(str(path), len(nodes))
    read = {_producer(name) for node in nodes for name in node.input}
    outputs = tuple(node.name for node in nodes if node.name not in read and node.op != "NoOp")
    if not outputs or not all(node.op for node in nodes):
        raise ModelError(f"{path} has no outputs; is it a frozen TensorFlow graph, and is it whole?")
    refuse_unsupported(str(path), (node.op for node in nodes if node.op not in (*OPERATORS, "Placeholder", "NoOp")))
    inputs = tuple(_declared(str(path), node) for node in nodes if node.op == "Placeholder")
    build = _Build(str(path), data, outputs)
    return Model(str(path), inputs, build, len(outputs), reads_shapes=any(node.op == "Shape" for node in nodes))


def _producer(name: str) -> str:
    return name.removeprefix("^").removesuffix(":0")


def _dtype(number: int) -> np.dtype[Any]:
    if number not in _DTYPES:
        raise ModelError(
            f"its type is {types_pb2.DataType.Name(number)}; only {', '.join(NUMBERS.values())} are supported"
        )
    return _DTYPES[number]


def _declared(source: str, node: Any) -> Declared:
    with blaming(source, f"placeholder {node.name!r}"):
        shape = node.attr["shape"].shape if "shape" in node.attr else None
        lengths = (
            None if shape is None or shape.unknown_rank else tuple(n.size if n.size >= 0 else None for n in shape.dim)
        )
        return Declared(node.name, lengths, _dtype(node.attr["dtype"].type))


@dataclass(frozen=True)
class _Build:
    source: str
    data: bytes
    outputs: tuple[str, ...]

    def __call__(self, inputs: Mapping[str, Tensor]) -> list[Tensor]:
        graph, nodes = tracing.get(), {node.name: node for node in graph_pb2.GraphDef.FromString(self.data).node}
        assert graph
        values = dict(inputs)
        # A name that starts with a caret only orders nodes.
        reads = {
            name: [_producer(each) for each in node.input if not each.startswith("^")] for name, node in nodes.items()
        }
        with blaming(self.source, "its graph"):
            order = list(graphlib.TopologicalSorter(reads).static_order())
        unread = Counter([*(each for sources in reads.values() for each in sources), *self.outputs])
        for name in order:
            if name not in nodes:
                raise ModelError(f"{self.source} reads {name!r}, which is not one of its nodes")
            if (node := nodes[name]).op in OPERATORS:
                with blaming(self.source, f"{node.op} node {name!r}"), np.errstate(all="ignore"):
                    values[name] = graph.tensor(OPERATORS[node.op](node.attr, *(values[each] for each in reads[name])))
            unread.subtract(reads[name])
            for spent in (each for each in reads[name] if not unread[each]):
                values.pop(spent, None)  # a constant that has been folded into another is then freed
        return [values[name] for name in self.outputs]


def _constant(attr: Any) -> Any:
    tensor = attr["value"].tensor
    dtype = _dtype(tensor.dtype)
    if tensor.tensor_content:
        return make_ndarray(tensor)
    # A list of values may be cut short: its last one, or zero, fills the rest.
    listed = next((each for field, each in tensor.ListFields() if field.name.endswith("_val")), [0])
    values = np.array(listed, np.uint16).view(dtype) if dtype == np.float16 else np.array(listed, dtype)
    shape = [n.size for n in tensor.tensor_shape.dim]
    if len(values) == 1:
        return ops.full(shape, values[0])
    return np.pad(values, (0, np.prod(shape, dtype=int) - len(values)), "edge").reshape(shape)


def _cast(attr: Any, x: Tensor) -> Any:
    to = _dtype(attr["DstT"].type)
    if attr["Truncate"].b and x.dtype.kind == to.kind == "f" and to.itemsize < x.dtype.itemsize:
        raise ModelError("Truncate=True is not supported; cast with rounding")
    return x.astype(to)


def _resize(mode: Any, attr: Any, images: Tensor, size: Tensor) -> Any:
    settings: dict[str, Any] = {}
    if not attr["half_pixel_centers"].b:
        settings["coordinate_transformation_mode"] = "align_corners" if attr["align_corners"].b else "asymmetric"
    elif attr["align_corners"].b:
        raise ModelError("align_corners and half_pixel_centers are both set, which TensorFlow forbids")
    images = images if mode == "nearest" else images.astype(np.float32)
    return ops.resize(images, whole_numbers(size, "size"), axes=(1, 2), mode=mode, like="tensorflow", **settings)


def _shape(attr: Any, x: Tensor) -> Any:
    if None in x.shape:
        raise ModelError("it needs a length that depends on the data, which is not known while compiling")
    return np.array(x.shape, _dtype(attr["out_type"].type or types_pb2.DT_INT32))


def _strided_slice(attr: Any, x: Tensor, *limits: Tensor) -> Any:
    key: list[Any] = []
    for bit, (begin, end, step) in enumerate(zip(*(whole_numbers(each, "a limit") for each in limits), strict=True)):
        marks = {
            name
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
            if attr[f"{name}_mask"].i >> bit & 1
        }
        part = slice(None if "begin" in marks else begin, None if "end" in marks else end, step)
        key.append(
            ... if "ellipsis" in marks else None if "new_axis" in marks else begin if "shrink_axis" in marks else part
        )
    return x[tuple(key)]


def _gather(attr: Any, x: Tensor, indices: Tensor, axis: Tensor) -> Any:
    along, batch = as_axis(whole_number(axis, "axis"), x.ndim), attr["batch_dims"].i
    if not batch:
        return ops.take(x, indices, along)
    batch += indices.ndim * (batch < 0)
    if not 0 <= batch <= min(along, indices.ndim) or x.shape[:batch] != indices.shape[:batch]:
        raise ModelError(f"batch_dims is {batch}, but shapes {x.shape} and {indices.shape} do not share so many axes")
    own, after = indices.shape[batch:], x.shape[along + 1 :]
    spread = indices.reshape(*x.shape[:batch], *[1] * (along - batch), math.prod(own), *[1] * len(after))
    return ops.take_along_axis(x, spread, along).reshape((*x.shape[:along], *own, *after))


def _bias_add(attr: Any, x: Tensor, bias: Tensor) -> Any:
    return x + bias[(slice(None), *[None] * (x.ndim - 2) * (attr["data_format"].s == b"NCHW"))]


def _floor_divide(a: Tensor, b: Tensor) -> Any:
    """TensorFlow floors the quotient as it is rounded in the dtype, so 1 over 0.1 is 10, where NumPy's is 9."""
    return ops.floor(a / b) if a.dtype.kind == "f" else a // b


def _floor_mod(a: Tensor, b: Tensor) -> Any:
    """A remainder of zero keeps the sign of a, where NumPy's takes that of b."""
    rest = ops.fmod(a, b)
    return ops.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _leaky_relu(attr: Any, x: Tensor) -> Any:
    alpha = attr["alpha"].f if "alpha" in attr else float(np.float32(0.2))
    return ops.where(x > 0, x, (widened(x) * alpha).astype(x.dtype))


def _without_attributes(function: Callable[..., Any], attr: Any, *inputs: Sequence[Tensor]) -> Any:
    return function(*inputs)


_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": ops.abs, "Add": ops.add, "AddV2": ops.add, "BitwiseAnd": ops.bitwise_and, "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor, "BroadcastTo": ops.broadcast_to, "Ceil": ops.ceil, "Div": divide, "Equal": ops.equal,
    "Erf": ops.erf, "Exp": ops.exp, "ExpandDims": ops.expand_dims, "Expm1": ops.expm1, "Fill": ops.full,
    "Floor": ops.floor, "FloorDiv": _floor_divide, "FloorMod": _floor_mod, "GatherNd": ops.gather_nd,
    "Greater": ops.greater, "GreaterEqual": ops.greater_equal, "Invert": ops.invert, "IsInf": ops.isinf,
    "IsNan": ops.isnan, "Less": ops.less, "LessEqual": ops.less_equal, "Log": ops.log, "Log1p": ops.log1p,
    "LogicalAnd": ops.logical_and, "LogicalNot": ops.logical_not, "LogicalOr": ops.logical_or, "Maximum": ops.maximum,
    "Minimum": ops.minimum, "Mod": ops.fmod, "Mul": ops.multiply, "Neg": ops.negative, "NotEqual": ops.not_equal,
    "Pad": ops.pad, "Pow": power, "RealDiv": divide, "Relu": ops.relu, "Reshape": ops.reshape, "ReverseV2": ops.flip,
    "Rint": ops.round, "Round": ops.round, "Select": ops.select, "SelectV2": ops.where, "Sigmoid": ops.sigmoid,
    "Sign": ops.sign, "Sqrt": ops.sqrt, "Sub": ops.subtract, "Tanh": ops.tanh, "Tile": ops.tile,
    "Transpose": ops.transpose, "Where": ops.argwhere,
    "AddN": rounded_once(add_all),
    "ClipByValue": lambda x, low, high: ops.maximum(ops.minimum(x, high), low),  # if they cross, the low bound wins
    "ConcatV2": lambda *each: ops.concatenate(each[:-1], each[-1]),
    "DivNoNan": lambda a, b: ops.where(b == 0, 0, a / b),
    "Identity": lambda x: x,
    "IsFinite": lambda x: abs(x) < np.inf,
    "OnesLike": lambda x: ops.where(x, np.ones((), x.dtype), 1),
    "PadV2": lambda x, widths, fill: ops.pad(x, widths, constant_values=fill),
    "Reciprocal": lambda x: divide(1, x),
    "Relu6": lambda x: ops.clip(x, 0, 6),
    "Rsqrt": rounded_once(lambda x: 1 / ops.sqrt(x)),
    "Square": lambda x: x * x,
    "SquaredDifference": rounded_once(lambda a, b: (a - b) * (a - b)),
    "StopGradient": lambda x: x,
    "ZerosLike": lambda x: ops.where(x, np.zeros((), x.dtype), 0),
}  # fmt: skip

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: partial(_without_attributes, function) for name, function in _PLAIN.items()},
    "BiasAdd": _bias_add,
    "Cast": _cast,
    "Const": _constant,
    "GatherV2": _gather,
    "LeakyRelu": _leaky_relu,
    "Pack": lambda attr, *parts: ops.stack(parts, attr["axis"].i),
    "ResizeBicubic": partial(_resize, "cubic"),
    "ResizeBilinear": partial(_resize, "linear"),
    "ResizeNearestNeighbor": partial(_resize, "nearest"),
    "Shape": _shape,
    "Squeeze": lambda attr, x: ops.squeeze(x, list(attr["squeeze_dims"].list.i) or None),
    "StridedSlice": _strided_slice,
}
"""Each takes the node's attributes, and then its inputs."""
