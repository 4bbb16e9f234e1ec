"""ONNX's contractions, poolings and normalisations. See `operators.py` for the form of each."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import batch_norm, by_channel, rounded_once, widened
from tuner.frontends.onnx.tensors import dtype_of
from tuner.graph.operations.arguments import as_axis
from tuner.graph.tensor import Tensor
from tuner.ops.pooling import pool_of
from tuner.ops.windows import Sliding


@rounded_once
def _gemm(a: Tensor, b: Tensor, c: Any = None, *, alpha: Any, beta: Any, transA: int = 0, transB: int = 0) -> Any:
    if a.dtype.kind != "f":
        if alpha.is_integer() and beta.is_integer():
            alpha, beta = (np.uint64(int(each) % 2**64).astype(a.dtype) for each in (alpha, beta))
        else:
            a = a.astype(np.float64)
    y = (a.transpose(*range(a.ndim - 2), -1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    return y if c is None or not beta else y + (c if beta == 1 else c * beta)


def _max_pool(x: Tensor, *, outputs: int, storage_order: int = 0, **window: Any) -> Any:
    y = ops.max_pool(x, **window)
    return y if outputs == 1 else [y, _pooled_positions(x, y, storage_order, **window)]


def _average_pool(x: Tensor, kernel_shape: Any, **window: Any) -> Any:
    """As in PyTorch, the divisor omits what `ceil_mode` adds, except with dilation, where ONNX's test counts it."""
    if max(window.get("dilations", [1])) > 1 and window.get("count_include_pad") and window.pop("ceil_mode", 0):
        steps = window.get("strides"), window["dilations"], window.get("pads")
        sliding = Sliding.of(x.ndim - 2, *steps, window.pop("auto_pad", "NOTSET"))
        window["pads"] = pool_of("sum", x, tuple(kernel_shape), sliding, True).pads
    return ops.average_pool(x, kernel_shape, **window)


def _pooled_positions(
    x: Tensor, y: Tensor, by_columns: int, kernel_shape: Any, ceil_mode: int = 0, auto_pad: str = "NOTSET", **steps: Any
) -> Any:
    """MaxPool's indices: the flat position in x of the first occurrence of each maximum."""
    lengths, rank = x.shape[2:], x.ndim - 2
    sliding = Sliding.of(rank, steps.get("strides"), steps.get("dilations"), steps.get("pads"), auto_pad)
    op = pool_of("max", x, tuple(kernel_shape), sliding, bool(ceil_mode))
    pitches = [math.prod(lengths[:axis] if by_columns else lengths[axis + 1 :]) for axis in range(rank)]
    padded = ops.pad(x, [(0, 0), (0, 0), *zip(op.pads[:rank], op.pads[rank:], strict=True)])
    found: Any = np.int64(-1)
    for tap in reversed(list(itertools.product(*map(range, op.kernel)))):
        axes = list(zip(tap, op.dilations, op.strides, y.shape[2:], strict=True))
        seen = padded[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))].with_shape(y.shape)
        is_largest, place = (seen == y) | (seen != seen), 0
        for axis, (t, d, s, n) in enumerate(axes):
            at = (ops.arange(n) * s + (t * d - op.pads[axis])).reshape(n, *[1] * (rank - 1 - axis))
            is_largest, place = is_largest & (at >= 0) & (at < lengths[axis]), at * pitches[axis] + place
        found = ops.where(is_largest, place, found)
    return found + (ops.arange(math.prod(x.shape[:2])) * math.prod(lengths)).reshape(*x.shape[:2], *[1] * rank)


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    if not spatial or (outputs > 1 and not training_mode):
        raise ModelError("it has statistics for each element, or is in training mode; export the model for inference")
    dtype, stored, running = x.dtype, mean.dtype, []
    working = np.result_type(np.float32, x.dtype, scale.dtype, stored)
    x, scale, bias, mean, variance = (each.astype(working) for each in (x, scale, bias, mean, variance))
    if training_mode:
        axes = (0, *range(2, x.ndim))
        own = x.mean(axes), ((x - x.mean(axes, keepdims=True)) ** 2).mean(axes)
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), own, strict=True)]
        mean, variance = own
    y = batch_norm(x, scale, bias, mean, variance, epsilon)
    return [y.astype(dtype), *(each.astype(stored) for each in running)]


def _stashed(x: Tensor, stash_type: int) -> Tensor:
    """Casts x to the precision that `stash_type` asks for, but no lower than its own or float32."""
    return x.astype(np.float64) if stash_type == onnx.TensorProto.DOUBLE else widened(x)


def _layer_norm(
    x: Tensor, scale: Tensor, bias: Any = None, *, outputs: int, epsilon: float, axis: int = -1, stash_type: int = 1
) -> Any:
    wide, axes = _stashed(x, stash_type), tuple(range(as_axis(axis, x.ndim), x.ndim))
    y = ops.layer_norm(wide, scale, bias, axis, epsilon).astype(x.dtype)
    if outputs == 1:
        return y
    mean = wide.mean(axes, keepdims=True)
    inverse = 1 / ops.sqrt(((wide - mean) ** 2).mean(axes, keepdims=True) + epsilon)
    return [y, *(each.astype(dtype_of(stash_type)) for each in (mean, inverse))]


def _rms_norm(x: Tensor, scale: Tensor, epsilon: float, axis: int = -1, stash_type: int = 1) -> Any:
    x = _stashed(x.astype(np.promote_types(x.dtype, scale.dtype)), stash_type)
    squares = (x**2).mean(range(as_axis(axis, x.ndim), x.ndim), keepdims=True)
    return (x / ops.sqrt(squares + epsilon) * scale).astype(scale.dtype)


@rounded_once
def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float) -> Any:
    return ops.layer_norm(x, by_channel(scale, x), by_channel(bias, x), 2, epsilon)


@rounded_once
def _group_norm(x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float, stash_type: int = 1) -> Any:
    """Before opset 21, a group's channels share a scale and a bias."""
    groups = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, math.prod(x.shape[2:]))
    y = ops.layer_norm(_stashed(groups, stash_type), axis=2, epsilon=epsilon)
    return (y * scale.reshape(num_groups, -1, 1) + bias.reshape(num_groups, -1, 1)).reshape(x.shape)


@rounded_once
def _local_response(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Any:
    squares = (x**2).reshape(x.shape[0], 1, x.shape[1], math.prod(x.shape[2:]))
    means = ops.average_pool(squares, (size, 1), pads=((size - 1) // 2, 0, size // 2, 0), count_include_pad=True)
    return x / (means.reshape(x.shape) * alpha + bias) ** beta


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tensor, *, opset: int, axis: int | None = None) -> Any:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x, range(as_axis(1 if axis is None else axis, x.ndim), x.ndim))

    return convert


LAYERS: dict[str, Any] = {
    "AveragePool": _average_pool,
    "BatchNormalization": _batch_norm,
    "Conv": ops.conv,
    "ConvTranspose": ops.conv_transpose,
    "Gemm": _gemm,
    "GlobalAveragePool": lambda x: x.mean(range(2, x.ndim), keepdims=True),
    "GlobalMaxPool": lambda x: x.max(range(2, x.ndim), keepdims=True),
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": _local_response,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax(ops.log_softmax),
    "MatMul": ops.matmul,
    "MaxPool": _max_pool,
    "RMSNormalization": _rms_norm,
    "Softmax": _softmax(ops.softmax),
}
