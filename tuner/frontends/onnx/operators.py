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
from tuner.backends.ir.sizes.symbols import Symbolic, greatest, least
from tuner.errors import ModelError
from tuner.frontends.arithmetic import add_all, divide, power, rounded_once, widened
from tuner.frontends.onnx.activations import ACTIVATIONS
from tuner.frontends.onnx.layers import LAYERS
from tuner.frontends.onnx.reductions import REDUCTIONS
from tuner.frontends.onnx.resizing import resize, upsample
from tuner.frontends.onnx.tensors import dtype_of
from tuner.graph.operations.arguments import as_axes, as_axis, as_sizes, broadcast, known, whole_numbers
from tuner.graph.tensor import Tensor, along


def _scalar(value: Any, name: str) -> Any:
    """Exporters also write a scalar as a list of one."""
    return np.asarray(known(value, name)).reshape(())[()]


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
    return x.reshape([x.shape[a] if n == 0 and not allowzero else n for a, n in enumerate(as_sizes(shape, "shape"))])


def _flatten(x: Tensor, axis: int = 1) -> Any:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


def _split(x: Tensor, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Any:
    if split is None or not np.size(known(split, "split")):
        split = [-(-x.shape[axis] // (parts := num_outputs or outputs))] * parts
    return ops.split(x, list(accumulate(as_sizes(split, "split")))[:-1], axis)


def _slice(x: Tensor, starts: Any = None, ends: Any = None, axes: Any = None, steps: Any = None) -> Any:
    starts, ends, key = as_sizes(starts, "starts"), as_sizes(ends, "ends"), [slice(None)] * x.ndim
    steps = [1] * len(starts) if steps is None else whole_numbers(steps, "steps")
    for axis, *part in zip(
        as_axes(range(len(starts)) if axes is None else axes, x.ndim), starts, ends, steps, strict=True
    ):
        key[axis] = slice(*part)
    return x.graph.apply("slice", _clamped_slice, x, tuple(key))


def _clamped_slice(x: Tensor, key: tuple[slice, ...]) -> Tensor:
    """Slices as ONNX does: a start before the first element is clamped to it, even backwards, unlike in Python."""
    pairs = zip(key, x.shape, strict=True)
    starts = (greatest(part.start, -length) if (part.step or 1) < 0 else part.start for part, length in pairs)
    return x[tuple(slice(start, part.stop, part.step) for start, part in zip(starts, key, strict=True))]


def _pad(x: Tensor, pads: Any = None, value: Any = None, axes: Any = None, mode: Any = "constant") -> Any:
    """A negative width crops."""
    widths = np.zeros((x.ndim, 2), object)
    chosen = list(as_axes(range(x.ndim) if axes is None else axes, x.ndim))
    widths[chosen] = np.array(as_sizes(pads, "pads"), object).reshape(2, -1).T
    fill = (value.reshape(()) if value.size else 0) if isinstance(value, Tensor) else value or 0
    added = [[greatest(n, 0) for n in pair] for pair in widths]
    if added == widths.tolist():
        return ops.pad(x, added, mode, constant_values=fill)

    def cropped(y: Tensor) -> Tensor:
        ends = ((greatest(-before, 0), n + least(after, 0)) for n, (before, after) in zip(y.shape, widths, strict=True))
        return y[tuple(slice(start, greatest(stop, 0)) for start, stop in ends)]

    if mode == "constant":  # a crop may reach into the other side's padding
        return cropped(ops.pad(x, added, constant_values=fill))
    return ops.pad(cropped(x), added, mode)


def _scatter_nd(x: Tensor, indices: Tensor, updates: Tensor, reduction: Any = "none") -> Any:
    if reduction in ("none", "max", "min"):
        return ops.scatter_nd(x, indices, updates, reduction)
    if reduction != "mean":
        return ops.scatter_nd(widened(x), indices, updates, reduction).astype(x.dtype)
    wide = np.promote_types(x.dtype, {"f": np.float32, "i": np.int64, "u": np.uint64}[x.dtype.kind])
    count = ops.scatter_nd(ops.full(x.shape, 1, wide), indices, 1, "add")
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
    indices, depth = x.astype(np.int64), _scalar(depth, "depth")
    depth = depth if isinstance(depth, Symbolic) else int(depth)
    if opset < 11 or x.dtype.kind == "u":
        indices = ops.where(indices < 0, depth, indices)
    return ops.one_hot(indices, depth, values, axis)


def _expand(x: Tensor, shape: Tensor) -> Any:
    return ops.broadcast_to(x, broadcast(x.graph, input=x.shape, shape=as_sizes(shape, "shape")))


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


def _as_whole(x: Tensor) -> Tensor:
    """An open length that has been cast to a float, as an integer again."""
    values = x.graph.sizes.get(x.number)
    is_whole = values is not None and x.dtype.kind == "f" and all(each.is_whole for each in values.flat)
    return x.astype(np.int64) if is_whole else x


def _range(start: Tensor, limit: Tensor, delta: Tensor, stash_type: int = 1) -> Any:
    first, end, step = (_scalar(_as_whole(each), "the range") for each in (start, limit, delta))
    working = np.promote_types(dtype_of(stash_type), np.float32) if start.dtype == np.float16 else start.dtype
    if any(isinstance(each, Symbolic) for each in (first, end, step)):
        if not all(isinstance(each, Symbolic) or each == int(each) for each in (first, end, step)):
            raise ModelError(f"a range from {first} to {end} by {step} needs whole numbers; fix its length with dims")
        first, end, step = (each if isinstance(each, Symbolic) else int(each) for each in (first, end, step))
        return ops.arange(first, end, step, start.dtype)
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
    "Shape": lambda x, start=0, end=None: x.graph.lengths(x.shape[start:end]),
    "Size": lambda x: x.graph.lengths((x.size,))[0],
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
