"""A program is profiled, searched and played off as a whole. Races here have times that are made up."""

import itertools
import json
import platform

import numpy as np
import pytest

import tuner
from support import noise, query, read
from tuner import ops
from tuner.database.records import PROGRAM
from tuner.measure import worker
from tuner.measure.races import Raced
from tuner.measure.timing import Heat
from tuner.tuning.programs.program import ProgramTuning

X, WEIGHTS = noise((24, 64)), [noise((64, 64), seed=n) for n in range(3)]


def network(x):
    y = ops.softmax(ops.relu(x @ WEIGHTS[0]))
    return ops.cumsum(y, 1)


def siblings(x):
    return tuple((x @ w).T for w in WEIGHTS)


@pytest.fixture
def races(monkeypatch):
    """Sets a function from a version and a kernel's job to its seconds. Every config then seems to lead alone."""

    def use(seconds):
        def race(self, versions, heats, *_):
            samples = [np.array([seconds(each, job) for job in each.lowered.jobs]) for each in versions]
            return Raced([Heat([samples] * 2, 1.0)] * heats, [True] * len(versions))

        monkeypatch.setattr(ProgramTuning, "_race", race)
        monkeypatch.setattr("tuner.tuning.kernels.kernel._LEAST_PROMISE", 1e9)

    return use


def test_a_real_run_records_the_program_and_every_kernel(target, db):
    result = tuner.tune(network, tuner.Spec(("rows", 64), "float32"), target=target, db=db, trials=6)
    assert 0 < result.best_seconds <= result.default_seconds
    assert (sum(k.trials for k in result.kernels), sum(k.failed for k in result.kernels)) == (6, 0)
    (whole,) = [each for each in read(db) if each.task.template == PROGRAM]
    assert (whole.task.name, whole.seconds) == ("network", result.best_seconds)
    compiled = tuner.compile(network, tuner.Spec(("rows", 64), "float32"), target=target, db=db, strict=True)
    np.testing.assert_allclose(compiled(X), network(X), atol=1e-5)


def test_trials_go_to_the_kernel_that_takes_the_time_and_the_others_show_as_default(db, races, tune):
    races(lambda version, job: 1.0 if job.workload.name == "cumsum" else 1e-6)
    result = tuner.tune(network, X, db=db, trials=6)
    assert {k.name: (k.trials, k.is_searched) for k in result.kernels}["cumsum"] == (4, True)
    compiled = tuner.compile(network, X, db=db, strict=True)
    assert [kernel.origin for kernel in compiled.kernels] == ["default", "default", "tuned"]
    assert compiled.explain().count("only its default config has been measured") == 2
    assert tune("list", "--db", db)[1].count("untuned") == 2
    assert result.advice.startswith("The budget was too small")


@pytest.mark.parametrize("harm", [0.0, 1.0])
def test_a_config_is_kept_only_if_the_whole_program_gains(db, races, harm):
    def seconds(version, job):
        if job.workload.name == "cumsum":
            return 0.5 if job.workload.key in version.configs else 1.0
        return 1e-6 + harm * bool(version.configs)

    races(seconds)
    result = tuner.tune(network, X, db=db, trials=5)
    kernel = tuner.compile(network, X, db=db).kernels[-1]
    assert (kernel.config == kernel.space.default) == bool(harm)
    assert result.default_seconds / result.best_seconds == pytest.approx(1 if harm else 2, 1e-3)


def test_the_earlier_best_stays_unless_it_is_beaten(db, races):
    races(lambda version, job: (0.5 if version.configs else 1.0) if job.workload.name == "cumsum" else 1e-6)
    tuner.tune(network, X, db=db, trials=5)
    first = tuner.compile(network, X, db=db).kernels[-1].config
    races(lambda version, job: 0.5 if first in version.configs.values() else 0.9 if version.configs else 1.0)
    tuner.tune(network, X, db=db, trials=3)
    assert tuner.compile(network, X, db=db).kernels[-1].config == first


@pytest.mark.parametrize(("share", "stays"), [(0.5, True), (2.0, False)])
def test_another_program_drops_a_kernels_winner_only_if_the_default_beats_it(db, races, share, stays):
    races(lambda version, job: (0.5 if version.configs else 1.0) if job.workload.name == "cumsum" else 1e-6)
    tuner.tune(network, X, db=db, trials=5)
    first = tuner.compile(network, X, db=db).kernels[-1]

    def seconds(version, job):
        return 1e-6 * (share if job.workload.key in version.configs else 1) if job.workload.name == "cumsum" else 1.0

    races(seconds)
    tuner.tune(lambda x: (network(x), abs(x.T)), X, db=db, trials=2)
    assert tuner.compile(network, X, db=db).kernels[-1].config == (first.config if stays else first.space.default)


def test_an_imported_winner_counts_before_a_newer_default(db, races, tune, tmp_path):
    races(lambda version, job: (0.5 if version.configs else 1.0) if job.workload.name == "cumsum" else 1e-6)
    tuner.tune(network, X, db=(theirs := tmp_path / "theirs.db"), trials=5)
    tuner.tune(network, X, db=db, trials=3)
    assert tune("export", tmp_path / "best.jsonl", "--best", "--db", theirs)[0] == 0
    assert tune("import", tmp_path / "best.jsonl", "--db", db)[0] == 0
    own, other = (tuner.compile(network, X, db=each).kernels[-1] for each in (db, theirs))
    assert (own.origin, own.config) == ("tuned", other.config)
    assert tune("list", "--db", db)[1].count("untuned") == 2


