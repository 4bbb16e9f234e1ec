"""Decomposes the fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in eval mode.

They become the unfused layers, which are what `torch.export` traces, so that both ways in find the same records.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_PADDING = 1
"""The `mask_type` of a mask of (batch, keys)."""


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Any entry of the mask but 0 hides its key, as in PyTorch's kernel."""
    hidden = None if mask is None else torch.zeros_like(mask, dtype=query.dtype).masked_fill(mask != 0, -math.inf)
    padding, pairs = (hidden, None) if mask_type == _PADDING else (None, hidden)
    by_step = {id(x): x.transpose(0, 1) for x in (query, key, value)}  # one tensor gets one projection
    y, weights = functional.multi_head_attention_forward(
        by_step[id(query)],
        by_step[id(key)],
        by_step[id(value)],
        width,
        heads,
        in_weight,
        in_bias,
        bias_k=None,
        bias_v=None,
        add_zero_attn=False,
        dropout_p=0.0,
        out_proj_weight=out_weight,
        out_proj_bias=out_bias,
        training=False,
        key_padding_mask=padding,
        need_weights=need_weights,
        attn_mask=pairs.flatten(0, 1) if pairs is not None and pairs.ndim == 4 else pairs,
        average_attn_weights=average_attn_weights,
    )
    return y.transpose(0, 1).contiguous(), query.new_empty(0) if weights is None else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    in_weight, in_bias, out_weight, out_bias, use_gelu, norm_first, eps = rest[:7]
    projections, norms, linears = (in_weight, in_bias, out_weight, out_bias), rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(y: Tensor) -> Tensor:
        return _attention(y, y, y, width, heads, *projections, mask, False, False, mask_type)[0]

    def feed_forward(y: Tensor) -> Tensor:
        hidden = functional.linear(y, *linears[:2])
        return functional.linear(functional.gelu(hidden) if use_gelu else hidden.relu(), *linears[2:])

    for block, affine in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), *affine, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), *affine, eps)
    return x.contiguous()


FUSED = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
