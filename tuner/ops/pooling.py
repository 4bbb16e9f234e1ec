"""Pooling, with ONNX's attributes."""

import math
from typing import Any

import numpy as np

from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_flag
from tuner.graph.operations.reductions import computable
from tuner.graph.tensor import Tensor
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.windows import Sliding, per_axis, spatial_rank, trimmed
from tuner.templates.operators.identities import neutral
from tuner.templates.operators.workload import Shape
from tuner.templates.pooling.meaning import Pool


def max_pool(
    x: Any,
    kernel_shape: Any,
    *,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    ceil_mode: bool = False,
    auto_pad: str = "NOTSET",
) -> Any:
    """ONNX's MaxPool, on (batch, channels, spatial axes). Strides are 1 unless they are given.

    >>> max_pool([[[1, 4, 2, 3, 0]]], 2, strides=2, ceil_mode=True).tolist()
    [[[4, 3, 0]]]
    """
    x = as_operand(x, "x")
    sliding = Sliding.of(rank := spatial_rank(x.shape), strides, dilations, pads, auto_pad)
    kernel = per_axis(kernel_shape, "kernel_shape", rank, 1)
    return dispatch("max_pool", _max_pool, {"x": x}, kernel, sliding, as_flag(ceil_mode, "ceil_mode"))


def average_pool(
    x: Any,
    kernel_shape: Any,
    *,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    auto_pad: str = "NOTSET",
) -> Any:
    """ONNX's AveragePool, on (batch, channels, spatial axes). Strides are 1 unless they are given.

    >>> average_pool([[[1.0, 4.0, 2.0]]], 2, pads=(1, 0)).tolist()
    [[[1.0, 2.5, 3.0]]]
    """
    x = as_operand(x, "x")
    sliding = Sliding.of(rank := spatial_rank(x.shape), strides, dilations, pads, auto_pad)
    kernel = per_axis(kernel_shape, "kernel_shape", rank, 1)
    flags = as_flag(ceil_mode, "ceil_mode"), as_flag(count_include_pad, "count_include_pad")
    return dispatch("average_pool", _average_pool, {"x": x}, kernel, sliding, *flags)


def pool_of(kind: Any, lengths: Shape, kernel: Shape, sliding: Sliding, ceil_mode: bool) -> Pool:
    """The pooling operator. With `ceil_mode` the pads grow to hold one more window, if that starts within the input."""
    rank, spans = len(kernel), sliding.spans(kernel)
    if not ceil_mode or sliding.auto_pad != "NOTSET":
        return Pool(kernel, sliding.strides, sliding.dilations, sliding.padding(lengths, kernel), kind)
    pads = list(sliding.pads)
    for axis, (n, span, stride) in enumerate(zip(lengths, spans, sliding.strides, strict=True)):
        last = -(-(n + pads[axis] + pads[rank + axis] - span) // stride) * stride
        last -= stride * (last >= n + pads[axis])
        pads[rank + axis] = max(0, max(last, 0) + span - n - pads[axis])
    return pool_of(kind, lengths, kernel, sliding._replace(pads=tuple(pads)), False)


def _pooled(op: Pool, x: Tensor) -> Tensor:
    shape = (*x.shape[:2], *op.window(x.shape).results)
    if (left := trimmed(op, x)) is None:
        return views.broadcast_to(x.graph.tensor(np.array(neutral(op.kind, x.dtype), x.dtype)), shape)
    return x.graph.add(left[0], [left[1]], shape, x.dtype)


def _max_pool(x: Tensor, kernel: Shape, sliding: Sliding, ceil_mode: bool) -> Tensor:
    return _pooled(pool_of("max", x.shape[2:], kernel, sliding, ceil_mode), computable(x)).astype(x.dtype)


def _average_pool(x: Tensor, kernel: Shape, sliding: Sliding, ceil_mode: bool, counts_pads: bool) -> Tensor:
    x = x if x.dtype.kind == "f" else computable(x).astype(np.float64)
    op, rank = pool_of("sum", x.shape[2:], kernel, sliding, ceil_mode), len(kernel)
    total, window, counts = _pooled(op, computable(x)), op.window(x.shape), []
    given = sliding.pads if sliding.auto_pad == "NOTSET" else op.pads
    for axis, length in enumerate(window.lengths):
        starts = np.arange(window.results[axis]) * op.strides[axis] - op.pads[axis]
        ends = (-op.pads[axis], length + given[rank + axis]) if counts_pads else (0, length)
        first, end = (np.clip(-((starts - each) // op.dilations[axis]), 0, kernel[axis]) for each in ends)
        count = np.maximum(end - first, 1)
        counts.append((count[:1] if (count == count[0]).all() else count).reshape(-1, *[1] * (rank - 1 - axis)))
    return (total / np.asarray(math.prod(counts), total.dtype)).astype(x.dtype)
