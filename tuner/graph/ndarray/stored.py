"""A value that can be written to, and that shares its storage with its views. The other parts build on it."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, Self, TypeVar, cast, overload

import numpy as np

from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import Graph, Value
from tuner.graph.ndarray.refusals import UnsupportedError
from tuner.graph.operations import arithmetic
from tuner.graph.operations.arguments import require_one_of
from tuner.graph.spec import NUMBERS, as_dtype
from tuner.graph.storage import ReadOnly, Step, Storage, Transposed


class Stored(Value):
    if TYPE_CHECKING:

        @property
        def graph(self) -> Any:
            """A `Tracer`, which is defined on top of this class."""

    def __init__(self, graph: Graph, number: int, dtype: np.dtype[Any], was_number: bool = False) -> None:
        super().__init__(graph, number, dtype, was_number)
        self.is_scalar = not self.ndim  # immutable, like a NumPy scalar and unlike a 0-d array
        self.storage, self._writes = Storage(Value(graph, number, dtype)), 0
        self._steps: tuple[Step, ...] = ()  # from the storage's value to this one
        self.image: tuple[int, str] | None = None  # for an argument or a crop of one: its number and its Pillow mode

    def _apply(self, label: str, build: Callable[..., Any], *given: Any) -> Self:
        return cast(Self, self.graph.apply(label, build, *given))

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
    def _whole(self) -> Self:
        return type(self)(self.graph, self.storage.whole.number, self.dtype)

    @property
    def is_c_ordered(self) -> bool:
        """Whether NumPy would lay out a result of it in C order."""
        is_permuted = any(isinstance(step, Transposed | ReadOnly) for step in self._steps)
        return self.ndim < 2 or (self.storage.is_c_ordered and not is_permuted)

    def overwrite(self, value: Self) -> Self:
        """Replaces the tensor's elements with those of a value of its shape and dtype. Every view of them sees it."""
        if self.storage.whole._graph.inner:
            raise ArgumentError("a body cannot change a tensor from outside in place; return the new value instead")
        value = +value
        with tracing_user(None):
            self.storage.write(self._steps, self._whole, value)
        self._number, self._lease, self._writes = value.number, value._lease, self.storage.writes
        self.is_scalar = False
        return self

    def _sharing(self, result: Self, step: Step) -> Self:
        if not self.is_scalar:
            result.storage, result._steps, result.is_scalar = self.storage, (*self._steps, step), False
            result._writes = self.storage.writes
        return result

    def read_only(self, view: Callable[[Self], Self]) -> Self:
        """A view that sees later writes to this tensor, and takes none."""
        return self._sharing(view(self), ReadOnly(view))

    def copy(self, order: str = "C") -> Self:
        """A copy that shares no storage, so in-place operators change only one of the two. It is free at run time."""
        result = type(self)(self.graph, self.number, self.dtype)
        result.is_scalar, result.storage.is_c_ordered = self.is_scalar, _is_c_order(order, self)
        return result

    def __copy__(self) -> Self:
        return self.copy("K")

    def __deepcopy__(self, memo: object) -> Self:
        return self.copy("K")

    def __pos__(self) -> Self:
        result = type(self)(self.graph, *self.held)
        result.storage.is_c_ordered = self.is_c_ordered
        return result

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def astype(
        self, dtype: Any, order: str = "K", casting: Any = "unsafe", subok: bool = True, copy: bool = True
    ) -> Self:
        """The same as `ops.cast`."""
        to = as_dtype(dtype)
        if casting != "unsafe" and not np.can_cast(self.dtype, to, casting):
            raise ArgumentTypeError(f"astype cannot cast {self.dtype} to {to} under the rule {casting!r}")
        if to != self.dtype or to not in NUMBERS:
            result = self._apply("cast", arithmetic.cast, self, to)
        elif copy:
            result = +self
        elif order == "K":
            return self
        else:  # whether NumPy copies depends on the strides
            raise UnsupportedError(f"astype with order={order!r} and copy=False", "use np.asarray(x, order=...)")
        return result if order == "K" else result.copy(order)


T = TypeVar("T", bound=Stored)


class Method(Protocol):
    """The type of a function that is made to be a method, and that returns the class that it is called on."""

    def __call__(self, x: T, /, *given: Any, **named: Any) -> T: ...

    @overload
    def __get__(self, x: None, owner: type, /) -> Method: ...

    @overload
    def __get__(self, x: T, owner: type, /) -> Callable[..., T]: ...


def _is_c_order(order: str, x: Stored) -> bool:
    require_one_of(order, "order", ("C", "F", "A", "K"))
    return x.ndim < 2 or order == "C" or (order != "F" and x.is_c_ordered)
