"""Pooling, with ONNX's attributes."""

import math
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.functions import is_at_least
from tuner.backends.ir.sizes.symbols import Size, dims_of, greatest, is_nonnegative
from tuner.backends.runtime.plan import Shape
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_flag
from tuner.graph.operations.reductions import computable
from tuner.graph.tensor import Tensor
from tuner.ops import arithmetic
from tuner.ops.counting import positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.windows import Sliding, per_axis, spatial_rank, trimmed
from tuner.templates.operators.identities import neutral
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


def pool_of(kind: Any, x: Tensor, kernel: Shape, sliding: Sliding, ceil_mode: bool) -> Pool:
    """The pooling operator. With `ceil_mode` the pads grow to hold one more window, if that starts within the input."""
    rank, spans = len(kernel), sliding.spans(kernel)
    if not ceil_mode or sliding.auto_pad != "NOTSET":
        return Pool(kernel, sliding.strides, sliding.dilations, sliding.padding(x, kernel), kind)
    pads = list(sliding.pads)
    for axis, (n, span, stride) in enumerate(zip(x.shape[2:], spans, sliding.strides, strict=True)):
        last = -(-(n + pads[axis] + pads[rank + axis] - span) // stride) * stride
        last -= stride * is_at_least(last, n + pads[axis])
        pads[rank + axis] = greatest(0, greatest(last, 0) + span - n - pads[axis])
    return pool_of(kind, x, kernel, sliding._replace(pads=tuple(pads)), False)


def _pooled(op: Pool, x: Tensor) -> Tensor:
    shape = (*x.shape[:2], *op.window(x.shape).results)
    if (left := trimmed(op, x)) is None:
        return views.broadcast_to(x.graph.tensor(np.array(neutral(op.kind, x.dtype), x.dtype)), shape)
    return x.graph.add(left[0], [left[1]], shape, x.dtype)


def _max_pool(x: Tensor, kernel: Shape, sliding: Sliding, ceil_mode: bool) -> Tensor:
    return _pooled(pool_of("max", x, kernel, sliding, ceil_mode), computable(x)).astype(x.dtype)


def _average_pool(x: Tensor, kernel: Shape, sliding: Sliding, ceil_mode: bool, counts_pads: bool) -> Tensor:
    x = x if x.dtype.kind == "f" else computable(x).astype(np.float64)
    op, rank = pool_of("sum", x, kernel, sliding, ceil_mode), len(kernel)
    total, window, counts = _pooled(op, computable(x)), op.window(x.shape), []
    given = sliding.pads if sliding.auto_pad == "NOTSET" else op.pads
    for axis, length in enumerate(window.lengths):
        ends = (-op.pads[axis], length + given[rank + axis]) if counts_pads else (0, length)
        counts.append(_taps_between(x, op, axis, window.results[axis], ends).reshape(-1, *[1] * (rank - 1 - axis)))
    divisor = math.prod(counts[1:], start=counts[0]).astype(total.dtype)
    mean: Tensor = total / divisor
    return mean.astype(x.dtype)


def _taps_between(x: Tensor, op: Pool, axis: int, results: Any, ends: tuple[Size, Size]) -> Any:
    """For each window along an axis, the number of its taps between the ends, but at least 1. If all are equal, one."""
    size, stride, dilation, before = op.kernel[axis], op.strides[axis], op.dilations[axis], op.pads[axis]
    starts: Any
    library: Any
    if not dims_of([results, before, *ends]):
        starts, library = np.arange(results) * stride - before, np
    elif is_nonnegative(-before - ends[0]) and is_nonnegative(
        ends[1] - 1 - (results - 1) * stride + before - (size - 1) * dilation
    ):
        return np.array([size])
    else:
        starts, library = positions(x.graph, results) * stride - before, arithmetic
    first, end = (library.clip(-((starts - each) // dilation), 0, size) for each in ends)
    count = library.maximum(end - first, 1)
    return count[:1] if library is np and (count == count[0]).all() else count
