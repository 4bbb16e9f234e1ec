"""Shares a budget between the kernels on one bench."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from tuner.errors import ClusterError, DatabaseError, TunerError
from tuner.measure.bench import Bench
from tuner.measure.device_lock import OutOfTime
from tuner.tuning.jobs import Budget, KernelResult
from tuner.tuning.kernel import KernelTuning

DEFAULT_SECONDS = 20.0
_OPENING_SHARE = 0.4
_TRIALS_IN_A_ROW = 8
"""Trials that a kernel gets in a row, since switching to another kernel means sending that one's data."""
_MOST_HEAT_SECONDS = 1.2
_MOST_HELD_BYTES = 2 << 30
_GRACE_SECONDS = 10.0
"""How long past the deadline a run waits for the device lock, if it would otherwise have no result."""


class Progress(NamedTuple):
    name: str  # the kernel that is being tuned
    done: float  # the fraction of the budget that is spent
    trials: int
    best_seconds: float | None


class Allocation:
    def __init__(
        self, kernels: Sequence[KernelTuning], bench: Bench, budget: Budget, report: Callable[[Progress], None]
    ) -> None:
        self._kernels, self._bench, self._report = kernels, bench, report
        self._most_trials = budget.trials or math.inf
        self._seconds = budget.seconds or (math.inf if budget.trials else DEFAULT_SECONDS * len(kernels))
        self._deadline = budget.started + self._seconds
        self._heat_seconds = min(_MOST_HEAT_SECONDS, self._seconds / len(kernels) / 12)
        self._reserved: dict[KernelTuning, float] = {}  # the time reserved for each pending play-off
        self._results: dict[KernelTuning, KernelResult | TunerError] = {}
        self._trials = 0
        self._busy = self._waiting = 0.0

    def run(self) -> list[KernelResult]:
        """Each kernel first gets an equal share. After that, trials go where they are expected to save the most."""
        kernels = self._kernels
        with suppress(OutOfTime):
            for number, kernel in enumerate(kernels):
                share = _OPENING_SHARE / (len(kernels) - number * _OPENING_SHARE)
                trials = min(_TRIALS_IN_A_ROW, max(1, (self._most_trials - self._trials) / (len(kernels) - number)))
                if self._seconds_left() > 0 or not number:
                    self._search(kernel, int(trials), share * self._seconds_left())
            while self._trials < self._most_trials and self._seconds_left() > 0:
                waiting = [kernel for kernel in kernels if kernel not in self._results]
                if not waiting:
                    break
                kernel = max(waiting, key=lambda each: (each.saving_rate, -each.trials))
                self._search(
                    kernel, int(min(_TRIALS_IN_A_ROW * self._bench.width, self._most_trials - self._trials)), math.inf
                )
        if not self._trials and not self._results:
            raise TunerError("another tuning run held the device for all of this one's time; try again when it ends")
        for kernel in kernels:
            self._close(kernel)
        # A kernel's failure is raised only after the other kernels have recorded their winners.
        results = []
        for kernel in kernels:
            if isinstance(result := self._results[kernel], TunerError):
                raise result
            results.append(result)
        return results

    def _seconds_left(self) -> float:
        """The time left for searching. Play-offs are assumed to wait for the device lock as much as trials have."""
        slowdown = 1 + self._waiting / max(self._busy, 1.0)
        return self._deadline - time.monotonic() - slowdown * sum(self._reserved.values())

    def _search(self, kernel: KernelTuning, trials: int, seconds: float) -> None:
        """Searches one kernel for up to `trials` trials or `seconds` seconds, but for at least one trial."""
        end, goal = time.monotonic() + seconds, kernel.trials + trials
        if sum(each.held_bytes for each in self._kernels) > _MOST_HELD_BYTES:
            for other in self._kernels:
                if other is not kernel:
                    other.drop_data()
        while True:
            before, asked = kernel.trials, time.monotonic()
            with self._bench.turn(self._deadline + (0 if self._trials else _GRACE_SECONDS)):
                started = time.monotonic()
                kernel.step(goal - kernel.trials, self._seconds_left() / len(self._kernels))
                self._trials += kernel.trials - before
                self._reserved[kernel] = kernel.closing_seconds(self._heat_seconds)
                self._show(kernel)
            self._waiting, self._busy = self._waiting + started - asked, self._busy + time.monotonic() - started
            if kernel.is_done:
                self._close(kernel)
            if kernel.is_done or kernel.trials >= goal or time.monotonic() > end or self._seconds_left() <= 0:
                return

    def _close(self, kernel: KernelTuning) -> None:
        if kernel in self._results:
            return
        self._reserved.pop(kernel, None)
        try:
            with self._bench.turn(max(self._deadline, time.monotonic()) + _GRACE_SECONDS):
                self._results[kernel] = kernel.close(self._heat_seconds, self._seconds_left())
        except OutOfTime:
            raise TunerError(
                "another tuning run holds the device, so there was no play-off; the records are kept"
            ) from None
        except (ClusterError, DatabaseError):
            raise
        except TunerError as error:
            self._results[kernel] = error
        self._show(kernel)

    def _show(self, kernel: KernelTuning) -> None:
        spent = 1 - (self._deadline - time.monotonic()) / self._seconds if self._seconds < math.inf else 0
        done = max(self._trials / self._most_trials, spent, len(self._results) / len(self._kernels))
        self._report(Progress(kernel.task.name, min(done, 1), kernel.trials, kernel.best_seconds))
