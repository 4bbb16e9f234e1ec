"""Shapes and dtypes, and the arrays that users hold."""

import math
import operator
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from tuner.backends.ir.sizes.symbols import Dim, Size, Symbolic
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.memory import is_on_device
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.templates.operators.workload import format_spec

NUMBERS = {
    np.dtype(name): name
    for name in (
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
        "float16", "float32", "float64",
    )
}  # fmt: skip
"""The dtypes that kernels compute on."""

MAX_RANK = 32
MAX_BYTES = 1 << 40
_DLPACK_HOST_DEVICES = (1, 3, 11)  # ordinary memory, and memory pinned by CUDA or ROCm


def as_dtype(dtype: DTypeLike, name: str = "dtype") -> np.dtype[Any]:
    """Checks a dtype, and returns it in native byte order."""
    try:
        if dtype is None:
            raise TypeError
        result = np.dtype(dtype)
    except (TypeError, ValueError, SyntaxError):
        raise ArgumentTypeError(f"{name} {dtype!r} is not a dtype; use one of {', '.join(NUMBERS.values())}") from None
    if result.hasobject or not result.itemsize:
        raise ArgumentTypeError(f"{name} has dtype {result}, which is not plain data; pass an array of numbers")
    return result if result.isnative else result.newbyteorder("=")


def check_size(shape: Shape, dtype: np.dtype[Any]) -> None:
    if len(shape) > MAX_RANK:
        raise ArgumentError(f"a tensor has {len(shape)} axes; the limit is {MAX_RANK}")
    if math.prod(max(n, 1) for n in shape if isinstance(n, int)) * dtype.itemsize > MAX_BYTES:
        raise ArgumentError(too_large(shape, dtype))


def too_large(shape: Shape, dtype: np.dtype[Any]) -> str:
    return f"a tensor of {format_spec(shape, dtype)} is over the limit of {MAX_BYTES >> 40} TiB"


