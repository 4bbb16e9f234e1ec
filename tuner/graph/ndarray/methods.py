"""An array's methods that reduce it, or that do what a function of NumPy's does."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np

from tuner.graph.ndarray.indexing import Indexing
from tuner.graph.ndarray.refusals import UnsupportedAttributeError, UnsupportedError
from tuner.graph.ndarray.stored import Method, T
from tuner.graph.operations import python_numbers, reductions, views
from tuner.graph.spec import as_dtype


def _total(kind: str) -> Method:
    with_others = _numpy(getattr(np, kind))  # now, since tracing may replace it

    def method(self: T, axis: Any = None, dtype: Any = None, keepdims: bool = False, **others: Any) -> T:
        if others:
            named = {"axis": axis, "keepdims": keepdims, **({} if dtype is None else {"dtype": dtype}), **others}
            return with_others(self, **named)
        settings = reductions.settings(kind, self.ndim, axis, dtype, keepdims)
        return self._apply(kind, reductions.reduce, self, *settings)

    return cast(Method, method)


def _extreme(kind: str) -> Method:
    total = _total(kind)
    return cast(Method, lambda self, axis=None, keepdims=False, **others: total(self, axis, None, keepdims, **others))


def _numpy(function: Any) -> Method:
    """The method that does what this function of NumPy's does."""

    def method(self: T, *given: Any, **named: Any) -> T:
        assert self.graph.numpy, "operators call `ops`"
        return cast(T, self.graph.numpy.function(function, (self, *given), named))

    return cast(Method, method)


class Methods(Indexing):
    @property
    def real(self) -> Self:
        return self

    @property
    def imag(self) -> Self:
        zero = self.literal(np.zeros((), self.dtype))
        zero.was_number = self.was_number
        return zero if self.is_scalar else self.read_only(lambda x: x._apply("full", views.zeros, x, x.shape, x.dtype))

    def conjugate(self) -> Self:
        return self

    conj = conjugate

    def view(self, dtype: Any = None) -> Self:
        if dtype is np.ndarray or dtype is None or as_dtype(dtype) == self.dtype:
            return self if self.is_scalar else self[...]
        raise UnsupportedError(f"ndarray.view from {self.dtype} to {as_dtype(dtype)}")

    def __round__(self, digits: int | None = None) -> Self:
        """Only scalars have it. Python rounds a float to digits in decimal, which `np.round` does not."""
        if not self.is_scalar or (digits is not None and self.was_number):
            raise UnsupportedError("round of an array, or of a Python number to digits,", "use np.round")
        return self._apply("round", python_numbers.rounded, self) if digits is None else self.round(digits)

    if not TYPE_CHECKING:  # a type checker would take any name for an attribute

        def __getattr__(self, name: str) -> Any:
            if not name.startswith("_") and hasattr(np.ndarray, name):
                raise UnsupportedAttributeError(f"ndarray.{name}")
            return object.__getattribute__(self, name)

    def fill(self, value: object) -> None:
        self[...] = value

    def sort(self, axis: int = -1, **named: Any) -> None:
        self[...] = _numpy(np.sort)(self, axis, **named)

    min, max, argmin, argmax, any, all = map(_extreme, ("min", "max", "argmin", "argmax", "any", "all"))
    sum, mean, prod = map(_total, ("sum", "mean", "prod"))
    std, var, cumsum, cumprod, trace = map(_numpy, (np.std, np.var, np.cumsum, np.cumprod, np.trace))
    clip, round, dot, take, repeat = map(_numpy, (np.clip, np.round, np.dot, np.take, np.repeat))
    swapaxes, diagonal, nonzero, argsort = map(_numpy, (np.swapaxes, np.diagonal, np.nonzero, np.argsort))
    searchsorted = _numpy(np.searchsorted)
