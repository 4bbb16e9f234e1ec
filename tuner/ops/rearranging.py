"""Operators that rearrange elements by their positions, or give those positions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.backends.ir.sizes.symbols import Size, greatest, least
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import (
    as_axes,
    as_axis,
    as_flag,
    as_integers,
    as_size,
    as_sizes,
    require_one_of,
    whole_number,
    whole_numbers,
)
from tuner.graph.spec import as_dtype
from tuner.graph.tensor import Tensor, along
from tuner.ops.counting import positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.indexing import as_indices, take, take_along_axis
from tuner.ops.opening import Open
from tuner.ops.scattering import greatest_of
from tuner.ops.selecting import where
from tuner.templates.operators.views import Slice


def roll(x: Any, shift: Any, axis: int | Sequence[int] | None = None) -> Any:
    """Shifts elements along axes, or in the flattened array. Those that leave one end come in at the other.

    >>> roll([1, 2, 3, 4], 1).tolist(), roll([[1, 2], [3, 4]], (1, -1), (0, 1)).tolist()
    ([4, 1, 2, 3], [[4, 3], [2, 1]])
    """
    x, shifts = as_operand(x, "x"), as_integers(shift, "shift")
    axes = [None] if axis is None else [as_axis(each, x.ndim) for each in whole_numbers(axis, "axis")]
    if 1 not in (len(shifts), len(axes)) and len(shifts) != len(axes):
        raise ArgumentError(
            f"shift has {len(shifts)} entries and axis {len(axes)}; pass one shift, or one for each axis"
        )
    count = len(shifts) if len(axes) == 1 else len(axes)
    for own, by in list(zip(axes * count, shifts * count, strict=False))[:count] or [(None, 0)]:
        if isinstance(by, Tensor):
            x = dispatch("roll", _roll, {"x": x, "shift": by}, own)
        else:
            length = x.size if own is None else x.shape[own]
            x = dispatch("roll", _roll, {"x": x}, Open(by % max(length, 1) if isinstance(length, int) else by), own)
    return x


def meshgrid(*arrays: Any, indexing: str = "xy", sparse: bool = False) -> tuple[Any, ...]:
    """Coordinate arrays from coordinate vectors. With "xy" the first two axes are exchanged, and with "ij" not.

    >>> [part.tolist() for part in meshgrid([1, 2, 3], [8, 9])]
    [[[1, 2, 3], [1, 2, 3]], [[8, 8, 8], [9, 9, 9]]]
    """
    require_one_of(indexing, "indexing", ("xy", "ij"))
    parts = {f"array {number}": as_operand(x, f"array {number}") for number, x in enumerate(arrays)}
    settings = indexing == "xy" and len(parts) > 1, as_flag(sparse, "sparse")
    return dispatch("meshgrid", _meshgrid, parts, *settings) if parts else ()


def sliding_window_view(x: Any, window_shape: Any, axis: int | Sequence[int] | None = None) -> Any:
    """Every window along these axes, or along all. The windows' own axes come last. When traced, it takes no memory.

    >>> sliding_window_view([1, 2, 3, 4], 3).tolist()
    [[1, 2, 3], [2, 3, 4]]
    """
    x, window = as_operand(x, "x"), as_sizes(window_shape, "window_shape")
    axes = tuple(range(x.ndim) if axis is None else (as_axis(each, x.ndim) for each in whole_numbers(axis, "axis")))
    if len(window) != len(axes):
        raise ArgumentError(f"window_shape is {window}; pass a length for each of the axes {axes}")
    return dispatch("sliding_window_view", windows, {"x": x}, window, axes, (1,) * len(axes))


def unravel_index(indices: Any, shape: Any, order: str = "C") -> Any:
    """The coordinates of flat positions in an array of this shape, as a tuple with an entry for each axis.

    >>> [part.tolist() for part in unravel_index([1, 5], (2, 3))]
    [[0, 1], [1, 2]]
    """
    require_one_of(order, "order", ("C", "F"))
    if not (lengths := as_sizes(shape, "shape")):
        raise ArgumentError("shape is (); pass at least one length")
    return dispatch(
        "unravel_index", _unravel, {"indices": as_indices(indices)}, Open(lengths), 1 if order == "C" else -1
    )


def diagonal(x: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    """The diagonal of two axes, as a new last axis. A positive `offset` is above the main diagonal.

    >>> diagonal([[1, 2, 3], [4, 5, 6]], 1).tolist()
    [2, 6]
    """
    x = as_operand(x, "x")
    return dispatch("diagonal", diagonal_of, {"x": x}, whole_number(offset, "offset"), as_axes((axis1, axis2), x.ndim))


def fill_diagonal(x: Any, values: Any, offset: int = 0, axis1: int = -2, axis2: int = -1) -> Any:
    """A copy of `x` with `values` where `diagonal` would read. They broadcast. Unlike NumPy's, it leaves `x` alone.

    By default it fills each matrix of a stack.

    >>> fill_diagonal([[1, 2, 3], [4, 5, 6]], [0, -1]).tolist()
    [[0, 2, 3], [4, -1, 6]]
    """
    operands = {"x": (x := as_operand(x, "x")), "values": as_operand(values, "values")}
    settings = whole_number(offset, "offset"), as_axes((axis1, axis2), x.ndim)
    return dispatch("fill_diagonal", _fill_diagonal, operands, *settings)


def sequence_mask(lengths: Any, maxlen: Any = None, dtype: DTypeLike = "bool") -> Any:
    """A new last axis that is true up to each length. Without `maxlen`, it is as long as the greatest of them.

    >>> sequence_mask([1, 3], dtype="uint8").tolist()
    [[1, 0, 0], [1, 1, 1]]
    """
    width = None if maxlen is None else Open(as_size(maxlen, "maxlen"))
    return dispatch("sequence_mask", _sequence_mask, {"lengths": as_indices(lengths)}, width, as_dtype(dtype))


def reverse_sequence(x: Any, sequence_lens: Any, batch_axis: int = 1, time_axis: int = 0) -> Any:
    """ONNX's ReverseSequence: reverses the first `sequence_lens[n]` steps of sequence n, and keeps the others.

    >>> reverse_sequence([[1, 2, 3], [4, 5, 6]], [2, 3], batch_axis=0, time_axis=1).tolist()
    [[2, 1, 3], [6, 5, 4]]
    """
    operands = {"x": (x := as_operand(x, "x")), "sequence_lens": as_indices(sequence_lens)}
    return dispatch("reverse_sequence", _reverse_sequence, operands, *as_axes((batch_axis, time_axis), x.ndim))


def checked(indices: Tensor, length: Size) -> Tensor:
    """The indices as int64 positions from 0. One that is out of range is an error."""
    return positions(indices.graph, length)[indices]


def unravelled(flat: Tensor, shape: Shape) -> list[Tensor]:
    return [flat // math.prod(shape[axis + 1 :]) % n for axis, n in enumerate(shape)]


def windows(x: Tensor, window: Shape, axes: Sequence[int], steps: Sequence[int]) -> Tensor:
    lengths, given, sources = list(x.shape), x.shape, [(axis, 1) for axis in range(x.ndim)]
    for axis, length, step in zip(axes, window, steps, strict=True):
        for margin in (length, lengths[axis] - length):
            x.graph.require(margin, lambda: f"a window of {window} does not fit in axes {axes} of shape {given}")
        lengths[axis], sources[axis] = (lengths[axis] - length) // step + 1, (axis, step)
    shape = (*lengths, *window)
    return views.view(x, Slice((*sources, *((axis, 1) for axis in axes)), (0,) * x.ndim, shape), shape)


def diagonal_of(x: Tensor, offset: int, axes: tuple[int, ...]) -> Tensor:
    x = x.transpose(*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    steps = positions(x.graph, _diagonal_length(x, offset))
    return x[..., steps + max(-offset, 0), steps + max(offset, 0)]


def _diagonal_length(x: Tensor, offset: int) -> Size:
    return greatest(least(x.shape[-2] + min(offset, 0), x.shape[-1] - max(offset, 0)), 0)


def _fill_diagonal(x: Tensor, values: Tensor, offset: int, axes: tuple[int, ...]) -> Tensor:
    order = (*(axis for axis in range(x.ndim) if axis not in axes), *axes)
    x, graph = x.transpose(order), x.graph
    values = views.broadcast_to(values.astype(x.dtype), (*x.shape[:-2], _diagonal_length(x, offset)))
    rows, columns = positions(graph, x.shape[-2])[:, None], positions(graph, x.shape[-1])
    # A value for each row: those that the diagonal misses get zeros, which are never chosen.
    before = least(max(-offset, 0), x.shape[-2])
    ends = [views.zeros(x, (*x.shape[:-2], n), x.dtype) for n in (before, x.shape[-2] - before - values.shape[-1])]
    filled: Tensor = where(columns - rows == offset, views.joined([ends[0], values, ends[1]], x.ndim - 2)[..., None], x)
    return filled.transpose([order.index(axis) for axis in range(x.ndim)])


def _roll(x: Tensor, shift: Any, axis: int | None) -> Tensor:
    if axis is None:
        return _roll(x.ravel(), shift, 0).reshape(x.shape)
    length = x.shape[axis]
    if isinstance(shift, Tensor):
        result: Tensor = take(x, (positions(x.graph, length) - shift % length) % length, axis)
        return result
    cut = length - shift % greatest(length, 1)
    return views.joined([along(x, axis, slice(cut, None)), along(x, axis, slice(cut))], axis).with_shape(x.shape)


def _meshgrid(*given: Any) -> tuple[Tensor, ...]:
    *vectors, exchanges, sparse = given
    axes = [1, 0, *range(2, len(vectors))] if exchanges else list(range(len(vectors)))
    shape = tuple(vectors[axis].size for axis in axes)
    parts = (
        x.reshape([n if axis == own else 1 for axis, n in enumerate(shape)])
        for x, own in zip(vectors, axes, strict=True)
    )
    return tuple(part if sparse else views.broadcast_to(part, shape) for part in parts)


def _unravel(indices: Tensor, shape: Shape, direction: int) -> tuple[Tensor, ...]:
    for length in shape:
        indices.graph.require(length, lambda: f"shape {shape} has a negative length")
    return tuple(unravelled(checked(indices, math.prod(shape)), shape[::direction])[::direction])


def _sequence_mask(lengths: Tensor, width: Size | None, dtype: np.dtype[Any]) -> Tensor:
    width = as_size(greatest_of(lengths, 0), "the greatest length") if width is None else width
    lengths.graph.require(width, lambda: f"maxlen is {width}; pass 0 or more")
    return (positions(lengths.graph, width) < lengths[..., None]).astype(dtype)


def _reverse_sequence(x: Tensor, lengths: Tensor, batch: int, time: int) -> Tensor:
    def mismatch() -> str:
        return f"sequence_lens has shape {lengths.shape}; pass ({x.shape[batch]},), a length for each sequence"

    x.graph.require(-abs(lengths.ndim - 1), mismatch)
    x.graph.common_length([x.shape[batch], lengths.shape[0]], mismatch)
    ends = views.expand_dims(
        lengths.with_shape(x.shape[batch : batch + 1]).astype(np.int64), [a for a in range(x.ndim) if a != batch]
    )
    steps = views.expand_dims(positions(x.graph, x.shape[time]), [axis for axis in range(x.ndim) if axis != time])
    result: Tensor = take_along_axis(x, where(steps < ends, ends - 1 - steps, steps), time)
    return result
