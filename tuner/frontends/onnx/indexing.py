"""ONNX's operators that take or give indices. See `operators.py` for the form of each."""

import math
from typing import Any, get_args

import numpy as np

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import rounded_once, widened
from tuner.graph.operations import views
from tuner.graph.operations.arguments import (
    as_axis,
    as_size,
    as_sizes,
    require_one_of,
    whole_numbers,
)
from tuner.graph.tensor import Tensor
from tuner.ops.indexing import as_indices
from tuner.ops.scattering import Reduction, along_axis, scattered


def _combined(x: Tensor, reduction: str) -> Tensor:
    """Sums and products of float16 are rounded once."""
    return x if reduction in ("none", "max", "min") else widened(x)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: Any = "none") -> Any:
    return ops.scatter_nd(_combined(x, reduction), indices, updates, reduction).astype(x.dtype)


def _scatter_elements(x: Tensor, indices: Tensor, updates: Tensor, axis: int = 0, reduction: Any = "none") -> Any:
    """Unlike those of `put_along_axis`, the indices may be shorter than x on the other axes."""
    require_one_of(reduction, "reduction", get_args(Reduction))
    if indices.ndim != x.ndim:
        raise ModelError(f"its indices have {indices.ndim} axes, and its data {x.ndim}")
    places = along_axis(x.graph.tensor(as_indices(indices)), as_axis(axis, x.ndim))
    return x.graph.apply("put_along_axis", scattered, _combined(x, reduction), places, updates, reduction).astype(
        x.dtype
    )


def _tensor_scatter(cache: Tensor, update: Tensor, starts: Any = None, axis: int = -2, mode: str = "linear") -> Any:
    require_one_of(mode, "mode", ("linear", "circular"))
    axis = as_axis(axis, cache.ndim)
    places = along_axis(views.zeros(cache, update.shape[: axis + 1], np.dtype(np.int64)), axis)
    steps = ops.arange(update.shape[axis]) + (0 if starts is None else ops.expand_dims(starts, range(1, axis + 1)))
    places[axis] = views.broadcast_to(steps % cache.shape[axis] if mode == "circular" else steps, places[0].shape)
    return cache.graph.apply("scatter_nd", scattered, cache, places, update, "none")


def _one_hot(x: Tensor, depth: Tensor, values: Tensor, axis: int = -1, *, opset: int) -> Any:
    """Before opset 11, a negative index is out of range."""
    indices, count = x.astype(np.int64), as_size(depth.reshape(()).astype(np.int64), "depth")
    if opset < 11 or x.dtype.kind == "u":
        indices = ops.where(indices < 0, count, indices)
    return ops.one_hot(indices, count, values, axis)


def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Any:
    axis = as_axis(axis, x.ndim)
    return ops.take_along_axis(
        x[tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))], indices, axis
    )


def _hardmax(x: Tensor, *, opset: int, axis: int | None = None) -> Any:
    if opset < 13:
        axis = as_axis(1 if axis is None else axis, x.ndim)
        return _hardmax(x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:])), opset=13).reshape(x.shape)
    axis = -1 if axis is None else axis
    return ops.one_hot(x.argmax(axis), x.shape[axis], np.array([0, 1], x.dtype), axis)


def _top_k(x: Tensor, k: Any, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return ops.top_k(x, k.reshape(()) if isinstance(k, Tensor) else k, axis, bool(largest))


def _unique(x: Tensor, axis: int | None = None, sorted: int = 1) -> Any:
    values, index, inverse, counts = ops.unique(x, True, True, True, axis, sorted=bool(sorted))
    return [values, index, inverse.ravel(), counts]


def _suppress(boxes: Tensor, scores: Tensor, *given: Any, center_point_box: int = 0) -> Any:
    most, overlap, score = (None if x is None or not x.size else x.reshape(()) for x in (*given, None, None, None)[:3])
    return ops.non_max_suppression(
        boxes,
        scores,
        0 if most is None else most,
        np.float32(0) if overlap is None else overlap,
        score,
        bool(center_point_box),
    )


def _max_unpool(
    x: Tensor, indices: Tensor, shape: Any = None, *, kernel_shape: Any, strides: Any = None, pads: Any = None
) -> Any:
    rank = x.ndim - 2
    strides, pads = strides or [1] * rank, pads or [0] * 2 * rank
    own = (
        *x.shape[:2],
        *((n - 1) * strides[a] - pads[a] - pads[a + rank] + kernel_shape[a] for a, n in enumerate(x.shape[2:])),
    )
    zeros = ops.full(own if shape is None else as_sizes(shape, "output_shape"), 0, x.dtype)
    return ops.put_along_axis(zeros, indices.ravel(), x.ravel(), None)


@rounded_once
def _col_to_image(
    x: Tensor, image_shape: Any, block_shape: Any, strides: Any = None, pads: Any = None, dilations: Any = None
) -> Any:
    lengths, block = as_sizes(image_shape, "image_shape"), whole_numbers(block_shape, "block_shape")
    rank, taps = len(lengths), math.prod(block)
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank
    padded = [n + pads[a] + pads[a + rank] for a, n in enumerate(lengths)]
    counts = [(n - (block[a] - 1) * dilations[a] - 1) // strides[a] + 1 for a, n in enumerate(padded)]
    steps = ops.meshgrid(*map(ops.arange, (*block, *counts)), indexing="ij")
    places = [steps[a] * dilations[a] + steps[a + rank] * strides[a] for a in range(rank)]
    planes = x.shape[0], x.shape[1] // taps
    updates = x.reshape(*planes, *block, *counts).transpose(*range(2, 2 + 2 * rank), 0, 1)
    y = x.graph.apply("scatter_nd", scattered, ops.full((*padded, *planes), 0, x.dtype), places, updates, "add")
    return y[tuple(slice(before, before + n) for before, n in zip(pads, lengths, strict=False))].transpose(
        -2, -1, *range(rank)
    )


INDEXING: dict[str, Any] = {
    "Col2Im": _col_to_image,
    "Compress": lambda x, condition, axis=None: ops.take(x, ops.nonzero(condition)[0], axis),
    "Gather": lambda x, indices, axis=0: ops.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "Hardmax": _hardmax,
    "MaxUnpool": _max_unpool,
    "NonMaxSuppression": _suppress,
    "OneHot": _one_hot,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": _scatter_nd,
    "TensorScatter": _tensor_scatter,
    "TopK": _top_k,
    "Unique": _unique,
}
