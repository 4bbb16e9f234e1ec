"""How NumPy's ufuncs reach a size expression. Tensors receive them in the same way."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.user_code import calling_user

REFLECTED: dict[np.ufunc, str] = {
    np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__", np.divide: "__rtruediv__",
    np.floor_divide: "__rfloordiv__", np.remainder: "__rmod__", np.power: "__rpow__", np.matmul: "__rmatmul__",
    np.left_shift: "__rlshift__", np.right_shift: "__rrshift__",
    np.bitwise_and: "__rand__", np.bitwise_or: "__ror__", np.bitwise_xor: "__rxor__",
    np.less: "__gt__", np.less_equal: "__ge__", np.greater: "__lt__", np.greater_equal: "__le__",
    np.equal: "__eq__", np.not_equal: "__ne__",
}  # fmt: skip
"""The ufuncs behind `array + x` and the like, and the method of `x` for each."""


class UfuncHook:
    """`__array_ufunc__`. NumPy reads the class's. A masked array reads the instance's, and defers only to None."""

    def __init__(self, receive: Callable[..., Any]) -> None:
        self._receive = receive

    def __get__(self, instance: object, owner: type) -> Any:
        return self._receive if instance is None else None


def size_ufunc(size: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """A NumPy integer's operator gives a size again. Any other call of a user's is traced."""
    left, is_operator = inputs[0], method == "__call__" and not options and hasattr(size, REFLECTED.get(ufunc, ""))
    if is_operator and isinstance(left, np.ndarray | np.generic):
        return getattr(size, REFLECTED[ufunc])(np.asanyarray(left)[()])  # a comparison makes its scalar an array
    return trace.ufunc(ufunc, method, inputs, options) if (trace := calling_user()) else NotImplemented
