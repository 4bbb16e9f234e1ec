"""Adds matrix products, with NumPy's rules for shapes and types."""

import math
from typing import Any

import numpy as np

from tuner.errors import ArgumentError
from tuner.graph.graph import V
from tuner.graph.operations import reductions, views
from tuner.graph.operations.arguments import broadcast
from tuner.graph.operations.arithmetic import cast, promoted, ufunc
from tuner.templates.contraction.meaning import Matmul


def factors(x: V, y: V) -> tuple[V, V, np.dtype[Any]]:
    """Both operands in the result's dtype, and the accumulator dtype in which their products are summed."""
    x, y = promoted([x, y])
    return x, y, x.dtype if x.dtype.itemsize >= 4 else np.dtype(np.float32 if x.dtype.kind == "f" else np.int32)


def matmul(x: V, y: V) -> V:
    shapes = x.shape, y.shape

    def mismatch() -> str:
        return (
            f"shapes {shapes[0]} and {shapes[1]} cannot be multiplied; the last axis of the first must be as long "
            "as the second's axis before its last, or its only axis"
        )

    if not all(shapes):
        raise ArgumentError(mismatch())
    depth = x.graph.common_length([shapes[1][-2:][0], shapes[0][-1]], mismatch)
    x, y = x.with_shape((*x.shape[:-1], depth)), y.with_shape((*y.shape[:-2], depth, *y.shape[-1:] * (y.ndim > 1)))
    batch = broadcast(x.graph, **{"x's batch": shapes[0][:-2], "y's batch": shapes[1][:-2]})
    shape = (*batch, *shapes[0][-2:-1], *shapes[1][-1:] * (len(shapes[1]) > 1))
    a, b, accumulator = factors(x, y)
    if 0 in a.shape or 0 in b.shape:
        return views.zeros(a, shape, a.dtype)
    a, b = views.expand_dims(a, [0] * (a.ndim == 1)), views.expand_dims(b, [1] * (b.ndim == 1))
    product = _product(views.broadcast_to(a, (*batch, *a.shape[-2:])), b, accumulator)
    return cast(views.reshape(product, shape), a.dtype)


def _product(a: V, b: V, accumulator: np.dtype[Any]) -> V:
    depth, columns = b.shape[-2:]
    if columns == 1:  # no element of `a` is used twice
        row = views.reshape(cast(b, accumulator), (*b.shape[:-2], 1, depth))
        return reductions.reduce(ufunc("multiply", cast(a, accumulator), row), "sum", (a.ndim - 1,), accumulator, True)
    if math.prod(b.shape[:-2]) == 1:
        b = views.reshape(b, (depth, columns))
    else:
        b = views.broadcast_to(b, (*a.shape[:-2], depth, columns))
    return a.derived(Matmul(accumulator.name), [a, b], (*a.shape[:-1], columns), accumulator)
