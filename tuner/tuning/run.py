"""A tuning run: shares the budget between kernels, and takes each through search and play-off."""

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tuner.backends.plan import Plan
from tuner.backends.targets import backend_for, resolve
from tuner.database.location import Database, locate
from tuner.database.lookup import Records
from tuner.database.store import Store
from tuner.errors import InvalidKernelError, TunerError
from tuner.measure.answers import check_for, random_array
from tuner.measure.supervisor import Supervisor
from tuner.measure.worker import Outcome, Setup
from tuner.search.study import Search
from tuner.templates.families import schedule_for
from tuner.templates.space import Config
from tuner.tuning.jobs import Budget, Job, KernelResult, Result

DEFAULT_SECONDS = 20.0
_LEADERS = 4
_PLAY_OFF_SECONDS = 1.0
_CLEAR_WIN = 0.99
"""A config must take less than this share of the default's time to replace it."""


class Progress(NamedTuple):
    name: str
    done: float  # of this kernel's budget, from 0 to 1
    trials: int
    best_seconds: float | None


class Run:
    def __init__(self, target: str | None, threads: int | None, db: Database, budget: Budget) -> None:
        self.where = resolve(target, threads)
        self.device = backend_for(*self.where).device
        self.budget = budget
        self.store = Store(locate(db), writes=True)
        self.id = self.store.start_run(self.where[0], budget.seed)

    def tune(self, jobs: Sequence[Job], report: Callable[[Progress], None] = lambda _: None) -> Result:
        """Each distinct workload gets an even share of what the ones before it have left."""
        distinct: dict[str, Job] = {}
        for job in jobs:
            distinct.setdefault(job.workload.key, job)
        budget = self.budget
        results: list[KernelResult] = []
        for job in distinct.values():
            left, now = len(distinct) - len(results), time.monotonic()
            trials, seconds = math.inf, DEFAULT_SECONDS if budget.trials is None else math.inf
            if budget.trials is not None:
                trials = max(1, (budget.trials - sum(result.trials for result in results)) // left)
            if budget.seconds is not None:
                seconds = max(budget.started + budget.seconds - now, 1e-3) / left
            results.append(_KernelRun(self, job, report).tune(trials, now, seconds))
        return Result(tuple(results))


class _KernelRun:
    def __init__(self, run: Run, job: Job, report: Callable[[Progress], None]) -> None:
        self.run, self.job, self.report = run, job, report
        self.name = job.name or job.workload.name
        self.schedule = schedule = schedule_for(job.workload, run.device)
        self.space = schedule.space
        self.task = run.store.task(job.workload, job.name, run.device, schedule.template, schedule.version)
        self.trials = self.failed = 0
        self.last_failure = "every config has failed before"

    def tune(self, trials: float, start: float, seconds: float) -> KernelResult:
        run, workload = self.run, self.job.workload
        self.report(Progress(self.name, 0, 0, None))
        # The user's data is timed, but may be too bland to show a fault, so random data is checked too.
        rng = np.random.default_rng(run.budget.seed)
        data = [self.job.data(rng)] if self.job.data else []
        data.append([random_array(slot.shape, slot.dtype, rng) for slot in workload.inputs])
        search = Search(self.space, run.store.history(self.task), run.budget.seed)
        playing = min(_PLAY_OFF_SECONDS, seconds / 12)

        with Supervisor(Setup(run.where, [check_for(workload, inputs) for inputs in data])) as supervisor:
            best, closing, searching = math.inf, 0.0, time.monotonic()
            # Even with no time left there is one trial, so that every kernel ends with a record.
            while self.trials < trials and (not self.trials or time.monotonic() + closing < start + seconds):
                config = search.ask()
                if config is None:
                    break
                plan = self.plan(config)
                outcome = supervisor.measure(plan, best) if isinstance(plan, Plan) else plan
                self.record("search", config, outcome)
                search.tell(outcome.seconds)
                self.trials += 1
                self.failed += outcome.seconds is None
                best, now = min(best, outcome.seconds or math.inf), time.monotonic()
                closing = playing + min(self.trials, _LEADERS + 1) * (now - searching) / (self.trials + 1)
                done = max(self.trials / trials, (now - start) / seconds)
                self.report(Progress(self.name, min(done, 1), self.trials, best if best < math.inf else None))
            result = self.play_off(supervisor, search.ranking(), playing)
        self.report(Progress(self.name, 1, self.trials, result.best_seconds))
        return result

    def plan(self, config: Config) -> Plan | Outcome:
        try:
            return self.schedule.plan(config)
        except InvalidKernelError as error:
            return Outcome("error", message=str(error))

    def record(self, phase: str, config: Config, outcome: Outcome) -> None:
        self.run.store.add_measurement(self.run.id, self.task, phase, config, *outcome)
        if outcome.seconds is None:
            self.last_failure = f"{outcome.status}: {outcome.message}"

    def play_off(self, supervisor: Supervisor, ranking: Sequence[tuple[Config, float]], seconds: float) -> KernelResult:
        """The leaders, the best of earlier runs and the default are timed side by side, and the winner is kept."""
        run, schedule, default = self.run, self.schedule, self.space.default
        working = [config for config, taken in ranking if taken < math.inf]
        with Records(run.store.location, run.device) as records:
            earlier = next(records.best(self.job.workload.key, schedule.template, schedule.version), [None])[0]
        entrants = [c for place, c in enumerate(working) if place < _LEADERS or c in (default, earlier)]
        outcomes = supervisor.play_off([schedule.plan(config) for config in entrants], seconds)
        times = []
        for config, outcome in zip(entrants, outcomes, strict=True):
            self.record("playoff", config, outcome)
            if outcome.seconds is not None:
                times.append((config, outcome.seconds))
        if not times:
            raise TunerError(f"no config of {self.job.workload} ran correctly on {run.device} ({self.last_failure})")
        default_seconds = next((taken for config, taken in times if config == default), None)
        config, best = min(times, key=lambda each: each[1] * (_CLEAR_WIN if each[0] == default else 1))
        run.store.add_winner(run.id, self.task, config, best, default_seconds)
        ordered = {name: config[name] for name in default}
        return KernelResult(self.name, self.trials, self.failed, default_seconds, best, ordered)
