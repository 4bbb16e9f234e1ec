"""Each ONNX operator as a function: its inputs by position, and its attributes by name.

A function with the parameter `opset` gets the model's opset, and one with `outputs` gets its node's number of
outputs. A value that is an attribute in an old opset and an input in a new one has one parameter, which takes
either. A float attribute is always passed, with the default of ONNX's schema if the node has none.
"""

import math
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import add_all, divide, power, rounded_once, widened
from tuner.frontends.onnx.activations import ACTIVATIONS
from tuner.frontends.onnx.layers import LAYERS
from tuner.frontends.onnx.reductions import REDUCTIONS
from tuner.frontends.onnx.resizing import resize, upsample
from tuner.frontends.onnx.tensors import dtype_of
from tuner.graph.operations.arguments import as_axes, as_axis, broadcast, known, whole_numbers
from tuner.graph.tensor import Tensor, along


def _scalar(value: Any, name: str) -> Any:
    """Exporters also write a scalar as a list of one."""
    return np.asarray(known(value, name)).reshape(())[()]


def _lengths(shape: tuple[int | None, ...]) -> list[int]:
    if None in shape:
        raise ModelError("it needs a length that depends on the data, which is not known while compiling")
    return [n or 0 for n in shape]


def _clip(x: Tensor, min: Any = None, max: Any = None) -> Any:
    """A bound that is left out defaults to the dtype's lowest or highest finite number."""
    if x.dtype.kind != "f":
        return ops.clip(x, min, max)
    last = np.finfo(x.dtype).max
    bounds = (end if given is None else given for given, end in ((min, -last), (max, last)))
    return ops.clip(x, *(x.graph.tensor(bound).astype(x.dtype) for bound in bounds))


def _is_inf(x: Tensor, detect_negative: int = 1, detect_positive: int = 1) -> Any:
    return ops.isinf(x) & ops.where(x < 0, bool(detect_negative), bool(detect_positive))


def _dropout(x: Tensor, ratio: Any = None, training_mode: Any = None, seed: int = 0, *, opset: int) -> Any:
    if (
        training_mode is not None
        and _scalar(training_mode, "training_mode")
        and (ratio is None or _scalar(ratio, "ratio"))
    ):
        raise ModelError("it is in training mode; export the model for inference")
    return [x, ((x == x) | True).astype(bool if opset >= 10 else x.dtype)]


def _constant(value: Any = None, **other: Any) -> Any:
    if value is not None:
        return value
    ((form, numbers),) = other.items()
    if form == "sparse_value":
        return numbers
    if not form.startswith(("value_float", "value_int")):
        raise ModelError(f"it has a {form}, and only tensors of numbers are supported")
    return np.array(numbers, np.float32 if "float" in form else np.int64)


def _reshape(x: Tensor, shape: Tensor, allowzero: int = 0) -> Any:
    lengths = [x.shape[axis] if n == 0 and not allowzero else n for axis, n in enumerate(whole_numbers(shape, "shape"))]
    return x.reshape([-1 if n is None else n for n in lengths])


def _flatten(x: Tensor, axis: int = 1) -> Any:
    return x.reshape([-1 if None in part else math.prod(part) for part in (x.shape[:axis], x.shape[axis:])])


