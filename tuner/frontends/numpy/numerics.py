"""NumPy's functions that `ops` lacks, composed from those that it has."""

import math
import string
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner import ops
from tuner.errors import ArgumentError
from tuner.frontends.numpy.arrays import at_least, concatenate, moveaxis, tensor
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axes, as_axis, require_numbers
from tuner.graph.operations.arithmetic import in_dtype, promoted, ufunc
from tuner.graph.operations.reductions import computable, extreme
from tuner.graph.spec import is_python_number
from tuner.graph.tensor import Tensor, along
from tuner.templates.operators.identities import neutral

_NOTHING: Any = object()


def on_floats(formula: Callable[..., Any]) -> Callable[..., Tensor]:
    """A ufunc that takes its operands to a float dtype, as `np.sqrt` does. Halves are computed in float32."""

    def traced(*operands: Any) -> Tensor:
        like = np.sqrt if len(operands) == 1 else np.arctan2
        dtype = like.resolve_dtypes((*map(promotes_as, operands), None))[-1]
        return tensor(formula(*map(computable, in_dtype(operands, dtype)))).astype(dtype)

    return traced


def promotes_as(x: Any) -> Any:
    """What `resolve_dtypes` takes for an operand: its dtype, or the type of a Python int or float."""
    if is_python_number(x) or x.was_number:
        return {"i": int, "u": int, "f": float}.get(np.dtype(getattr(x, "dtype", type(x))).kind, np.dtype(bool))
    return require_numbers(x.dtype, "an operand")


def named(name: str) -> Callable[..., Tensor]:
    """One of the compiler's own elementwise functions."""
    return lambda x: x.graph.apply(name, ufunc, name, x)


def signbit(x: Tensor) -> Any:
    return (x < 0) | (1 / x < 0) if x.dtype.kind == "f" else x < 0


def copysign(x: Tensor, y: Tensor) -> Any:
    return ops.where(signbit(y), -abs(x), abs(x))


def hypot(x: Tensor, y: Tensor) -> Any:
    """Scaled by the larger operand, so that no square overflows."""
    large, small = ops.maximum(abs(x), abs(y)), ops.minimum(abs(x), abs(y))
    length = ops.where(large == 0, 0, large * ops.sqrt(1 + (small / large) ** 2))
    return ops.where(ops.isinf(x) | ops.isinf(y), math.inf, length)


def logaddexp(x: Tensor, y: Tensor) -> Any:
    return ops.where(x == y, x + math.log(2), ops.maximum(x, y) + ops.log1p(ops.exp(-abs(x - y))))


def logarithm(base: int) -> Callable[[Tensor], Any]:
    """A whole power of the base gives a whole number, which people round down."""

    def traced(x: Tensor) -> Any:
        nearest = ops.round(estimate := ops.log(x) / math.log(base))
        return ops.where(float(base) ** nearest == x, nearest, estimate)

    return traced


def cbrt(x: Tensor) -> Any:
    root = abs(x) ** (1 / 3)
    refined = root - (root - abs(x) / (root * root)) / 3
    return copysign(ops.where(ops.isnan(refined), root, refined), x)


def ignoring_nan(choose: Callable[..., Any]) -> Callable[..., Any]:
    def traced(*operands: Any) -> Any:
        x, y = promoted(operands)
        return ops.where(x != x, y, ops.where(y != y, x, choose(x, y)))

    return traced


