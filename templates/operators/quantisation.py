"""Conversions between real numbers and their integer codes. Zero points and scales broadcast."""

from dataclasses import dataclass

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, round_to_int, select
from tuner.backends.ir.grammar import F32, I32, U32, Expr, type_of
from tuner.backends.runtime.device import Array
from tuner.templates.operators.elementwise import Elementwise, as_number

_ROUNDS = 1.5 * 2**23
"""A float32 sum with it is whole. Unlike `rint`, taking it off again gives no -0.0, which no code stands for."""


@dataclass(frozen=True)
class Quantize(Elementwise):
    """clip(rint(x) + zero, low, high), for a float x that has been divided by its scale. NaN gives `low`."""

    low: int
    high: int
    encodes = True

    def reference(self, *operands: Array) -> Array:
        x, zero = operands
        whole = np.rint(x.astype(np.promote_types(x.dtype, np.float32))) + zero
        return np.asarray(np.minimum(np.fmax(whole, self.low), self.high), zero.dtype)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        x, zero = operands
        return convert(round_to_int(self.clipped(k, x, zero)) + convert(zero, I32), type_of(dtype))

    def clipped(self, k: Builder, x: Expr, zero: Expr) -> Expr:
        x = k.let(x if x.type.bits > 16 else convert(x, F32))
        low, high = (k.let(convert(end - convert(zero, I32), x.type)) for end in (self.low, self.high))
        x = k.let(select(x > low, x, low))
        return select(x < high, x, high)


@dataclass(frozen=True)
class RoundTrip(Elementwise):
    """A `Dequantize` of a `Quantize` with the same zero point, where one kernel has both. It stays in float32."""

    quantize: Quantize

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        x, zero, scale = operands
        return (self.quantize.clipped(k, x, zero) + _ROUNDS - _ROUNDS) * scale


@dataclass(frozen=True)
class Centre(Elementwise):
    """codes - zero, in int32, and then cast to `dtype`. Both steps wrap."""

    dtype: str
    decodes = True

    def reference(self, *operands: Array) -> Array:
        return np.subtract(operands[0], operands[1], dtype=np.int32).astype(self.dtype)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        return convert(_difference(*operands), type_of(self.dtype))


@dataclass(frozen=True)
class Dequantize(Elementwise):
    """(codes - zero) * scale, computed in float32 at least, and rounded to the scale's dtype."""

    decodes = True

    def reference(self, *operands: Array) -> Array:
        codes, zero, scale = operands
        centred = Centre(np.promote_types(scale.dtype, np.float32).name).reference(codes, zero)
        return np.asarray(centred * scale, scale.dtype)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        scale = as_number(operands[2], dtype)
        return convert(convert(_difference(*operands[:2]), scale.type) * scale, type_of(dtype))


def _difference(*pair: Expr) -> Expr:
    return convert(convert(pair[0], U32) - convert(pair[1], U32), I32)
