"""Changes of dtype and of shape."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.backends.ir.sizes.symbols import Size, same
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError
from tuner.graph.nodes import MAX_NODES
from tuner.graph.operations import arithmetic, views
from tuner.graph.operations.arguments import as_axes, as_axis, as_sizes, whole_number, whole_numbers
from tuner.graph.spec import as_dtype
from tuner.graph.tensor import Tensor, along
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.opening import Open


def cast(x: Any, dtype: DTypeLike) -> Any:
    """Converts with one rounding. A float that becomes an integer is truncated and saturated, and NaN is 0.

    An integer that becomes a narrower one wraps, as in NumPy.

    >>> cast([-3.7, 2.9, 1e9, float("nan")], "uint8")
    array([  0,   2, 255,   0], dtype=uint8)
    """
    return dispatch("cast", arithmetic.cast, {"x": as_operand(x, "x")}, as_dtype(dtype))


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """Reorders the axes. Without `axes` they are reversed.

    >>> transpose([[1, 2, 3], [4, 5, 6]]).tolist()
    [[1, 4], [2, 5], [3, 6]]
    """
    x = as_operand(x, "x")
    return dispatch("transpose", views.transpose, {"x": x}, None if axes is None else as_axes(axes, x.ndim))


def reshape(x: Any, shape: int | Sequence[int]) -> Any:
    """The same elements, in row-major order, in another shape. One length may be -1, for whatever is left.

    >>> reshape([1, 2, 3, 4, 5, 6], (2, -1)).tolist()
    [[1, 2, 3], [4, 5, 6]]
    """
    return dispatch(
        "reshape", views.reshape, {"x": (x := as_operand(x, "x"))}, Open(views.as_new_shape(shape, "shape", x.size))
    )


def squeeze(x: Any, axis: int | Sequence[int] | None = None) -> Any:
    """Drops these axes of length 1, or all of them. Without `axis`, an open length must not be 1.

    >>> squeeze([[[1], [2]]]).tolist()
    [1, 2]
    """
    x = as_operand(x, "x")
    return dispatch("squeeze", views.squeeze, {"x": x}, None if axis is None else as_axes(axis, x.ndim))


def expand_dims(x: Any, axis: int | Sequence[int]) -> Any:
    """Adds axes of length 1, at these places in the result.

    >>> expand_dims([1, 2], (0, -1)).tolist()
    [[[1], [2]]]
    """
    x, axes = as_operand(x, "x"), whole_numbers(axis, "axis")
    return dispatch("expand_dims", views.expand_dims, {"x": x}, as_axes(axes, x.ndim + len(axes)))


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Any:
    """Repeats along new leading axes, and along those of length 1.

    >>> broadcast_to([1, 2], (2, 2)).tolist()
    [[1, 2], [1, 2]]
    """
    return dispatch(
        "broadcast_to", _broadcast_to, {"x": (x := as_operand(x, "x"))}, _target(x.shape, as_sizes(shape, "shape"))
    )


def flip(x: Any, axis: int | Sequence[int] | None = None) -> Any:
    """Reverses these axes, or all of them.

    >>> flip([[1, 2], [3, 4]], axis=1).tolist()
    [[2, 1], [4, 3]]
    """
    x = as_operand(x, "x")
    return dispatch("flip", _flip, {"x": x}, as_axes(range(x.ndim) if axis is None else axis, x.ndim))


def split(x: Any, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Any]:
    """Cuts an axis into so many equal parts, or at these positions.

    >>> [part.tolist() for part in split([1, 2, 3, 4, 5], [1, 3])]
    [[1], [2, 3], [4, 5]]
    """
    x, cuts = as_operand(x, "x"), indices_or_sections
    axis = as_axis(axis, x.ndim)
    if cuts.ndim if isinstance(cuts, Tensor) else np.iterable(cuts):
        ends = pairwise([0, *as_sizes(cuts, "indices_or_sections"), None])
        return [
            dispatch("split", _part, {"x": x}, axis, Open(start), None if stop is None else Open(stop))
            for start, stop in ends
        ]
    if not 1 <= (sections := whole_number(cuts, "indices_or_sections")) <= MAX_NODES:
        raise ArgumentError(
            f"indices_or_sections is {sections}; pass from 1 to {MAX_NODES:,} parts, or their positions"
        )
    return [dispatch("split", _section, {"x": x}, axis, number, sections) for number in range(sections)]


def _target(own: Shape, shape: Shape) -> tuple[Open | None, ...]:
    """The lengths to broadcast to, with None for those that x has already."""
    aligned = (*[1] * len(shape), *own)[len(own) :]
    return tuple(None if same(n, m) and not same(n, 1) else Open(m) for n, m in zip(aligned, shape, strict=True))


def _broadcast_to(x: Tensor, target: tuple[Size | None, ...]) -> Tensor:
    return views.broadcast_to(
        x, tuple(x.shape[axis] if n is None else n for axis, n in enumerate(target, -len(target)))
    )


def _flip(x: Tensor, axes: Sequence[int]) -> Tensor:
    return views.index(x, [slice(None, None, -1 if axis in axes else 1) for axis in range(x.ndim)])


def _part(x: Tensor, axis: int, start: Size, stop: Size | None) -> Tensor:
    return along(x, axis, slice(start, stop))


def _section(x: Tensor, axis: int, number: int, sections: int) -> Tensor:
    length, spare = divmod(x.shape[axis], sections)
    x.graph.require(
        -spare, lambda: f"axis {axis}, of length {x.shape[axis]}, has no {sections} equal parts; pass positions"
    )
    return _part(x, axis, number * length, (number + 1) * length)
