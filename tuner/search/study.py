"""One search, as an Optuna study in memory. The database, not the study, is what lasts."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import optuna

from tuner.search.sampler import ModelSampler, SpaceSpent
from tuner.templates.space import Config, Space


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Search:
    def __init__(self, space: Space[Any], history: Iterable[tuple[Any, float | None]], seed: int) -> None:
        """`history` holds earlier measurements, oldest first, with None for a failure."""
        self._sampler = ModelSampler(space, seed)
        with _quietly():
            self._study = optuna.create_study(sampler=self._sampler)
        latest: dict[str, tuple[Config, float]] = {}
        for config, seconds in history:
            key = repr(config)
            if key not in latest or math.isfinite(latest[key][1]):  # one failure is for good
                latest[key] = (config, math.inf if seconds is None else seconds)
        self._study.add_trials(
            optuna.trial.create_trial(params=config, distributions=self._sampler.distributions, value=seconds)
            for config, seconds in latest.values()
            if config in space
        )

    def ask(self) -> Config | None:
        """The next config to measure, the default first of all, or None when the space is spent."""
        try:
            self._trial = self._study.ask(self._sampler.distributions)
        except SpaceSpent:
            return None
        return dict(self._trial.params)

    def tell(self, seconds: float | None) -> None:
        """The time of the config last asked for. A failure counts as infinitely slow, so it is learnt from."""
        with _quietly():
            self._study.tell(self._trial, math.inf if seconds is None else seconds)

    def ranking(self) -> list[tuple[Config, float]]:
        """Every config that has been measured, fastest first."""
        trials = self._study.get_trials(deepcopy=False, states=[optuna.trial.TrialState.COMPLETE])
        return sorted(((dict(trial.params), trial.values[0]) for trial in trials), key=lambda each: each[1])
