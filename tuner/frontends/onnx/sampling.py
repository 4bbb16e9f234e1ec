"""ONNX's operators that sample an image. See `operators.py` for the form of each."""

import math
from typing import Any

import numpy as np

from tuner import ops
from tuner.frontends.arithmetic import rounded_once
from tuner.graph.tensor import Tensor, along
from tuner.ops.sampling import sampled


def _roi_align(x: Tensor, rois: Tensor, batches: Tensor, *, opset: int, **settings: Any) -> Any:
    """Before opset 16 there was no half-pixel shift."""
    older: dict[str, Any] = {"coordinate_transformation_mode": "output_half_pixel"} if opset < 16 else {}
    return ops.roi_align(x, rois, batches, **(older | settings))


@rounded_once
def _deform_conv(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Any = None,
    mask: Any = None,
    *,
    strides: Any = None,
    pads: Any = None,
    dilations: Any = None,
    kernel_shape: Any = None,
    group: int = 1,
    offset_group: int = 1,
) -> Any:
    """Samples the image at every tap of every window, and multiplies the samples by the weights."""
    (batch, channels, *lengths), kernel, results = x.shape, w.shape[2:], offsets.shape[2:]
    rank, taps, images = len(lengths), math.prod(kernel), batch * offset_group
    strides, dilations, pads = strides or [1] * rank, dilations or [1] * rank, pads or [0] * rank
    steps = ops.meshgrid(*map(ops.arange, (*kernel, *results)), indexing="ij", sparse=True)
    moved = offsets.reshape(images, *kernel, rank, *results)
    coordinates = [
        along(moved, 1 + rank, a) + (steps[a] * dilations[a] + steps[a + rank] * strides[a] - pads[a]).astype(x.dtype)
        for a in range(rank)
    ]
    image, zero = x.reshape(images, channels // offset_group, *lengths), x.graph.tensor(np.zeros((), x.dtype))
    samples = x.graph.apply("grid_sample", sampled, image, zero, coordinates, "linear", "constant")
    if mask is not None:
        samples = samples * mask.reshape(images, 1, *kernel, *results)
    depth = channels // group * taps
    y = w.reshape(group, w.shape[0] // group, depth) @ samples.reshape(batch, group, depth, math.prod(results))
    y = y.reshape(batch, w.shape[0], *results)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


SAMPLING: dict[str, Any] = {
    "AffineGrid": ops.affine_grid,
    "DeformConv": _deform_conv,
    "GridSample": ops.grid_sample,
    "RoiAlign": _roi_align,
}
