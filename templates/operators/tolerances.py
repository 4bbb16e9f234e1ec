"""Error bounds for floats that are summed in any order.

The bounds (NaN, NaN) require a NaN. (-inf, inf) allows anything, NaN included, and is used where some order of
summation would overflow.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array

Bounds = tuple[Array, Array]
"""The lowest and the highest acceptable value of each element."""

_TYPICAL_MULTIPLE = 16
"""In units of the random-walk estimate, a sequential sum's error has deviation 0.3, and is 10 once in 1e15 sums."""


def widened(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def finite_magnitudes(x: Array) -> Array:
    """Absolute values in float64, with zeros for infinities and NaN."""
    return np.where(np.isfinite(x), np.abs(x), 0).astype(np.float64)


def around(exact: Array, size: Array, roundings: float, dtype: np.dtype[Any]) -> Bounds:
    """Bounds around `exact` that allow `roundings` rounding errors, each relative to `size`.

    They also allow for a GPU that flushes subnormals, and for the rounding of `exact` itself in float64.
    """
    limits = np.finfo(dtype)
    each = float(limits.eps) * (1 if dtype == np.float64 else 0.5)
    slack = np.nan_to_num(roundings * (each * size + float(limits.tiny)), nan=0, posinf=0)
    return np.asarray(exact - slack, dtype), np.asarray(exact + slack, dtype)


def unbounded_where(mask: Array, bounds: Bounds) -> Bounds:
    low, high = bounds
    if not mask.any():
        return bounds
    least, most = (-np.inf, np.inf) if low.dtype.kind == "f" else (0, 1) if low.dtype == bool else _limits(low.dtype)
    return np.where(mask, low.dtype.type(least), low), np.where(mask, low.dtype.type(most), high)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def may_overflow(size: Array, dtype: np.dtype[Any] | str) -> Array:
    """Whether a sum whose terms' magnitudes add up to `size` may overflow, with a margin for rounding."""
    return np.asarray(~(size < float(np.finfo(dtype).max) / 2))


class Summation(NamedTuple):
    """An operator on floats whose every result is a sum of terms, each a product of one element from each operand."""

    total: Callable[..., Array]  # computes the results from float64 operands
    terms: int  # the number of terms in one result
    roundings: int  # the maximum number of roundings between a term and the result
    accumulator: str | None = None  # the dtype of the sums, if it is not the operands'
    factors: Callable[[Sequence[Array]], Sequence[Array]] = list  # decodes operands that are not plain numbers

    def bounds(self, operands: Sequence[Array]) -> Bounds:
        """Worst-case bounds, which hold for any data."""
        operands = self.factors(operands)
        dtype, size = self._dtype(operands), self._size(operands)
        bounds = around(self.total(*map(widened, operands)), size, self.roundings, dtype)
        return unbounded_where(may_overflow(size, dtype), bounds)

    def typical_bounds(self, operands: Sequence[Array]) -> Bounds:
        """Tighter bounds for terms with independent random signs, whose partial sums and errors are random walks."""
        operands = self.factors(operands)
        dtype, size, wide = self._dtype(operands), self._size(operands), list(map(widened, operands))
        walk = _TYPICAL_MULTIPLE * np.sqrt(self.total(*(x * x for x in wide)) / self.roundings)
        underflows = size < math.sqrt(float(np.finfo(np.float64).tiny)) * 2**64  # the squares have lost their digits
        bounds = around(self.total(*wide), np.where(underflows, size, np.fmin(size, walk)), self.roundings, dtype)
        return unbounded_where(may_overflow(size, dtype), bounds)

    def is_exact(self, operands: Sequence[Array]) -> bool:
        """Whether every product and every partial sum, in any order, is exact in the accumulator's dtype."""
        operands = self.factors(operands)
        if not all(np.isfinite(x).all() for x in operands):
            return False
        limits, unit = np.finfo(self._dtype(operands)), math.prod(map(_common_unit, operands))
        largest = float(self._size(operands).max(initial=0))
        return unit >= float(limits.tiny) and largest <= min(unit * 2.0 ** (limits.nmant + 1), float(limits.max))

    def _dtype(self, operands: Sequence[Array]) -> np.dtype[Any]:
        return np.dtype(self.accumulator or operands[0].dtype)

    def _size(self, operands: Sequence[Array]) -> Array:
        return self.total(*map(finite_magnitudes, operands))


def _common_unit(x: Array) -> float:
    """The largest power of two that every element is a multiple of."""
    fractions, exponents = np.frexp(x[x != 0])
    digits = np.finfo(x.dtype).nmant + 1
    whole = np.ldexp(fractions, digits).astype(f"int{8 * x.itemsize}")
    return float(np.ldexp((whole & -whole).astype(np.float64), exponents - digits).min()) if whole.size else 1.0
