"""Where candidates are measured."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Plan
from tuner.backends.targets import Target, runnable_backend
from tuner.measure.device_lock import turn
from tuner.measure.supervisor import Played, Supervisor
from tuner.measure.worker import Measure, Outcome, Setup


class Bench(Protocol):
    """One or more devices that are all alike."""

    @property
    def device(self) -> Device: ...

    @property
    def width(self) -> int:
        """How many candidates it can measure at once."""

    def turn(self, deadline: float) -> AbstractContextManager[None]:
        """Holds the device lock for all the work of a trial, so that none of it disturbs another run's timing."""

    def measure(self, setup: Setup, requests: Sequence[Measure], timeout: float) -> Sequence[Outcome | None]:
        """An outcome for each request, or None for a trial that was lost through no fault of its candidate."""

    def play_off(self, setup: Setup, plans: Sequence[Plan], seconds: float, timeout: float) -> Played: ...

    def close(self) -> None: ...


class LocalBench:
    width = 1

    def __init__(self, target: Target) -> None:
        self.device = runnable_backend(target).device
        self._supervisor = Supervisor(target.name, target.threads)

    def turn(self, deadline: float) -> AbstractContextManager[None]:
        return turn(self.device, deadline)

    def measure(self, setup: Setup, requests: Sequence[Measure], timeout: float) -> list[Outcome]:
        return [self._supervisor.measure(setup, request, timeout) for request in requests]

    def play_off(self, setup: Setup, plans: Sequence[Plan], seconds: float, timeout: float) -> Played:
        return self._supervisor.play_off(setup, plans, seconds, timeout)

    def close(self) -> None:
        self._supervisor.stop()
