"""The answers that a candidate must give."""

from collections.abc import Collection, Sequence

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.measure.inputs import float_summation, random_inputs, signs_input, whole_inputs
from tuner.measure.intervals import carried
from tuner.measure.worker import Answer, Check
from tuner.templates.evaluation import evaluate
from tuner.templates.operators.tolerances import Bounds
from tuner.templates.operators.workload import Workload


def checks_for(
    workload: Workload, given: Sequence[Array] | None, rng: np.random.Generator, constants: Collection[int] = ()
) -> list[Check]:
    """All that a candidate must pass. The first check's inputs are timed.

    The user's data comes first, with `constants` at those positions. It may be too bland to show a fault, so random
    data is checked too. A sum's worst-case bound would hide a lost term or lost precision, so on random data it gets
    a bound on its typical error, and it is also checked on data that it sums exactly.
    """
    kept = {position: given[position] for position in constants} if given else {}
    inputs = random_inputs(workload, rng, kept)
    checks = [] if given is None else [check_for(workload, given)]
    checks.append(check_for(workload, inputs, has_random_signs=signs_input(workload, kept) is not None))
    exact = _exact_check(workload, inputs, rng)
    return [*checks, exact] if exact else checks


def check_for(workload: Workload, inputs: Sequence[Array], has_random_signs: bool = False) -> Check:
    """From the NumPy reference. The anchor's tolerance is carried through whatever is fused after it."""
    inputs = [np.asarray(array, order="C") for array in inputs]
    values = evaluate(workload, inputs)
    if workload.anchor is None or all(node.op.copies_bits for node in workload.nodes):
        # Arithmetic may give any NaN for a NaN, so it is compared by value.
        expected = np.asarray(values[-1], order="C")
        return Check(
            inputs, [Answer(expected, None if all(node.op.copies_bits for node in workload.nodes) else expected)]
        )
    anchor, summation = workload.nodes[workload.anchor], float_summation(workload)
    operands = [values[operand] for operand in anchor.operands]
    with np.errstate(all="ignore"):
        bounds = summation.typical_bounds(operands) if summation and has_random_signs else anchor.op.bounds(*operands)
    return _within(workload, inputs, values, bounds)


def _exact_check(workload: Workload, others: Sequence[Array], rng: np.random.Generator) -> Check | None:
    """None if the anchor is no sum of floats, or if what is fused before it makes fractions even of ones."""
    if workload.anchor is None or not (summation := float_summation(workload)):
        return None
    for largest in (3, 1) if summation.terms <= 1 << 16 else (1,):
        inputs = whole_inputs(workload, rng, others, largest)
        values = evaluate(workload, inputs)
        if summation.is_exact([values[operand] for operand in workload.nodes[workload.anchor].operands]):
            return _within(workload, inputs, values, None)
    return None


def _within(workload: Workload, inputs: Sequence[Array], values: Sequence[Array], bounds: Bounds | None) -> Check:
    assert workload.anchor is not None
    with np.errstate(all="ignore"):
        low, high = carried(workload, values, bounds or (values[workload.anchor],) * 2)
    return Check(inputs, [Answer(np.asarray(low, order="C"), np.asarray(high, order="C"))])
