"""Matrix products and convolutions. Weights that are constants are packed while tracing."""

import math
from typing import Any

import numpy as np

from tuner.errors import ArgumentError
from tuner.graph import products, views
from tuner.graph.arguments import whole_number, whole_numbers
from tuner.graph.tensor import Tensor
from tuner.ops.dispatch import Operand, as_operand, dispatch
from tuner.ops.joining import pad
from tuner.ops.pooling import pooled
from tuner.ops.windows import Sliding, per_axis, spatial_rank
from tuner.templates.contraction.meaning import Conv
from tuner.templates.contraction.packing import pack
from tuner.templates.pooling.meaning import Pool
from tuner.templates.workload import Shape


def matmul(x: Any, y: Any) -> Any:
    """`x @ y`. Axes before the last two broadcast, and a vector is a row on the left and a column on the right.

    >>> matmul([[1, 2], [3, 4]], [[1, 0], [1, 1]]).tolist()
    [[3, 2], [7, 4]]
    """
    return dispatch("matmul", products.matmul, {"x": as_operand(x, "x"), "y": as_operand(y, "y")})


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
) -> Any:
    """ONNX's Conv. `x` is (batch, channels, spatial axes), and `w` is (outputs, channels / group, kernel axes).

    `pads` has the start of each spatial axis, then each end. One number stands for all axes.

    >>> conv([[[1, 2, 3, 4]]], [[[1, 1]], [[1, -1]]], strides=2).tolist()
    [[[3, 7], [-1, -1]]]
    """
    operands, group = _operands(x, w, bias, kernel_shape), whole_number(group, "group")
    channels, shape = operands["x"].shape[1], operands["w"].shape
    if group < 1 or shape[0] % group or shape[1] * group != channels:
        raise ArgumentError(
            f"x has {channels} channels and group is {group}, but w has shape {shape}; pass w as "
            "(outputs, channels / group, kernel axes), with outputs a multiple of group"
        )
    return dispatch("conv", _conv, operands, Sliding.of(len(shape) - 2, strides, dilations, pads, auto_pad), group)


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
    if group < 1 or shape[0] % group or shape[0] != channels:
        raise ArgumentError(
            f"x has {channels} channels and group is {group}, but w has shape {shape}; pass w as "
            "(channels, outputs / group, kernel axes), with channels a multiple of group"
        )
    sliding = Sliding.of(rank := len(shape) - 2, strides, dilations, pads, auto_pad)
    if output_shape is not None:  # some exporters include the batch and the channels
        output_shape = per_axis(whole_numbers(output_shape, "output_shape")[-rank:], "output_shape", rank, 1)
    extra = per_axis(output_padding, "output_padding", rank, 0)
    return dispatch("conv_transpose", _conv_transpose, operands, sliding, group, extra, output_shape)


def _operands(x: Any, w: Any, bias: Any, kernel_shape: Any) -> dict[str, Operand]:
    x, w = as_operand(x, "x"), as_operand(w, "w")
    if w.ndim != 2 + (rank := spatial_rank(x.shape)):
        raise ArgumentError(f"x has shape {x.shape} and w has shape {w.shape}; give both the same number of axes")
    if kernel_shape is not None and per_axis(kernel_shape, "kernel_shape", rank, 1) != w.shape[2:]:
        raise ArgumentError(f"kernel_shape is {kernel_shape!r:.60}, but w has shape {w.shape}; leave it out")
    return {"x": x, "w": w} | ({} if bias is None else {"bias": as_operand(bias, "bias")})


def _biased(y: Tensor, bias: list[Tensor], dtype: np.dtype[Any]) -> Tensor:
    for each in bias:
        if each.shape != y.shape[1:2]:
            raise ArgumentError(f"bias has shape {each.shape}; pass one number for each of {y.shape[1]} outputs")
        dtype = np.result_type(dtype, each.dtype)
        y = y + each.reshape(y.shape[1], *[1] * (y.ndim - 2))
    return y.astype(dtype)