def test_a_lowering_that_wins_is_recorded_and_compiled(db, races):
    configs = [kernel.config for kernel in tuner.compile(siblings, X, db=db).kernels]
    races(lambda version, job: 0.1 if version.lowered.choices == {"siblings": False} else 1.0)
    tuner.tune(siblings, X, db=db, trials=16)
    compiled = tuner.compile(siblings, X, db=db, strict=True)
    assert [kernel.name for kernel in compiled.kernels] == ["matmul+transpose"] * 3
    np.testing.assert_allclose(compiled(X), siblings(X), atol=1e-4)
    assert len(tuner.compile(siblings, X, db=db, configs=configs).kernels) == len(configs) == 4
    assert len(tuner.compile(siblings, X[:9], db=db).kernels) == 4


def test_a_lowering_with_more_kernels_may_win(db, races):
    def program(x):
        return ops.cumsum(ops.softmax(x @ x.T) @ x, 0)

    races(lambda version, job: 0.1 if version.lowered.choices == {"attention": False} else 1.0)
    # With an open length, unfused scores could outgrow the memory.
    for rows, count in ((24, 4), ("rows", 2), (tuner.Dim("rows", typical=24), 2)):
        spec = tuner.Spec((rows, 64), "float32")
        tuner.tune(program, spec, db=db, trials=8)
        assert len(tuner.compile(program, spec, db=db, strict=True).kernels) == count


def test_a_winner_is_tried_at_once_on_a_similar_kernel(db, races, monkeypatch):
    def program(a, b):
        return abs(a), abs(b)

    def measure(self, setup, requests, *_):
        narrow = ["<4 x float>" in request.plan.launches[0].kernel.source for request in requests]
        return [worker.Outcome("ok", 0.5 if each else 1.0, 1.0) for each in narrow]

    races(lambda version, job: job.workload.nbytes * 1e-9)
    monkeypatch.setattr("tuner.measure.bench.LocalBench.measure", measure)
    monkeypatch.setattr("tuner.tuning.kernels.experience.Experience.advise", lambda *_: ([], []))
    monkeypatch.setenv("TUNER_TARGET", "cpu:x86-64-v3" if "x86" in platform.machine() else "cpu")
    tuner.tune(program, noise([6000]), noise([5000]), db=db, trials=15, seed=0)
    rows = query(db, "SELECT task_id, config FROM measurements WHERE phase = 'search' ORDER BY id")
    later = [json.loads(config) for task, config in rows if task != rows[0][0]]
    assert later[1]["lanes"] == 4 != later[0]["lanes"]


def test_a_borrowed_config_is_tried_before_any_search(db, races):
    def seconds(version, job):
        return (0.5 if job.workload.key in version.configs else 1.0) if job.workload.name == "cumsum" else 1e-6

    races(seconds)
    tuner.tune(network, X, db=db, trials=5)
    races(lambda version, job: 1e-6 if job.workload.name == "cumsum" else 1.0)
    borrowing = tuner.compile(network, longer := noise((32, 64)), db=db).kernels[-1]
    assert borrowing.origin == "nearest"
    assert {k.name: k.trials for k in tuner.tune(network, longer, db=db, trials=6).kernels}["cumsum"] == 2


def test_a_branch_that_is_not_taken_is_tuned_apart(db):
    def program(condition, x):
        return ops.cond(condition, ops.exp, ops.tanh, x)

    result = tuner.tune(program, np.True_, X, db=db, trials=4)
    assert all(kernel.trials and kernel.best_seconds > 1e-8 for kernel in result.kernels)
    assert tuner.compile(program, np.True_, X, db=db, strict=True)


def test_weights_are_timed_in_copies_that_add_up_to_the_programs():
    backend, weights = tuner.compile(abs, X).kernels[0].backend, noise([1 << 16])

    def addresses(program_bytes):
        copies = worker._cold_copies([X, weights], worker.Setup("", {}, [1], program_bytes), backend)
        return {own[1].ctypes.data for own in itertools.islice(copies or (), 99) if np.array_equal(own[1], weights)}

    assert [len(addresses(n)) for n in (None, weights.nbytes, 9 * weights.nbytes)] == [0, 0, 9]


def test_a_kernel_with_no_right_config_leaves_the_others_their_table(db, tmp_path, tune):
    (tmp_path / "broken.py").write_text(BROKEN)
    status, printed, errors = tune(
        "run", f"{tmp_path / 'broken.py'}:program", "float32:9x64", "--trials", 4, "--db", db
    )
    assert (status, "no config of slice+Wrong" in errors) == (1, True)
    assert [("failed" in line, "cumsum" in line) for line in printed.splitlines()[1:3]] == [
        (False, True),
        (True, False),
    ]
    assert len(query(db, "SELECT * FROM winners")) == 1


BROKEN = """
from tuner import extend, ops

class Wrong(extend.Elementwise):
    def reference(self, x):
        return x + 1

    def compute(self, k, x):
        return x + 2.0

def program(x):
    return ops.cumsum(x, 1), Wrong()(x[0])
"""
