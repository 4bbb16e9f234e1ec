"""The traced forms of NumPy's constructors. `like=` reaches them, and so do the replacements in `constructors.py`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tuner import ops
from tuner.frontends.numpy.arrays import current_graph, filled, tensor
from tuner.graph.tensor import Tensor


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return filled(current_graph(), shape, fill_value, dtype).copy(order)


def _of(value: int) -> Callable[..., Tensor]:
    return lambda shape, dtype=None, order="C": _full(shape, value, np.dtype(dtype), order)


def _as_tensor(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *given, **named: tensor(function(*given, **named))


def _array(given: Any, dtype: Any = None, *, copy: Any = True, order: str = "K") -> Tensor:
    copy = copy is not np._CopyMode.IF_NEEDED and copy  # SciPy passes this one, which has no truth value
    x, is_given = current_graph().tensor(given, "the array"), isinstance(given, Tensor)
    if is_given and not (copy or x.is_scalar) and np.dtype(x.dtype if dtype is None else dtype) == x.dtype:
        return x.ravel(order).reshape(x.shape, order=order) if order in ("C", "F") else x
    result: Tensor = x.astype(x.dtype if dtype is None else dtype).copy(order)
    result.is_scalar = False
    return result


def _as_array(given: Any, dtype: Any = None, order: str | None = None) -> Tensor:
    return _array(given, dtype, copy=None, order=order or "K")


FROM_SHAPES: dict[str, Callable[..., Any]] = {
    "zeros": _of(0),
    "empty": _of(0),
    "ones": _of(1),
    "full": _full,
    "eye": _as_tensor(np.eye),
    "identity": _as_tensor(np.identity),
}
FROM_VALUES: dict[str, Callable[..., Any]] = {
    "array": _array,
    "asarray": _as_array,
    "asanyarray": _as_array,
    "ascontiguousarray": lambda given, dtype=None: _as_array(given, dtype, "C"),
    "arange": lambda *given, **named: tensor(ops.arange(*given, **named)),
}
CONSTRUCTORS = FROM_SHAPES | FROM_VALUES
"""By name."""
