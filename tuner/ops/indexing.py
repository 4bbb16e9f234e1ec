"""Operators that read elements by index. A negative index counts from the end."""

from typing import Any

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axis, as_size, broadcast, whole_number
from tuner.graph.operations.gathers import gather
from tuner.graph.tensor import Tensor, along
from tuner.ops.eager import Operand, as_operand, dispatch


def take(x: Any, indices: Any, axis: int | None = None) -> Any:
    """The elements at these indices along an axis, or in the flattened array.

    >>> take([[1, 2, 3], [4, 5, 6]], [2, 0, -1], axis=1).tolist()
    [[3, 1, 3], [6, 4, 6]]
    """
    x = as_operand(x, "x")
    return dispatch(
        "take", _take, {"x": x, "indices": as_indices(indices)}, None if axis is None else as_axis(axis, x.ndim)
    )


def take_along_axis(x: Any, indices: Any, axis: int | None = -1) -> Any:
    """Picks along an axis, with an index for each element of the result. The other axes broadcast.

    >>> take_along_axis([[10, 30, 20], [60, 40, 50]], [[1], [0]], axis=1).tolist()
    [[30], [60]]
    """
    x = as_operand(x, "x")
    operands = {"x": x, "indices": as_indices(indices)}
    return dispatch("take_along_axis", _take_along_axis, operands, None if axis is None else as_axis(axis, x.ndim))


def gather_nd(x: Any, indices: Any, batch_dims: int = 0) -> Any:
    """ONNX's GatherND: the last axis of `indices` holds positions on the first axes of `x`, after the batch axes.

    >>> gather_nd([[1, 2], [3, 4]], [[1, 0], [0, 1]]).tolist()
    [3, 2]
    """
    operands = {"x": as_operand(x, "x"), "indices": as_indices(indices)}
    return dispatch("gather_nd", _gather_nd, operands, whole_number(batch_dims, "batch_dims"))


def as_indices(value: Any) -> Operand:
    indices = as_operand(value, "indices")
    if isinstance(value, list | tuple) and not indices.size:
        return indices.astype(np.int64)
    if indices.dtype.kind not in "iu":
        advice = "for a mask, pass ops.argwhere(mask) to gather_nd" if indices.dtype == bool else "cast them first"
        raise ArgumentTypeError(f"indices has dtype {indices.dtype}, and must be integers; {advice}")
    return indices


def _take(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        x, axis = x.ravel(), 0
    if not indices.ndim and (indices.constant is not None or indices.number in x.graph.sizes):
        return along(x, axis, as_size(indices, "indices"))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    others = [*range(axis), *range(axis + indices.ndim, len(shape))]
    return gather(x, [views.expand_dims(indices, others)], axis, shape)


def _take_along_axis(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        x, axis = x.ravel(), 0
    if indices.ndim != x.ndim:
        raise ArgumentError(f"indices has {indices.ndim} axes and x has {x.ndim}; give both the same number")
    shape = broadcast(x.graph, x=(*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices=indices.shape)
    return gather(
        x.stretched((*shape[:axis], x.shape[axis], *shape[axis + 1 :])), [indices.stretched(shape)], axis, shape
    )


def index_depth(x: Tensor, indices: Tensor, batch: int) -> int:
    """The number of axes that each position in `indices` addresses."""

    def mismatch() -> str:
        return (
            f"indices of shape {indices.shape} do not fit x of shape {x.shape}; its last axis holds a position on "
            f"at most {max(x.ndim - batch, 0)} axes" + f", and its first {batch} must be those of x" * (batch != 0)
        )

    if not 0 <= batch < indices.ndim or (depth := int(indices.shape[-1])) > x.ndim - batch:
        raise ArgumentError(mismatch())
    for pair in zip(indices.shape[:batch], x.shape, strict=False):
        x.graph.common_length(pair, mismatch)
    return depth


def _gather_nd(x: Tensor, indices: Tensor, batch: int) -> Tensor:
    depth = index_depth(x, indices, batch)
    x = x.with_shape((*indices.shape[:batch], *x.shape[batch:]))
    trailing = x.shape[batch + depth :]
    shape = (*indices.shape[:-1], *trailing)
    if not depth:
        return views.broadcast_to(views.expand_dims(x, range(batch, indices.ndim - 1)), shape)
    return gather(x, [indices[(..., axis, *[None] * len(trailing))] for axis in range(depth)], batch, shape)
