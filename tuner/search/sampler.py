"""An Optuna sampler that proposes what the cost model ranks highest, and never a config twice."""

import math
import random
from typing import Any

import numpy as np
from optuna import Study
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial, TrialState

from tuner.search.model import CostModel
from tuner.templates.space import Config, Space

_UNGUIDED = 8
"""Trials before there is enough for the model to learn from."""
_BATCH = 4
_POOL = 96
_MOST_TRAINED = 1000


class SpaceSpent(Exception):
    """No config could be found that has not been tried."""


def _key(config: Config) -> tuple[Any, ...]:
    return tuple(sorted(config.items()))


class ModelSampler(BaseSampler):
    def __init__(self, space: Space[Any], seed: int) -> None:
        self.distributions: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in space.knobs.items()
        }
        self._space = space
        self._rng = random.Random(seed)
        self._queue = [space.default]

    def infer_relative_search_space(self, study: Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self.distributions

    def sample_relative(self, study: Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]) -> Config:
        trials = study.get_trials(deepcopy=False, states=[TrialState.COMPLETE])
        tried = {_key(each.params) for each in trials}
        self._queue = [config for config in self._queue if _key(config) not in tried] or self._batch(trials, tried)
        return self._queue.pop(0)

    def sample_independent(self, study: Study, trial: FrozenTrial, param_name: str, param_distribution: Any) -> Any:
        # Optuna leaves a knob with only one value out of relative sampling.
        return param_distribution.choices[0]

    def _batch(self, trials: list[FrozenTrial], tried: set[tuple[Any, ...]]) -> list[Config]:
        rng, space = self._rng, self._space
        ranked = sorted(trials, key=lambda each: each.values[0])
        leaders = [each.params for each in ranked[:4] if math.isfinite(each.values[0])] or [space.default]

        def untried(configs: list[Config]) -> list[Config]:
            return list({key: config for config in configs if (key := _key(config)) not in tried}.values())

        pool = _POOL if len(trials) >= _UNGUIDED else _BATCH
        near = untried([space.mutate(leaders[i % 7 % len(leaders) * (i % 2)], rng, 1 + i % 3) for i in range(pool)])
        far = untried([space.sample(rng) for _ in range(pool // 2)])
        if not near and not far:
            far = untried([space.sample(rng) for _ in range(20 * _POOL)])
        if not near and not far:
            raise SpaceSpent
        if len(trials) < _UNGUIDED:
            return untried(near[:2] + far[:2])

        training = (
            ranked[: _MOST_TRAINED // 2] + ranked[_MOST_TRAINED // 2 :][:: 1 + len(ranked) // (_MOST_TRAINED // 2)]
        )
        model = CostModel(
            space.knobs,
            [each.params for each in training],
            [each.values[0] for each in training],
            rng.getrandbits(31),
        )
        # The model's favourites near the leaders, its favourite elsewhere, and one that it had no say in.
        batch = rng.sample(near + far, 1)
        for configs, count in ((far, 1), (near, _BATCH - 2)):
            if configs:
                batch = [configs[i] for i in np.argsort(-model.scores(configs), kind="stable")[:count]] + batch
        return untried(batch)
