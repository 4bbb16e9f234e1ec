"""The Optuna sampler. A trial's parameters are the indices of its knobs' values."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tuner.search.chooser import Chooser, Pick
from tuner.search.domains import Domain
from tuner.search.knobs import Knobs


class SpaceSpent(Exception):
    """No config could be found that has not been tried."""


def distributions(knobs: Knobs) -> dict[str, BaseDistribution]:
    return {
        str(number): IntDistribution(0, len(values) - 1)
        if all(type(value) in (int, float) for value in values)
        else CategoricalDistribution(range(len(values)))
        for number, values in enumerate(knobs.values.values())
    }


def point_of(parameters: dict[str, Any]) -> list[int]:
    return [parameters[str(number)] for number in range(len(parameters))]


def parameters_of(point: Sequence[int]) -> dict[str, Any]:
    return {str(number): int(place) for number, place in enumerate(point)}


class Tried:
    """The configs that have been measured, or are being measured."""

    def __init__(self, domain: Domain) -> None:
        self.keys: set[int] = set()
        self._domain = domain

    def __contains__(self, point: Sequence[int]) -> bool:
        return self._domain.knobs.key(point) in self.keys

    def add(self, point: Sequence[int]) -> None:
        self.keys.add(self._domain.knobs.key(point))

    def other(self, rng: random.Random) -> list[int]:
        """An untried point at random."""
        for _ in range(30):
            if (point := self._domain.draw(rng, 1, self._domain.knobs.points([])).points[0].tolist()) not in self:
                return list(point)
        points = self._domain.remainder(rng).points
        untried = [
            number for number, key in enumerate(self._domain.knobs.keys(points).tolist()) if key not in self.keys
        ]
        if not untried:
            raise SpaceSpent
        return list(points[rng.choice(untried)])


class ModelSampler(BaseSampler):
    """Samples all knobs at once, since they constrain each other: the hints first, then the chooser's batches."""

    def __init__(self, chooser: Chooser, hints: Iterable[Sequence[int]], tried: Tried, knobs: Knobs) -> None:
        self.predicted: float | None = None
        """The predicted cost of the latest sample."""
        self._queue = [Pick(point, None) for point in hints]
        self._chooser, self._tried, self._distributions = chooser, tried, distributions(knobs)

    def suggest(self, point: Sequence[int]) -> None:
        self._queue.insert(0, Pick(point, None))

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._distributions

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: Any) -> dict[str, Any]:
        while True:
            self._queue = self._queue or self._chooser.batch(self._tried.keys)
            if not self._queue:
                raise SpaceSpent
            point, self.predicted = self._queue.pop(0)
            if point not in self._tried:
                return parameters_of(point)

    def sample_independent(self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any) -> Any:
        raise AssertionError("every knob is sampled together with the others")

    def after_trial(self, study: Study, trial: FrozenTrial, state: TrialState, values: Sequence[float] | None) -> None:
        if values:
            self._chooser.observe(point_of(trial.params), values[0])
