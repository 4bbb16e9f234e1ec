"""Fourier transforms, as matrix products. A complex number is a last axis of two: its real and imaginary parts."""

import math
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.symbols import Size
from tuner.errors import ArgumentError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import as_flag, at_least, require_numbers
from tuner.graph.operations.arithmetic import ufunc
from tuner.graph.tensor import Tensor, Tracer
from tuner.ops.counting import positions
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.opening import Fixed
from tuner.ops.rearranging import windows

_LONGEST_DIRECT = 512
"""A longer transform is split in two, by Cooley and Tukey's method, if its length has a factor."""
_LARGEST_TABLE = 1 << 22


def stft(
    signal: Any, frame_step: int, window: Any = None, frame_length: int | None = None, onesided: bool = True
) -> Any:
    """ONNX's STFT, as (batch, frames, frequencies, 2). The signal is (batch, samples), or has a last axis of 1 or 2.

    The signal is not padded. `onesided` keeps the first `frame_length // 2 + 1` frequencies, and is for real signals.

    >>> stft([[1.0, 0.0, -1.0, 0.0, 1.0]], 1, frame_length=4)[0, :, 1].round(6).tolist()
    [[2.0, 0.0], [0.0, 2.0]]
    """
    operands = {"signal": as_operand(signal, "signal")} | (
        {} if window is None else {"window": as_operand(window, "window")}
    )
    length = None if frame_length is None else at_least(1, frame_length, "frame_length")
    settings = at_least(1, frame_step, "frame_step"), length, as_flag(onesided, "onesided")
    return dispatch("stft", _stft, operands, *settings, fixed=Fixed(("window",)))


def _stft(signal: Tensor, *rest: Any) -> Tensor:
    *window, step, length, onesided = rest
    x, dtype = (
        signal[..., None] if signal.ndim == 2 else signal,
        np.result_type(require_numbers(signal.dtype, "signal"), np.float16),
    )
    if x.ndim != 3 or int(x.shape[2]) not in (1, 2 - onesided):
        raise ArgumentError(
            f"signal has shape {signal.shape}; pass (batch, samples), or with onesided=False also (batch, samples, 2)"
        )
    if length is None:
        length = window[0].size if window else x.shape[1]
    frames = windows(x.astype(np.result_type(dtype, np.float32)), (length,), [1], [step]).transpose(0, 1, 3, 2)
    for weights in window:
        x.graph.common_length([length, weights.size], lambda: f"window has shape {window[0].shape}; pass ({length},)")
        frames = frames * weights.reshape(length, 1).astype(frames.dtype)
    return transform(frames, length // 2 + 1 if onesided else length, -1).astype(dtype)


def transform(x: Tensor, count: Size, sign: int) -> Tensor:
    """The first `count` sums of x[j] * exp(sign * 2 * pi * i * j * k / n) over the axis before the last.

    The last axis of x is 1 long if it is real.
    """
    *batch, n, parts = x.shape
    factors = range(2, math.isqrt(n) + 1) if isinstance(n, int) and n > _LONGEST_DIRECT else ()
    if (inner := max((each for each in factors if n % each == 0), default=None)) is None:
        cosine, sine = _roots(x.graph, n, count, n, sign, x.dtype)
        matrix: Tensor = views.stack(*[views.stack(cosine, sine, 2), views.stack(-sine, cosine, 2)][:parts], 1)
        return (x.reshape(*batch, n * parts) @ matrix.reshape(n * parts, 2 * count)).reshape(*batch, count, 2)
    outer, exchanged = n // inner, (*range(len(batch)), -2, -3, -1)
    y = transform(x.reshape(*batch, outer, inner, parts).transpose(exchanged), outer, sign)
    (cosine, sine), real, imaginary = _roots(x.graph, inner, outer, n, sign, x.dtype), y[..., 0], y[..., 1]
    y = views.stack(real * cosine - imaginary * sine, real * sine + imaginary * cosine, y.ndim - 1)
    kept = -(-count // outer)
    return (
        transform(y.transpose(exchanged), kept, sign)
        .transpose(exchanged)
        .reshape(*batch, kept * outer, 2)[..., :count, :]
    )


def _roots(graph: Tracer, rows: Size, columns: Size, n: Size, sign: int, dtype: np.dtype[Any]) -> tuple[Tensor, Tensor]:
    """The cosines and sines of sign * 2 * pi * row * column / n. A small table is a constant."""
    if isinstance(rows, int) and isinstance(columns, int) and isinstance(n, int) and rows * columns <= _LARGEST_TABLE:
        steps = np.outer(np.arange(rows), np.arange(columns)) % n
        roots = np.exp(sign * 2j * np.pi / n * steps)
        roots = np.where(4 * steps % n, roots, roots.round()) + 0.0  # exact on the axes
        return graph.tensor(roots.real.astype(dtype)), graph.tensor(roots.imag.astype(dtype))
    turns = (positions(graph, rows)[:, None] * positions(graph, columns) + n // 2) % n - n // 2
    angles = turns.astype(dtype) / graph.tensor(n).astype(dtype) * (sign * 2 * math.pi)
    return ufunc("cos", angles), ufunc("sin", angles)
