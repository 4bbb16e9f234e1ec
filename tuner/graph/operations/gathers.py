"""Adds the nodes that pick elements by index, and NumPy's indexing with arrays and masks."""

import math
from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.functions import either
from tuner.backends.ir.sizes.symbols import Symbolic
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError, IndexRangeError
from tuner.graph.graph import V, Value
from tuner.graph.operations import views
from tuner.graph.operations.arguments import broadcast, require_numbers
from tuner.templates.compaction.meaning import Positions
from tuner.templates.operators.indexed import Gather


def check_range(indices: Sequence[Value], lengths: Shape) -> None:
    """Checks the indices that are known while tracing. Kernels check the others."""
    for index, length in zip(indices, lengths, strict=True):
        values = index.constant
        if (
            isinstance(length, int)
            and values is not None
            and (outside := (values < -length) | (values >= length)).any()
        ):
            raise IndexRangeError.of(int(values[outside][0]), length)
        margin = either(math.prod(index.shape), length - 1, 0)
        index.graph.require(margin, lambda: "an axis of length 0 has no element for an index to pick", is_index=True)


def gather(x: V, indices: Sequence[Value], axis: int, shape: Shape) -> V:
    check_range(indices, x.shape[axis : axis + len(indices)])
    return x.derived(Gather(axis), [x, *indices], shape, require_numbers(x.dtype, "x"))


def true_positions(mask: V, transposed: bool) -> V:
    require_numbers(mask.dtype, "condition")
    count = mask.graph.count_of(mask, transposed)
    return mask.derived(
        Positions(transposed), [mask], (mask.ndim, count) if transposed else (count, mask.ndim), np.dtype(np.int64)
    )


def is_basic(part: object) -> bool:
    is_position = isinstance(part, Integral | Symbolic) and not isinstance(part, bool)
    return is_position or isinstance(part, slice) or part is None or part is Ellipsis


def advanced_index(x: V, key: Sequence[Any]) -> V:
    """`key` has values, besides basic parts. As in NumPy, the picked axes come first unless they are side by side."""
    key = [x.literal(part) if isinstance(part, Integral | Symbolic) else part for part in key]
    for part in key:
        if isinstance(part, Value) and part.dtype.kind not in "biu":
            raise ArgumentTypeError(f"an index has dtype {part.dtype}, and must be integers or a mask; cast it first")
    used = [
        part.ndim if isinstance(part, Value) and part.dtype == bool else int(part is not None and part is not Ellipsis)
        for part in key
    ]
    if sum(used) > x.ndim or sum(part is Ellipsis for part in key) > 1:
        raise ArgumentError(f"the index has too many parts for a tensor of {x.ndim} axes")
    basic, picks, masks = list[Any](), dict[int, V](), dict[int, V]()  # these two by the axis after basic indexing
    for part, count in zip(key, used, strict=True):
        if not isinstance(part, Value):
            basic += [slice(None)] * (x.ndim - sum(used)) if part is Ellipsis else [part]
        else:
            (masks if part.dtype == bool else picks)[len(basic)] = part  # type: ignore[assignment]
            basic += [slice(None)] * count or [None]
    x = views.index(x, basic)
    for axis, mask in masks.items():
        picks |= enumerate(_picks_of(mask if mask.ndim else views.expand_dims(mask, [0]), x.shape[axis:]), axis)
    axes, places = sorted(picks), [n for n, part in enumerate(key) if isinstance(part, Value)]
    first = axes[0] if places[-1] - places[0] < len(places) else 0
    others = [axis for axis in range(x.ndim) if axis not in picks]
    x = views.transpose(x, (*others[:first], *axes, *others[first:]))
    common = broadcast(x.graph, **{f"index {n}": picks[axis].shape for n, axis in enumerate(axes)})
    after = x.shape[first + len(axes) :]
    indices = [
        views.index(each.stretched(common), [*[None] * (first + len(common) - each.ndim), ..., *[None] * len(after)])
        for each in map(picks.__getitem__, axes)
    ]
    return gather(x, indices, first, (*x.shape[:first], *common, *after))


def _picks_of(mask: V, lengths: Shape) -> list[V]:
    mismatch = partial("a mask of shape {} does not fit axes of lengths {}".format, mask.shape, lengths[: mask.ndim])
    for pair in zip(mask.shape, lengths, strict=False):
        mask.graph.common_length(pair, mismatch)
    if (known := mask.constant) is not None:  # the result then has a fixed length
        return list(map(mask.literal, np.nonzero(known)))
    found = true_positions(mask, True)
    return [views.index(found, [axis]) for axis in range(mask.ndim)]
