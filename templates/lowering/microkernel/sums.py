"""A tile of accumulators that stays in registers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, mad, select, zeros
from tuner.backends.ir.grammar import Buffer, Expr, Index, Operand, Type, Var, unify
from tuner.templates.lowering.folds import combined
from tuner.templates.operators.elementwise import bits_of
from tuner.templates.operators.functions import MultiplyAdd


def multiply_add(a: Expr, b: Operand, total: Operand) -> Expr:
    """Returns a * b + total. Integers wrap."""
    if a.type.kind == "f":
        return mad(a, b, total)
    x, y, z = map(bits_of, operands := unify(a, b, total))
    return bitcast(x * y + z, operands[-1].type)


@dataclass(frozen=True)
class Sums:
    k: Builder
    rows: tuple[tuple[Var, ...], ...]  # each has the same number of vectors
    step: MultiplyAdd = multiply_add  # takes an element of the left operand, a vector of the right one, and a total

    @classmethod
    def zeroed(cls, k: Builder, rows: int, vectors: int, accumulator: Type, step: MultiplyAdd = multiply_add) -> Self:
        """`accumulator` is the type of one vector."""
        totals = tuple(tuple(k.variable(zeros(accumulator), "sum") for _ in range(vectors)) for _ in range(rows))
        return cls(k, totals, step)

    def __iter__(self) -> Iterator[Var]:
        """Yields the accumulators in row-major order."""
        return (total for row in self.rows for total in row)

    @property
    def vectors(self) -> int:
        return len(self.rows[0])

    def add_products(self, left: Iterable[Expr], right: Sequence[Expr]) -> None:
        """Accumulates one outer product: a scalar for each row, times a vector for each column."""
        for row, scalar in zip(self.rows, left, strict=True):
            for total, vector in zip(row, right, strict=True):
                self.k.assign(total, self.step(scalar, vector, total))

    def store(self, buffer: Buffer, start: Index) -> None:
        for number, total in enumerate(self):
            self.k.store(buffer, start + number * total.type.lanes, total)

    def add_stored(self, buffer: Buffer, start: Index) -> None:
        """Adds the partial sums that `store` saved in the buffer."""
        for number, total in enumerate(self):
            lanes = total.type.lanes
            self.k.assign(total, combined("sum", total, self.k.load(buffer, start + number * lanes, lanes)))

    @contextmanager
    def only_where(self, conditions: Iterable[Expr | None]) -> Iterator[None]:
        """Undoes what the `with` block adds to each row whose condition is false. None counts as true."""
        saved = [
            (total, condition, self.k.let(total))
            for row, condition in zip(self.rows, conditions, strict=True)
            if condition is not None
            for total in row
        ]
        yield
        for total, condition, before in saved:
            self.k.assign(total, select(condition, total, before))
