"""NumPy's elementwise functions, each defined once for every dtype."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, floor, rint, select, sqrt
from tuner.backends.ir.grammar import BOOL, U8, Const, Expr, Opcode
from tuner.backends.runtime.device import Array
from tuner.templates.operators import functions, trigonometry
from tuner.templates.operators.elementwise import (
    Elementwise,
    as_number,
    bits_of,
    magnitude,
    sign_bit,
    truth,
    with_sign_of,
)


class Definition(NamedTuple):
    compute: Callable[..., Expr]
    """Takes the builder and the operands as numbers: halves as f32, and bools as 0 or 1. It may return a mask."""
    ulps: tuple[float, float] = (0, 0)  # the maximum error in float32 and in float64
    reference: Callable[..., Any] | None = None  # set where NumPy has no such function, or leaves a result unspecified
    on_bits: bool = False  # takes float16 operands as stored, without converting them


def _wrapping(name: Opcode) -> Callable[..., Expr]:
    def compute(k: Builder, a: Expr, b: Expr) -> Expr:
        if a.type.kind == "f":
            return ir.binary(name, a, b)
        return bitcast(ir.binary(name, bits_of(a), bits_of(b)), a.type)

    return compute


def _without_builder(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda k, *operands: function(*operands)


def _on_floats(function: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda k, a: function(a) if a.type.kind == "f" else a


def _negative(a: Expr) -> Expr:
    return bitcast(bits_of(a) ^ sign_bit(a) if a.type.kind == "f" else 0 - bits_of(a), a.type)


def _absolute(a: Expr) -> Expr:
    return magnitude(a) if a.type.kind == "f" else select(a < 0, _negative(a), a) if a.type.kind == "i" else a


def _sign(a: Expr) -> Expr:
    if a.type.kind == "u":
        return convert(a.ne(0), a.type)
    return select(a > 0, 1, select(a < 0, -1, select(a.eq(0), 0, a)))


def _extreme(beats: Callable[[Any, Any], Any]) -> Definition:
    """Defines minimum or maximum. NaN propagates. Of two zeros the second wins; NumPy's choice depends on the CPU."""

    def compute(k: Builder, a: Expr, b: Expr) -> Expr:
        x, y = (k.let(as_number(each, "float16")) if each.type.scalar == ir.F16 else each for each in (a, b))
        return select(beats(x, y) | x.ne(x) if a.type.kind == "f" else beats(x, y), a, b)

    return Definition(compute, reference=lambda a, b: np.where(beats(a, b) | (a != a), a, b), on_bits=True)


