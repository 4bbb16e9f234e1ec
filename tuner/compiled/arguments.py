"""Checks the arrays that a compiled program is called with."""

from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.memory import HOST, Memory, is_on_device
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.spec import NUMBERS, Spec, as_array, is_python_number, number_as


def check_array(array: Array, spec: Spec, name: str) -> None:
    advice = "or compile for it (tuner.jit does so by itself)" if name != "out" else "or leave it out"
    if not spec.takes(array.shape):
        raise ArgumentError(f"{name} has shape {array.shape}; pass shape {spec.shape}, {advice}")
    if array.dtype != spec.dtype and array.dtype.newbyteorder("=") != spec.dtype:
        raise ArgumentTypeError(f"{name} has dtype {array.dtype}; pass {spec.dtype}, {advice}")


def _on_device(array: Any, spec: Spec, name: str, memory: Memory) -> Any:
    if (array.size and not array.flags.c_contiguous) or not array.dtype.isnative:
        raise ArgumentError(f"{name} is a device array that is not contiguous; slice or transpose it in the program")
    if array.dtype == np.int8 and spec.dtype == np.bool_:  # what pyopencl's comparisons give
        array = memory.viewed(array, array.shape, spec.dtype)
    check_array(array, spec, name)
    return array


def checked_argument(value: Any, spec: Spec, name: str, memory: Memory = HOST) -> Any:
    if memory is not HOST and is_on_device(value):
        array = _on_device(value, spec, name, memory)
    else:
        array = as_array(value, name)
        # Python numbers have no dtype of their own, so they convert to any dtype of their kind or of a wider kind.
        if (isinstance(value, list | tuple) or is_python_number(value)) and spec.dtype in NUMBERS:
            kinds = {"b": "biuf", "i": "iuf", "u": "iuf", "f": "f"}.get(array.dtype.kind, "")
            if spec.dtype.kind in kinds or not array.size:
                array = number_as(value, spec.dtype, name)
        check_array(array, spec, name)
        if spec.dtype not in NUMBERS:
            array = np.asarray(array, spec.dtype)
    return array if spec.dtype in NUMBERS else memory.viewed(array, *Spec(array.shape, spec.dtype).storage_layout())


def checked_out(given: Any, spec: Spec, memory: Memory) -> Any:
    if memory is not HOST and is_on_device(given):
        return _on_device(given, spec, "out", memory)
    if not (hasattr(given, "__dlpack_device__") or is_on_device(given)):
        raise ArgumentTypeError(f"out is a {type(given).__name__}; pass an array that can be written to")
    check_array(target := as_array(given, "out"), spec, "out")
    if not target.flags.writeable:
        raise ArgumentError("out is read-only; pass an array that can be written to, or leave it out")
    return target
