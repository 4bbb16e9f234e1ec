"""The range of right answers for floats that are summed in any order.

A range of (NaN, NaN) asks for a NaN. One of (-inf, inf) allows anything, NaN included: it stands where some order of
summation would overflow.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array

Bounds = tuple[Array, Array]
"""The lowest and the highest right value of each element."""

_TYPICAL_MULTIPLE = 16
"""A sequential sum's error has a deviation of 0.3 of the typical bound's unit, and reaches 10 once in 1e15 sums."""


def widened(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def finite_magnitudes(x: Array) -> Array:
    """In float64, with zeros for infinities and NaN."""
    return np.where(np.isfinite(x), np.abs(x), 0).astype(np.float64)


def around(exact: Array, size: Array, roundings: float, dtype: np.dtype[Any]) -> Bounds:
    """Each rounding is relative to `size`. A GPU may flush subnormals, and in float64 `exact` is itself rounded."""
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
    """For a sum of terms whose magnitudes add up to `size`, with room for rounding."""
    return np.asarray(~(size < float(np.finfo(dtype).max) / 2))


class Summation(NamedTuple):
    """An operator on floats whose every result is a sum of terms, each a product of one element from each operand."""

    total: Callable[..., Array]  # the results, for operands in float64
    terms: int  # in one result
    roundings: int  # the most that a term meets on its way into a result
    accumulator: str | None = None  # the dtype of the sums, if it is not the operands'

    def bounds(self, operands: Sequence[Array]) -> Bounds:
        """For any data."""
        dtype, size = self._dtype(operands), self._size(operands)
        bounds = around(self.total(*map(widened, operands)), size, self.roundings, dtype)
        return unbounded_where(may_overflow(size, dtype), bounds)

    def typical_bounds(self, operands: Sequence[Array]) -> Bounds:
        """For terms with independent random signs. Their partial sums and their rounding errors are random walks."""
        dtype, size, wide = self._dtype(operands), self._size(operands), list(map(widened, operands))
        walk = _TYPICAL_MULTIPLE * np.sqrt(self.total(*(x * x for x in wide)) / self.roundings)
        underflows = size < math.sqrt(float(np.finfo(np.float64).tiny)) * 2**64  # the squares have lost their digits
        bounds = around(self.total(*wide), np.where(underflows, size, np.fmin(size, walk)), self.roundings, dtype)
        return unbounded_where(may_overflow(size, dtype), bounds)

    def is_exact(self, operands: Sequence[Array]) -> bool:
        """Whether every product and every partial sum, in any order, is a float of the sums' dtype."""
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
