"""What a tuning run is asked to do, and what it reports."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.errors import ArgumentError, TunerError
from tuner.search.settings import checked_sampler, checked_seed, checked_trials
from tuner.templates.operators.workload import Workload
from tuner.templates.scheduling.space import Config

DEFAULT_SECONDS = 20.0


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
    """A use of a kernel."""

    workload: Workload
    name: str | None  # what the user calls it
    data: Callable[[np.random.Generator], list[Array] | None]  # its inputs from the user's data, if those are at hand
    constants: Mapping[int, Array]  # the inputs that never change, by position
    nodes: tuple[str, ...]  # the names of the model's nodes
    program_bytes: int | None  # of the program's weights; None if the kernel is the whole program


class Progress(NamedTuple):
    done: float  # the fraction of the budget that is spent
    stage: str  # such as "kernel 7 of 21: conv+relu"
    detail: str = ""


@dataclass(frozen=True)
class KernelResult:
    """The times are from the closing play-off. `default_seconds` is None if the default config failed.

    A kernel that the time ran out for has no trials. It keeps its default, or the config that `compile` had for it.
    """

    name: str
    trials: int
    failed: int
    default_seconds: float | None
    best_seconds: float | None
    config: Config
    id: str  # as in `tune list`
    description: str
    nodes: tuple[str, ...]  # the name of a model's node, for each use
    uses: int
    is_searched: bool  # whether any config but the default has been measured, or there is no other
    error: str = ""  # why it has no right config


@dataclass(frozen=True)
class Result:
    """The times are of a whole run of the program, or the sum over several programs. None if one is unknown."""

    kernels: tuple[KernelResult, ...]
    default_seconds: float | None = None
    best_seconds: float | None = None
    advice: str = ""  # whether more time would pay

    def raise_errors(self) -> None:
        if errors := [kernel.error for kernel in self.kernels if kernel.error]:
            raise TunerError(errors[0] + f"; nor did any of {len(errors) - 1} more kernels" * (len(errors) > 1))
