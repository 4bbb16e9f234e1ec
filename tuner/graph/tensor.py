"""A tensor inside a traced function: a node of a graph, which `ndarray/` makes act as an array."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol, cast

import numpy as np

from tuner.backends.ir.sizes.symbols import Symbolic, dims_of
from tuner.backends.ir.sizes.ufuncs import UfuncHook
from tuner.backends.ir.sizes.user_code import calling_user, tracing_user
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Graph
from tuner.graph.ndarray.conversions import Conversions
from tuner.graph.ndarray.methods import Methods
from tuner.graph.ndarray.operators import Operators
from tuner.graph.ndarray.ufunc_hook import tensor_ufunc
from tuner.graph.operations import views
from tuner.graph.spec import Spec, as_array, is_python_number, nested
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

    def ufunc(self, ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
        """Traces a call with a size expression among its inputs."""
        operands = [self.tensor(x) if isinstance(x, Symbolic) else x for x in inputs]
        return self.numpy.ufunc(ufunc, method, operands, options) if self.numpy else NotImplemented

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


class Tensor(Methods, Operators, Conversions):
    __array_priority__ = 1000  # so that another library's `array + tensor` comes here
    __array_ufunc__ = UfuncHook(tensor_ufunc)

    if TYPE_CHECKING:

        @property
        def graph(self) -> Tracer: ...

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _OF_ARRAYS and "image" in vars(self):
            raise ArgumentTypeError(f"a traced tensor's .{name} cannot be assigned; use reshape, astype or x[...] =")
        object.__setattr__(self, name, value)

    def __array_function__(self, function: Any, types: Any, given: Sequence[Any], named: Mapping[str, Any]) -> Any:
        if calling_user() and self.graph.numpy:
            return self.graph.numpy.function(function, given, named)
        with tracing_user(None):
            return function._implementation(*given, **named)

    def __repr__(self) -> str:
        return f"Tensor(shape={self.shape}, dtype={self.dtype})"


def along(x: Tensor, axis: int, part: Any) -> Tensor:
    """Indexes one axis."""
    return x[(*[slice(None)] * axis, part)]
