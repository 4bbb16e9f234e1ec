"""Replays a space through one of Kernel Tuner's strategies, with its default options, in its simulation mode."""

import io
import json
import math
import random
import tempfile
import warnings
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
from kernel_tuner import tune_kernel


def tried_by(strategy: str, space: list[tuple[dict, float]], trials: int, seed: int) -> list[tuple[dict, float]]:
    """The distinct configs that it measures, in order. One that breaks the constraints costs it no trial."""
    knobs = {name: sorted({config[name] for config, _ in space}) for name in space[0][0]}
    rows = {tuple(config.values()): (config, seconds) for config, seconds in space}
    cache = {
        ",".join(map(str, key)): {**config, "time": 1e3 * seconds if seconds < math.inf else "RuntimeFailedConfig"}
        for key, (config, seconds) in rows.items()
    }

    def is_listed(config: dict) -> bool:
        return tuple(config[name] for name in knobs) in rows

    random.seed(seed)
    np.random.seed(seed)
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        head = {"device_name": "replay", "kernel_name": "kernel", "tune_params_keys": list(knobs)}
        (path := Path(folder, "cache.json")).write_text(json.dumps({**head, "cache": cache}))
        options = {"strategy": strategy, "strategy_options": {"max_fevals": trials}, "seed": seed, "quiet": True}
        source = "__global__ void kernel() {}"
        results, _ = tune_kernel(
            "kernel", source, 1, [], knobs, restrictions=is_listed, cache=path, simulation_mode=True, **options
        )
    keys = dict.fromkeys(tuple(result[name] for name in knobs) for result in results if result)
    return [rows[key] for key in keys if key in rows][:trials]
