"""The tuning of one kernel: its trials, and its winner."""

import itertools
import logging
import math
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from tuner.backends.runtime.plan import Plan
from tuner.database.choosing.lookup import none_right
from tuner.database.choosing.nearness import carry_over, distance
from tuner.database.records import Task, config_text
from tuner.errors import ClusterError, DatabaseError, InvalidKernelError, TunerError
from tuner.measure.answers import Checks
from tuner.measure.bench import Bench
from tuner.measure.worker import Measure, Outcome, Setup
from tuner.search.domains import SpaceDomain
from tuner.search.study import Search, usual_improvement
from tuner.templates.evaluation import reference_seconds
from tuner.templates.operators.custom import CustomElementwise, CustomTemplate
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.cost_features import describer, estimated_seconds
from tuner.templates.scheduling.space import ALGORITHM, Config
from tuner.tuning.kernels.experience import Experience, costs, usual_seconds
from tuner.tuning.kernels.history import History
from tuner.tuning.recorder import Recorder
from tuner.tuning.terms import Budget, Job, KernelResult
from tuner.tuning.verdict import judge

FIRST_TIMEOUT = 300.0
"""Seconds allowed until some candidate has shown how long a trial takes."""
LEAST_TIMEOUT = 20.0
_TIMEOUT_FACTOR = 10
_LEADERS = 4
_MOST_SLOWDOWN = 1.15
"""A config that took this many times as long as the best does not enter the play-off."""
_LEAST_PROMISE = 0.99
"""A config enters its program's play-off only if it took less than this share of the default's time."""
_CLEAR_LEAD = 0.95
_RUNS_PER_ENTRANT = 20
_REFERENCES = 8
"""Computing the answers of all checks takes about as long as so many evaluations."""
_MOST_APART = 5.0
_MOST_ESTIMATED_SLOWDOWN = 1.25
"""In a program of many kernels, an algorithm that is estimated to be slower than this is left to the search."""


class TuningContext(NamedTuple):
    """What all the kernels on one bench share."""

    bench: Bench
    budget: Budget
    recorder: Recorder
    experience: Experience


