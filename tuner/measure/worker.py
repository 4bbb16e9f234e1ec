"""The process that runs candidates. It is sent Plans, never templates, and is thrown away after a failure."""

import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Literal, NamedTuple

import numpy as np

from tuner.backends.device import Array, Backend
from tuner.backends.outputs import allocator
from tuner.backends.plan import Plan
from tuner.backends.runner import Runner
from tuner.backends.targets import backend_for

Status = Literal["ok", "wrong", "error", "crashed", "timeout"]

_BATCH_SECONDS = 0.002
_BATCHES = 11
_MOST_SECONDS = 0.25
_CLEAR_LOSS = 1.4


class Outcome(NamedTuple):
    status: Status
    seconds: float | None = None
    message: str = ""


@dataclass(frozen=True)
class Check:
    """Inputs with their right answer: its bytes, or, given `high`, the range that each element may lie in."""

    inputs: Sequence[Array]
    low: Array
    high: Array | None

    def fault(self, runner: Runner) -> str:
        """What is wrong with a candidate's answer, or nothing."""
        inputs, low = _usable(self.inputs), self.low
        if runner.plan.sequel and (shape := runner(inputs).shape) != low.shape:
            return f"the result has shape {shape}, not {low.shape}"
        # Every byte starts out wrong, so an element that is never written cannot pass.
        result = allocator(low.shape, low.dtype.name)()
        np.bitwise_xor(_bytes(low), 0x55, out=_bytes(result))
        runner(inputs, result)
        if self.high is None:
            right = (_bytes(result) == _bytes(low)).all()
        else:
            inside = (result >= low) & (result <= self.high)
            right = inside.all() or (inside | ((result != result) & (low != low))).all()
        return "" if right else "the result differs from the reference"


class Setup(NamedTuple):
    target: tuple[str, int]
    checks: Sequence[Check]  # the first one's inputs are the data that is timed


class Measure(NamedTuple):
    plan: Plan
    best_seconds: float


class Enter(NamedTuple):
    """Builds and checks a candidate, and keeps it for the play-off."""

    plan: Plan


class PlayOff(NamedTuple):
    seconds: float


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _usable(inputs: Sequence[Array]) -> list[Array]:
    return [array.view(array.dtype.name) for array in inputs]


class _Timer:
    """Times batches of runs that are long enough for the clock."""

    def __init__(self, seconds_a_run: Callable[[int], float]) -> None:
        self._time = seconds_a_run
        self._runs = 1
        while self._runs < 1 << 14 and self._batch_seconds() < _BATCH_SECONDS / 2:
            self._runs *= 3

    def _batch_seconds(self) -> float:
        start = time.perf_counter()
        self._time(self._runs)
        return time.perf_counter() - start

    def sample(self) -> float:
        return self._time(self._runs)


class _Bench:
    def __init__(self, setup: Setup) -> None:
        self.backend: Backend = backend_for(*setup.target)
        self.checks = setup.checks
        self.entrants: list[_Timer] = []

    def answer(self, request: Measure | Enter | PlayOff) -> Outcome | list[float]:
        if isinstance(request, PlayOff):
            return self.play_off(request.seconds)
        runner = Runner(self.backend, request.plan, trial=True)
        for check in self.checks:
            if fault := check.fault(runner):
                return Outcome("wrong", message=fault)
        timer = _Timer(runner.timer(_usable(self.checks[0].inputs)))
        if isinstance(request, Enter):
            self.entrants.append(timer)
            return Outcome("ok")
        samples, deadline = [timer.sample()], time.perf_counter() + _MOST_SECONDS
        while len(samples) < _BATCHES and time.perf_counter() < deadline:
            samples.append(timer.sample())
            if len(samples) >= 3 and min(samples) > _CLEAR_LOSS * request.best_seconds:
                break
        return Outcome("ok", statistics.median(samples))

    def play_off(self, seconds: float) -> list[float]:
        """Entrants take turns, so that a change in the machine's load falls on all alike."""
        entrants, self.entrants = self.entrants, []
        rounds: list[list[float]] = []
        deadline = time.perf_counter() + seconds
        while len(rounds) < 3 or (len(rounds) < 41 and time.perf_counter() < deadline):
            # The first sample after a change of kernel pays for the other's use of the caches.
            rounds.append([(timer.sample(), timer.sample())[1] for timer in entrants])
        return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _die_with_parent() -> None:
    """The parent holds the other end of standard input, and writes nothing to it."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    bench = _Bench(connection.recv())
    connection.send(Outcome("ok"))
    while True:
        request = connection.recv()
        try:
            answer = bench.answer(request)
        except Exception as error:
            answer = Outcome("error", message=f"{type(error).__name__}: {error}")
        connection.send(answer)
