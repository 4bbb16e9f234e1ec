"""Decomposes the fused operators that `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` call in eval mode."""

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
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*part).unflatten(-1, (heads, -1)).transpose(1, 2) for part in parts)
    seen = None if mask is None else (mask[:, None, None] if mask_type == _PADDING else mask) == 0
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if seen is None else scores.where(seen, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
    else:
        mixed, weights = functional.scaled_dot_product_attention(q, k, v, seen), query.new_empty(0)
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (use_gelu, norm_first, eps), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]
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
    return x


FUSED = {
    torch.ops.aten._native_multi_head_attention.default: _attention,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _encoder_layer,
}
