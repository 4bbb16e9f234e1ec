"""ATen's layers, which stay whole: products, convolutions, pools, normalisations, attention and interpolation."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner import ops
from tuner.frontends.arithmetic import batch_norm, by_channel, widened
from tuner.frontends.numpy.arrays import tensor
from tuner.graph.tensor import Tensor, along

TRAINING = "dropout is random in training mode; call .eval() on the module"


def _addmm(bias: Tensor, x: Tensor, y: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    product = x @ y if alpha == 1 else (x @ y) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def _each(values: Any, rank: int) -> list[Any]:
    """One value stands for all axes."""
    given = list(values) if isinstance(values, Sequence) else [values]
    return given * rank if len(given) == 1 else given


def _convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: int,
) -> Any:
    strides, pads, dilations, extra = (_each(each, x.ndim - 2) for each in (stride, padding, dilation, output_padding))
    options: dict[str, Any] = {"strides": strides, "pads": pads * 2, "dilations": dilations, "group": groups}
    return (
        ops.conv_transpose(x, weight, bias, output_padding=extra, **options)
        if transposed
        else ops.conv(x, weight, bias, **options)
    )


def _batched(rank: int, pool: Callable[..., Any]) -> Callable[..., Any]:
    """A pool may be given one image, without the batch's axis."""
    return lambda x, *given, **named: (
        pool(x, *given, **named) if x.ndim == rank + 2 else pool(x[None], *given, **named)[0]
    )


def _window(x: Tensor, kernel_size: Any, stride: Any, padding: Any, ceil_mode: bool) -> dict[str, Any]:
    kernel, strides, pads = (_each(each, x.ndim - 2) for each in (kernel_size, stride or kernel_size, padding))
    return {"kernel_shape": kernel, "strides": strides, "pads": pads * 2, "ceil_mode": ceil_mode}


def _max_pool(
    x: Tensor, kernel_size: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, ceil_mode: bool = False
) -> Any:
    return ops.max_pool(x, dilations=_each(dilation, x.ndim - 2), **_window(x, kernel_size, stride, padding, ceil_mode))


