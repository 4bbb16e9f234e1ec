"""Operators of order. NaN is above every number, -0.0 equals 0.0, and equal elements keep their order."""

import math
from functools import partial
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.symbols import Size, greatest, least
from tuner.errors import ArgumentError
from tuner.graph import control
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axis, as_flag, as_integers, as_size, require_numbers, require_one_of
from tuner.graph.operations.arithmetic import promoted, ufunc
from tuner.graph.operations.gathers import true_positions
from tuner.graph.tensor import Tensor
from tuner.ops.counting import cumsum, positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.indexing import as_indices, take, take_along_axis
from tuner.ops.opening import Open
from tuner.ops.scattering import scattered
from tuner.templates.sort.meaning import Argsort, SearchSorted, Suppress

_INT64 = np.dtype(np.int64)
_KINDS = ("quicksort", "mergesort", "heapsort", "stable")


def sort(
    x: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Any:
    """Sorts along an axis, or the flattened array. It is always stable, whatever `kind` and `stable` say.

    >>> sort([3.0, float("nan"), -1.0]).tolist(), sort([[1, 4], [3, 2]], axis=0, descending=True).tolist()
    ([-1.0, 3.0, nan], [[3, 4], [1, 2]])
    """
    return _dispatch_sort("sort", x, axis, kind, descending)


def argsort(
    x: Any, axis: int | None = -1, kind: str | None = None, *, stable: bool | None = None, descending: bool = False
) -> Any:
    """The positions that `sort` takes the elements from.

    >>> argsort([2, 1, 2, 0]).tolist(), argsort([2, 1, 2, 0], descending=True).tolist()
    ([3, 1, 0, 2], [0, 2, 1, 3])
    """
    return _dispatch_sort("argsort", x, axis, kind, descending)


def top_k(x: Any, k: Any, axis: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """ONNX's TopK: the `k` largest or smallest elements along an axis, and their positions. They are always sorted.

    >>> [part.tolist() for part in top_k([5, 9, 1, 9], 3)]
    [[9, 9, 5], [1, 3, 0]]
    """
    axis = as_axis(axis, (x := as_operand(x, "x")).ndim)
    return dispatch(
        "top_k", _top_k, {"x": x}, Open(as_size(k, "k", x.shape[axis]), 8), axis, as_flag(largest, "largest")
    )


def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    """Where each of `v` would go in the sorted vector `a`: before equal elements, or on the "right" after them.

    >>> searchsorted([1, 3, 3, 7], [3, 8]).tolist(), searchsorted([1, 3, 3, 7], 3, side="right").tolist()
    ([1, 4], 3)
    """
    require_one_of(side, "side", ("left", "right"))
    if (a := as_operand(a, "a")).ndim != 1:
        raise ArgumentError(f"a has shape {a.shape}; pass a sorted vector")
    operands = {"a": a if sorter is None else take(a, as_indices(sorter)), "v": as_operand(v, "v")}
    return dispatch("searchsorted", _searchsorted, operands, side == "right")


def unique(
    x: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """The distinct elements, or slices along an axis: sorted, or else in order of their first occurrence.

    It can also return where each first occurs, which of them each element is, and how often each occurs.

    >>> [part.tolist() for part in unique([3, 1, 3, 2], return_inverse=True, return_counts=True)]
    [[1, 2, 3], [2, 0, 2, 1], [1, 1, 2]]
    """
    x, named = (
        as_operand(x, "x"),
        {"return_index": return_index, "return_inverse": return_inverse, "return_counts": return_counts},
    )
    wanted = tuple(as_flag(value, name) for name, value in named.items())
    settings = (
        None if axis is None else as_axis(axis, x.ndim),
        as_flag(equal_nan, "equal_nan"),
        as_flag(sorted, "sorted"),
    )
    return dispatch("unique", _unique, {"x": x}, wanted, *settings)


def non_max_suppression(
    boxes: Any,
    scores: Any,
    max_output_boxes_per_class: Any,
    iou_threshold: Any = 0.0,
    score_threshold: Any = None,
    center_point_box: bool = False,
) -> Any:
    """ONNX's NonMaxSuppression, for boxes of (batch, boxes, 4) and scores of (batch, classes, boxes).

    It returns a row of (batch, class, box) for each box that it keeps, by falling score within a class. A box is
    dropped unless its score is above `score_threshold`, or if its intersection over union with a kept one is above
    `iou_threshold`. A box is two opposite corners, or with `center_point_box` its centre, width and height.

    >>> boxes = [[[0, 0, 2, 2], [0, 0, 2, 2.5], [5, 5, 6, 6]]]
    >>> non_max_suppression(boxes, [[[0.5, 0.9, 0.2]]], 10, 0.5).tolist()
    [[0, 0, 1], [0, 0, 2]]
    """
    given = {"boxes": boxes, "scores": scores, "iou_threshold": iou_threshold, "score_threshold": score_threshold}
    operands = {name: as_operand(x, name) for name, x in given.items() if x is not None or name != "score_threshold"}
    (most,) = as_integers([max_output_boxes_per_class], "max_output_boxes_per_class")
    if isinstance(most, Tensor):
        return dispatch(
            "non_max_suppression",
            _suppress,
            operands | {"most": most},
            None,
            as_flag(center_point_box, "center_point_box"),
        )
    return dispatch(
        "non_max_suppression",
        _suppress,
        operands,
        Open(greatest(most, 0)),
        as_flag(center_point_box, "center_point_box"),
    )


def _dispatch_sort(name: str, x: Any, axis: int | None, kind: str | None, descending: bool) -> Any:
    require_one_of("stable" if kind is None else kind, "kind", _KINDS)
    x = as_operand(x, "x")
    return dispatch(
        name, _sort, {"x": x}, None if axis is None else as_axis(axis, x.ndim), as_flag(descending, "descending"), name
    )


def _sort(x: Tensor, axis: int | None, descending: bool, name: str) -> Tensor:
    if axis is None:
        x, axis = x.ravel(), 0
    return _top_k(x, x.shape[axis], axis, descending)[name == "argsort"]


def _top_k(x: Tensor, count: Size, axis: int, descending: bool) -> tuple[Tensor, ...]:
    length, order = x.shape[axis], (*(each for each in range(x.ndim) if each != axis), axis)
    for margin in (count, length - count):
        x.graph.require(margin, lambda: f"k is {count}; pass from 0 to {length}, the length of the axis")
    require_numbers(x.dtype, "x")
    rows = x.transpose(order)
    places = x.graph.add(Argsort(count, descending), [rows], (*rows.shape[:-1], count), _INT64)
    places = places.transpose([order.index(each) for each in range(x.ndim)])
    return take_along_axis(x, places, axis), places


def _searchsorted(table: Tensor, values: Tensor, right: bool) -> Tensor:
    table, values = promoted([table, values])
    if not table.size:
        return views.zeros(table, values.shape, _INT64)
    return table.graph.add(SearchSorted(right), [table, values], values.shape, _INT64)


def _inverse(order: Tensor, values: Tensor) -> Tensor:
    """Puts each value at its place in a permutation."""
    return scattered(views.zeros(order, order.shape, _INT64), [order], values, "none")


def _unique(x: Tensor, wanted: tuple[bool, ...], axis: int | None, equal_nan: bool, is_sorted: bool) -> Any:
    if axis is None:
        rows, order = x.reshape(x.size, 1), argsort(x, None)
    else:
        others = [each for each in range(x.ndim) if each != axis]
        rows = x.transpose(axis, *others).reshape(x.shape[axis], math.prod(x.shape[each] for each in others))
        # Stable sorts by one column after another, from the last, give the order of the rows.
        start = [positions(x.graph, x.shape[axis])]
        (order,) = control.scan(lambda so_far, column: [so_far[argsort(column[so_far])]], start, [rows.T[::-1]])
    steps, ordered = positions(x.graph, order.size), rows[order]
    before = ordered[ufunc("maximum", steps - 1, 0)]
    differs = (ordered != before) & ((ordered == ordered) | (before == before) | (not equal_nan))
    is_first = differs.any(1) | (steps == 0)
    starts = true_positions(is_first, True)[0]
    index, inverse = order[starts], _inverse(order, cumsum(is_first) - 1)
    counts = views.joined([starts, x.graph.lengths(order.shape)], 0)[1:].with_shape(starts.shape) - starts
    if not is_sorted:
        moved = argsort(index)
        index, inverse, counts = index[moved], _inverse(moved, positions(x.graph, moved.size))[inverse], counts[moved]
    more = (index, inverse.reshape(x.shape) if axis is None else inverse, counts)
    values = take(x, index, axis)
    return (
        (values, *(each for each, is_wanted in zip(more, wanted, strict=True) if is_wanted)) if any(wanted) else values
    )


def _suppress(boxes: Tensor, scores: Tensor, overlap: Tensor, *rest: Any) -> Tensor:
    """`rest` is the score threshold if any; the most boxes, as a size or as a tensor and None; and the format."""
    *given, limit, has_centres = rest
    graph, most = boxes.graph, given.pop() if limit is None else boxes.graph.tensor(limit)
    mismatch = partial(
        "boxes has shape {} and scores {}; pass (batch, boxes, 4) and (batch, classes, boxes)".format,
        boxes.shape,
        scores.shape,
    )
    graph.require(-abs(boxes.ndim - 3) - abs(scores.ndim - 3), mismatch)
    pairs = zip(boxes.shape, (scores.shape[0], scores.shape[2], 4), strict=True)
    batches, count, _ = shape = tuple(graph.common_length(pair, mismatch) for pair in pairs)
    real = np.result_type(require_numbers(boxes.dtype, "boxes"), np.float32)
    boxes, scores = (
        boxes.with_shape(shape).astype(real),
        scores.with_shape((batches, scores.shape[1], count)).astype(np.result_type(real, scores.dtype)),
    )
    real = scores.dtype
    first, second = boxes[..., :2].astype(real), boxes[..., 2:].astype(real)
    low, high = (
        (first - second / 2, first + second / 2)
        if has_centres
        else (ufunc(name, first, second) for name in ("minimum", "maximum"))
    )
    eligible = (
        scores > given[0].reshape(()).astype(real) if given else views.broadcast_to(graph.tensor(True), scores.shape)
    )
    room = count if limit is None else least(limit, count)
    operands = [
        scores,
        eligible,
        *(x[..., n] for x in (low, high) for n in (0, 1)),
        overlap.reshape(()).astype(real),
        most.astype(_INT64),
    ]
    chosen = graph.add(Suppress(room), operands, (*scores.shape[:2], room), _INT64)
    found = true_positions(chosen >= 0, False)
    return views.joined([found[:, :2], chosen[found[:, 0], found[:, 1], found[:, 2]][:, None]], 1)
