"""Shares a budget between the programs and the kernels on one bench."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from tuner.compiled.explanation import format_seconds
from tuner.errors import TunerError
from tuner.measure.bench import Bench
from tuner.measure.device_lock import OutOfTime
from tuner.tuning.kernels.kernel import KernelTuning
from tuner.tuning.kernels.prospects import headrooms
from tuner.tuning.programs.program import ProgramTuning
from tuner.tuning.terms import DEFAULT_SECONDS, Budget, Job, Progress

_PROFILE_SHARE = 0.6
"""A program that takes more of the time than this to compile is not run as a whole."""
_LOWERING_SHARE = 0.12
_RACING_SHARE = 0.1
_OPENING_SHARE = 0.4
_HINTS_SHARE = 0.7
_TRIALS_IN_A_ROW = 8
"""Trials that a kernel gets in a row, since switching to another kernel means sending that one's data."""
_WORTH_SHARING = 0.97
"""A config that takes less than this share of the default's time is tried on similar kernels."""
_MOST_HEAT_SECONDS = 1.2
_MOST_RACING_SECONDS = 30.0
_MOST_HELD_BYTES = 2 << 30
_GRACE_SECONDS = 10.0
"""How long past the deadline a run waits for the device lock, if it would otherwise have no result."""


class Allocation:
    def __init__(
        self, programs: Sequence[ProgramTuning], bench: Bench, budget: Budget, report: Callable[[Progress], None]
    ) -> None:
        self._programs, self._bench, self._report = programs, bench, report
        self.kernels = self._in_use()
        self._most_trials = budget.trials or math.inf
        self._seconds = budget.seconds or (math.inf if budget.trials else DEFAULT_SECONDS * len(self.kernels))
        self._deadline = budget.started + self._seconds
        self._heat_seconds = min(_MOST_HEAT_SECONDS, self._seconds / len(self.kernels) / 12)
        self._reserved: dict[object, float] = {}  # the time reserved for each pending play-off
        self._numbers: dict[KernelTuning, int] = {}  # in the order in which they are first shown
        self._trials = 0
        self._busy = self._waiting = 0.0

    def _in_use(self) -> list[KernelTuning]:
        """The kernels of the programs as they are lowered now, each told of its uses."""
        uses = dict[KernelTuning, list[Job]]()
        for program in self._programs:
            kernels, earlier = program.kernels(), set(uses) if program.is_alternative else set()
            for job in filter(None, program.lowered.jobs):
                if (kernel := kernels[job.workload.key]) not in earlier:
                    uses.setdefault(kernel, []).append(job)
        for kernel, jobs in uses.items():
            kernel.uses = jobs
        return list(uses)

    def run(self) -> None:
        """Afterwards each of the `kernels` has its result."""
        with suppress(OutOfTime):
            self._open_programs()
            self._search_kernels()
        is_idle = not self._trials and not any(kernel.result for kernel in self.kernels)
        if is_idle and not any(program.is_profiled for program in self._programs):
            raise TunerError("another tuning run held the device for all of this one's time; try again when it ends")
        for program in self._programs:
            if program.is_profiled:
                self._show(f"play-off of {program.title}")
                self._reserved.pop(program, None)
                with self._closing():
                    program.close(self._racing_seconds, time.monotonic() + self._seconds_left())
        self.kernels = self._in_use()
        for kernel in self.kernels:
            self._close(kernel)

    @property
    def _racing_seconds(self) -> float:
        """For the races at the end of one program's tuning."""
        seconds = self._seconds if self._seconds < math.inf else self._busy
        return min(_RACING_SHARE * seconds / len(self._programs), _MOST_RACING_SECONDS)

    def _open_programs(self) -> None:
        wholes = [program for program in self._programs if program.is_whole]
        for number, program in enumerate(wholes):
            self._show(f"profiling {program.title}")
            with self._turn():
                program.profile(time.monotonic() + _PROFILE_SHARE * self._seconds_left() / (len(wholes) - number))
            if not program.is_profiled:
                continue
            self._reserved[program] = program.closing_seconds(self._racing_seconds)
            if self._most_trials >= _TRIALS_IN_A_ROW / 2 * len(self.kernels):
                with self._turn():
                    deadline = time.monotonic() + _LOWERING_SHARE * self._seconds_left() / len(wholes)
                    program.search_lowering(deadline, partial(self._show, f"fusion and layouts of {program.title}"))
        self.kernels = self._in_use()

    def _search_kernels(self) -> None:
        """Trials go where they are expected to save the most. Assured kernels get some first."""
        self.kernels.sort(key=lambda kernel: -kernel.program_seconds)
        assured = sorted((each for each in self.kernels if each.is_assured), key=lambda kernel: kernel.all_trials)
        for number, kernel in enumerate(assured):
            share = _OPENING_SHARE / (len(assured) - number * _OPENING_SHARE)
            trials = min(_TRIALS_IN_A_ROW, max(1, self._trials_left(kernel) / (len(assured) - number)))
            if self._seconds_left() > 0 or not number:
                self._search(kernel, int(trials), share * self._seconds_left())
        self._try_hints()
        while kernel := self._most_promising():  # type: ignore[assignment]
            self._search(kernel, int(min(max(_TRIALS_IN_A_ROW, 2 * self._bench.width), self._trials_left(kernel))))
        for kernel in sorted(self.kernels, key=lambda kernel: kernel.opening_seconds):
            is_owed = self._most_trials < math.inf and not kernel.is_checked and self._seconds_left() > 0
            if is_owed or not (self._trials or any(program.is_profiled for program in self._programs)):
                self._search(kernel, 1)

    def _try_hints(self) -> None:
        """What won on a similar kernel is the likeliest gain, so each such config gets a trial before any search."""
        end = time.monotonic() + _HINTS_SHARE * self._seconds_left()
        for kernel in self.kernels:
            trials, needed = 2 - kernel.is_checked, kernel.opening_seconds + 2 * kernel.trial_seconds
            if kernel.has_hint and trials <= self._trials_left(kernel) and time.monotonic() + needed < end:
                self._search(kernel, trials)

    def _trials_left(self, kernel: KernelTuning) -> float:
        """Each kernel whose default has not been checked keeps one trial, unless it has had its opening."""
        owed = sum(not (each.is_checked or each.is_assured) for each in self.kernels if each is not kernel)
        return self._most_trials - self._trials - owed

    def _most_promising(self) -> KernelTuning | None:
        """The kernel with the highest `time * headroom * expected_improvement / trial_cost` that there is time for."""
        seconds, headroom = self._seconds_left(), headrooms(self.kernels)

        def priority(kernel: KernelTuning) -> tuple[float, int]:
            cost = kernel.trial_seconds + kernel.opening_seconds / (2 * _TRIALS_IN_A_ROW)
            return kernel.program_seconds * headroom[kernel] * kernel.expected_improvement / cost, -kernel.trials

        def fits(kernel: KernelTuning) -> bool:
            needed = kernel.opening_seconds + kernel.trial_seconds * (0.5 if kernel.trials else 3)
            return needed < seconds and self._trials_left(kernel) >= 1

        return max(filter(fits, (k for k in self.kernels if not (k.is_done or k.result))), key=priority, default=None)

    def _seconds_left(self) -> float:
        """The time left for searching. Play-offs are assumed to wait for the device lock as much as trials have."""
        slowdown = 1 + self._waiting / max(self._busy, 1.0)
        return self._deadline - time.monotonic() - slowdown * sum(self._reserved.values())

    @contextmanager
    def _turn(self) -> Iterator[None]:
        asked = time.monotonic()
        with self._bench.turn(self._deadline + (0 if self._trials else _GRACE_SECONDS)):
            started = time.monotonic()
            yield
        self._waiting, self._busy = self._waiting + started - asked, self._busy + time.monotonic() - started

    def _search(self, kernel: KernelTuning, trials: int, seconds: float = math.inf) -> None:
        """Searches one kernel for up to `trials` trials or `seconds` seconds, but for at least one trial."""
        end, goal, cost = time.monotonic() + seconds, kernel.trials + trials, kernel.best[1]
        if sum(each.held_bytes for each in self.kernels) > _MOST_HELD_BYTES:
            for other in self.kernels:
                if other is not kernel:
                    other.drop_data()
        while True:
            before = kernel.trials
            self._show_kernel(kernel)
            with self._turn():
                left = self._seconds_left()
                affordable = max(1, min(left, end - time.monotonic()) / kernel.trial_seconds)
                has_result = self._trials or any(program.is_profiled for program in self._programs)
                deadline = time.monotonic() + max(left, 0) + self._seconds / 30 if has_result else math.inf
                most = int(min(goal - kernel.trials, self._bench.width, affordable))
                kernel.step(most, left / len(self.kernels), deadline)
                self._trials += kernel.trials - before
                self._reserve(kernel)
            if kernel.is_done or kernel.trials >= goal or time.monotonic() > end or self._seconds_left() <= 0:
                break
        if kernel.best[1] < min(cost, _WORTH_SHARING):
            for other in self.kernels:
                if other is not kernel and not other.result:
                    other.learn_from(kernel)
        if kernel.is_done and not kernel.shares:
            self._close(kernel)

    def _reserve(self, kernel: KernelTuning) -> None:
        for program in self._programs:
            if program in kernel.shares:
                self._reserved[program] = program.closing_seconds(self._racing_seconds)
        if not kernel.shares:
            self._reserved[kernel] = kernel.closing_seconds(self._heat_seconds)

    @contextmanager
    def _closing(self) -> Iterator[None]:
        try:
            with self._bench.turn(max(self._deadline, time.monotonic()) + _GRACE_SECONDS):
                yield
        except OutOfTime:
            raise TunerError(
                "another tuning run holds the device, so there was no play-off; the records are kept"
            ) from None

    def _close(self, kernel: KernelTuning) -> None:
        if not kernel.result:
            self._reserved.pop(kernel, None)
            self._show_kernel(kernel)
            with self._closing():
                kernel.close(self._heat_seconds, self._seconds_left())

    def _show_kernel(self, kernel: KernelTuning) -> None:
        number = self._numbers.setdefault(kernel, len(self._numbers) + 1)
        stage = f"kernel {number} of {max(len(self.kernels), number)}: {kernel.task.name}"
        self._show(stage, f"{kernel.trials} trials, best {format_seconds(kernel.best_seconds)}" * bool(kernel.trials))

    def _show(self, stage: str, detail: str = "") -> None:
        spent = 1 - (self._deadline - time.monotonic()) / self._seconds if self._seconds < math.inf else 0
        closed = sum(kernel.result is not None for kernel in self.kernels) / len(self.kernels)
        self._report(Progress(min(max(self._trials / self._most_trials, spent, closed), 1), stage, detail))