def _average_pool(
    x: Tensor,
    kernel_size: Any,
    stride: Any = (),
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Any:
    return ops.average_pool(
        x, count_include_pad=count_include_pad, **_window(x, kernel_size, stride, padding, ceil_mode)
    )


def _adaptive_pool(x: Tensor, output_size: Sequence[Any]) -> Any:
    return ops.resize(x, output_size, axes=range(x.ndim - len(output_size), x.ndim), mode="area", like="torch")


def _adaptive_max_pool(x: Tensor, output_size: Sequence[int]) -> list[Any]:
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        length = x.shape[axis]
        if count == 1 or (isinstance(length, int) and length % count == 0):
            x = ops.max(x.reshape(*x.shape[:axis], count, length // count, *x.shape[axis + 1 :]), axis + 1)
        else:
            windows = (slice(n * length // count, ((n + 1) * length + count - 1) // count) for n in range(count))
            x = ops.stack([ops.max(along(x, axis, window), axis) for window in windows], axis)
    return [x]


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    y = y if weight is None else y * by_channel(widened(weight), y)
    return y if bias is None else y + by_channel(widened(bias), y)


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float) -> Any:
    scale, shift = (
        tensor(np.full(mean.shape, n, mean.dtype)) if each is None else each for each, n in ((weight, 1), (bias, 0))
    )
    return [batch_norm(widened(x), widened(scale), widened(shift), widened(mean), widened(variance), eps)]


def _batch_norm_of_batch(x: Tensor, weight: Any, bias: Any, training: bool, momentum: float, eps: float) -> Any:
    """Without running statistics, as in an instance normalisation."""
    rows = ops.layer_norm(widened(x).transpose(1, 0, *range(2, x.ndim)), axis=1, epsilon=eps)
    return [_affine(rows.transpose(1, 0, *range(2, x.ndim)), weight, bias)]


def _group_norm(
    x: Tensor, weight: Any, bias: Any, batch: Any, channels: int, pixels: Any, groups: int, eps: float
) -> Any:
    grouped = widened(x).reshape(x.shape[0], groups, channels // groups, math.prod(x.shape[2:]))
    y = ops.layer_norm(grouped, axis=2, epsilon=eps)
    y = y if weight is None else y * widened(weight).reshape(groups, -1, 1)
    return [(y if bias is None else y + widened(bias).reshape(groups, -1, 1)).reshape(x.shape)]


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query whose keys are all masked gets zeros."""
    if dropout_p:
        raise NotImplementedError(TRAINING)
    if enable_gqa:
        key, value = (ops.repeat(x, query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scores = (widened(query) @ widened(key).mT) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        attn_mask = tensor(ops.arange(query.shape[-2]))[:, None] >= tensor(ops.arange(key.shape[-2]))
    if attn_mask is None:
        return ops.softmax(scores) @ widened(value)
    is_bool = attn_mask.dtype == bool
    scores = ops.where(attn_mask, scores, -math.inf) if is_bool else scores + attn_mask.astype(scores.dtype)
    result = ops.softmax(scores) @ widened(value)
    sees_any = ops.any(attn_mask if is_bool else attn_mask != -math.inf, -1, keepdims=True)
    return result if is_causal else ops.where(sees_any, result, 0)


def _resize(mode: Any, coordinates: Any = None, antialias: bool = False) -> Callable[..., Any]:
    def convert(x: Tensor, output_size: Any, *rest: Any) -> Any:
        *corners, scales = rest
        own = "align_corners" if any(corners) else coordinates
        options: dict[str, Any] = {"coordinate_transformation_mode": own} if own else {}
        return ops.resize(
            x,
            output_size,
            scales=scales,
            axes=range(2, x.ndim),
            mode=mode,
            antialias=antialias,
            like="torch",
            **options,
        )

    return convert


def _grid_sample(x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool) -> Any:
    modes: Any = ("linear", "nearest", "cubic")[interpolation_mode], ("zeros", "border", "reflection")[padding_mode]
    return ops.grid_sample(x, grid, mode=modes[0], padding_mode=modes[1], align_corners=align_corners)


RESIZES = {
    **{f"upsample_nearest{n}d": _resize("nearest") for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": _resize("nearest", "tf_half_pixel_for_nn") for n in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), _resize("linear")),
    "upsample_bicubic2d": _resize("cubic"),
    "_upsample_bilinear2d_aa": _resize("linear", antialias=True),
    "_upsample_bicubic2d_aa": _resize("cubic", antialias=True),
}
"""For the overloads called `vec`, which take sizes or scales."""

LAYERS: dict[str, Callable[..., Any]] = {
    **{f"{name}.vec": convert for name, convert in RESIZES.items()},
    **{f"avg_pool{n}d": _batched(n, _average_pool) for n in (2, 3)},
    **{f"max_pool{n}d_with_indices": lambda *given, n=n: [_batched(n, _max_pool)(*given)] for n in (2, 3)},
    **dict.fromkeys(("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), _adaptive_pool),
    **dict.fromkeys(("adaptive_max_pool2d", "adaptive_max_pool3d"), _adaptive_max_pool),
    **dict.fromkeys(("grid_sampler_2d", "grid_sampler_3d"), _grid_sample),
    **dict.fromkeys(("mm", "bmm"), ops.matmul),
    "_log_softmax": lambda x, dim, half_to_float: ops.log_softmax(widened(x), dim if x.ndim else ()),
    "_native_batch_norm_legit.no_stats": _batch_norm_of_batch,
    "_native_batch_norm_legit_no_training": _batch_norm,
    "_softmax": lambda x, dim, half_to_float: ops.softmax(widened(x), dim if x.ndim else ()),
    "addmm": _addmm,
    "convolution": _convolution,
    "native_group_norm": _group_norm,
    "native_layer_norm": lambda x, shape, weight, bias, eps: [ops.layer_norm(x, weight, bias, -len(shape), eps)],
    "scaled_dot_product_attention": _attention,
}
"""An operator of several results may give only the first."""
