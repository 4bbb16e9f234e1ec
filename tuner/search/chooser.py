"""Chooses trials by an upper confidence bound, from a Gaussian process with the cost model as its prior mean."""

import heapq
import math
import random
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr
from threadpoolctl import ThreadpoolController

from tuner.search.domains import Domain, Drawn
from tuner.search.gaussian_process import GaussianProcess
from tuner.search.knobs import Matrix, Points
from tuner.search.model import CostModel

_BATCH = 4
_RANDOM_TRIALS = 8
_LEAST_TRIALS_TO_FIT = 32
"""Hyperparameters are fitted from this many trials on. Fewer mislead the Gaussian process about which knobs matter."""
_DEVIATIONS = (3, 3, 3, 3)
_DEVIATIONS_WITH_MODEL = (0.5, 3, 1.5, 3)
"""For each slot of a batch, how many standard deviations its upper confidence bound adds to the mean."""
_CROSS_CHECKS = range(10, 26)
"""At these trial counts, one pick per batch is random: only a config that the cost model ranks low can refute it."""
_POOL_SIZE = 2048
"""How many candidates stay in the pool for the next round, which ranks them again with the new ones."""
_MOST_OBSERVED = 160
_PRIOR_WEIGHT = 0.5
_LEADERS = 6


class Pick(NamedTuple):
    point: Sequence[int]
    cost: float | None  # predicted


@cache
def _libraries() -> Any:
    return ThreadpoolController()


