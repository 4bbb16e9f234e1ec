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
from tuner.compiled import checked_argument
from tuner.compiler import trace_inputs
from tuner.errors import ArgumentError
from tuner.graph.program import Program
from tuner.graph.spec import Spec
from tuner.measure.answers import random_array
from tuner.search.settings import checked_sampler, checked_seed, checked_trials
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


def jobs_for(program: Callable[..., Any], inputs: Sequence[Any], name: str | None = None) -> list[Job]:
    traced = trace_inputs(program, inputs)
    has_data = bool(traced.constants) or not all(isinstance(value, Spec) for value in inputs)
    return [
        Job(step.workload, name, partial(_step_inputs, traced, inputs, number) if has_data else None)
        for number, step in enumerate(traced.steps)
        if 0 not in step.workload.output.shape
    ]


def _step_inputs(program: Program, inputs: Sequence[Any], step: int, rng: np.random.Generator) -> list[Array]:
    """What a kernel reads when the program runs on the user's data."""
    values = dict(program.constants)
    for number, (value, spec, name) in enumerate(zip(inputs, program.arguments, program.names, strict=True)):
        shape, dtype = spec.in_words()
        given = random_array(shape, dtype, rng) if isinstance(value, Spec) else checked_argument(value, spec, name)
        values[number] = np.asarray(given, dtype)
    for earlier in program.steps[:step]:
        values[earlier.writes] = earlier.workload.evaluate([values[number] for number in earlier.reads])[-1]
    return [values[number] for number in program.steps[step].reads]