def _conv(x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    *bias, sliding, group = rest
    x, w, dtype = products.factors(x, w)
    kernel = w.shape[2:]
    geometry = kernel, sliding.strides, sliding.dilations, sliding.padding(x.shape[2:], kernel)
    return _biased(_convolved(x, w, geometry, group), bias, dtype)


def _convolved(x: Tensor, w: Tensor, geometry: tuple[Shape, Shape, Shape, Shape], group: int) -> Tensor:
    outputs, depth, *kernel = w.shape
    shape = (x.shape[0], outputs, *Pool(*geometry, "sum").window(x.shape).results)
    if not (x.size and w.size):
        return views.zeros(x, shape, x.dtype)
    if depth == 1 and outputs == group:
        return pooled(Pool(*geometry, "sum"), x, w.reshape(group, *kernel).transpose(*range(1, w.ndim - 1), 0))
    packed = 0
    if (weights := w.constant) is not None:
        by_group = weights.reshape(group, outputs // group, depth, math.prod(kernel))
        w, packed = x.graph.adopt(pack(by_group.transpose(0, 3, 2, 1))), outputs // group
    return x.graph.add(Conv(*geometry, packed, group), [x, w], shape, x.dtype)


def _conv_transpose(x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    """A convolution with an output channel for each phase of the strides, whose results are then interleaved."""
    *bias, sliding, group, extra, wanted = rest
    x, w, dtype = products.factors(x, w)
    lengths, strides, spans, rank = x.shape[2:], sliding.strides, sliding.spans(w.shape[2:]), x.ndim - 2
    whole = [
        (n - 1) * stride + span + more for n, stride, span, more in zip(lengths, strides, spans, extra, strict=True)
    ]
    if wanted is None and sliding.auto_pad.startswith("SAME"):
        wanted = [n * stride for n, stride in zip(lengths, strides, strict=True)]
    pads = sliding.pads
    if wanted is None:
        wanted = [n - pads[axis] - pads[rank + axis] for axis, n in enumerate(whole)]
    else:  # a result that is longer than the whole gains zeros at its end
        pads = sliding.halved([max(0, n - m) for n, m in zip(whole, wanted, strict=True)])
    if min(*wanted, *lengths, *w.shape[2:]) < 1:
        raise ArgumentError(f"x of shape {x.shape} and w of shape {w.shape} leave nothing within pads of {pads}")

    taps = [-(-span // stride) for span, stride in zip(spans, strides, strict=True)]
    ends = [max(0, -(-(pads[axis] + n) // strides[axis]) - lengths[axis]) for axis, n in enumerate(wanted)]
    geometry = tuple(taps), (1,) * rank, (1,) * rank, (*(n - 1 for n in taps), *ends)
    y = _convolved(x, _by_phase(w, sliding, taps, group), geometry, group)
    steps, outputs = y.shape[2:], w.shape[1]
    order = [0, 1, 2 + rank, *(each for axis in range(rank) for each in (3 + rank + axis, 2 + axis))]
    y = y.reshape(x.shape[0], group, *strides, outputs, *steps).transpose(order)
    y = y.reshape(x.shape[0], group * outputs, *(n * stride for n, stride in zip(steps, strides, strict=True)))
    return _biased(y[(..., *(slice(start, start + n) for start, n in zip(pads, wanted, strict=False)))], bias, dtype)


def _by_phase(w: Tensor, sliding: Sliding, taps: list[int], group: int) -> Tensor:
    """As (group, phases, outputs) by channels by taps, reversed. Gaps that dilation and strides leave are zeros."""
    (channels, outputs, *kernel), rank, phases = w.shape, len(taps), math.prod(sliding.strides)
    spread = w.reshape(channels, outputs, *(each for n in kernel for each in (n, 1)))
    spread = pad(spread, [(0, 0), (0, 0), *(each for d in sliding.dilations for each in ((0, 0), (0, d - 1)))])
    dilated = spread.reshape(channels, outputs, *(n * d for n, d in zip(kernel, sliding.dilations, strict=True)))
    spans = sliding.spans(tuple(kernel))
    widths = [(0, n * stride - span) for n, stride, span in zip(taps, sliding.strides, spans, strict=True)]
    filled = pad(dilated[(..., *map(slice, spans))], [(0, 0), (0, 0), *widths])
    pairs = (each for pair in zip(taps, sliding.strides, strict=True) for each in pair)
    split = filled.reshape(group, channels // group, outputs, *pairs)
    turned = split.transpose(0, *range(4, 3 + 2 * rank, 2), 2, 1, *range(3, 3 + 2 * rank, 2))
    result: Tensor = turned[(..., *[slice(None, None, -1)] * rank)].reshape(
        group * phases * outputs, channels // group, *taps
    )
    return result
