"""Elementwise operators. Operands broadcast, and have already been cast to the dtype of the operation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tuner.backends import ir
from tuner.backends.builder import Builder
from tuner.backends.device import Array
from tuner.backends.expressions import bitcast, convert, select
from tuner.backends.ir import F32, U8, Expr, Opcode
from tuner.templates.workload import Operator


@dataclass(frozen=True)
class Elementwise(Operator):
    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        """The result in IR. `dtype` is the last operand's."""
        raise NotImplementedError


def _sign_bit(value: Expr) -> int:
    return 1 << (value.type.bits - 1)


def truth(value: Expr) -> Expr:
    """Whether each lane is not zero. Floats are judged by their bits, as a GPU may flush subnormals."""
    if value.type.kind == "f":
        value = bitcast(value, value.type.unsigned) & (_sign_bit(value) - 1)
    return value.ne(0)


def as_number(value: Expr, dtype: str) -> Expr:
    """A stored element in a type that can be computed on."""
    if dtype == "bool":
        return convert(truth(value), U8)
    return convert(value, F32) if dtype == "float16" else value


@dataclass(frozen=True)
class Where(Elementwise):
    copies_bits = True

    def reference(self, *operands: Array) -> Array:
        condition, x, y = operands
        return np.where(condition, x, y)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        condition, x, y = operands
        return select(truth(condition), x, y)


def _arithmetic(name: Opcode, on_bools: Opcode | None = None) -> Callable[..., Expr]:
    def compute(dtype: str, a: Expr, b: Expr) -> Expr:
        x, y = as_number(a, dtype), as_number(b, dtype)
        if a.type.kind == "f":
            return convert(ir.binary(name, x, y), a.type)
        # As unsigned numbers, so that they wrap.
        x, y = bitcast(x, a.type.unsigned), bitcast(y, a.type.unsigned)
        return bitcast(ir.binary(on_bools if on_bools and dtype == "bool" else name, x, y), a.type)

    return compute


def _comparison(name: Opcode) -> Callable[..., Expr]:
    return lambda dtype, a, b: convert(ir.binary(name, as_number(a, dtype), as_number(b, dtype)), U8)


def _negative(dtype: str, a: Expr) -> Expr:
    bits = bitcast(a, a.type.unsigned)
    return bitcast(bits ^ _sign_bit(a) if a.type.kind == "f" else 0 - bits, a.type)


def _absolute(dtype: str, a: Expr) -> Expr:
    if a.type.kind == "f":
        return bitcast(bitcast(a, a.type.unsigned) & (_sign_bit(a) - 1), a.type)
    return select(a < 0, _negative(dtype, a), a) if a.type.kind == "i" else a


def _invert(dtype: str, a: Expr) -> Expr:
    if dtype == "bool":
        return convert(a.eq(0), U8)
    return bitcast(bitcast(a, a.type.unsigned) ^ (2 * _sign_bit(a) - 1), a.type)


_UFUNCS: dict[str, Callable[..., Expr]] = {
    "add": _arithmetic("add", on_bools="or"),
    "subtract": _arithmetic("sub"),
    "multiply": _arithmetic("mul"),
    "divide": _arithmetic("div"),
    "bitwise_and": _arithmetic("and"),
    "bitwise_or": _arithmetic("or"),
    "bitwise_xor": _arithmetic("xor"),
    "equal": _comparison("eq"),
    "not_equal": _comparison("ne"),
    "less": _comparison("lt"),
    "less_equal": _comparison("le"),
    "negative": _negative,
    "absolute": _absolute,
    "invert": _invert,
}


@dataclass(frozen=True)
class Ufunc(Elementwise):
    """The NumPy function of this name."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    def reference(self, *operands: Array) -> Array:
        return np.asarray(getattr(np, self.function)(*operands))

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        return _UFUNCS[self.function](dtype, *operands)
