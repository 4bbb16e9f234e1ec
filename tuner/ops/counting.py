"""Operators whose results depend on where an element is: ranges, triangles, one-hot vectors and running totals."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tuner.backends.ir.sizes.symbols import Size, Symbolic, dims_of, greatest, is_nonnegative, least
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import (
    as_axis,
    as_integers,
    as_size,
    as_sizes,
    fixed_lengths,
    known,
    require_numbers,
)
from tuner.graph.operations.arithmetic import promoted, ufunc
from tuner.graph.spec import as_array, as_dtype, check_size, is_python_number, number_as
from tuner.graph.tensor import Tensor, Tracer
from tuner.graph.tracing import tracing
from tuner.ops.eager import as_operand, as_operand_or_number, dispatch
from tuner.ops.indexing import as_indices
from tuner.ops.opening import Open
from tuner.ops.selecting import where
from tuner.templates.operators.indexed import Iota
from tuner.templates.scan.meaning import Cumprod, Cumsum

_INT64 = np.dtype(np.int64)


def arange(start: Any, stop: Any = None, step: Any = 1, dtype: DTypeLike | None = None) -> Any:
    """From `start` in steps to before `stop`, or from 0 to before the one number given.

    >>> arange(4).tolist(), arange(1, 0, -0.25, "float32").tolist()
    ([0, 1, 2, 3], [1.0, 0.75, 0.5, 0.25])
    """
    named = {"start": 0 if stop is None else start, "stop": start if stop is None else stop, "step": step}
    if any(map(_is_open, named.values())):
        is_whole = all(_kind(value) in "biu" for value in named.values())
        if is_whole and not any(map(_is_data, named.values())) and isinstance(step := as_size(step, "step"), int):
            return _open_range(dtype, as_size(named["start"], "start"), as_size(named["stop"], "stop"), step)
        operands = {name: as_operand_or_number(value, name) for name, value in named.items()}
        return dispatch("arange", _counted_range, operands, None if dtype is None else as_dtype(dtype))
    given = [as_array(known(value, name), name) for name, value in named.items()]
    if any(n.ndim or n.dtype.kind not in "biuf" or not np.isfinite(n) for n in given) or not given[2]:
        raise ArgumentError(f"arange was given {named}; pass finite numbers, and a step that is not 0")
    start, stop, step = (n.item() for n in given)
    floats = any(n.dtype.kind == "f" for n in given)
    to = require_numbers(np.dtype("float64" if floats else _INT64) if dtype is None else as_dtype(dtype), "the result")
    length = max(0, math.ceil(min((stop - start) / step, 2**62)) if floats else -((start - stop) // step))
    check_size((length,), to)
    # As in NumPy, the first two elements set the step.
    ends = number_as([start, start + step * (length > 1)], to, "the range")
    return dispatch("arange", _arange, {"start": traced(ends)}, Open(length))


def full(shape: int | Sequence[int], fill_value: Any, dtype: DTypeLike | None = None) -> Any:
    """An array of one value. In a traced function it takes no memory.

    >>> full((2, 2), 7, "uint8").tolist()
    [[7, 7], [7, 7]]
    """
    if dtype is not None and is_python_number(fill_value):
        fill_value = number_as(fill_value, as_dtype(dtype), "fill_value")
    fill = traced(as_operand(fill_value, "fill_value"))
    to = as_dtype(fill.dtype if dtype is None else dtype)
    return dispatch("full", _full, {"fill_value": fill}, Open(as_sizes(shape, "shape")), to)


def one_hot(indices: Any, depth: Any, values: Any = (0, 1), axis: int = -1) -> Any:
    """ONNX's OneHot: a new axis of `depth` elements, all `values[0]` but for `values[1]` at the index.

    A negative index counts from the end. As in ONNX, an index out of range gives no `values[1]` at all.

    >>> one_hot([0, -1, 5], 3).tolist()
    [[1, 0, 0], [0, 0, 1], [0, 0, 0]]
    """
    operands = {"indices": as_indices(indices), "values": as_operand(values, "values")}
    if fixed_lengths(operands["values"].shape, "the shape of values") != (2,):
        raise ArgumentError(f"values has shape {operands['values'].shape}; pass two: (off, on)")
    if isinstance(depth := as_size(depth, "depth"), int) and depth < 0:
        raise ArgumentError(f"depth is {depth}; pass the number of classes")
    return dispatch("one_hot", _one_hot, operands, Open(depth), as_axis(axis, operands["indices"].ndim + 1))


def tril(x: Any, k: int = 0) -> Any:
    """Zeros above the `k`-th diagonal of the last two axes.

    >>> tril([[1, 2], [3, 4]]).tolist()
    [[1, 0], [3, 4]]
    """
    return _dispatch_triangle("tril", x, k)


def triu(x: Any, k: int = 0) -> Any:
    """Zeros below the `k`-th diagonal of the last two axes.

    >>> triu([[1, 2], [3, 4]], k=1).tolist()
    [[0, 2], [0, 0]]
    """
    return _dispatch_triangle("triu", x, k)


def cumsum(x: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Any:
    """Running sums along an axis, or over the flattened array. They are added in order, and so have NumPy's bits.

    Without `dtype`, bools and integers are summed in 64 bits.

    >>> cumsum([[1, 2], [3, 4]], axis=0).tolist()
    [[1, 2], [4, 6]]
    """
    return _accumulate("cumsum", x, axis, dtype)


def cumprod(x: Any, axis: int | None = None, dtype: DTypeLike | None = None) -> Any:
    """Running products, otherwise as `cumsum`.

    >>> cumprod([1, 2, 3, 4]).tolist()
    [1, 2, 6, 24]
    """
    return _accumulate("cumprod", x, axis, dtype)


def _accumulate(name: str, x: Any, axis: int | None, dtype: DTypeLike | None) -> Any:
    x = as_operand(x, "x")
    to = as_dtype(
        {"b": _INT64, "i": _INT64, "u": np.dtype(np.uint64)}.get(x.dtype.kind, x.dtype) if dtype is None else dtype
    )
    return dispatch(name, _accumulated, {"x": x}, None if axis is None else as_axis(axis, x.ndim), to, name)


def traced(value: Any) -> Any:
    """Inside a traced function, makes the value a constant of the graph, so that the result need not be stored."""
    graph = tracing.get()
    return graph.tensor(value, "the value") if graph else value


def positions(graph: Tracer, length: Size, dtype: np.dtype[Any] = _INT64) -> Tensor:
    return graph.add(Iota(length), [], (length,), _INT64).astype(dtype)


def _open_range(dtype: DTypeLike | None, start: Size, stop: Size, step: int) -> Tensor:
    graph = tracing.get()
    if graph is None or not step:
        raise ArgumentError(
            f"arange was given {start}, {stop} and {step}; pass a step that is not 0, in a traced function"
        )
    to = _INT64 if dtype is None else require_numbers(as_dtype(dtype), "the result")
    return graph.apply(
        "arange", lambda: (positions(graph, greatest(-((start - stop) // step), 0)) * step + start).astype(to)
    )


def _kind(value: object) -> str:
    return "i" if isinstance(value, Symbolic) else as_operand(value, "a number").dtype.kind


def _is_open(value: object) -> bool:
    """Whether a number's value is known only in a call."""
    if isinstance(value, Tensor) and not _is_data(value):
        return value.dtype.kind != "f" and bool(dims_of(as_integers(value, "a number")))
    return isinstance(value, Tensor | Symbolic)


