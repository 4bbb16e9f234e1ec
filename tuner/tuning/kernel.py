"""The tuning of one kernel: its trials, and the play-off that ends them."""

import itertools
import logging
import math
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tuner.backends.runtime.plan import Plan
from tuner.database.choosing.lookup import Choice, Lookup, none_right
from tuner.database.records import Phase, Task, config_text
from tuner.database.sql.reader import Reader
from tuner.errors import InvalidKernelError, NotTunedError, TunerError
from tuner.measure.answers import checks_for
from tuner.measure.bench import Bench
from tuner.measure.worker import Measure, Outcome, Setup
from tuner.search.domains import SpaceDomain
from tuner.search.study import Search
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.cost_features import describer
from tuner.templates.scheduling.space import ALGORITHM, Config
from tuner.tuning.experience import Experience, costs, usual_seconds
from tuner.tuning.jobs import Budget, Job, KernelResult
from tuner.tuning.recorder import Recorder
from tuner.tuning.verdict import judge

FIRST_TIMEOUT = 300.0
"""Seconds allowed until some candidate has shown how long a trial takes."""
LEAST_TIMEOUT = 20.0
_TIMEOUT_FACTOR = 10
_LEADERS = 4
_MOST_SLOWDOWN = 1.15
"""A config that took this many times as long as the best does not enter the play-off."""
_RUNS_PER_ENTRANT = 20


class TuningContext(NamedTuple):
    """What all the kernels on one bench share."""

    bench: Bench
    budget: Budget
    recorder: Recorder
    experience: Experience


