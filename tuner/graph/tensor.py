"""A tensor inside a traced function: a node of a graph, with NumPy's operators and type promotion."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from tuner.backends.device import Array
from tuner.backends.plan import OPEN
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.indexing import slice_for
from tuner.graph.spec import NUMBERS, Spec, as_array, check_size, is_python_number, number_as
from tuner.templates.injective.cast import Cast
from tuner.templates.injective.elementwise import Ufunc
from tuner.templates.injective.views import Transpose
from tuner.templates.workload import Input, Node, Operator, Shape


class Graph:
    """Nodes in the order that they were made. Arguments and constants are both Input nodes."""

    def __init__(self, cancels_casts: bool) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[int, Array] = {}
        self.narrowed: list[tuple[int, np.dtype[Any]]] = []
        self.cancels_casts = cancels_casts

    def input(self, spec: Spec) -> Tensor:
        self.nodes.append(Node(Input(len(self.nodes)), (), *spec.in_words()))
        return Tensor(self, len(self.nodes) - 1, spec.dtype)

    def tensor(self, value: object, name: str) -> Tensor:
        """A tensor of this graph as it is, and anything else as a constant."""
        if isinstance(value, Tensor):
            if value.graph is not self:
                raise ArgumentError(f"{name} was left over from another trace; pass it as an argument instead")
            return value
        array = as_array(value, name)
        spec = Spec(array.shape, array.dtype)
        shape, dtype = spec.in_words()
        self.constants[len(self.nodes)] = np.array(array, spec.dtype, order="C").reshape(-1).view(dtype).reshape(shape)
        return self.input(spec)

    def add(self, op: Operator, operands: Sequence[Tensor], shape: Shape, dtype: np.dtype[Any]) -> Tensor:
        check_size(shape, dtype)
        held = (shape, NUMBERS[dtype]) if dtype in NUMBERS else Spec(shape, dtype).in_words()
        self.nodes.append(Node(op, tuple(operand.number for operand in operands), *held))
        return Tensor(self, len(self.nodes) - 1, dtype)


def require_numbers(dtype: np.dtype[Any], name: str) -> np.dtype[Any]:
    if dtype not in NUMBERS:
        raise ArgumentTypeError(f"{name} has dtype {dtype}; this takes bool, integers and floats up to float64")
    return dtype


def broadcast(**operands: Tensor) -> Shape:
    each = [tensor.shape for tensor in operands.values()]
    try:
        return np.broadcast_shapes(*each)
    except ValueError:
        shapes = ", ".join(f"{name} {tensor.shape}" for name, tensor in operands.items())
        raise ArgumentError(f"shapes do not broadcast: {shapes}; from the right, lengths must match or be 1") from None


def settled(operands: Sequence[Any], integers_too: bool = True) -> list[Any]:
    """An input that was a Python number takes the dtype of the tensor beside it, as the number would."""
    beside = next((x.dtype for x in operands if isinstance(x, Tensor) and not x.was_number), None)

    def settle(x: Any) -> Any:
        if beside is None or not (isinstance(x, Tensor) and x.was_number):
            return x
        # Only an input itself can be checked, on each call, to fit a narrower integer.
        is_input = isinstance(x.graph.nodes[x.number].op, Input)
        if integers_too and is_input and beside.kind in "iu" and x.dtype.kind == "i":
            x.graph.narrowed.append((x.number, beside))
            return x.astype(beside)
        return x.astype(beside) if beside.kind == "f" else x

    return [settle(x) for x in operands]


def _compared(operand: Any, dtype: np.dtype[Any]) -> Any:
    """An integer that a tensor's dtype cannot hold is still compared with it, in a wider one."""
    outside = type(operand) is int and dtype.kind in "iu" and not np.iinfo(dtype).min <= operand <= np.iinfo(dtype).max
    return np.asarray(operand) if outside else operand


def _kind(operand: object) -> Any:
    """What `resolve_dtypes` takes for an operand."""
    if isinstance(operand, Tensor):
        return require_numbers(operand.dtype, "an operand")
    return np.dtype(bool) if type(operand) is bool else type(operand)


def _ufunc(name: str, swapped: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *others: object) -> Tensor:
        graph, compares = self.graph, name in ("equal", "not_equal", "less", "less_equal")
        others = tuple(_compared(x, self.dtype) for x in others) if compares else others
        given = [x if is_python_number(x) else graph.tensor(x, "an operand") for x in (self, *others)]
        operands = settled(given[::-1] if swapped else given, integers_too=not compares)
        kinds = [_kind(x) for x in operands]
        try:
            *wanted, dtype = getattr(np, name).resolve_dtypes((*kinds, None))
        except TypeError:
            wanted = []
        if len(set(wanted)) != 1:
            described = " and ".join(getattr(kind, "__name__", str(kind)) for kind in kinds)
            raise ArgumentTypeError(f"{name} does not take {described}; cast first")
        tensors = [
            x.astype(wanted[0]) if isinstance(x, Tensor) else graph.tensor(number_as(x, wanted[0], "the number"), "")
            for x in operands
        ]
        shape = broadcast(**dict(zip(("left", "right"), tensors, strict=False)))
        result = graph.add(Ufunc(name), tensors, shape, dtype)
        result.was_number = all(x.was_number for x in given if isinstance(x, Tensor))
        return result

    return method


