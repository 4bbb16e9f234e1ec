"""ONNX's Resize and Upsample. See `operators.py` for the form of each."""

import math
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.functions import is_equal, scaled
from tuner.backends.ir.sizes.symbols import Dim, dims_of
from tuner.backends.runtime.plan import Shape
from tuner.graph import control
from tuner.graph.operations.arguments import as_axes, as_sizes, known
from tuner.graph.tensor import Tensor
from tuner.ops.resize_lengths import ModelScale


def _resized(x: Tensor, sizes: Any = None, scales: Any = None, **settings: Any) -> Any:
    """`ops.resize`, extended with ONNX's output lengths, empty results, and interpolation of the widest integers."""
    axes = as_axes(settings.get("axes", range(x.ndim)), x.ndim)
    if scales is not None:
        scales = list(map(ModelScale, np.asarray(known(scales, "scales"), np.float32)))
    if settings.get("keep_aspect_ratio_policy", "stretch") == "stretch":
        if scales is None:
            lengths = dict(zip(axes, as_sizes(sizes, "sizes"), strict=False))
        else:
            lengths = {a: scaled(x.shape[a], n, "floor") for a, n in zip(axes, scales, strict=False) if 0 < n < np.inf}
        if len(lengths) == len(axes) and 0 in lengths.values():
            return ops.full([lengths.get(axis, n) for axis, n in enumerate(x.shape)], 0, x.dtype)
    if settings.get("mode", "nearest") != "nearest" and x.dtype.name in ("uint32", "int64", "uint64"):
        return ops.round(ops.resize(x.astype(np.float64), sizes, scales=scales, **settings)).astype(x.dtype)
    return ops.resize(x, sizes, scales=scales, **settings)


def upsample(x: Tensor, scales: Any = None, mode: str = "nearest") -> Any:
    """Upsample, and Resize in opset 10. Nearest mode rounds down on an axis that grows, and up on one that shrinks."""
    scales, asymmetric = known(scales, "scales"), {"coordinate_transformation_mode": "asymmetric"}
    if mode != "nearest":
        return _resized(x, None, scales, mode=mode.removeprefix("bi"), **asymmetric)
    x = _resized(x, None, np.minimum(scales, 1), nearest_mode="ceil", **asymmetric)
    return _resized(x, None, np.maximum(scales, 1), nearest_mode="floor", **asymmetric)


def resize(x: Tensor, roi: Any = None, scales: Any = None, sizes: Any = None, *, opset: int, **settings: Any) -> Any:
    if opset < 11:
        return upsample(x, roi, **settings)
    roi, scales, sizes = (None if each is None or not each.size else each for each in (roi, scales, sizes))
    crops = settings.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    settings["roi"] = known(roi, "roi") if crops and roi is not None else None
    if sizes is None:
        return _resized(x, None, scales, **settings)
    lengths = as_sizes(sizes, "sizes")
    is_plain = not crops and "axes" not in settings and settings.get("keep_aspect_ratio_policy", "stretch") == "stretch"
    if not (is_plain and len(lengths) == x.ndim > 2 and (kept := _likely_kept(x, lengths))):
        return _resized(x, lengths, scales, **settings)
    # A kernel that may resize every axis is several times slower, so it runs only in a call that needs it.
    usual = tuple(x.shape[axis] if axis in kept else n for axis, n in enumerate(lengths))
    holds = x.graph.tensor(math.prod(is_equal(lengths[axis], x.shape[axis]) for axis in kept))
    bodies = (lambda own=own: [_resized(x, own, scales, **settings).with_shape(lengths)] for own in (usual, lengths))
    return control.branch(holds, next(bodies), next(bodies))


def _likely_kept(x: Tensor, lengths: Shape) -> list[int]:
    """The batch's and the channels' axes, as far as their new lengths depend on the data."""
    counts = x.graph.counts
    stays = [isinstance(n, Dim) and counts.get(n) == own for n, own in zip(lengths, x.shape, strict=True)]
    axes = (0, x.ndim - 1 if stays[-1] and not stays[1] else 1)
    kept = [axis for axis in axes if lengths[axis] in counts and lengths[axis] != x.shape[axis]]
    counts |= {lengths[axis]: x.shape[axis] for axis in kept if not dims_of([x.shape[axis]])}
    return kept
