"""What the schedules share: keys that compare as the values do, and memory for one row."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, select
from tuner.backends.ir.grammar import I32, I64, U32, U64, Buffer, Const, Expr, Index, Type
from tuner.backends.ir.sizes.functions import is_at_least
from tuner.backends.ir.sizes.symbols import MAX_LENGTH, Size, is_nonnegative
from tuner.backends.runtime.plan import Slot
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.operators.elementwise import bits_of, sign_bit, truth
from tuner.templates.scheduling.space import Knobs
from tuner.templates.sort.meaning import Argsort


def key_type(dtype: str) -> Type:
    return U64 if np.dtype(dtype).itemsize == 8 else U32


def key_of(k: Builder, value: Expr, dtype: str, descending: bool = False) -> Expr:
    """An unsigned integer that has no more bits than the value, and sorts as it does. That of a float is never 0."""
    bits, sign = k.let(bits_of(value)), sign_bit(value)
    if dtype == "bool":
        bits = convert(truth(value), bits.type)
    elif value.type.kind == "i":
        bits = bits ^ sign
    elif value.type.kind == "f":
        size, infinity = k.let(bits & sign - 1), int(np.array(np.inf, dtype).view(bits.type.dtype))
        bits = select(size > infinity, 2 * sign - 1, select(bits.eq(size), size + sign, sign - size))
    return k.let(convert(bits ^ 2 * sign - 1 if descending else bits, key_type(dtype)), "key")


def highest(of: Type) -> Expr:
    return Const(of, int(np.iinfo(of.dtype).max))


def bit_length(n: Size) -> Any:
    """As Python's, and 0 below 0."""
    return sum(is_at_least(n, 1 << bit) for bit in range(MAX_LENGTH.bit_length()))


class Span(NamedTuple):
    """A part of a buffer."""

    buffer: Buffer
    start: Index = 0

    def load(self, k: Builder, at: Index, lanes: int = 1) -> Expr:
        return k.load(self.buffer, self.start + at, lanes)

    def store(self, k: Builder, at: Index, value: Expr) -> None:
        k.store(self.buffer, self.start + at, convert(value, self.buffer.type))


class OrderAlgorithm(AnchoredAlgorithm[Knobs]):
    takes_open_lengths = True

    @cached_property
    def length(self) -> Any:
        return self.operands[0].shape[-1]

    @cached_property
    def rows(self) -> Any:
        return math.prod(self.operands[0].shape[:-1])

    @cached_property
    def key(self) -> Type:
        return key_type(self.operands[0].dtype)

    @cached_property
    def place(self) -> Type:
        """The type that holds a position in a row."""
        return I32 if is_nonnegative((1 << 31) - 2 - self.length) else I64

    def own_memory(self, k: Builder, slots: list[Slot], of: Type, length: Size, item: Expr, items: Size) -> Span:
        """Memory for one of so many items. A work-item's own has a fixed size, so there it adds a slot to `slots`."""
        if not self.device.groups:
            return Span(k.allocate("held", of, length))
        slots.append(Slot(f"held{len(slots)}", (items, length), of.dtype.name))
        return Span(Buffer(slots[-1].name, of), k.let(item * length))


class SortAlgorithm(OrderAlgorithm[Knobs]):
    @cached_property
    def op(self) -> Argsort:
        assert isinstance(self.node.op, Argsort)
        return self.node.op

    @cached_property
    def _source(self) -> Accessor:
        last = len(self.node.shape) - 1
        return self.reader(0, [range(last), [last]])

    def keys(self, k: Builder, row: Index, at: Index, lanes: int = 1) -> Expr:
        """Keys that are to be put in rising order."""
        return key_of(k, self._source.read(k, [row, at], lanes), self.operands[0].dtype, self.op.descending)
