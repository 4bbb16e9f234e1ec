"""The process that runs candidates. It is sent Plans, never templates, and is thrown away after a failure."""

import copy
import os
import sys
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array, Backend
from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.plan import Plan
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import resolve, runnable_backend
from tuner.errors import TunerError
from tuner.measure.timing import Heat, Timer, time_beside, time_heat

_OUTPUTS_BY_HEAT = (2, 1, 2)
"""A loop of `y = f(x)` alternates between two outputs. One of `f(x, out=y)` has one, which may stay in the cache."""


class Outcome(NamedTuple):
    status: Literal["ok", "wrong", "error", "crashed", "timeout"]
    seconds: float | None = None
    baseline_seconds: float | None = None
    message: str = ""


class Answer(NamedTuple):
    """A correct result: the exact bytes in `low`, or, given `high`, the range that each element may lie in."""

    low: Array
    high: Array | None = None

    def poisoned(self) -> Array:
        """An output buffer in which every byte is wrong, so that an element that is never written cannot pass."""
        array = allocator(self.low.shape, self.low.dtype.name)()
        np.bitwise_xor(_bytes(self.low), 0x55, out=_bytes(array))
        return array

    def fault(self, result: Array) -> str:
        low, high = self
        if result.shape != low.shape:
            return f"the result has shape {result.shape}, not {low.shape}"
        if high is None:
            right = (_bytes(result) == _bytes(low)).all()
        else:
            inside = (result >= low) & (result <= high)
            right = inside.all() or (inside | ((result != result) & _allows_nan(low, high))).all()
        return "" if right else "the result differs from the reference"


@dataclass(frozen=True)
class Check:
    """Inputs, with the right answer for each output."""

    inputs: Sequence[Array]
    answers: Sequence[Answer]

    def fault(self, runner: Runner) -> str:
        """What is wrong with a candidate's results, or an empty string."""
        results = runner(_usable(self.inputs), dict(enumerate(map(Answer.poisoned, self.answers))))
        return next(filter(None, map(Answer.fault, self.answers, results)), "")


class Setup(NamedTuple):
    """A request that switches the worker to another kernel."""

    token: str  # tells one setup from another
    checks: Mapping[str, Sequence[Check]]  # by algorithm; the first one's inputs are the data that is timed

    @property
    def nbytes(self) -> int:
        checks = [check for own in self.checks.values() for check in own]
        arrays = (x for check in checks for x in chain(check.inputs, *check.answers) if x is not None)
        return sum({id(array): array.nbytes for array in arrays}.values())


class Measure(NamedTuple):
    plan: Plan
    baseline: Plan | None  # timed alternately with the plan; the same throughout a setup
    best: float  # the lowest ratio to the baseline so far, or the lowest time if there is no baseline


class Enter(NamedTuple):
    """Builds and checks a candidate, and keeps it for the play-off."""

    plan: Plan


class PlayOff(NamedTuple):
    seconds: float


def _allows_nan(low: Array, high: Array) -> Array:
    """Where NaN is a correct result: the bound itself is NaN, or the range is unbounded."""
    return np.asarray((low != low) | ((low == -np.inf) & (high == np.inf)))


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _usable(inputs: Sequence[Array]) -> list[Array]:
    return [array.view(array.dtype.name) for array in inputs]


def _timer(runner: Runner, inputs: Mapping[str, Sequence[Array]], outputs: Sequence[Sequence[Array]]) -> Timer:
    return Timer(runner.timer(_usable(inputs[runner.plan.algorithm]), outputs))


class _Bench:
    """Every kernel is timed on the same arrays, because where they lie in memory changes its speed."""

    def __init__(self, backend: Backend, checks: Mapping[str, Sequence[Check]]) -> None:
        self.backend, self.checks = backend, checks
        self.inputs = {algorithm: own[0].inputs for algorithm, own in checks.items()}
        self.outputs = [self.allocate(), self.allocate()]
        self.baseline: Timer | None = None
        self.entrants: list[Runner] = []

    def allocate(self) -> list[Array]:
        return [allocator(low.shape, low.dtype.name)() for low, _ in next(iter(self.checks.values()))[0].answers]

    def answer(self, request: Measure | Enter | PlayOff) -> Outcome | list[Heat]:
        if isinstance(request, PlayOff):
            return self.play_off(request.seconds)
        runner = Runner(self.backend, request.plan, trial=True)
        for check in self.checks[request.plan.algorithm]:
            if fault := check.fault(runner):
                return Outcome("wrong", message=fault)
        if isinstance(request, Enter):
            self.entrants.append(runner)
            return Outcome("ok")
        if request.baseline and not self.baseline:
            self.baseline = _timer(Runner(self.backend, request.baseline), self.inputs, self.outputs)
        return Outcome("ok", *time_beside(_timer(runner, self.inputs, self.outputs), self.baseline, request.best))

    def play_off(self, seconds: float) -> list[Heat]:
        """Times the entrants, on fresh arrays in each heat, so that none wins by where its arrays happen to lie."""
        entrants, self.entrants, heats = self.entrants, [], []
        for count in _OUTPUTS_BY_HEAT:
            inputs, self.outputs = copy.deepcopy(self.inputs), [self.allocate() for _ in range(2)]
            timers = [_timer(runner, inputs, self.outputs[:count]) for runner in entrants]
            heats.append(time_heat(timers, seconds / len(_OUTPUTS_BY_HEAT)))
        self.baseline = None
        return heats


def _die_with_parent() -> None:
    """Exits when standard input closes. The parent holds its other end, and never writes to it."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        backend = runnable_backend(resolve(*connection.recv()))
    except TunerError as error:
        connection.send(Outcome("error", message=str(error)))
        return
    connection.send(backend.device)
    bench = None
    while True:
        request = connection.recv()
        answer: Outcome | list[Heat] = Outcome("ok")
        try:
            if isinstance(request, Setup):
                bench = _Bench(backend, request.checks)
            elif bench:
                answer = bench.answer(request)
        except Exception as error:
            answer = Outcome("error", message=f"{type(error).__name__}: {error}")
        connection.send(answer)