class Chooser:
    def __init__(self, domain: Domain, model: CostModel, rng: random.Random) -> None:
        self._domain, self._model, self._rng = domain, model, rng
        self._process = GaussianProcess(len(domain.knobs.owners))
        self._fitted_at = 0
        self._pool = domain.knobs.points([])
        self._predictions = np.empty((0, len(model)), np.float32)  # the cost model's, for the pool
        self._scale: tuple[Matrix, Matrix] | None = None
        self._observed: list[tuple[float, int, Points]] = []  # cost, trial number and point
        self._observed_predictions: dict[int, Matrix] = {}
        self._trials = 0
        self.expected_improvement = 0.0
        """The fraction of the best time that the most promising candidate is expected to save."""

    def observe(self, point: Sequence[int], cost: float) -> None:
        """Records a trial. Past `_MOST_OBSERVED`, the oldest trial of the slower half is forgotten."""
        self._trials += 1
        self._observed.append((cost, self._trials, np.array(point, np.intp)))
        if len(self._observed) > _MOST_OBSERVED:
            oldest = min(trial for _, trial, _ in heapq.nlargest(_MOST_OBSERVED // 2, self._observed))
            self._observed = [each for each in self._observed if each[1] != oldest]
            self._observed_predictions.pop(oldest, None)

    def batch(self, tried: set[int]) -> list[Pick]:
        """The next trials, or none if no untried config can be found. `tried` holds the keys of points."""
        # BLAS's threads would go on spinning while a candidate is timed.
        with _libraries().limit(limits=1, user_api="blas"):
            self._observed.sort(key=lambda each: each[:2])
            leaders = np.array([p for cost, _, p in self._observed[:_LEADERS] if cost < math.inf] or self._pool[:0])
            size = self._domain.round_size * (1 if self._scale else 4)
            self._refill(self._domain.draw(self._rng, size, leaders), tried)
            if not len(self._pool):
                self._refill(self._domain.remainder(self._rng), tried)
            if len(leaders) and len(self._pool) and (len(self._model) or len(self._observed) >= _RANDOM_TRIALS):
                return self._promising()
            order = self._rng.sample(range(len(self._pool)), min(_BATCH, len(self._pool)))
            if len(self._model) and not self._observed:
                order = np.argsort(-self._predictions.sum(1))[:1].tolist()
            return [Pick(self._pool[number], None) for number in order]

    def _refill(self, drawn: Drawn, tried: set[int]) -> None:
        keys, firsts = np.unique(self._domain.knobs.keys(np.concatenate([self._pool, drawn.points])), return_index=True)
        untried = firsts[[key not in tried for key in keys.tolist()]]
        old, new = untried[untried < len(self._pool)], untried[untried >= len(self._pool)] - len(self._pool)
        if len(new) > 4 * _POOL_SIZE:
            new = np.array(self._rng.sample(new.tolist(), 4 * _POOL_SIZE))
        predictions = self._model.predict(drawn.points[new], drawn.features[new])
        if self._scale is None and len(new):
            self._scale = predictions.mean(0), predictions.std(0) + np.float32(0.01)
        self._pool = np.concatenate([self._pool[old], drawn.points[new]])
        self._predictions = np.concatenate([self._predictions[old], predictions])

    def _predict_observed(self) -> Matrix:
        if missing := {trial: point for _, trial, point in self._observed if trial not in self._observed_predictions}:
            points = np.array(list(missing.values()))
            predictions = self._model.predict(points, self._domain.describe(points))
            self._observed_predictions.update(zip(missing, predictions, strict=True))
        return np.array([self._observed_predictions[trial] for _, trial, _ in self._observed])

    def _inputs(self, points: Points, predictions: Matrix, centre: Matrix) -> tuple[Matrix, Matrix, Any]:
        """The Gaussian process's inputs: coordinates, linear trends, and the prior mean of the score.

        The cost model's predictions give the prior mean. They are also trends, whose weights the Gaussian process
        learns, so a cost model that is wrong about this task is soon overruled.
        """
        coordinates, trends = self._domain.knobs.coordinates(points), np.ones((len(points), 1), np.float32)
        if self._scale is None or not len(self._model):
            return coordinates, trends, 0.0
        standard = (predictions - centre) / self._scale[1]
        trends = np.hstack([trends, standard * (0.5 / math.sqrt(len(self._model)))])
        return coordinates, trends, _PRIOR_WEIGHT * standard.mean(1)

    def _promising(self) -> list[Pick]:
        best, count = self._observed[0][0], len(self._observed)
        speeds = np.array([best / cost for cost, _, _ in self._observed])
        # Hinted configs are all fast, so their spread understates that of the whole space.
        spread = math.hypot(speeds.std(), 0.3 / math.sqrt(count) if len(self._model) else 1e-3)
        predictions = self._predict_observed() if len(self._model) else np.empty((count, 0), np.float32)
        x, trends, expected = self._inputs(
            np.array([p for _, _, p in self._observed]), predictions, predictions.mean(0)
        )
        y = (speeds - speeds.mean()) / spread - expected
        if count >= _LEAST_TRIALS_TO_FIT and self._trials >= min(1.2 * self._fitted_at, self._fitted_at + 50):
            self._process.fit(x, trends, y)
            self._fitted_at = self._trials
        candidates, candidate_trends, expected = self._inputs(self._pool, self._predictions, predictions.mean(0))
        posterior = self._process.posterior(x, trends, y, candidates, candidate_trends)
        speed = speeds.mean() + spread * (posterior.mean + expected)
        self.expected_improvement = _expected_improvement(speed, spread * posterior.deviation)

        chosen: list[int] = []
        for deviations in (_DEVIATIONS_WITH_MODEL if len(self._model) else _DEVIATIONS)[: len(speed)]:
            upper_bound = speed + deviations * spread * posterior.deviation
            upper_bound[chosen] = -math.inf
            chosen.append(int(upper_bound.argmax()))
            posterior.suppose_measured(chosen[-1])
        if (
            len(self._model)
            and count in _CROSS_CHECKS
            and (random_pick := self._rng.randrange(len(speed))) not in chosen
        ):
            chosen[-1] = random_pick
        picks = [Pick(self._pool[number], best / max(float(speed[number]), 0.02)) for number in chosen]
        kept = np.argsort(-upper_bound)[:_POOL_SIZE]
        self._pool, self._predictions = self._pool[kept], self._predictions[kept]
        return picks


def _expected_improvement(speed: Any, deviation: Any) -> float:
    """The largest expected improvement of any candidate over the best speed so far, which is 1."""
    z = (speed - 1) / deviation
    return float((deviation * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))).max())