def _is_data(value: object) -> bool:
    """Whether it is a tensor whose value is not a constant, a size, or to be pinned."""
    if not isinstance(value, Tensor) or value.constant is not None:
        return False
    needed = value.graph.arguments_of(value.number)
    if value.graph.pins_lengths and needed is not None and needed <= value.graph.examples.keys():
        return False
    return value.dtype.kind == "f" or any(isinstance(each, Tensor) for each in as_integers(value, "a number"))


def _counted_range(start: Any, stop: Any, step: Any, dtype: np.dtype[Any] | None) -> Tensor:
    """A range whose length depends on the data. A step of 0 gives no elements."""
    start, stop, step = promoted([start, stop, step])
    if start.ndim or stop.ndim or step.ndim:
        raise ArgumentError("arange was given a tensor that has axes; pass scalars")
    if start.dtype.kind == "f":
        first, last, by = (each.astype(np.promote_types(start.dtype, np.float32)) for each in (start, stop, step))
        count = ufunc("ceil", (last - first) / by).astype(_INT64)
    else:
        first, last, by = (each.astype(_INT64) for each in (start, stop, step))
        count = -((first - last) // by)
    length = as_size(where((by != 0) & (count > 0), count, 0), "the length of a range")
    result: Tensor = (positions(first.graph, length, first.dtype) * by + first).astype(dtype or start.dtype)
    return result


def _arange(ends: Tensor, length: Size) -> Tensor:
    if ends.dtype == bool:
        raise ArgumentTypeError("a range cannot be of bools; choose another dtype")
    working = ends.astype(np.float32) if ends.dtype == np.float16 else ends
    first, step = working[0], working[1] - working[0]
    return (first + positions(ends.graph, length, working.dtype) * step).astype(ends.dtype)


def _full(fill: Tensor, shape: Shape, dtype: np.dtype[Any]) -> Tensor:
    return views.broadcast_to(fill.astype(dtype), shape)


def _one_hot(indices: Tensor, values: Tensor, depth: Size, axis: int) -> Tensor:
    indices.graph.require(depth, lambda: f"depth is {depth}; pass the number of classes")
    wide = views.expand_dims(indices.astype(_INT64), [axis])
    if indices.dtype.kind == "i":
        wide = where(wide < 0, wide + depth, wide)
    classes = views.expand_dims(positions(indices.graph, depth), range(1, wide.ndim - axis))
    result: Tensor = where(wide == classes, values[1], values[0])
    return result


def _dispatch_triangle(name: str, x: Any, k: Any) -> Any:
    if _is_data(k):
        return dispatch(name, _triangle, {"x": as_operand(x, "x"), "k": as_integers([k], "k")[0]}, name == "triu")
    return dispatch(name, _triangle, {"x": as_operand(x, "x")}, Open(as_size(k, "k")), name == "triu")


def _triangle(x: Tensor, k: Any, upper: bool) -> Tensor:
    if not x.ndim:
        raise ArgumentError("x has no axes; pass a matrix, or a stack of them")
    rows, columns = (x.shape * 2)[-2:]
    counter = np.dtype(np.int32 if is_nonnegative((1 << 31) - 1 - rows - columns) else _INT64)
    if isinstance(k, Tensor):
        shift: Any = ufunc("minimum", ufunc("maximum", k, -rows), columns).astype(counter)
    else:
        shift = least(greatest(k, -rows), columns)
    diagonal = positions(x.graph, rows, counter)[:, None] + shift
    column = positions(x.graph, columns, counter)
    result: Tensor = where(column >= diagonal if upper else column <= diagonal, x, np.zeros((), x.dtype))
    return result


def _accumulated(x: Tensor, axis: int | None, dtype: np.dtype[Any], name: str) -> Tensor:
    if axis is None:
        x, axis = x.ravel(), 0
    return x.graph.add(
        (Cumsum if name == "cumsum" else Cumprod)(axis), [x.astype(dtype)], x.shape, require_numbers(dtype, "x")
    )
