"""TensorFlow's operators on sparse tensors, whose `indices` hold a row of coordinates for each value."""

import math
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.functions import is_equal
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_sizes, require_numbers
from tuner.graph.operations.gathers import true_positions
from tuner.graph.spec import is_python_number, number_as
from tuner.graph.tensor import Tensor
from tuner.ops.eager import Operand, as_operand, dispatch
from tuner.ops.indexing import as_indices
from tuner.ops.opening import Open
from tuner.ops.ordering import argsort
from tuner.ops.rearranging import checked, unravelled
from tuner.ops.scattering import scattered


def sparse_to_dense(indices: Any, shape: Any, values: Any, default_value: Any = 0) -> Any:
    """The dense array. `values` may be one for all, and a vector of `indices` is for one axis. The last repeat wins.

    >>> sparse_to_dense([[0, 1], [1, 0]], (2, 2), [5, 7], -1).tolist()
    [[-1, 5], [7, -1]]
    """
    return dispatch(
        "sparse_to_dense", _to_dense, _operands(indices, values, default_value), Open(as_sizes(shape, "shape"))
    )


def sparse_fill_empty_rows(indices: Any, values: Any, shape: Any, default_value: Any = 0) -> Any:
    """Gives each empty row a value at its start. Returns the indices and values by row, and which rows were empty.

    >>> [part.tolist() for part in sparse_fill_empty_rows([[2, 1], [0, 3]], [5, 7], (3, 4), -1)]
    [[[0, 3], [1, 0], [2, 1]], [7, -1, 5], [False, True, False]]
    """
    operands = _operands(indices, values, default_value)
    return dispatch("sparse_fill_empty_rows", _fill_empty_rows, operands, Open(as_sizes(shape, "shape")))


def sparse_reshape(indices: Any, shape: Any, new_shape: Any) -> Any:
    """The indices of the same elements in a new shape, and that shape. One of its lengths may be -1.

    >>> [part.tolist() for part in sparse_reshape([[0, 2], [1, 0]], (2, 3), (3, -1))]
    [[[1, 0], [1, 1]], [3, 2]]
    """
    before = as_sizes(shape, "shape")
    after = views.as_new_shape(new_shape, "new_shape", math.prod(before))
    return dispatch("sparse_reshape", _reshape, {"indices": as_indices(indices)}, Open(before), Open(after))


def _operands(indices: Any, values: Any, default: Any) -> dict[str, Operand]:
    values = as_operand(values, "values")
    if is_python_number(default):
        default = number_as(default, np.result_type(require_numbers(values.dtype, "values"), default), "default_value")
    return {"indices": as_indices(indices), "values": values, "default_value": as_operand(default, "default_value")}


def _columns(indices: Tensor, shape: Shape) -> list[Tensor]:
    if indices.ndim < 2 and len(shape) == 1:
        return [indices.ravel()]
    if indices.ndim != 2 or not shape or int(indices.shape[1]) != len(shape):
        raise ArgumentError(f"indices has shape {indices.shape}; for shape {shape} pass (count, {len(shape)})")
    return [indices[:, axis] for axis in range(len(shape))]


def _to_dense(indices: Tensor, values: Tensor, default: Tensor, shape: Shape) -> Tensor:
    dense = views.broadcast_to(default.reshape(()).astype(np.result_type(values.dtype, default.dtype)), shape)
    return scattered(dense, _columns(indices, shape), values, "none")


def _fill_empty_rows(indices: Tensor, values: Tensor, default: Tensor, shape: Shape) -> tuple[Tensor, ...]:
    graph, columns = indices.graph, [checked(x, n) for x, n in zip(_columns(indices, shape), shape, strict=True)]
    is_empty = scattered(views.broadcast_to(graph.tensor(True), shape[:1]), columns[:1], graph.tensor(False), "none")
    rows = true_positions(is_empty, True)[0]
    added = [rows, *[views.zeros(rows, rows.shape, rows.dtype)] * (len(shape) - 1)]
    joined = [views.joined(pair, 0) for pair in zip(columns, added, strict=True)]
    dtype, order = np.result_type(values.dtype, default.dtype), argsort(joined[0])
    parts = [
        views.broadcast_to(x.astype(dtype), like.shape)
        for x, like in ((values, columns[0]), (default.reshape(()), rows))
    ]
    return views.stack(*joined, 1)[order], views.joined(parts, 0)[order], is_empty


def _reshape(indices: Tensor, before: Shape, after: Shape) -> tuple[Tensor, ...]:
    size, others = math.prod(before), math.prod(n for n in after if n != -1)
    shape = tuple(size // (others or 1) if n == -1 else n for n in after)
    for margin in (1 - after.count(-1), len(after) - 1, *before, *shape, is_equal(math.prod(shape), size) - 1):
        indices.graph.require(margin, lambda: f"shape {before} has {size} elements, which do not make shape {after}")
    flat: Any = 0
    for column, length in zip(_columns(indices, before), before, strict=True):
        flat = checked(column, length) + flat * length
    return views.stack(*unravelled(flat, shape), 1), indices.graph.lengths(shape)
