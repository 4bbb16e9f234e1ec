"""Conversion between dtypes, with one rounding and the same answer on every device."""

from dataclasses import dataclass

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, select
from tuner.backends.ir.grammar import F16, F32, F64, U8, U32, U64, Const, Expr, Type, type_of
from tuner.backends.runtime.device import Array
from tuner.templates.operators.elementwise import Elementwise, as_number, truth


@dataclass(frozen=True)
class Cast(Elementwise):
    """As NumPy, but a float that becomes an integer saturates, and NaN becomes 0."""

    dtype: str

    def reference(self, *operands: Array) -> Array:
        (x,), to = operands, np.dtype(self.dtype)
        if x.dtype.kind != "f" or to.kind not in "iu":
            return x.astype(to)
        limits, wide = np.iinfo(to), x.astype(np.float64)
        too_high = wide >= float(limits.max + 1)
        inside = np.where(too_high | np.isnan(wide), 0, np.maximum(wide, limits.min)).astype(to)
        return np.where(too_high, to.type(limits.max), inside)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        if self.dtype == "bool":
            return convert(truth(operands[0]), U8)
        return cast_number(k, k.let(as_number(operands[0], dtype)), type_of(self.dtype))


def cast_number(k: Builder, value: Expr, to: Type) -> Expr:
    if to == F16:
        # An integer that float32 would round is far beyond the largest half.
        return convert(_round_to_odd(k, value) if value.type.scalar == F64 else convert(value, F32), F16)
    if value.type.kind == "f" and to.kind != "f":
        return _saturate(k, value, to)
    return convert(value, to)


def _saturate(k: Builder, value: Expr, to: Type) -> Expr:
    limits = np.iinfo(to.dtype)
    low, beyond = float(limits.min), float(limits.max + 1)
    inside = select(value < beyond, select(value > low, value, low), 0.0)
    return select(value >= beyond, Const(to, limits.max), convert(inside, to))


def _round_to_odd(k: Builder, value: Expr) -> Expr:
    """Converts float64 to float32 with round-to-odd, so that a second rounding to float16 is correct."""
    nearest = k.let(convert(value, F32))
    exact, rounded = (k.let(bitcast(x, U64) & (2**63 - 1)) for x in (value, convert(nearest, F64)))
    bits = bitcast(nearest, U32)
    odd = (bits - convert(rounded > exact, U32)) | convert(rounded.ne(exact), U32)
    return bitcast(select(value.eq(value), odd, bits), F32)
