"""Reads neighbouring channels as one 32-bit word: two as int16, or four as bytes.

A dot product of two words then takes the place of a multiplication, and the schedules see a product of int32 with a
half or a quarter of the depth.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import or_

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, dot_pairs, dot_quads, minimum, select
from tuner.backends.ir.grammar import I16, I32, U32, Expr, Index, Type, splat
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.contraction.meaning import in_words
from tuner.templates.contraction.packing import Panels
from tuner.templates.fusion.accessor import Accessor, Spread
from tuner.templates.fusion.reads import Along, branches
from tuner.templates.scheduling.loops import ceil_div


def add_pairs(a: Expr, b: Expr, total: Expr) -> Expr:
    products = dot_pairs(*(bitcast(splat(x, total.type.lanes), I16) for x in (a, b)))
    return bitcast(bitcast(total, U32) + bitcast(products, U32), I32)


def add_quads(fields: Sequence[Type], are_small: bool, a: Expr, b: Expr, total: Expr) -> Expr:
    """`fields` are the types of the bytes in `a` and in `b`."""
    a, b = (bitcast(x, Type(field.kind, 32)) for x, field in zip((a, b), fields, strict=True))
    return dot_quads(a, b, total, are_small)


@dataclass(frozen=True)
class Words(Accessor):
    """An operand whose positions along the depth count words. The last word is filled up with zeros."""

    field: Type  # that of a channel in a word
    axis: int  # of the depth, counted from the end
    depth: Size  # in channels
    group_depth: Size  # each group starts a new word
    most_lanes: int  # that the device has in a vector

    @property
    def plain(self) -> None:
        return None

    def read(
        self, k: Builder, at: Sequence[Index], lanes: int = 1, *, spread: Spread | None = None, ahead: int = 0
    ) -> Expr:
        count, spread = 4 // self.field.itemsize, {-1: range(lanes)} if spread is None else spread
        by_fields = partial(self._by_fields, k, at, lanes, spread)
        is_along = lanes == 1 or spread == {self.axis: range(lanes)}
        if not is_along or lanes * count > self.most_lanes or self.stride(self.axis) != 1:
            return by_fields()
        first, end = self._channels(k, at[self.axis])

        def whole() -> Expr:
            place, wide = self._moved(at, first), lanes * count
            channels = Accessor.read(self, k, place, wide, spread={self.axis: range(wide)})
            return k.let(bitcast(convert(channels, self.field), I32))

        if self.group_depth % count == 0:
            return whole()
        return branches(k, I32.times(lanes), [(first + lanes * count <= end, whole)], by_fields)

    def _channels(self, k: Builder, word: Index) -> tuple[Expr, Index]:
        """A word's first channel, and the end of its group."""
        count = 4 // self.field.itemsize
        if self.group_depth == self.depth or self.group_depth % count == 0:
            return k.let(word * count), self.depth
        words = ceil_div(self.group_depth, count)
        start = k.let(word // words * self.group_depth)
        return k.let(start + word % words * count), start + self.group_depth

    def _moved(self, at: Sequence[Index], channel: Index) -> list[Index]:
        return [channel if axis == self.axis else each for axis, each in enumerate(at, -len(at))]

    def _by_fields(self, k: Builder, at: Sequence[Index], lanes: int, spread: Spread) -> Expr:
        count, fields = 4 // self.field.itemsize, []
        (first, end), steps = self._channels(k, at[self.axis]), [n * count for n in spread.get(self.axis, ())]
        others = {axis: each for axis, each in spread.items() if axis != self.axis}
        for number in range(count):
            if number == 0 or self.group_depth % count == 0:
                own = others | {self.axis: steps}
                value = Accessor.read(self, k, self._moved(at, first + number), lanes, spread=own)
            else:
                channel = k.index(Along(first + number, steps).exact(k))
                value = Accessor.read(self, k, self._moved(at, k.let(minimum(channel, end - 1))), lanes, spread=others)
                value = select(channel < end, value, 0)
            bits = convert(bitcast(convert(value, self.field), self.field.unsigned), U32)
            fields.append(bits << (number * self.field.bits))
        return k.let(bitcast(reduce(or_, fields), I32))


@dataclass(frozen=True)
class BytePairs(Accessor):
    """Packed weights that hold a pair of bytes in each element, and are widened as they are loaded."""

    field: Type

    def read(
        self, k: Builder, at: Sequence[Index], lanes: int = 1, *, spread: Spread | None = None, ahead: int = 0
    ) -> Expr:
        pairs = bitcast(super().read(k, at, lanes, spread=spread), self.field)
        return k.let(bitcast(convert(pairs, I16), I32))


@dataclass(frozen=True)
class WordPanels(Panels):
    """Panels in which each element holds `count` neighbouring channels, in the weights' own dtype."""

    count: int = 4

    @classmethod
    def of_words(cls, weights: Shape, groups: int, itemsize: int, count: int) -> "WordPanels":
        axis = int(len(weights) > 2)
        shape = (*weights[:axis], ceil_div(weights[axis], count), *weights[axis + 1 :])
        plain = Panels.of(shape, groups, f"int{8 * itemsize * count}")
        return cls(plain.shape, plain.dtype, count)

    def pack(self, weights: Array) -> Array:
        return super().pack(in_words(weights, self.count).view(self.dtype)[..., 0])
