"""Operators that read or write elements by index. A negative index counts from the end."""

import math
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from tuner.backends.ir.sizes.functions import either
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError, IndexRangeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axis, as_size, broadcast, require_numbers, require_one_of, whole_number
from tuner.graph.tensor import Tensor, along
from tuner.ops.eager import Operand, as_operand, dispatch
from tuner.templates.operators.indexed import Gather
from tuner.templates.scatter.meaning import Reduction, Scatter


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


def scatter_nd(x: Any, indices: Any, updates: Any, reduction: Reduction = "none") -> Any:
    """ONNX's ScatterND: a copy of `x` with `updates` at the places that `gather_nd` would read.

    `reduction` is "none", "add", "mul", "max" or "min". Updates apply in order, so with "none" the last one wins.
    They broadcast, and are cast to the dtype of `x`.

    >>> scatter_nd([0, 0, 0], [[2], [0], [2]], [1, 2, 3], reduction="add").tolist()
    [2, 0, 4]
    """
    require_one_of(reduction, "reduction", get_args(Reduction))
    operands = {"x": as_operand(x, "x"), "indices": as_indices(indices), "updates": as_operand(updates, "updates")}
    return dispatch("scatter_nd", _scatter_nd, operands, reduction)


def as_indices(value: Any) -> Operand:
    indices = as_operand(value, "indices")
    if isinstance(value, list | tuple) and not indices.size:
        return indices.astype(np.int64)
    if indices.dtype.kind not in "iu":
        advice = "for a mask, pass ops.argwhere(mask) to gather_nd" if indices.dtype == bool else "cast them first"
        raise ArgumentTypeError(f"indices has dtype {indices.dtype}, and must be integers; {advice}")
    return indices


def _check_range(indices: Sequence[Tensor], lengths: Shape) -> None:
    """Checks the indices that are known while tracing. Kernels check the others."""
    for index, length in zip(indices, lengths, strict=True):
        values, graph = index.constant, index.graph
        if (
            isinstance(length, int)
            and values is not None
            and (outside := (values < -length) | (values >= length)).any()
        ):
            raise IndexRangeError.of(int(values[outside][0]), length)
        margin = either(index.size, length - 1, 0)
        graph.require(margin, lambda: "an axis of length 0 has no element for an index to pick", is_index=True)


def _gather(x: Tensor, indices: Sequence[Tensor], axis: int, shape: Shape) -> Tensor:
    _check_range(indices, x.shape[axis : axis + len(indices)])
    return x.graph.add(Gather(axis), [x, *indices], shape, require_numbers(x.dtype, "x"))


def _take(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        x, axis = x.ravel(), 0
    if not indices.ndim and (indices.constant is not None or indices.number in x.graph.sizes):
        return along(x, axis, as_size(indices, "indices"))
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    others = [*range(axis), *range(axis + indices.ndim, len(shape))]
    return _gather(x, [views.expand_dims(indices, others)], axis, shape)


def _take_along_axis(x: Tensor, indices: Tensor, axis: int | None) -> Tensor:
    if axis is None:
        x, axis = x.ravel(), 0
    if indices.ndim != x.ndim:
        raise ArgumentError(f"indices has {indices.ndim} axes and x has {x.ndim}; give both the same number")
    shape = broadcast(x.graph, x=(*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices=indices.shape)
    return _gather(
        x.stretched((*shape[:axis], x.shape[axis], *shape[axis + 1 :])), [indices.stretched(shape)], axis, shape
    )


def _depth(x: Tensor, indices: Tensor, batch: int) -> int:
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
    depth = _depth(x, indices, batch)
    x = x.with_shape((*indices.shape[:batch], *x.shape[batch:]))
    trailing = x.shape[batch + depth :]
    shape = (*indices.shape[:-1], *trailing)
    if not depth:
        return views.broadcast_to(views.expand_dims(x, range(batch, indices.ndim - 1)), shape)
    return _gather(x, [indices[(..., axis, *[None] * len(trailing))] for axis in range(depth)], batch, shape)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    depth, count = _depth(x, indices, 0), math.prod(indices.shape[:-1])
    wanted = (*indices.shape[:-1], *x.shape[depth:])
    try:
        updates = views.broadcast_to(updates.astype(require_numbers(x.dtype, "x")), wanted)
    except ArgumentError:
        raise ArgumentError(f"updates has shape {updates.shape}; for these indices pass shape {wanted}") from None
    if not depth:
        return _scatter_nd(x[None], x.graph.tensor(np.zeros((*indices.shape[:-1], 1), np.int64)), updates, reduction)[0]
    columns = [indices[..., axis].ravel() for axis in range(depth)]
    _check_range(columns, x.shape[:depth])
    if not updates.size:
        return x
    return x.graph.add(
        Scatter(reduction), [x, updates.reshape(count, math.prod(x.shape[depth:])), *columns], x.shape, x.dtype
    )