def reduction(kind: str, has_dtype: bool) -> Callable[..., Any]:
    """Sum, product or an extreme, with `initial` and `where`."""
    total = getattr(ops, kind)
    combine = {"sum": ops.add, "prod": ops.multiply, "max": ops.maximum, "min": ops.minimum}[kind]

    def traced(a: Any, axis: Any, dtype: Any, keepdims: bool, initial: Any, where: Any) -> Any:
        a = tensor(a)
        a = a if where is True else ops.where(where, a, np.array(neutral(kind, a.dtype), a.dtype))
        if has_dtype:
            result = total(a, axis, dtype, keepdims)
        elif initial is _NOTHING:
            result = total(a, axis, keepdims)
        else:
            result = a.graph.apply(kind, _extreme_or_neutral, a, kind, axis, keepdims)
        return result if initial is _NOTHING else combine(result, tensor(initial).astype(result.dtype))

    def with_dtype(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        keepdims: bool = False,
        initial: Any = _NOTHING,
        where: Any = True,
    ) -> Any:
        return traced(a, axis, dtype, keepdims, initial, where)

    def without(
        a: Any, axis: Any = None, out: Any = None, keepdims: bool = False, initial: Any = _NOTHING, where: Any = True
    ) -> Any:
        return traced(a, axis, None, keepdims, initial, where)

    return with_dtype if has_dtype else without


def _extreme_or_neutral(a: Tensor, kind: str, axis: Any, keepdims: bool) -> Tensor:
    """Over no elements it is the dtype's lowest or highest, where `ops` gives an error."""
    axes = tuple(range(a.ndim)) if axis is None else tuple(sorted(as_axes(axis, a.ndim)))
    shape = tuple(1 if each in axes else n for each, n in enumerate(a.shape) if keepdims or each not in axes)
    if any(a.shape[each] == 0 for each in axes):
        return views.broadcast_to(a.literal(np.array(neutral(kind, a.dtype), a.dtype)), shape)
    return views.reshape(extreme(a, kind, axes), shape)


def mean(
    a: Any, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False, *, where: Any = True
) -> Any:
    plain = ops.mean(a := tensor(a), axis, dtype, keepdims)
    if where is True:
        return plain
    count = ops.sum(ops.broadcast_to(tensor(where), a.shape), axis, plain.dtype, keepdims)
    return ops.sum(ops.where(where, a, 0), axis, plain.dtype, keepdims) / count


def deviation(kind: str) -> Callable[..., Any]:
    """`std` or `var`, with `where`."""

    def traced(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: Any = None,
        ddof: Any = 0,
        keepdims: bool = False,
        *,
        where: Any = True,
    ) -> Any:
        plain = getattr(ops, kind)(a := tensor(a), axis, dtype, ddof, keepdims)
        if where is True:
            return plain
        a = a.astype(np.result_type(plain.dtype, np.float32))
        squares = ops.where(where, (a - mean(a, axis, keepdims=True, where=where)) ** 2, 0)
        count = ops.sum(ops.broadcast_to(tensor(where), a.shape), axis, a.dtype, keepdims)
        variance = ops.sum(squares, axis, keepdims=keepdims) / ops.maximum(count - ddof, 0)
        return (ops.sqrt(variance) if kind == "std" else variance).astype(plain.dtype)

    return traced


def nan_extreme(kind: str) -> Callable[..., Any]:
    def traced(a: Tensor, axis: Any = None, out: Any = None, keepdims: bool = False) -> Any:
        found = reduction(kind, False)(a, axis, None, keepdims, where=a == a)
        return ops.where(ops.all(a != a, axis, keepdims), math.nan, found) if a.dtype.kind == "f" else found

    return traced


def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return ops.mean(a, axis, keepdims=keepdims)
    a, weights = tensor(a), tensor(weights)
    if weights.ndim == 1 != a.ndim:
        weights = moveaxis(at_least(a.ndim)(weights), -1, axis)
    dtype = np.result_type(a.dtype, weights.dtype, *[np.float64] * (a.dtype.kind != "f"))
    return ops.sum(a.astype(dtype) * weights, axis, keepdims=keepdims) / ops.sum(weights, axis, dtype, keepdims)


