"""NumPy's functions that make, view and join arrays. A view shares its storage, as it does in NumPy."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.symbols import Symbolic
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.errors import ArgumentError
from tuner.graph.operations import views, writes
from tuner.graph.operations.arguments import as_axes, as_axis, as_sizes, require_one_of
from tuner.graph.spec import as_dtype, is_python_number, nested, number_as
from tuner.graph.tensor import Tensor, Tracer, along
from tuner.graph.tracing import tracing
from tuner.ops.counting import positions
from tuner.ops.indexing import as_indices


def current_graph() -> Tracer:
    graph = tracing.get()
    assert graph
    return graph


def tensor(value: Any) -> Tensor:
    """Any operand as a tensor of the graph that is being traced."""
    return value if isinstance(value, Tensor) else current_graph().tensor(value, "an operand")


def filled(graph: Tracer, shape: Any, value: Any, dtype: Any = None) -> Tensor:
    if dtype is not None and is_python_number(value):
        value = number_as(value, as_dtype(dtype), "the fill value")
    fill, lengths = graph.tensor(value, "the fill value"), as_sizes(shape, "shape")
    result = graph.apply("full", writes.assigned, fill, lengths, fill.dtype if dtype is None else as_dtype(dtype))
    result.is_scalar = result.was_number = False
    return result


def full_like(
    a: Any, fill_value: Any, dtype: Any = None, order: str = "K", subok: bool = True, shape: Any = None
) -> Tensor:
    a = tensor(a)
    result = filled(a.graph, a.shape if shape is None else shape, fill_value, a.dtype if dtype is None else dtype)
    return result.copy("F" if order in "KA" and not a.is_c_ordered else order)


def like(value: int) -> Callable[..., Tensor]:
    return lambda a, dtype=None, order="K", subok=True, shape=None: full_like(a, value, dtype, order, subok, shape)


def linspace(start: Any, stop: Any, num: Any = 50, endpoint: bool = True, dtype: Any = None) -> Tensor:
    """For ends that are numbers."""
    ends = [tensor(end) if isinstance(end, Symbolic) else end for end in (start, stop)]
    kinds = [
        end.dtype for end in ends if isinstance(end, Tensor | np.generic) and not getattr(end, "was_number", False)
    ]
    first, last = (tensor(end).astype(np.result_type(*kinds, 1.0)) for end in ends)
    if first.ndim or last.ndim:
        raise ArgumentError("linspace takes numbers as its ends here; broadcast a line of numbers instead")
    steps = positions(first.graph, num)
    line = steps.astype(first.dtype) * ((last - first) / ops.maximum(num - int(endpoint), 1)) + first
    line = ops.where((steps == num - 1) & (steps > 0), last, line) if endpoint else line
    return tensor(line if dtype is None else (ops.floor(line) if np.dtype(dtype).kind in "iu" else line).astype(dtype))


def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    sources, targets = as_axes(source, a.ndim), as_axes(destination, a.ndim)
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return a.transpose(order)


def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    first, second = as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    return a.transpose([{first: second, second: first}.get(axis, axis) for axis in range(a.ndim)])


def expand_dims(a: Tensor, axis: Any) -> Tensor:
    rank = a.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    return a[tuple(None if each in as_axes(axis, rank) else slice(None) for each in range(rank))]


def flip(m: Tensor, axis: Any = None) -> Tensor:
    axes = range(m.ndim) if axis is None else as_axes(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else None) for each in range(m.ndim))]


def rot90(m: Tensor, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    if k % 2:
        return swapaxes(flip(m, axes[k % 4 == 1]), *axes)
    return flip(m, tuple(axes) if k % 4 else ())


def at_least(rank: int) -> Callable[..., Any]:
    def expanded(*arrays: Any) -> Any:
        results = tuple(x[(None,) * (rank - x.ndim)] if x.ndim < rank else x for x in map(tensor, arrays))
        return results[0] if len(results) == 1 else results

    return expanded


def split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    """The parts have the lengths that `ops.split` gives them."""
    if np.ndim(indices_or_sections):
        edges = [None, *indices_or_sections, None]
    else:
        with tracing_user(None):
            edges = list(
                accumulate((part.shape[axis] for part in ops.split(ary, indices_or_sections, axis)), initial=0)
            )
    return [along(ary, as_axis(axis, ary.ndim), slice(*ends)) for ends in pairwise(edges)]


def array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    if not np.ndim(count := indices_or_sections):
        each, extra = divmod(ary.shape[axis], count)
        indices_or_sections = [n * each + ops.minimum(n, extra) for n in range(1, count)]
    return split(ary, indices_or_sections, axis) if np.ndim(count) or count != 1 else [ary[...]]


def concatenate(arrays: Any, axis: int | None = 0, out: Any = None, *, dtype: Any = None) -> Tensor:
    parts = [x.ravel() if axis is None else x for x in map(tensor, arrays)]
    return tensor(ops.concatenate(parts if dtype is None else [x.astype(dtype) for x in parts], axis or 0))


def hstack(tup: Any) -> Tensor:
    parts = list(map(at_least(1), tup))
    return concatenate(parts, int(parts[0].ndim > 1))


def dstack(tup: Any) -> Tensor:
    return concatenate([x[..., None] if x.ndim < 3 else x for x in map(at_least(2), tup)], 2)


def column_stack(tup: Any) -> Tensor:
    return concatenate([x[:, None] if x.ndim < 2 else x for x in map(at_least(1), tup)], 1)


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Tensor:
    return tensor(array).read_only(lambda x: ops.broadcast_to(x, shape))


def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Tensor, ...]:
    shape = sum(tensor(x).astype(bool) * 0 for x in args).shape  # type: ignore[union-attr]
    return tuple(broadcast_to(x, shape) for x in args)


def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    return a.read_only(lambda x: ops.diagonal(x, offset, axis1, axis2))


def diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim != 1:
        return diagonal(v, k)
    side = v.shape[0] + abs(k)
    return tensor(ops.fill_diagonal(v.graph.apply("full", views.zeros, v, (side, side), v.dtype), v, k))


def fill_diagonal(a: Any, val: Any) -> None:
    """A square of any rank, or a matrix."""
    steps = positions(nested([a, val], Tensor)[0].graph, ops.minimum(*a.shape[:2]))
    a[(steps,) * a.ndim] = val


def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    require_one_of(mode, "mode", ("raise", "wrap", "clip"))
    if mode != "raise":
        a, indices = tensor(a), tensor(as_indices(indices)).astype(np.int64)
        length = a.size if axis is None else a.shape[as_axis(axis, a.ndim)]
        indices = indices % length if mode == "wrap" else ops.clip(indices, 0, length - 1)
    return ops.take(a, indices, axis)


def put_along_axis(arr: Any, indices: Any, values: Any, axis: int | None) -> None:
    arr[...] = ops.put_along_axis(arr, indices, values, axis)


def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    if not (is_python_number(src) or np.can_cast(tensor(src).dtype, dst.dtype, casting)):
        raise ArgumentError(f"copyto cannot cast {tensor(src).dtype} to {dst.dtype} under the rule {casting!r}")
    dst[...] = src if where is True else ops.where(where, tensor(src).astype(dst.dtype), dst)


def select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = ops.where(condition, choice, default)
    return default
