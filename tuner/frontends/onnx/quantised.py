"""The layers of quantised models, ONNX's own and those that ONNX Runtime's quantiser adds.

See `operators.py` for the form of each. Their operands are int32 or float, until `passes/quantised` narrows them.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner import ops
from tuner.errors import ModelError
from tuner.frontends.arithmetic import by_channel, widened
from tuner.frontends.onnx.activations import ACTIVATIONS
from tuner.frontends.onnx.codes import centred, decoded, dequantize, quantize
from tuner.frontends.onnx.layers import LAYERS
from tuner.graph.operations import reductions
from tuner.graph.operations.arguments import as_axis, at_least
from tuner.graph.tensor import Tensor
from tuner.ops.quantising import rounded


def _filled(inputs: Sequence[Any], count: int) -> list[Any]:
    """With None for the optional inputs that are left out at the end."""
    return [*inputs, *[None] * (count - len(inputs))]


def _along(values: Tensor | None, trailing: int) -> Any:
    """One value as a scalar, and a vector with so many axes after it. Any other shape broadcasts as it is."""
    if values is None or (values.ndim > 1 and values.size != 1):
        return values
    return values.reshape(()) if values.size == 1 else values.reshape(*values.shape, *[1] * trailing)


def _matmul_integer(a: Tensor, b: Tensor, a_zero: Any = None, b_zero: Any = None) -> Any:
    return ops.matmul(centred(a, _along(a_zero, 1)), centred(b, b_zero))


def _conv_integer(x: Tensor, w: Tensor, x_zero: Any = None, w_zero: Any = None, **window: Any) -> Any:
    if x_zero is not None and x_zero.size != 1:
        raise ModelError(f"its input's zero point has shape {x_zero.shape}; it must be one number")
    return ops.conv(centred(x, x_zero), centred(w, _along(w_zero, w.ndim - 1)), **window)


def _requantised(sums: Tensor, factor: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    if zero is None:
        raise ModelError("its result needs a zero point, which gives the type")
    return rounded(sums.astype(np.float32) * (factor / widened(_along(scale, 1))), _along(zero, 1))


def _qlinear_matmul(a: Tensor, a_scale: Any, a_zero: Any, b: Tensor, b_scale: Any, b_zero: Any, *output: Any) -> Any:
    factor = widened(_along(a_scale, 1)) * widened(_along(b_scale, 0))
    return _requantised(_matmul_integer(a, b, a_zero, b_zero), factor, *output)


def _qlinear_conv(*inputs: Any, channels_last: int = 0, **window: Any) -> Any:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, bias = _filled(inputs, 9)
    sums = _conv_integer(_channels_first(x, channels_last), w, x_zero, w_zero, **window)
    sums = sums if bias is None else sums + by_channel(bias, sums)
    y = _requantised(sums, _along(x_scale, 0) * _along(w_scale, x.ndim - 2), scale, zero)
    return _channels_last(y, channels_last)


def _channels_first(x: Tensor, is_last: int) -> Tensor:
    return x.transpose(0, -1, *range(1, x.ndim - 1)) if is_last else x


def _channels_last(x: Tensor, is_last: int) -> Tensor:
    return x.transpose(0, *range(2, x.ndim), 1) if is_last else x


def _gemm(*inputs: Any, alpha: float = 1.0, transA: int = 0, transB: int = 0) -> Any:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, scale, zero = _filled(inputs, 9)
    sums = _matmul_integer(a.T if transA else a, b.T if transB else b, a_zero, b_zero)
    sums, factor = sums if bias is None else sums + bias, a_scale * b_scale * alpha
    return sums.astype(np.float32) * factor if scale is None else _requantised(sums, factor, scale, zero)


def _matmul_to_float(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, a_zero: Any = None, b_zero: Any = None, bias: Any = None
) -> Any:
    y = _matmul_integer(a, b, a_zero, b_zero).astype(np.float32) * (widened(_along(a_scale, 1)) * widened(b_scale))
    return (y if bias is None else y + bias).astype(a_scale.dtype)


def _dynamic_quantize(x: Tensor) -> list[Tensor]:
    low, high = (
        combine(reductions.extreme(x, kind, tuple(range(x.ndim))).reshape(()), 0)
        if x.size != 0
        else x.literal(np.float32(0))
        for kind, combine in (("min", ops.minimum), ("max", ops.maximum))
    )
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = quantize(-low, scale)
    return [quantize(x, scale, zero), scale, zero]


def _dynamic_matmul(a: Tensor, b: Tensor, b_scale: Tensor, b_zero: Any = None, bias: Any = None) -> Any:
    codes, scale, zero = _dynamic_quantize(a)
    return _matmul_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


def _unpacked(packed: Tensor, bits: int, length: int) -> Any:
    """The first codes of each row of bytes. A byte holds its first code in its low bits."""
    if bits not in (2, 4, 8):
        raise ModelError(f"its weights have {bits} bits; only 2, 4 and 8 are supported")
    if bits < 8:
        codes = (packed[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
        packed = codes.reshape(*packed.shape[:-1], packed.shape[-1] * 8 // bits)
    return packed if packed.shape[-1] == length else packed[..., :length]


def _matmul_n_bits(
    a: Tensor,
    b: Tensor,
    scales: Tensor,
    zeros: Any = None,
    groups: Any = None,
    bias: Any = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Any:
    """Every `accuracy_level` allows float32."""
    if weight_prepacked:
        raise ModelError("its weights are packed for one of ONNX Runtime's GPU kernels; quantise without prepacking")
    blocks = math.ceil(K / at_least(1, block_size, "block_size"))
    if b.dtype != np.uint8 or b.size * 8 != N * blocks * block_size * bits:
        raise ModelError(f"its weights are {b.spec}; they must be uint8 of shape {N, blocks, block_size * bits // 8}")
    codes, scales = _unpacked(b.reshape(N, -1), bits, K), widened(scales).reshape(N, blocks)
    if zeros is None:
        zeros = a.graph.tensor(np.uint8(2 ** (bits - 1)))
    else:
        zeros = zeros.reshape(N, blocks) if zeros.dtype.kind == "f" else _unpacked(zeros.reshape(N, -1), bits, blocks)
    if groups is not None:
        scales, zeros, block_size = scales[:, groups[:K]], zeros[:, groups[:K]] if zeros.ndim else zeros, 1
    weights = dequantize(codes.astype(zeros.dtype), scales, zeros, block_size=block_size)
    y = widened(a) @ weights.T
    return (y if bias is None else y + bias).astype(a.dtype)


def _gather_blocks(
    data: Tensor,
    indices: Tensor,
    scales: Tensor,
    zeros: Any = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Any:
    if data.dtype == np.uint8:
        data = _unpacked(data, bits, data.shape[-1] * 8 // bits)
        zeros = (
            data.graph.tensor(np.uint8(2 ** (bits - 1))) if zeros is None else _unpacked(zeros, bits, scales.shape[-1])
        )
    table = dequantize(decoded(data), scales, zeros, axis=quantize_axis, block_size=block_size)
    return ops.take(table, indices, as_axis(gather_axis, data.ndim))


def _on_codes(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operator that takes each operand with its scale and zero point, and then those of its result."""

    def convert(*inputs: Any, channels_last: int = 0, **attributes: Any) -> Any:
        *operands, scale, zero = _filled(inputs, len(inputs) // 3 * 3 + 2)
        reals = (_channels_first(dequantize(*operands[n : n + 3]), channels_last) for n in range(0, len(operands), 3))
        y = _channels_last(function(*reals, **attributes), channels_last)
        return quantize(y, scale, y.graph.tensor(np.zeros((), inputs[0].dtype)) if zero is None else zero)

    return convert


def _softmax(*inputs: Any, opset: int, axis: int = -1) -> Any:
    return _on_codes(LAYERS["Softmax"])(*inputs, opset=opset, axis=axis)


_MICROSOFT: dict[str, Any] = {
    "DequantizeLinear": dequantize,
    "DynamicQuantizeMatMul": _dynamic_matmul,
    "GatherBlockQuantized": _gather_blocks,
    "MatMulIntegerToFloat": _matmul_to_float,
    "MatMulNBits": _matmul_n_bits,
    "QGemm": _gemm,
    "QLinearAdd": _on_codes(ops.add),
    "QLinearAveragePool": _on_codes(LAYERS["AveragePool"]),
    "QLinearConcat": lambda scale, zero, *parts, axis: _on_codes(lambda *x: ops.concatenate(x, axis))(
        *parts, scale, zero
    ),
    "QLinearConv": _qlinear_conv,
    "QLinearGlobalAveragePool": _on_codes(LAYERS["GlobalAveragePool"]),
    "QLinearLeakyRelu": _on_codes(lambda x, alpha=0.01: ACTIVATIONS["LeakyRelu"](x, alpha=alpha)),
    "QLinearMul": _on_codes(ops.multiply),
    "QLinearReduceMean": _on_codes(lambda x, axes=None, keepdims=1: x.mean(axes, keepdims=bool(keepdims))),
    "QLinearSigmoid": _on_codes(ops.sigmoid),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": lambda condition, *others: _on_codes(lambda x, y: ops.where(condition, x, y))(*others),
    "QuantizeLinear": quantize,
}
RUNTIME_QUANTISED = {f"com.microsoft.{name}": each for name, each in _MICROSOFT.items()}
QUANTISED: dict[str, Any] = {
    "ConvInteger": _conv_integer,
    "DequantizeLinear": dequantize,
    "DynamicQuantizeLinear": _dynamic_quantize,
    "MatMulInteger": _matmul_integer,
    "QLinearConv": _qlinear_conv,
    "QLinearMatMul": _qlinear_matmul,
    "QuantizeLinear": quantize,
    **RUNTIME_QUANTISED,
}
