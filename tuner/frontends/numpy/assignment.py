"""Assignment through masks and arrays of indices."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner import ops
from tuner.errors import ArgumentTypeError
from tuner.graph.operations import gathers, views, writes
from tuner.graph.tensor import Tensor
from tuner.ops.counting import positions
from tuner.ops.scattering import Reduction, scattered

COMBINING: dict[str, Reduction] = {
    "add": "add",
    "subtract": "add",
    "multiply": "mul",
    "maximum": "max",
    "minimum": "min",
}
"""The ufuncs that have `.at`."""


def assign(x: Tensor, key: Sequence[Any], value: Tensor) -> None:
    x.overwrite(x.graph.apply("assign", _assigned, x, value, key, "none"))


def combine(ufunc: str, x: Any, key: Any, value: Any) -> None:
    """As `np.add.at`: an element that is named twice gets both updates."""
    graph = next(
        each.graph for each in (x, value, *(key if isinstance(key, tuple) else [key])) if isinstance(each, Tensor)
    )
    if not isinstance(x, Tensor):
        graph.root.array_uses += 1
        raise ArgumentTypeError(f"np.{ufunc}.at cannot write traced values to an array; make it with np.zeros_like(x)")
    parts = list(map(x._as_index, key if isinstance(key, tuple) else [key]))
    if (updates := graph.tensor(value, "the value")).dtype.kind == "f" and x.dtype.kind != "f":
        raise ArgumentTypeError(f"np.{ufunc}.at cannot combine floats with {x.dtype}; cast one of them first")
    updates = updates.astype(x.dtype)
    x.overwrite(
        graph.apply("assign", _assigned, x, -updates if ufunc == "subtract" else updates, parts, COMBINING[ufunc])
    )


def _assigned(x: Tensor, value: Tensor, key: Sequence[Any], reduction: Reduction) -> Tensor:
    """Where an element is named twice, the last value wins, as in NumPy."""
    picks = [part for part in key if isinstance(part, Tensor)]
    after = key[len(picks) :]
    are_leading = all(part is Ellipsis or (isinstance(part, slice) and views.is_whole(part)) for part in after)
    if (
        len(picks) == 1
        and picks[0].dtype == bool
        and reduction == "none"
        and (chosen := _masked(x, value, key)) is not None
    ):
        return chosen
    if picks and are_leading and len(key) <= x.ndim and all(each.dtype.kind in "iu" for each in picks):
        shape = math.prod(picks[1:], start=picks[0] * 0).shape
        indices = [views.broadcast_to(each, shape) for each in picks]
        return scattered(x, indices, writes.assigned(value, (*shape, *x.shape[len(picks) :]), x.dtype), reduction)
    flat = positions(x.graph, x.size).reshape(x.shape)
    places = gathers.advanced_index(flat, key) if picks else views.index(flat, key)
    return scattered(x.ravel(), [places], writes.assigned(value, places.shape, x.dtype), reduction).reshape(x.shape)


def _masked(x: Tensor, value: Tensor, key: Sequence[Any]) -> Tensor | None:
    """`x[mask] = value` as a `where`, if the value is the same for all that the mask picks."""
    axis = next(n for n, part in enumerate(key) if isinstance(part, Tensor))
    mask, others = key[axis], [*key[:axis], *key[axis + 1 :]]
    if not all(isinstance(part, slice) and views.is_whole(part) for part in others):
        return None
    trailing = x.ndim - axis - mask.ndim
    if trailing < len(others) - axis or value.ndim > trailing or mask.shape != x.shape[axis : axis + mask.ndim]:
        return None
    new = writes.assigned(value, x.shape, x.dtype)
    result: Tensor = ops.where(mask[(..., *[np.newaxis] * trailing)], new, x)
    return result
