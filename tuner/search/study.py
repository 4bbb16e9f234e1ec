"""One search, as an in-memory Optuna study. Results persist in the database, not in the study."""

import bisect
import math
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import optuna

from tuner.search.chooser import Chooser
from tuner.search.domains import Domain
from tuner.search.model import CostModel, PriorTrials
from tuner.search.sampler import ModelSampler, SpaceSpent, Tried, distributions, parameters_of, point_of
from tuner.search.settings import Sampler

_PATIENCE = 100
_PROGRESS = 0.98
"""A trial counts as progress only below this fraction of the best time. A smaller gain may be noise."""
_MOST_REPLAYED = 1000
_MOST_LEADERS = 16


class Proposal(NamedTuple):
    config: dict[Any, Any]
    predicted: float | None
    point: tuple[int, ...]
    trial: optuna.Trial


@contextmanager
def _quietly() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def usual_improvement(trials: int) -> float:
    """The fraction of the best time that one more trial typically saves, after so many."""
    return 0.3 / math.pow(1 + trials, 1.5)


class Search:
    def __init__(
        self,
        domain: Domain,
        seed: int,
        sampler: Sampler = "model",
        measured: Iterable[tuple[Mapping[Any, Any], float]] = (),
        hints: Sequence[Mapping[Any, Any]] = (),
        priors: Sequence[PriorTrials] = (),
    ) -> None:
        """`measured` holds this task's earlier costs, oldest first. The baselines use no hints and no priors."""
        self._domain, self._tried, self._distributions = domain, Tried(domain), distributions(domain.knobs)
        self._leaders: list[tuple[float, tuple[int, ...]]] = []
        self._trials = self._last_progress = 0
        earlier: dict[tuple[int, ...], float] = {}
        for config, cost in measured:
            point = domain.knobs.point(config)
            if (
                point is not None and earlier.get(tuple(point)) != math.inf
            ):  # a config that has failed once stays failed
                earlier[tuple(point)] = cost
        self._earlier = len(earlier)
        self._rng = random.Random(f"{seed} {len(earlier)}")
        self._chooser = None
        if sampler == "model":
            self._chooser = Chooser(domain, CostModel(domain.knobs, domain.default, priors), self._rng)
        self._is_random = sampler == "random"
        with _quietly():
            self._study = optuna.create_study(
                sampler=ModelSampler(self._chooser, domain.knobs.points(hints).tolist(), self._tried, domain.knobs)
                if self._chooser
                else optuna.samplers.TPESampler(seed=seed % (1 << 32))
            )
        self._replay(earlier)

    def _replay(self, earlier: dict[tuple[int, ...], float]) -> None:
        for point in earlier:
            self._tried.add(point)
        points = list(earlier)
        if len(points) > _MOST_REPLAYED:
            points = [*sorted(points, key=earlier.__getitem__)[: _MOST_REPLAYED // 2], *points[-_MOST_REPLAYED // 2 :]]
        for point in dict.fromkeys(points):
            if tuple(self._domain.nearest(point)) == point:  # records are checked before use
                self._rank(point, earlier[point])
                if self._chooser:
                    self._chooser.observe(point, earlier[point])
                else:
                    done = {"params": parameters_of(point), "distributions": self._distributions}
                    self._study.add_trial(optuna.trial.create_trial(**done, value=earlier[point]))  # type: ignore[arg-type]

    def ask(self) -> Proposal | None:
        """The next config to measure, or None when the space is exhausted. Several proposals may be pending at once."""
        try:
            if self._is_random:
                self._study.enqueue_trial(parameters_of(self._tried.other(self._rng)))
            trial = self._study.ask(self._distributions)
            # TPE knows no constraints and repeats itself, so it gets the nearest valid config, or else a new one.
            point = point_of(trial.params) if self._chooser else self._domain.nearest(point_of(trial.params))
            if point in self._tried:
                self._study.tell(trial, state=optuna.trial.TrialState.FAIL)
                self._study.enqueue_trial(parameters_of(point := self._tried.other(self._rng)))
                trial = self._study.ask(self._distributions)
        except SpaceSpent:
            return None
        self._tried.add(point)
        predicted = getattr(self._study.sampler, "predicted", None)
        return Proposal(self._domain.knobs.config(point), predicted, tuple(map(int, point)), trial)

    def suggest(self, config: Mapping[Any, Any]) -> None:
        """Makes a valid config the next proposal, unless it has been tried. The baselines ignore it."""
        if isinstance(sampler := self._study.sampler, ModelSampler) and (point := self._domain.knobs.point(config)):
            sampler.suggest(point)

    def tell(self, proposal: Proposal, cost: float) -> None:
        """Reports a proposal's cost. A failure costs infinity, and is learnt from like any slow config."""
        with _quietly():
            self._study.tell(proposal.trial, cost)
        self._trials += 1
        if cost < _PROGRESS * (self._leaders[0][0] if self._leaders else math.inf):
            self._last_progress = self._trials
        self._rank(proposal.point, cost)

    def _rank(self, point: tuple[int, ...], cost: float) -> None:
        if cost < math.inf:
            bisect.insort(self._leaders, (cost, point))
            del self._leaders[_MOST_LEADERS:]

    def leaders(self, count: int) -> list[tuple[dict[Any, Any], float]]:
        """The fastest configs, with their costs."""
        return [(self._domain.knobs.config(point), cost) for cost, point in self._leaders[:count]]

    @property
    def has_converged(self) -> bool:
        """Whether the later half of the trials, and at least the last hundred, have brought no progress."""
        return self._trials - self._last_progress >= max(_PATIENCE, self._trials / 2)

    @property
    def expected_improvement(self) -> float:
        """The fraction of the best time that the next trial is expected to save.

        The Gaussian process is often overconfident, so the gain that is typical after this many trials is added.
        """
        usual = usual_improvement(self._earlier + self._trials)
        return usual + min(self._chooser.expected_improvement if self._chooser else 0, 3 * usual)
