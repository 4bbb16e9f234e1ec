"""Operators that write elements by index. Each returns a new array, and a negative index counts from the end."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from tuner.backends.ir.sizes.functions import is_equal
from tuner.backends.ir.sizes.symbols import Size
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axis, as_size, broadcast, require_numbers, require_one_of
from tuner.graph.operations.gathers import check_range
from tuner.graph.tensor import Tensor
from tuner.ops.counting import positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.indexing import as_indices, index_depth
from tuner.ops.opening import Open
from tuner.ops.selecting import where
from tuner.templates.scatter.meaning import Scatter

Reduction = Literal["none", "add", "mul", "max", "min", "mean"]


def scatter_nd(x: Any, indices: Any, updates: Any, reduction: Reduction = "none") -> Any:
    """ONNX's ScatterND: a copy of `x` with `updates` at the places that `gather_nd` would read.

    `reduction` is "none", "add", "mul", "max", "min" or "mean". Updates apply in order, so with "none" the last one
    wins. The others combine them with the element of `x`, and a mean of integers is rounded down. Updates broadcast,
    and are cast to the dtype of `x`.

    >>> scatter_nd([0, 0, 0], [[2], [0], [2]], [1, 2, 3], reduction="add").tolist()
    [2, 0, 4]
    """
    require_one_of(reduction, "reduction", get_args(Reduction))
    operands = {"x": as_operand(x, "x"), "indices": as_indices(indices), "updates": as_operand(updates, "updates")}
    return dispatch("scatter_nd", _scatter_nd, operands, reduction)


def put_along_axis(x: Any, indices: Any, values: Any, axis: int | None, reduction: Reduction = "none") -> Any:
    """A copy of `x` with `values` at the places that `take_along_axis` would read. Unlike NumPy's, it leaves `x` alone.

    `reduction` is as in `scatter_nd`.

    >>> put_along_axis([[10, 30, 20], [60, 40, 50]], [[1], [0]], 0, axis=1).tolist()
    [[10, 0, 20], [0, 40, 50]]
    """
    require_one_of(reduction, "reduction", get_args(Reduction))
    operands = {"x": (x := as_operand(x, "x")), "indices": as_indices(indices), "values": as_operand(values, "values")}
    return dispatch(
        "put_along_axis", _put_along_axis, operands, None if axis is None else as_axis(axis, x.ndim), reduction
    )


def segment_sum(x: Any, segment_ids: Any, num_segments: Any = None) -> Any:
    """For each segment, the sum of the rows of `x` that have its number. They are added in order, and need no sorting.

    As in TensorFlow, a row whose number is negative is dropped. Without `num_segments`, the greatest number decides.

    >>> segment_sum([1, 2, 3, 4], [2, 0, 2, -1]).tolist()
    [2, 0, 4]
    """
    operands = {"x": as_operand(x, "x"), "segment_ids": as_indices(segment_ids)}
    count = None if num_segments is None else Open(as_size(num_segments, "num_segments"))
    return dispatch("segment_sum", _segment_sum, operands, count)


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Any:
    """How often each number from 0 occurs in a vector, or the sum of its `weights`, in float64.

    >>> bincount([1, 3, 1]).tolist(), bincount([1, 1], [0.5, 2], minlength=3).tolist()
    ([0, 2, 0, 1], [0.0, 2.5, 0.0])
    """
    operands = {
        "x": flags if (flags := as_operand(x, "x")).dtype == bool else as_indices(x),
        "weights": 1 if weights is None else as_operand(weights, "weights"),
    }
    return dispatch("bincount", _bincount, operands, Open(as_size(minlength, "minlength")))


def scattered(x: Tensor, indices: list[Tensor], updates: Tensor, reduction: Reduction) -> Tensor:
    """`indices` has one for each leading axis of `x`, all of one shape. The updates broadcast to what those pick."""
    wanted = (*indices[0].shape, *x.shape[len(indices) :])
    try:
        updates = views.broadcast_to(updates.astype(require_numbers(x.dtype, "x")), wanted)
    except ArgumentError:
        raise ArgumentError(f"updates has shape {updates.shape}; for these indices pass shape {wanted}") from None
    columns = [index.ravel() for index in indices]
    check_range(columns, x.shape[: len(indices)])
    if not updates.size:
        return x
    if reduction == "mean":
        return _mean(x, indices, updates)
    rows = updates.reshape(columns[0].size, math.prod(x.shape[len(indices) :]))
    return x.graph.add(Scatter(reduction), [x, rows, *columns], x.shape, x.dtype)


def _mean(x: Tensor, indices: list[Tensor], updates: Tensor) -> Tensor:
    if x.dtype == bool:
        raise ArgumentTypeError("x has dtype bool, which has no mean; cast it first")
    wide = np.promote_types(x.dtype, {"f": np.float32, "i": np.int64, "u": np.uint64}[x.dtype.kind])
    one = x.graph.tensor(np.ones((), wide))
    count = scattered(views.broadcast_to(one, x.shape), indices, one, "add")
    if wide.kind == "f":
        return (scattered(x.astype(wide), indices, updates, "add") / count).astype(x.dtype)
    # Quotients and remainders are summed apart, so that nothing overflows.
    own = count[tuple(indices)]
    parts: list[Callable[[Tensor, Tensor], Tensor]] = [Tensor.__floordiv__, Tensor.__mod__]
    quotients, remainders = (scattered(part(x, count), indices, part(updates, own), "add") for part in parts)
    return (quotients + remainders // count).astype(x.dtype)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: Reduction) -> Tensor:
    if depth := index_depth(x, indices, 0):
        return scattered(x, [indices[..., axis] for axis in range(depth)], updates, reduction)
    return scattered(x[None], [views.zeros(x, indices.shape[:-1], np.dtype(np.int64))], updates, reduction)[0]


def along_axis(indices: Tensor, axis: int) -> list[Tensor]:
    """An index for each axis: the given ones for `axis`, and each element's own position for the others."""
    own = (
        views.expand_dims(positions(indices.graph, n), range(1, indices.ndim - a)) for a, n in enumerate(indices.shape)
    )
    return [indices if a == axis else views.broadcast_to(each, indices.shape) for a, each in enumerate(own)]


