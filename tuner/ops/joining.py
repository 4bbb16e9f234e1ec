"""Operators that make a larger array from arrays, or from copies of one."""

from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from tuner.backends.ir.sizes.functions import upper_bound
from tuner.backends.ir.sizes.symbols import Size, Symbolic, is_nonnegative
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axis, as_sizes, fixed_lengths, known, require_one_of
from tuner.graph.operations.arithmetic import promoted, ufunc
from tuner.graph.spec import check_size, nested, number_as
from tuner.graph.tensor import Tensor, Tracer, along
from tuner.graph.tracing import tracing
from tuner.ops.counting import positions
from tuner.ops.eager import Operand, as_operand, dispatch
from tuner.ops.indexing import take
from tuner.ops.opening import Fixed, Open, has_sizes
from tuner.templates.operators.indexed import Gather
from tuner.templates.operators.views import Slice

PadMode = Literal["constant", "edge", "reflect", "symmetric", "wrap"]


def concatenate(arrays: Sequence[Any], axis: int | None = 0) -> Any:
    """Joins arrays along an axis that they have. With `axis=None` they are flattened first.

    >>> concatenate([[[1], [2]], [[3, 4], [5, 6]]], axis=1).tolist()
    [[1, 3, 4], [2, 5, 6]]
    """
    parts = _parts(arrays)
    return dispatch("concatenate", _concatenate, parts, None if axis is None else as_axis(axis, parts["array 0"].ndim))


def stack(arrays: Sequence[Any], axis: int = 0) -> Any:
    """Joins arrays of one shape along a new axis.

    >>> stack([[1, 2], [3, 4]], axis=-1).tolist()
    [[1, 3], [2, 4]]
    """
    parts = _parts(arrays)
    return dispatch("stack", views.stack, parts, as_axis(axis, parts["array 0"].ndim + 1))


def tile(x: Any, reps: int | Sequence[int]) -> Any:
    """Repeats the whole array, so many times along each of its last axes.

    >>> tile([1, 2], (2, 2)).tolist()
    [[1, 2, 1, 2], [1, 2, 1, 2]]
    """
    return dispatch("tile", _tile, {"x": as_operand(x, "x")}, Open(_counts(reps, "reps")))


def repeat(x: Any, repeats: int | Sequence[int], axis: int | None = None) -> Any:
    """Repeats each element along an axis, or in the flattened array. `repeats` is one count, or one for each.

    >>> repeat([1, 2], 2).tolist(), repeat([[1], [2]], [1, 2], axis=0).tolist()
    ([1, 1, 2, 2], [[1], [2], [2]])
    """
    x = as_operand(x, "x")
    counts, axis = _counts(repeats, "repeats"), None if axis is None else as_axis(axis, x.ndim)
    return dispatch("repeat", _repeat, {"x": x}, Open(counts) if len(counts) == 1 else counts, axis)


def pad(x: Any, pad_width: Any, mode: PadMode = "constant", *, constant_values: Any = 0) -> Any:
    """Adds `(before, after)` elements to each axis. One pair, or one number, stands for all axes.

    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap". `constant_values` broadcasts like `pad_width`.

    >>> pad([1, 2, 3], (1, 2), constant_values=9).tolist(), pad([1, 2, 3], 2, "reflect").tolist()
    ([9, 1, 2, 3, 9, 9], [3, 2, 1, 2, 3, 2, 1])
    """
    x = as_operand(x, "x")
    require_one_of(mode, "mode", get_args(PadMode))
    try:
        pairs = np.broadcast_to(_with_sizes(known(pad_width, "pad_width")), (x.ndim, 2))
    except ValueError:
        raise ArgumentError(
            f"pad_width {pad_width!r:.60} needs a (before, after) for each of x's {x.ndim} axes"
        ) from None
    if isinstance(constant_values, int | float | list | tuple) and not nested(constant_values, Tensor | Symbolic):
        fill = number_as(constant_values, x.dtype.newbyteorder("="), "constant_values")
    else:
        fill = constant_values
    operands = {"x": x, "constant_values": as_operand(fill, "constant_values")}
    widths = tuple(_counts(pair.tolist(), "pad_width") for pair in pairs)
    if mode in ("constant", "edge") or has_sizes(widths):
        return dispatch("pad", _pad, operands, Open(widths, 16), mode)
    # The other modes copy slices if the axis is longer than its padding, and must otherwise compute each index.
    return dispatch("pad", _pad, operands, widths, mode, fixed=Fixed(below=max([1, *map(max, widths)]) + 1))


def _with_sizes(widths: Any) -> Any:
    """Widths as an array of objects, if any is a size expression."""
    if isinstance(widths, list | tuple) and nested(widths, Tensor | Symbolic):
        return np.array([np.asarray(_with_sizes(known(each, "pad_width"))).tolist() for each in widths], object)
    return np.array([widths], object).reshape(()) if isinstance(widths, Symbolic) else widths


def _counts(values: Any, name: str) -> Shape:
    counts, graph = as_sizes(values, name), tracing.get() or Tracer()
    with tracing_user(None):
        for count in counts:
            graph.require(count, partial("{} has {}; pass numbers from 0".format, name, count))
    return counts


