"""Tune, record, and compile from the record."""

import json
import warnings

import numpy as np
import pytest

import tuner
from support import assert_same_bits, noise, query, run_python
from tuner import ops
from tuner.api import jit
from tuner.ops import eager as dispatch

X = noise((3, 40, 50))


def upsample(x):
    return ops.resize(x, (64, 90), axes=(1, 2), mode="linear")


def searched(db):
    return [config for (config,) in query(db, "SELECT config FROM measurements WHERE phase = 'search' ORDER BY id")]


def test_a_later_process_compiles_from_the_record_without_the_search_libraries(target, db):
    (kernel,) = tuner.tune(upsample, X, target=target, db=db, trials=12, seed=0).kernels
    assert (kernel.name, kernel.trials, kernel.failed) == ("resize", 12, 0)
    assert 0 < kernel.best_seconds <= kernel.default_seconds
    printed = run_python(f"""
        import json, sys, numpy as np, tuner
        tuner.ops, tuner.compile, tuner.tune
        heavy = lambda: sorted({{"optuna", "xgboost", "sqlalchemy", "alembic", "pyopencl"}} & sys.modules.keys())
        at_import = heavy()
        upsample = lambda x: tuner.ops.resize(x, [90, 64], axes=[-1, -2], mode="linear")
        x = np.arange(50, dtype="float32") * np.ones((3, 40, 1), "float32")
        fast = tuner.compile(upsample, x, target={target!r}, db={str(db)!r}, strict=True)
        assert np.allclose(fast(x), np.clip((np.arange(90) + 0.5) * 50 / 90 - 0.5, 0, 49), atol=1e-4)
        assert "tuned, recorded at" in fast.explain()
        print(json.dumps([at_import, heavy(), fast.kernels[0].origin, fast.kernels[0].config]))
    """)
    assert json.loads(printed) == [[], ["pyopencl"] if target == "opencl" else [], "tuned", kernel.config]


@pytest.mark.slow
def test_a_second_run_goes_on_without_repeating_a_config(db):
    for _ in range(2):
        tuner.tune(upsample, X, db=db, trials=7, seed=1)
    configs = searched(db)
    assert len(configs) == len(set(configs)) == 14
    assert json.loads(configs[0]) == tuner.compile(upsample, X).kernels[0].config
    assert len(query(db, "SELECT * FROM winners")) == 2


@pytest.mark.slow
def test_search_ends_when_the_space_is_spent(db):
    first, second = (tuner.tune(abs, X[0, 0, :2], db=db, trials=500).kernels[0] for _ in range(2))
    assert 0 < first.trials == len(set(searched(db))) < 20
    assert second.trials == 0


def test_a_budget_in_seconds_ends_the_search_but_leaves_a_record(db):
    assert tuner.tune(upsample, X, db=db, trials=1000, seconds=1e-3).kernels[0].trials == 1
    assert tuner.compile(upsample, X, db=db, strict=True).kernels[0].origin == "default"


def test_each_distinct_kernel_is_tuned_once_within_one_budget(db):
    def program(a, b):
        y = upsample(a)
        return y, upsample(b), ops.argwhere(abs(ops.resize(y, scales=(1, 1, 0.5)) - 0.5) < 0.1)

    result = tuner.tune(program, X, tuner.Spec(X.shape, X.dtype), db=db, trials=6)
    assert sorted((k.trials, k.failed) for k in result.kernels) == [(1, 0), (1, 0), (4, 0)]
    assert sorted(k.uses for k in result.kernels) == [1, 1, 2]
    assert all(k.seconds for k in tuner.compile(program, X, X, db=db, strict=True).kernels)


@pytest.mark.slow
def test_a_tolerance_is_carried_through_fused_operators(db):
    def program(x):
        return abs(ops.cast(ops.resize(x, (77, 61), mode="cubic"), "float32") / 255 - 0.5)

    assert tuner.tune(program, tuner.Spec((50, 90), "uint8"), db=db, trials=5, seed=0).kernels[0].failed == 0


def test_a_record_is_for_one_workload_and_device(db):
    tuner.tune(upsample, X, db=db, threads=1, trials=1)
    assert tuner.compile(upsample, X, db=f"sqlite:///{db}", threads=1, strict=True)
    for x, threads in ((X, 2), (X[:2], 1), (X.astype("float64"), 1)):
        assert tuner.compile(upsample, x, db=db, threads=threads).kernels[0].origin == "default"
        with pytest.raises(tuner.TunerError, match="has no record of resize"):
            tuner.compile(upsample, x, db=db, threads=threads, strict=True)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("damage", "origin"),
    [
        (["DELETE FROM winners"], "tuned"),
        (["UPDATE winners SET config = '{\"lanes\": 3}'"], "tuned"),
        (["UPDATE winners SET config = 'import os'", "UPDATE measurements SET config = '[]'"], "default"),
        (["UPDATE tasks SET template_version = 0"], "default"),
    ],
)
def test_records_are_checked_before_use(db, damage, origin):
    tuner.tune(upsample, X, db=db, trials=2)
    for statement in damage:
        query(db, statement)
    with warnings.catch_warnings(action="error"):
        compiled = tuner.compile(upsample, X, db=db)
    assert compiled.kernels[0].origin == origin
    np.testing.assert_allclose(compiled(X), upsample(X), atol=1e-5)


def test_ops_on_arrays_use_records_and_do_not_query_for_each_call(db, monkeypatch):
    made = []
    monkeypatch.setenv("TUNER_DB", str(db))
    monkeypatch.setattr(dispatch, "Compiled", lambda *a: made.append(tuner.Compiled(*a)) or made[-1])
    dispatch._with_open_lengths.cache_clear()
    upsample(X)
    tuner.tune(upsample, X, trials=2)
    upsample(X)
    monkeypatch.setattr("sqlite3.connect", None)
    upsample(X)
    upsample(X[:2])
    assert [compiled.kernels[0].origin for compiled in made] == ["default", "tuned"]  # another shape shares the first


def test_jit_compiles_once_for_each_signature_and_forgets_the_oldest(monkeypatch):
    monkeypatch.setattr(jit, "JIT_CACHE_SIZE", 2)
    traced = []

    @tuner.jit
    def negate(x):
        traced.append(x.shape[0])
        return -x

    for length in (1, 2, 1, 2, 3, 1):
        assert_same_bits(negate(X[0, 0, :length]), -X[0, 0, :length])
    assert traced == [1, 2, 3, 1]
    assert len(tuner.compile(lambda x: negate(x) + 1, X).kernels) == 1
