"""Adds the nodes that reduce axes, with NumPy's result types."""

import math
from typing import Any

import numpy as np

from tuner.graph.graph import V
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axes, as_axis, as_flag, require_numbers
from tuner.graph.operations.arithmetic import cast, ufunc
from tuner.graph.spec import as_dtype
from tuner.templates.reduction.meaning import Reduce

Settings = tuple[str, tuple[int, ...] | None, np.dtype[Any] | None, bool]


def settings(kind: str, rank: int, axis: Any, dtype: Any, keepdims: object) -> Settings:
    """Checks and normalises the arguments of `reduce`."""
    if axis is not None:
        axis = (as_axis(axis, rank),) if kind.startswith("arg") else tuple(sorted(as_axes(axis, rank)))
    return (
        kind,
        axis,
        None if dtype is None else require_numbers(as_dtype(dtype), "the result"),
        as_flag(keepdims, "keepdims"),
    )


def computable(x: V) -> V:
    """Casts bool to uint8 and float16 to float32, since kernels do no arithmetic in those two dtypes."""
    return cast(x, {"bool": "uint8", "float16": "float32"}.get(require_numbers(x.dtype, "x").name, x.dtype))


def reduce(x: V, kind: Any, axes: tuple[int, ...] | None, dtype: np.dtype[Any] | None, keepdims: bool) -> V:
    over = tuple(range(x.ndim)) if axes is None else axes
    shape = tuple(1 if axis in over else n for axis, n in enumerate(x.shape) if keepdims or axis not in over)
    count, is_float = math.prod(x.shape[axis] for axis in over), require_numbers(x.dtype, "x").kind == "f"
    if kind in ("any", "all"):
        truths = cast(x, bool)
        found = extreme(truths, "max" if kind == "any" else "min", over) if count else x.literal(kind == "all")
        return views.reshape(found, shape) if count else views.broadcast_to(found, shape)
    if kind in ("sum", "mean", "prod"):
        wide = np.float64 if kind == "mean" else np.uint64 if x.dtype.kind == "u" else np.int64
        to = dtype or (x.dtype if is_float else np.dtype(wide))
        terms = cast(cast(x, to), np.int64) if to.kind == "b" else computable(cast(x, to))
        empty = views.broadcast_to(x.literal(np.array(kind == "prod", terms.dtype)), shape) if not count else None
        total = empty if empty is not None else _reduced(terms, "prod" if kind == "prod" else "sum", over)
        return views.reshape(cast(ufunc("divide", total, count) if kind == "mean" else total, to), shape)
    x.graph.require(
        count - 1, lambda: f"x of shape {x.shape} has no elements along axes {over}, so they have no {kind}"
    )
    if kind in ("max", "min"):
        return views.reshape(extreme(x, kind, over), shape)
    return views.reshape(
        _reduced(computable(views.reshape(x, (-1,)) if axes is None else x), kind, axes or (0,)), shape
    )


def deviation(
    x: V, kind: str, axes: tuple[int, ...] | None, dtype: np.dtype[Any] | None, keepdims: bool, ddof: float
) -> V:
    """The variance or the standard deviation, in two passes."""
    to = dtype or (x.dtype if require_numbers(x.dtype, "x").kind == "f" else np.dtype(np.float64))
    wide = cast(x, np.result_type(to if to.kind == "f" else np.float64, np.float32))
    centred = ufunc("subtract", wide, reduce(wide, "mean", axes, None, True))
    squares = reduce(ufunc("multiply", centred, centred), "sum", axes, None, keepdims)
    count = cast(x.literal(math.prod(n for axis, n in enumerate(x.shape) if axes is None or axis in axes)), wide.dtype)
    variance = ufunc("divide", squares, ufunc("maximum", ufunc("subtract", count, ddof), 0))
    return cast(ufunc("sqrt", variance) if kind == "std" else variance, to)


def extreme(x: V, kind: Any, axes: tuple[int, ...]) -> V:
    """A maximum or a minimum that keeps its axes. Where an open one is empty, it is the dtype's lowest or highest."""
    return cast(_reduced(computable(x), kind, axes), x.dtype)


def _reduced(x: V, kind: Any, axes: tuple[int, ...]) -> V:
    if "arg" not in kind and all(x.shape[axis] == 1 for axis in axes):
        return x
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(x.shape))
    return x.derived(Reduce(axes, kind), [x], shape, np.dtype(np.int64) if "arg" in kind else x.dtype)