def _parts(arrays: Any) -> dict[str, Operand]:
    if not isinstance(arrays, Sequence | np.ndarray | Tensor) or not getattr(arrays, "ndim", 1):
        raise ArgumentTypeError(f"arrays is a {type(arrays).__name__}; pass a list of arrays")
    if not len(arrays):
        raise ArgumentError("arrays is empty; pass one array at least")
    return {f"array {number}": as_operand(x, f"array {number}") for number, x in enumerate(arrays)}


def _concatenate(*given: Any) -> Tensor:
    *parts, axis = given
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    parts = views.alike(
        parts, axis, f"array 0 has shape {{}} and array {{}} has {{}}; they may differ only on axis {axis}"
    )
    tensors: list[Tensor] = promoted(parts)
    return views.joined(tensors, axis)


def _repeated(x: Tensor, counts: Shape, each_element: bool) -> Tensor:
    """Repeats by broadcasting along a new axis beside each repeated one, and merging the two with a reshape."""
    axes: list[tuple[tuple[int, int] | None, Size]] = []
    for axis, (length, count) in enumerate(zip(x.shape, counts, strict=True)):
        both = [((axis, 1), length), (None, count)][:: 1 if each_element else -1]
        axes += [(source, n) for source, n in both if n != 1]
    sources, lengths = tuple(source for source, _ in axes), tuple(n for _, n in axes)
    spread = views.view(x, Slice(sources, (0,) * x.ndim, lengths), lengths)
    return views.reshape(spread, tuple(length * count for length, count in zip(x.shape, counts, strict=True)))


def _tile(x: Tensor, reps: Shape) -> Tensor:
    x = views.expand_dims(x, range(len(reps) - x.ndim))
    return _repeated(x, (1,) * (x.ndim - len(reps)) + reps, each_element=False)


def _repeat(x: Tensor, repeats: Shape, axis: int | None) -> Tensor:
    if axis is None:
        x, axis = x.ravel(), 0
    if len(repeats) == 1:
        return _repeated(x, tuple(repeats[0] if a == axis else 1 for a in range(x.ndim)), each_element=True)
    mismatch = f"repeats has {len(repeats)} counts; pass one, or one for each of {x.shape[axis]} elements"
    x.graph.common_length([len(repeats), x.shape[axis]], lambda: mismatch)
    check_size((sum(fixed_lengths(repeats, "repeats")),), np.dtype(np.int64))
    result: Tensor = take(x, np.repeat(np.arange(len(repeats)), repeats), axis)
    return result


def _pad(x: Tensor, fill: Tensor, widths: Sequence[Shape], mode: PadMode) -> Tensor:
    check_size(tuple(n + sum(pair) for n, pair in zip(x.shape, widths, strict=True)), x.dtype)
    fill = fill.astype(x.dtype)
    if fill.ndim:
        fill = views.broadcast_to(fill, (x.ndim, 2))
    for axis, (before, after) in enumerate(widths):
        length, most = x.shape[axis], upper_bound(before, after)
        if not most:
            continue
        if mode != "constant":
            empty = partial("axis {} is empty, so mode {!r} has nothing to repeat; use 'constant'".format, axis, mode)
            x.graph.require(length - 1, empty)
        if mode in ("constant", "edge"):
            if mode == "constant":
                ends = [fill[axis, side] if fill.ndim else fill for side in (0, 1)]
            else:
                ends = [_single(x, axis, position) for position in (0, length - 1)]
            shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (before, after)]
            left, right = map(views.broadcast_to, ends, shapes)
        elif not is_nonnegative((usable := length - (mode == "reflect")) - most):
            shape = (*x.shape[:axis], before + length + after, *x.shape[axis + 1 :])
            indices = _repeating_indices(x, length, before, after, mode)
            indices = indices.reshape([-1 if each == axis else 1 for each in range(x.ndim)])
            x = x.graph.add(Gather(axis), [x, indices], shape, x.dtype)
            continue
        else:
            source = x if mode == "wrap" else along(x, axis, slice(None, None, -1))
            left = along(source, axis, slice(usable - before, usable))
            right = along(source, axis, slice(length - usable, length - usable + after))
        x = views.joined([left, x, right], axis)
    return x


def _single(x: Tensor, axis: int, position: Size) -> Tensor:
    """One position of an axis that is known to hold it, as a slice of length 1."""
    starts, shape = ([position if each == axis else 0 for each in range(x.ndim)], list(x.shape))
    shape[axis] = 1
    return views.view(x, Slice(tuple((each, 1) for each in range(x.ndim)), tuple(starts), tuple(shape)), tuple(shape))


def _repeating_indices(x: Tensor, length: Size, before: Size, after: Size, mode: PadMode) -> Tensor:
    """Source indices for padding wider than the axis. They are computed, since a table could be larger than memory."""
    count, period = before + length + after, {"wrap": length, "symmetric": 2 * length}.get(mode, 2 * length - 2)
    place: Tensor = (positions(x.graph, count) - before) % upper_bound(period, 1)
    return place if mode == "wrap" else ufunc("minimum", place, period - (mode == "symmetric") - place)
