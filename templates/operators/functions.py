"""Exponentials, logarithms, hyperbolic functions, sigmoid, erf, the normal distribution and pow, in f32 or f64.

They use only the basic operations, each with its own rounding, so every lane on every device gets the same bits.
Only those that take a `multiply_add` may fuse a multiplication with an addition.
"""

import math
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import cache, reduce
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, floor, mad, select, sqrt
from tuner.backends.ir.grammar import I32, Const, Expr
from tuner.backends.runtime.device import Array
from tuner.templates.operators.elementwise import bits_of, magnitude, sign_bit, with_sign_of
from tuner.templates.operators.minimax import ERF, ERF_SPLIT

MultiplyAdd = Callable[[Expr, Any, Any], Expr]


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    ln2_bits: int  # bits in the high part of ln 2: few enough that its product with any exponent is exact
    underflow: float  # where exp has become zero
    overflow: float
    saturated: float  # where erf rounds to 1; tanh does at four times this
    # The number of terms in each series, chosen so that the last is below the precision.
    exp_terms: int
    log_terms: int
    normal_terms: int


_FORMATS = {
    32: _Format(23, 127, 15, -104.0, 89.0, 4.0, 6, 4, 10),
    64: _Format(52, 1023, 40, -746.0, 710.0, 6.0, 12, 10, 23),
}


def _format(x: Expr) -> _Format:
    return _FORMATS[x.type.bits]


def _ln2(x: Expr) -> tuple[float, float]:
    high = round(math.log(2) * 2 ** _format(x).ln2_bits) / 2 ** _format(x).ln2_bits
    return high, float(Decimal(2).ln() - Decimal(high))


def _unfused(a: Expr, b: Any, c: Any) -> Any:
    return a * b + c


