"""How one pass multiplies its taps, adds them up and rounds the sum."""

from collections.abc import Sequence
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, dot_pairs, mad, narrow, round_to_int, select, zeros
from tuner.backends.ir.grammar import F32, I16, I32, Buffer, Const, Expr, Type, Var
from tuner.templates.operators.cast import cast_number

WEIGHT_BITS = 14
LIMB_BITS = 11
"""A weight that needs more than 16 bits is split into two limbs. The lower one has this many bits."""


@dataclass(frozen=True)
class Arithmetic:
    """The arithmetic of one pass. This base class is for nearest mode, which copies a single tap."""

    operand: Type  # what taps are converted to
    result: Type

    @property
    def step(self) -> int:
        """How many taps one multiplication takes, in neighbouring lanes."""
        return 1

    @property
    def limbs(self) -> int:
        """How many numbers make up a weight."""
        return 0

    def prepare(self, value: Expr) -> Expr:
        small = value.type.scalar != self.operand and value.type.bits < 32
        if small and self.operand.kind == "f":
            value = convert(value, F32 if value.type.kind == "f" else I32)
        return convert(value, self.operand)

    def begin(self, k: Builder, lanes: int) -> list[Var]:
        return [k.variable(zeros(self.operand.times(lanes)), "copy")]

    def add(self, k: Builder, sums: Sequence[Var], taps: Expr, weights: Sequence[Expr]) -> None:
        k.assign(sums[0], taps)

    def total(self, sums: Sequence[Var]) -> Expr:
        return sums[0]

    def finish(self, k: Builder, total: Expr) -> Expr:
        return total


@dataclass(frozen=True)
class Floating(Arithmetic):
    guarded: bool  # some weight is zero, and its tap may be NaN or infinite
    as_pillow: bool = False  # taps are added in order and unfused, and ties round away from zero

    @property
    def limbs(self) -> int:
        return 1

    def begin(self, k: Builder, lanes: int) -> list[Var]:
        # Adding -0.0 changes nothing, so compilers drop that addition.
        return [k.variable(Const(self.operand.times(lanes), -0.0), "sum")]

    def add(self, k: Builder, sums: Sequence[Var], taps: Expr, weights: Sequence[Expr]) -> None:
        (weight,), (total,) = weights, sums
        if self.guarded:
            taps = select(weight.ne(0), taps, 0.0)
        k.assign(total, taps * weight + total if self.as_pillow else mad(taps, weight, total))

    def finish(self, k: Builder, total: Expr) -> Expr:
        total = k.let(total)
        if self.result.kind == "f":
            return cast_number(k, total, self.result)
        if self.as_pillow:
            return cast_number(k, k.let(select(total < 0.0, total - 0.5, total + 0.5)), self.result)
        if self.result == I32:
            low, high = -(2.0**31), 2.0**31 - 1
            total = select(total > low, select(total < high, total, high), low)
        return narrow(round_to_int(total), self.result)


@dataclass(frozen=True)
class Fixed(Arithmetic):
    """Integer weights. With i16 operands, taps are multiplied in pairs."""

    shift: int | Buffer  # fractional bits that are shifted out of the result, or a table that holds their number
    split: bool
    halves_to_even: bool

    @property
    def step(self) -> int:
        return 2 if self.operand == I16 else 1

    @property
    def limbs(self) -> int:
        return 1 + self.split

    def begin(self, k: Builder, lanes: int) -> list[Var]:
        return [k.variable(zeros(I32.times(lanes)), "sum") for _ in range(self.limbs)]

    def add(self, k: Builder, sums: Sequence[Var], taps: Expr, weights: Sequence[Expr]) -> None:
        taps = k.let(taps)
        for total, weight in zip(sums, weights, strict=True):
            k.assign(total, total + (dot_pairs(taps, weight) if self.step == 2 else taps * weight))

    def total(self, sums: Sequence[Var]) -> Expr:
        return sums[0] + (sums[1] << LIMB_BITS) if self.split else sums[0]

    def finish(self, k: Builder, total: Expr) -> Expr:
        if self.halves_to_even:
            assert isinstance(self.shift, int)
            return narrow(round_to_int(convert(total, F32) * 2.0**-self.shift), self.result)
        shift = self.shift if isinstance(self.shift, int) else k.load(self.shift, 0)
        return narrow((total + (1 << shift - 1)) >> shift, self.result)
