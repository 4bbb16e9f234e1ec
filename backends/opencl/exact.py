"""IEEE float32 for a device that flushes subnormals, or whose division and square root are approximate.

Each function uses the device's own operation where that is exact, and otherwise emulates it with integers.
"""

import enum


class Gap(enum.Enum):
    """What a device's float32 may lack."""

    SUBNORMALS = "subnormals"
    DIVISION = "exact division and square root"


_FLUSHABLE = {"add", "sub", "mul", "rem", "fma", "floor", "rint", "eq", "ne", "lt", "le", "widen", "narrow"}


def gaps_affecting(operation: str) -> set[Gap]:
    """The gaps that affect a float32 opcode, or the conversions `widen` and `narrow` to and from float64."""
    return set(Gap) if operation in ("div", "sqrt") else {Gap.SUBNORMALS} if operation in _FLUSHABLE else set()


FUNCTIONS = """
uint exact_size(float x) { return as_uint(x) & 0x7FFFFFFFU; }
uint exact_sign(float x) { return as_uint(x) & 0x80000000U; }
bool exact_is_subnormal(float x) { return exact_size(x) - 1 < 0x7FFFFFU; }
bool exact_is_special(float x) { return exact_size(x) - 1 >= 0x7F7FFFFFU; }  // zero, infinite or NaN
bool exact_is_tiny(float x) { return exact_size(x) < 27U << 23; }  // under 2^-100

// If the other operand is special, a subnormal can be replaced by any normal number of the same sign.
float exact_normal(float x) { return exact_is_subnormal(x) ? as_float(as_uint(x) | 1U << 23) : x; }

// |x| is exact_digits(x) * 2^exact_scale(x), and the digits have 24 bits. x is not special.
int exact_shift(float x) { return max((int)clz(exact_size(x)) - 8, 0); }
ulong exact_digits(float x) { return ((exact_size(x) << exact_shift(x)) & 0x7FFFFFU) | 0x800000U; }
int exact_scale(float x) { return max((int)(exact_size(x) >> 23), 1) - 150 - exact_shift(x); }

// The float nearest to digits * 2^scale, halves to even. The digits are above zero and under 2^62.
float exact_round(uint sign, ulong digits, int scale) {
    const int last = max(40 - (int)clz(digits) + scale, -149), dropped = min(last - scale, 63);
    if (last > 104) return as_float(sign | 0x7F800000U);
    const ulong kept = dropped <= 0 ? digits << -dropped
        : (digits + (1UL << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
    return as_float(sign | (((uint)(last + 149) << 23) + (uint)kept));
}

float exact_times_power(float x, int power) {
    return exact_is_special(x) ? x : exact_round(exact_sign(x), exact_digits(x), exact_scale(x) + power);
}

// If one operand is not tiny, adding a subnormal changes nothing, and the sum is not subnormal.
float exact_add(float a, float b) {
    if (!exact_is_tiny(a) || !exact_is_tiny(b)) return a + b;
    return exact_times_power(exact_times_power(a, 64) + exact_times_power(b, 64), -64);
}

float exact_sub(float a, float b) { return exact_add(a, as_float(as_uint(b) ^ 0x80000000U)); }

float exact_mul(float a, float b) {
    const float product = exact_normal(a) * exact_normal(b);
    if (exact_is_special(a) || exact_is_special(b)) return product;
    if (!(exact_is_subnormal(a) || exact_is_subnormal(b) || exact_is_tiny(product))) return product;
    const uint sign = exact_sign(a) ^ exact_sign(b);
    return exact_round(sign, exact_digits(a) * exact_digits(b), exact_scale(a) + exact_scale(b));
}

// The quotient's lowest bit is a sticky bit, set if there is a remainder.
float exact_div(float a, float b) {
    if (exact_is_special(a) || exact_is_special(b)) {
        const float x = exact_is_special(a) ? a : as_float(exact_sign(a) | 0x3F800000U);
        return x / (exact_is_special(b) ? b : as_float(exact_sign(b) | 0x3F800000U));
    }
    const ulong above = exact_digits(a) << 28, below = exact_digits(b), quotient = above / below;
    const uint sign = exact_sign(a) ^ exact_sign(b);
    return exact_round(sign, quotient | (quotient * below != above), exact_scale(a) - exact_scale(b) - 28);
}

// One step of Newton's method leaves the device's estimate at most 1 too high.
float exact_sqrt(float x) {
    if (exact_is_special(x) || exact_sign(x)) return sqrt(exact_normal(x));
    const int shift = 30 + (exact_scale(x) & 1);
    const ulong square = exact_digits(x) << shift, estimate = (ulong)sqrt((float)square);
    ulong root = (estimate + square / estimate) / 2;
    root -= root * root > square;
    return exact_round(0, root | (root * root != square), (exact_scale(x) - shift) / 2);
}

// For a tiny divisor, the dividend is first reduced modulo a multiple of it, so that both can be scaled up.
float exact_rem(float a, float b) {
    if (exact_size(a) < exact_size(b) && exact_size(b) <= 0x7F800000U) return a;
    if (exact_is_special(a) || exact_is_special(b) || !exact_is_tiny(b)) return fmod(exact_normal(a), exact_normal(b));
    const float multiple = exact_times_power(b, 64);
    const float rest = exact_size(a) < exact_size(multiple) ? a : fmod(a, multiple);
    return exact_times_power(fmod(exact_times_power(rest, 64), multiple), -64);
}

float exact_floor(float x) { return floor(exact_normal(x)); }
float exact_rint(float x) { return rint(exact_normal(x)); }

int exact_rank(float x) { return exact_sign(x) ? -(int)exact_size(x) : (int)exact_size(x); }
bool exact_are_numbers(float a, float b) { return max(exact_size(a), exact_size(b)) <= 0x7F800000U; }
int exact_eq(float a, float b) { return exact_are_numbers(a, b) && exact_rank(a) == exact_rank(b); }
int exact_ne(float a, float b) { return !exact_eq(a, b); }
int exact_lt(float a, float b) { return exact_are_numbers(a, b) && exact_rank(a) < exact_rank(b); }
int exact_le(float a, float b) { return exact_are_numbers(a, b) && exact_rank(a) <= exact_rank(b); }
"""

CONVERSIONS = """
double exact_widen(float x) {
    return exact_is_subnormal(x) ? (double)exact_rank(x) * 0x1p-149 : (double)x;
}

float exact_narrow(double x) {
    if (!(fabs(x) < 0x1p-126)) return (float)x;
    return as_float(((uint)(as_ulong(x) >> 32) & 0x80000000U) | (uint)rint(fabs(x) * 0x1p149));
}
"""
"""Conversions between float32 and float64. They rely on float64 subnormals, which every device with float64 has."""
