"""Runs a program's kernels in order, on arrays that have been checked."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Backend
from tuner.backends.runtime.linker import Part, link
from tuner.backends.runtime.memory import HOST, Memory
from tuner.backends.runtime.plan import Plan
from tuner.backends.runtime.runner import Runner
from tuner.compiled.kernel import Kernel
from tuner.errors import ArgumentError
from tuner.graph.spec import number_as
from tuner.passes.program import Program

Later = Callable[[Sequence[Any]], "Pipeline"]
"""Gives the rest of a program, for the arrays that it reads."""


class Stage(NamedTuple):
    """A plan, and the program's values that are its inputs and its outputs."""

    plan: Plan
    reads: tuple[int, ...]
    writes: tuple[int, ...]


def stages_of(program: Program, kernels: Sequence[Kernel]) -> list[Stage]:
    """The kernels are linked into one plan, so a run is one native call.

    Only an argwhere, whose result must be sized before it is written, is a stage of its own.
    """
    parts = [Part(kernel.plan, step.reads, step.writes) for step, kernel in zip(program.steps, kernels, strict=True)]
    counted = [Stage(plan, tuple(reads), (writes,)) for plan, reads, writes in parts if plan.sequel]
    sized = [part for part in parts if not part.plan.sequel]
    if not sized:
        return counted
    kept = {*dict(program.results), *(n for stage in counted for n in stage.reads)}
    kept.update(program.rest.reads if program.rest else ())
    inputs = tuple(sorted({n for part in sized for n in part.reads if n < len(program.arguments)}))
    outputs = tuple(part.writes for part in sized if part.writes in kept)
    alone = len(sized) == 1 and sized[0].reads == inputs
    return [
        Stage(sized[0].plan if alone else link(sized, inputs, outputs, program.constants), inputs, outputs),
        *counted,
    ]


class Pipeline:
    def __init__(
        self,
        program: Program,
        stages: Sequence[Stage],
        backend: Backend,
        later: Later | None = None,
        only: Kernel | None = None,
    ) -> None:
        """A program's `only` kernel can read crops in place."""
        self.program, self.stages, self._later, self._only = program, stages, later, only
        self.runners = [Runner(backend, stage.plan) for stage in stages]
        self.is_staged = bool(later) or len(stages) > 1
        self._may_fail = bool(later) or any(stage.plan.checks_indices for stage in stages)

    @classmethod
    def of(cls, program: Program, kernels: Sequence[Kernel], backend: Backend, later: Later | None) -> "Pipeline":
        return cls(program, stages_of(program, kernels), backend, later, kernels[0] if len(kernels) == 1 else None)

    def run(self, arguments: Sequence[Any], offered: Mapping[int, Any], memory: Memory = HOST) -> dict[int, Any]:
        """The program's values by number, with its results among them.

        A result is written straight into the array that is offered for it, if that fits and nothing can fail later.
        """
        program = self.program
        for position, dtype in program.narrowed:
            number_as(int(memory.fetch(arguments[position])), dtype, program.names[position])
        for position, value in program.pinned.items():
            if not np.array_equal(memory.fetch(arguments[position]), value, equal_nan=True):
                raise ArgumentError(
                    f"{program.names[position]} sets a shape, and was {value.tolist()!r:.60} when the model was "
                    "compiled; pass that again, or compile for the new value"
                )
        values, usable = {**dict(enumerate(arguments)), **program.constants}, {} if self._may_fail else offered
        for (plan, reads, writes), runner in zip(self.stages, self.runners, strict=True):
            for number, slot in () if plan.sequel else zip(writes, plan.written[-len(writes) :], strict=True):
                fits = number in usable and memory.fits(usable[number], slot)
                values[number] = memory.fitted(usable[number], slot) if fits else memory.empty(slot.shape, slot.dtype)
            if self._only and self._only.takes_crop(own := [values[n] for n in program.steps[0].reads]):
                values[writes[0]] = self._only.on_crops(own, values.get(writes[0]))
                continue
            inputs = [memory.fitted(values[n], slot) for n, slot in zip(reads, plan.inputs, strict=True)]
            if plan.sequel:
                values[writes[0]] = runner(inputs, memory=memory)
            else:
                runner.fill(inputs, [values[number] for number in writes])
        if self._later and program.rest:
            given = [values[number] for number in program.rest.reads]
            rest = self._later(given)
            theirs = dict(zip(program.rest.writes, dict(rest.program.results), strict=True))
            done = rest.run(given, {theirs[n]: array for n, array in offered.items() if n in theirs}, memory)
            values |= {number: done[their] for number, their in theirs.items()}
        return values
