"""ONNX Runtime's attention operators. See `operators.py` for the form of each.

Queries, keys and values are held as (batch, heads, tokens, a head's size), and computed in float32 at least.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.symbols import greatest
from tuner.errors import ModelError
from tuner.frontends.arithmetic import widened
from tuner.graph.operations.arguments import as_size
from tuner.graph.tensor import Tensor

_FILTER = -10000.0


def _refuse(**given: Any) -> None:
    """Each is an input or an attribute that must be left out, or be 0."""
    for name, value in given.items():
        if isinstance(value, Tensor) or value:
            raise ModelError(f"it has {name}, which is not supported")


def _heads(x: Tensor, count: int) -> Tensor:
    return widened(x).reshape(*x.shape[:2], count, x.shape[2] // count).transpose(0, 2, 1, 3)


def _joined(x: Tensor) -> Tensor:
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], x.shape[1] * x.shape[3])


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """Query heads that share a key head lie side by side, and so make one product."""
    grouped = q.reshape(*k.shape[:2], q.shape[1] // k.shape[1] * q.shape[2], q.shape[3]) @ k.transpose(0, 1, 3, 2)
    return grouped.reshape(*q.shape[:3], k.shape[2]) * (scale or int(q.shape[3]) ** -0.5)


def _weighted(weights: Tensor, v: Tensor) -> Tensor:
    batch, heads, tokens, keys = weights.shape
    return _joined(
        (weights.reshape(batch, v.shape[1], heads // v.shape[1] * tokens, keys) @ v).reshape(
            batch, heads, tokens, v.shape[3]
        )
    )


def _allowed(mask: Tensor, batch: Any, keys: Any) -> Any:
    """A mask as bools that broadcast to the scores. A vector holds each sequence's end, and then perhaps its start."""
    if mask.ndim == 1:
        ends, places = mask[:batch, None, None, None], ops.arange(keys)
        if mask.size == batch or (isinstance(batch, int) and mask.size == 2 * batch):
            return (places < ends) & (True if mask.size == batch else places >= mask[batch:, None, None, None])
        mask.graph.common_length([mask.size, batch], lambda: "a mask that is a vector needs a length for each sequence")
        return places < ends
    if mask.ndim > 3:
        raise ModelError(f"its mask has shape {mask.shape}, which is not supported")
    return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0


def _attend(
    qkv: Sequence[Tensor], past: Sequence[Any], mask: Any, bias: Any, is_causal: int, scale: float, fill: float
) -> list[Tensor]:
    """The result, and the keys and values with their past."""
    q, k, v = (
        qkv[0],
        *(
            new if old is None else ops.concatenate([widened(old), new], 2)
            for old, new in zip(past, qkv[1:], strict=True)
        ),
    )
    scores, keys = _scores(q, k, scale), k.shape[2]
    scores = scores if bias is None else scores + widened(bias)
    if mask is not None:
        scores = scores + ops.where(_allowed(mask, q.shape[0], keys), 0, fill).astype(scores.dtype)
    if is_causal:
        is_seen = ops.arange(keys) <= ops.arange(q.shape[2])[:, None] + (keys - qkv[1].shape[2])
        scores = ops.where(is_seen, scores, np.finfo(scores.dtype).min)
    return [_weighted(ops.softmax(scores), v), k, v]


