"""Changes of dtype and of layout."""

from collections.abc import Sequence
from typing import Any

from numpy.typing import DTypeLike

from tuner.graph.spec import as_dtype
from tuner.graph.tensor import Tensor, as_axes
from tuner.ops.dispatch import as_operand, dispatch


def cast(x: Any, dtype: DTypeLike) -> Any:
    """Converts with one rounding. A float that becomes an integer is truncated and saturated, and NaN is 0.

    >>> cast([-3.7, 2.9, 1e9, float("nan")], "uint8")
    array([  0,   2, 255,   0], dtype=uint8)
    """
    return dispatch(Tensor.astype, {"x": as_operand(x, "x")}, as_dtype(dtype))


def transpose(x: Any, axes: Sequence[int] | None = None) -> Any:
    """Reorders the axes, into a new contiguous array. Without `axes` they are reversed.

    >>> transpose([[1, 2, 3], [4, 5, 6]]).tolist()
    [[1, 4], [2, 5], [3, 6]]
    """
    x = as_operand(x, "x")
    return dispatch(Tensor.transpose, {"x": x}, None if axes is None else as_axes(axes, x.ndim))
