"""The answers that a candidate must give."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.measure.checks import Answer, Check
from tuner.measure.inputs import float_summation, needle_inputs, random_inputs, signs_input, whole_inputs
from tuner.measure.intervals import carried
from tuner.templates.evaluation import evaluate
from tuner.templates.operators.tolerances import Bounds
from tuner.templates.operators.workload import Workload
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.schedule import Schedule


class _Case(NamedTuple):
    """Test inputs, with the answers that the operator's own error bounds allow."""

    values: Sequence[Array]  # every node's value, the inputs first
    answers: Sequence[Answer]


class Checks:
    """The checks that a candidate must pass, by algorithm. The first check's inputs are also used for timing.

    The user's data comes first, if it is `given`. It may be too uniform to show a fault, so random data is checked too,
    with the program's `constants` in their positions. A sum's worst-case error bound would hide a lost term or lost
    precision, so on random data a bound on its typical error is used, and it is also checked on data that it sums
    exactly. A maximum or a minimum is also checked on data that has its extreme at the ends. An algorithm that has
    error bounds of its own gets those on all data. They are computed when it is first asked for.
    """

    def __init__(
        self,
        schedule: Schedule,
        given: Sequence[Array] | None,
        rng: np.random.Generator,
        constants: Mapping[int, Array] = {},
    ) -> None:
        workload, self._algorithms = schedule.workload, schedule.algorithms
        inputs = random_inputs(workload, rng, constants)
        self._cases = [] if given is None else [_case(workload, given)]
        self._cases.append(_case(workload, inputs, has_random_signs=signs_input(workload, constants) is not None))
        self._cases += filter(None, [_exact_case(workload, inputs, rng)])
        if needles := needle_inputs(workload, inputs):
            self._cases.append(_case(workload, needles))
        self.made: dict[str, list[Check]] = {}

    def __getitem__(self, algorithm: str) -> list[Check]:
        if algorithm not in self.made:
            self.made[algorithm] = [_check(self._algorithms[algorithm], case) for case in self._cases]
        return self.made[algorithm]

    @property
    def nbytes(self) -> int:
        checks = [check for own in self.made.values() for check in own]
        arrays = [x for check in checks for x in chain(check.inputs, *check.answers) if x is not None]
        arrays += [x for case in self._cases for x in case.values]
        return sum({id(array): array.nbytes for array in arrays}.values())


def check_for(algorithm: Algorithm[Any], inputs: Sequence[Array]) -> Check:
    """The check for these inputs, which are given as the user would pass them, with no weights packed."""
    return _check(algorithm, _case(algorithm.workload, inputs))


def _check(algorithm: Algorithm[Any], case: _Case) -> Check:
    workload, (values, answers) = algorithm.workload, case
    inputs = list(values[: len(workload.inputs)])
    for position, packing in algorithm.packings.items():
        inputs[position] = packing.pack(inputs[position])
    with np.errstate(all="ignore"):
        bounds = None if workload.anchor is None else algorithm.bounds(*_operands(workload, values))
    return Check(inputs, _answers(workload, values, bounds) if bounds else answers)


def _case(workload: Workload, inputs: Sequence[Array], has_random_signs: bool = False) -> _Case:
    """The answers for these inputs, from the NumPy reference."""
    values = evaluate(workload, [np.asarray(array, order="C") for array in inputs])
    copies_bits = all(node.op.copies_bits for node in workload.nodes)
    if workload.anchor is None or copies_bits:
        # Arithmetic may give any NaN for a NaN, so it is compared by value.
        results = (np.asarray(values[number], order="C") for number in workload.results)
        return _Case(values, [Answer(result, None if copies_bits else result) for result in results])
    op, summation, operands = workload.nodes[workload.anchor].op, float_summation(workload), _operands(workload, values)
    with np.errstate(all="ignore"):
        bounds = summation.typical_bounds(operands) if summation and has_random_signs else op.bounds(*operands)
    return _Case(values, _answers(workload, values, bounds))


def _exact_case(workload: Workload, others: Sequence[Array], rng: np.random.Generator) -> _Case | None:
    """A case whose float sums are exact. None if there is no such sum, or if even inputs of 1 make it inexact."""
    if not (summation := float_summation(workload)):
        return None
    attempts = [(3, True), (3, False)] if summation.terms <= 1 << 16 else [(1, True)]
    for largest, has_long in [*attempts, (1, False)]:
        values = evaluate(workload, whole_inputs(workload, rng, others, largest, has_long))
        if summation.is_exact(_operands(workload, values)):
            return _Case(values, _answers(workload, values, None))
    return None


def _operands(workload: Workload, values: Sequence[Array]) -> list[Array]:
    assert workload.anchor is not None
    return [values[operand] for operand in workload.nodes[workload.anchor].operands]


def _answers(workload: Workload, values: Sequence[Array], bounds: Bounds | None) -> list[Answer]:
    """The anchor's error bounds, propagated through its epilogue. Without `bounds`, the anchor must be exact."""
    assert workload.anchor is not None
    with np.errstate(all="ignore"):
        ranges = carried(workload, values, bounds or (values[workload.anchor],) * 2)
    return [Answer(np.asarray(low, order="C"), np.asarray(high, order="C")) for low, high in ranges]