def _missing(symbol: str) -> Callable[..., NoReturn]:
    def method(*_: object, **__: object) -> NoReturn:
        raise ArgumentTypeError(f"traced tensors do not have {symbol}; see docs/operators.md for what they have")

    return method


class Tensor:
    __array_priority__ = 1000  # so that `array + tensor` comes here
    was_number = False

    def __init__(self, graph: Graph, number: int, dtype: np.dtype[Any]) -> None:
        self.graph = graph
        self.number = number
        self.dtype = dtype
        held = graph.nodes[number].shape
        self._shape = held if dtype in NUMBERS else held[:-1]

    @property
    def shape(self) -> Shape:
        if OPEN in self._shape:
            raise ArgumentError("the result of argwhere or nonzero has no shape until it runs; return it as it is")
        return self._shape

    def __repr__(self) -> str:
        return f"Tensor(shape={self._shape}, dtype={self.dtype})"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def astype(self, dtype: Any) -> Tensor:
        """The same as `ops.cast`."""
        to = require_numbers(Spec((), dtype).dtype, "the result")
        source, node = self, self.graph.nodes[self.number]
        require_numbers(self.dtype, "x")
        if self.graph.cancels_casts and isinstance(node.op, Cast):
            before = np.dtype(self.graph.nodes[node.operands[0]].dtype)
            if before == to and before.itemsize < self.dtype.itemsize and np.can_cast(before, self.dtype):
                source = Tensor(self.graph, node.operands[0], before)
        return source if source.dtype == to else self.graph.add(Cast(NUMBERS[to]), [source], self.shape, to)

    def transpose(self, *axes: Any) -> Tensor:
        """The same as `ops.transpose`."""
        require_numbers(self.dtype, "x")
        given = axes[0] if len(axes) == 1 else axes or None
        order = tuple(reversed(range(self.ndim))) if given is None else as_axes(given, self.ndim)
        if len(order) != self.ndim:
            raise ArgumentError(f"axes {given} must name each of the {self.ndim} axes of x once")
        if order == tuple(range(self.ndim)):
            return self
        return self.graph.add(Transpose(order), [self], tuple(self.shape[axis] for axis in order), self.dtype)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def __getitem__(self, key: object) -> Tensor:
        op = slice_for(self.shape, key)
        return self.graph.add(op, [self], op.shape, require_numbers(self.dtype, "x"))

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise ArgumentTypeError("a traced tensor has no values yet; inside a traced function use tuner.ops")

    __float__ = __int__ = __array__

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError("a traced tensor has no values to branch on; use ops.where")

    def __len__(self) -> int:
        return self.shape[0]

    def __pos__(self) -> Tensor:
        return self

    __add__, __radd__ = _ufunc("add"), _ufunc("add", True)
    __sub__, __rsub__ = _ufunc("subtract"), _ufunc("subtract", True)
    __mul__, __rmul__ = _ufunc("multiply"), _ufunc("multiply", True)
    __truediv__, __rtruediv__ = _ufunc("divide"), _ufunc("divide", True)
    __and__ = __rand__ = _ufunc("bitwise_and")
    __or__ = __ror__ = _ufunc("bitwise_or")
    __xor__ = __rxor__ = _ufunc("bitwise_xor")
    __lt__, __gt__ = _ufunc("less"), _ufunc("less", True)
    __le__, __ge__ = _ufunc("less_equal"), _ufunc("less_equal", True)
    __eq__, __ne__ = _ufunc("equal"), _ufunc("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _ufunc("negative"), _ufunc("absolute"), _ufunc("invert")
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = _missing("// and %")
    __pow__ = __rpow__ = _missing("**")
    reshape = flatten = ravel = sum = mean = min = max = _missing("reshaping or reductions")
    __matmul__ = __rmatmul__ = _missing("@")
    __lshift__ = __rshift__ = _missing("<< and >>")
    __setitem__ = __iter__ = _missing("assignment to elements, or iteration")


def as_axes(axes: Any, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    try:
        given = [operator.index(axis) for axis in (axes if np.iterable(axes) else [axes])]
    except TypeError:
        raise ArgumentTypeError(f"axes {axes!r} must be whole numbers, such as (2, 3)") from None
    if any(not -rank <= axis < rank for axis in given):
        raise ArgumentError(f"axes {tuple(given)} are out of range; x has {rank} axes, so use {-rank} to {rank - 1}")
    result = tuple(axis % rank for axis in given)
    if len(set(result)) < len(result):
        raise ArgumentError(f"axes {tuple(given)} repeat an axis; name each one once")
    return result