def median(a: Tensor, axis: Any = None, out: Any = None, overwrite_input: bool = False, keepdims: bool = False) -> Any:
    axes = tuple(range(a.ndim)) if axis is None else as_axes(axis, a.ndim)
    last = moveaxis(a, axes, tuple(range(-len(axes), 0)))
    rows = ops.sort(last.reshape(*last.shape[: a.ndim - len(axes)], math.prod(a.shape[each] for each in axes)))
    length = rows.shape[-1]
    middle = ops.mean(rows[..., (length - 1) // 2 : length // 2 + 1], -1)
    middle = ops.where(rows[..., -1] != rows[..., -1], math.nan, middle) if a.dtype.kind == "f" else middle
    return ops.expand_dims(middle, axes) if keepdims else middle


def dot(a: Any, b: Any, out: Any = None) -> Any:
    a, b = tensor(a), tensor(b)
    if not (a.ndim and b.ndim):
        return a.copy() * b.copy()
    return a @ b if b.ndim <= 2 else tensordot(a, b, ([-1], [-2]))


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    a, b = tensor(a), tensor(b)
    left, right = (range(a.ndim - axes, a.ndim), range(axes)) if isinstance(axes, int) else axes
    first, second = list(string.ascii_lowercase[: a.ndim]), list(string.ascii_uppercase[: b.ndim])
    for one, other in zip(as_axes(left, a.ndim), as_axes(right, b.ndim), strict=True):
        second[other] = first[one]
    kept = [letter for letter in first + second if (letter in first) != (letter in second)]
    return ops.einsum(f"{''.join(first)},{''.join(second)}->{''.join(kept)}", a, b)


def inner(a: Any, b: Any) -> Any:
    return tensordot(a, b, ([-1], [-1])) if tensor(a).ndim and tensor(b).ndim else dot(a, b)


def cross(a: Any, b: Any, *, axis: int = -1) -> Any:
    x, y = (moveaxis(tensor(each), axis, -1) for each in (a, b))
    if (x.shape[-1], y.shape[-1]) != (3, 3):
        raise ArgumentError(f"cross takes vectors of 3 elements, not {x.shape[-1]} and {y.shape[-1]}")
    parts = [x[..., i] * y[..., j] - x[..., j] * y[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return ops.stack(parts, axis)


def norm(x: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = abs(x if x.dtype.kind == "f" else x.astype(np.float64))
    axes = tuple(range(x.ndim)) if axis is None else as_axes(axis, x.ndim)
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        return ops.sqrt(ops.sum(x * x, axes, keepdims=keepdims))
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        totals = ops.sum(x, axes[abs(ord) != 1], keepdims=True)
        return (ops.max if ord > 0 else ops.min)(totals, axes, keepdims)
    if len(axes) != 1 or isinstance(ord, str):
        raise ArgumentError(f"the norm of order {ord!r} over {len(axes)} axes cannot be traced; call it outside")
    if math.isinf(ord):
        return (ops.max if ord > 0 else ops.min)(x, axes, keepdims)
    total = ops.sum(x != 0 if ord == 0 else x if ord == 1 else x**ord, axes, x.dtype, keepdims)
    return total if ord in (0, 1) else total ** (1 / ord)


def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = _NOTHING, append: Any = _NOTHING) -> Any:
    a = tensor(a)
    axis = as_axis(axis, a.ndim)
    edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
    parts = [tensor(each) for each in (prepend, a, append) if each is not _NOTHING]
    a = concatenate([x if x.ndim else ops.broadcast_to(x.copy(), edge) for x in parts], axis) if n else a
    for _ in range(n):
        later, earlier = along(a, axis, slice(1, None)), along(a, axis, slice(None, -1))
        a = later != earlier if a.dtype == bool else later - earlier
    return a


def gradient(f: Tensor, *varargs: Any, axis: Any = None) -> Any:
    """For even spacings, and edges of the first order."""
    f, axes = (
        f if f.dtype.kind == "f" else f.astype(np.float64),
        range(f.ndim) if axis is None else as_axes(axis, f.ndim),
    )
    spacings = list(varargs or [1.0]) * (len(axes) if len(varargs) < 2 else 1)
    if any(np.ndim(each) for each in spacings):
        raise ArgumentError("gradient takes a number as each axis's spacing here; divide by the coordinates' gradient")

    def slope(axis: int, spacing: Any) -> Tensor:
        def part(start: int | None, stop: int | None) -> Tensor:
            return along(f, axis, slice(start, stop))

        inside = (part(2, None) - part(None, -2)) / (2.0 * spacing)
        ends = (part(1, 2) - part(0, 1)) / spacing, (part(-1, None) - part(-2, -1)) / spacing
        return concatenate([ends[0], inside, ends[1]], axis).astype(f.dtype)

    slopes = tuple(map(slope, axes, spacings))
    return slopes[0] if len(slopes) == 1 else slopes


def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    a, v = promoted([tensor(a), tensor(v)])
    if mode not in ("valid", "same", "full") or (a.ndim, v.ndim) != (1, 1):
        raise ArgumentError(f"mode is {mode!r}, on {a.spec} and {v.spec}; pass vectors, and 'valid', 'same' or 'full'")
    if isinstance(a.shape[0], int) and a.shape[0] < v.shape[0]:
        return correlate(v, a, mode)[::-1]
    taps = v.shape[0]
    before, after = {"valid": (0, 0), "same": (taps // 2, (taps - 1) // 2), "full": (taps - 1, taps - 1)}[mode]
    return ops.sliding_window_view(ops.pad(a, (before, after)), taps) @ v


def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = tensor(a), tensor(v)
    long, short = (v, a) if isinstance(a.shape[0], int) and a.shape[0] < v.shape[0] else (a, v)
    return correlate(long, short[::-1], mode)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    x, xp, fp = (tensor(each).astype(np.float64) for each in (x, xp, fp))
    low = ops.clip(ops.searchsorted(xp, x, "right") - 1, 0, ops.maximum(xp.shape[0] - 2, 0))
    high = ops.minimum(low + 1, xp.shape[0] - 1)
    line = (fp[high] - fp[low]) / (xp[high] - xp[low]) * (x - xp[low]) + fp[low]
    line = ops.where(x < xp[0], fp[0] if left is None else left, ops.where(x == xp[-1], fp[-1], line))
    line = ops.where((x == xp[low]) & (x != xp[-1]), fp[low], line)
    return ops.where(x > xp[-1], fp[-1] if right is None else right, line)


def cov(m: Tensor, *, rowvar: bool = True, bias: bool = False, ddof: int | None = None) -> Any:
    x = at_least(2)(m if rowvar or m.ndim < 2 else m.T).astype(np.float64)
    centred = x - ops.mean(x, 1, keepdims=True)
    product = centred @ centred.T / (x.shape[1] - (int(not bias) if ddof is None else ddof))
    return product[0, 0] if x.shape[0] == 1 else product


def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b = promoted([a if isinstance(a, float | int) else tensor(a), b if isinstance(b, float | int) else tensor(b)])
    b = b if b.dtype.kind == "f" else b.astype(np.float64)
    close = ((abs(a - b) <= atol + rtol * abs(b)) & ~ops.isinf(b)) | (a == b)
    return close | ((a != a) & (b != b)) if equal_nan else close


def nan_to_num(
    x: Tensor, copy: bool | None = True, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Any:
    result = x.copy("K")
    if x.dtype.kind == "f":
        largest = float(np.finfo(x.dtype).max)
        finite = ops.where(x == -math.inf, -largest if neginf is None else neginf, x)
        result = ops.where(x != x, nan, ops.where(x == math.inf, largest if posinf is None else posinf, finite))
    if copy or x.is_scalar:
        return result
    return x.overwrite(result.astype(x.dtype)) if x.dtype.kind == "f" else x


def result_type(*arrays_and_dtypes: Sequence[Any]) -> np.dtype[Any]:
    def kind(x: Any) -> Any:
        return (x.dtype.type(0).item() if x.was_number else x.dtype) if isinstance(x, Tensor) else x

    return np.result_type(*map(kind, arrays_and_dtypes))
