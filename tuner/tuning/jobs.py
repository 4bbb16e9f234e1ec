"""What a tuning run is asked to do, and what it reports."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any, Self

import numpy as np

from tuner.api.flat_call import FlatCall
from tuner.api.structures import is_input
from tuner.backends.runtime.device import Array, Device
from tuner.backends.runtime.memory import is_on_device
from tuner.compiled.arguments import checked_argument
from tuner.errors import ArgumentError
from tuner.frontends.programs import Outputs, Source, trace_inputs
from tuner.graph.dims import Dims
from tuner.graph.graph import Graph
from tuner.graph.spec import Spec
from tuner.measure.inputs import index_limits, random_array
from tuner.passes.lowering import lower_with
from tuner.passes.program import Flow, Program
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
    data: Callable[[np.random.Generator], list[Array]] | None  # the kernel's inputs from the user's data, if any
    constants: tuple[int, ...] = ()  # the positions of the inputs that never change


@dataclass(frozen=True)
class KernelResult:
    """The times are from the closing play-off. `default_seconds` is None if the default config failed.

    A kernel that the time ran out for has no trials, and keeps the config that `compile` had for it before.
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


@dataclass(frozen=True)
class Traced:
    """A program to tune, before the device is known."""

    graphs: Sequence[tuple[Graph, Sequence[Any]]]  # each with its inputs
    name: str | None

    @classmethod
    def of(
        cls, program: Source, inputs: Sequence[Any], name: str | None = None, dims: Dims = None, outputs: Outputs = None
    ) -> Self:
        """Traces as `compile` does, and also as `jit` does if that would pass the function an integer, flag or tuple.

        A function may suit only one of the two, so it is an error only if neither can trace it.
        """
        graphs, errors = [], list[Exception]()
        for as_jit in (False, True):
            if as_jit and not (callable(program) and (errors or not all(map(is_input, inputs)))):
                break
            try:
                source = FlatCall(program, inputs, {}) if as_jit else program
                given = source.inputs if as_jit else inputs
                given = [value.get() if is_on_device(value) else value for value in given]
                graphs.append((trace_inputs(source, given, dims, outputs), given))
            except Exception as error:  # the user's code may raise anything
                errors.append(error)
        if not graphs:
            raise errors[0]
        return cls(graphs, name)

    @property
    def is_empty(self) -> bool:
        return all(0 in graph.nodes[x.number].shape for graph, _ in self.graphs for x in graph.results)

    def jobs(self, device: Device) -> list[Job]:
        """A job for each use of a kernel."""
        jobs = list[Job]()
        for graph, inputs in self.graphs:
            earlier = {job.workload.key for job in jobs}
            jobs += [
                job for job in _jobs(lower_with(graph, device), inputs, self.name) if job.workload.key not in earlier
            ]
        return jobs


def _jobs(program: Program, inputs: Sequence[Any], name: str | None) -> list[Job]:
    if program.open_axes and not all(is_valid for _, is_valid in program.typical):
        lengths = next(lengths for lengths, is_valid in program.typical if not is_valid)
        error = next(check for check in program.checks if lengths[check.margin] < 0).error(lengths)
        raise ArgumentError(
            f"there are no lengths to tune at; give each Dim a typical length that the program takes ({error})"
        )
    has_data = bool(program.constants) or not all(isinstance(value, Spec) for value in inputs)
    # The data decides a count, so the steps from the first that depends on one, or the first loop or branch, get random
    # data of the typical size.
    counts = {step.workload.count for step in program.steps}
    with_data = next((n for n, step in enumerate(program.steps) if counts & {*step.workload.dims}), len(program.steps))
    with_data = min([with_data, *(n for n, each in enumerate(program.order) if isinstance(each, Flow))])
    jobs, tunable = [], [{workload for _, workload in program.tunable(step)} for step in program.steps]
    for lengths, _ in program.typical:
        steps = tuple(step._replace(workload=step.workload.at(lengths)) for step in program.steps)
        specs = tuple(Spec(lengths.of(spec.shape), spec.dtype) for spec in program.arguments)
        values = _Values(replace(program, steps=steps[:with_data], arguments=specs), inputs)
        for n, (workload, *_) in enumerate(steps):
            if workload in tunable[n] and 0 not in workload.output.shape:
                own = (partial(values.read_by, n), values.constants_of(n)) if has_data and n < with_data else (None, ())
                jobs.append(Job(workload, name, *own))
    return jobs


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
            for number, (workload, reads, writes, _) in enumerate(steps[self._done : step], self._done):
                values = evaluate(workload, [self._held[value] for value in reads])
                self._held |= {value: values[node] for value, node in zip(writes, workload.results, strict=True)}
                self._held = {n: array for n, array in self._held.items() if self._last_read.get(n, 0) > number}
                self._done = number + 1
            return [self._held[value] for value in steps[step].reads]

    def _given(self, rng: np.random.Generator) -> dict[int, Array]:
        program, limits = self._program, dict[int, int]()
        for workload, reads, writes, _ in reversed(program.steps):
            for position, limit in index_limits(workload, [limits.get(value) for value in writes]).items():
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
