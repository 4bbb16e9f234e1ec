"""Runs a Plan, with its sequel if it has one, and makes room for the result."""

from collections.abc import Callable, Sequence

from tuner.backends.device import Array, Backend
from tuner.backends.outputs import allocator
from tuner.backends.plan import OPEN, Plan


class Runner:
    def __init__(self, backend: Backend, plan: Plan, trial: bool = False) -> None:
        self.plan = plan
        self.executable = backend.load(plan, trial)
        self.allocate = allocator(plan.output.shape, plan.output.dtype)
        self._sequel = backend.load(plan.sequel, trial) if plan.sequel else None

    def __call__(self, inputs: Sequence[Array], out: Array | None = None) -> Array:
        """The arrays must fit their slots."""
        executable = self.executable
        if self._sequel:
            inputs, result = self._count(inputs)
            executable, out = self._sequel, result if out is None else out
        elif out is None:
            out = self.allocate()
        if not executable.run(*inputs, out):
            raise AssertionError("an array does not fit its slot")
        return out

    def timer(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> Callable[[int], float]:
        """See `Executable.timer`. The outputs have the shape of the result for these inputs."""
        if not self._sequel:
            return self.executable.timer(inputs, outputs)
        first = self.executable.timer(inputs, [self.allocate()])
        second = self._sequel.timer(self._count(inputs)[0], outputs)
        return lambda runs: first(runs) + second(runs)

    def _count(self, inputs: Sequence[Array]) -> tuple[list[Array], Array]:
        """Runs the first plan, and returns the sequel's inputs and room for its result."""
        assert self.plan.sequel
        counts = self.allocate()
        if not self.executable.run(*inputs, counts):
            raise AssertionError("an array does not fit its slot")
        result = self.plan.sequel.output
        shape = tuple(int(counts[-1]) if n == OPEN else n for n in result.shape)
        return [*inputs, counts], allocator(shape, result.dtype)()
