"""ONNX's operators that reshape, cut, pad and count. See `operators.py` for the form of each."""

import math
from itertools import accumulate
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.symbols import dims_of, greatest
from tuner.errors import ModelError
from tuner.frontends.onnx.tensors import dtype_of, scalar
from tuner.graph.operations.arguments import (
    as_axes,
    as_integers,
    as_size,
    as_sizes,
    broadcast,
    whole_numbers,
)
from tuner.graph.tensor import Tensor
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import View


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Any:
    entries = as_integers(shape, "shape")
    for axis, (n, own) in enumerate(zip(entries, () if allowzero else x.shape, strict=False)):
        entries[axis] = ops.where(n == 0, own, n) if isinstance(n, Tensor) else own if n == 0 else n
    return x.reshape(entries)


def _flatten(x: Tensor, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _split(x: Tensor, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Any:
    if split is None or not len(split):
        split = [-(-x.shape[axis] // (parts := num_outputs or outputs))] * parts
    return ops.split(x, list(accumulate(as_sizes(split, "split")))[:-1], axis)


_UNEQUAL_BOUNDS = "a Slice needs as many starts as ends and axes"


def _slice(x: Tensor, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None) -> Any:
    if isinstance(starts, Tensor) and dims_of(lengths := (starts.size, ends.size)):
        count = x.graph.common_length((*lengths, *([] if axes is None else [axes.size])), lambda: _UNEQUAL_BOUNDS)
        starts, ends = (each.ravel().with_shape((count,)) for each in (starts, ends))
    starts, ends, key = as_integers(starts, "starts"), as_integers(ends, "ends"), [slice(None)] * x.ndim
    steps = [1] * len(starts) if steps is None else whole_numbers(steps, "steps")
    chosen = as_axes(range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(chosen, starts, ends, steps, strict=True):
        # In a loop, x[i : i + 1] is taken as one element, which must then exist. So the loop need not stop to count.
        if x.graph.parent and step == 1 and isinstance(start, Tensor) and _is_successor(end, start):
            x = ops.take(x, start[None], axis)
        elif step < 0:  # a start before the first element is clamped to it, unlike in Python
            lowest: Any = ops.maximum if isinstance(start, Tensor) else greatest
            key[axis] = slice(lowest(start, -x.shape[axis]), end, step)
        else:
            key[axis] = slice(start, end, step)
    return x[tuple(key)]


def _is_successor(x: Any, of: Tensor) -> bool:
    """Whether x is computed as `of + 1`."""
    nodes = of.graph.nodes

    def source(number: int) -> int:
        op, operands, *_ = nodes[number]
        is_same = (
            isinstance(op, View | Cast)
            and math.prod(nodes[operands[0]].shape) == 1
            and nodes[operands[0]].dtype.startswith("int")
        )
        return source(operands[0]) if is_same else number

    if not isinstance(x, Tensor) or (node := nodes[source(x.number)]).op != Ufunc("add") or math.prod(node.shape) != 1:
        return False
    pairs = (node.operands, node.operands[::-1])
    return any(source(a) == source(of.number) and b in nodes.fixed and nodes.value(b).item() == 1 for a, b in pairs)


def _pad(x: Tensor, pads: Any = None, value: Any = None, axes: Any = None, mode: Any = "constant") -> Any:
    """A negative width crops."""
    chosen, widths = as_axes(range(x.ndim) if axes is None else axes, x.ndim), as_integers(pads, "pads")
    if len(widths) != 2 * len(chosen):
        raise ModelError(f"it has {len(widths)} pads for {len(chosen)} axes, and needs two for each")
    added, cut = ([list[Any]([0, 0]) for _ in x.shape] for _ in range(2))
    for number, n in enumerate(widths):
        side, place = divmod(number, len(chosen))
        for table, signed in ((added, n), (cut, -n)):
            table[chosen[place]][side] = (
                as_size(ops.maximum(signed, 0), "a pad") if isinstance(n, Tensor) else greatest(signed, 0)
            )
    fill = (value.reshape(()) if value.size else 0) if isinstance(value, Tensor) else value or 0
    if all(pair == [0, 0] for pair in cut):
        return ops.pad(x, added, mode, constant_values=fill)

    def cropped(y: Tensor) -> Tensor:
        return y[tuple(slice(before, greatest(n - after, 0)) for n, (before, after) in zip(y.shape, cut, strict=True))]

    if mode == "constant":  # a crop may reach into the other side's padding
        return cropped(ops.pad(x, added, constant_values=fill))
    return ops.pad(cropped(x), added, mode)


def _expand(x: Tensor, shape: Tensor) -> Any:
    return ops.broadcast_to(x, broadcast(x.graph, input=x.shape, shape=as_sizes(shape, "shape")))


def _as_whole(x: Tensor) -> Tensor:
    """An open length that has been cast to a float, as an integer again."""
    values = x.graph.sizes.get(x.number)
    is_whole = values is not None and x.dtype.kind == "f" and all(each.is_whole for each in values.flat)
    return x.astype(np.int64) if is_whole else x


def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Any:
    given = [_as_whole(each).reshape(()) for each in (start, limit, delta)]
    if any(each.constant is None for each in given):
        whole = [x if x.constant is None or x.constant % 1 else x.astype(np.int64) for x in given]
        ends = whole if all(x.dtype.kind != "f" for x in whole) else [x.reshape(()) for x in (start, limit, delta)]
        return ops.arange(ends[0], ends[1], ends[2], start.dtype)
    first, end, step = (scalar(each, "the range") for each in given)
    working = np.promote_types(dtype_of(stash_type), np.float32) if start.dtype == np.float16 else start.dtype
    if working.kind == "f":
        count = math.ceil((float(end) - float(first)) / float(step))
    else:
        count = -((int(first) - int(end)) // int(step))
    return (ops.arange(count, dtype=working) * step + first).astype(start.dtype)


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Any:
    (n, c, h, w), b = x.shape, blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(
        (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    return blocks.reshape(n, c * b**2, h // b, w // b)


def _eye_like(x: Tensor, dtype: int = 0, k: int = 0) -> Any:
    rows, columns = map(ops.arange, x.shape)
    return (columns - rows[:, None] == k).astype(dtype_of(dtype) if dtype else x.dtype)


SHAPES: dict[str, Any] = {
    "ConstantOfShape": lambda shape, value=None: ops.full(shape, np.float32(0) if value is None else value.flat[0]),
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "EyeLike": _eye_like,
    "Flatten": _flatten,
    "Pad": _pad,
    "Range": _range,
    "Reshape": _reshape,
    "Shape": lambda x, start=0, end=None: x.graph.lengths(x.shape[start:end]),
    "Size": lambda x: x.graph.lengths((x.size,))[0],
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda x, axes=None: ops.squeeze(x, axes),
    "Transpose": lambda x, perm=None: ops.transpose(x, perm),
    "Trilu": lambda x, k=None, upper=1: (ops.triu if upper else ops.tril)(x, 0 if k is None else k.reshape(())),
    "Unsqueeze": lambda x, axes=None: ops.expand_dims(x, axes),
}
