"""ONNX's Fourier transforms and filter banks. See `operators.py` for the form of each."""

from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.symbols import Symbolic, greatest
from tuner.errors import ModelError
from tuner.frontends.arithmetic import widened
from tuner.frontends.onnx.tensors import dtype_of, scalar
from tuner.graph.operations.arguments import (
    as_axis,
    as_size,
)
from tuner.graph.spec import check_size
from tuner.graph.tensor import Tensor
from tuner.ops.fourier import transform


def _dft(x: Tensor, length: Any = None, axis: Any = None, *, opset: int, inverse: int = 0, onesided: int = 0) -> Any:
    axis = as_axis((1 if opset < 20 else -2) if axis is None else scalar(axis, "axis"), x.ndim)
    if axis == x.ndim - 1 or int(x.shape[-1]) not in (1, 2):
        raise ModelError(
            f"its input has shape {x.shape} and its axis is {axis}; the last axis must hold a number's parts"
        )
    order, gives_real = (*(each for each in range(x.ndim - 1) if each != axis), axis, x.ndim - 1), inverse and onesided
    own, n = widened(x).transpose(order), 2 * x.shape[axis] - 2 if gives_real else x.shape[axis]
    if length is not None:  # a length that is known lets the transform use tables, and split
        n = as_size(length.reshape(()), "dft_length") if _is_unknown(length) else scalar(length, "dft_length")
        n = n if isinstance(n, Symbolic) else int(n)
    own = own[..., : n // 2 + 1 if gives_real else n, :]
    own = ops.pad(own, [*[(0, 0)] * (x.ndim - 2), (0, n - own.shape[-2]), (0, 0)]).with_shape(
        (*own.shape[:-2], n, own.shape[-1])
    )
    if gives_real:  # each frequency also stands for its mirror image, unless it is that itself
        own = own * ops.where(2 * ops.arange(n) % greatest(n, 1) == 0, 1, 2).astype(own.dtype)[:, None]
    y = x.graph.apply("dft", transform, own, n // 2 + 1 if onesided and not inverse else n, 1 if inverse else -1)
    y = (y[..., :1] if gives_real else y) / n if inverse else y
    return y.transpose([order.index(each) for each in range(x.ndim)]).astype(x.dtype)


def _is_unknown(x: Tensor) -> bool:
    needed = x.graph.arguments_of(x.number)
    return needed is None or not needed <= x.graph.examples.keys()


def _stft(signal: Tensor, step: Tensor, window: Any = None, length: Any = None, onesided: int = 1) -> Any:
    length = None if length is None else scalar(length, "frame_length")
    is_real = signal.ndim == 2 or signal.shape[-1] == 1
    return ops.stft(signal, scalar(step, "frame_step"), window, length, bool(onesided) and is_real)


def _mel_weights(*given: Tensor, output_datatype: int = 1) -> Any:
    """A constant: triangles whose corners are evenly spaced in mels, and lie on whole frequency bins."""
    count, length, rate, lowest, highest = (scalar(x, "an input").item() for x in given)
    check_size((length // 2 + 1, count + 2), np.dtype(np.float64))
    low, high = 2595 * np.log10(1 + np.array([lowest, highest]) / 700)
    hertz = 700 * (10 ** ((low + np.arange(count + 2) * (high - low) / (count + 2)) / 2595) - 1)
    corners, bins = (length + 1) * hertz // rate, np.arange(length // 2 + 1)[:, None]
    left, centre, right = corners[:-2], corners[1:-1], corners[2:]
    sides = np.where(
        bins < centre, (bins - left) / np.maximum(centre - left, 1), (right - bins) / np.maximum(right - centre, 1)
    )
    return np.where(bins == centre, 1, np.maximum(sides, 0)).astype(dtype_of(output_datatype))


SIGNALS: dict[str, Any] = {"DFT": _dft, "MelWeightMatrix": _mel_weights, "STFT": _stft}