def _truncated(k: Builder, a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The quotient towards zero, and its remainder. Integers give zeros for a divisor of zero."""
    if a.type.kind == "f":
        rest = k.let(a % b)
        return k.let((a - rest) / b), rest
    dividend, divisor = k.let(bits_of(_absolute(a))), k.let(bits_of(select(b.eq(0), 1, _absolute(b))))
    quotient, rest = k.let(bitcast(dividend // divisor, a.type)), k.let(bitcast(dividend % divisor, a.type))
    if a.type.kind == "i":
        quotient, rest = select((a ^ b) < 0, _negative(quotient), quotient), select(a < 0, _negative(rest), rest)
    return k.let(select(b.eq(0), 0, quotient)), k.let(rest)


def _floor_divide(k: Builder, a: Expr, b: Expr) -> Expr:
    quotient, rest = _truncated(k, a, b)
    lower = k.let(
        select(rest.ne(0) & ((rest < 0) ^ (b < 0)), _wrapping("sub")(k, quotient, Const(a.type, 1)), quotient)
    )
    if a.type.kind != "f":
        return lower
    whole = k.let(floor(lower))
    nearest = select(lower - whole > 0.5, whole + 1.0, whole)
    return select(b.eq(0), a / b, select(lower.eq(0), with_sign_of(Const(a.type, 0.0), a / b), nearest))


def _remainder(k: Builder, a: Expr, b: Expr) -> Expr:
    rest = _truncated(k, a, b)[1]
    zero = with_sign_of(Const(a.type, 0.0), b) if a.type.kind == "f" else rest
    return select(rest.eq(0), zero, select((rest < 0) ^ (b < 0), _wrapping("add")(k, rest, b), rest))


def _power(k: Builder, a: Expr, b: Expr) -> Expr:
    if a.type.kind == "f":
        return functions.power(k, a, b)
    result, square = k.variable(bits_of(Const(a.type, 1)), "power"), k.variable(bits_of(a), "square")
    remaining = k.variable(bits_of(b), "exponent")
    with k.loop("bit", 0, a.type.bits):
        k.assign(result, select((remaining & 1).ne(0), result * square, result))
        k.assign(square, square * square)
        k.assign(remaining, remaining >> 1)
    return select((b < 0) & _absolute(a).ne(1), 0, bitcast(result, a.type))


def _power_reference(a: Array, b: Array) -> Any:
    """NumPy refuses a negative power of an integer. Here it is truncated, as in C."""
    if a.dtype.kind != "i":
        return np.power(a, b)
    return np.where((b < 0) & (abs(a) != 1), 0, np.power(a, np.where(b < 0, b & 1, b))).astype(a.dtype)


def _left_shift(k: Builder, a: Expr, b: Expr) -> Expr:
    last = a.type.bits - 1
    return bitcast(select(bits_of(b) > last, 0, bits_of(a) << (bits_of(b) & last)), a.type)


def _right_shift(k: Builder, a: Expr, b: Expr) -> Expr:
    last = a.type.bits - 1
    return select(bits_of(b) > last, a >> last if a.type.kind == "i" else 0, a >> (b & last))


def _special(name: str) -> Callable[[Array], Any]:
    def reference(x: Array) -> Any:
        from scipy import special

        return getattr(special, name)(x)

    return reference


def _sigmoid_reference(x: Array) -> Any:
    small = np.exp(-abs(x))
    return np.where(x < 0, small, 1) / (1 + small)


def _normal_cdf_reference(x: Array) -> Any:
    """SciPy's `ndtr` rounds x * x before its exp, and so is hundreds of ulp off in the tail."""
    size = np.minimum(abs(x), 40)
    upper = size.astype(np.float32).astype(x.dtype)
    scaled = _special("erfcx")(size * np.sqrt(0.5)) / 2 * np.exp((upper - size) * (upper + size) / 2)
    tail = scaled * np.exp(upper * upper / -2)
    return np.where(x < 0, tail, 1 - tail)


DEFINITIONS = {
    "add": Definition(_wrapping("add")),
    "subtract": Definition(_wrapping("sub")),
    "multiply": Definition(_wrapping("mul")),
    "divide": Definition(_wrapping("div")),
    "floor_divide": Definition(_floor_divide),
    "remainder": Definition(_remainder),
    "fmod": Definition(lambda k, a, b: _truncated(k, a, b)[1]),
    "negative": Definition(_without_builder(_negative), on_bits=True),
    "absolute": Definition(_without_builder(_absolute), on_bits=True),
    "sign": Definition(_without_builder(_sign)),
    "minimum": _extreme(operator.lt),
    "maximum": _extreme(operator.gt),
    "floor": Definition(_on_floats(floor)),
    "ceil": Definition(_on_floats(lambda a: _negative(floor(_negative(a))))),
    "rint": Definition(_on_floats(rint)),
    "sqrt": Definition(_without_builder(sqrt)),
    "power": Definition(_power, (6, 40), _power_reference),
    "exp": Definition(functions.exp, (1.5, 1.5)),
    "log": Definition(functions.log, (1.5, 1.5)),
    "expm1": Definition(functions.expm1, (2.5, 2.5)),
    "log1p": Definition(functions.log1p, (1.5, 1.5)),
    "sin": Definition(trigonometry.sin, (4, 4)),
    "cos": Definition(trigonometry.cos, (4, 4)),
    "tan": Definition(trigonometry.tan, (5, 5)),
    "arcsin": Definition(trigonometry.arcsin, (4, 4)),
    "arccos": Definition(trigonometry.arccos, (4, 4)),
    "arctan": Definition(trigonometry.arctan, (3, 3)),
    "arctan2": Definition(trigonometry.arctan2, (4, 4)),
    "sinh": Definition(functions.sinh, (3, 3)),
    "cosh": Definition(functions.cosh, (2.5, 2.5)),
    "arcsinh": Definition(functions.arcsinh, (3, 3)),
    "arccosh": Definition(functions.arccosh, (3, 3)),
    "arctanh": Definition(functions.arctanh, (3, 3)),
    "tanh": Definition(functions.tanh, (3, 3)),
    "sigmoid": Definition(functions.sigmoid, (3, 3), _sigmoid_reference),
    "erf": Definition(functions.erf, (2, 8), _special("erf")),
    "normal_cdf": Definition(functions.normal_cdf, (8, 12), _normal_cdf_reference),
    "equal": Definition(_without_builder(Expr.eq)),
    "not_equal": Definition(_without_builder(Expr.ne)),
    "less": Definition(_without_builder(operator.lt)),
    "less_equal": Definition(_without_builder(operator.le)),
    "bitwise_and": Definition(_without_builder(operator.and_)),
    "bitwise_or": Definition(_without_builder(operator.or_)),
    "bitwise_xor": Definition(_without_builder(operator.xor)),
    "invert": Definition(lambda k, a: bitcast(bits_of(a) ^ (2 * sign_bit(a) - 1), a.type)),
    "logical_not": Definition(lambda k, a: a.eq(0)),
    "left_shift": Definition(_left_shift),
    "right_shift": Definition(_right_shift),
}


@dataclass(frozen=True)
class Ufunc(Elementwise):
    """One of `DEFINITIONS`."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def reference(self, *operands: Array) -> Array:
        definition = DEFINITIONS[self.function]
        function = definition.reference or getattr(np, self.function)
        if self.approximates(operands[0].dtype.name):
            return np.asarray(function(*(x.astype(np.float64) for x in operands))).astype(operands[0].dtype)
        return np.asarray(function(*operands))

    def approximates(self, dtype: str) -> bool:
        return dtype.startswith("float") and any(DEFINITIONS[self.function].ulps)

    def bounds(self, *operands: Array) -> tuple[Array, Array] | None:
        if not self.approximates((dtype := operands[0].dtype).name):
            return None
        # The reference is rounded too, and the ulp doubles at a power of two.
        ulps = 1 if dtype == np.float16 else 2 * DEFINITIONS[self.function].ulps[dtype == np.float64] + 2
        near, largest = self.reference(*operands), np.finfo(dtype).max
        clamped = np.clip(near, -largest, largest)
        slack = ulps * np.spacing(np.minimum(abs(clamped), np.nextafter(largest, dtype.type(0))))
        return np.asarray(clamped - slack), np.asarray(clamped + slack)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        definition = DEFINITIONS[self.function]
        as_stored = definition.on_bits and dtype != "bool"
        numbers = ir.unify(*(x if as_stored else as_number(x, dtype) for x in operands))
        result = definition.compute(k, *(x if isinstance(x, ir.Var) else k.let(x) for x in numbers))
        if result.type.scalar == BOOL:
            return convert(result, U8)
        return convert(truth(result), U8) if dtype == "bool" else convert(result, operands[0].type)
