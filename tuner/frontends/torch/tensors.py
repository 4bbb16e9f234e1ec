"""ATen's operators that make, view, index and reduce tensors. Each takes ATen's arguments.

The caller casts each result to the dtype that PyTorch gives it, and drops the keywords that say where it is stored.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.symbols import Size
from tuner.frontends.arithmetic import widened
from tuner.frontends.numpy import assignment
from tuner.frontends.numpy.arrays import filled, tensor
from tuner.graph.operations import views
from tuner.graph.tensor import Tensor, along
from tuner.ops.scattering import along_axis, scattered
from tuner.templates.operators.views import Slice

_REDUCTIONS: dict[str, Any] = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}


def strided(flat: Tensor, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Tensor:
    sources = tuple(None if stride == 0 else (0, stride) for stride in strides)
    return views.view(flat, Slice(sources, (offset,), tuple(shape)), tuple(shape))


def _along(x: Tensor, dim: int, part: Any) -> Tensor:
    return along(x, dim % x.ndim, part)


def _replaced(x: Tensor, dim: int, part: Any, value: Tensor) -> Tensor:
    result = x.copy()
    _along(result, dim, part if isinstance(part, slice) else slice(part, part + 1 or None))[...] = value
    return result


def _expand(x: Tensor, size: Sequence[Size], implicit: bool = False) -> Any:
    own: list[Any] = [None] * (len(size) - x.ndim) + list(x.shape)
    shape: Any = [m if n == -1 else n for n, m in zip(size, own, strict=True)]
    return ops.broadcast_to(x, shape)


def _squeeze(x: Tensor, dim: Any = None) -> Tensor:
    dims = range(x.ndim) if dim is None else np.atleast_1d(dim).tolist()
    return x.squeeze([each for each in dims if x.ndim and x.shape[each] == 1])


def _cat(tensors: Sequence[Tensor], dim: int = 0, *, dtype: Any) -> Any:
    """An empty vector may stand beside tensors of any shape."""
    return ops.concatenate([x.astype(dtype) for x in [x for x in tensors if x.shape != (0,)] or tensors], dim)


def _split(x: Tensor, split_sizes: Sequence[Size], dim: int = 0) -> list[Tensor]:
    return [_along(x, dim, slice(*ends)) for ends in pairwise(accumulate(split_sizes, initial=0))]


def _pad(x: Tensor, pad: Sequence[Size], mode: Any = "constant", value: Any = 0) -> Any:
    """The widths start from the last axis, and a negative one crops."""
    pairs = [(0, 0)] * (x.ndim - len(pad) // 2) + list(zip(pad[-2::-2], pad[::-2], strict=True))
    widths = [[ops.maximum(n, 0) for n in pair] for pair in pairs]
    padded = ops.pad(x, widths, mode, constant_values=tensor(value).astype(x.dtype))
    if all(isinstance(n, int) and n >= 0 for n in pad):
        return padded
    ends = zip(pairs, padded.shape, strict=True)
    return padded[tuple(slice(ops.maximum(-before, 0), n + ops.minimum(after, 0)) for (before, after), n in ends)]


def _unwrapped(index: Tensor, length: Size) -> Any:
    """Where PyTorch refuses a negative index, so do we: it is moved out of range."""
    return ops.where(index < 0, index - length, index)


def _places(x: Tensor, dim: int, index: Tensor) -> list[Tensor]:
    return along_axis(_unwrapped(index, x.shape[dim]), dim % x.ndim)


def _gather(x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    if not x.ndim or not index.ndim:
        return _gather(x.reshape(-1), 0, index.reshape(-1)).reshape(index.shape)
    crop = tuple(slice(None if axis == dim % x.ndim else n) for axis, n in enumerate(index.shape))
    return ops.take_along_axis(x if x.shape == index.shape else x[crop], _unwrapped(index, x.shape[dim]), dim)


def _scatter(x: Tensor, dim: int, index: Tensor, source: Any, reduction: Any = "none") -> Tensor:
    source = tensor(source)
    return scattered(
        x, _places(x, dim, index), source[tuple(map(slice, index.shape))] if source.ndim else source, reduction
    )


def _scatter_reduce(x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool = True) -> Tensor:
    if not include_self or reduce not in _REDUCTIONS:
        raise NotImplementedError("a mean, or include_self=False")
    return _scatter(x, dim, index, src, _REDUCTIONS[reduce])


def _key(indices: Sequence[Tensor | None]) -> tuple[Any, ...]:
    return tuple(slice(None) if each is None else each for each in indices)


def _index_put(x: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False) -> Tensor:
    result = x.copy()
    if accumulate:
        assignment.combine("add", result, _key(indices), values)
    else:
        assignment.assign(result, _key(indices), values)
    return result


def _axes(x: Tensor, dim: Any) -> Any:
    """No axes mean all of them."""
    return None if dim is None or dim == [] or not x.ndim else dim


def _total(function: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any) -> Any:
        return function(widened(x.astype(dtype)), _axes(x, dim), keepdims=keepdim)

    return convert


def _over(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, dim=None, keepdim=False: function(x, _axes(x, dim), keepdims=keepdim)


def _extreme(value: Callable[..., Any], place: Callable[..., Any]) -> Callable[..., Any]:
    def convert(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
        return value(x) if dim is None else (_over(value)(x, dim, keepdim), _over(place)(x, dim, keepdim))

    return convert


def _variance(x: Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
    return ops.var(widened(x), _axes(x, dim), ddof=1 if correction is None else correction, keepdims=keepdim)


def _sort(x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    order = ops.argsort(x, dim, descending=descending)
    return ops.take_along_axis(x, order, dim), order


def _arange(start: Any, end: Any, step: Any = 1, *, dtype: Any) -> Any:
    if all(isinstance(n, int | float) for n in (start, end, step)) and not all(
        isinstance(n, int) for n in (start, end, step)
    ):
        return tensor(start + step * np.arange(math.ceil((end - start) / step)))
    return ops.arange(start, end, step)


def _full(size: Sequence[Size], fill_value: Any, *, dtype: Any) -> Tensor:
    fill = tensor(fill_value).astype(dtype)
    return filled(fill.graph, size, fill)


def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> list[Any]:
    """The modes are sum, mean and maximum. Padding goes to one more bag, which is dropped. An empty bag gives zeros."""
    count, is_max = offsets.shape[0] - include_last_offset, mode == 2
    starts = scattered(_full([indices.size + 1], 0, dtype=np.int64), [offsets], tensor(1), "add")
    bags = ops.where(indices == padding_idx, count, ops.cumsum(starts[:-1]) - 1)
    rows = widened(ops.take(weight, _unwrapped(indices, weight.shape[0]), 0))
    rows = rows if per_sample_weights is None else rows * per_sample_weights[:, None]
    empty = _full([count + 1, weight.shape[1]], -math.inf if is_max else 0, dtype=rows.dtype)
    totals = scattered(empty, [bags], rows, "max" if is_max else "add")[:-1]
    sizes = scattered(_full([count + 1], 0, dtype=np.int64), [bags], tensor(1), "add")[:-1, None]
    if is_max:
        return [ops.where(sizes > 0, totals, 0)]
    return [totals / ops.maximum(sizes, 1).astype(rows.dtype) if mode else totals]


def _item(x: Tensor) -> Tensor:
    if x.dtype.kind != "f":
        raise NotImplementedError("an integer that depends on the data")
    return x.reshape(())


TENSORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh_copy"), lambda x: x),
    **dict.fromkeys(("view", "_unsafe_view", "reshape"), lambda x, size: x.reshape(size)),
    **{f"reflection_pad{n}d": lambda x, padding: _pad(x, padding, "reflect") for n in (1, 2, 3)},
    **{f"replication_pad{n}d": lambda x, padding: _pad(x, padding, "edge") for n in (1, 2, 3)},
    **{f"logical_{name}": getattr(ops, f"logical_{name}") for name in ("and", "or", "xor", "not")},
    **dict.fromkeys(("_embedding_bag", "_embedding_bag_forward_only"), _embedding_bag),
    "_local_scalar_dense": _item,
    "_to_copy": lambda x, non_blocking=False: x,
    "amax": _over(ops.max),
    "amin": _over(ops.min),
    "any": lambda x, dim=None, keepdim=False: x != 0 if dim == [] else _over(ops.any)(x, dim, keepdim),
    "arange": _arange,
    "argmax": _over(ops.argmax),
    "argmin": _over(ops.argmin),
    "cat": _cat,
    "constant_pad_nd": lambda x, pad, value=0: _pad(x, pad, "constant", value),
    "copy": lambda x, src, non_blocking=False: ops.broadcast_to(src, x.shape),
    "cumprod": lambda x, dim, *, dtype: ops.cumprod(widened(x.astype(dtype)), dim) if x.ndim else x,
    "cumsum": lambda x, dim, *, dtype: ops.cumsum(widened(x.astype(dtype)), dim) if x.ndim else x,
    "diagonal": lambda x, offset=0, dim1=0, dim2=1: ops.diagonal(x, offset, dim1, dim2),
    "embedding": lambda weight, indices, *unused: ops.take(weight, _unwrapped(indices, weight.shape[0]), 0),
    "empty": lambda size, *, dtype: _full(size, 0, dtype=dtype),
    "empty_permuted": lambda size, physical_layout, *, dtype: _full(size, 0, dtype=dtype),
    "empty_strided": lambda size, stride, *, dtype: _full(size, 0, dtype=dtype),
    "expand": _expand,
    "fill": lambda x, value: _full(x.shape, value, dtype=x.dtype),
    "flip": lambda x, dims: ops.flip(x, dims) if x.ndim else x,
    "full": _full,
    "full_like": lambda x, fill_value, *, dtype: _full(x.shape, fill_value, dtype=dtype),
    "gather": _gather,
    "index": lambda x, indices: x[_key(indices)],
    "index_put": _index_put,
    "index_select": lambda x, dim, index: ops.take(x, _unwrapped(index.reshape(-1), x.shape[dim]), dim),
    "isinf": ops.isinf,
    "isnan": ops.isnan,
    "max": _extreme(ops.max, ops.argmax),
    "mean": _total(ops.mean),
    "min": _extreme(ops.min, ops.argmin),
    "nonzero": ops.argwhere,
    "permute": lambda x, dims: x.transpose(dims) if x.ndim else x,
    "prod": _total(ops.prod),
    "repeat": ops.tile,
    "scalar_tensor": lambda value, *, dtype: _full((), value, dtype=dtype),
    "scatter": lambda x, dim, index, source: _scatter(x, dim, index, source),
    "scatter_add": lambda x, dim, index, src: _scatter(x, dim, index, src, "add"),
    "scatter_reduce": _scatter_reduce,
    "select": lambda x, dim, index: _along(x, dim, index),
    "select_scatter": lambda x, src, dim, index: _replaced(x, dim, index, ops.expand_dims(src, dim)),
    "slice": lambda x, dim=0, start=None, end=None, step=1: _along(x, dim, slice(start, end, step)),
    "slice_scatter": lambda x, src, dim=0, start=None, end=None, step=1: _replaced(
        x, dim, slice(start, end, step), src
    ),
    "sort": _sort,
    "split_with_sizes": _split,
    "squeeze": _squeeze,
    "sum": _total(ops.sum),
    "sym_numel": lambda x: x.size,
    "sym_size": lambda x, dim: x.shape[dim],
    "topk": lambda x, k, dim=-1, largest=True, sorted=True: ops.top_k(x, k, dim, largest, sorted),
    "unfold": lambda x, dimension, size, step: _along(
        ops.sliding_window_view(x, size, dimension), dimension % x.ndim, slice(None, None, step)
    ),
    "unsqueeze": ops.expand_dims,
    "var": _variance,
    "var_mean": lambda x, dim=None, **named: (
        _variance(x, dim, **named),
        _over(ops.mean)(x, dim, named.get("keepdim", False)),
    ),
    "where": lambda condition, x, y, *, dtype: ops.where(condition, x.astype(dtype), y.astype(dtype)),
}
