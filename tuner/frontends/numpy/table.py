"""Every NumPy call that can be traced. An entry takes NumPy's arguments; `protocols.py` applies `out`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy

from tuner import ops
from tuner.frontends.numpy import arrays, numerics
from tuner.frontends.numpy.arrays import tensor
from tuner.frontends.numpy.numerics import on_floats

np: Any = numpy  # mypy takes minutes to join the types of so many overloaded keys
Traced = Callable[..., Any]


def _square(x: Any) -> Any:
    x = x.astype(np.int8) if x.dtype == bool else x
    return ops.multiply(x, x)


def _reciprocal(x: Any) -> Any:
    return 1 / x if x.dtype.kind == "f" else ops.where(abs(x) == 1, x, 0)


UFUNCS: dict[str, Traced] = {
    **{name: getattr(ops, name) for name in ops.__all__ if isinstance(getattr(np, name, None), np.ufunc)},
    "cbrt": on_floats(numerics.cbrt),
    "conjugate": lambda x: +x,
    "copysign": on_floats(numerics.copysign),
    "deg2rad": on_floats(lambda x: x * (math.pi / 180)),
    "degrees": on_floats(lambda x: x * (180 / math.pi)),
    "divmod": lambda x, y: (ops.floor_divide(x, y), ops.remainder(x, y)),
    "exp2": on_floats(lambda x: 2.0**x),
    "fabs": on_floats(abs),
    "float_power": lambda x, y: ops.power(*(tensor(each).astype(np.float64) for each in (x, y))),
    "fmax": numerics.ignoring_nan(ops.maximum),
    "fmin": numerics.ignoring_nan(ops.minimum),
    "heaviside": on_floats(lambda x, y: ops.where(x == 0, y, ops.where(x != x, x, x > 0))),
    "hypot": on_floats(numerics.hypot),
    "isfinite": lambda x: ~(ops.isinf(x) | ops.isnan(x)),
    "log10": on_floats(numerics.logarithm(10)),
    "log2": on_floats(numerics.logarithm(2)),
    "logaddexp": on_floats(numerics.logaddexp),
    "positive": lambda x: +x,
    "rad2deg": on_floats(lambda x: x * (180 / math.pi)),
    "radians": on_floats(lambda x: x * (math.pi / 180)),
    "reciprocal": _reciprocal,
    "rint": on_floats(ops.round),
    "signbit": numerics.signbit,
    "square": _square,
    "trunc": lambda x: ops.where(x < 0, ops.ceil(x), ops.floor(x)),
    "vecdot": lambda x, y: ops.sum(product := ops.multiply(x, y), -1, product.dtype),
    # From scipy.special:
    "erf": ops.erf,
    "expit": ops.sigmoid,
    "ndtr": numerics.named("normal_cdf"),
}
"""By name."""

_sum, _max, _min = numerics.reduction("sum", True), numerics.reduction("max", False), numerics.reduction("min", False)


def _over_axes(function: Traced) -> Traced:
    return lambda a, axis=None, out=None, keepdims=False: function(a, axis, keepdims)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return ops.clip(a, min if a_min is None else a_min, max if a_max is None else a_max)


def _where(condition: Any, *sides: Any) -> Any:
    if not sides:
        return ops.nonzero(condition)
    result = ops.where(condition, *sides)
    result.is_scalar = False  # NumPy gives an array even of no axes
    return result


def _einsum(subscripts: Any, *operands: Any, **named: Any) -> Any:
    """Of one operand, NumPy gives a view unless it sums."""
    result, (read, arrow, kept) = tensor(ops.einsum(subscripts, *operands, **named)), str(subscripts).partition("->")
    if len(operands) == 1 and (set(read.strip()) <= set(kept) if arrow else result.ndim == operands[0].ndim):
        operands[0].storage.may_share(result.storage)
    return result


FUNCTIONS: dict[Any, Traced] = {
    # Those of `ops`:
    **{getattr(np, name): getattr(ops, name) for name in ("argwhere", "nonzero", "unravel_index", "bincount", "pad")},
    **{getattr(np, name): getattr(ops, name) for name in ("repeat", "roll", "tile", "tril", "triu", "unique")},
    **{getattr(np, name): getattr(ops, name) for name in ("meshgrid", "searchsorted", "take_along_axis")},
    **{getattr(np, name): _over_axes(getattr(ops, name)) for name in ("all", "any", "argmax", "argmin")},
    np.argsort: lambda a, axis=-1, kind=None, *, stable=None: ops.argsort(a, axis, kind, stable=stable),
    np.sort: lambda a, axis=-1, kind=None, *, stable=None: ops.sort(a, axis, kind, stable=stable),
    np.clip: _clip,
    np.einsum: _einsum,
    np.cumprod: lambda a, axis=None, dtype=None, out=None: ops.cumprod(a, axis, dtype),
    np.cumsum: lambda a, axis=None, dtype=None, out=None: ops.cumsum(a, axis, dtype),
    **dict.fromkeys((np.round, np.around), lambda a, decimals=0, out=None: ops.round(a, decimals)),
    np.stack: lambda arrays, axis=0, out=None: ops.stack(list(arrays), axis),
    np.take: arrays.take,
    # Reductions:
    np.sum: _sum,
    np.prod: numerics.reduction("prod", True),
    **dict.fromkeys((np.max, np.amax), _max),
    **dict.fromkeys((np.min, np.amin), _min),
    np.mean: numerics.mean,
    np.std: numerics.deviation("std"),
    np.var: numerics.deviation("var"),
    np.average: numerics.average,
    np.count_nonzero: lambda a, axis=None, *, keepdims=False: ops.sum(a != 0, axis, keepdims=keepdims),
    np.median: numerics.median,
    np.nanmax: numerics.nan_extreme("max"),
    np.nanmean: lambda a, axis=None, dtype=None, out=None, keepdims=False: numerics.mean(
        a, axis, dtype, None, keepdims, where=a == a
    ),
    np.nanmin: numerics.nan_extreme("min"),
    np.nansum: lambda a, axis=None, dtype=None, out=None, keepdims=False: _sum(
        a, axis, dtype, None, keepdims, where=a == a
    ),
    np.ptp: lambda a, axis=None, out=None, keepdims=False: ops.max(a, axis, keepdims) - ops.min(a, axis, keepdims),
    # Products and differences:
    np.convolve: numerics.convolve,
    np.correlate: numerics.correlate,
    np.cov: numerics.cov,
    np.cross: numerics.cross,
    np.diff: numerics.diff,
    np.dot: numerics.dot,
    np.gradient: numerics.gradient,
    np.inner: numerics.inner,
    np.interp: numerics.interp,
    np.linalg.norm: numerics.norm,
    np.outer: lambda a, b, out=None: tensor(a).ravel()[:, None] * tensor(b).ravel(),
    np.tensordot: numerics.tensordot,
    np.trace: lambda a, offset=0, axis1=0, axis2=1, dtype=None, out=None: ops.sum(
        ops.diagonal(a, offset, axis1, axis2), -1, dtype
    ),
    np.vdot: lambda a, b: tensor(a).ravel() @ tensor(b).ravel(),
    # Tests and choices:
    np.allclose: lambda a, b, rtol=1e-5, atol=1e-8, equal_nan=False: ops.all(
        numerics.isclose(a, b, rtol, atol, equal_nan)
    ),
    np.flatnonzero: lambda a: ops.nonzero(a.ravel())[0],
    np.isclose: numerics.isclose,
    np.nan_to_num: numerics.nan_to_num,
    np.where: _where,
    np.select: arrays.select,
    # New arrays:
    np.astype: lambda x, dtype, copy=True: x.astype(dtype, copy=copy),
    np.copy: lambda a, order="K", subok=False: a.copy(order),
    np.diag: arrays.diag,
    np.empty_like: arrays.like(0),
    np.full_like: arrays.full_like,
    np.linspace: arrays.linspace,
    np.ones_like: arrays.like(1),
    np.zeros_like: arrays.like(0),
    # Joining:
    np.append: lambda arr, values, axis=None: arrays.concatenate([arr, values], axis),
    np.column_stack: arrays.column_stack,
    np.concatenate: arrays.concatenate,
    np.dstack: arrays.dstack,
    np.hstack: arrays.hstack,
    np.vstack: lambda tup: arrays.concatenate(map(arrays.at_least(2), tup)),
    # Views:
    np.array_split: arrays.array_split,
    np.atleast_1d: arrays.at_least(1),
    np.atleast_2d: arrays.at_least(2),
    np.broadcast_arrays: arrays.broadcast_arrays,
    np.broadcast_to: arrays.broadcast_to,
    np.diagonal: arrays.diagonal,
    np.expand_dims: arrays.expand_dims,
    np.flip: arrays.flip,
    np.fliplr: lambda m: arrays.flip(m, 1),
    np.flipud: lambda m: arrays.flip(m, 0),
    np.lib.stride_tricks.sliding_window_view: lambda x, window_shape, axis=None: x.read_only(
        lambda each: ops.sliding_window_view(each, window_shape, axis)
    ),
    np.matrix_transpose: lambda x: x.mT,
    np.moveaxis: arrays.moveaxis,
    np.ravel: lambda a, order="C": a.ravel(order),
    np.real: lambda val: val,
    np.reshape: lambda a, shape, order="C": a.reshape(shape, order=order),
    np.rot90: arrays.rot90,
    np.split: arrays.split,
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.swapaxes: arrays.swapaxes,
    np.transpose: lambda a, axes=None: a.transpose(axes),
    # Writes:
    np.copyto: arrays.copyto,
    np.fill_diagonal: arrays.fill_diagonal,
    np.put_along_axis: arrays.put_along_axis,
    # Descriptions:
    np.ndim: lambda a: a.ndim,
    np.result_type: numerics.result_type,
    np.shape: lambda a: a.shape,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}


class Reduction(NamedTuple):
    """The functions that do what a ufunc's `reduce` and `accumulate` do."""

    total: Any
    running: Any = None


REDUCTIONS = {
    "add": Reduction(np.sum, np.cumsum),
    "multiply": Reduction(np.prod, np.cumprod),
    "maximum": Reduction(np.max),
    "minimum": Reduction(np.min),
    "logical_and": Reduction(np.all),
    "logical_or": Reduction(np.any),
}
