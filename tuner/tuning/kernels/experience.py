"""What the records, the user's and the shipped ones, say about a kernel before it is searched."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

from tuner.backends.runtime.device import Device
from tuner.database.choosing.nearness import carry_over, distance
from tuner.database.choosing.shipped import shipped_trials, shipped_winners
from tuner.database.location import Location
from tuner.database.records import Record, Task
from tuner.database.sql.reader import Reader
from tuner.errors import ArgumentError, DatabaseError
from tuner.search.model import PriorTrials
from tuner.templates.operators.workload import Workload
from tuner.templates.scheduling.cost_features import describer
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import Config

_MOST_TASKS = 2000
_TRIALS_PER_TASK = 200
HINTS = 4


class Advice(NamedTuple):
    hints: list[Config]  # to try first
    priors: list[PriorTrials]  # for the cost model


def usual_seconds(records: Iterable[Record], default: Config) -> float | None:
    return next((record.seconds for record in records if record.config == default and record.seconds), None)


def costs(records: Iterable[Record], usual: float | None) -> list[tuple[Config, float]]:
    """Each config's time as a multiple of the default's, which holds from one day to the next.

    The default's time is the one measured alongside the config, or else `usual`. A failure costs infinity.
    """
    return [(each.config, (each.seconds or math.inf) / (each.default_seconds or usual or 1.0)) for each in records]


def prior_from(schedule: Schedule, measured: Iterable[tuple[Config, float]]) -> PriorTrials:
    """The measurements as training data for the cost model. Configs outside today's space are skipped."""
    prior, space, describe = PriorTrials([], [], [], schedule.space.default), schedule.space, describer(schedule)
    for config, cost in measured:
        with suppress(ArgumentError):
            prior.features.append(describe(space.read(config)))
            prior.configs.append(config)
            prior.costs.append(cost)
    return prior


class Experience:
    def __init__(self, location: Location, device: Device) -> None:
        self._location, self._device = location, device
        self._priors: dict[tuple[Location, Task], PriorTrials] = {}

    def advise(self, schedule: Schedule, trials: int) -> Advice:
        """Hints and training data from the nearest tasks, until about `trials` of their trials have been collected."""
        task, space = Task.of(schedule), schedule.space
        hints: list[Config] = []
        for place, other in itertools.islice(self._related(task, shipped_winners()), 3 * HINTS):
            with suppress(DatabaseError), Reader(place) as reader:
                for record in itertools.islice(reader.best(other), 2 if other.current.key == task.key else 1):
                    if other.current.key == task.key:
                        hints.append(space.fit(record.config))
                    elif len(hints) < HINTS and (source := other.schedule(self._device, schedule.workload)):
                        hints.append(carry_over(record.config, source, space))
                    hints = [each for n, each in enumerate(hints) if each != space.default and each not in hints[:n]]
        priors = []
        for place, other in self._related(task, shipped_trials()):
            if trials <= 0:
                break
            with suppress(DatabaseError):
                priors.append(self._prior(place, other, schedule.workload))
                trials -= max(len(priors[-1].costs), 10)
        return Advice(hints[: 2 * HINTS], priors)

    def forget(self, task: Task) -> None:
        """Drops a task's cached training data. Call it when the task has new records."""
        self._priors.pop((self._location, task), None)

    def _related(self, task: Task, shipped: list[Location]) -> Iterator[tuple[Location, Task]]:
        """The related tasks, nearest first. The task's own records are left out, since the search already has them."""
        found = []
        for place in (self._location, *shipped):
            with suppress(DatabaseError), Reader(place) as reader:  # a lost server is reported on the next write
                others = reader.tasks(_MOST_TASKS, template=task.template)
                found += [
                    (distance(task, each.current), place, each) for each in others if each != task or place in shipped
                ]
        return ((place, other) for apart, place, other in sorted(found, key=lambda each: each[0]) if apart < math.inf)

    def _prior(self, place: Location, task: Task, custom: Workload) -> PriorTrials:
        if (place, task) not in self._priors:
            with Reader(place) as reader:
                records = list(itertools.islice(reader.records(task, "search"), _TRIALS_PER_TASK))
            prior = PriorTrials([], [], [], {})
            if len(records) > 1 and (schedule := task.schedule(self._device, custom)):
                prior = prior_from(schedule, costs(records, usual_seconds(records, schedule.space.default)))
            self._priors[place, task] = prior
        return self._priors[place, task]
