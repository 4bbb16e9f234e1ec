"""An array's methods that reduce it, or that do what a function of NumPy's does."""

from __future__ import annotations

from typing import Any, Self, cast

import numpy as np

from tuner.graph.ndarray.indexing import Indexing
from tuner.graph.ndarray.stored import Method, T
from tuner.graph.operations import reductions


def _total(kind: str) -> Method:
    def method(self: T, axis: Any = None, dtype: Any = None, keepdims: bool = False, **others: Any) -> T:
        if others:
            named = {"axis": axis, "keepdims": keepdims, **({} if dtype is None else {"dtype": dtype}), **others}
            return _numpy(getattr(np, kind))(self, **named)
        settings = reductions.settings(kind, self.ndim, axis, dtype, keepdims)
        return self._apply(kind, reductions.reduce, self, *settings)

    return cast(Method, method)


def _extreme(kind: str) -> Method:
    return cast(
        Method, lambda self, axis=None, keepdims=False, **others: _total(kind)(self, axis, None, keepdims, **others)
    )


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
