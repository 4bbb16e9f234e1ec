"""sin, cos, tan and their inverses on vectors of f32 or f64, accurate for arguments of any size.

The first three write |x| as n * pi / 2 + r with |r| <= pi / 4, and evaluate a series in r. Small arguments are reduced
by Cody and Waite's method, and large ones by Payne and Hanek's. The choice is made for each lane, and both use only
basic operations, so every lane on every device gets the same bits.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, count, select, sqrt
from tuner.backends.ir.grammar import U32, U64, Const, Expr
from tuner.templates.operators.elementwise import bits_of, magnitude, sign_bit, with_sign_of
from tuner.templates.operators.functions import polynomial

_WORD = (1 << 32) - 1
_PI_BITS = 1400


class _Format(NamedTuple):
    fraction_bits: int
    bias: int
    quadrant_bits: int  # in the largest n of a small argument
    pieces: int  # of pi / 2, for a small argument
    words: int  # of 32 bits, in the fixed-point product for a large one
    sine_terms: int
    cosine_terms: int
    arctan_terms: int


# The float that is nearest to a multiple of pi / 2 leaves an r of 2^-30 in f32, and of 2^-61 in f64. There are enough
# pieces and words for all digits of that r.
_FORMATS = {32: _Format(23, 127, 12, 5, 3, 4, 4, 8), 64: _Format(52, 1023, 20, 4, 6, 8, 7, 19)}


def sin(k: Builder, x: Expr) -> Expr:
    return bitcast(bits_of(_sine(k, k.let(magnitude(x)), 0)) ^ (bits_of(x) & sign_bit(x)), x.type)


def cos(k: Builder, x: Expr) -> Expr:
    return _sine(k, k.let(magnitude(x)), 1)


def tan(k: Builder, x: Expr) -> Expr:
    n, sine, cosine = _reduced(k, size := k.let(magnitude(x)))
    is_even = k.let((n & 1).eq(0))
    value = select(is_even, sine, 0.0 - cosine) / select(is_even, cosine, sine)
    return select(size < math.inf, bitcast(bits_of(value) ^ (bits_of(x) & sign_bit(x)), x.type), math.nan)


def arctan2(k: Builder, y: Expr, x: Expr) -> Expr:
    """By symmetry the ratio is at most 1, and by the addition formula then at most tan(pi / 8)."""
    across, up = k.let(magnitude(x)), k.let(magnitude(y))
    is_steep = k.let(up > across)
    low, high = k.let(select(is_steep, across, up)), k.let(select(is_steep, up, across))
    ratio = k.let(select(high.eq(0.0) & low.eq(0.0), 0.0, select(low.eq(high), 1.0, low / high)))
    is_far = k.let(ratio > math.tan(math.pi / 8))
    z = k.let(select(is_far, (ratio - 1.0) / (ratio + 1.0), ratio))
    square, terms = k.let(z * z), range(_FORMATS[x.type.bits].arctan_terms)
    near = k.let(z + z * square * polynomial(k, square, [(-1) ** (term + 1) / (2 * term + 3) for term in terms]))
    angle = k.let(select(is_far, near + math.pi / 4, near))
    angle = k.let(select(is_steep, math.pi / 2 - angle, angle))
    return with_sign_of(magnitude(select((bits_of(x) & sign_bit(x)).ne(0), math.pi - angle, angle)), y)


def arctan(k: Builder, x: Expr) -> Expr:
    return arctan2(k, x, Const(x.type, 1.0))


def arcsin(k: Builder, x: Expr) -> Expr:
    return arctan2(k, x, k.let(sqrt((1.0 - x) * (x + 1.0))))


def arccos(k: Builder, x: Expr) -> Expr:
    return arctan2(k, k.let(sqrt((1.0 - x) * (x + 1.0))), x)


def _sine(k: Builder, x: Expr, quadrants: int) -> Expr:
    """sin(x + quadrants * pi / 2), for an x that is not negative."""
    n, sine, cosine = _reduced(k, x)
    quadrant = k.let(n + quadrants)
    value = select((quadrant & 1).eq(0), sine, cosine)
    signed = bitcast(bits_of(value) ^ ((quadrant & 2) << x.type.bits - 2), x.type)
    return k.let(select(x < math.inf, signed, math.nan))


def _reduced(k: Builder, x: Expr) -> tuple[Expr, Expr, Expr]:
    """Returns n, sin(r) and cos(r), for an x that is not negative."""
    form = _FORMATS[x.type.bits]
    n, r = (k.variable(value, name) for value, name in zip(_reduce_small(k, x), ("quadrant", "angle"), strict=True))
    is_large = k.let(x > 1.5 * 2**form.quadrant_bits)
    with k.when(count(is_large) > 0 if x.type.lanes > 1 else is_large):
        for variable, value in zip((n, r), _reduce_large(k, x), strict=True):
            k.assign(variable, select(is_large, value, variable))
    square = k.let(r * r)
    odd = polynomial(k, square, [(-1) ** (term + 1) / math.factorial(2 * term + 3) for term in range(form.sine_terms)])
    even = polynomial(k, square, [(-1) ** term / math.factorial(2 * term + 4) for term in range(form.cosine_terms)])
    return n, k.let(r + r * square * odd), k.let(1.0 - (square * 0.5 - square * square * even))


def _reduce_small(k: Builder, x: Expr) -> tuple[Expr, Expr]:
    """Returns an integer whose lowest two bits are those of n, and r."""
    form = _FORMATS[x.type.bits]
    # Adding this pushes the fraction out, and leaves n in the lowest bits.
    shifter = Const(x.type, 1.5 * 2.0**form.fraction_bits)
    shifted = k.let(x * (2 / math.pi) + shifter)
    n, r = k.let(shifted - shifter), x
    for piece in _pieces_of_half_pi(form):
        r = k.let(r - n * piece)
    return bits_of(shifted), r


def _reduce_large(k: Builder, x: Expr) -> tuple[Expr, Expr]:
    """The same, from x * 2 / pi modulo 4 in fixed point. Words are held in u64 lanes, the lowest first."""
    form, bits = _FORMATS[x.type.bits], k.let(convert(bits_of(x), U64))
    significand = k.let((bits & (1 << form.fraction_bits) - 1) | 1 << form.fraction_bits)
    factors = [k.let(significand & _WORD), k.let(significand >> 32)] if x.type.bits == 64 else [significand]
    window = _window_of_two_over_pi(k, form, k.let(2 * form.bias + 1 - (bits >> form.fraction_bits)))
    zero: Expr = Const(bits.type, 0)
    product = [*[zero] * (form.words - 1), zero + (1 << 29)]  # half a quadrant, so that n is rounded to nearest
    for place, factor in enumerate(factors):
        carry = zero
        for word in range(place, form.words):
            total = k.let(factor * window[word - place] + product[word] + carry)
            product[word], carry = k.let(total & _WORD), total >> 32
    # A negative remainder is complemented first, so that its words do not cancel as they are added.
    *lower, top = product
    is_negative = k.let((top & 1 << 29).eq(0))
    flip = k.let(select(is_negative, zero + _WORD, zero))
    r: Expr = Const(x.type, 0.0)
    for place, digits in enumerate([*(each ^ flip for each in lower), (top ^ flip) & (1 << 29) - 1]):
        r = k.let(r + convert(convert(digits, U32), x.type) * (math.pi / 2 * 2.0 ** (32 * (place - form.words) + 2)))
    sign = (convert(flip, x.type.unsigned) & 1) << x.type.bits - 1
    return convert(top >> 30, x.type.unsigned), bitcast(bits_of(r) ^ sign, x.type)


def _window_of_two_over_pi(k: Builder, form: _Format, shift: Expr) -> list[Expr]:
    """The words of 2 / pi that matter for a float whose exponent is `shift` below the largest.

    Higher bits add only whole turns. A barrel shifter picks the words from constants, so no table is loaded.
    """
    stages = (form.bias // 32).bit_length()
    largest = form.bias + 1 - form.fraction_bits + 32 * form.words - 2
    digits = math.floor(2**largest / _half_pi())
    words: Sequence[Expr] = [Const(shift.type, digits >> 32 * n & _WORD) for n in range(form.words + (1 << stages))]
    for step in (1 << stage for stage in reversed(range(stages))):
        moves = k.let((shift & 32 * step).ne(0))
        words = [k.let(select(moves, words[n + step], words[n])) for n in range(form.words + step)]
    return [k.let((high << 32 | low) >> (shift & 31) & _WORD) for low, high in pairwise(words)]


@cache
def _pieces_of_half_pi(form: _Format) -> list[float]:
    """Floats that add up to pi / 2. All but the last are so short that their products with n are exact."""
    rest, pieces = _half_pi(), []
    for _ in range(form.pieces - 1):
        unit = Fraction(2) ** (math.frexp(rest)[1] - (form.fraction_bits + 1 - form.quadrant_bits))
        pieces.append(round(rest / unit) * unit)
        rest -= pieces[-1]
    return [*map(float, pieces), float(rest)]


@cache
def _half_pi() -> Fraction:
    """By Machin's formula."""

    def arctan_of_reciprocal(n: int) -> int:
        powers = range(1, _PI_BITS // 2, 2)
        return sum((1 << _PI_BITS) // (power * n**power) * (2 - power % 4) for power in powers)

    return Fraction(8 * arctan_of_reciprocal(5) - 2 * arctan_of_reciprocal(239), 1 << _PI_BITS)
