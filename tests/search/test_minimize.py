import itertools
import math
import statistics
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tuner
from support import ROOT, query, shared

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
    assert (best in GRID, best.seconds, best.trials) == (True, bowl(best), 30)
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
        "bayes_opt",
        "dual_annealing",
        "simulated_annealing",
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
        ({"configs": [1, 2]}, "list of dicts"),
        ({"configs": {"x": 2}}, "the knob 'x' has 2"),
        ({"configs": {"x": range(10**12)}}, "from 1 to 100,000 values"),
        ({"constraint": lambda config: False}, "rejects every config"),
        ({"configs": {"x": range(200), "y": range(200)}, "constraint": lambda c: False}, "rejects all 40,000"),
        ({"seconds": 0}, "seconds is 0"),
        ({"db": "unused.db", "cost": lambda config: 1}, "need a name"),
        ({"name": "a\0"}, "printable"),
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


@pytest.mark.parametrize("sampler", ["model", "random", "tpe"])
def test_a_huge_constrained_space_is_never_listed(sampler):
    asked, space = [], {**{name: range(1, 65) for name in "xyabcd"}, "local": [False, True], "group": [(1, 2), (8, 4)]}

    def constraint(config):
        asked.append(config)
        return config["x"] * config["y"] <= 256 and config["a"] % 4 == 0

    best, seen = calls(space, constraint=constraint, trials=40, seed=0, sampler=sampler)
    assert len(asked) < 100_000
    assert len({str(config) for config in seen}) == 40
    assert all(constraint(config) and config["group"] in space["group"] for config in seen)
    assert bowl(best) == min(map(bowl, seen)) < (2.5 if sampler == "model" else 9)


def test_a_tight_constraint_is_searched_to_the_end():
    space = {"x": range(1, 201), "y": range(1, 201), "local": [False]}
    best, seen = calls(space, constraint=lambda c: c["x"] * c["y"] == 32, trials=99)
    assert (best, len(seen)) == ({"x": 8, "y": 4, "local": False}, 6)


@pytest.mark.parametrize("padding", [1, 9000])
def test_equal_numbers_of_different_types_are_different_values(padding, db):
    values, options = [1, 1.0, True, "1", None], {"db": db, "name": "types", "constraint": lambda c: not c["pad"]}
    times = dict(zip(map(repr, values), (5, 1, 3, 4, 2), strict=True))
    runs = [
        calls({"v": values, "pad": range(padding)}, lambda c: times[repr(c["v"])], trials=3, **options) for _ in "ab"
    ]
    assert sorted(repr(config["v"]) for _, seen in runs for config in seen) == sorted(times)
    assert (repr(runs[1][0]["v"]), runs[1][0].trials) == ("1.0", 2)


def test_an_exception_is_a_failed_trial(db):
    best, seen = calls(GRID, lambda c: bowl(c) / (c["y"] % 2), trials=20, seed=0, db=db, name="odd")
    failed = query(db, "SELECT message FROM measurements WHERE seconds IS NULL")
    assert (best["y"] % 2, len(failed)) == (1, sum(config["y"] % 2 == 0 for config in seen))
    assert failed[0][0].startswith("ZeroDivisionError")
    with pytest.raises(tuner.TunerError, match="the last error was KeyError"):
        tuner.minimize(lambda c: c["typo"], GRID[:3], trials=3, db=db, name="mended")
    assert tuner.minimize(bowl, GRID[:3], trials=3, db=db, name="mended").trials == 3


def test_an_interrupted_run_is_resumed(db):
    def cost(config):
        if len(first) == 6:
            raise KeyboardInterrupt
        first.append(config)
        return 0.5 if len(first) == 2 else bowl(config)

    first = []
    with pytest.raises(KeyboardInterrupt):
        tuner.minimize(cost, GRID, trials=99, seed=0, db=db, name="resumed")
    best, seen = calls(GRID, trials=6, seed=0, db=db, name="resumed")
    assert (best, best.seconds, [config for config in seen if config in first]) == (first[1], 0.5, [])


def test_seconds_end_the_search(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    for module in ("minimizing", "terms"):
        monkeypatch.setattr(f"tuner.tuning.{module}.time", SimpleNamespace(monotonic=lambda: clock.now))
    assert tuner.minimize(lambda c: setattr(clock, "now", clock.now + 1) or 1, GRID, seconds=7).trials == 7


def test_records_travel_in_a_log_and_guide_another_device(db, tmp_path, monkeypatch, tune):
    space = {"x": range(1, 33), "y": range(1, 17), "local": [False, True], "scale": [0.5], "group": [(1, 2)]}
    monkeypatch.setenv("TUNER_THREADS", "3")
    best = tuner.minimize(bowl, space, trials=30, db=db, name="<gemm>")
    assert tune("export", tmp_path / "log.jsonl", "--db", db)[0] == 0
    assert tune("import", tmp_path / "log.jsonl", "--db", other := tmp_path / "other.db")[0] == 0
    monkeypatch.setenv("TUNER_THREADS", "5")
    assert calls(space, trials=1, db=other, name="<gemm>")[1] == [best]
    assert tune("list", "--db", other)[1].count("<gemm>: by tuner.minimize") == 2
    assert tune("report", tmp_path / "report.html", "--db", other)[0] == 0
    assert "&lt;gemm&gt;" in (tmp_path / "report.html").read_text()


class Alike:
    def __repr__(self):
        return "alike"

    def run(self):
        pass


@pytest.mark.parametrize(
    "values",
    [
        [Alike(), Alike()],
        [Alike().run, Alike().run],
        [np.sqrt, math.sqrt],
        [np.zeros(5000), np.eye(1, 5000, 2500)[0]],
        [10**400, -1e308, "\ud800"],
    ],
)
def test_values_that_look_alike_are_each_measured(db, values):
    best = tuner.minimize(lambda config: 1 + (config["x"] is not values[-1]), {"x": values}, db=db, name="alike")
    assert (best["x"] is values[-1], best.trials) == (True, len(values))


def test_an_imported_winner_counts(db, tune, tmp_path):
    search = partial(tuner.minimize, lambda config: 1 + config["n"], {"n": range(30)}, name="line", seed=0)
    search(db=db)
    assert tune("export", tmp_path / "best.jsonl", "--best", "--db", db)[0] == 0
    assert tune("import", tmp_path / "best.jsonl", "--db", tmp_path / "new.db")[0] == 0
    assert search(db=tmp_path / "new.db", trials=1, sampler="random") == {"n": 0}


def test_unnamed_searches_share_records_only_if_their_code_is_the_same(db):
    def best(body):
        exec(f"def cost(config): return {body}", scope := {})
        found = tuner.minimize(scope["cost"], {"n": [1, 2]}, db=db)
        return found["n"], found.trials

    assert [best(body) for body in ("config['n']", "3 - config['n']", "config['n']")] == [(1, 2), (2, 2), (1, 0)]


def test_an_error_that_is_not_unicode_is_recorded(db):
    def cost(config):
        if config["n"]:
            raise OSError("bad \udcff file")
        return 1.0

    tuner.minimize(cost, {"n": [0, 1]}, db=db, name="files")
    assert query(db, "SELECT message FROM measurements WHERE seconds IS NULL") == [("OSError: bad \\udcff file",)]
