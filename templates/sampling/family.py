"""What the sampling schedules share: the taps around a point."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from operator import and_
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, floor, maximum, minimum, narrow, rint, round_to_int, select
from tuner.backends.ir.grammar import I32, I64, Expr, Index, Type, literal, type_of
from tuner.backends.runtime.plan import Shape
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.sampling.meaning import FARTHEST, TAPS, Border, Sample, weights_of
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.space import Knobs


class Taps(NamedTuple):
    """The pixels that a vector of points reads along one axis."""

    first: Expr  # in i32, and perhaps outside the image
    weights: list[Expr]
    length: Expr

    def is_inside(self, first: int, last: int) -> Expr:
        """Whether these taps are in the image."""
        return (self.first >= -first) & (self.first < self.length - last)

    def place(self, k: Builder, tap: int, border: Border) -> Expr:
        """The pixel that a tap reads. At a constant border it is any in the image."""
        at, length = k.let(self.first + tap), self.length
        if border in ("constant", "edge"):
            return k.let(minimum(maximum(at, 0), length - 1))
        if border == "reflect":  # mirrored about pixel 0
            period = k.let(maximum(2 * length - 2, 1))
            phase = k.let(select(at < 0, 0 - at, at) % period)
            return k.let(minimum(phase, period - phase))
        phase = k.let(select(at < 0, -1 - at, at) % (length if border == "wrap" else 2 * length))
        return k.let(
            select(at < 0, length - 1 - phase, phase) if border == "wrap" else minimum(phase, 2 * length - 1 - phase)
        )


def all_of(conditions: Sequence[Expr]) -> Expr:
    return reduce(and_, conditions)


class SamplingAlgorithm(AnchoredAlgorithm[Knobs]):
    takes_open_lengths = True

    @cached_property
    def channels(self) -> Any:
        return self.node.shape[1]

    @cached_property
    def lengths(self) -> Shape:
        """Those of the image's spatial axes."""
        return self.operands[0].shape[2:]

    @cached_property
    def points(self) -> Any:
        """The number of results for each channel of an image, or of a region."""
        return math.prod(self.node.shape[2:])

    @cached_property
    def real(self) -> Type:
        """The type of coordinates and sums."""
        return type_of(self.operands[-1].dtype)

    @cached_property
    def working(self) -> Type:
        """The type that pixels are combined in."""
        return self.element if isinstance(op := self.node.op, Sample) and op.mode == "nearest" else self.real

    def offset_type(self, binder: Binder, elements: Any) -> Type:
        """A type for offsets among so many elements. Vectors of 32 bits are twice as fast."""
        return I32 if binder.index_type == I32 or binder.assumes_at_most(elements, (1 << 31) - 1) else I64


class PointsAlgorithm(SamplingAlgorithm[Knobs]):
    @cached_property
    def op(self) -> Sample:
        assert isinstance(self.node.op, Sample)
        return self.node.op

    @cached_property
    def count(self) -> int:
        """The taps along each axis."""
        return TAPS[self.op.mode]

    def taps(self, k: Builder, groups: Sequence[Sequence[int]], at: Sequence[Index], lanes: int) -> list[Taps]:
        """For each spatial axis. `groups` and `at` place a vector in the coordinates."""
        found, mode = [], self.op.mode
        for operand, length in enumerate(self.lengths, 2):
            given = k.let(self.reader(operand, groups).read(k, at, lanes))
            x = k.let(select(given > FARTHEST, FARTHEST, select(given > -FARTHEST, given, -FARTHEST)))
            whole = k.let(rint(x) if mode == "nearest" else floor(x))
            weights = [] if mode == "nearest" else weights_of(mode, k.let(x - whole), k.let)
            found.append(Taps(k.let(convert(whole, I32) - int(mode == "cubic")), weights, literal(I32, length)))
        return found

    def rounded(self, k: Builder, value: Expr) -> Expr:
        """A sum, in the image's type."""
        return k.let(value if self.working == self.element else narrow(round_to_int(value), self.element))
