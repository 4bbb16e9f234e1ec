"""Functions of sizes beyond arithmetic: comparisons, choices, broadcasting, scaling and substitution."""

import math
from collections.abc import Mapping
from fractions import Fraction
from typing import Any, Literal

from tuner.backends.ir.sizes.symbols import (
    Atom,
    Dim,
    Size,
    applied,
    content,
    decide,
    exact_quotient,
    in_order,
    is_nonnegative,
    least,
    same,
)


def upper_bound(a: Size, b: Size) -> Any:
    """`greatest` as one atom, which is compact but cancels nothing. It suits the counts in a schedule."""
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    if is_nonnegative(gap := a - b, 2):
        return a
    if is_nonnegative(-gap, 2):
        return b
    parts = (x.operands if isinstance(x, Atom) and x.kind == "max" else [x] for x in (a, b))
    return applied("max", *in_order({x for part in parts for x in part}))


def is_equal(a: Size, b: Size) -> Size:
    """1 where the two are equal, and 0 elsewhere."""
    if same(a, b) or decide(a - b) is False or decide(b - a) is False:
        return int(same(a, b))
    return applied("==", *in_order([a, b]))


def is_at_least(a: Size, b: Size) -> Size:
    """1 where `a >= b`, and 0 elsewhere."""
    return is_equal(least(a, b), b) if (answer := decide(a - b)) is None else int(answer)


def either(condition: Size, then: Size, otherwise: Size) -> Size:
    """`then` where the condition is not 0."""
    if isinstance(condition, int) or same(then, otherwise):
        return otherwise if same(condition, 0) else then
    return applied("if", condition, then, otherwise)


def broadcast_length(*lengths: Size) -> Size:
    """The length that these broadcast to, provided that they do."""
    parts = (x.operands if isinstance(x, Atom) and x.kind == "broadcast" else [x] for x in lengths)
    members = in_order({x for part in parts for x in part if not same(x, 1)})
    if never_one := [x for x in members if same(is_equal(x, 1), 0)]:
        return never_one[-1]
    # min(n, 512) is 1 only where n is.
    for x in members:
        if isinstance(x, Atom) and x.kind == "min" and isinstance(x.operands[1], int) and x.operands[1] > 1:
            members = [each for each in members if each is not x or x.operands[0] not in set(members)]
    return applied("broadcast", *members) if len(members) > 1 else members[0] if members else 1


def scaled(length: Size, factor: float, rounding: Literal["floor", "floor32", "round"]) -> Size:
    """`length * factor` in floats, rounded down, or to nearest with ties to even."""
    above, below = factor.as_integer_ratio()
    is_short = rounding == "floor" and above < 1 << 24 and not isinstance(length, int)
    is_exact = is_short or (below == 1 and rounding != "floor32")
    return length * above // below if is_exact else applied(rounding, length, above, below)


def in_lowest_terms(above: Size, below: Size) -> tuple[Any, Any]:
    """The fraction as two integers, if it is the same at every length; else as it is given. Over 0, it is 1."""
    if below == 0:
        return 1, 1
    quotient = exact_quotient(above * content(below), below)
    return Fraction(quotient, content(below)).as_integer_ratio() if isinstance(quotient, int) else (above, below)


def substituted(size: Size, values: Mapping[Any, Size]) -> Size:
    """The size, with these atoms replaced."""
    known: dict[Size, Size] = dict(values)

    def visit(x: Size) -> Size:
        if isinstance(x, int) or (isinstance(x, Dim) and x not in known):
            return x
        if x not in known and isinstance(x, Atom):
            operands: list[Any] = list(map(visit, x.operands))
            rebuild: Any = {"min": least, "==": is_equal, "if": either, "broadcast": broadcast_length}.get(x.kind)
            if x.kind == "//":
                known[x] = 0 if same(operands[1], 0) else operands[0] // operands[1]
            else:
                known[x] = rebuild(*operands) if rebuild else applied(x.kind, *operands)
        elif x not in known:
            known[x] = sum(math.prod(map(visit, monomial), start=n) for monomial, n in x.terms.items())
        return known[x]

    return visit(size)
