"""Elementwise operators. Operands broadcast, and have already been cast to the dtype of the operation."""

from dataclasses import dataclass

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, select
from tuner.backends.ir.grammar import F32, U8, Expr
from tuner.backends.runtime.device import Array
from tuner.templates.operators.workload import Operator


@dataclass(frozen=True)
class Elementwise(Operator):
    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        """Emits the IR for the result. `dtype` is the last operand's. An operand equal in all lanes is a scalar."""
        raise NotImplementedError


def sign_bit(value: Expr) -> int:
    return 1 << (value.type.bits - 1)


def bits_of(value: Expr) -> Expr:
    return bitcast(value, value.type.unsigned)


def magnitude(value: Expr) -> Expr:
    """The absolute value of a float."""
    return bitcast(bits_of(value) & (sign_bit(value) - 1), value.type)


def with_sign_of(value: Expr, source: Expr) -> Expr:
    """Gives `value`, a non-negative float, the sign of `source`."""
    return bitcast(bits_of(value) | (bits_of(source) & sign_bit(source)), value.type)


def truth(value: Expr) -> Expr:
    """Whether each lane is not zero. Floats are judged by their bits, as a GPU may flush subnormals."""
    return (bits_of(magnitude(value)) if value.type.kind == "f" else value).ne(0)


def as_number(value: Expr, dtype: str) -> Expr:
    """Converts a stored element to a type that supports arithmetic."""
    if dtype == "bool":
        return convert(truth(value), U8)
    return convert(value, F32) if dtype == "float16" else value


@dataclass(frozen=True)
class Where(Elementwise):
    copies_bits = True

    def moved_operands(self, count: int) -> range:
        return range(1, 3)

    def reference(self, *operands: Array) -> Array:
        condition, x, y = operands
        return np.where(condition, x, y)

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        condition, x, y = operands
        return select(truth(condition), x, y)
