"""The one step of every sum of products."""

from tuner.backends.expressions import bitcast, fma
from tuner.backends.ir import Expr, unify
from tuner.templates.injective.elementwise import bits_of


def multiply_add(a: Expr, b: Expr, total: Expr, has_fma: bool) -> Expr:
    """Integers wrap."""
    if total.type.kind == "f":
        return fma(a, b, total) if has_fma else a * b + total
    x, y, z = map(bits_of, unify(a, b, total))
    return bitcast(x * y + z, total.type)