def polynomial(k: Builder, x: Expr, coefficients: Sequence[float], multiply_add: MultiplyAdd = _unfused) -> Expr:
    """Evaluates a polynomial by Horner's rule. The constant coefficient comes first."""
    total: Expr = Const(x.type, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = k.let(multiply_add(total, x, coefficient))
    return total


def _at_most(x: Expr, limit: float) -> Expr:
    """Returns min(x, limit), and keeps NaN."""
    return select(x > limit, limit, x)


def _exp_range_reduction(k: Builder, x: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns n = round(x / ln 2), and two floats whose product is 2 ** n, which may itself be out of range."""
    fraction_bits, bias = _format(x)[:2]
    # Adding this pushes the fraction out, and leaves n in the lowest bits.
    shifter = Const(x.type, 1.5 * 2.0**fraction_bits)
    shifted = k.let(x * (1 / math.log(2)) + shifter)
    exponents = k.let(bits_of(shifted) - bits_of(shifter) + 2 * bias)
    half = k.let(exponents >> 1)
    first, second = (bitcast(exponent << fraction_bits, x.type) for exponent in (half, exponents - half))
    return k.let(shifted - shifter), first, second


def _exp_beyond_linear(k: Builder, r: Expr) -> Expr:
    """exp(r) - 1 - r, for r within half of ln 2."""
    return r * r * polynomial(k, r, [1 / math.factorial(n + 2) for n in range(_format(r).exp_terms)])


def _exp_parts(k: Builder, x: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns p, a and b with exp(x) = (1 + p) * a * b."""
    (high, low), (n, first, second) = _ln2(x), _exp_range_reduction(k, x)
    r = k.let(x - n * high - n * low)
    return k.let(r + _exp_beyond_linear(k, r)), first, second


def exp(k: Builder, x: Expr) -> Expr:
    underflow, overflow = _format(x).underflow, _format(x).overflow
    p, first, second = _exp_parts(k, k.let(select(x < underflow, underflow, _at_most(x, overflow))))
    return (p + 1.0) * first * second


def _exp_scale(x: Expr) -> int:
    return _format(x).fraction_bits + 6


def scaled_exp(k: Builder, x: Expr, multiply_add: MultiplyAdd = mad) -> Expr:
    """exp(x) times a fixed power of two that keeps it normal, for x up to 0. A later division cancels that factor."""
    underflow = _format(x).underflow
    return _normal_exp(k, k.let(select(x < underflow, underflow, x)), _exp_scale(x), multiply_add)


def least_exponent(x: Expr) -> float:
    """Just above the least number of this type whose exp is normal."""
    return math.ceil((1 - _format(x).bias) * math.log(2))


def flushed_exp(k: Builder, x: Expr) -> Expr:
    """exp(x) for x up to 0, and 0 below `least_exponent`."""
    x = k.let(x)
    return select(x < least_exponent(x), 0.0, _normal_exp(k, x, 0, mad))


def _normal_exp(k: Builder, x: Expr, scale: int, multiply_add: MultiplyAdd) -> Expr:
    """exp(x) * 2 ** scale, where that is a normal number."""
    form, (high, low) = _format(x), _ln2(x)
    shifter = 1.5 * 2.0**form.fraction_bits + form.bias + scale
    shifted = k.let(multiply_add(x, 1 / math.log(2), shifter))
    n = k.let(shifted - shifter)
    r = k.let(multiply_add(n, -low, multiply_add(n, -high, x)))
    total = polynomial(k, r, [1 / math.factorial(power) for power in range(form.exp_terms + 2)], multiply_add)
    return total * bitcast(bits_of(shifted) << form.fraction_bits, x.type)


def _expm1_from_parts(k: Builder, p: Expr, first: Expr, second: Expr) -> Expr:
    """exp(x) - 1 from the parts of exp(x), without the cancellation. `first * second` must be finite."""
    scale = k.let(first * second)
    return k.let(p * scale + (scale - 1.0))


def expm1(k: Builder, x: Expr) -> Expr:
    far = 8 * _format(x).saturated  # beyond this, the smaller of exp(x) and 1 is lost in rounding
    p, first, second = _exp_parts(k, k.let(select(x < -far, -far, _at_most(x, _format(x).overflow))))
    return select(x > far, (p + 1.0) * first * second, select(x.eq(0.0), x, _expm1_from_parts(k, p, first, second)))


def tanh(k: Builder, x: Expr) -> Expr:
    growth = _expm1_from_parts(k, *_exp_parts(k, k.let(_at_most(k.let(magnitude(x)), 4 * _format(x).saturated) * 2.0)))
    return with_sign_of(magnitude(growth / (growth + 2.0)), x)


def sinh(k: Builder, x: Expr) -> Expr:
    p, first, second = _exp_parts(k, size := k.let(_at_most(k.let(magnitude(x)), _format(x).overflow + 1)))
    growth = _expm1_from_parts(k, p, first, second)
    near, far = (growth + growth / (growth + 1.0)) * 0.5, (p + 1.0) * first * (second * 0.5)
    return with_sign_of(magnitude(select(size > 4 * _format(x).saturated, far, near)), x)


def cosh(k: Builder, x: Expr) -> Expr:
    p, first, second = _exp_parts(k, k.let(_at_most(k.let(magnitude(x)), _format(x).overflow + 1)))
    half = k.let((p + 1.0) * first * (second * 0.5))
    return half + 0.25 / half


def _log_of_growth(k: Builder, x: Expr, growth: Expr) -> Expr:
    """log(1 + growth), where that is log(2 * x) for a large x, whose square would overflow in `growth`."""
    is_large = k.let(x > 2.0 ** (_format(x).fraction_bits + 4))
    return log1p(k, k.let(select(is_large, x, growth))) + select(is_large, Const(x.type, math.log(2)), 0.0)


def arcsinh(k: Builder, x: Expr) -> Expr:
    size, square = k.let(magnitude(x)), k.let(x * x)
    return with_sign_of(magnitude(_log_of_growth(k, size, size + square / (sqrt(square + 1.0) + 1.0))), x)


def arccosh(k: Builder, x: Expr) -> Expr:
    above = k.let(x - 1.0)
    return select(x < 1.0, math.nan, _log_of_growth(k, x, above + sqrt(above * (x + 1.0))))


def arctanh(k: Builder, x: Expr) -> Expr:
    size = k.let(magnitude(x))
    return with_sign_of(magnitude(log1p(k, k.let((size + size) / (1.0 - size))) * 0.5), x)


def sigmoid(k: Builder, x: Expr, multiply_add: MultiplyAdd = _unfused) -> Expr:
    small, one = k.let(scaled_exp(k, k.let(0.0 - magnitude(x)), multiply_add)), 2.0 ** _exp_scale(x)
    return select(x < 0.0, small, one) / (small + one)


def _chebyshev_fit(function: Callable[[Array], Any], terms: int) -> list[float]:
    """The polynomial that interpolates a function at the Chebyshev nodes in [-1, 1]."""
    chebyshev = np.polynomial.chebyshev
    return list(map(float, chebyshev.cheb2poly(chebyshev.chebinterpolate(function, terms - 1))))


def _two_chains(k: Builder, x: Expr, coefficients: Sequence[float]) -> Expr:
    """As `polynomial`, with little more than half the latency: the odd and even higher terms are summed apart."""
    constant, linear, *others = coefficients
    square = k.let(x * x)
    even, odd = (polynomial(k, square, others[first::2]) for first in (0, 1))
    return k.let((even + odd * x) * square + x * linear + constant)


def erf(k: Builder, x: Expr) -> Expr:
    size, (small, large) = k.let(_at_most(k.let(magnitude(x)), _format(x).saturated)), ERF[x.type.bits]
    near = size + size * polynomial(k, k.let(size * size), small)
    root = _two_chains(k, k.let(size - 1.0), large)
    square = k.let(select(size.eq(_format(x).saturated), 0.0, root * root))
    return with_sign_of(magnitude(select(size < ERF_SPLIT, near, 1.0 - square * square)), x)


def _log_range_reduction(k: Builder, x: Expr) -> tuple[Expr, Expr]:
    """Returns e and f with x = 2 ** e * (1 + f) and sqrt(1/2) <= 1 + f < sqrt(2). x must be positive and finite."""
    fraction_bits, bias = _format(x)[:2]
    subnormal = k.let(x < 2.0 ** (1 - bias))
    lowest, one = (bits_of(Const(x.type, value)) for value in (math.sqrt(0.5), 1.0))
    bits = k.let(bits_of(select(subnormal, x * 2.0**fraction_bits, x)) + (one - lowest))
    exponent = convert(convert(bits >> fraction_bits, I32), x.type)
    mantissa = bitcast((bits & (1 << fraction_bits) - 1) + lowest, x.type)
    return k.let(exponent - select(subnormal, Const(x.type, bias + fraction_bits), bias)), k.let(mantissa - 1.0)


def _log_series(k: Builder, s: Expr, terms: int) -> Expr:
    """With s = f / (2 + f), log(1 + f) is s * (2 + this)."""
    square = k.let(s * s)
    return square * polynomial(k, square, [2 / (2 * n + 3) for n in range(terms)])


def _log_from_reduced(k: Builder, x: Expr, e: Expr, f: Expr, correction: Expr | None = None) -> Expr:
    """log(x) plus a small correction, where x = 2 ** e * (1 + f)."""
    (high, low), s = _ln2(x), k.let(f / (f + 2.0))
    small = e * low if correction is None else e * low + correction
    result = e * high + (f + (small - s * (f - _log_series(k, s, _format(x).log_terms))))
    special = select(x.eq(0.0), -math.inf, select(x < 0.0, math.nan, x))
    return select((x > 0.0) & (x < math.inf), result, special)


def log(k: Builder, x: Expr) -> Expr:
    return _log_from_reduced(k, x, *_log_range_reduction(k, x))


def log1p(k: Builder, x: Expr) -> Expr:
    rounded = k.let(x + 1.0)
    e, f = _log_range_reduction(k, rounded)
    # When e is 0, x itself is the fraction. Otherwise the rounding error of 1 + x is added back, to first order.
    lost = select(e.eq(0.0), 0.0, (x - (rounded - 1.0)) / rounded)
    return select(x.eq(0.0), x, _log_from_reduced(k, rounded, e, k.let(select(e.eq(0.0), x, f)), lost))


def _upper_half(k: Builder, x: Expr) -> Expr:
    """Keeps the upper half of the significand, so that the product of two such values is exact."""
    return k.let(bitcast(bits_of(x) & 2 * sign_bit(x) - (1 << _format(x).fraction_bits // 2 + 1), x.type))


def _scaled_normal_tail(x: float) -> float:
    """normal_cdf(-x) * exp(x * x / 2). Far out, where both factors leave float64's range, by a continued fraction."""
    if x < 1:
        return math.erfc(x * math.sqrt(0.5)) * math.exp(x * x / 2) / 2
    return 1 / (reduce(lambda rest, n: x + n / rest, range(500, 0, -1), x) * math.sqrt(2 * math.pi))


@cache
def _normal_tail(terms: int) -> list[float]:
    """A polynomial in (x - 4) / (x + 4) for (x + 4) times the scaled tail."""

    def smooth(points: Array) -> Any:
        return np.array([(x + 4) * _scaled_normal_tail(x) for x in 4 * (1 + points) / (1 - points)])

    # Fitting the residual too removes the first fit's rounding errors.
    rough = _chebyshev_fit(smooth, terms)
    residual = _chebyshev_fit(lambda points: smooth(points) - np.polynomial.polynomial.polyval(points, rough), terms)
    return [a + b for a, b in zip(rough, residual, strict=True)]


def normal_cdf(k: Builder, x: Expr) -> Expr:
    """(1 + erf(x / sqrt(2))) / 2, without the cancellation below 0."""
    form, (high, low) = _format(x), _ln2(x)
    size = k.let(_at_most(k.let(magnitude(x)), math.sqrt(-2 * form.underflow)))
    # The square is kept in two parts, since exp would magnify its rounding error.
    upper = _upper_half(k, size)
    leading, rest = k.let(upper * upper * -0.5), (upper - size) * (upper + size) * 0.5
    n, first, second = _exp_range_reduction(k, leading)
    r = k.let(leading - n * high + (rest - n * low))
    inverse = k.let(1.0 / (size + 4.0))
    scaled = k.let(polynomial(k, k.let((size - 4.0) * inverse), _normal_tail(form.normal_terms)) * inverse)
    tail = k.let((scaled + scaled * (r + _exp_beyond_linear(k, r))) * first * second)
    return select(x < 0.0, tail, 1.0 - tail)


def _extended_log(k: Builder, x: Expr) -> tuple[Expr, Expr]:
    """Returns log(x) as a high and a low part, which together are more precise than one float."""
    (high, low), (e, f) = _ln2(x), _log_range_reduction(k, x)
    divisor = k.let(f + 2.0)
    s_high, divisor_high = _upper_half(k, f / divisor), _upper_half(k, divisor)
    s_low = k.let((f - s_high * divisor_high - s_high * (f - (divisor_high - 2.0))) / divisor)
    s = k.let(s_high + s_low)
    rest = k.let(e * low + s_low * 2.0 + s * _log_series(k, s, _format(x).log_terms + 2))
    upper = _upper_half(k, e * high + s_high * 2.0 + rest)
    return upper, k.let(e * high - upper + s_high * 2.0 + rest)


def power(k: Builder, x: Expr, y: Expr) -> Expr:
    """Returns x ** y, with C's special cases. A representable result, such as 10 ** 3, is exact."""
    form, (high, low), base = _format(x), _ln2(x), k.let(magnitude(x))
    # Beyond this, every base but 1 overflows or underflows.
    clamped = k.let(with_sign_of(_at_most(k.let(magnitude(y)), 2.0 ** (form.fraction_bits + 12)), y))
    (log_high, log_low), y_high = _extended_log(k, base), _upper_half(k, clamped)
    leading, rest = k.let(y_high * log_high), k.let((clamped - y_high) * log_high + clamped * log_low)
    exponent = k.let(leading + rest)
    n, first, second = _exp_range_reduction(k, exponent)
    r_high, r_low = k.let(leading - n * high), k.let(rest - n * low)
    r = k.let(r_high + r_low)
    linear = k.let(r + 1.0)
    lost = (r - (linear - 1.0)) + (r_low - (r - r_high)) * linear
    result = (linear + (lost + _exp_beyond_linear(k, r))) * first * second

    result = select(exponent > form.overflow, math.inf, select(exponent < form.underflow, 0.0, result))
    extreme = select(base.eq(0.0) ^ (y > 0.0), Const(x.type, math.inf), 0.0)
    result = k.let(select(base.eq(0.0) | base.eq(math.inf), extreme, result))
    whole = k.let(floor(y).eq(y))
    result = select(whole & (floor(y * 0.5) * 2.0).ne(y), with_sign_of(result, x), result)
    undefined = x.ne(x) | y.ne(y) | ((x < 0.0) & (x > -math.inf) & floor(y).ne(y))
    return select(y.eq(0.0) | x.eq(1.0), 1.0, select(undefined, math.nan, result))
