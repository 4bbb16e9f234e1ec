"""Where candidates are measured."""

import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from queue import LifoQueue
from typing import Protocol, TypeVar

from tuner.backends.cpu.host import default_threads
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Plan
from tuner.backends.targets import Target, runnable_backend
from tuner.measure.device_lock import turn
from tuner.measure.races import Race, Raced
from tuner.measure.supervisor import Played, Supervisor
from tuner.measure.worker import Measure, Outcome, Setup

T = TypeVar("T")

_MOST_BUILDERS = 8
_BUILT_ALONE = 12
"""More workers start only after this many builds, since each takes as long to start as several builds do."""


class Bench(Protocol):
    """One or more devices that are all alike. Work that would last past a `deadline` may be dropped, and gives None."""

    @property
    def device(self) -> Device: ...

    @property
    def width(self) -> int:
        """How many candidates it takes at once."""

    def turn(self, deadline: float) -> AbstractContextManager[None]:
        """Holds the device lock for all the work of a trial, so that none of it disturbs another run's timing."""

    def build(
        self, plans: Iterable[Plan], trial: bool, timeout: float, deadline: float
    ) -> Sequence[Plan | Outcome | None]:
        """The plans, with their kernels compiled if doing that first saves time. A `trial` bypasses the code cache."""

    def measure(
        self, setup: Setup, requests: Sequence[Measure], timeout: float, deadline: float
    ) -> Sequence[Outcome | None]:
        """An outcome for each request, or None for a trial that was lost through no fault of its candidate."""

    def play_off(self, setup: Setup, plans: Sequence[Plan], seconds: float, timeout: float) -> Played: ...

    def race(self, request: Race, timeout: float) -> Raced | Outcome: ...

    def close(self) -> None: ...


def _until(deadline: float, timeout: float, work: Callable[[float], T]) -> T | None:
    if (left := deadline - time.monotonic()) <= 0:
        return None
    answer = work(min(timeout, left))
    return None if left < timeout and isinstance(answer, Outcome) and answer.status == "timeout" else answer


class LocalBench:
    """One worker measures. Between timings, it and a worker for each other core compile candidates."""

    def __init__(self, target: Target) -> None:
        self.device = runnable_backend(target).device
        # PoCL compiles a kernel when it is first launched, whatever was built before.
        self._compiles_ahead = not (self.device.groups and self.device.is_host)
        cores = min(default_threads(), _MOST_BUILDERS) if self._compiles_ahead else 1
        self.width = max(cores, 4) if cores > 1 else 1
        self._supervisor, *_ = self._builders = [Supervisor(target.name, target.threads) for _ in range(cores)]
        self._built = 0

    def turn(self, deadline: float) -> AbstractContextManager[None]:
        return turn(self.device, deadline)

    def build(
        self, plans: Iterable[Plan], trial: bool, timeout: float, deadline: float
    ) -> Sequence[Plan | Outcome | None]:
        """Each plan is handed to a worker as soon as `plans` has made it."""
        if not self._compiles_ahead:
            return list(plans)
        idle, waiting = LifoQueue[Supervisor](), self._builders[:0:-1]
        idle.put(self._supervisor)

        def built(plan: Plan) -> Plan | Outcome | None:
            builder = idle.get()
            try:
                return _until(deadline, timeout, partial(builder.build, plan, trial))
            finally:
                idle.put(builder)

        pool, futures = ThreadPoolExecutor(len(self._builders)), []
        try:
            for plan in plans:
                self._built += 1
                if waiting and self._built > _BUILT_ALONE:
                    idle.put(waiting.pop())
                futures.append(pool.submit(built, plan))
            return [future.result() for future in futures]
        finally:
            pool.shutdown(cancel_futures=True)

    def race(self, request: Race, timeout: float) -> Raced | Outcome:
        return self._supervisor.race(request, timeout)

    def measure(
        self, setup: Setup, requests: Sequence[Measure], timeout: float, deadline: float
    ) -> list[Outcome | None]:
        return [_until(deadline, timeout, partial(self._supervisor.measure, setup, request)) for request in requests]

    def play_off(self, setup: Setup, plans: Sequence[Plan], seconds: float, timeout: float) -> Played:
        return self._supervisor.play_off(setup, plans, seconds, timeout)

    def close(self) -> None:
        for builder in self._builders:
            builder.stop()
