"""Runs a program's kernels in order, on arrays that have been checked."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tuner.backends.device import Array
from tuner.backends.linker import Part, link
from tuner.backends.outputs import allocator
from tuner.backends.plan import OPEN
from tuner.backends.runner import Runner
from tuner.errors import ArgumentError
from tuner.graph.program import Program
from tuner.graph.spec import number_as
from tuner.kernel import Kernel, fitted

Later = Callable[[Sequence[Array]], "Pipeline"]
"""Gives the rest of a program, for the arrays that it reads."""


class Pipeline:
    """The kernels are linked into one plan, so a run is one native call, and nothing between them leaves the device.

    Only an argwhere, whose result must be sized before it is written, runs apart.
    """

    def __init__(self, program: Program, kernels: Sequence[Kernel], later: Later | None) -> None:
        self.program, self._later = program, later
        pairs = list(zip(program.steps, kernels, strict=True))
        self._counted = [(step, kernel) for step, kernel in pairs if OPEN in step.workload.output.shape]
        sized = [(step, kernel) for step, kernel in pairs if OPEN not in step.workload.output.shape]
        kept = {*dict(program.results), *(n for step, _ in self._counted for n in step.reads)}
        kept.update(program.rest.reads if program.rest else ())
        self.inputs = tuple(sorted({n for step, _ in sized for n in step.reads if n < len(program.arguments)}))
        self.outputs = tuple(step.writes for step, _ in sized if step.writes in kept)
        self._alone = sized[0] if len(sized) == 1 else None
        self.runner: Runner | None = None
        if self._alone and self._alone[0].reads == self.inputs:
            self.runner = self._alone[1].runner
        elif sized:
            parts = [Part(kernel.plan, step.reads, step.writes) for step, kernel in sized]
            self.runner = Runner(kernels[0].backend, link(parts, self.inputs, self.outputs, program.constants))
        slots = self.runner.plan.written[-len(self.outputs) :] if self.runner else ()
        self._written = [(slot, allocator(slot.shape, slot.dtype)) for slot in slots]
        for _, kernel in self._counted:
            kernel.runner  # noqa: B018 - built now, so that the first call is as fast as the rest
        self._may_fail = any(kernel.plan.checks_indices for kernel in kernels)

    def run(self, arguments: Sequence[Array], offered: Mapping[int, Array]) -> dict[int, Array]:
        """The program's values by number, with its results among them.

        A result is written straight into the array that is offered for it, if that fits and nothing can fail later.
        """
        program = self.program
        for position, dtype in program.narrowed:
            number_as(int(arguments[position]), dtype, program.names[position])
        for position, value in program.pinned.items():
            if not np.array_equal(arguments[position], value, equal_nan=True):
                raise ArgumentError(
                    f"{program.names[position]} sets a shape, and was {value.tolist()!r:.60} when the model was "
                    "compiled; pass that again, or compile for the new value"
                )
        values = {**dict(enumerate(arguments)), **program.constants}
        if self.runner:
            usable = {} if self._may_fail or self._later else offered
            for number, (slot, allocate) in zip(self.outputs, self._written, strict=True):
                values[number] = usable[number].view(slot.dtype) if slot.fits(usable.get(number)) else allocate()
            if self._alone and self._alone[1].takes_crop([values[n] for n in self._alone[0].reads]):
                self._alone[1]([values[n] for n in self._alone[0].reads], values[self.outputs[0]])
            else:
                inputs = [fitted(values[n], slot) for n, slot in zip(self.inputs, self.runner.plan.inputs, strict=True)]
                self.runner.fill(inputs, [values[number] for number in self.outputs])
        for step, kernel in self._counted:
            values[step.writes] = kernel([values[number] for number in step.reads])
        if self._later and program.rest:
            reads = [values[number] for number in program.rest.reads]
            rest = self._later(reads)
            theirs = dict(zip(program.rest.writes, dict(rest.program.results), strict=True))
            done = rest.run(reads, {theirs[number]: array for number, array in offered.items() if number in theirs})
            values |= {number: done[their] for number, their in theirs.items()}
        return values
