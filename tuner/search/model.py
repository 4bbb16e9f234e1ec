"""The cost model: gradient-boosted trees over a config's knobs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tuner.errors import TunerError
from tuner.templates.space import Config, Value

try:
    import xgboost
except (ImportError, ValueError) as error:  # XGBoost's own error for a missing library is a ValueError
    raise TunerError(f"XGBoost did not load (on macOS it needs `brew install libomp`): {error}") from error

_ROUNDS = 40


class CostModel:
    def __init__(
        self,
        knobs: Mapping[str, Sequence[Value]],
        configs: Sequence[Config],
        seconds: Sequence[float],
        seed: int,
    ):
        """A failure has infinite seconds."""
        self._knobs = knobs
        # Speed relative to the best, squared, so that the trees spend their splits among the leaders.
        times = np.array(seconds)
        scores = (times.min() / times) ** 2 if np.isfinite(times.min()) else np.zeros(len(times))
        settings = {"max_depth": 5, "eta": 0.15, "subsample": 0.8, "colsample_bynode": 0.6, "lambda": 0.3}
        self._trees = xgboost.train(
            {**settings, "nthread": 1, "seed": seed, "verbosity": 0},
            xgboost.DMatrix(self._features(configs), scores, nthread=1),
            _ROUNDS,
        )

    def scores(self, configs: Sequence[Config]) -> NDArray[np.float32]:
        """Higher is faster."""
        return np.asarray(self._trees.inplace_predict(self._features(configs)))

    def _features(self, configs: Sequence[Config]) -> NDArray[np.float32]:
        columns: list[list[float]] = []
        for name, values in self._knobs.items():
            if isinstance(values[0], str):
                columns += [[config[name] == value for config in configs] for value in values]
            else:
                columns.append([math.log2(1 + int(config[name])) for config in configs])
        return np.array(columns, np.float32).T.copy()
