"""ONNX's contractions, poolings, reductions and normalisations. See `operators.py` for the form of each."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tuner import ops
from tuner.errors import ModelError
from tuner.graph.arguments import as_axis, whole_numbers
from tuner.graph.reductions import computable
from tuner.graph.tensor import Tensor
from tuner.ops.pooling import pool_of
from tuner.ops.windows import Sliding
from tuner.templates.reduction.folds import neutral


def _gemm(
    a: Tensor, b: Tensor, c: Any = None, alpha: float = 1.0, beta: float = 1.0, transA: int = 0, transB: int = 0
) -> Any:
    y = (a.transpose(*range(a.ndim - 2), -1, -2) if transA and a.ndim > 1 else a) @ (b.T if transB else b)
    y = y if alpha == 1 else y * alpha
    return (y if c is None or not beta else y + (c if beta == 1 else c * beta)).astype(a.dtype)


def _max_pool(x: Tensor, *, outputs: int, storage_order: int = 0, **window: Any) -> Any:
    y = ops.max_pool(x, **window)
    return y if outputs == 1 else [y, _pooled_positions(x, y, storage_order, **window)]


def _average_pool(x: Tensor, kernel_shape: Any, **window: Any) -> Any:
    """PyTorch's divisor leaves out what `ceil_mode` adds. It has no dilated form, and ONNX's test of that counts it."""
    if max(window.get("dilations", [1])) > 1 and window.get("count_include_pad") and window.pop("ceil_mode", 0):
        steps = window.get("strides"), window["dilations"], window.get("pads")
        sliding = Sliding.of(x.ndim - 2, *steps, window.pop("auto_pad", "NOTSET"))
        window["pads"] = pool_of("sum", x.shape[2:], tuple(kernel_shape), sliding, True).pads
    return ops.average_pool(x, kernel_shape, **window)


def _pooled_positions(
    x: Tensor, y: Tensor, by_columns: int, kernel_shape: Any, ceil_mode: int = 0, auto_pad: str = "NOTSET", **steps: Any
) -> Any:
    """Where in x each maximum first lies."""
    lengths, rank = x.shape[2:], x.ndim - 2
    sliding = Sliding.of(rank, steps.get("strides"), steps.get("dilations"), steps.get("pads"), auto_pad)
    op = pool_of("max", lengths, tuple(kernel_shape), sliding, bool(ceil_mode))
    plane = np.arange(math.prod(lengths)).reshape(lengths, order="F" if by_columns else "C")
    places = np.stack([seen for _, seen in op.seen(plane[None, None], -1)])
    padded = ops.pad(x, [(0, 0), (0, 0), *zip(op.pads[:rank], op.pads[rank:], strict=True)])
    found: Any = np.int64(-1)
    for tap, place in reversed(list(zip(itertools.product(*map(range, op.kernel)), places, strict=True))):
        axes = zip(tap, op.dilations, op.strides, y.shape[2:], strict=True)
        seen = padded[(..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in axes))]
        found = ops.where(((seen == y) | (seen != seen)) & (place >= 0), place, found)
    return found + (np.arange(math.prod(x.shape[:2])) * plane.size).reshape(*x.shape[:2], *[1] * rank)


def _by_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.ndim - 2))


def _batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    if not spatial or (outputs > 1 and not training_mode):
        raise ModelError("it has statistics for each element, or is in training mode; export the model for inference")
    running = []
    if training_mode:
        axes = (0, *range(2, x.ndim))
        own = x.mean(axes), ((x - x.mean(axes, keepdims=True)) ** 2).mean(axes)
        running = [old * momentum + new * (1 - momentum) for old, new in zip((mean, variance), own, strict=True)]
        mean, variance = own
    factor = computable(scale) / ops.sqrt(computable(variance) + epsilon)
    return [(x * _by_channel(factor, x) + _by_channel(bias - mean * factor, x)).astype(x.dtype), *running]


def _layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Any = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> Any:
    y, axes = ops.layer_norm(x, scale, bias, axis, epsilon), tuple(range(as_axis(axis, x.ndim), x.ndim))
    if outputs == 1:
        return y
    mean = x.astype(np.float32).mean(axes, keepdims=True)
    return [y, mean, 1 / ops.sqrt(((x.astype(np.float32) - mean) ** 2).mean(axes, keepdims=True) + epsilon)]


def _rms_norm(x: Tensor, scale: Tensor, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Any:
    squares = (computable(x) ** 2).mean(range(as_axis(axis, x.ndim), x.ndim), keepdims=True)
    return (x / ops.sqrt(squares + epsilon)).astype(scale.dtype) * scale


def _instance_norm(x: Tensor, scale: Tensor, bias: Tensor, epsilon: float = 1e-5) -> Any:
    return ops.layer_norm(x, _by_channel(scale, x), _by_channel(bias, x), 2, epsilon)


def _group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    """Before opset 21, a group's channels share a scale and a bias."""
    y = ops.layer_norm(x.reshape(x.shape[0], num_groups, -1, math.prod(x.shape[2:])), axis=2, epsilon=epsilon)
    return (y * scale.reshape(num_groups, -1, 1) + bias.reshape(num_groups, -1, 1)).reshape(x.shape)


