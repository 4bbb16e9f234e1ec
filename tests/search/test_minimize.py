import itertools
import math
import statistics
import subprocess
import sys

import numpy as np
import pytest

import tuner
from support import ROOT, shared

GRID = [
    {"x": x, "y": y, "local": local} for x, y, local in itertools.product(range(1, 33), range(1, 17), (False, True))
]


def bowl(config):
    return 1 + abs(math.log2(config["x"] / 8)) + abs(math.log2(config["y"] / 4)) + config["local"]


def calls(configs, cost=bowl, **options):
    seen = []
    return tuner.minimize(lambda config: seen.append(config) or cost(config), configs, **options), seen


@pytest.mark.parametrize("sampler", ["model", "random", "tpe"])
def test_it_returns_the_best_of_so_many_distinct_trials_and_repeats_with_a_seed(sampler):
    best, seen = calls(GRID, trials=30, seed=1, sampler=sampler)
    assert len({str(config) for config in seen}) == len(seen) == 30
    assert bowl(best) == min(map(bowl, seen))
    assert any(best is config for config in GRID)
    assert (
        calls(GRID, trials=30, seed=1, sampler=sampler)[1] == seen != calls(GRID, trials=30, seed=2, sampler=sampler)[1]
    )


def test_it_beats_random():
    def mean(sampler):
        return statistics.mean(bowl(calls(GRID, trials=25, seed=seed, sampler=sampler)[0]) for seed in range(6))

    assert mean("model") < 0.8 * mean("random")


@pytest.mark.slow
def test_it_beats_random_on_a_recorded_gpu_space(tmp_path):
    for device in ("MI250X", "W6600"):
        name = f"convolution_milo.{device}.csv.gz"
        (tmp_path / name).symlink_to(shared("replay") / name)
    command = [
        sys.executable,
        ROOT / "scripts" / "search" / "replay.py",
        tmp_path,
        "--seeds",
        "4",
        "--without",
        "tpe",
        "sampled",
    ]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    rows = {cells[1].strip(): cells[2:-1] for line in printed.splitlines() if len(cells := line.split("|")) > 2}
    after_20, after_100 = 1, 3
    assert float(rows["Ours"][after_100]) > float(rows["Random"][after_100]) + 0.1
    assert float(rows["Ours, with other devices' searches"][after_20]) > float(rows["Ours"][after_20]) + 0.1
    assert (tmp_path / "replay.png").exists()


@pytest.mark.parametrize("sampler", ["model", "random", "tpe"])
@pytest.mark.parametrize(
    "configs",
    [
        [{}],
        [{"a": None}, {"a": ()}, {}],
        [{"a": 1}, {"a": 1}, {"a": 2}],
        [{"group": (x, y), "name": name} for x in (1, 8) for y in (2, 3) for name in ("é", None)],
        [{"a": 0.5}, {"a": -3}, {"a": np.int64(7), "extra": [1, 2]}, {"a": math.inf}, {"b": {1, 2}}, {"a": len}],
        [{"kernel": f"variant {n}"} for n in range(40)],
    ],
)
def test_any_knobs_are_searched_to_the_end(configs, sampler):
    best, seen = calls(configs, lambda config: 99 - configs.index(config), trials=99, sampler=sampler)
    assert best == configs[-1]
    assert sorted(map(str, seen)) == sorted(set(map(str, configs)))


def test_related_winners_go_first_even_from_other_spaces():
    history = [
        [({"x": 3, "y": 3, "local": True}, 5.0), ({"x": 8, "y": 5, "local": False}, 1.0), ({"x": 1}, math.inf)],
        [],
        [({"x": 64, "y": 2, "local": True, "other": 1}, 1e-6)],
    ]
    seen = calls(GRID, trials=9, history=history)[1]
    assert seen[:2] == [{"x": 8, "y": 5, "local": False}, {"x": 32, "y": 2, "local": True}]


def test_failures_are_avoided_and_never_returned():
    best, seen = calls(GRID, lambda config: math.inf if config["y"] > 4 else bowl(config), trials=60, seed=0)
    assert best["y"] <= 4
    assert sum(config["y"] > 4 for config in seen) < 0.6 * len(seen)  # three quarters of the grid fails
    with pytest.raises(tuner.TunerError, match="every config that was tried failed"):
        tuner.minimize(lambda config: math.inf, GRID, trials=20)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"configs": []}, "configs is empty"),
        ({"configs": {"x": [1, 2]}}, "list of dicts"),
        ({"trials": 0}, "trials is 0"),
        ({"seed": -1}, "seed is -1"),
        ({"cost": None}, "pass a function"),
        ({"cost": lambda config: math.nan}, "returned nan"),
        ({"cost": lambda config: None}, "returned None"),
        ({"history": [(GRID[0], 1.0)]}, "one list of"),
        ({"history": [[(GRID[0], -1.0)]]}, "history holds -1.0"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.minimize(**{"cost": bowl, "configs": GRID, "trials": 3, **change})
