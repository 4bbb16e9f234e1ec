"""Matrix products and convolutions."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tuner.backends.ir.sizes.symbols import Size, dims_of, greatest, is_nonnegative
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import products, views
from tuner.graph.operations.arguments import fixed_lengths, require_numbers, whole_number, whole_numbers
from tuner.graph.spec import as_dtype
from tuner.graph.tensor import Tensor
from tuner.ops.eager import Operand, as_operand, dispatch
from tuner.ops.joining import pad
from tuner.ops.opening import Fixed
from tuner.ops.windows import Sliding, per_axis, require_filled, spatial_rank, trimmed
from tuner.templates.contraction.meaning import Conv
from tuner.templates.operators.affine import Range
from tuner.templates.operators.window import is_depthwise

_WEIGHTS = Fixed(("w", "bias"))

_WIDE_DILATION = 4


def matmul(x: Any, y: Any, *, dtype: DTypeLike | None = None) -> Any:
    """`x @ y`. Axes before the last two broadcast, and a vector is a row on the left and a column on the right.

    `dtype` is that of the products, their sums and the result. 8-bit operands with int32 use dot product instructions.

    >>> matmul([[1, 2], [3, 4]], [[1, 0], [1, 1]]).tolist()
    [[3, 2], [7, 4]]
    >>> matmul(np.uint8([[255, 255]]), np.int8([[127, -1], [127, 0]]), dtype="int32").tolist()
    [[64770, -255]]
    """
    operands = {"x": as_operand(x, "x"), "y": as_operand(y, "y")}
    return dispatch("matmul", _matmul, operands, _accumulator(dtype, operands))


def _accumulator(dtype: DTypeLike | None, operands: Mapping[str, Operand]) -> np.dtype[Any] | None:
    if dtype is None:
        return None
    to = require_numbers(as_dtype(dtype), "the result")
    for name, operand in operands.items():
        if not np.can_cast(operand.dtype, to, "same_kind"):
            raise ArgumentTypeError(f"{name} has dtype {operand.dtype}, which dtype {to} cannot hold; cast it first")
    return to


def _matmul(x: Tensor, y: Tensor, dtype: np.dtype[Any] | None) -> Tensor:
    return products.matmul(x, y) if dtype is None else products.matmul(x.astype(dtype), y.astype(dtype))


def conv(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    group: int = 1,
    auto_pad: str = "NOTSET",
    kernel_shape: Any = None,
    dtype: DTypeLike | None = None,
) -> Any:
    """ONNX's Conv. `x` is (batch, channels, spatial axes), and `w` is (outputs, channels / group, kernel axes).

    `pads` has the start of each spatial axis, then each end. One number stands for all axes. `dtype` is as in
    `matmul`.

    >>> conv([[[1, 2, 3, 4]]], [[[1, 1]], [[1, -1]]], strides=2).tolist()
    [[[3, 7], [-1, -1]]]
    """
    operands, group = _operands(x, w, bias, kernel_shape), whole_number(group, "group")
    channels, shape = operands["x"].shape[1], operands["w"].shape
    if group < 1 or shape[0] % group or _differs(channels, shape[1] * group):
        raise ArgumentError(
            f"x has {channels} channels and group is {group}, but w has shape {shape}; pass w as "
            "(outputs, channels / group, kernel axes), with outputs a multiple of group"
        )
    sliding = Sliding.of(len(shape) - 2, strides, dilations, pads, auto_pad)
    return dispatch("conv", _conv, operands, sliding, group, _accumulator(dtype, operands), fixed=_WEIGHTS)


def conv_transpose(
    x: Any,
    w: Any,
    bias: Any = None,
    *,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    group: int = 1,
    output_padding: Any = None,
    output_shape: Any = None,
    auto_pad: str = "NOTSET",
    kernel_shape: Any = None,
) -> Any:
    """ONNX's ConvTranspose. `w` is (channels, outputs / group, kernel axes), and `pads` crop the result.

    >>> conv_transpose([[[1, 2, 3]]], [[[1, 10]]], strides=2).tolist()
    [[[1, 10, 2, 20, 3, 30]]]
    """
    operands, group = _operands(x, w, bias, kernel_shape), whole_number(group, "group")
    channels, shape = operands["x"].shape[1], operands["w"].shape
    if group < 1 or shape[0] % group or _differs(channels, shape[0]):
        raise ArgumentError(
            f"x has {channels} channels and group is {group}, but w has shape {shape}; pass w as "
            "(channels, outputs / group, kernel axes), with channels a multiple of group"
        )
    sliding = Sliding.of(rank := len(shape) - 2, strides, dilations, pads, auto_pad)
    if output_shape is not None:  # some exporters include the batch and the channels
        output_shape = per_axis(whole_numbers(output_shape, "output_shape")[-rank:], "output_shape", rank, 1)
    extra = per_axis(output_padding, "output_padding", rank, 0)
    return dispatch("conv_transpose", _conv_transpose, operands, sliding, group, extra, output_shape, fixed=_WEIGHTS)


def _differs(channels: Size, wanted: int) -> bool:
    """An open number of channels is left to `_with_channels`."""
    return isinstance(channels, int) and channels != wanted


def _with_channels(x: Tensor, channels: int) -> Tensor:
    x.graph.common_length([x.shape[1], channels], lambda: f"x has {x.shape[1]} channels, but w takes {channels}")
    return x.with_shape((x.shape[0], channels, *x.shape[2:]))


def _operands(x: Any, w: Any, bias: Any, kernel_shape: Any) -> dict[str, Operand]:
    x, w = as_operand(x, "x"), as_operand(w, "w")
    fixed_lengths(w.shape, "the shape of w")
    if w.ndim != 2 + (rank := spatial_rank(x.shape)):
        raise ArgumentError(f"x has shape {x.shape} and w has shape {w.shape}; give both the same number of axes")
    if kernel_shape is not None and per_axis(kernel_shape, "kernel_shape", rank, 1) != w.shape[2:]:
        raise ArgumentError(f"kernel_shape is {kernel_shape!r:.60}, but w has shape {w.shape}; leave it out")
    return {"x": x, "w": w} | ({} if bias is None else {"bias": as_operand(bias, "bias")})


def _biased(y: Tensor, bias: list[Tensor], dtype: np.dtype[Any]) -> Tensor:
    for each in bias:
        mismatch = partial("bias has shape {}; pass one number for each of {} outputs".format, each.shape, y.shape[1])
        y.graph.common_length([each.size if each.ndim == 1 else -1, y.shape[1]], mismatch)
        dtype = np.result_type(dtype, each.dtype)
        y = y + each.reshape(y.shape[1], *[1] * (y.ndim - 2))
    return y.astype(dtype)


def _conv(x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    *bias, sliding, group, dtype = rest
    if dtype is not None:
        x, w, *bias = (each.astype(dtype) for each in (x, w, *bias))
    x, w, accumulator = products.factors(_with_channels(x, w.shape[1] * group), w)
    kernel = w.shape[2:]
    op = Conv(kernel, sliding.strides, sliding.dilations, sliding.padding(x, kernel), accumulator.name, group)
    return _biased(_convolved(op, x, w), bias, x.dtype)


def _convolved(op: Conv, x: Tensor, w: Tensor) -> Tensor:
    shape, accumulator = (x.shape[0], len(w), *op.window(x.shape).results), np.dtype(op.accumulator)
    if not (x.size and w.size) or (left := trimmed(op, x)) is None:
        return views.zeros(x, shape, accumulator)
    op, x, taps = left
    # Many taps of a widely dilated window see the padding. Skipping them changes nothing if the weights are finite.
    if max(op.dilations) >= _WIDE_DILATION and any(n != 0 for n in op.pads) and not is_depthwise(x.shape, w.shape):
        is_finite = (weights := w.constant) is not None and bool(np.isfinite(weights).all())
        op = replace(op, skips_padding=op.skips_padding or is_finite)
    return x.graph.add(op, [x, w if op.kernel == w.shape[2:] else w[..., *taps]], shape, accumulator)


def _conv_transpose(x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    """Runs one convolution for each group of stride phases, and interleaves the results."""
    *bias, sliding, group, extra, wanted = rest
    x, w, accumulator = products.factors(_with_channels(x, w.shape[0]), w)
    lengths, strides, spans, rank = x.shape[2:], sliding.strides, sliding.spans(w.shape[2:]), x.ndim - 2
    whole = [
        (n - 1) * stride + span + more for n, stride, span, more in zip(lengths, strides, spans, extra, strict=True)
    ]
    if wanted is None and sliding.auto_pad.startswith("SAME"):
        wanted = [n * stride for n, stride in zip(lengths, strides, strict=True)]
    pads = sliding.pads
    if wanted is None:
        wanted = [n - pads[axis] - pads[rank + axis] for axis, n in enumerate(whole)]
    else:  # a result that is longer than the uncropped one gains zeros at its end
        pads = sliding.halved([greatest(0, n - m) for n, m in zip(whole, wanted, strict=True)])
    require_filled(x.graph, lengths, w.shape[2:])
    for n in wanted:
        x.graph.require(
            n - 1, lambda: f"x of shape {x.shape} and w of shape {w.shape} leave nothing within pads of {pads}"
        )

    # Position `step * stride + phase` of the uncropped result is kept only for steps in these ranges.
    steps = [
        Range(first // s, -(-(first + n) // s) - first // s) for first, n, s in zip(pads, wanted, strides, strict=False)
    ]
    y = _by_phase(x, w, accumulator, sliding, group, steps, ())
    y = y.transpose(0, 1, 2 + rank, *(each for axis in range(rank) for each in (3 + rank + axis, 2 + axis)))
    y = y.reshape(x.shape[0], group * w.shape[1], *(n.length * s for n, s in zip(steps, strides, strict=True)))
    crops = (slice(first % s, first % s + n) for first, n, s in zip(pads, wanted, strides, strict=False))
    return _biased(y[..., *crops], bias, x.dtype)


class _Phases(NamedTuple):
    """Neighbouring phases of one axis that have the same number of taps, and the same delay."""

    width: int
    first_tap: int = 0  # of the first phase; each other phase starts one tap later
    taps: int = 0
    delay: int = 0  # in steps, from an input element to the output that the first tap makes from it


def _phases(size: int, stride: int, dilation: int) -> list[_Phases]:
    """Groups all phases of an axis, in order. Tap `t` falls on phase `t * dilation % stride`."""
    period, runs, done = stride // math.gcd(stride, dilation), list[_Phases](), 0
    for phase, tap in sorted((tap * dilation % stride, tap) for tap in range(min(size, period))):
        runs += [_Phases(phase - done)] * (phase > done)
        run, done = _Phases(1, tap, len(range(tap, size, period)), tap * dilation // stride), phase + 1
        if runs and runs[-1][2:] == run[2:] and runs[-1].first_tap + runs[-1].width == tap:
            run = runs[-1]._replace(width=runs.pop().width + 1)
        runs.append(run)
    return runs + [_Phases(stride - done)] * (stride > done)


def _by_phase(
    x: Tensor,
    w: Tensor,
    accumulator: np.dtype[Any],
    sliding: Sliding,
    group: int,
    steps: list[Range],
    runs: tuple[_Phases, ...],
) -> Tensor:
    """The result as (batch, group, phases of each axis, outputs, steps of each axis), for `runs` of the first axes."""
    (channels, outputs, *kernel), rank, strides = w.shape, len(steps), sliding.strides
    counts = [*(run.width for run in runs), *strides[len(runs) :]]
    shape = (x.shape[0], group, *counts, outputs, *(step.length for step in steps))
    if not all(run.taps for run in runs):
        return views.zeros(x, shape, accumulator)
    if (axis := len(runs)) < rank:
        each_run = _phases(kernel[axis], strides[axis], sliding.dilations[axis])
        parts = [_by_phase(x, w, accumulator, sliding, group, steps, (*runs, run)) for run in each_run]
        return views.joined(parts, 2 + axis)

    common = list(map(math.gcd, strides, sliding.dilations))
    periods = [min(stride // n, size) for stride, n, size in zip(strides, common, kernel, strict=True)]
    dilations = tuple(dilation // n for dilation, n in zip(sliding.dilations, common, strict=True))
    before = [run.delay + (run.taps - 1) * d - step.start for run, d, step in zip(runs, dilations, steps, strict=True)]
    after = [step.stop - run.delay - n for run, step, n in zip(runs, steps, x.shape[2:], strict=True)]
    # Each axis of the kernel becomes (tap, phase). The padding that this needs is never selected.
    filled = pad(w, [(0, 0), (0, 0), *((0, -size % period) for size, period in zip(kernel, periods, strict=True))])
    pairs = (each for n, period in zip(filled.shape[2:], periods, strict=True) for each in (n // period, period))
    picks = ((slice(run.taps - 1, None, -1), slice(run.first_tap, run.first_tap + run.width)) for run in runs)
    picked = filled.reshape(group, channels // group, outputs, *pairs)[..., *itertools.chain(*picks)]
    transposed = picked.transpose(0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2))
    taps = tuple(run.taps for run in runs)
    weights = transposed.reshape(group * math.prod(counts) * outputs, channels // group, *taps)
    is_finite = w.dtype.kind != "f" or ((values := w.constant) is not None and np.isfinite(values).all())
    skips = not is_finite and not all(is_nonnegative(-n) for n in (*before, *after))
    crops = [slice(None)] * rank
    for axis, step in enumerate(steps):
        if dims_of([x.shape[2 + axis]]):  # a negative pad could crop all of the input, so the result is cropped instead
            first = greatest(-before[axis], 0)
            crops[axis] = slice(first, first + step.length)
            before[axis], after[axis] = greatest(before[axis], 0), greatest(after[axis], 0)
    op = Conv(taps, (1,) * rank, dilations, (*before, *after), accumulator.name, group, skips_padding=skips)
    return _convolved(op, x, weights)[..., *crops].reshape(shape)
