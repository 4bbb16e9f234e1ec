"""Each TensorFlow operator as calls of `ops`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from tensorboard.compat.proto import types_pb2
from tensorboard.util.tensor_util import make_ndarray

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import add_all, divide, power, rounded_once, widened
from tuner.graph.operations.arguments import as_axis, as_sizes, whole_number
from tuner.graph.spec import NUMBERS
from tuner.graph.tensor import Tensor

_FLOATS = {"float16": "HALF", "float32": "FLOAT", "float64": "DOUBLE"}
_DTYPES = {types_pb2.DataType.Value(f"DT_{_FLOATS.get(name, name.upper())}"): dtype for dtype, name in NUMBERS.items()}


def dtype_of(number: int) -> np.dtype[Any]:
    if number not in _DTYPES:
        raise ModelError(
            f"its type is {types_pb2.DataType.Name(number)}; only {', '.join(NUMBERS.values())} are supported"
        )
    return _DTYPES[number]


def _constant(attr: Any) -> Any:
    tensor = attr["value"].tensor
    dtype = dtype_of(tensor.dtype)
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
    to = dtype_of(attr["DstT"].type)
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
    return ops.resize(images, as_sizes(size, "size"), axes=(1, 2), mode=mode, like="tensorflow", **settings)


def _shape(attr: Any, x: Tensor) -> Any:
    return x.graph.lengths(x.shape).astype(dtype_of(attr["out_type"].type or types_pb2.DT_INT32))


def _strided_slice(attr: Any, x: Tensor, *limits: Tensor) -> Any:
    key: list[Any] = []
    for bit, (begin, end, step) in enumerate(zip(*(as_sizes(each, "a limit") for each in limits), strict=True)):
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
    mismatch = f"batch_dims is {batch}, but shapes {x.shape} and {indices.shape} do not share so many axes"
    if not 0 <= batch <= min(along, indices.ndim):
        raise ModelError(mismatch)
    for pair in zip(x.shape[:batch], indices.shape, strict=False):
        x.graph.common_length(pair, lambda: mismatch)
    own, after = indices.shape[batch:], x.shape[along + 1 :]
    spread = indices.reshape(*x.shape[:batch], *[1] * (along - batch), math.prod(own), *[1] * len(after))
    return ops.take_along_axis(x, spread, along).reshape((*x.shape[:along], *own, *after))


def _bias_add(attr: Any, x: Tensor, bias: Tensor) -> Any:
    return x + bias[(slice(None), *[None] * (x.ndim - 2) * (attr["data_format"].s == b"NCHW"))]


def _floor_divide(a: Tensor, b: Tensor) -> Any:
    """TensorFlow floors the quotient as it is rounded in the dtype, so 1 over 0.1 is 10, where NumPy's is 9."""
    return ops.floor(a / b) if a.dtype.kind == "f" else a // b


def _floor_mod(a: Tensor, b: Tensor) -> Any:
    """FloorMod, in which a zero remainder keeps the sign of a. NumPy's takes the sign of b."""
    rest = ops.fmod(a, b)
    return ops.where((rest != 0) & ((rest < 0) != (b < 0)), rest + b, rest)


def _leaky_relu(attr: Any, x: Tensor) -> Any:
    alpha = attr["alpha"].f if "alpha" in attr else float(np.float32(0.2))
    return ops.where(x > 0, x, (widened(x) * alpha).astype(x.dtype))


def _without_attributes(function: Callable[..., Any], attr: Any, *inputs: Sequence[Tensor]) -> Any:
    return function(*inputs)


_PLAIN: dict[str, Callable[..., Any]] = {
    "Abs": ops.abs, "Add": ops.add, "AddV2": ops.add, "BitwiseAnd": ops.bitwise_and, "BitwiseOr": ops.bitwise_or,
    "BitwiseXor": ops.bitwise_xor, "BroadcastTo": ops.broadcast_to, "Ceil": ops.ceil, "Cos": ops.cos, "Div": divide,
    "Equal": ops.equal, "Erf": ops.erf, "Exp": ops.exp, "ExpandDims": ops.expand_dims, "Expm1": ops.expm1,
    "Fill": ops.full, "Floor": ops.floor, "FloorDiv": _floor_divide, "FloorMod": _floor_mod, "GatherNd": ops.gather_nd,
    "Greater": ops.greater, "GreaterEqual": ops.greater_equal, "Invert": ops.invert, "IsInf": ops.isinf,
    "IsNan": ops.isnan, "Less": ops.less, "LessEqual": ops.less_equal, "Log": ops.log, "Log1p": ops.log1p,
    "LogicalAnd": ops.logical_and, "LogicalNot": ops.logical_not, "LogicalOr": ops.logical_or, "Maximum": ops.maximum,
    "Minimum": ops.minimum, "Mod": ops.fmod, "Mul": ops.multiply, "Neg": ops.negative, "NotEqual": ops.not_equal,
    "Pad": ops.pad, "Pow": power, "RealDiv": divide, "Relu": ops.relu, "Reshape": ops.reshape, "ReverseV2": ops.flip,
    "Rint": ops.round, "Round": ops.round, "Select": ops.select, "SelectV2": ops.where, "Sigmoid": ops.sigmoid,
    "Sign": ops.sign, "Sin": ops.sin, "Sqrt": ops.sqrt, "Sub": ops.subtract, "Tanh": ops.tanh, "Tile": ops.tile,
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
"""Each function takes the node's attributes, and then its inputs."""
