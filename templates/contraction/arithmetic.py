"""The steps of every sum of products."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tuner.backends.builder import Builder
from tuner.backends.expressions import bitcast, fma, select
from tuner.backends.ir import Expr, Var, unify
from tuner.templates.injective.elementwise import bits_of


def multiply_add(a: Expr, b: Expr, total: Expr, has_fma: bool) -> Expr:
    """Integers wrap."""
    if total.type.kind == "f":
        return fma(a, b, total) if has_fma else a * b + total
    x, y, z = map(bits_of, unify(a, b, total))
    return bitcast(x * y + z, total.type)


@contextmanager
def only_where(k: Builder, sums: Sequence[Sequence[Var]], counts: Sequence[Expr | None]) -> Iterator[None]:
    """What the block adds to a row of sums is undone unless that row counts. None is a row that always does."""
    saved = [
        (total, condition, k.let(total))
        for row, condition in zip(sums, counts, strict=True)
        if condition is not None
        for total in row
    ]
    yield
    for total, condition, before in saved:
        k.assign(total, select(condition, total, before))
