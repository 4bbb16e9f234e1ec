"""Conversions between real numbers and integer codes, as ONNX defines them."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_axis, at_least, broadcast, require_numbers, whole_number
from tuner.graph.operations.arithmetic import settled
from tuner.graph.spec import as_dtype, number_as
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing
from tuner.ops.eager import Operand, as_operand, dispatch
from tuner.ops.joining import repeat
from tuner.templates.operators.quantisation import Dequantize, Quantize

_CODES = ("int8", "uint8", "int16", "uint16")


def quantize(
    x: Any, scale: Any, zero_point: Any = None, *, axis: int = 1, block_size: int = 0, dtype: DTypeLike | None = None
) -> Any:
    """ONNX's QuantizeLinear: `x / scale`, rounded to even, plus `zero_point`, clipped to the range of `dtype`.

    `dtype` is an integer of 8 or 16 bits. It defaults to that of `zero_point`, or to uint8 if that is not an array.
    `scale` and `zero_point` are single numbers, or have one for each index of `axis`. With a `block_size` they have
    the shape of x, but for one number for each block along `axis`. NaN gives the lowest code.

    >>> quantize([-1.0, 0.26, 99.0], 0.1, 128).tolist()
    [118, 131, 255]
    """
    x = as_operand(x, "x")
    require_numbers(x.dtype, "x")
    to = as_dtype(getattr(zero_point, "dtype", np.uint8) if dtype is None else dtype)
    if to.name not in _CODES:
        raise ArgumentTypeError(f"the codes would be {to}; give dtype, or zero_point, one of {', '.join(_CODES)}")
    operands = _operands(x, scale, zero_point, np.dtype(np.float64 if x.dtype == np.float64 else np.float32), to)
    return dispatch("quantize", _quantize, operands, *_granularity(axis, block_size))


def dequantize(
    x: Any, scale: Any, zero_point: Any = None, *, axis: int = 1, block_size: int = 0, dtype: DTypeLike | None = None
) -> Any:
    """ONNX's DequantizeLinear: `(x - zero_point) * scale`, with the arguments of `quantize`. x may also be int32.

    The float `dtype` defaults to that of `scale`, or to float32 if that is not an array.

    >>> dequantize(np.uint8([118, 131]), 0.5, 128).tolist()
    [-5.0, 1.5]
    """
    x = as_operand(x, "x")
    if x.dtype.name not in (*_CODES, "int32"):
        raise ArgumentTypeError(f"x has dtype {x.dtype}; pass codes of {', '.join(_CODES)} or int32")
    if graph := tracing.get():  # captured weights would otherwise become a constant of floats
        x = graph.tensor(x, "x")
    operands = _operands(x, scale, zero_point, np.dtype(np.float32), np.dtype(x.dtype.name))
    if (to := as_dtype(operands["scale"].dtype if dtype is None else dtype)).kind != "f":
        raise ArgumentTypeError(f"dtype is {to}; pass a float dtype")
    return dispatch("dequantize", _dequantize, operands, *_granularity(axis, block_size), to)


def _granularity(axis: Any, block_size: Any) -> tuple[int, int]:
    return whole_number(axis, "axis"), at_least(0, block_size, "block_size")


def _operands(x: Operand, scale: Any, zero: Any, real: np.dtype[Any], codes: np.dtype[Any]) -> dict[str, Operand]:
    """Python numbers, and lists of them, become `real` for the scale and `codes` for the zero point."""
    zero = _converted(0 if zero is None else zero, codes, "zero_point")
    if zero.dtype.name != codes.name:
        raise ArgumentTypeError(f"zero_point has dtype {zero.dtype}, and the codes {codes}; give both the same dtype")
    return {"x": x, "scale": _converted(scale, real, "scale"), "zero_point": zero}


def _converted(value: Any, dtype: np.dtype[Any], name: str) -> Operand:
    operand = as_operand(value, name)
    is_untyped = operand.was_number if isinstance(operand, Tensor) else type(value) in (int, float, list, tuple)
    if operand.dtype.kind not in ("f" + "iu" * is_untyped if dtype.kind == "f" else "iu"):
        raise ArgumentTypeError(f"{name} has dtype {operand.dtype}; pass {dtype}")
    if not is_untyped:
        return operand
    if not isinstance(operand, Tensor):
        return number_as(value, dtype, name)
    fitted: Tensor = settled([operand.literal(np.zeros((), dtype)), operand])[1]  # each call checks an integer's range
    return fitted.astype(dtype)


def spread(values: Tensor, name: str, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Scales or zero points, in a shape that broadcasts to that of x."""
    if values.size == 1:
        return values.reshape(())
    axis, shape = as_axis(axis, x.ndim), list(x.shape)
    wanted = [*shape[:axis], -(-shape[axis] // block_size), *shape[axis + 1 :]] if block_size else [shape[axis]]
    mismatch = (
        f"{name} has shape {values.shape}; for x of shape {x.shape}, axis {axis} and block_size {block_size}, "
        f"pass one number or the shape {tuple(wanted)}"
    )
    if values.ndim != len(wanted):
        raise ArgumentError(mismatch)
    for pair in zip(values.shape, wanted, strict=True):
        x.graph.common_length(pair, lambda: mismatch)
    if not block_size:
        return values.with_shape((shape[axis],)).reshape(-1, *[1] * (x.ndim - 1 - axis))
    repeated: Tensor = repeat(values.with_shape(tuple(wanted)), block_size, axis)
    if repeated.shape != x.shape:
        repeated = views.index(repeated, [*[slice(None)] * axis, slice(shape[axis])])
    return repeated.with_shape(x.shape)


def rounded(x: Tensor, zero: Tensor, limits: tuple[int, int] | None = None) -> Tensor:
    """The codes of values that have been divided by their scale. `limits` default to those of the zero's dtype."""
    if zero.dtype.name not in _CODES:
        raise ArgumentTypeError(f"the zero point has dtype {zero.dtype}; give it one of {', '.join(_CODES)}")
    limits = limits or (int(np.iinfo(zero.dtype).min), int(np.iinfo(zero.dtype).max))
    return x.graph.add(Quantize(*limits), [x, zero], broadcast(x.graph, x=x.shape, zero_point=zero.shape), zero.dtype)


def _quantize(x: Tensor, scale: Tensor, zero: Tensor, *granularity: int) -> Tensor:
    scale, zero = spread(scale, "scale", x, *granularity), spread(zero, "zero_point", x, *granularity)
    working = np.result_type(np.float32, scale.dtype, *[x.dtype] * (x.dtype.kind == "f"))
    return rounded(x.astype(working) / scale.astype(working), zero)


def _dequantize(x: Tensor, scale: Tensor, zero: Tensor, axis: int, block_size: int, dtype: np.dtype[Any]) -> Tensor:
    scale = spread(scale.astype(np.promote_types(scale.dtype, dtype)), "scale", x, axis, block_size)
    zero = spread(zero, "zero_point", x, axis, block_size)
    return x.graph.add(Dequantize(), [x, zero, scale], x.shape, scale.dtype).astype(dtype)
