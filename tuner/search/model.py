"""The cost model: gradient-boosted trees that transfer the trials of other tasks to this one."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner.errors import TunerError
from tuner.search.knobs import Absent, Knobs, Matrix, Points, distinct

try:
    import xgboost
except (ImportError, ValueError) as error:  # XGBoost's own error for a missing library is a ValueError
    raise TunerError(f"XGBoost did not load (on macOS it needs `brew install libomp`): {error}") from error

_SETTINGS = {"max_depth": 6, "eta": 0.12, "subsample": 0.8, "colsample_bynode": 0.5, "lambda": 0.5, "max_bin": 64}
_ROUNDS = 80
_MOST_TRIALS = 8000
_MOST_MODELS = 6
_LEAST_TRIALS = 8


class PriorTrials(NamedTuple):
    """The trials of one other task."""

    configs: list[Any]
    costs: list[float]  # in any unit; infinite for a failure
    features: list[Sequence[float]]  # empty where only knobs are known
    default: Mapping[Any, Any] | None


def _train(rows: Matrix, scores: Any, rounds: int) -> xgboost.Booster:
    data = xgboost.DMatrix(rows, scores, nthread=1)
    return xgboost.train({**_SETTINGS, "nthread": 1, "verbosity": 0}, data, rounds)


class CostModel:
    """An ensemble of models, each of which predicts a config's speed relative to the best.

    Tasks with features train one model, which can tell them apart. Tasks without features get one model each, so
    that the search can find out which of them this task resembles.
    """

    def __init__(self, knobs: Knobs, default: Mapping[Any, Any] | None, priors: Sequence[PriorTrials]) -> None:
        known = [config for prior in priors for config in (*prior.configs, *filter(None, [prior.default]))]
        # Other tasks may have algorithms that this one lacks, and lack some that it has.
        names = [*knobs.values, *(name for config in known for name in config if default)]
        optional = {name: [Absent.KNOB] * any(name not in config for config in known if default) for name in names}
        values = {name: distinct([*knobs.values.get(name, [Absent.KNOB]), *own]) for name, own in optional.items()}
        self._knobs, self._default = Knobs(values).widened(known), default
        examples = [found for prior in priors if (found := self._examples(prior))]
        count = 1 if default else min(len(examples), _MOST_MODELS)
        self._trees = []
        for group in filter(None, (examples[first::count] for first in range(count))):
            rows, scores = (np.concatenate(each) for each in zip(*group, strict=True))
            every = math.ceil(len(scores) / _MOST_TRIALS)
            if len(scores) >= _LEAST_TRIALS:
                self._trees.append(_train(rows[::every], scores[::every], _ROUNDS))

    def __len__(self) -> int:
        return len(self._trees)

    def _rows(self, points: Points, features: Matrix, default: Mapping[Any, Any] | None) -> Matrix:
        columns = [self._knobs.coordinates(points), features]
        if default:  # a config's difference from the default transfers better than its knobs do
            usual = self._knobs.points([default])
            columns += [columns[0] - self._knobs.coordinates(usual), (points != usual).sum(1, keepdims=True)]
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def _examples(self, prior: PriorTrials) -> tuple[Matrix, Any] | None:
        usable = [number for number, config in enumerate(prior.configs) if self._knobs.point(config) is not None]
        costs = np.array(prior.costs)[usable]
        if len(usable) < 2 or costs.min() == math.inf:
            return None
        features = np.array(prior.features, np.float32)[usable] if prior.features else np.empty((len(usable), 0), "f")
        points = self._knobs.points(prior.configs)
        return self._rows(points, features, prior.default), costs.min() / costs

    def predict(self, points: Points, features: Matrix) -> Matrix:
        """Predicted speeds, with a column for each model of the ensemble."""
        speeds = np.empty((len(points), len(self)), np.float32)
        if len(points) and len(self):
            absent = len(self._knobs.values) - points.shape[1]
            rows = self._rows(np.pad(points, ((0, 0), (0, absent))), features, self._default)
            for column, trees in enumerate(self._trees):
                speeds[:, column] = trees.inplace_predict(rows)
        return speeds


def knob_shares(configs: Sequence[Mapping[str, Any]], costs: Sequence[float]) -> dict[str, float]:
    """How much of the differences in speed each knob explains, largest first. Empty if the trials are too few."""
    if len(configs) < _LEAST_TRIALS or min(costs) == math.inf:
        return {}
    counts = Counter(name for config in configs for name in config)
    knobs = Knobs({name: [Absent.KNOB] * (count < len(configs)) for name, count in counts.items()}).widened(configs)
    usable = [cost for config, cost in zip(configs, costs, strict=True) if knobs.point(config) is not None]
    if not knobs.owners:
        return {}
    trees = _train(knobs.coordinates(knobs.points(configs)), min(costs) / np.array(usable), _ROUNDS // 2)
    gains: Any = trees.get_score(importance_type="total_gain")
    shares = dict.fromkeys(knobs.owners, 0.0)
    for column, name in enumerate(knobs.owners):
        shares[name] += gains.get(f"f{column}", 0) / (sum(gains.values()) or 1)
    return dict(sorted(shares.items(), key=lambda share: -share[1]))