def _split(x: Tensor, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Any:
    if split is None or not np.size(known(split, "split")):
        split = [-(-_lengths((x.shape[axis],))[0] // (parts := num_outputs or outputs))] * parts
    return ops.split(x, list(accumulate(whole_numbers(split, "split")))[:-1], axis)


def _slice(x: Tensor, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None) -> Any:
    starts, ends, key = whole_numbers(starts, "starts"), whole_numbers(ends, "ends"), [slice(None)] * x.ndim
    steps = [1] * len(starts) if steps is None else whole_numbers(steps, "steps")
    for axis, *part in zip(
        as_axes(range(len(starts)) if axes is None else axes, x.ndim), starts, ends, steps, strict=True
    ):
        key[axis] = slice(*part)
    return x.graph.apply("slice", _clamped_slice, x, tuple(key))


def _clamped_slice(x: Tensor, key: tuple[slice, ...]) -> Tensor:
    """Slices as ONNX does: a start before the first element is clamped to it, even backwards, unlike in Python."""
    starts = (part.start and max(part.start, -length) for part, length in zip(key, x.shape, strict=True))
    return x[tuple(slice(start, part.stop, part.step) for start, part in zip(starts, key, strict=True))]


def _pad(x: Tensor, pads: Any = None, value: Any = None, axes: Any = None, mode: Any = "constant") -> Any:
    """A negative width crops."""
    widths = np.zeros((x.ndim, 2), np.int64)
    widths[list(as_axes(range(x.ndim) if axes is None else axes, x.ndim))] = np.reshape(
        whole_numbers(pads, "pads"), (2, -1)
    ).T
    fill = (value.reshape(()) if value.size else 0) if isinstance(value, Tensor) else value or 0
    if (widths >= 0).all():
        return ops.pad(x, widths, mode, constant_values=fill)
    crop = tuple(slice(max(-before, 0), min(after, 0) or None) for before, after in widths.tolist())
    if mode == "constant":  # a crop may reach into the other side's padding
        return ops.pad(x, np.maximum(widths, 0), constant_values=fill)[crop]
    return ops.pad(x[crop], np.maximum(widths, 0), mode)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: Any = "none") -> Any:
    if reduction in ("none", "max", "min"):
        return ops.scatter_nd(x, indices, updates, reduction)
    if reduction != "mean":
        return ops.scatter_nd(widened(x), indices, updates, reduction).astype(x.dtype)
    wide = np.promote_types(x.dtype, {"f": np.float32, "i": np.int64, "u": np.uint64}[x.dtype.kind])
    count = ops.scatter_nd(ops.full(_lengths(x.shape), 1, wide), indices, 1, "add")
    if wide.kind == "f":
        return (ops.scatter_nd(widened(x), indices, updates, "add") / count).astype(x.dtype)
    # Quotients and remainders are summed apart, so that nothing overflows.
    own = ops.gather_nd(count, indices)
    quotients, remainders = (
        ops.scatter_nd(part(x, count), indices, part(updates, own), "add") for part in (ops.floor_divide, ops.remainder)
    )
    return (quotients + remainders // count).astype(x.dtype)


def _one_hot(x: Tensor, depth: Any, values: Tensor, axis: int = -1, *, opset: int) -> Any:
    """Before opset 11, a negative index is out of range."""
    indices, depth = x.astype(np.int64), int(_scalar(depth, "depth"))
    if opset < 11 or x.dtype.kind == "u":
        indices = ops.where(indices < 0, depth, indices)
    return ops.one_hot(indices, depth, values, axis)


def _expand(x: Tensor, shape: Tensor) -> Any:
    return ops.broadcast_to(x, broadcast(input=tuple(_lengths(x.shape)), shape=whole_numbers(shape, "shape")))


def _gather_elements(x: Tensor, indices: Tensor, axis: int = 0) -> Any:
    axis = as_axis(axis, x.ndim)
    return ops.take_along_axis(
        x[tuple(slice(None if a == axis else n) for a, n in enumerate(indices.shape))], indices, axis
    )


@rounded_once
def _cumsum(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Any:
    axis = as_axis(_scalar(axis, "axis"), x.ndim)
    x = ops.flip(x, axis) if reverse else x
    if exclusive:
        x = along(ops.pad(x, [(int(a == axis), 0) for a in range(x.ndim)]), axis, slice(-1))
    total = ops.cumsum(x, axis, x.dtype)
    return ops.flip(total, axis) if reverse else total


def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Any:
    first, end, step = (_scalar(each, "the range") for each in (start, limit, delta))
    working = np.promote_types(dtype_of(stash_type), np.float32) if start.dtype == np.float16 else start.dtype
    if working.kind == "f":
        count = math.ceil((float(end) - float(first)) / float(step))
    else:
        count = -((int(first) - int(end)) // int(step))
    return (ops.arange(count, dtype=working) * step + first).astype(start.dtype)


def _depth_to_space(x: Tensor, blocksize: int, mode: str = "DCR") -> Any:
    (n, c, h, w), b = _lengths(x.shape), blocksize
    if mode == "DCR":
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


def _space_to_depth(x: Tensor, blocksize: int, mode: str = "DCR") -> Any:
    (n, c, h, w), b = _lengths(x.shape), blocksize
    blocks = x.reshape(n, c, h // b, b, w // b, b).transpose(
        (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    )
    return blocks.reshape(n, c * b**2, h // b, w // b)


_DIRECT = {
    "Abs": ops.abs, "Add": ops.add, "And": ops.logical_and, "BitwiseAnd": ops.bitwise_and, "BitwiseNot": ops.invert,
    "BitwiseOr": ops.bitwise_or, "BitwiseXor": ops.bitwise_xor, "Ceil": ops.ceil, "Cos": ops.cos, "Equal": ops.equal,
    "Exp": ops.exp, "Floor": ops.floor, "GatherND": ops.gather_nd, "Greater": ops.greater,
    "GreaterOrEqual": ops.greater_equal, "IsNaN": ops.isnan, "Less": ops.less, "LessOrEqual": ops.less_equal,
    "Log": ops.log, "Mul": ops.multiply, "Neg": ops.negative, "NonZero": ops.nonzero, "Not": ops.logical_not,
    "Or": ops.logical_or, "Relu": ops.relu, "Round": ops.round, "Sigmoid": ops.sigmoid, "Sign": ops.sign,
    "Sin": ops.sin, "Sqrt": ops.sqrt, "Sub": ops.subtract, "Tanh": ops.tanh, "Tile": ops.tile, "Where": ops.where,
    "Xor": ops.logical_xor,
}  # fmt: skip

OPERATORS: dict[str, Any] = {
    **_DIRECT,
    **ACTIVATIONS,
    **LAYERS,
    **REDUCTIONS,
    "BitShift": lambda x, y, direction: {"LEFT": ops.left_shift, "RIGHT": ops.right_shift}[direction](x, y),
    # These two attributes concern only 8-bit floats.
    "Cast": lambda x, to, saturate=1, round_mode="up": x.astype(dtype_of(to)),
    "CastLike": lambda x, like, saturate=1, round_mode="up": x.astype(like.dtype),
    "Clip": _clip,
    "Compress": lambda x, condition, axis=None: ops.take(x, ops.nonzero(condition)[0], axis),
    "Concat": lambda *parts, axis: ops.concatenate(parts, axis),
    "Constant": _constant,
    "ConstantOfShape": lambda shape, value=None: ops.full(shape, np.float32(0) if value is None else value.flat[0]),
    "CumSum": _cumsum,
    "DepthToSpace": _depth_to_space,
    "Div": divide,
    "Dropout": _dropout,
    "Erf": lambda x: ops.erf(x if x.dtype.kind == "f" else x.astype(np.float64)).astype(x.dtype),
    "Expand": _expand,
    "Flatten": _flatten,
    "Gather": lambda x, indices, axis=0: ops.take(x, indices, axis),
    "GatherElements": _gather_elements,
    "Identity": lambda x: x,
    "IsInf": _is_inf,
    "Max": lambda *each: reduce(ops.maximum, each),
    "Mean": rounded_once(lambda *each: add_all(*each) / len(each)),
    "Min": lambda *each: reduce(ops.minimum, each),
    "Mod": lambda a, b, fmod=0: ops.fmod(a, b) if fmod else a % b,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Pow": power,
    "Range": _range,
    "Reciprocal": lambda x: 1 / x,
    "Reshape": _reshape,
    "Resize": resize,
    "ScatterND": _scatter_nd,
    "Shape": lambda x, start=0, end=None: np.array(_lengths(x.shape[start:end]), np.int64),
    "Size": lambda x: np.array(math.prod(_lengths(x.shape)), np.int64),
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": lambda x, axes=None: ops.squeeze(x, axes),
    "Sum": rounded_once(add_all),
    "Transpose": lambda x, perm=None: ops.transpose(x, perm),
    "Trilu": lambda x, k=None, upper=1: (ops.triu if upper else ops.tril)(x, 0 if k is None else _scalar(k, "k")),
    "Unsqueeze": lambda x, axes=None: ops.expand_dims(x, axes),
    "Upsample": upsample,
}