@dataclass(frozen=True, init=False)
class Spec:
    """The shape and dtype of an input, in place of an array.

    A length may be open: a `Dim`, a string, which is the `Dim` of that name, or None, which equals no other length.

    >>> Spec(("batch", None, 3), "uint8")
    Spec(shape=(batch, None, 3), dtype=dtype('uint8'))
    """

    shape: tuple[Any, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Iterable[SupportsIndex | str | None] | int | str, dtype: DTypeLike) -> None:
        try:
            listed = shape if isinstance(shape, Iterable) and not isinstance(shape, str) else [shape]
            lengths = tuple(map(_as_length, [()] if shape is None else listed))
        except TypeError:
            raise ArgumentTypeError(
                f"shape {shape!r} must be whole numbers or Dims, such as (1, 3, 224, 224) or ('batch', 384)"
            ) from None
        if any(isinstance(n, int) and n < 0 for n in lengths):
            raise ArgumentError(f"shape {lengths} has a negative length; give each axis its length, or None for any")
        object.__setattr__(self, "shape", lengths)
        object.__setattr__(self, "dtype", as_dtype(dtype))
        check_size(lengths, self.dtype)

    def takes(self, shape: Shape) -> bool:
        """Whether the shape has the spec's rank and its fixed lengths."""
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(n == m for n, m in pairs if isinstance(n, int))

    def __str__(self) -> str:
        return format_spec(self.shape, self.dtype)

    def storage_layout(self) -> tuple[Shape, str]:
        """The shape and dtype that kernels see. A dtype outside `NUMBERS` becomes unsigned words on an extra axis."""
        if self.dtype in NUMBERS:
            return self.shape, NUMBERS[self.dtype]
        word = math.gcd(self.dtype.itemsize, 8)
        return (*self.shape, self.dtype.itemsize // word), f"uint{8 * word}"


def _as_length(length: Any) -> Size | None:
    if isinstance(length, str):
        if not length or length[0].isdigit():  # such as "224" or "3x224x224"
            raise TypeError
        return Dim(length)
    return length if length is None or isinstance(length, Symbolic) else operator.index(length)


def as_array(value: Any, name: str) -> Array:
    """A NumPy view of anything that holds an array in this machine's memory."""
    if type(value) is not np.ndarray:
        if isinstance(value, Symbolic):
            value.refuse(f"{name}, which is {value},")
        if is_on_device(value):
            raise ArgumentTypeError(
                f"{name} is on an OpenCL device; pass it to a program from tuner.compile or tuner.jit with "
                "target='opencl', or copy it to the host with .get()"
            )
        speaks_dlpack = hasattr(value, "__dlpack_device__") and not isinstance(value, np.ndarray)
        try:
            in_reach = not speaks_dlpack or value.__dlpack_device__()[0] in _DLPACK_HOST_DEVICES
            if not in_reach or (not speaks_dlpack and hasattr(value, "__cuda_array_interface__")):
                raise BufferError("it is on a GPU (CUDA or similar); copy it to the CPU first, as with .cpu()")
            value = _from_dlpack(value) if speaks_dlpack else _from_protocols(value)
        except (BufferError, RuntimeError, TypeError, ValueError) as error:
            raise ArgumentTypeError(f"{name} cannot be read as an array: {error}") from None
    array: Array = value
    if array.dtype not in NUMBERS:
        as_dtype(array.dtype, name)
    return array


def _from_dlpack(tensor: Any) -> Array:
    """Converts through DLPack, after applying any negation or conjugation that PyTorch holds only as a flag."""
    if not any(getattr(tensor, flag, bool)() for flag in ("is_neg", "is_conj")):
        return np.from_dlpack(tensor)
    copy = np.from_dlpack(tensor.resolve_conj().resolve_neg())
    copy.flags.writeable = False  # what is written to it would not reach the tensor
    return copy


def _from_protocols(value: Any, dtype: np.dtype[Any] | None = None) -> Array:
    if "numpy.ma" in sys.modules and not is_python_number(value):  # without that module no masked array exists
        value = value if isinstance(value, list | tuple) else np.asanyarray(value)
        if any(map(np.ma.is_masked, nested(value, np.ma.MaskedArray))):
            raise ValueError("it has masked elements; fill them in with .filled(value), or pass .data and .mask apart")
    return np.asarray(value, dtype)


def nested(value: object, kind: Any, depth: int = MAX_RANK) -> list[Any]:
    """The instances of `kind` in nested lists and tuples, or the value itself if it is one."""
    if isinstance(value, kind):
        return [value]
    if not (depth and isinstance(value, list | tuple)):
        return []
    if not any(issubclass(each, (kind, list, tuple)) for each in set(map(type, value))):
        return []
    return [found for part in value for found in nested(part, kind, depth - 1)]


def image_mode(value: object) -> str:
    """The mode of a Pillow image, the comma-separated modes of a list of images, or "" for anything else."""
    module = sys.modules.get("PIL.Image")  # if there is an image, this has been imported
    return ",".join(sorted({image.mode for image in nested(value, module.Image)})) if module else ""


def as_any_array(value: Any, name: str) -> Any:
    """Like `as_array`, but a device array is returned unchanged."""
    return value if is_on_device(value) else as_array(value, name)


def spec_of(value: object, name: str) -> Spec:
    if isinstance(value, Spec):
        return value
    array = as_any_array(value, name)
    return Spec(array.shape, array.dtype)


def is_python_number(value: object) -> bool:
    """Whether it is a plain bool, int or float. As in NumPy, these take the dtype of the other operand."""
    return type(value) in (bool, int, float)


def number_as(value: Any, dtype: np.dtype[Any], name: str) -> Array:
    """Converts Python numbers, or lists of them, to a dtype that must be able to hold them."""
    try:
        with np.errstate(over="ignore"):
            return _from_protocols(value, dtype)
    except OverflowError:
        raise ArgumentError(f"{name} {value!r:.40} does not fit in {dtype}; cast to a wider dtype first") from None
    except (TypeError, ValueError):
        raise ArgumentError(f"{name} {value!r:.40} cannot be read as {dtype}") from None
