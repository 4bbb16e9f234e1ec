"""Turns a strided position into vector code: a contiguous load, a broadcast, loads and a shuffle, or a gather."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, known_factor, lane_values, shuffle, zeros
from tuner.backends.ir.grammar import I64, Buffer, Expr, Index, Type, literal
from tuner.backends.ir.sizes.symbols import Size, content
from tuner.backends.runtime.plan import Shape
from tuner.templates.fusion.formula import Formula
from tuner.templates.operators.affine import Linear
from tuner.templates.scheduling.loops import power_below

SMALL = 4
"""A stride or an extent up to this is handled by shuffling whole vectors."""


class Along(NamedTuple):
    """Where the lanes of a vector lie on one axis."""

    position: Index  # a vector, if they are known only at run time
    steps: Sequence[int] = ()  # each lane's offset from the position; empty if all are zero

    def exact(self, k: Builder) -> Index:
        return k.let(lane_values(k.index_type, self.steps) + self.position) if any(self.steps) else self.position


class Run(NamedTuple):
    """A part of an axis with a constant stride."""

    extent: Size | None  # None for the outermost, which never wraps
    stride: Size


def is_vector(value: Index) -> bool:
    return isinstance(value, Expr) and value.type.lanes > 1


def branches(k: Builder, of: Type, cases: Sequence[tuple[Expr, Callable[[], Expr]]], last: Callable[[], Expr]) -> Expr:
    """The value of the first case whose condition holds. The others are not evaluated."""
    if not cases:
        return last()
    result = k.variable(zeros(of), "chosen")
    with k.when(cases[0][0]):
        k.assign(result, cases[0][1]())
    with k.otherwise():
        k.assign(result, branches(k, of, cases[1:], last))
    return result


@dataclass(frozen=True)
class Read:
    buffer: Buffer | None  # without one, the value is the position itself
    offset: Index
    axes: tuple[tuple[Run, ...], ...]  # each axis's runs, innermost first

    @classmethod
    def bind(cls, buffer: Buffer | None, at: Linear, formula: Formula, groups: Sequence[Sequence[int]]) -> "Read":
        """A read with one axis for each group of the formula's axes. Any grouping is valid."""
        axes = []
        for group in groups:
            runs: list[tuple[Size, Size]] = []
            for loop in reversed(formula.loops_of(group)):
                if runs and at.strides[loop] == runs[-1][0] * runs[-1][1]:
                    runs[-1] = (runs[-1][0] * formula.loops[loop], runs[-1][1])
                elif formula.loops[loop] != 1:
                    runs.append((formula.loops[loop], at.strides[loop]))
            bound = [Run(extent, stride) for extent, stride in runs[:-1]]
            outermost = runs[-1][1] if runs else 0
            axes.append((*bound, Run(None, outermost)) if bound or outermost != 0 else ())
        return cls(buffer, at.offset, tuple(axes))

    @property
    def type(self) -> Type:
        return self.buffer.type if self.buffer else I64

    def stride(self, axis: int) -> Size:
        """The stride of an axis's innermost run."""
        return self.axes[axis][0].stride if self.axes[axis] else 0

    def position(self, at: Sequence[Index]) -> Index:
        total = self.offset
        for position, runs in zip(at, self.axes, strict=True):
            for extent, stride in runs:
                total += (position if extent is None else position % extent) * stride
                position = position if extent is None else position // extent
        return total

    def locate(self, k: Builder, where: Sequence[Along], lanes: int) -> Along:
        """The lanes' flat positions, as a base plus constant per-lane offsets where those are known at compile time."""
        at, steps = [], [0] * lanes
        for along, runs in zip(where, self.axes, strict=True):
            if len(runs) == 1 and isinstance(stride := runs[0].stride, int) and along.steps:
                steps = [step + own * stride for step, own in zip(steps, along.steps, strict=True)]
                along = Along(along.position)
            at.append(along.exact(k) if runs else 0)
        return Along(self.position(at), steps)

    def load(self, k: Builder, where: Sequence[Along], lanes: int, ahead: int = 0) -> Expr:
        """Loads a scalar if all lanes read the same element, else a vector."""
        used = [axis for axis, runs in enumerate(self.axes) if runs]
        if self.buffer is None or any(is_vector(where[axis].position) for axis in used):
            return self._gather(k, where, lanes)
        spread = [axis for axis in used if any(where[axis].steps)]
        for axis in spread:
            if len(self.axes[axis]) > 1:
                return self._across_runs(k, where, lanes, ahead, axis)

        # Lanes whose distance is known at compile time share a base address.
        dynamic = [axis for axis in spread if not isinstance(self.axes[axis][0].stride, int)]
        base, steps = self.locate(k, [Along(a.position) if n in dynamic else a for n, a in enumerate(where)], lanes)
        places = [(tuple(where[axis].steps[lane] for axis in dynamic), step) for lane, step in enumerate(steps)]
        spans = list(_dense_spans(places, lanes))
        width = min(lanes, *(power_below(len(span)) for _, span in spans))
        if width == 1 and len(set(places)) == lanes > 1:
            return self._gather(k, where, lanes)
        base, pieces, picks = k.let(base), list[Expr](), dict[tuple[Shape, int], int]()
        for key, span in spans:
            origin = sum((n * self.axes[axis][0].stride for n, axis in zip(key, dynamic, strict=True)), base)
            for line in span[:: 64 // self.type.itemsize] if ahead and len(span) > 1 else ():
                k.prefetch(self.buffer, origin + (line + ahead // self.type.itemsize))
            for start in span[::width]:
                # The last load overlaps the previous one, so nothing outside the span is touched.
                start = min(start, span.stop - width)
                picks |= {(key, start + lane): len(pieces) * width + lane for lane in range(width)}
                pieces.append(k.load(self.buffer, origin + start, width))
        return pieces[0] if len(picks) == 1 else shuffle(pieces, (picks[place] for place in places))

    def _gather(self, k: Builder, where: Sequence[Along], lanes: int) -> Expr:
        position = self.locate(k, where, lanes).exact(k)
        if self.buffer:
            return k.load(self.buffer, position)
        return convert(position, I64) if isinstance(position, Expr) else literal(I64, position)

    def _across_runs(self, k: Builder, where: Sequence[Along], lanes: int, ahead: int, axis: int) -> Expr:
        """Treats the innermost run of an axis as an axis of its own."""
        (extent, stride), *outer = self.axes[axis]
        assert extent is not None
        position, steps = where[axis]
        split = replace(self, axes=(*self.axes[:axis], tuple(outer), (Run(None, stride),), *self.axes[axis + 1 :]))
        run_index, phase = k.let(position // extent), k.let(position % extent)

        def load(*two: Along) -> Expr:
            return split.load(k, [*where[:axis], *two, *where[axis + 1 :]], lanes, ahead)

        def in_phase(first: int, period: int) -> Expr:
            return load(
                Along(run_index, [(first + step) // period for step in steps]),
                Along(0, [(first + step) % period for step in steps]),
            )

        if isinstance(extent, int) and extent <= SMALL:  # as in a row of RGB pixels
            cases = [(phase.eq(first), partial(in_phase, first, extent)) for first in range(1, extent)]
            return branches(k, self.type.times(lanes), cases, partial(in_phase, 0, extent))
        load_in_run = partial(load, Along(run_index), Along(phase, steps))
        if min(steps) >= 0 and max(steps) < math.gcd(known_factor(position, {}), content(extent)):
            return load_in_run()
        in_one_run = (phase + min(steps) >= 0) & (phase + max(steps) < extent)
        return branches(k, self.type.times(lanes), [(in_one_run, load_in_run)], partial(self._gather, k, where, lanes))


def _dense_spans(places: Sequence[tuple[tuple[int, ...], int]], lanes: int) -> Iterator[tuple[tuple[int, ...], range]]:
    """Covers each base's offsets with spans of memory that are dense enough to load whole."""
    by_base = defaultdict(list)
    for key, step in sorted(set(places)):
        by_base[key].append(step)
    for key, steps in by_base.items():
        start = steps[0]
        for step, following in pairwise(steps) if steps[-1] - start >= SMALL * lanes else ():
            if following - step > SMALL:
                yield key, range(start, step + 1)
                start = following
        yield key, range(start, steps[-1] + 1)
