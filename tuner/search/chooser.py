"""Chooses trials where the cost model and the Gaussian process together see the most room for a faster config."""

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
_UNGUIDED = 8
_ADAPTS_FROM = 32
"""Fewer trials than this mislead the process about which knobs matter."""
_DEVIATIONS = (3, 3, 3, 3)
_TAUGHT_DEVIATIONS = (0.5, 3, 1.5, 3)
"""For each place in a batch, how many deviations are added to the mean."""
_CROSS_CHECKS = range(10, 26)
"""After so many trials, one of each batch is random: only a config that the cost model dislikes can prove it wrong."""
_KEPT = 2048
"""Candidates that stay for the next round, which ranks them again with the new ones."""
_MOST_LEARNT = 160
_TRUST = 0.5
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
        self._adapted = 0
        self._pool = domain.knobs.points([])
        self._opinions = np.empty((0, len(model)), np.float32)  # the cost model's, of the pool
        self._scale: tuple[Matrix, Matrix] | None = None
        self._learnt: list[tuple[float, int, Points]] = []  # cost, turn and point
        self._learnt_opinions: dict[int, Matrix] = {}
        self._turns = 0
        self.expected_improvement = 0.0
        """The share of the best time that the most promising candidate is expected to take off it."""

    def observe(self, point: Sequence[int], cost: float) -> None:
        """Past its cap, the process forgets one of the slower half of its trials, the oldest."""
        self._turns += 1
        self._learnt.append((cost, self._turns, np.array(point, np.intp)))
        if len(self._learnt) > _MOST_LEARNT:
            oldest = min(turn for _, turn, _ in heapq.nlargest(_MOST_LEARNT // 2, self._learnt))
            self._learnt = [each for each in self._learnt if each[1] != oldest]
            self._learnt_opinions.pop(oldest, None)

    def batch(self, tried: set[int]) -> list[Pick]:
        """Empty when no untried config can be found. `tried` holds the keys of points."""
        # BLAS's threads would go on spinning while a candidate is timed.
        with _libraries().limit(limits=1, user_api="blas"):
            self._learnt.sort(key=lambda each: each[:2])
            leaders = np.array([p for cost, _, p in self._learnt[:_LEADERS] if cost < math.inf] or self._pool[:0])
            size = self._domain.round_size * (1 if self._scale else 4)
            self._refill(self._domain.draw(self._rng, size, leaders), tried)
            if not len(self._pool):
                self._refill(self._domain.remainder(self._rng), tried)
            if len(leaders) and len(self._pool) and (len(self._model) or len(self._learnt) >= _UNGUIDED):
                return self._promising()
            order = self._rng.sample(range(len(self._pool)), min(_BATCH, len(self._pool)))
            if len(self._model) and not self._learnt:
                order = np.argsort(-self._opinions.sum(1))[:1].tolist()
            return [Pick(self._pool[number], None) for number in order]

    def _refill(self, drawn: Drawn, tried: set[int]) -> None:
        keys, firsts = np.unique(self._domain.knobs.keys(np.concatenate([self._pool, drawn.points])), return_index=True)
        untried = firsts[[key not in tried for key in keys.tolist()]]
        old, new = untried[untried < len(self._pool)], untried[untried >= len(self._pool)] - len(self._pool)
        if len(new) > 4 * _KEPT:
            new = np.array(self._rng.sample(new.tolist(), 4 * _KEPT))
        opinions = self._model.predict(drawn.points[new], drawn.features[new])
        if self._scale is None and len(new):
            self._scale = opinions.mean(0), opinions.std(0) + np.float32(0.01)
        self._pool = np.concatenate([self._pool[old], drawn.points[new]])
        self._opinions = np.concatenate([self._opinions[old], opinions])

    def _opinions_of_learnt(self) -> Matrix:
        if missing := {turn: point for _, turn, point in self._learnt if turn not in self._learnt_opinions}:
            points = np.array(list(missing.values()))
            opinions = self._model.predict(points, self._domain.describe(points))
            self._learnt_opinions.update(zip(missing, opinions, strict=True))
        return np.array([self._learnt_opinions[turn] for _, turn, _ in self._learnt])

    def _inputs(self, points: Points, opinions: Matrix, centre: Matrix) -> tuple[Matrix, Matrix, Any]:
        """Coordinates, trends, and the expected score before any trial.

        The cost model's opinions give that expectation. They are also trends, whose weights the process
        learns, so a model that is wrong about this task is soon overruled.
        """
        coordinates, trends = self._domain.knobs.coordinates(points), np.ones((len(points), 1), np.float32)
        if self._scale is None or not len(self._model):
            return coordinates, trends, 0.0
        standard = (opinions - centre) / self._scale[1]
        trends = np.hstack([trends, standard * (0.5 / math.sqrt(len(self._model)))])
        return coordinates, trends, _TRUST * standard.mean(1)

    def _promising(self) -> list[Pick]:
        best, count = self._learnt[0][0], len(self._learnt)
        speeds = np.array([best / cost for cost, _, _ in self._learnt])
        # Hints are all fast, so their spread understates the space's.
        spread = math.hypot(speeds.std(), 0.3 / math.sqrt(count) if len(self._model) else 1e-3)
        opinions = self._opinions_of_learnt() if len(self._model) else np.empty((count, 0), np.float32)
        x, trends, expected = self._inputs(np.array([p for _, _, p in self._learnt]), opinions, opinions.mean(0))
        y = (speeds - speeds.mean()) / spread - expected
        if count >= _ADAPTS_FROM and self._turns >= min(1.2 * self._adapted, self._adapted + 50):
            self._process.adapt(x, trends, y)
            self._adapted = self._turns
        candidates, their_trends, expected = self._inputs(self._pool, self._opinions, opinions.mean(0))
        forecast = self._process.forecast(x, trends, y, candidates, their_trends)
        speed = speeds.mean() + spread * (forecast.mean + expected)
        self.expected_improvement = _expected_gain(speed, spread * forecast.deviation)

        chosen: list[int] = []
        for deviations in (_TAUGHT_DEVIATIONS if len(self._model) else _DEVIATIONS)[: len(speed)]:
            promise = speed + deviations * spread * forecast.deviation
            promise[chosen] = -math.inf
            chosen.append(int(promise.argmax()))
            forecast.suppose_measured(chosen[-1])
        if len(self._model) and count in _CROSS_CHECKS and (stray := self._rng.randrange(len(speed))) not in chosen:
            chosen[-1] = stray
        picks = [Pick(self._pool[number], best / max(float(speed[number]), 0.02)) for number in chosen]
        kept = np.argsort(-promise)[:_KEPT]
        self._pool, self._opinions = self._pool[kept], self._opinions[kept]
        return picks


def _expected_gain(speed: Any, deviation: Any) -> float:
    """The largest expected improvement on a speed of 1."""
    z = (speed - 1) / deviation
    return float((deviation * (z * ndtr(z) + np.exp(-z * z / 2) / math.sqrt(2 * math.pi))).max())