def _local_response(x: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0) -> Any:
    squares = (computable(x) ** 2).reshape(x.shape[0], 1, x.shape[1], -1)
    means = ops.average_pool(squares, (size, 1), pads=((size - 1) // 2, 0, size // 2, 0), count_include_pad=True)
    return (x / (means.reshape(x.shape) * alpha + bias) ** beta).astype(x.dtype)


def _softmax(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tensor, *, opset: int, axis: int | None = None) -> Any:
        if opset >= 13:
            return function(x, -1 if axis is None else axis)
        return function(x, range(as_axis(1 if axis is None else axis, x.ndim), x.ndim))

    return convert


def _reduction(function: Callable[[Tensor, Any], Any]) -> Callable[..., Any]:
    """`function` takes x and the axes, and keeps them."""

    def convert(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        given = () if axes is None else whole_numbers(axes, "axes")
        over = given or (() if noop_with_empty_axes else tuple(range(x.ndim)))
        y = function(computable(x) if x.dtype.kind == "f" else x, over).astype(x.dtype)
        return y if keepdims else y.squeeze(over)

    return convert


def _sum(x: Tensor, axes: Any) -> Any:
    return x.sum(axes, keepdims=True)


def _extreme(kind: str) -> Callable[[Tensor, Any], Any]:
    def extreme(x: Tensor, axes: Any) -> Any:
        if all(x.shape[axis] != 0 for axis in axes):
            return getattr(x, kind)(axes, keepdims=True)
        return ops.full(_sum(x, axes).shape, kind == "min" if x.dtype == bool else neutral(kind, x.dtype), x.dtype)

    return extreme


def _log_sum_exp(x: Tensor, axes: Any) -> Any:
    top = _extreme("max")(x, axes)
    top = ops.where(ops.isinf(top), 0, top)
    return ops.log(_sum(ops.exp(x - top), axes)) + top


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - function(ops.flip(x, axis), axis, keepdims)
        return function(x, axis, keepdims)

    return convert


LAYERS: dict[str, Any] = {
    "ArgMax": _position(ops.argmax),
    "ArgMin": _position(ops.argmin),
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
    "ReduceL1": _reduction(lambda x, axes: _sum(abs(x), axes)),
    "ReduceL2": _reduction(lambda x, axes: ops.sqrt(_sum(x * x, axes))),
    "ReduceLogSum": _reduction(lambda x, axes: ops.log(_sum(x, axes))),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": _reduction(_extreme("max")),
    "ReduceMean": _reduction(lambda x, axes: x.mean(axes, keepdims=True)),
    "ReduceMin": _reduction(_extreme("min")),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(x * x, axes)),
    "Softmax": _softmax(ops.softmax),
}
