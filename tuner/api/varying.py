"""Finds the axes whose lengths vary between the calls of a jitted function."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from tuner.backends.ir.sizes.symbols import Dim
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape

Entry = TypeVar("Entry")


class Family(Generic[Entry]):
    """The calls whose signatures differ only in their lengths."""

    def __init__(self) -> None:
        self.opened: Entry | None = None
        self.refusal = ""  # why the function could not be compiled with open lengths
        self._shapes: Sequence[Shape] = ()
        # Axes that have always been equal are in one class. Those that have never changed are in none.
        self._classes: list[int | None] = []
        self._longest: list[int] = []
        self._tried: list[int | None] | None = None

    def note(self, shapes: Sequence[Shape]) -> None:
        lengths, before = ([n for shape in each for n in shape] for each in (shapes, self._shapes or shapes))
        histories = [
            None if own is None and old == new else (own, old if own is None else None, new)
            for own, old, new in zip(self._classes or [None] * len(lengths), before, lengths, strict=True)
        ]
        self._classes = [each and histories.index(each) for each in histories]
        self._shapes, self._longest = shapes, list(map(max, self._longest or lengths, lengths))

    def is_due(self, is_stale: bool) -> bool:
        """Whether lengths have varied in a new way since the last attempt, or its result `is_stale`."""
        return any(each is not None for each in self._classes) and (is_stale or self._classes != self._tried)

    def open(self, build: Callable[[Sequence[Shape]], Entry]) -> None:
        """Compiles with a `Dim` for each class, if the function allows it."""
        classes = self._tried = self._classes
        remaining = iter(classes)
        dims = {n: Dim(f"n{n}", typical=self._longest[n]) for n in classes if n is not None}
        shapes: list[Any] = [tuple(dims.get(next(remaining), n) for n in shape) for shape in self._shapes]  # type: ignore[arg-type]
        try:
            self.opened, self.refusal = build(shapes), ""
        except Exception as error:  # the user's code may raise anything for a length that is no integer
            self.opened, self.refusal = None, str(error) or type(error).__name__


def agree(a: Array, b: Array) -> bool:
    """Whether two results are the same, but for the order in which floats were summed."""
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    if a.dtype.kind != "f":
        return np.array_equal(a, b)
    tolerance = math.sqrt(np.finfo(a.dtype).eps)
    with np.errstate(all="ignore"):
        return np.allclose(a, b, 0, tolerance * abs(b).max(where=np.isfinite(b), initial=0), equal_nan=True)
