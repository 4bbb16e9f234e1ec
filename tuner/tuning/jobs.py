"""What a tuning run is asked to do, and what it reports."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from tuner.backends.device import Array
from tuner.backends.memory import is_on_device
from tuner.compiled import checked_argument
from tuner.errors import ArgumentError
from tuner.frontends.programs import Source, trace_inputs
from tuner.graph.program import Program
from tuner.graph.spec import Spec
from tuner.measure.answers import index_limits, random_array
from tuner.search.settings import checked_sampler, checked_seed, checked_trials
from tuner.templates.evaluation import evaluate
from tuner.templates.space import Config
from tuner.templates.workload import Workload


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
    inputs = [value.get() if is_on_device(value) else value for value in inputs]
    traced = trace_inputs(program, inputs)
    has_data = bool(traced.constants) or not all(isinstance(value, Spec) for value in inputs)
    return [
        Job(workload, name, partial(_step_inputs, traced, inputs, n) if has_data and n < len(traced.steps) else None)
        for n, workload in enumerate(traced.workloads())
        if 0 not in workload.output.shape
    ]


def _step_inputs(program: Program, inputs: Sequence[Any], step: int, rng: np.random.Generator) -> list[Array]:
    """What a kernel reads when the program runs on the user's data."""
    needed, earlier_steps, limits = set(program.steps[step].reads), [], dict[int, int]()
    for earlier in reversed(program.steps):
        for position, limit in index_limits(earlier.workload, limits.get(earlier.writes)).items():
            limits[earlier.reads[position]] = min(limit, limits.get(earlier.reads[position], limit))
        if earlier.writes in needed:
            needed.update(earlier.reads)
            earlier_steps.append(earlier)
    values = dict(program.constants)
    for number, (spec, name) in enumerate(zip(program.arguments, program.names, strict=True)):
        if number in needed:
            (shape, dtype), given = spec.in_words(), inputs[number] if inputs else spec
            made_up = isinstance(given, Spec)
            data = (
                random_array(shape, dtype, rng, limits.get(number)) if made_up else checked_argument(given, spec, name)
            )
            values[number] = np.asarray(data, dtype)
    for earlier in reversed(earlier_steps):
        values[earlier.writes] = evaluate(earlier.workload, [values[number] for number in earlier.reads])[-1]
    return [values[number] for number in program.steps[step].reads]