class KernelTuning:
    def __init__(self, context: TuningContext, job: Job, uses: int, reader: Reader, lookup: Lookup) -> None:
        self._context, self._job, self._uses = context, job, uses
        self.schedule = schedule_for(job.workload, context.bench.device)
        self.task = Task.of(self.schedule, job.name)
        self._default = self.schedule.space.default
        self._earlier: Choice | None = None  # stays None if `compile` has only wrong configs for it
        with suppress(NotTunedError):
            self._earlier = lookup.choose(self.schedule)
        records = (*reader.records(self.task, "search"), *reader.records(self.task, "playoff"))
        self._records = [record for record in records if record.status != "wrong"]
        standing = reader.verdicts(reader.as_recorded(self.task)).standing
        verdicts = [each for each in standing if each.config in self.schedule.space]
        self._wrong = [each.config for each in verdicts if not each.is_provisional]
        doubted = {config_text(each.config): each.config for each in verdicts if each.config not in self._wrong}
        self._retries = [config for config in doubted.values() if config != self._default]
        self._retried: list[tuple[Config, float]] = []
        self._default_works: bool | None = None  # None until it has been tried
        defaults = [record.seconds for record in self._records if record.config == self._default]
        if self._default in self._wrong:
            self._default_works = False
        elif defaults and all(defaults) and self._default not in doubted.values():
            self._default_works = True  # a default that failed is retried: it may have been killed or starved
        self._has_checked_default = False
        self._search: Search | None = None
        self._setup: Setup | None = None
        self._timeout = FIRST_TIMEOUT
        self._default_seconds: float | None = None
        self._last_failure = "every config has failed before"
        self._trial_seconds = 0.0
        self.trials = self.failed = 0
        self.is_done = False
        """Whether the search has converged, or has exhausted the space."""

    # Estimates that `Allocation` uses to share the time between kernels.

    @property
    def best_seconds(self) -> float | None:
        best = min((cost for _, cost in self._leaders()), default=None)
        return best and best * (self._default_seconds or 1.0)

    @property
    def saving_rate(self) -> float:
        """The seconds that each second of further search is expected to take off a run of the program."""
        if self._search is None or self.best_seconds is None:
            return math.inf
        return self._uses * self.best_seconds * self._search.expected_improvement / self._trial_seconds

    def closing_seconds(self, heat_seconds: float) -> float:
        """How long the play-off would take, if its heats get `heat_seconds` in all."""
        entrants = len(self._entrants(_LEADERS))
        return heat_seconds + entrants * self._entry_seconds if entrants > 1 else 0

    @property
    def _entry_seconds(self) -> float:
        return 0.8 * self._trial_seconds + _RUNS_PER_ENTRANT * (self.best_seconds or 0)

    @property
    def held_bytes(self) -> int:
        return self._setup.nbytes if self._setup else 0

    def drop_data(self) -> None:
        self._setup = None

    # Trials.

    def step(self, most: int, seconds_left: float) -> None:
        """Runs up to `most` trials at once. The default goes first and alone, since it is the others' baseline."""
        if self._default_works is None:
            self._try([(self._default, None)], lambda _, cost: setattr(self, "_default_works", cost < math.inf))
            return
        if self._retries:  # an older check rejected these
            configs = self._retries[: min(most, self._context.bench.width)]
            self._try([(c, None) for c in configs], lambda number, cost: self._retried.append((configs[number], cost)))
            done = [config for config, _ in self._retried]
            self._retries = [config for config in self._retries if config not in done]
            return
        search = self._search = self._search or self._start_search(seconds_left)
        proposals = list(itertools.islice(iter(search.ask, None), min(most, self._context.bench.width)))
        self._try([each[:2] for each in proposals], lambda number, cost: search.tell(proposals[number], cost))
        self._context.experience.forget(self.task)
        self.is_done = not proposals or search.has_converged

    def _start_search(self, seconds_left: float) -> Search:
        # Learning from 300 trials takes about a tenth of a second.
        hints, priors = self._context.experience.advise(self.schedule, int(min(max(300 * seconds_left, 300), 4000)))
        # The models know nothing of an algorithm until it has been measured, so each one's default is a hint.
        hints += [self.schedule.space.fit({ALGORITHM: name}) for name in self.schedule.algorithms]
        domain, budget = SpaceDomain(self.schedule.space, describer(self.schedule)), self._context.budget
        others = [record for record in self._records if record.config != self._default]
        if self._default_works:
            measured = [
                *costs(others, usual_seconds(self._records, self._default) or self._default_seconds),
                (self._default, 1.0),
            ]
        else:
            measured = [*((record.config, record.seconds or math.inf) for record in others), (self._default, math.inf)]
        measured += [*self._retried, *((config, math.inf) for config in self._wrong)]
        self._records = []
        return Search(domain, budget.seed, budget.sampler, measured, hints, priors)

    def _try(self, configs: Sequence[tuple[Config, float | None]], tell: Callable[[int, float], None]) -> None:
        """Measures and records configs, each given with its predicted cost. `tell` gets each one's index and cost."""
        setup, started = self._data(), time.monotonic()
        best, plans = min((cost for _, cost in self._leaders()), default=math.inf), [self._plan(c) for c, _ in configs]
        baseline = self._baseline if self._default_works else None
        requests = [Measure(plan, baseline, best) for plan in plans if isinstance(plan, Plan)]
        measured = iter(self._context.bench.measure(setup, requests, self._timeout))
        for number, ((config, predicted), plan) in enumerate(zip(configs, plans, strict=True)):
            outcome = next(measured) if isinstance(plan, Plan) else plan
            if outcome is None:
                continue
            if config == self._default:
                outcome, self._has_checked_default = outcome._replace(baseline_seconds=outcome.seconds), True
            unit = outcome.baseline_seconds or (None if baseline else 1.0)
            self._record("search", config, outcome, predicted * unit if predicted and unit else None)
            tell(number, outcome.seconds / unit if outcome.seconds and unit else math.inf)
            self._default_seconds = outcome.baseline_seconds or self._default_seconds
            self.trials += 1
            self.failed += outcome.seconds is None
            if outcome.seconds:
                taken = time.monotonic() - started
                if self._timeout == FIRST_TIMEOUT:
                    self._timeout = max(LEAST_TIMEOUT, _TIMEOUT_FACTOR * taken)
                # The first trials also start the worker and build the baseline, so the average soon drops them.
                self._trial_seconds += (taken - self._trial_seconds) * (1 if self.trials <= 3 else 0.2)

    @cached_property
    def _baseline(self) -> Plan:
        return self.schedule.plan(self._default)

    def _data(self) -> Setup:
        if self._setup is None:
            rng = np.random.default_rng(self._context.budget.seed)
            given = self._job.data(rng) if self._job.data else None
            self._setup = Setup(uuid.uuid4().hex, checks_for(self.schedule, given, rng, self._job.constants))
        return self._setup

    def _plan(self, config: Config) -> Plan | Outcome:
        try:
            return self.schedule.plan(config)
        except InvalidKernelError as error:
            return Outcome("error", message=str(error))

    def _record(self, phase: Phase, config: Config, outcome: Outcome, predicted: float | None = None) -> None:
        self._context.recorder.add(self.task, phase, config, outcome, predicted)
        if outcome.status == "wrong":
            self._wrong.append(config)
        if outcome.seconds is None:
            self._last_failure = f"{outcome.status}: {outcome.message}"

    # The play-off.

    def _leaders(self) -> list[tuple[Config, float]]:
        if self._search:
            return self._search.leaders(_LEADERS)
        measured = [(self._default, 1.0)] * bool(self._default_works) + self._retried
        return sorted((each for each in measured if each[1] < math.inf), key=lambda each: each[1])[:_LEADERS]

    def _entrants(self, most_leaders: int) -> list[Config]:
        leaders = self._leaders()
        configs = [self._default if self._default_works else None, self._earlier.config if self._earlier else None]
        configs += [config for config, cost in leaders[:most_leaders] if cost < _MOST_SLOWDOWN * leaders[0][1]]
        return [
            config for n, config in enumerate(configs) if config is not None and config not in configs[:n] + self._wrong
        ]

    def close(self, heat_seconds: float, seconds_left: float) -> KernelResult:
        """The leaders, the earlier best and the default are timed side by side, and the winner is recorded."""
        if not (self.trials or self.is_done):  # the time ran out before its turn
            if self._earlier is None:
                raise none_right(self.schedule)
            return KernelResult(
                self.task.name, 0, 0, None, self._earlier.seconds, self._earlier.config or self._default
            )
        affordable = (seconds_left - heat_seconds) / max(self._entry_seconds, 1e-3)
        entrants = self._entrants(_LEADERS if affordable > _LEADERS else max(1, int(affordable)))
        if entrants == [self._default] and self._default_seconds and self._has_checked_default:
            return self._record_winner(self._default, self._default_seconds, self._default_seconds)

        bench = self._context.bench
        failures, heats = bench.play_off(
            self._data(), list(map(self.schedule.plan, entrants)), heat_seconds, self._timeout
        )
        for number, outcome in failures.items():
            self._record("playoff", entrants[number], outcome)
        entrants = [config for number, config in enumerate(entrants) if number not in failures]
        if not entrants:
            raise TunerError(
                f"no config of {self._job.workload} ran correctly on {bench.device} ({self._last_failure})"
            )
        held = self._earlier.config if self._earlier and self._earlier.has_won else None
        default, earlier = (entrants.index(c) if c in entrants else None for c in (self._default, held))
        winner, seconds, crowding = judge(heats, default, earlier, bench.device.threads if bench.device.is_host else 1)
        if crowding > 1 and winner in (default, earlier) and min(seconds) < 0.95 * seconds[winner]:
            logging.getLogger("tuner").warning(
                "%s: other processes were using the cores, so a config that seemed faster was not trusted. "
                "Tune again when the machine is quiet.",
                self.task.name.encode("unicode_escape").decode(),
            )
        default_seconds = None if default is None else seconds[default]
        for config, taken in zip(entrants, seconds, strict=True):
            self._record("playoff", config, Outcome("ok", taken, default_seconds))
        return self._record_winner(entrants[winner], seconds[winner], default_seconds)

    def _record_winner(self, config: Config, seconds: float, default_seconds: float | None) -> KernelResult:
        self._record("winner", config, Outcome("ok", seconds, default_seconds))
        self.drop_data()
        ordered = self.schedule.space.fit(config)
        return KernelResult(self.task.name, self.trials, self.failed, default_seconds, seconds, ordered)