def _put_along_axis(x: Tensor, indices: Tensor, values: Tensor, axis: int | None, reduction: Reduction) -> Tensor:
    if axis is None:
        return _put_along_axis(x.ravel(), indices, values, 0, reduction).reshape(x.shape)
    if indices.ndim != x.ndim:
        raise ArgumentError(f"indices has {indices.ndim} axes and x has {x.ndim}; give both the same number")
    shape = broadcast(x.graph, x=(*x.shape[:axis], 1, *x.shape[axis + 1 :]), indices=indices.shape)
    places = along_axis(views.broadcast_to(indices, shape), axis)
    return scattered(
        x,
        [
            each if a == axis or n == shape[a] else each % n
            for a, (each, n) in enumerate(zip(places, x.shape, strict=True))
        ],
        values,
        reduction,
    )


def greatest_of(x: Tensor, lowest: Any) -> Tensor:
    """The greatest of some integers and `lowest`, as an int64."""
    return views.joined([x.astype(np.int64).ravel(), x.graph.tensor(lowest).astype(np.int64)[None]], 0).max()


def _segment_sum(x: Tensor, ids: Tensor, count: Size | None) -> Tensor:
    mismatch = partial("segment_ids has shape {}; pass one for each row of {}".format, ids.shape, x.shape)
    x.graph.require(x.ndim - ids.ndim, mismatch)
    ids = ids.with_shape(tuple(x.graph.common_length(pair, mismatch) for pair in zip(x.shape, ids.shape, strict=False)))
    if count is None:
        count = as_size(greatest_of(ids, -1) + 1, "the number of segments")
    x.graph.require(count, lambda: f"num_segments is {count}; pass 0 or more")
    terms = x.astype(np.float32) if x.dtype == np.float16 else x
    zeros = views.zeros(x, (count, *x.shape[ids.ndim :]), terms.dtype)
    # A dropped row adds 0 to the first segment. If there is none, it gets a spare one, which no other row can reach.
    kept = where(views.expand_dims(ids >= 0, range(ids.ndim, x.ndim)), terms, np.zeros((), terms.dtype))
    spare = views.zeros(x, (is_equal(count, 0), *zeros.shape[1:]), terms.dtype)
    return scattered(
        views.joined([zeros, spare], 0), [where(ids >= 0, ids.astype(np.int64) + spare.shape[0], 0)], kept, "add"
    )[:count].astype(x.dtype)


def _bincount(x: Tensor, weights: Any, least: Size) -> Tensor:
    if x.ndim != 1 or (isinstance(weights, Tensor) and weights.ndim != 1):
        raise ArgumentError(f"x has shape {x.shape}; pass a vector, and a vector of weights if any")
    x.graph.require(least, lambda: f"minlength is {least}; pass 0 or more")
    x, terms = (
        x.astype(np.int64),
        weights.astype(np.float64) if isinstance(weights, Tensor) else x.graph.tensor(np.int64(1)),
    )
    x.graph.common_length(
        [*x.shape, *terms.shape], lambda: f"x has shape {x.shape} and weights {terms.shape}; pass one shape"
    )
    lowest = ~greatest_of(~x, -1)
    length = as_size(where(lowest < 0, lowest, greatest_of(x, least - 1) + 1), "x")
    return scattered(views.zeros(x, (length,), terms.dtype), [x], terms, "add")
