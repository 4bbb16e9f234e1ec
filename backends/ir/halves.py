"""Conversion between f16 and f32 in integer operations, for devices with no instruction for it.

The results are those of the x86 and Arm instructions, NaN payloads included.
"""

from collections.abc import Callable

from tuner.backends.ir.expressions import bitcast, convert, select
from tuner.backends.ir.grammar import F16, F32, U16, U32, Expr

Bind = Callable[[Expr], Expr]
"""Names a value, so that it is computed once."""

_REBIAS = (127 - 15) << 23
_INFINITY = 0xFF << 23


def convert_half(value: Expr, let: Bind) -> Expr:
    """f16 to f32, or f32 to f16."""
    return _widen(value, let) if value.type.bits == 16 else _narrow(value, let)


def _widen(half: Expr, let: Bind) -> Expr:
    bits = let(convert(bitcast(half, U16), U32))
    magnitude = let(bits & 0x7FFF)
    shifted = let(magnitude << 13)
    subnormal = bitcast(convert(magnitude, F32) * 2.0**-24, U32)
    special = select(magnitude > 0x7C00, shifted | _INFINITY | 1 << 22, _INFINITY)
    result = select(magnitude < 0x400, subnormal, select(magnitude < 0x7C00, shifted + _REBIAS, special))
    return bitcast(result | (bits & 0x8000) << 16, F32)


def _narrow(single: Expr, let: Bind) -> Expr:
    bits = let(bitcast(single, U32))
    magnitude = let(bits & 0x7FFFFFFF)
    # One ulp of 0.5 equals the spacing of subnormal halves, so this addition does the rounding.
    subnormal = bitcast(bitcast(magnitude, F32) + 0.5, U32) - (126 << 23)
    normal = (magnitude - _REBIAS + 0xFFF + (magnitude >> 13 & 1)) >> 13
    special = select(magnitude > _INFINITY, magnitude >> 13 & 0x3FF | 0x7E00, 0x7C00)
    result = select(magnitude < 113 << 23, subnormal, select(magnitude < 143 << 23, normal, special))
    return bitcast(convert(result | bits >> 16 & 0x8000, U16), F16)
