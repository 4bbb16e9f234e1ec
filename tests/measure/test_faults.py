"""A candidate that crashes, hangs or is wrong is recorded as failed, never wins, and does not stop the run."""

import dataclasses
import json
import subprocess

import pytest

import tuner
from support import assert_same_bits, noise, query, run_python
from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import F32, Buffer
from tuner.backends.runtime.plan import Launch
from tuner.templates.scheduling.schedule import Schedule

X = noise([5000])
Y = Buffer("y", F32)


def crash(k):
    k.store(Y, 1 << 44, k.load(Y, 0))


def hang(k):
    with k.loop("i", 0, 1 << 62) as i:
        k.store(Y, i % 7, k.load(Y, i % 5) * 0.5)


def one_wrong_element(k):
    k.store(Y, 4321, k.load(Y, 4321) + 1.0)


def sabotage(monkeypatch, faults):
    """The first configs that are planned each get a fault. None makes one write nothing, and so the fastest."""
    honest, pending, chosen = Schedule.plan, list(faults), {}

    def plan(self, config=None):
        result, key = honest(self, config), json.dumps(config, sort_keys=True)
        if key not in chosen and pending:
            chosen[key] = pending.pop(0)
        if chosen.get(key, "honest") == "honest":
            return result
        k = Builder("fault")
        with k.parallel(1):
            (chosen[key] or (lambda k: None))(k)
        return dataclasses.replace(result, steps=(*(result.steps if chosen[key] else ()), Launch(k.finish())))

    monkeypatch.setattr(Schedule, "plan", plan)
    monkeypatch.setattr("tuner.tuning.kernels.kernel.LEAST_TIMEOUT", 3)
    return chosen


def test_bad_candidates_fail_and_the_run_goes_on(db, monkeypatch):
    sabotage(monkeypatch, ["honest", crash, hang, one_wrong_element, None])
    (kernel,) = tuner.tune(abs, X, db=db, trials=7, seed=0).kernels
    assert (kernel.trials, kernel.failed) == (7, 4)
    rows = query(db, "SELECT status, seconds, config FROM measurements WHERE phase = 'search' ORDER BY id")
    assert [status for status, _, _ in rows] == ["ok", "crashed", "timeout", "wrong", "wrong", "ok", "ok"]
    assert kernel.config in [json.loads(config) for _, seconds, config in rows if seconds]
    assert_same_bits(tuner.compile(abs, X, db=db, strict=True)(X), abs(X))


def test_the_worker_imports_no_template():
    code = (
        "import sys, tuner.measure.worker, tuner.backends.cpu.jit\n"
        "print(sorted({n.split('.')[1] for n in sys.modules if n[:6] == 'tuner.'}))"
    )
    assert run_python(code) == "['backends', 'errors', 'files', 'forks', 'measure']"


def test_a_wrong_default_does_not_win(db, monkeypatch):
    chosen = sabotage(monkeypatch, [None])
    (kernel,) = tuner.tune(abs, X, db=db, trials=2).kernels
    assert kernel.default_seconds is None
    assert json.dumps(kernel.config, sort_keys=True) not in chosen


def test_a_run_with_no_right_candidate_says_so(db, monkeypatch):
    sabotage(monkeypatch, [None, one_wrong_element])
    with pytest.raises(tuner.TunerError, match=r"no config of absolute .* ran correctly"):
        tuner.tune(abs, X, db=db, trials=2)
    with pytest.raises(tuner.TunerError, match="gave a wrong answer"):
        tuner.compile(abs, X, db=db)


def test_a_worker_killed_while_it_starts_is_replaced(db, monkeypatch):
    popen, started = subprocess.Popen, []

    def start(*args, **options):
        started.append(popen(*args, **options))
        if len(started) == 1:
            started[0].kill()
        return started[-1]

    monkeypatch.setattr(subprocess, "Popen", start)
    (kernel,) = tuner.tune(abs, X, db=db, trials=2).kernels
    assert (kernel.trials, kernel.failed, len(started)) == (2, 0, 2)
