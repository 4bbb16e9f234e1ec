"""ONNX's reductions, norms and running totals. See `operators.py` for the form of each."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tuner import ops
from tuner.frontends.arithmetic import rounded_once, widened
from tuner.frontends.onnx.tensors import scalar
from tuner.graph.operations import reductions
from tuner.graph.operations.arguments import as_axis, whole_numbers
from tuner.graph.tensor import Tensor, along
from tuner.ops.pooling import pool_of
from tuner.ops.windows import Sliding
from tuner.templates.operators.identities import neutral


def _reduction(function: Callable[[Tensor, Any], Any]) -> Callable[..., Any]:
    """Makes an ONNX reduction from `function`, which takes x and the axes, and keeps the reduced axes."""

    def convert(x: Tensor, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        given = () if axes is None else tuple({as_axis(axis, x.ndim) for axis in whole_numbers(axes, "axes")})
        over = given or (() if noop_with_empty_axes else tuple(range(x.ndim)))
        y = function(widened(x), over).astype(x.dtype)
        return y if keepdims else y.squeeze(over)

    return convert


def _as_float(x: Tensor) -> Tensor:
    return x if x.dtype.kind == "f" else x.astype(np.float64)


def _sum(x: Tensor, axes: Any) -> Any:
    return x.sum(axes, keepdims=True)


def _mean(x: Tensor, axes: Any) -> Any:
    return x.mean(axes, keepdims=True) if x.dtype.kind == "f" else x.graph.apply("mean", _integer_mean, x, axes)


def _integer_mean(x: Tensor, axes: Any) -> Any:
    """The mean, truncated towards zero. Quotients and remainders are summed separately, so that nothing overflows."""
    count, x = math.prod(x.shape[axis] for axis in axes), x.astype(f"{x.dtype.kind}8")
    quotients, remainders = (_sum(x // count, axes), _sum(x % count, axes))
    floor = quotients + remainders // count
    return floor + ((floor < 0) & (remainders % count != 0))


def _norm(x: Tensor, axes: Any) -> Any:
    near = ops.sqrt(_sum(_as_float(x) * _as_float(x), axes))
    if x.dtype.kind == "f":
        return near
    # The float64 root may lie just below an integer root, so one Newton step follows. The squares wrap, but
    # their difference is small enough to be exact.
    squares, root = _sum(x.astype(np.int64) ** 2, axes), near.astype(np.int64)
    root = root + (squares - root * root) // (2 * root)
    root = root - (squares - root * root < 0)
    is_exact = near < min(np.iinfo(x.dtype).max, 2.0**53)
    return ops.where(is_exact, root.astype(x.dtype), near.astype(x.dtype))


def _extreme(kind: str) -> Callable[[Tensor, Any], Any]:
    def extreme(x: Tensor, axes: Any) -> Any:
        if all(x.shape[axis] != 0 for axis in axes):
            return x.graph.apply(kind, reductions.extreme, x, kind, tuple(sorted(axes)))
        return ops.full(_sum(x, axes).shape, kind == "min" if x.dtype == bool else neutral(kind, x.dtype), x.dtype)

    return extreme


def _log_sum_exp(x: Tensor, axes: Any) -> Any:
    """The largest element's term, exp(0) = 1, is kept out of the sum, where it would swamp the small terms' digits."""
    top = _extreme("max")(x := _as_float(x), axes)
    ties, small = _sum((x == top).astype(x.dtype), axes), _sum(ops.where(x == top, 0, ops.exp(x - top)), axes)
    return top + ops.log1p(small + (ties - 1))


def _position(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tensor, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        if select_last_index:
            return x.shape[axis] - 1 - function(ops.flip(x, axis), axis, keepdims)
        return function(x, axis, keepdims)

    return convert


def _running(function: Callable[..., Any], start: int) -> Callable[..., Any]:
    @rounded_once
    def convert(x: Tensor, axis: Any, exclusive: int = 0, reverse: int = 0) -> Any:
        axis = as_axis(scalar(axis, "axis"), x.ndim)
        x = ops.flip(x, axis) if reverse else x
        if exclusive:
            x = along(ops.pad(x, [(int(a == axis), 0) for a in range(x.ndim)], constant_values=start), axis, slice(-1))
        total = function(x, axis, x.dtype)
        return ops.flip(total, axis) if reverse else total

    return convert


def _lp_norm(x: Tensor, p: float, total: Callable[[Tensor], Any]) -> Any:
    return total(abs(x)) if p == 1 else total(abs(x) ** p) ** (1 / p)


@rounded_once
def _lp_normalise(x: Tensor, axis: int = -1, p: int = 2) -> Any:
    norm = _lp_norm(x, p, partial(_sum, axes=axis))
    return ops.where(norm == 0, 0, x / norm)


@rounded_once
def _lp_pool(x: Tensor, kernel_shape: Any, p: int = 2, **window: Any) -> Any:
    def total(powers: Tensor) -> Any:
        steps = window.get("strides"), window.get("dilations"), window.get("pads"), window.get("auto_pad", "NOTSET")
        op = pool_of("sum", x, tuple(kernel_shape), Sliding.of(x.ndim - 2, *steps), bool(window.get("ceil_mode")))
        padding: Any = {"strides": op.strides, "dilations": op.dilations, "pads": op.pads, "count_include_pad": True}
        return ops.average_pool(powers, kernel_shape, **padding) * math.prod(kernel_shape)

    return _lp_norm(x, p, total)


REDUCTIONS: dict[str, Any] = {
    "CumProd": _running(ops.cumprod, 1),
    "CumSum": _running(ops.cumsum, 0),
    "GlobalLpPool": rounded_once(lambda x, p=2: _lp_norm(x, p, partial(_sum, axes=range(2, x.ndim)))),
    "LpNormalization": _lp_normalise,
    "LpPool": _lp_pool,
    "ReduceProd": _reduction(lambda x, axes: x.prod(axes, keepdims=True)),
    "ArgMax": _position(ops.argmax),
    "ArgMin": _position(ops.argmin),
    "ReduceL1": _reduction(lambda x, axes: _sum(abs(x), axes)),
    "ReduceL2": _reduction(_norm),
    "ReduceLogSum": _reduction(lambda x, axes: ops.log(_sum(_as_float(x), axes))),
    "ReduceLogSumExp": _reduction(_log_sum_exp),
    "ReduceMax": _reduction(_extreme("max")),
    "ReduceMean": _reduction(_mean),
    "ReduceMin": _reduction(_extreme("min")),
    "ReduceSum": _reduction(_sum),
    "ReduceSumSquare": _reduction(lambda x, axes: _sum(x * x, axes)),
}
