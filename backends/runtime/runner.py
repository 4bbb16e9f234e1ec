"""Runs a Plan, with its sequel if it has one, and makes room for the result."""

from collections.abc import Callable, Sequence

import numpy as np

from tuner.backends.runtime.device import Array, Backend, Executable
from tuner.backends.runtime.memory import HOST, Memory
from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.plan import FAULT, OPEN, Plan
from tuner.errors import IndexRangeError


class Runner:
    def __init__(self, backend: Backend, plan: Plan, trial: bool = False) -> None:
        """A `trial` runs on made-up data, so an index out of range is no error there."""
        self.plan = plan
        self.executable = backend.load(plan, trial)
        self.allocate = allocator(plan.output.shape, plan.output.dtype)
        self._sequel = backend.load(plan.sequel, trial) if plan.sequel else None
        self._trial = trial

    def __call__(self, inputs: Sequence[Array], out: Array | None = None, memory: Memory = HOST) -> Array:
        """The arrays must fit their slots."""
        plan, executable = self.plan, self.executable
        if plan.sequel and self._sequel:
            inputs, result = self._count(inputs, memory)
            plan, executable, out = plan.sequel, self._sequel, result if out is None else out
        elif out is None:
            out = self.allocate()
        self._run(plan, executable, inputs, [out])
        return out

    def fill(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        """Runs a plan that has several outputs."""
        self._run(self.plan, self.executable, inputs, outputs)

    def timer(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[int], float]:
        """See `Executable.timer`. The outputs have the shape of the result for these inputs."""
        first = [*inputs, *_fault(self.plan)]
        if not (self.plan.sequel and self._sequel):
            return self.executable.timer(first, outputs)
        counting = self.executable.timer(first, [self.allocate()])
        writing = self._sequel.timer([*self._count(inputs)[0], *_fault(self.plan.sequel)], outputs)
        return lambda runs: counting(runs) + writing(runs)

    def _run(self, plan: Plan, executable: Executable, inputs: Sequence[Array], outputs: Sequence[Array]) -> None:
        fault = _fault(plan)
        if not executable.run(*inputs, *fault, *outputs):
            raise AssertionError("an array does not fit its slot")
        if fault and fault[0][0] and not self._trial:
            raise IndexRangeError.of(*fault[0][1:].tolist())

    def _count(self, inputs: Sequence[Array], memory: Memory = HOST) -> tuple[list[Array], Array]:
        """Runs the first plan, and returns the sequel's inputs and room for its result."""
        assert self.plan.sequel
        counts = memory.empty(*self.plan.output[1:])
        self._run(self.plan, self.executable, inputs, [counts])
        result = self.plan.sequel.output
        count = int(memory.fetch(counts[-1:])[0])
        shape = tuple(count if n == OPEN else n for n in result.shape)
        return [*inputs, counts], memory.empty(shape, result.dtype)


def _fault(plan: Plan) -> list[Array]:
    return [np.zeros(FAULT.shape, FAULT.dtype)] if plan.checks_indices else []
