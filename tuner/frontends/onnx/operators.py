"""Each ONNX operator as a function: its inputs by position, and its attributes by name.

A function with the parameter `opset` gets the model's opset, one with `outputs` its node's number of outputs, and
one with `stream` its source of random numbers. A value that is an attribute in an old opset and an input in a new one
has one parameter, which takes either. A float attribute is always passed, with the default of ONNX's schema if the node
has none. A graph is passed as a `Closure`.
"""

from functools import reduce
from typing import Any

import numpy as np

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import add_all, divide, power, rounded_once
from tuner.frontends.onnx.activations import ACTIVATIONS
from tuner.frontends.onnx.control import CONTROL
from tuner.frontends.onnx.fused import FUSED
from tuner.frontends.onnx.indexing import INDEXING
from tuner.frontends.onnx.layers import LAYERS
from tuner.frontends.onnx.quantised import QUANTISED
from tuner.frontends.onnx.random import RANDOM
from tuner.frontends.onnx.reductions import REDUCTIONS
from tuner.frontends.onnx.resizing import resize, upsample
from tuner.frontends.onnx.sampling import SAMPLING
from tuner.frontends.onnx.sequences import SEQUENCES
from tuner.frontends.onnx.shapes import SHAPES
from tuner.frontends.onnx.signals import SIGNALS
from tuner.frontends.onnx.tensors import dtype_of, scalar
from tuner.graph.tensor import Tensor
from tuner.templates.operators.bits import Bitcast


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """A bound that is left out defaults to the dtype's lowest or highest finite number."""
    if x.dtype.kind != "f":
        return ops.clip(x, min, max)
    last = np.finfo(x.dtype).max
    bounds = (end if given is None else given for given, end in ((min, -last), (max, last)))
    return ops.clip(x, *(x.graph.tensor(bound).astype(x.dtype) for bound in bounds))


def _bitcast(x: Tensor, to: int) -> Any:
    if (dtype := dtype_of(to)).itemsize != x.dtype.itemsize:
        raise ModelError(f"{x.dtype} and {dtype} are not equally wide")
    return x.astype(dtype) if dtype.kind == "b" else x.graph.add(Bitcast(dtype.name), [x], x.shape, dtype)


def _is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, seed: int = 0, *, opset: int) -> Any:
    if (
        training_mode is not None
        and scalar(training_mode, "training_mode")
        and (ratio is None or scalar(ratio, "ratio"))
    ):
        raise ModelError("it is in training mode; export the model for inference")
    return [x, ((x == x) | True).astype(bool if opset >= 10 else x.dtype)]


def _constant(value: Any = None, **other: Any) -> Any:
    if value is not None:
        return value
    ((form, numbers),) = other.items()
    if form == "sparse_value":
        return numbers
    if not form.startswith(("value_float", "value_int")):
        raise ModelError(f"it has a {form}, and only tensors of numbers are supported")
    return np.array(numbers, np.float32 if "float" in form else np.int64)


_DIRECT = {
    "Abs": ops.abs, "Add": ops.add, "And": ops.logical_and, "BitwiseAnd": ops.bitwise_and, "BitwiseNot": ops.invert,
    "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor, "Ceil": ops.ceil, "Cos": ops.cos, "Equal": ops.equal,
    "Exp": ops.exp, "Floor": ops.floor, "GatherND": ops.gather_nd, "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal, "IsNaN": ops.isnan, "Less": ops.less, "LessOrEqual": ops.less_equal,
    "Log": ops.log, "Mul": ops.multiply, "Neg": ops.negative, "NonZero": ops.nonzero, "Not": ops.logical_not,
    "Or": ops.logical_or, "Relu": ops.relu, "Round": ops.round, "Sigmoid": ops.sigmoid, "Sign": ops.sign,
    "Sin": ops.sin, "Sqrt": ops.sqrt, "Sub": ops.subtract, "Tanh": ops.tanh, "Tile": ops.tile, "Where": ops.where,
    "Xor": ops.logical_xor, "Acos": ops.arccos, "Acosh": ops.arccosh, "Asin": ops.arcsin, "Asinh": ops.arcsinh,
    "Atan": ops.arctan, "Atanh": ops.arctanh, "Cosh": ops.cosh, "Sinh": ops.sinh, "Tan": ops.tan, "Expm1": ops.expm1,
    "Log1p": ops.log1p, "ReverseSequence": ops.reverse_sequence, "RNN": ops.rnn, "GRU": ops.gru, "LSTM": ops.lstm,
}  # fmt: skip

OPERATORS: dict[str, Any] = {
    **_DIRECT,
    **ACTIVATIONS,
    **LAYERS,
    **REDUCTIONS,
    **SHAPES,
    **INDEXING,
    **SAMPLING,
    **SIGNALS,
    **RANDOM,
    **SEQUENCES,
    **CONTROL,
    **FUSED,
    **QUANTISED,
    "BitCast": _bitcast,
    "Einsum": lambda *arrays, equation: ops.einsum(equation, *arrays),
    "BitShift": lambda x, y, direction: {"LEFT": ops.left_shift, "RIGHT": ops.right_shift}[direction](x, y),
    # These two attributes concern only 8-bit floats.
    "Cast": lambda x, to, saturate=1, round_mode="up": x.astype(dtype_of(to)),
    "CastLike": lambda x, like, saturate=1, round_mode="up": x.astype(like.dtype),
    "Clip": _clip,
    "Concat": lambda *parts, axis: ops.concatenate(parts, axis),
    "Constant": _constant,
    "Div": divide,
    "Dropout": _dropout,
    "Erf": lambda x: ops.erf(x if x.dtype.kind == "f" else x.astype(np.float64)).astype(x.dtype),
    "Identity": lambda x: x,
    "IsInf": _is_inf,
    "Max": lambda *each: reduce(ops.maximum, each),
    "Mean": rounded_once(lambda *each: add_all(*each) / len(each)),
    "Min": lambda *each: reduce(ops.minimum, each),
    "Mod": lambda a, b, fmod=0: ops.fmod(a, b) if fmod else a % b,
    "Pow": power,
    "Reciprocal": lambda x: 1 / x,
    "Resize": resize,
    "Sum": rounded_once(add_all),
    "Upsample": upsample,
}
