"""A tensor inside a traced function: a node of a graph, with NumPy's operators and methods."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from tuner.backends.ir.sizes.symbols import Symbolic, dims_of
from tuner.backends.ir.sizes.user_code import calling_user, tracing_user
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Graph, Value
from tuner.graph.ndarray.ufunc_hook import UfuncHook
from tuner.graph.operations import arithmetic, gathers, products, python_numbers, reductions, views, writes
from tuner.graph.operations.arguments import as_axes, require_one_of
from tuner.graph.spec import NUMBERS, Spec, as_array, as_dtype, is_python_number, nested, number_as
from tuner.graph.storage import ReadOnly, Reshaped, Sliced, Step, Storage, Transposed
from tuner.templates.operators.workload import Operator

_OF_ARRAYS = frozenset({"shape", "dtype", "strides", "flat"})


class NumPy(Protocol):
    """Traces NumPy's calls. It is built on `ops`, which are built on tensors."""

    def ufunc(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any: ...

    def function(self, function: Any, given: Sequence[Any], named: Mapping[str, Any]) -> Any: ...

    def assign(self, x: Tensor, key: Sequence[Any], value: Tensor) -> None:
        """`x[key] = value`, where the key has arrays or masks."""


class Tracer(Graph):
    """A graph that is being traced."""

    def __init__(self, folds: bool = True, parent: Tracer | None = None, numpy: NumPy | None = None) -> None:
        super().__init__(folds, parent)
        self.numpy: NumPy | None = parent.numpy if parent else numpy
        self.lost_writes: dict[int, object] = {}  # see `ufunc_hook._written`
        self.array_uses = 0  # how often a tensor was written to an array, or wanted as one and had no values

    @property
    def root(self) -> Tracer:
        return cast(Tracer, self.parent).root if self.parent else self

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
        constant = Tensor(self, *self.constant(array))
        constant.storage.is_c_ordered = array.ndim < 2 or array.flags.c_contiguous
        return constant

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
            if not outer and not all(x.is_c_ordered for x in given if isinstance(x, Tensor)):
                for result in own if type(own) is tuple else [own]:
                    result.storage.is_c_ordered = result.ndim < 2  # NumPy would keep the operands' order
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
    def method(self: Tensor, axis: Any = None, dtype: Any = None, keepdims: bool = False, **others: Any) -> Tensor:
        if others:
            named = {"axis": axis, "keepdims": keepdims, **({} if dtype is None else {"dtype": dtype}), **others}
            return _numpy(getattr(np, kind))(self, **named)
        settings = reductions.settings(kind, self.ndim, axis, dtype, keepdims)
        return self.graph.apply(kind, reductions.reduce, self, *settings)

    return method


def _extreme(kind: str) -> Callable[..., Tensor]:
    return lambda self, axis=None, keepdims=False, **others: _total(kind)(self, axis, None, keepdims, **others)


def _numpy(function: Any) -> Callable[..., Tensor]:
    """The method that does what this function of NumPy's does."""

    def method(self: Tensor, *given: Any, **named: Any) -> Tensor:
        assert self.graph.numpy, "operators call `ops`"
        return cast(Tensor, self.graph.numpy.function(function, (self, *given), named))

    return method


class Tensor(Value):
    __array_priority__ = 1000  # so that another library's `array + tensor` comes here
    __array_ufunc__ = UfuncHook()

    if TYPE_CHECKING:

        @property
        def graph(self) -> Tracer: ...

    def __init__(self, graph: Tracer, number: int, dtype: np.dtype[Any], was_number: bool = False) -> None:
        super().__init__(graph, number, dtype, was_number)
        self.is_scalar = not self.ndim  # immutable, like a NumPy scalar and unlike a 0-d array
        self.storage, self._writes = Storage(Value(graph, number, dtype)), 0
        self._steps: tuple[Step, ...] = ()  # from the storage's value to this one
        self.image: tuple[int, str] | None = None  # for an argument or a crop of one: its number and its Pillow mode

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """In a user's function, `isinstance` also sees the type that the value would have without tracing."""
        if not calling_user():
            return type(self)
        if not self.is_scalar:
            return np.ndarray
        return type(self.dtype.type(0).item()) if self.was_number else self.dtype.type

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_ARRAYS and "image" in vars(self):
            raise ArgumentTypeError(f"a traced tensor's .{name} cannot be assigned; use reshape, astype or x[...] =")
        object.__setattr__(self, name, value)

    def __array_function__(self, function: Any, types: Any, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if calling_user() and self.graph.numpy:
            return self.graph.numpy.function(function, given, named)
        with tracing_user(None):
            return function._implementation(*given, **named)

    @property
    def number(self) -> int:
        if self._writes == self.storage.writes:
            return super().number
        with tracing_user(None):
            current = self.storage.read(self._steps, self._whole)[-1]
        if not self._graph.inner:
            self._number, self._lease, self._writes = current._number, current._lease, self.storage.writes
        return current.number

    @property
    def _whole(self) -> Tensor:
        return Tensor(self.graph, self.storage.whole.number, self.dtype)

    @property
    def is_c_ordered(self) -> bool:
        """Whether NumPy would lay out a result of it in C order."""
        is_permuted = any(isinstance(step, Transposed | ReadOnly) for step in self._steps)
        return self.ndim < 2 or (self.storage.is_c_ordered and not is_permuted)

    def overwrite(self, value: Tensor) -> Tensor:
        """Replaces the tensor's elements with those of a value of its shape and dtype. Every view of them sees it."""
        if self.storage.whole._graph.inner:
            raise ArgumentError("a body cannot change a tensor from outside in place; return the new value instead")
        value = +value
        with tracing_user(None):
            self.storage.write(self._steps, self._whole, value)
        self._number, self._lease, self._writes = value.number, value._lease, self.storage.writes
        self.is_scalar = False
        return self

    def _sharing(self, result: Tensor, step: Step) -> Tensor:
        if not self.is_scalar:
            result.storage, result._steps, result.is_scalar = self.storage, (*self._steps, step), False
            result._writes = self.storage.writes
        return result

    def read_only(self, view: Callable[[Tensor], Tensor]) -> Tensor:
        """A view that sees later writes to this tensor, and takes none."""
        return self._sharing(view(self), ReadOnly(view))

    def copy(self, order: str = "C") -> Tensor:
        """A copy that shares no storage, so in-place operators change only one of the two. It is free at run time."""
        result = Tensor(self.graph, self.number, self.dtype)
        result.is_scalar, result.storage.is_c_ordered = self.is_scalar, _is_c_order(order, self)
        return result

    def __copy__(self) -> Tensor:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.copy("K")

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def real(self) -> Tensor:
        return self

    def astype(self, dtype: Any, *, copy: bool = True) -> Tensor:
        """The same as `ops.cast`."""
        to = as_dtype(dtype)
        if to == self.dtype and to in NUMBERS:
            return +self if copy else self
        return self.graph.apply("cast", arithmetic.cast, self, to)

    def transpose(self, *axes: Any) -> Tensor:
        """The same as `ops.transpose`."""
        given = axes[0] if len(axes) == 1 else axes or None
        order = tuple(reversed(range(self.ndim))) if given is None else as_axes(given, self.ndim)
        step = Reshaped(self.shape) if order == tuple(range(self.ndim)) else Transposed(order)
        return self._sharing(self.graph.apply("transpose", views.transpose, self, order), step)

    @property
    def T(self) -> Tensor:
        return self.transpose()

    @property
    def mT(self) -> Tensor:
        return self.transpose(*range(self.ndim - 2), -1, -2)

    def reshape(self, *shape: Any, order: str = "C") -> Tensor:
        """The same as `ops.reshape`."""
        lengths = views.as_new_shape(shape[0] if len(shape) == 1 else shape, "shape", self.size)
        return self._reshaped(lengths, order, False)

    def ravel(self, order: str = "C") -> Tensor:
        return self._reshaped((-1,), order, True)

    def _reshaped(self, shape: Shape, order: str, needs_contiguous: bool) -> Tensor:
        require_one_of(order, "order", ("C", "F"))
        if order == "F":
            return self.T._reshaped(shape[::-1], "C", needs_contiguous).T
        result = self.graph.apply("reshape", views.reshape, self, shape)
        self.storage.needs_c_order |= not self.graph.label and (needs_contiguous or self.ndim > 1)
        if self.graph.label or (result.number == self.number and not needs_contiguous):
            return self._sharing(result, Reshaped(result.shape))
        with tracing_user(None):
            is_view = self.storage.is_reshaped_in_place(self._steps, result.shape, needs_contiguous)
        if is_view is None and not self.is_scalar:
            self.storage.may_share(result.storage)
        result.storage.is_c_ordered = is_view is not None or result.ndim < 2
        return self._sharing(result, Reshaped(result.shape)) if is_view else result

    def flatten(self, order: str = "C") -> Tensor:
        return self.copy().ravel(order).copy()

    def squeeze(self, axis: Any = None) -> Tensor:
        """The same as `ops.squeeze`."""
        result = self.graph.apply("squeeze", views.squeeze, self, None if axis is None else as_axes(axis, self.ndim))
        return self._sharing(result, Reshaped(result.shape))

    def __getitem__(self, key: object) -> Tensor:
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(gathers.is_basic, parts)):
            indices = list(map(self._as_index, parts))
            result = self.graph.apply("take", gathers.advanced_index, self, indices)
            result.storage.is_c_ordered = result.ndim < 2 or (self.is_c_ordered and isinstance(indices[0], Tensor))
            if result.ndim and all(x.is_scalar for x in indices if isinstance(x, Tensor)):
                self.storage.may_share(result.storage)  # NumPy takes a scalar as it takes an integer
            return result
        with tracing_user(None):
            step = Sliced(views.slice_of(self, parts))
        build: Any = step.read if self.storage.writes else lambda x: views.view(x, step.where, step.where.shape)
        result = self.graph.apply("slice", build, self)
        if all(isinstance(part, slice) and (axis < 2 or views.is_whole(part)) for axis, part in enumerate(parts)):
            result.image = self.image
        return self._sharing(result, step) if result.ndim or any(part is Ellipsis for part in parts) else result

    def __setitem__(self, key: object, value: object) -> None:
        if self.is_scalar:
            raise ArgumentTypeError("a scalar has no elements to assign to; assign to its name")
        is_numbers = is_python_number(value) or (
            isinstance(value, list | tuple) and not nested(value, Tensor | Symbolic)
        )
        new = self.graph.tensor(number_as(value, self.dtype, "the value") if is_numbers else value, "the value")
        parts = key if isinstance(key, tuple) else (key,)
        if not all(map(gathers.is_basic, parts)):
            assert self.graph.numpy, "operators call `ops`"
            self.graph.numpy.assign(self, list(map(self._as_index, parts)), new)
            return
        target = self[parts if any(part is Ellipsis for part in parts) else (*parts, ...)]
        if (new.storage, new._steps) != (target.storage, target._steps):  # as it is after `x[key] += y`
            target.overwrite(self.graph.apply("copy", writes.assigned, new, target.shape, self.dtype))

    def fill(self, value: object) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **named: Any) -> None:
        self[...] = _numpy(np.sort)(self, axis, **named)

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
            self.graph.root.array_uses += 1
            raise ArgumentTypeError(
                "a traced tensor has no values yet, so it cannot become an array or a Python number. Use "
                "np.take(array, x) for array[x], np.zeros_like(x) for an array to assign to, and tuner.jit(model) to "
                "call a model"
            )
        graph.pinned |= {number: graph.examples[number].copy() for number in sorted(needed - graph.pinned.keys())}
        return np.array(graph.nodes.value(own, graph.pinned), dtype)

    def __float__(self) -> float:
        return float(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __bool__(self) -> bool:
        if (known := self.constant) is None:
            raise ArgumentTypeError("a traced tensor has no values to branch on; use ops.where or ops.cond")
        return bool(known)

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
        result = Tensor(self.graph, *self.held)
        result.storage.is_c_ordered = self.is_c_ordered
        return result

    def __divmod__(self, other: object) -> tuple[Tensor, Tensor]:
        return self // other, self % other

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
    std, var, cumsum, cumprod, trace = map(_numpy, (np.std, np.var, np.cumsum, np.cumprod, np.trace))
    clip, round, dot, take, repeat = map(_numpy, (np.clip, np.round, np.dot, np.take, np.repeat))
    swapaxes, diagonal, nonzero, argsort = map(_numpy, (np.swapaxes, np.diagonal, np.nonzero, np.argsort))
    searchsorted = _numpy(np.searchsorted)


def _is_c_order(order: str, x: Tensor) -> bool:
    require_one_of(order, "order", ("C", "F", "A", "K"))
    return x.ndim < 2 or order == "C" or (order != "F" and x.is_c_ordered)


def along(x: Tensor, axis: int, part: Any) -> Tensor:
    """Indexes one axis."""
    return x[(*[slice(None)] * axis, part)]
