"""Receives the ufuncs that are called on a tensor, those behind `array + tensor` and `array += tensor` among them."""

import sys
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.ufuncs import REFLECTED
from tuner.backends.ir.sizes.user_code import calling_user
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Value
from tuner.graph.ndarray.call_site import CallSite
from tuner.graph.operations.writes import fitted

LOST_WRITE = (
    "an in-place operator cannot write traced values to a NumPy array that is captured, or kept under another name; "
    "pass it as an argument, make it with np.zeros, or write y = y + z"
)


def tensor_ufunc(tensor: Any, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """A user's call is traced. In the compiler's own code, any ufunc but an operator needs its tensors' values."""
    left, traced = inputs[0], type(tensor)
    if method == "__call__" and ufunc in REFLECTED and isinstance(left, np.ndarray | np.generic):
        in_place = options.get("out", [None])[0] is left and options.keys() <= {"out", "axes"}  # `@=` passes axes
        if in_place or not options:
            result = getattr(tensor, REFLECTED[ufunc])(left)
            return _written(left, result, tensor) if in_place else result
    if calling_user() and tensor.graph.numpy:
        return tensor.graph.numpy.ufunc(ufunc, method, inputs, options)
    if any(isinstance(x, traced) for x in options.get("out", ())):
        raise ArgumentTypeError(f"np.{ufunc.__name__} cannot write to a traced tensor; use tuner.ops")
    values = {name: np.asarray(x) if isinstance(x, traced) else x for name, x in options.items()}
    return getattr(ufunc, method)(*(np.asarray(x) if isinstance(x, traced) else x for x in inputs), **values)


def _written(array: Any, result: Any, operand: Value) -> Any:
    """After `array += tensor` the name refers to a tensor, and the array keeps its old values.

    That is right only if storing to a local name frees the array. Otherwise the write stays in `lost_writes`.
    """
    if not array.flags.writeable:
        raise ArgumentError("an in-place operator cannot write to a read-only array; write y = y + z, not y += z")
    result = result.graph.apply("copy", fitted, result, array, operand)
    root, store = result.graph.root, CallSite.of(sys._getframe(2)).local_store()
    root.array_uses += 1
    owner = array if array.base is None else array.base
    if not (store and isinstance(owner, np.ndarray)):
        raise ArgumentError(LOST_WRITE)

    def freed(reference: object) -> None:
        with suppress(ValueError):  # there may be no frame
            if CallSite.of(sys._getframe(1)) == store:
                del lost[id(reference)]

    lost, reference = root.lost_writes, weakref.ref(owner, freed)
    lost[id(reference)] = reference
    return result.astype(array.dtype)
