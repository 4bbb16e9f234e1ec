"""The combining step of reductions. A state is the running value and, for argmax and argmin, its index."""

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, maximum, minimum, select, shuffle
from tuner.backends.ir.grammar import Const, Expr, Type
from tuner.templates.operators.elementwise import bits_of
from tuner.templates.operators.identities import neutral

State = tuple[Expr, ...]


def identity_element(kind: str, of: Type) -> Expr:
    return Const(of, neutral(kind, of.dtype))


def combined(kind: str, a: Expr, b: Expr) -> Expr:
    """Combines two values by sum, prod, max or min. Integers wrap, and NaN propagates."""
    if kind == "sum":
        return a + b if a.type.kind == "f" else bitcast(bits_of(a) + bits_of(b), a.type)
    if kind == "prod":
        return a * b if a.type.kind == "f" else bitcast(bits_of(a) * bits_of(b), a.type)
    if a.type.kind == "f":
        return select(_beats(kind, a, b) | a.ne(a), a, b)
    result = (maximum if kind == "max" else minimum)(a, b)
    assert isinstance(result, Expr)
    return result


def merged(k: Builder, kind: str, a: State, b: State, in_order: bool = False) -> State:
    """Merges two states. `in_order` promises that `b` comes after `a`, so ties need no index comparison."""
    if len(a) == 1:
        return (k.let(combined(kind, a[0], b[0])),)
    (x, i), (y, j) = a, b
    better, equal = _beats(kind, y, x), x.eq(y)
    if x.type.kind == "f":
        better, equal = better | (y.ne(y) & x.eq(x)), equal | (x.ne(x) & y.ne(y))
    wins = k.let(better if in_order else better | (equal & (j < i)))
    return k.let(select(wins, y, x)), k.let(select(wins, j, i))


def across_lanes(k: Builder, kind: str, state: State) -> State:
    """Merges the lanes of a state, by a tree reduction."""
    while half := state[0].type.lanes // 2:
        low, high = (tuple(k.let(shuffle([x], range(n, n + half))) for x in state) for n in (0, half))
        state = merged(k, kind, low, high)
    return state


def _beats(kind: str, a: Expr, b: Expr) -> Expr:
    return a > b if kind.endswith("max") else a < b
