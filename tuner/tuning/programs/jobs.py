"""A lowered program's kernels at its typical lengths, and the data that they read."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Array
from tuner.compiled.arguments import checked_argument
from tuner.errors import ArgumentError
from tuner.graph.spec import Spec
from tuner.measure.inputs import index_limits, random_array
from tuner.passes.program import Flow, Program
from tuner.templates.evaluation import evaluate, reference_seconds
from tuner.tuning.terms import Job

_MOST_SECONDS = 0.3
"""For NumPy to compute a kernel's inputs from the user's data. A kernel that is deeper than that gets random data."""


def require_typical_lengths(program: Program) -> None:
    if program.open_axes and not all(is_valid for _, is_valid in program.typical):
        lengths = next(lengths for lengths, is_valid in program.typical if not is_valid)
        error = next(check for check in program.checks if lengths[check.margin] < 0).error(lengths)
        raise ArgumentError(
            f"there are no lengths to tune at; give each Dim a typical length that the program takes ({error})"
        )


class Sample:
    """A program at one set of typical lengths."""

    def __init__(self, program: Program, lengths: Lengths, inputs: Sequence[Any], name: str | None) -> None:
        self.program, self.lengths, self._inputs, self._name = program, lengths, inputs, name
        self._workloads = [step.workload.at(lengths) for step in program.steps]
        self._writers = {value: number for number, step in enumerate(program.steps) for value in step.writes}

    @cached_property
    def jobs(self) -> list[Job | None]:
        """One for each step. It is None where there is nothing to tune at these lengths."""
        program, jobs = self.program, list[Job | None]()
        weights = sum(array.nbytes for array in program.constants.values()) if len(program.steps) > 1 else None
        for number, (step, workload) in enumerate(zip(program.steps, self._workloads, strict=True)):
            constants = {
                n: program.constants[value] for n, value in enumerate(step.reads) if value in program.constants
            }
            job = Job(workload, self._name, partial(self._read_by, number), constants, step.nodes, weights)
            is_tunable = 0 not in workload.output.shape and any(workload == each for _, each in program.tunable(step))
            jobs.append(job if is_tunable else None)
        return jobs

    def arguments(self, rng: np.random.Generator) -> list[Array]:
        """The user's arrays, or random ones where only a `Spec` is known."""
        program, limits, arrays = self.program, dict[int, int](), []
        for workload, (_, reads, writes, *_) in zip(self._workloads[::-1], program.steps[::-1], strict=True):
            for position, limit in index_limits(workload, [limits.get(value) for value in writes]).items():
                limits[reads[position]] = min(limit, limits.get(reads[position], limit))
        for number, (spec, name) in enumerate(zip(program.arguments, program.names, strict=True)):
            spec = Spec(self.lengths.of(spec.shape), spec.dtype)
            (shape, dtype), given = spec.storage_layout(), self._inputs[number] if self._inputs else spec
            if isinstance(given, Spec):
                arrays.append(random_array(shape, dtype, rng, limits.get(number)))
            else:
                arrays.append(np.asarray(checked_argument(given, spec, name), dtype, "C"))
        return arrays

    @cached_property
    def _known_steps(self) -> int:
        """The data decides a count, a loop and a branch, so the steps from the first of them on get random data."""
        steps, order = self.program.steps, self.program.order
        counts = {step.workload.count for step in steps}
        uncounted = next((n for n, step in enumerate(steps) if counts & {*step.workload.dims}), len(steps))
        return min([uncounted, *(n for n, each in enumerate(order) if isinstance(each, Flow))])

    def _read_by(self, step: int, rng: np.random.Generator) -> list[Array] | None:
        """A step's inputs when the program runs. None if they would be no different from random ones, or cost much."""
        steps, needed, waiting, seconds = self.program.steps, set[int](), list(self.program.steps[step].reads), 0.0
        if step >= self._known_steps:
            return None
        while waiting and seconds <= _MOST_SECONDS:
            if (number := self._writers.get(waiting.pop())) is not None and number not in needed:
                needed.add(number)
                waiting += steps[number].reads
                seconds += reference_seconds(self._workloads[number])
        is_random = not (needed or self.program.constants) and all(isinstance(x, Spec) for x in self._inputs)
        if is_random or seconds > _MOST_SECONDS:
            return None
        values = {**dict(enumerate(self.arguments(rng))), **self.program.constants}
        for number in sorted(needed):
            found = evaluate(workload := self._workloads[number], [values[value] for value in steps[number].reads])
            values |= {value: found[node] for value, node in zip(steps[number].writes, workload.results, strict=True)}
        return [values[value] for value in steps[step].reads]
