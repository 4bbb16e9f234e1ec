"""A tensor inside a traced function: a node of a graph, with NumPy's operators and methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, cast

import numpy as np

from tuner.backends.ir.sizes.symbols import Symbolic, dims_of, tracing_user
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Graph, Value
from tuner.graph.operations import arithmetic, gathers, products, python_numbers, reductions, views, writes
from tuner.graph.operations.arguments import as_axes
from tuner.graph.spec import NUMBERS, Spec, as_array, as_dtype, is_python_number, nested
from tuner.templates.operators.workload import Operator


class Tracer(Graph):
    """A graph that is being traced."""

    def __init__(self, folds: bool = True, parent: Graph | None = None) -> None:
        super().__init__(folds, parent)
        self.overwritten: list[Array] = []  # arrays on the left of an in-place operator, with a tensor on the right

    def input(self, spec: Spec) -> Tensor:
        return Tensor(self, self.nodes.argument(*spec.storage_layout()), spec.dtype)

    def tensor(self, value: object, name: str = "") -> Tensor:
        """Returns a tensor of this graph unchanged, and adds anything else as a constant."""
        if isinstance(value, Tensor):
            if value.graph is not self:
                raise ArgumentError(f"{name} was left over from another trace; pass it as an argument instead")
            return value
        if isinstance(value, Symbolic):
            return Tensor(self, self.length(value), np.dtype(np.int64), was_number=True)
        if isinstance(value, list | tuple) and nested(value, Tensor | Symbolic):
            return self.apply("stack", views.stack, *(self.tensor(part, name).copy() for part in value), 0)
        array = as_array(value, name)
        if any(np.shares_memory(array, other) for other in self.overwritten):
            raise ArgumentError(
                f"{name} is a NumPy array that an in-place operator has combined with a traced tensor under "
                "another name; write y = y + z, not y += z"
            )
        return Tensor(self, *self.constant(array))

    def operand(self, value: object, name: str) -> Any:
        """As `tensor`, but a Python number stays as it is, since it has no dtype yet."""
        if value is None:
            raise ArgumentTypeError(f"{name} is None; pass a tensor, an array or a number")
        return value if is_python_number(value) else self.tensor(value, name)

    def add(
        self, op: Operator, operands: Sequence[Tensor], shape: Shape, dtype: np.dtype[Any], note: str = ""
    ) -> Tensor:
        return Tensor(self, self.node(op, operands, shape, dtype, note), dtype)

    def apply(self, label: str, build: Callable[..., Tensor], *given: Any) -> Tensor:
        """Calls `build`, which may also return a tuple of tensors. The nodes that it adds are shown under the label.

        The result shares no storage, even if `build` returns an operand or a view of one.
        """
        outer, self.label = self.label, self.label or label
        try:
            with tracing_user(None):
                built: Any = build(*given)
            own: Any = (
                tuple(Tensor(self, *x.held) for x in built) if type(built) is tuple else Tensor(self, *built.held)
            )
            return cast(Tensor, own)
        finally:
            self.label = outer

    def lengths(self, shape: Shape) -> Tensor:
        """A shape as an int64 tensor."""
        if not dims_of(shape):
            return self.tensor(np.array(shape, np.int64))
        return views.joined([Tensor(self, self.length(n, 1), np.dtype(np.int64)) for n in shape], 0)


def _operator(name: str, swapped: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, *others: object) -> Tensor:
        operands = [self, *(self.graph.operand(x, "an operand") for x in others)]
        build = arithmetic.ufunc if self.graph.label else python_numbers.operate  # inside an operator, NumPy's rules
        return self.graph.apply(name, build, name, *(operands[::-1] if swapped else operands))

    return method


def _in_place(operator: Callable[[Tensor, Any], Tensor]) -> Callable[..., Tensor]:
    def method(self: Tensor, other: object) -> Tensor:
        result = operator(self, other)
        if self.is_scalar:
            return result
        result = self.graph.apply("copy", writes.fitted, result, self, other)
        return self.overwrite(result.astype(self.dtype))

    return method


def _total(kind: str) -> Callable[..., Tensor]:
    def method(self: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
        settings = reductions.settings(kind, self.ndim, axis, dtype, keepdims)
        return self.graph.apply(kind, reductions.reduce, self, *settings)

    return method


def _extreme(kind: str) -> Callable[..., Tensor]:
    return lambda self, axis=None, keepdims=False: _total(kind)(self, axis, None, keepdims)


class Tensor(Value):
    __array_priority__ = 1000  # so that another library's `array + tensor` comes here
    __array_ufunc__ = writes.UfuncHook()

    if TYPE_CHECKING:

        @property
        def graph(self) -> Tracer: ...

    def __init__(self, graph: Tracer, number: int, dtype: np.dtype[Any], was_number: bool = False) -> None:
        super().__init__(graph, number, dtype, was_number)
        self.is_scalar = not self.ndim  # immutable, like a NumPy scalar and unlike a 0-d array
        self.storage, self._writes = writes.Storage(), 0
        self.image: tuple[int, str] | None = None  # for an argument or a crop of one: its number and its Pillow mode

    @property
    def number(self) -> int:
        if self._writes != self.storage.writes:
            raise ArgumentError(
                f"a tensor of {self.spec} is used after an in-place operator changed a view of it, or what it is a "
                "view of; a traced function cannot write through views, so write y = y + z, or take a .copy() first"
            )
        return super().number

    def overwrite(self, value: Tensor) -> Tensor:
        """Replaces the tensor's value in place with one of the same shape and dtype, so that every alias sees it."""
        if self._graph.inner:
            raise ArgumentError("a body cannot change a tensor from outside in place; return the new value instead")
        self._number, self.is_scalar = value.number, False
        self._lease, self._writes = value._lease, self.storage.writes + 1
        self.storage.writes = self._writes
        return self

    def _view(self, result: Tensor) -> Tensor:
        if not self.is_scalar:
            result.storage, result._writes, result.is_scalar = self.storage, self._writes, False
        return result

    def copy(self) -> Tensor:
        """A copy that shares no storage, so in-place operators change only one of the two. It is free at run time."""
        result = Tensor(self.graph, self.number, self.dtype)
        result.is_scalar = self.is_scalar
        return result

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy()

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def astype(self, dtype: Any) -> Tensor:
        """The same as `ops.cast`."""
        to = as_dtype(dtype)
        if to == self.dtype and to in NUMBERS:
            return +self
        return self.graph.apply("cast", arithmetic.cast, self, to)

    def transpose(self, *axes: Any) -> Tensor:
        """The same as `ops.transpose`."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = None if given is None else as_axes(given, self.ndim)
        return self._view(self.graph.apply("transpose", views.transpose, self, order))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def reshape(self, *shape: Any) -> Tensor:
        """The same as `ops.reshape`."""
        lengths = views.as_new_shape(shape[0] if len(shape) == 1 else shape, "shape", self.size)
        return self._view(self.graph.apply("reshape", views.reshape, self, lengths))

    def ravel(self) -> Tensor:
        return self.reshape(-1)

    def flatten(self) -> Tensor:
        return self.ravel().copy()

    def squeeze(self, axis: Any = None) -> Tensor:
        """The same as `ops.squeeze`."""
        return self._view(
            self.graph.apply("squeeze", views.squeeze, self, None if axis is None else as_axes(axis, self.ndim))
        )

    def __getitem__(self, key: object) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(gathers.is_basic, parts)):
            return self.graph.apply("take", gathers.advanced_index, self, list(map(self._as_index, parts)))
        result = self.graph.apply("slice", views.index, self, parts)
        if all(isinstance(part, slice) and (axis < 2 or views.is_whole(part)) for axis, part in enumerate(parts)):
            result.image = self.image
        return self._view(result) if result.ndim or any(part is Ellipsis for part in parts) else result

    def _as_index(self, part: Any) -> Any:
        if gathers.is_basic(part):
            return part
        return self.graph.tensor(
            np.zeros(0, np.int64) if isinstance(part, list | tuple) and not part else part, "an index"
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        graph, own = (+self).origin
        needed = graph.arguments_of(own)
        if needed is None or self.dtype not in NUMBERS or not graph.examples.keys() >= needed:
            raise ArgumentTypeError(
                "a traced tensor has no values yet; inside a traced function use tuner.ops, such as ops.take(array, x) "
                "for array[x], and call a model through tuner.jit(model)"
            )
        graph.pinned |= {number: graph.examples[number].copy() for number in sorted(needed - graph.pinned.keys())}
        return np.array(graph.nodes.value(own, graph.pinned), dtype)

    def __float__(self) -> float:
        return float(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError("a traced tensor has no values to branch on; use ops.where or ops.cond")

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError(f"a tensor of shape {self.shape} has no length while it is traced")
        return int(self.shape[0])

    def __iter__(self) -> Iterator[Tensor]:
        return (self[position] for position in range(len(self)))

    def __matmul__(self, other: object) -> Tensor:
        return self.graph.apply("matmul", products.matmul, self, self.graph.tensor(other, "an operand"))

    def __rmatmul__(self, other: object) -> Tensor:
        return self.graph.tensor(other, "an operand") @ self

    def __pos__(self) -> Tensor:
        return Tensor(self.graph, *self.held)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("absolute"), _operator("invert")
    __iadd__, __isub__, __imul__, __imatmul__ = map(_in_place, (__add__, __sub__, __mul__, __matmul__))
    __itruediv__, __ifloordiv__, __imod__, __ipow__ = map(_in_place, (__truediv__, __floordiv__, __mod__, __pow__))
    __ilshift__, __irshift__ = map(_in_place, (__lshift__, __rshift__))
    __iand__, __ior__, __ixor__ = map(_in_place, (__and__, __or__, __xor__))
    min, max, argmin, argmax, any, all = map(_extreme, ("min", "max", "argmin", "argmax", "any", "all"))
    sum, mean, prod = map(_total, ("sum", "mean", "prod"))

    def __setitem__(self, key: object, value: object) -> NoReturn:
        raise ArgumentTypeError("a traced tensor's elements cannot be assigned to; use ops.where or ops.scatter_nd")


def along(x: Tensor, axis: int, part: Any) -> Tensor:
    """Indexes one axis."""
    return x[(*[slice(None)] * axis, part)]
