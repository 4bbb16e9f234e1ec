"""A config that gave a wrong answer is not used, and only a provisional verdict is ever cleared."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tuner
from support import made_up_run, noise, query, read, schedule_of, write
from tuner import extend, ops
from tuner.database.log import write_log
from tuner.database.records import Task

X = tuner.Spec((5000,), "float32")


def refused():
    return pytest.raises(tuner.TunerError, match="gave a wrong answer")


def wrong(schedule, day=0, provisional=False, task=None, **knobs):
    (record,) = made_up_run(schedule, 1, day=day, task=task)
    config = {**schedule.space.default, **knobs}
    return record._replace(config=config, status="wrong", seconds=None, is_provisional=provisional)


def passed(schedule, day, **knobs):
    return made_up_run(schedule, 1, day=day)[0]._replace(config={**schedule.space.default, **knobs})


def chosen(db, **options):
    (kernel,) = tuner.compile(abs, X, db=db, **options).kernels
    return kernel.origin, kernel.config["lanes"]


class Double(extend.Template):
    """It multiplies by its knob, so only 2 is right."""

    def __init__(self, *factors):
        self.factors = factors

    def reference(self, x):
        return 2 * x

    def knobs(self, pick, device, y, x):
        return pick("factor", self.factors, self.factors[0])

    def schedule(self, k, factor, y, x):
        with k.parallel(x.shape[0]) as i:
            y.write([i], x.read([i]) * float(factor))


def every_way(function, x):
    return [lambda: tuner.compile(function, x)(x), lambda: tuner.jit(lambda x: function(x))(x), lambda: function(x)]


def test_each_origin_gives_way_to_the_next_and_the_last_to_an_error(any_db, shipped_folder):
    schedule, near = schedule_of(abs, X), schedule_of(abs, tuner.Spec((6000,), "float32"))
    order = {"tuned": {"lanes": 4}, "shipped": {"lanes": 8}, "nearest": {"unroll": 4}, "default": {}}
    write(any_db, made_up_run(schedule, 0, winner=order["tuned"]) + made_up_run(near, 0, winner=order["nearest"]))
    write_log(shipped_folder / "cpu.jsonl", made_up_run(schedule, 0, winner=order["shipped"]))
    for day, (origin, knobs) in enumerate(order.items(), -9):
        (kernel,) = tuner.compile(abs, X, db=any_db).kernels
        assert (kernel.origin, kernel.config) == (origin, schedule.space.default | knobs)
        write(any_db, [verdict := wrong(schedule, day, **knobs)])
        with refused():
            chosen(any_db, configs=[verdict.config])
    with refused():
        chosen(any_db)
    assert chosen(any_db, configs=[{**schedule.space.default, "unroll": 2}])[0] == "given"


def test_a_verdict_binds_its_device_at_any_thread_count_and_no_other_device_or_version(db):
    task = Task.of(schedule := schedule_of(abs, X, threads=1))
    for other in ({"device": task.device._replace(model="Other")}, {"version": 99}):
        write(db, [wrong(schedule, task=dataclasses.replace(task, **other))])
    assert chosen(db, threads=1)[0] == "default"
    write(db, [wrong(schedule, task=task.with_threads(7))])
    with refused():
        chosen(db, threads=1)


def test_after_tuning_every_way_to_run_a_template_is_right_or_refused(db, monkeypatch):
    monkeypatch.setenv("TUNER_DB", str(db))
    x, double = noise((40,)), Double(3, 2)
    with pytest.raises(tuner.TunerError, match="ran correctly"):
        tuner.tune(double, x, trials=1)
    for run in every_way(double, x):
        with refused():
            run()
    assert tuner.tune(double, x, trials=5).kernels[0].trials == 1
    for run in every_way(double, x):
        np.testing.assert_array_equal(run(), 2 * x)


def test_an_edited_template_starts_afresh(db, monkeypatch):
    x = noise((40,))
    for _ in range(2):
        with pytest.raises(tuner.TunerError, match="ran correctly"):
            tuner.tune(Double(3), x, db=db, trials=3)

    def mended(self, k, factor, y, x):
        with k.parallel(x.shape[0]) as i:
            y.write([i], x.read([i]) * 2.0)

    monkeypatch.setattr(Double, "schedule", mended)
    np.testing.assert_array_equal(tuner.compile(Double(3), x, db=db)(x), 2 * x)


def test_ops_on_arrays_drop_a_config_that_later_tuning_finds_wrong(db, monkeypatch):
    monkeypatch.setenv("TUNER_DB", str(db))
    schedule = schedule_of(ops.abs, x := noise((5000,)))
    write(db, made_up_run(schedule, 0, winner={}))
    np.testing.assert_array_equal(ops.abs(x), abs(x))
    write(db, [wrong(schedule, 1)])
    with refused():
        ops.abs(x)


def test_an_open_program_avoids_a_config_that_is_wrong_at_any_size(db):
    schedule, spec = schedule_of(abs, X), tuner.Spec((tuner.Dim("n", typical=4000),), "float32")
    write(db, [wrong(schedule)])
    with refused():
        tuner.compile(abs, spec, db=db)
    write(db, made_up_run(schedule, 0, day=1, winner={"lanes": 4}))
    assert tuner.compile(abs, spec, db=db).kernels[0].config["lanes"] == 4


@pytest.mark.parametrize("provisional", [True, False])
def test_a_later_pass_clears_only_a_provisional_verdict_wherever_the_records_go(any_db, tune, tmp_path, provisional):
    schedule = schedule_of(abs, X)

    def allows(db):
        try:
            return bool(chosen(db, configs=[schedule.space.default]))
        except tuner.TunerError as error:
            return "gave a wrong answer" not in str(error)

    def copies_allow(name):
        tune("export", f"{name}.jsonl", "--db", any_db)
        tune("export", f"{name}-best.jsonl", "--best", "--db", any_db)
        tune("import", f"{name}.jsonl", "--db", f"{name}.db")
        return {allows(db) for db in (any_db, f"{name}.jsonl", f"{name}-best.jsonl", f"{name}.db")}

    write(
        any_db,
        [passed(schedule, 0), wrong(schedule, 1, provisional), *made_up_run(schedule, 0, day=5, winner={"lanes": 4})],
    )
    assert copies_allow("before") == {False}
    write(any_db, [passed(schedule, 2)._replace(seconds=9.0), passed(schedule, 3, lanes=4)])
    assert copies_allow("after") == {provisional}
    assert tune("prune", "--yes", "--db", any_db)[0] == 0
    assert copies_allow("pruned") == {provisional}


def test_a_copy_without_the_checks_version_never_weakens_a_verdict(any_db, tune, tmp_path):
    final = wrong(schedule_of(abs, X))
    write_log(tmp_path / "log.jsonl", [weak := final._replace(is_provisional=True)])
    assert "check_version" not in json.loads((tmp_path / "log.jsonl").read_text())
    for record in (weak, final, weak):
        write(any_db, [record])
    tune("export", "log.jsonl", "--db", any_db)
    assert read(any_db) == read(tmp_path / "log.jsonl") == [final]


def test_tuning_tries_provisional_verdicts_again_and_final_ones_never(db):
    schedule = schedule_of(abs, X)
    verdicts = [wrong(schedule, -90, True), wrong(schedule, -89, True, lanes=4), wrong(schedule, -88, lanes=8)]
    write(db, [each._replace(time=each.time.replace(year=2001)) for each in verdicts])
    assert tuner.tune(abs, X, db=db, trials=2).kernels[0].failed == 0
    tried = query(db, "SELECT config FROM measurements WHERE phase = 'search' AND status = 'ok' ORDER BY id")
    assert [json.loads(config) for (config,) in tried] == [each.config for each in verdicts[:2]]
    assert [chosen(db, configs=[each.config])[0] for each in verdicts[:2]] == ["given"] * 2
    with refused():
        chosen(db, configs=[verdicts[2].config])


def test_a_provisional_verdict_that_is_true_becomes_final(db):
    x, double = noise((40,)), Double(3, 2)
    schedule = schedule_of(double, x)
    verdicts = [wrong(schedule, 0, True), wrong(schedule, 1, True, factor=2)]
    write(db, [each._replace(time=each.time.replace(year=2001)) for each in verdicts])
    assert tuner.tune(double, x, db=db, trials=2).kernels[0].config == {"factor": 2}
    assert query(db, "SELECT config FROM measurements WHERE check_version = 2") == [('{"factor": 3}',)]


def test_a_default_that_passed_before_is_checked_again_before_it_wins(db):
    x, double = noise((40,)), Double(3, 4)
    write(db, [passed(schedule_of(double, x), 0)])
    with pytest.raises(tuner.TunerError, match="ran correctly"):
        tuner.tune(double, x, db=db, trials=1)


@pytest.mark.parametrize("revision", ["0001", "0002"])
def test_an_older_schemas_verdicts_are_provisional(db, tune, revision):
    shutil.copy(Path(__file__).with_name("schemas") / f"{revision}.db", db)
    query(db, "UPDATE measurements SET status = 'wrong', seconds = NULL WHERE id = 1")
    before = read(db)
    assert tune("migrate")[0] == 0
    assert (read(db), sum(record.is_provisional for record in before)) == (before, 1)
