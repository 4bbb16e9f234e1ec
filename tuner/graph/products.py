"""Adds matrix products, with NumPy's rules for shapes and types."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from tuner.errors import ArgumentError
from tuner.graph import reductions, views
from tuner.graph.arguments import broadcast
from tuner.graph.arithmetic import promoted
from tuner.templates.contraction.meaning import Matmul
from tuner.templates.contraction.packing import pack

if TYPE_CHECKING:
    from tuner.graph.tensor import Tensor


def factors(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, np.dtype[Any]]:
    """Both in the dtype that their products are summed in, and the dtype of the result."""
    x, y = promoted(x.graph, [x, y])
    working = x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.float32 if x.dtype.kind == "f" else np.int32)
    return x.astype(working), y.astype(working), x.dtype


def matmul(x: Tensor, y: Tensor) -> Tensor:
    shapes = x.shape, y.shape
    if not all(shapes) or shapes[0][-1] != shapes[1][-2:][0]:
        raise ArgumentError(
            f"shapes {shapes[0]} and {shapes[1]} cannot be multiplied; the last axis of the first must be as long "
            "as the second's axis before its last, or its only axis"
        )
    batch = broadcast(**{"x's batch": shapes[0][:-2], "y's batch": shapes[1][:-2]})
    shape = (*batch, *shapes[0][-2:-1], *shapes[1][-1:] * (len(shapes[1]) > 1))
    a, b, dtype = factors(x, y)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    if not (a.size and b.size):
        return views.zeros(a, shape, dtype)
    return _product(views.broadcast_to(a, (*batch, *a.shape[-2:])), b).reshape(shape).astype(dtype)


def _product(a: Tensor, b: Tensor) -> Tensor:
    depth, columns = b.shape[-2:]
    if columns == 1:  # no element of `a` is used twice
        return reductions.reduce(a * b.reshape(*b.shape[:-2], 1, depth), "sum", (a.ndim - 1,), a.dtype, True)
    packed = 0
    if b.size != depth * columns:
        b = views.broadcast_to(b, (*a.shape[:-2], depth, columns))
    elif (weights := b.constant) is None:
        b = b.reshape(depth, columns)
    else:
        b, packed = a.graph.adopt(pack(weights.reshape(1, depth, columns))), columns
    return a.graph.add(Matmul(packed), [a, b], (*a.shape[:-1], columns), a.dtype)
