"""Operators that reduce axes, or normalise along them."""

import math
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.errors import ArgumentError
from tuner.graph.operations import reductions
from tuner.graph.operations.arguments import as_axes, as_axis, as_real, broadcast, require_numbers
from tuner.graph.tensor import Tensor
from tuner.ops.eager import as_operand, dispatch
from tuner.templates.reduction.meaning import Normalise


def sum(x: Any, axis: Any = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
    """Over an axis, several or all. The error of a float sum does not grow with its length.

    >>> sum([[1, 2], [3, 4]], axis=1).tolist()
    [3, 7]
    """
    return _reduce("sum", x, axis, dtype, keepdims)


def mean(x: Any, axis: Any = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
    """The sum over the number of its terms.

    >>> mean([[1, 2], [3, 5]], axis=0).tolist()
    [2.0, 3.5]
    """
    return _reduce("mean", x, axis, dtype, keepdims)


def prod(x: Any, axis: Any = None, dtype: DTypeLike | None = None, keepdims: bool = False) -> Any:
    """Over an axis, several or all. Floats are multiplied in any order, with a rounding for each factor.

    >>> prod([[1, 2], [3, 4]], axis=1).tolist()
    [2, 12]
    """
    return _reduce("prod", x, axis, dtype, keepdims)


def any(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Whether any element is not zero.

    >>> any([[0, 2], [0, 0]], axis=1).tolist()
    [True, False]
    """
    return _reduce("any", x, axis, None, keepdims)


def all(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Whether no element is zero.

    >>> all([[1, 2], [3, 0]], axis=1).tolist()
    [True, False]
    """
    return _reduce("all", x, axis, None, keepdims)


def var(x: Any, axis: Any = None, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False) -> Any:
    """The sum of the squared deviations from the mean, over their number less `ddof`.

    >>> var([1, 2, 3, 6]).tolist()
    3.5
    """
    return _deviation("var", x, axis, dtype, ddof, keepdims)


def std(x: Any, axis: Any = None, dtype: DTypeLike | None = None, ddof: float = 0, keepdims: bool = False) -> Any:
    """The square root of `var`.

    >>> std([[1, 3, 5], [2, 2, 2]], axis=1, ddof=1).tolist()
    [2.0, 0.0]
    """
    return _deviation("std", x, axis, dtype, ddof, keepdims)


def max(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The largest element, or NaN if there is one.

    >>> max([[1, 5], [3, 4]], axis=1).tolist()
    [5, 4]
    """
    return _reduce("max", x, axis, None, keepdims)


def min(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """The smallest element, or NaN if there is one.

    >>> min([[1, 5], [3, 4]], keepdims=True).tolist()
    [[1]]
    """
    return _reduce("min", x, axis, None, keepdims)


def argmax(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """Where the first of the largest elements lies, or the first NaN.

    >>> argmax([[1, 5, 5], [4, 3, 0]], axis=1).tolist()
    [1, 0]
    """
    return _reduce("argmax", x, axis, None, keepdims)


def argmin(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
    """Where the first of the smallest elements lies, or the first NaN.

    >>> argmin([[1, 5, 5], [4, 3, 0]]).tolist()
    5
    """
    return _reduce("argmin", x, axis, None, keepdims)


def softmax(x: Any, axis: Any = -1) -> Any:
    """`exp(x)` over its sum along an axis, or several, computed so that nothing overflows.

    >>> softmax([[1000.0, 1000.0], [0.0, -1000.0]]).tolist()
    [[0.5, 0.5], [1.0, 0.0]]
    """
    x = as_operand(x, "x")
    return dispatch("softmax", normalised, {"x": x}, tuple(sorted(as_axes(axis, x.ndim))), "softmax")


def log_softmax(x: Any, axis: Any = -1) -> Any:
    """The logarithm of `softmax`, which stays finite where that is 0.

    >>> log_softmax([0.0, -1000.0]).tolist()
    [0.0, -1000.0]
    """
    x = as_operand(x, "x")
    return dispatch("log_softmax", normalised, {"x": x}, tuple(sorted(as_axes(axis, x.ndim))), "log_softmax")


def layer_norm(x: Any, scale: Any = None, bias: Any = None, axis: int = -1, epsilon: float = 1e-5) -> Any:
    """ONNX's LayerNormalization: `(x - mean) / sqrt(variance + epsilon) * scale + bias`, over the axes from `axis` on.

    >>> layer_norm([[1.0, 3.0], [10.0, 6.0]], [2.0, 2.0], epsilon=0).tolist()
    [[-2.0, 2.0], [2.0, -2.0]]
    """
    if not (isinstance(epsilon, Real) and 0 <= epsilon < math.inf):
        raise ArgumentError(f"epsilon is {epsilon!r}; pass a small number that is not negative")
    given = {"x": x, "scale": scale, "bias": bias}
    operands = {name: as_operand(value, name) for name, value in given.items() if value is not None or name == "x"}
    axes = tuple(range(as_axis(axis, operands["x"].ndim), operands["x"].ndim))
    return dispatch("layer_norm", _layer_norm, operands, tuple(operands)[1:], axes, float(epsilon))


def _reduce(kind: str, x: Any, axis: Any, dtype: DTypeLike | None, keepdims: bool) -> Any:
    x = as_operand(x, "x")
    return dispatch(kind, reductions.reduce, {"x": x}, *reductions.settings(kind, x.ndim, axis, dtype, keepdims))


def _deviation(kind: str, x: Any, axis: Any, dtype: DTypeLike | None, ddof: float, keepdims: bool) -> Any:
    x = as_operand(x, "x")
    settings = reductions.settings(kind, x.ndim, axis, dtype, keepdims)
    return dispatch(kind, reductions.deviation, {"x": x}, *settings, as_real(ddof, "ddof"))


def _as_floats(x: Tensor) -> Tensor:
    return x.astype(np.result_type(require_numbers(x.dtype, "x"), np.float16))


def normalised(x: Tensor, axes: tuple[int, ...], kind: Any, epsilon: float = 0.0) -> Tensor:
    working = reductions.computable(x := _as_floats(x))
    return x.graph.add(Normalise(axes, kind, epsilon), [working], x.shape, working.dtype).astype(x.dtype)


def _layer_norm(x: Tensor, *rest: Any) -> Tensor:
    *tensors, names, axes, epsilon = rest
    x = _as_floats(x)
    y = normalised(reductions.computable(x), axes, "standardise", epsilon)
    for name, each in zip(names, tensors, strict=True):
        mismatch = partial("{} has shape {}; pass shape {}".format, name, each.shape, x.shape[axes[0] :])
        shape = broadcast(x.graph, x=x.shape, **{name: each.shape})
        x.graph.require(x.ndim - len(shape), mismatch)
        y = y.with_shape(tuple(x.graph.common_length(pair, mismatch) for pair in zip(shape, y.shape, strict=True)))
        y = y * each.astype(y.dtype) if name == "scale" else y + each.astype(y.dtype)
    return y.astype(x.dtype)
