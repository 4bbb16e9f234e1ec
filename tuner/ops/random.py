"""Random numbers from a counter-based generator: an element depends only on the seed and on its flat position."""

import math
from collections.abc import Callable
from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_sizes
from tuner.graph.operations.arithmetic import ufunc
from tuner.graph.spec import as_dtype
from tuner.graph.tensor import Tensor
from tuner.ops.counting import positions, traced
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.opening import Open
from tuner.ops.selecting import where
from tuner.templates.operators.bits import Threefry

_UINT64 = np.dtype(np.uint64)


def random_uniform(shape: Any, low: Any = 0.0, high: Any = 1.0, *, seed: Any, dtype: DTypeLike = "float32") -> Any:
    """ONNX's RandomUniform, from `low` to below `high`. A seed gives the same numbers in every call, on every device.

    The seed is an integer, or an integer tensor if calls are to differ. The generator is Threefry-2x32.

    >>> random_uniform(3, 10, 20, seed=0, dtype="float64").round(2).tolist()
    [16.0, 17.53, 19.85]
    """
    return _dispatch("random_uniform", _uniform, shape, {"low": low, "high": high}, seed, dtype)


def random_normal(shape: Any, mean: Any = 0.0, scale: Any = 1.0, *, seed: Any, dtype: DTypeLike = "float32") -> Any:
    """ONNX's RandomNormal, by the Box-Muller transform. The seed is as in `random_uniform`.

    >>> x = random_normal(10_000, 5, 2, seed=1)
    >>> round(x.mean()), round(x.std())
    (5, 2)
    """
    return _dispatch("random_normal", _normal, shape, {"mean": mean, "scale": scale}, seed, dtype)


def random_bits(counters: Tensor, key: Tensor) -> Tensor:
    return key.graph.add(Threefry(), [counters.astype(_UINT64), key.astype(_UINT64)], counters.shape, _UINT64)


def _dispatch(
    name: str, build: Callable[..., Tensor], shape: Any, given: dict[str, Any], seed: Any, dtype: DTypeLike
) -> Any:
    if (to := as_dtype(dtype)).kind != "f":
        raise ArgumentTypeError(f"dtype is {to}; pass a float, and cast the result")
    key = as_operand(np.uint64(int(seed) % 2**64) if isinstance(seed, Integral) else seed, "seed")
    if key.ndim or key.dtype.kind not in "iu":
        raise ArgumentTypeError(f"seed is {seed!r:.60}; pass one integer")
    working = np.result_type(to, np.float32)
    operands = {
        name: as_operand(working.type(x) if isinstance(x, int | float) else x, name) for name, x in given.items()
    }
    return dispatch(name, build, {"seed": traced(key), **operands}, Open(as_sizes(shape, "shape")), to)


def _fractions(key: Tensor, shape: Shape, dtype: np.dtype[Any], draws: int) -> list[Tensor]:
    """So many numbers in [0, 1) for each element, with all the digits of the dtype."""
    for length in shape:
        key.graph.require(length, lambda: f"shape {shape} has a negative length")
    digits, counters = np.finfo(dtype).nmant + 1, positions(key.graph, math.prod(shape)).reshape(shape) * draws
    words = (random_bits(counters + draw, key) >> 64 - digits for draw in range(draws))
    return [each.astype(np.int64 if digits > 31 else np.int32).astype(dtype) * 2.0**-digits for each in words]


def _parameter(x: Tensor, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    return views.broadcast_to(x.astype(dtype), shape)


def _uniform(key: Tensor, low: Tensor, high: Tensor, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    (fraction,) = _fractions(key, shape, working := np.result_type(dtype, np.float32), 1)
    low, high = _parameter(low, shape, working), _parameter(high, shape, working)
    x = (fraction * (high - low) + low).astype(dtype)
    result: Tensor = where(x == high.astype(dtype), low.astype(dtype), x)  # rounding may reach the end
    return result


def _normal(key: Tensor, mean: Tensor, scale: Tensor, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    a, b = _fractions(key, shape, working := np.result_type(dtype, np.float32), 2)
    x = ufunc("sqrt", ufunc("log", 1 - a) * -2) * ufunc("cos", b * (2 * math.pi))
    return (x * _parameter(scale, shape, working) + _parameter(mean, shape, working)).astype(dtype)
