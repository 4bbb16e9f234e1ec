"""The process that runs candidates. It is sent Plans, never templates, and is thrown away after a failure."""

import os
import socket
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Literal, NamedTuple

from tuner.backends.ir.grammar import Kernel
from tuner.backends.runtime.device import Array, Backend
from tuner.backends.runtime.plan import Plan
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import resolve, runnable_backend
from tuner.errors import TunerError
from tuner.measure import wire
from tuner.measure.checks import Check, usable
from tuner.measure.races import Race, race
from tuner.measure.screening import Screen
from tuner.measure.timing import Heat, Timer, time_beside, time_heat

_OUTPUTS_BY_HEAT = (2, 1, 2)
"""A loop of `y = f(x)` alternates between two outputs. One of `f(x, out=y)` has one, which may stay in the cache."""
_MOST_COPIES = 256
_LEAST_COLD_BYTES = 16 << 10


class Outcome(NamedTuple):
    status: Literal["ok", "wrong", "error", "crashed", "timeout"]
    seconds: float | None = None
    baseline_seconds: float | None = None
    message: str = ""


class Setup(NamedTuple):
    """A request that switches the worker to another kernel."""

    token: str  # tells one setup from another
    checks: Mapping[str, Sequence[Check]]  # by algorithm; the first one's inputs are the data that is timed
    constants: Sequence[int] = ()  # the positions of the inputs that are weights
    program_bytes: int | None = None  # of all the weights of its program; None if the kernel is the whole program


class Measure(NamedTuple):
    plan: Plan
    baseline: Plan | None  # timed alternately with the plan; the same throughout a setup
    best: float  # the lowest ratio to the baseline so far, or the lowest time if there is no baseline


class Enter(NamedTuple):
    """Builds and checks a candidate, and keeps it for the play-off."""

    plan: Plan


class Build(NamedTuple):
    """Compiles kernels, and returns each one's source and code."""

    kernels: Sequence[Kernel]
    trial: bool


class PlayOff(NamedTuple):
    seconds: float


def _cold_copies(inputs: Sequence[Array], setup: Setup, backend: Backend) -> Iterator[Mapping[int, Array]] | None:
    """Enough copies of the weights that each has been pushed as far out of the caches as it is in the program."""
    own = sum(inputs[position].nbytes for position in setup.constants)
    others = min(setup.program_bytes or 0, max(2 * backend.device.cache_bytes[2], 32 << 20), 256 << 20)
    if own < _LEAST_COLD_BYTES or (count := min(round(others / own), _MOST_COPIES)) < 2:
        return None
    place = backend.memory((), staged=True).placed
    return cycle([{n: place(wire.placed_copy(inputs[n], 0)) for n in setup.constants} for _ in range(count)])


class _Bench:
    """Every kernel is timed on the same arrays, on the device, because where they lie in memory changes its speed."""

    def __init__(self, backend: Backend, setup: Setup) -> None:
        self.backend, self.setup, self.checks = backend, setup, setup.checks
        self.memory, self.screen = backend.memory((), staged=True), Screen(backend)
        self.data = {algorithm: usable(own[0].inputs) for algorithm, own in setup.checks.items()}
        if setup.program_bytes is not None:  # the values between a program's kernels start on a cache line
            aligned = {id(x): wire.placed_copy(x, 0) for own in self.data.values() for x in own if x.ctypes.data % 64}
            self.data = {name: [aligned.get(id(x), x) for x in own] for name, own in self.data.items()}
        self.inputs = {name: list(map(self.memory.placed, own)) for name, own in self.data.items()}
        self.copies: dict[str, Iterator[Mapping[int, Array]] | None] = {}
        self.outputs = [self.allocate(), self.allocate()]
        self.baseline: Timer | None = None
        self.entrants: list[Runner] = []

    def timer(self, runner: Runner, inputs: Mapping[str, Sequence[Array]], outputs: int = 2) -> Timer:
        if (algorithm := runner.plan.algorithm) not in self.copies:
            self.copies[algorithm] = _cold_copies(self.data[algorithm], self.setup, self.backend)
        copies = self.copies[algorithm]
        return Timer(runner.timer(inputs[algorithm], self.outputs[:outputs], copies), copies is not None)

    def allocate(self) -> list[Array]:
        return [self.memory.empty(low.shape, low.dtype.name) for low, _ in next(iter(self.checks.values()))[0].answers]

    def answer(self, request: Measure | Enter | PlayOff) -> Outcome | list[Heat[float]]:
        if isinstance(request, PlayOff):
            return self.play_off(request.seconds)
        runner = Runner(self.backend, request.plan, trial=True)
        for check in self.checks[request.plan.algorithm]:
            if fault := self.screen.fault(check, runner):
                return Outcome("wrong", message=fault)
        if isinstance(request, Enter):
            self.entrants.append(runner)
            return Outcome("ok")
        if request.baseline and not self.baseline:
            self.baseline = self.timer(Runner(self.backend, request.baseline), self.inputs)
        return Outcome("ok", *time_beside(self.timer(runner, self.inputs), self.baseline, request.best))

    def play_off(self, seconds: float) -> list[Heat[float]]:
        """Times the entrants, on fresh arrays in each heat, so that none wins by where its arrays happen to lie."""
        entrants, self.entrants, heats = self.entrants, [], []
        algorithms = {runner.plan.algorithm for runner in entrants}
        for count in _OUTPUTS_BY_HEAT:
            inputs = {name: [self.memory.placed(wire.placed_copy(x)) for x in self.data[name]] for name in algorithms}
            self.outputs = [self.allocate() for _ in range(2)]
            timers = [self.timer(runner, inputs, count).sample for runner in entrants]
            heats.append(time_heat(timers, seconds / len(_OUTPUTS_BY_HEAT)))
        self.baseline = None
        return heats


def _die_with_parent() -> None:
    """Exits when standard input closes. The parent holds its other end, and never writes to it."""
    os.read(0, 1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_die_with_parent, daemon=True).start()
    channel = socket.socket(fileno=int(sys.argv[1]))
    try:
        backend = runnable_backend(resolve(*wire.receive(channel)))
    except TunerError as error:
        wire.send(channel, Outcome("error", message=str(error)))
        return
    wire.send(channel, backend.device)
    bench = None
    while True:
        request = wire.receive(channel)
        answer: object = Outcome("ok")
        try:
            if isinstance(request, Build):
                answer = [backend.code(kernel, request.trial) for kernel in request.kernels]
            elif isinstance(request, Race):
                answer = race(backend, request)
            elif isinstance(request, Setup):
                bench = _Bench(backend, request)
            elif bench:
                answer = bench.answer(request)
        except Exception as error:
            answer = Outcome("error", message=f"{type(error).__name__}: {error}")
        del request  # a race holds a model's weights
        wire.send(channel, answer)
