"""Copies a block of a matrix to scratch, in vectors along whichever of its axes is contiguous."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum, zeros
from tuner.backends.ir.grammar import Buffer, Expr, Index, Type
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.lowering.transposes import transposed
from tuner.templates.scheduling.loops import power_below, repeat, round_up, vectors

Read = Callable[[Index, Index, int], Expr]
"""Takes a line, a position in it, and a number of lanes."""


class Part(NamedTuple):
    """A range of an axis. A length that is an integer saves the code for one that is shorter than a vector."""

    start: Index
    length: Index

    @property
    def stop(self) -> Index:
        return self.start + self.length


@dataclass(frozen=True)
class Staged:
    """Lines of scratch. Each is padded to whole vectors, with finite numbers if the matrix has only such."""

    k: Builder
    buffer: Buffer
    pitch: int
    lanes: int
    origin: Index = 0

    @classmethod
    def allocate(cls, k: Builder, element: Type, lines: int, length: int, lanes: int) -> Self:
        pitch = round_up(length, lanes)
        return cls(k, k.allocate("staged", element, lines * pitch), pitch, lanes)

    def from_line(self, line: Index) -> Self:
        return replace(self, origin=self.k.let(self.origin + line * self.pitch))

    def load(self, line: Index, at: Index, lanes: int = 1) -> Expr:
        return self.k.load(self.buffer, self.origin + line * self.pitch + at, lanes)

    def store(self, line: Index, at: Index, value: Expr) -> None:
        self.k.store(self.buffer, self.origin + line * self.pitch + at, value)

    def fill(self, source: Accessor, outer: Sequence[Index], lines: Part, along: Part, axis: int) -> None:
        """Lines run along this `axis` of the source, which is -1 or -2. The parts are of its other axis, and of it.

        `outer` is the place on the axes before those two.
        """
        other = -3 - axis
        is_across = source.stride(other) == 1 and source.stride(axis) != 1
        length = (lines if is_across else along).length
        lanes = min(self.lanes, power_below(length)) if isinstance(length, int) else self.lanes

        def read(line: Index, at: Index, lanes: int) -> Expr:
            place = [line, at] if axis == -1 else [at, line]
            return source.along(self.k, [*outer, *place], other if is_across else axis, lanes)

        with ExitStack() as branch:
            if lanes > 1 and not isinstance(length, int):
                with self.k.when(self.k.index(length) < lanes):
                    self._by_lines(read, lines, along, 1)
                branch.enter_context(self.k.otherwise())
            if is_across and lanes > 1:
                self._by_squares(read, lines, along, lanes, bool(source.plain))
            else:
                self._by_lines(read, lines, along, lanes)

    def _by_lines(self, read: Read, lines: Part, along: Part, lanes: int) -> None:
        k, length = self.k, along.length
        with k.loop("line", lines.start, lines.stop) as line:
            if self.lanes > 1 and not (isinstance(length, int) and length % self.lanes == 0):
                last = (length - 1) // self.lanes * self.lanes
                self.store(line - lines.start, last, zeros(self.buffer.type.times(self.lanes)))
            for at in vectors(k, 0, length, lanes):
                self.store(line - lines.start, at, read(line, along.start + at, lanes))

    def _by_squares(self, read: Read, lines: Part, along: Part, side: int, unrolled: bool) -> None:
        k = self.k
        square = k.allocate("square", self.buffer.type, side * side)
        with k.loop("first", 0, round_up(along.length, self.lanes), side) as first:
            for line in vectors(k, 0, lines.length, side):
                for n in repeat(k, "at", side, unrolled):
                    k.store(
                        square,
                        n * side,
                        read(lines.start + line, k.let(minimum(along.start + first + n, along.stop - 1)), side),
                    )
                for n, values in enumerate(transposed(k, [k.load(square, n * side, side) for n in range(side)])):
                    self.store(line + n, first, values)
