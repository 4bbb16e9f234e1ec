"""Reads vectors of a formula's value. A schedule that reads and writes through accessors is fused for free."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tuner.backends.builder import Builder
from tuner.backends.expressions import lane_values, shuffle, zeros
from tuner.backends.ir import Buffer, Expr, Index, Type, splat, type_of
from tuner.templates.formula import Applied, Formula, Strided
from tuner.templates.injective.elementwise import Where, truth
from tuner.templates.loops import power_below
from tuner.templates.schedule import Binder

Spread = Mapping[int, Sequence[int]]
"""For each axis that a vector lies along, counted from the end, how far each lane is from the position."""

_SHUFFLED_STRIDE = 4
"""Lanes up to this far apart are loaded together and shuffled. Beyond it they are gathered."""


class Run(NamedTuple):
    """A part of an axis along which memory is evenly spaced."""

    extent: Index | None  # None for the outermost, which never wraps
    stride: Index


@dataclass(frozen=True)
class Read:
    buffer: Buffer
    offset: Index
    axes: tuple[tuple[Run, ...], ...]  # each one's runs, innermost first

    def load(self, k: Builder, at: Sequence[Index], lanes: int, spread: Spread, ahead: int) -> Expr:
        """A scalar if all lanes read one element, else a vector."""
        base, offsets = self.offset, [0] * lanes
        for axis, (position, runs) in enumerate(zip(at, self.axes, strict=True), -len(at)):
            if runs and axis in spread:
                stride = runs[0].stride
                if len(runs) == 1 and isinstance(stride, int):
                    offsets = [offset + step * stride for offset, step in zip(offsets, spread[axis], strict=True)]
                else:
                    position = k.let(lane_values(k.index_type, spread[axis]) + position)
            for extent, stride in runs:
                base += (position if extent is None else position % extent) * stride
                position = position if extent is None else position // extent

        low, span = min(offsets), max(offsets) - min(offsets) + 1
        if k.index(base).type.lanes > 1 or span > _SHUFFLED_STRIDE * lanes:
            return k.load(self.buffer, lane_values(k.index_type, offsets) + base)
        base = k.let(base + low)
        if ahead and span > 1:
            for line in range(0, span, 64 // self.buffer.type.itemsize):
                k.prefetch(self.buffer, base + (line + ahead // self.buffer.type.itemsize))
        # The last piece overlaps the one before, so nothing outside the span is touched.
        width = min(power_below(span), lanes)
        starts = [min(start, span - width) for start in range(0, span, width)]
        pieces = [k.load(self.buffer, base + start, width) for start in starts]
        if span == 1:
            return pieces[0]
        which = [(offset - low) // width for offset in offsets]
        return shuffle(pieces, (p * width + offset - low - starts[p] for p, offset in zip(which, offsets, strict=True)))


def _bind(term: Strided, loops: Sequence[int], groups: Sequence[Sequence[int]], binder: Binder) -> Read:
    axes = []
    for group in groups:
        runs: list[tuple[int, int]] = []
        for axis in reversed(group):
            if runs and term.strides[axis] == runs[-1][0] * runs[-1][1]:
                runs[-1] = (runs[-1][0] * loops[axis], runs[-1][1])
            elif loops[axis] != 1:
                runs.append((loops[axis], term.strides[axis]))
        axes.append(
            tuple(
                Run(
                    binder.size(extent) if number < len(runs) else None,
                    stride if abs(stride) <= _SHUFFLED_STRIDE else binder.size(stride),
                )
                for number, (extent, stride) in enumerate(runs, 1)
                if stride or len(runs) > 1
            )
        )
    return Read(term.buffer, term.offset and binder.size(term.offset), tuple(axes))


@dataclass(frozen=True)
class Accessor:
    terms: tuple[Read | Applied | None, ...]  # None is the anchor's value

    @classmethod
    def bind(cls, formula: Formula, groups: Sequence[Sequence[int]], binder: Binder) -> "Accessor":
        """An accessor with one axis for each group of the formula's loops. Any grouping is right."""
        return cls(
            tuple(
                _bind(term, formula.loops, groups, binder)
                if isinstance(term, Strided)
                else term
                if isinstance(term, Applied)
                else None
                for term in formula.terms
            )
        )

    def read(
        self,
        k: Builder,
        at: Sequence[Index],
        lanes: int,
        *,
        anchor: Expr | None = None,
        spread: Spread | None = None,
        ahead: int = 0,
    ) -> Expr:
        """`lanes` neighbours along the last axis, unless `spread` or a vector in `at` says where they are.

        `ahead` prefetches that many bytes further on.
        """
        if spread is None:
            spread = {} if any(k.index(i).type.lanes > 1 for i in at) else {-1: range(lanes)}

        def value(number: int, known: dict[int, Expr]) -> Expr:
            if number not in known:
                match self.terms[number]:
                    case Read() as term:
                        known[number] = term.load(k, at, lanes, spread, ahead)
                    case Applied(Where(), (test, x, y), dtype) if lanes > 1 and value(test, known).type.lanes == 1:
                        known[number] = branch(known[test], x, y, type_of(dtype), known)
                    case Applied(op, operands, dtype):
                        known[number] = k.let(op.compute(k, dtype, *(value(i, known) for i in operands)))
                    case None:
                        assert anchor is not None
                        known[number] = anchor
            return known[number]

        def branch(condition: Expr, x: int, y: int, element: Type, known: dict[int, Expr]) -> Expr:
            """With one condition for all lanes, the side that is not chosen is never loaded."""
            result = k.variable(zeros(element.times(lanes)), "chosen")
            with k.when(truth(condition)):
                k.assign(result, value(x, dict(known)))
            with k.otherwise():
                k.assign(result, value(y, dict(known)))
            return result

        return splat(value(len(self.terms) - 1, {}), lanes)