def _attention(
    x: Tensor,
    w: Tensor,
    b: Any = None,
    mask: Any = None,
    past: Any = None,
    bias: Any = None,
    past_sequence_length: Any = None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
    **others: Any,
) -> Any:
    _refuse(past_sequence_length=past_sequence_length, **others)
    first, second, _ = qkv_hidden_sizes or [w.shape[1] // 3] * 3
    parts = (slice(first), slice(first, first + second), slice(first + second, None))
    qkv = [_heads(widened(x) @ w[:, part] + (0 if b is None else b[part]), num_heads) for part in parts]
    before = [None, None] if past is None else [past[0], past[1]]
    y, k, v = _attend(qkv, before, mask, bias, unidirectional, scale, mask_filter_value)
    return [y.astype(x.dtype), ops.stack([k, v]).astype(x.dtype) if k.shape == v.shape else None]


def _multi_head(
    query: Tensor,
    key: Any = None,
    value: Any = None,
    b: Any = None,
    mask: Any = None,
    bias: Any = None,
    past_key: Any = None,
    past_value: Any = None,
    past_sequence_length: Any = None,
    cache_indirection: Any = None,
    *,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = _FILTER,
) -> Any:
    _refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    given = [query, key, value]
    if key is None or value is None:  # they are packed as (batch, tokens, heads, 3 or 2, a head's size)
        packed = query if key is None else key
        given[key is not None :] = [
            packed[:, :, :, n].reshape(*packed.shape[:2], packed.shape[2] * packed.shape[4])
            for n in range(packed.shape[3])
        ]
    qkv, start = [], 0
    for x in given:  # keys and values that have heads already have their bias too
        width = x.shape[2] if x.ndim == 3 else x.shape[1] * x.shape[3]
        qkv.append(
            widened(x) if x.ndim == 4 else _heads(x if b is None else widened(x) + b[start : start + width], num_heads)
        )
        start += width
    results = _attend(qkv, [past_key, past_value], mask, bias, unidirectional, scale, mask_filter_value)
    return [x.astype(query.dtype) for x in results]


def _rotated(x: Tensor, positions: Any, cosines: Tensor, sines: Tensor, interleaved: int) -> Any:
    """`positions` is (batch, tokens). Only as much of a head is rotated as the tables cover."""
    half, (cosine, sine) = cosines.shape[1], (widened(table[positions])[:, None] for table in (cosines, sines))
    a, b = (
        (x[..., : 2 * half : 2], x[..., 1 : 2 * half : 2]) if interleaved else (x[..., :half], x[..., half : 2 * half])
    )
    turned = ops.stack([a * cosine - b * sine, a * sine + b * cosine], -1 if interleaved else -2)
    return ops.concatenate([turned.reshape(*x.shape[:3], 2 * half), x[..., 2 * half :]], -1)


def _rotary(
    x: Tensor,
    positions: Tensor,
    cosines: Tensor,
    sines: Tensor,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Any:
    _refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    heads = widened(x) if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * cosines.shape[1]))
    places = positions if positions.ndim == 2 else (ops.arange(heads.shape[2]) + positions.reshape(()))[None]
    half = rotary_embedding_dim // 2 or cosines.shape[1]
    y = _rotated(heads, places, cosines[:, :half], sines[:, :half], interleaved)
    return (y if x.ndim == 4 else _joined(y)).astype(x.dtype)


def _grouped(
    query: Tensor,
    key: Any,
    value: Any,
    past_key: Any,
    past_value: Any,
    last_places: Tensor,
    total: Tensor,
    cosines: Any = None,
    sines: Any = None,
    positions: Any = None,
    bias: Any = None,
    *later: Any,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    smooth_softmax: int = 0,
    causal: int = 1,
    **others: Any,
) -> Any:
    """Each sequence's new keys follow its own past ones, in a cache that may be longer than both."""
    unused = {name: x for name, x in others.items() if not name.endswith("epsilon") and x != "NONE"}
    _refuse(
        **{f"input {n}": x for n, x in enumerate(later, 12)},
        smooth_softmax=smooth_softmax > 0,
        no_causal_mask=not causal,
        **unused,
    )
    if key is None:
        q, k, v = ops.split(_heads(query, num_heads + 2 * kv_num_heads), [num_heads, num_heads + kv_num_heads], 1)
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    tokens, length = q.shape[2], as_size(total.reshape(()), "total_sequence_length")
    starts = ops.where(
        q.graph.tensor(length - tokens) == 0, 0, last_places.reshape(-1, 1).astype(np.int64) + 1 - tokens
    )
    places = starts + ops.arange(tokens)
    if do_rotary:
        q, k = (
            _rotated(x, places if positions is None else positions, cosines, sines, rotary_interleaved) for x in (q, k)
        )
    k, v = (_cached(old, new, starts, length) for old, new in ((past_key, k), (past_value, v)))
    scores, distances = _scores(q, k, scale), places[:, None, :, None] - ops.arange(k.shape[2])
    scores = ops.tanh(scores / softcap) * softcap if softcap else scores
    if bias is not None:
        scores = scores + ops.pad(widened(bias), [(0, 0)] * 3 + [(0, k.shape[2] - bias.shape[3])])
    is_seen = (distances >= 0) & (distances < local_window_size) if local_window_size >= 0 else distances >= 0
    return [x.astype(query.dtype) for x in (_weighted(ops.softmax(ops.where(is_seen, scores, -np.inf)), v), k, v)]


def _cached(old: Any, new: Tensor, starts: Tensor, length: Any) -> Any:
    """The cache with each sequence's new tokens at its start, and zeros after them."""
    kept = 0 if old is None else old.shape[2]
    slots = ops.arange(greatest(kept, length))
    since = slots - starts
    picks = ops.where(since < 0, slots, ops.minimum(since, new.shape[2] - 1) + kept)[:, None, :, None]
    picked = ops.take_along_axis(new if old is None else ops.concatenate([widened(old), new], 2), picks, 2)
    return ops.where((since < new.shape[2])[:, None, :, None], picked, 0)


ATTENTIONS: dict[str, Any] = {
    "Attention": _attention,
    "GroupQueryAttention": _grouped,
    "MultiHeadAttention": _multi_head,
    "RotaryEmbedding": _rotary,
}
