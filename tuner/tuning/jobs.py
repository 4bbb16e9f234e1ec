"""What a tuning run is asked to do, and what it reports."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from tuner.api.flat_call import FlatCall
from tuner.api.structures import is_input
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.memory import is_on_device
from tuner.compiled.compiled import checked_argument
from tuner.errors import ArgumentError
from tuner.frontends.programs import Source, trace_inputs
from tuner.graph.spec import Spec
from tuner.measure.inputs import index_limits, random_array
from tuner.passes.program import Program
from tuner.search.settings import checked_sampler, checked_seed, checked_trials
from tuner.templates.evaluation import evaluate
from tuner.templates.operators.workload import Workload
from tuner.templates.scheduling.space import Config


class Budget:
    """How long to search, and how. The clock starts when this is made, unless it has `started` already."""

    def __init__(
        self,
        trials: int | None,
        seconds: float | None,
        seed: int | None,
        sampler: str = "model",
        started: float | None = None,
    ) -> None:
        if seconds is not None and not (isinstance(seconds, Real) and 0 < seconds < math.inf):
            raise ArgumentError(f"seconds is {seconds!r}; pass a finite number above 0")
        self.trials = None if trials is None else checked_trials(trials)
        self.seconds = seconds
        self.seed = checked_seed(seed)
        self.sampler = checked_sampler(sampler)
        self.started = started or time.monotonic()


@dataclass(frozen=True)
class Job:
    workload: Workload
    name: str | None  # what the user calls it
    data: Callable[[np.random.Generator], list[Array]] | None  # the user's, where there is any
    constants: tuple[int, ...] = ()  # the positions of the inputs that never change


@dataclass(frozen=True)
class KernelResult:
    """The times are from the closing play-off. `default_seconds` is None if the default config failed.

    A kernel whose turn never came has no trials, and the config that `compile` had for it before.
    """

    name: str
    trials: int
    failed: int
    default_seconds: float | None
    best_seconds: float | None
    config: Config


@dataclass(frozen=True)
class Result:
    kernels: tuple[KernelResult, ...]


def jobs_for(program: Source, inputs: Sequence[Any], name: str | None = None) -> list[Job]:
    """For the kernels that `compile` makes of these inputs, and any others that `jit` would.

    The two differ where `jit` hands the function an integer, a flag or a tuple as it is. One that fails is left out.
    """
    jobs, error = list[Job](), None
    try:
        jobs = _jobs(program, inputs, name)
    except Exception as caught:
        error = caught
    if callable(program) and (error or not all(map(is_input, inputs))):
        with suppress(Exception):
            flat, keys = FlatCall(program, inputs, {}), {job.workload.key for job in jobs}
            return jobs + [job for job in _jobs(flat, flat.inputs, name) if job.workload.key not in keys]
    if error:
        raise error
    return jobs


def _jobs(program: Source, inputs: Sequence[Any], name: str | None) -> list[Job]:
    inputs = [value.get() if is_on_device(value) else value for value in inputs]
    traced = trace_inputs(program, inputs)
    has_data = bool(traced.constants) or not all(isinstance(value, Spec) for value in inputs)
    values = _Values(traced, inputs)
    return [
        Job(workload, name, partial(values.read_by, n), values.constants_of(n))
        if has_data and n < len(traced.steps)
        else Job(workload, name, None)
        for n, workload in enumerate(traced.workloads())
        if 0 not in workload.output.shape
    ]


class _Values:
    """What the kernels read when the program runs on the user's data.

    The program is walked once, forwards, and a value is kept only while a later kernel reads it.
    """

    def __init__(self, program: Program, inputs: Sequence[Any]) -> None:
        self._program, self._inputs, self._done = program, inputs, len(program.steps)
        self._last_read = {value: number for number, step in enumerate(program.steps) for value in step.reads}
        self._held: dict[int, Array] = {}
        self._lock = threading.Lock()  # the benches of a cluster share it

    def constants_of(self, step: int) -> tuple[int, ...]:
        reads = self._program.steps[step].reads
        return tuple(position for position, value in enumerate(reads) if value in self._program.constants)

    def read_by(self, step: int, rng: np.random.Generator) -> list[Array]:
        steps = self._program.steps
        with self._lock:
            if step < self._done:
                self._held, self._done = self._given(rng), 0
            for number, (workload, reads, (writes,)) in enumerate(steps[self._done : step], self._done):
                self._held[writes] = evaluate(workload, [self._held[value] for value in reads])[-1]
                self._held = {n: array for n, array in self._held.items() if self._last_read.get(n, 0) > number}
                self._done = number + 1
            return [self._held[value] for value in steps[step].reads]

    def _given(self, rng: np.random.Generator) -> dict[int, Array]:
        program, limits = self._program, dict[int, int]()
        for workload, reads, (writes,) in reversed(program.steps):
            for position, limit in index_limits(workload, limits.get(writes)).items():
                limits[reads[position]] = min(limit, limits.get(reads[position], limit))
        values = dict(program.constants)
        for number, (spec, name) in enumerate(zip(program.arguments, program.names, strict=True)):
            if number in self._last_read:
                (shape, dtype), given = spec.storage_layout(), self._inputs[number] if self._inputs else spec
                if isinstance(given, Spec):
                    values[number] = random_array(shape, dtype, rng, limits.get(number))
                else:
                    values[number] = np.asarray(checked_argument(given, spec, name), dtype)
        return values
