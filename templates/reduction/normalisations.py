"""Normalisations in the IR."""

from tuner.backends.ir.expressions import convert, select, sqrt
from tuner.backends.ir.grammar import Expr
from tuner.templates.operators import functions
from tuner.templates.reduction.meaning import Normalise
from tuner.templates.reduction.sweep import Sweep, Values, VectorPosition


def normalised(op: Normalise, sweep: Sweep, x: Values) -> Values:
    """Emits the reductions of `x` that the operator needs, and returns a function that computes the result."""
    k, count = sweep.k, float(sweep.length) if isinstance(sweep.length, int) else sweep.length
    if op.kind == "standardise":
        mean = [k.let(total / count) for total in sweep.fold("sum", x)]
        squares = sweep.fold("sum", lambda at: (centred := k.let(x(at) - mean[at.copy])) * centred)
        scale = [k.let(1.0 / sqrt(total / count + op.epsilon)) for total in squares]
        return lambda at: (x(at) - mean[at.copy]) * scale[at.copy]
    largest = sweep.fold("max", x)

    def shifted(at: VectorPosition) -> Expr:
        return k.let(x(at) - largest[at.copy])

    if op.kind == "softmax":
        powers = sweep.keep(lambda at: functions.scaled_exp(k, shifted(at)))
        scale = [k.let(1.0 / total) for total in sweep.fold("sum", powers)]
        return lambda at: powers(at) * scale[at.copy]
    # The largest element's 1 is kept out of the sum, where it would swamp the digits of the small ones.
    ties = sweep.fold("sum", lambda at: convert(shifted(at).eq(0.0), sweep.element))
    small = sweep.fold("sum", lambda at: select((gap := shifted(at)).eq(0.0), 0.0, functions.exp(k, gap)))
    sums = list(zip(small, ties, strict=True))
    shifts = {pair: k.let(functions.log1p(k, k.let(pair[0] + (pair[1] - 1.0)))) for pair in dict.fromkeys(sums)}
    return lambda at: shifted(at) - shifts[sums[at.copy]]
