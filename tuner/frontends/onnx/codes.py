"""QuantizeLinear and DequantizeLinear, also for the types that NumPy lacks. See `operators.py` for the form of each."""

from typing import Any

import numpy as np

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import widened
from tuner.frontends.onnx.tensors import dtype_of, stored_dtype
from tuner.graph.operations import views
from tuner.graph.spec import NUMBERS
from tuner.graph.tensor import Tensor
from tuner.ops.quantising import rounded, spread
from tuner.templates.operators.quantisation import Centre


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Any = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
) -> Any:
    to = stored_dtype(output_dtype) if output_dtype else np.dtype(np.uint8) if zero is None else zero.dtype
    if zero is not None and zero.dtype != to:
        raise ModelError(f"its zero point is {zero.dtype}, and its output_dtype {to}")
    working = dtype_of(precision) if precision else scale.dtype if scale.dtype.kind == "f" else np.dtype(np.float32)
    y = x.astype(working) / spread(scale.astype(working), "its scale", x, axis, block_size)
    zero = decoded(x.graph.tensor(np.zeros((), to)) if zero is None else zero)
    zero = spread(zero, "its zero point", x, axis, block_size)
    if to in NUMBERS:
        return rounded(y, zero)
    if zero.dtype.kind == "f":
        return _holding(_nearest_float(widened(y) + zero, to, bool(saturate)), to)
    values = _values(to)
    return _holding((rounded(y, zero, (int(values.min()), int(values.max()))) & (len(values) - 1)).astype(np.uint8), to)


def dequantize(
    x: Tensor, scale: Tensor, zero: Any = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Any:
    x, zero, to = decoded(x), zero if zero is None else decoded(zero), dtype_of(output_dtype) if output_dtype else None
    if x.dtype.kind != "f":
        return ops.dequantize(x, scale, zero, axis=axis, block_size=block_size, dtype=to)
    x = x if zero is None else x - spread(zero, "its zero point", x, axis, block_size)
    return (x * spread(scale, "its scale", x, axis, block_size)).astype(to or scale.dtype)


def centred(x: Tensor, zero: Tensor | None = None) -> Tensor:
    """Codes without their zero point, in int32."""
    zero = x.graph.tensor(np.zeros((), x.dtype)) if zero is None else zero
    if x.dtype.kind not in "iu" or x.dtype.itemsize > 2 or zero.dtype != x.dtype:
        raise ModelError(
            f"its codes are {x.dtype} and their zero point {zero.dtype}; both must be one narrow integer type"
        )
    zero = zero.reshape(()) if zero.size == 1 else views.broadcast_to(zero, x.shape)
    return x.graph.add(Centre("int32"), [x, zero], x.shape, np.dtype(np.int32))


def _values(dtype: np.dtype[Any]) -> Any:
    """The number that each code of a narrow type stands for."""
    bits = int(dtype.name.partition("_")[0][-1])
    return np.arange(1 << bits, dtype=np.uint8).view(dtype).astype(np.float32 if "float" in dtype.name else np.int8)


def decoded(x: Tensor) -> Any:
    """The codes of a narrow type, as int8 or float32. Any other tensor is returned unchanged."""
    if x.dtype in NUMBERS:
        return x
    values = _values(x.dtype)
    codes = Tensor(x.graph, x.number, np.dtype(np.uint8)).reshape(x.shape) & (len(values) - 1)
    if values.dtype.kind == "f":
        return ops.take(values, centred(codes))  # unlike a cast, that does not fold weights into floats
    return (codes.astype(np.int8) ^ (sign := -int(values.min()))) - sign


def _holding(codes: Tensor, dtype: np.dtype[Any]) -> Tensor:
    return Tensor(codes.graph, codes.reshape(*codes.shape, 1).number, dtype)


def _nearest_float(x: Tensor, dtype: np.dtype[Any], saturates: bool) -> Any:
    """The codes of the nearest values of a narrow float type. A tie goes to the even code."""
    values = _values(dtype)
    sizes = np.unique(abs(values[np.isfinite(values)]))
    if not (saturates or np.isfinite(values).all()):
        sizes = np.append(sizes, 2 * sizes[-1] - sizes[-2])  # which NumPy casts to infinity or NaN
    middles = (sizes[:-1] + sizes[1:]) / 2
    middles[1::2] = np.nextafter(middles[1::2], 0)
    codes = np.array([*sizes, *-sizes, np.nan], np.float32).astype(dtype).view(np.uint8)
    is_negative = (x < 0) | (1 / x < 0)
    return ops.take(codes, ops.where(x != x, -1, ops.searchsorted(middles, abs(x)) + is_negative * len(sizes)))