class KernelTuning:
    def __init__(self, context: TuningContext, job: Job) -> None:
        self._context, self.job = context, job
        self.schedule = schedule_for(job.workload, context.bench.device)
        self.task = Task.of(self.schedule, job.name)
        self.default = self.schedule.space.default
        self.uses: list[Job] = []
        self.shares: dict[object, float] = {}
        """For each program that has been profiled, the seconds that all its uses of the kernel take."""
        self.is_unreached = False
        """Whether its program was profiled, and did not run it."""
        self.result: KernelResult | None = None
        self._history = history = History(context.recorder, self.schedule, self.task)
        self._earlier, self._default_works = history.earlier, history.default_works
        self._queued = [config for config in history.doubted if config != self.default]
        """Tried before any search starts: configs that an older check rejected, and the one that `compile` borrows."""
        if self.has_hint and self.earlier:
            self._queued.append(self.earlier)
        self._dequeued: list[tuple[Config, float]] = []
        self._has_checked_default = False
        self._suggested: list[tuple[Config, float]] = []  # each with the fraction that it is expected to save
        self._search: Search | None = None
        self._checks: Checks | None = None
        self._setup: Setup | None = None
        self._baseline: Plan | None = None
        self._timeout = FIRST_TIMEOUT
        self._default_seconds: float | None = None
        self._trial_seconds = 0.0
        self.trials = self.failed = 0
        self.is_done = False
        """Whether the search has converged, or has exhausted the space."""

    @property
    def earlier(self) -> Config | None:
        """The config that `compile` had for it before this run, if that was not simply the default."""
        return self._earlier and self._earlier.config

    @property
    def has_hint(self) -> bool:
        """Whether `compile` takes its config from another task's record, and it has not been tried here."""
        if not self.earlier or self.earlier == self.default or self._context.budget.sampler != "model":
            return False
        return config_text(self.earlier) not in self._history.measured

    @property
    def has_won(self) -> bool:
        return bool(self._earlier and self._earlier.has_won)

    @property
    def may_use_default(self) -> bool:
        is_trusted = self.default not in self._history.doubted if self._default_works is None else self._default_works
        return is_trusted and self._earlier is not None

    @property
    def is_assured(self) -> bool:
        """Whether it gets trials whatever its time: as a whole program, with a user's own operator, or unreached."""
        is_custom = any(isinstance(node.op, CustomTemplate | CustomElementwise) for node in self.job.workload.nodes)
        return is_custom or self.is_unreached or any(job.program_bytes is None for job in self.uses)

    @property
    def is_checked(self) -> bool:
        return self._default_works is not None

    @property
    def all_trials(self) -> int:
        """With those of earlier runs."""
        return len(self._history.measured)

    @property
    def is_searched(self) -> bool:
        is_spent = self.is_done or self.schedule.space.size == 1
        return (
            is_spent
            or self.has_won
            or bool(self._history.measured - {config_text(self.default)})
            or bool(self._history.wrong)
        )

    # Estimates that `Allocation` uses to share the time between kernels.

    @property
    def best(self) -> tuple[Config, float]:
        """The fastest config so far, and its time as a multiple of the default's."""
        return next(iter(self._leaders()), (self.default, 1.0))

    @property
    def best_seconds(self) -> float | None:
        best = min((cost for _, cost in self._leaders()), default=None)
        return (best and self.trials and best * (self._default_seconds or 1.0)) or None

    @property
    def program_seconds(self) -> float:
        """The time of all its uses: as profiled, else as measured alone, else as estimated."""
        if self.shares:
            return sum(self.shares.values())
        return len(self.uses) * (self.best_seconds or self._estimated_seconds)

    @cached_property
    def _estimated_seconds(self) -> float:
        return estimated_seconds(self.schedule, self.default)

    @property
    def expected_improvement(self) -> float:
        """The fraction of its time that the next trial is expected to save."""
        own = self._search.expected_improvement if self._search else usual_improvement(max(self.all_trials, 1))
        return max([own, *(saving for _, saving in self._suggested)])

    @property
    def trial_seconds(self) -> float:
        return self._trial_seconds or 0.1 + _RUNS_PER_ENTRANT * self.program_seconds / max(len(self.uses), 1)

    @property
    def opening_seconds(self) -> float:
        """Roughly how long it takes to compute the answers that its next trial is checked against."""
        return 0 if self._checks else _REFERENCES * reference_seconds(self.job.workload)

    def closing_seconds(self, heat_seconds: float) -> float:
        """How long a play-off of its own would take, if its heats get `heat_seconds` in all."""
        entrants = len(self._entrants(_LEADERS)) if self.trials else 0
        return heat_seconds + entrants * self._entry_seconds if entrants > 1 else 0

    @property
    def _entry_seconds(self) -> float:
        return 0.8 * self._trial_seconds + _RUNS_PER_ENTRANT * (self.best_seconds or 0)

    @property
    def held_bytes(self) -> int:
        return self._checks.nbytes if self._checks else 0

    def drop_data(self) -> None:
        self._checks = self._setup = None

    def learn_from(self, other: "KernelTuning") -> None:
        """Makes the best config of a similar kernel one of this one's next trials."""
        (config, cost), apart = other.best, distance(self.task, other.task)
        if apart < _MOST_APART and self._context.budget.sampler == "model":
            config = carry_over(config, other.schedule, self.schedule.space)
            if config != self.default and config_text(config) not in self._history.measured:
                self._suggested = sorted([*self._suggested, (config, (1 - cost) / (1 + apart))], key=itemgetter(1))[-2:]

    # Trials.

    def step(self, most: int, seconds: float, deadline: float) -> None:
        """Runs up to `most` trials at once. The default goes first and alone, since it is the others' baseline.

        The kernel may expect `seconds` more in all. A trial that lasts past the `deadline` is dropped.
        """
        if self._default_works is None:
            self._try(
                [(self.default, None)], lambda _, cost: setattr(self, "_default_works", cost < math.inf), deadline
            )
            return
        if self._queued:
            configs = self._queued[:most]
            self._try([(c, None) for c in configs], lambda n, cost: self._dequeued.append((configs[n], cost)), deadline)
            done = [config for config, _ in self._dequeued]
            self._queued = [config for config in self._queued if config not in done]
            return
        search = self._search = self._search or self._start_search(seconds)
        for config, _ in self._suggested:
            search.suggest(config)
        self._suggested = []
        proposals = list(itertools.islice(iter(search.ask, None), most))
        self._try([each[:2] for each in proposals], lambda n, cost: search.tell(proposals[n], cost), deadline)
        self._context.experience.forget(self.task)
        self.is_done = not proposals or search.has_converged

    def _start_search(self, seconds: float) -> Search:
        # Learning from 300 trials takes about a tenth of a second.
        hints, priors = self._context.experience.advise(self.schedule, int(min(max(300 * seconds, 300), 4000)))
        # The models know nothing of an algorithm until it has been measured, so each one's default is a hint.
        defaults = (self.schedule.space.fit({ALGORITHM: name}) for name in self.schedule.algorithms)
        limit = math.inf if self.is_assured else _MOST_ESTIMATED_SLOWDOWN * self._estimated_seconds
        defaults = (config for config in defaults if estimated_seconds(self.schedule, config) <= limit)
        hints = [*filter(None, [self.earlier]), *hints, *defaults]
        domain, budget = SpaceDomain(self.schedule.space, describer(self.schedule)), self._context.budget
        others = [record for record in self._history.records if record.config != self.default]
        if self._default_works:
            measured = [
                *costs(others, usual_seconds(self._history.records, self.default) or self._default_seconds),
                (self.default, 1.0),
            ]
        else:
            measured = [*((record.config, record.seconds or math.inf) for record in others), (self.default, math.inf)]
        measured += [*self._dequeued, *((config, math.inf) for config in self._history.wrong)]
        self._history.records = []
        return Search(domain, budget.seed, budget.sampler, measured, hints, priors)

    def _try(
        self, configs: Sequence[tuple[Config, float | None]], tell: Callable[[int, float], None], deadline: float
    ) -> None:
        """Measures and records configs, each given with its predicted cost. `tell` gets each one's index and cost."""
        if not configs:
            return
        bench, setup, started = self._context.bench, self._data([config for config, _ in configs]), time.monotonic()
        is_opening = not self.trials
        needs_baseline = bool(self._default_works) and self._baseline is None
        plans = self._built([self.default] * needs_baseline + [config for config, _ in configs], deadline)
        if needs_baseline:
            plan = plans.pop(0)
            self._baseline = plan if isinstance(plan, Plan) else self.schedule.plan(self.default)
        best, baseline = self.best[1] if self._leaders() else math.inf, self._baseline if self._default_works else None
        requests = [Measure(plan, baseline, best) for plan in plans if isinstance(plan, Plan)]
        measured = iter(bench.measure(setup, requests, self._timeout, deadline))
        for number, ((config, predicted), plan) in enumerate(zip(configs, plans, strict=True)):
            outcome = next(measured) if isinstance(plan, Plan) else plan
            if outcome is None:
                continue
            if config == self.default:
                outcome, self._has_checked_default = outcome._replace(baseline_seconds=outcome.seconds), True
                self._baseline = plan if isinstance(plan, Plan) else None
            unit = outcome.baseline_seconds or (None if baseline else 1.0)
            self._history.add("search", config, outcome, predicted * unit if predicted and unit else None)
            tell(number, outcome.seconds / unit if outcome.seconds and unit else math.inf)
            self._default_seconds = outcome.baseline_seconds or self._default_seconds
            self.trials += 1
            self.failed += outcome.seconds is None
            if outcome.seconds and self._timeout == FIRST_TIMEOUT:
                self._timeout = max(LEAST_TIMEOUT, _TIMEOUT_FACTOR * (time.monotonic() - started))
        # The first trial also starts the worker and sends the data, so the average soon drops it.
        taken = (time.monotonic() - started) / len(configs)
        self._trial_seconds += (taken - self._trial_seconds) * (1 if is_opening or self.trials <= 5 else 0.3)

    def _data(self, configs: Sequence[Config]) -> Setup:
        """What the worker needs to check and time these configs."""
        job, rng = self.job, np.random.default_rng(self._context.budget.seed)
        checks = self._checks = self._checks or Checks(self.schedule, job.data(rng), rng, job.constants)
        for config in (self.default, *configs):
            checks[self.schedule.configured(config).algorithm.name]
        if self._setup is None or self._setup.checks.keys() != checks.made.keys():
            self._setup = Setup(uuid.uuid4().hex, dict(checks.made), tuple(job.constants), job.program_bytes)
        return self._setup

    def _built(self, configs: Sequence[Config], deadline: float) -> list[Plan | Outcome | None]:
        """None stands for a config that there was no time to build."""
        invalid = dict[int, Outcome]()

        def plans() -> Iterator[Plan]:
            for number, config in enumerate(configs):
                try:
                    yield self.schedule.plan(config)
                except InvalidKernelError as error:
                    invalid[number] = Outcome("error", message=str(error))

        built = iter(self._context.bench.build(plans(), True, self._timeout, deadline))
        return [invalid.get(number) or next(built) for number in range(len(configs))]

    # The play-off.

    def _leaders(self) -> list[tuple[Config, float]]:
        if self._search:
            return self._search.leaders(_LEADERS)
        measured = [(self.default, 1.0)] * bool(self._default_works) + self._dequeued
        return sorted((each for each in measured if each[1] < math.inf), key=lambda each: each[1])[:_LEADERS]

    def _entrants(self, most_leaders: int) -> list[Config]:
        leaders = self._leaders()
        configs = [self.default if self._default_works else None, self._earlier.config if self._earlier else None]
        configs += [config for config, cost in leaders[:most_leaders] if cost < _MOST_SLOWDOWN * leaders[0][1]]
        return [
            config
            for n, config in enumerate(configs)
            if config is not None and config not in configs[:n] + self._history.wrong
        ]

    def finalists(self, most: int) -> list[Config]:
        """For a play-off within its program: the default, the earlier config if it is checked, and those that led."""
        is_checked = self.has_won or (self.earlier and config_text(self.earlier) in self._history.passed)
        configs = [self.default, *([self.earlier] if self.earlier and is_checked else [])]
        configs += [config for config, cost in self._leaders() if cost < _LEAST_PROMISE]
        return [config for n, config in enumerate(configs) if config not in configs[:n] + self._history.wrong][:most]

    @property
    def choice_alone(self) -> tuple[Config, float | None]:
        """With no time to race its finalists: a clear leader and its speed-up, or else its earlier winner."""
        config, cost = self.best
        if cost < _CLEAR_LEAD:
            return config, 1 / cost
        return (self.earlier if self.has_won and self.earlier else self.default), None

    def record_play_off(self, configs: Sequence[Config], seconds: Sequence[float]) -> None:
        """The first config is the default."""
        for config, taken in zip(configs, seconds, strict=True) if configs[1:] and not self.result else ():
            self._history.add("playoff", config, Outcome("ok", taken, seconds[0]))

    def settle(self, config: Config | None, seconds: float, gain: float | None) -> None:
        """Records the config that it has in the winning version of its program, unless that is an unchecked hint."""
        if self.result:  # another program has it too
            return
        if config and config not in self.finalists(2 + _LEADERS):
            self.result = self._result(config, seconds, None)
        else:
            self._record_winner(config or self.default, seconds, seconds * (gain or self._history.earlier_gain or 1))

    def close(self, heat_seconds: float, seconds_left: float) -> None:
        """The leaders, the earlier best and the default are timed alone, side by side, and the winner is recorded."""
        try:
            self._play_off(heat_seconds, seconds_left)
        except (ClusterError, DatabaseError):
            raise
        except TunerError as error:
            self.result = replace(self._result(self.default, None, None), error=str(error))

    def _play_off(self, heat_seconds: float, seconds_left: float) -> None:
        if not (self.trials or self.is_done):  # the time ran out before its turn
            if self._earlier is None:
                raise none_right(self.schedule)
            self.result = self._result(self._earlier.config or self.default, self._earlier.seconds, None)
            return
        affordable = (seconds_left - heat_seconds) / max(self._entry_seconds, 1e-3)
        entrants = self._entrants(_LEADERS if affordable > _LEADERS else max(1, int(affordable)))
        if entrants == [self.default] and self._default_seconds and self._has_checked_default:
            self._record_winner(self.default, self._default_seconds, self._default_seconds)
            return

        bench = self._context.bench
        plans = list(map(self.schedule.plan, entrants))
        failures, heats = bench.play_off(self._data(entrants), plans, heat_seconds, self._timeout)
        for number, outcome in failures.items():
            self._history.add("playoff", entrants[number], outcome)
        entrants = [config for number, config in enumerate(entrants) if number not in failures]
        if not entrants:
            raise TunerError(
                f"no config of {self.job.workload} ran correctly on {bench.device} ({self._history.last_failure})"
            )
        held = self._earlier.config if self._earlier and self._earlier.has_won else None
        default, earlier = (entrants.index(c) if c in entrants else None for c in (self.default, held))
        winner, seconds, crowding = judge(heats, default, earlier, bench.device.threads if bench.device.is_host else 1)
        if crowding > 1 and winner in (default, earlier) and min(seconds) < 0.95 * seconds[winner]:
            logging.getLogger("tuner").warning(
                "%s: other processes were using the cores, so a config that seemed faster was not trusted. "
                "Tune again when the machine is quiet.",
                self.task.name.encode("unicode_escape").decode(),
            )
        default_seconds = None if default is None else seconds[default]
        for config, taken in zip(entrants, seconds, strict=True):
            self._history.add("playoff", config, Outcome("ok", taken, default_seconds))
        self._record_winner(entrants[winner], seconds[winner], default_seconds)

    def _record_winner(self, config: Config, seconds: float, default_seconds: float | None) -> None:
        beside = default_seconds if self.is_searched or config != self.default else None  # see `is_default_only`
        self._history.add("winner", config, Outcome("ok", seconds, beside))
        self.drop_data()
        self.result = self._result(config, seconds, default_seconds)

    def _result(self, config: Config, seconds: float | None, default_seconds: float | None) -> KernelResult:
        return KernelResult(
            name=self.task.name,
            trials=self.trials,
            failed=self.failed,
            default_seconds=default_seconds,
            best_seconds=seconds,
            config=self.schedule.space.fit(config),
            id=self.task.id,
            description=self.task.description,
            nodes=(),
            uses=0,
            is_searched=self.is_searched,
        )
