"""Which record `compile` uses, and what it says about the others."""

import dataclasses

import pytest

import tuner
from support import ROOT, made_up_run, noise, schedule_of, write
from tuner import ops
from tuner.database.log import read_log, write_log
from tuner.database.records import Task
from tuner.ops import eager as dispatch

X = tuner.Spec((5000,), "float32")
NEAR = tuner.Spec((6000,), "float32")


def chosen(db, spec=X, **options):
    compiled = tuner.compile(abs, spec, db=db, **options)
    return compiled.kernels[0].origin, compiled.kernels[0].config["lanes"], compiled.explain()


def test_the_order_is_own_then_shipped_then_nearest_then_default(any_db, shipped_folder):
    write(any_db, [])
    assert chosen(any_db)[0] == "default"
    write(any_db, made_up_run(schedule_of(abs, NEAR), winner={"lanes": 4}))
    assert chosen(any_db)[:2] == ("nearest", 4)
    assert "fitted from absolute float32:6000" in chosen(any_db)[2]
    with pytest.raises(tuner.TunerError, match="has no record"):
        chosen(any_db, strict=True)
    write_log(shipped_folder / "cpu.jsonl", made_up_run(schedule_of(abs, X), winner={"lanes": 8}))
    assert chosen(any_db, strict=True)[:2] == ("shipped", 8)
    write(any_db, made_up_run(schedule_of(abs, X), winner={"lanes": 16}))
    assert chosen(any_db)[:2] == ("tuned", 16)


def test_the_newest_winner_counts_whatever_its_time_and_whenever_it_was_added(any_db):
    schedule = schedule_of(abs, X)
    write(any_db, made_up_run(schedule, day=2, winner={"lanes": 4}, speed_up=1.1))
    write(any_db, made_up_run(schedule, day=1, winner={"lanes": 8}, speed_up=9))
    write(any_db, made_up_run(schedule, day=3))
    assert chosen(any_db)[:2] == ("tuned", 4)


def test_without_a_play_off_a_quiet_moment_does_not_win(any_db):
    lucky, better = made_up_run(schedule := schedule_of(abs, X), 2)
    lucky = lucky._replace(config={**schedule.space.default, "lanes": 4}, seconds=1.0, default_seconds=1.0)
    write(any_db, [lucky, better._replace(config={**lucky.config, "lanes": 8}, seconds=2.0, default_seconds=3.0)])
    assert chosen(any_db)[:2] == ("tuned", 8)
    assert "no play-off" in chosen(any_db)[2]


def test_a_config_that_has_failed_is_not_used(any_db):
    schedule = schedule_of(abs, X)
    trial, winner = made_up_run(schedule, 1, day=1, winner={"lanes": 4})
    write(any_db, [*made_up_run(schedule, winner={"lanes": 8}), winner])
    write(any_db, [trial._replace(config=winner.config, status="wrong", seconds=None)])
    assert chosen(any_db)[:2] == ("tuned", 8)


@pytest.mark.parametrize(("status", "lanes"), [("timeout", 4), ("wrong", 8)])
def test_a_later_win_undoes_a_timeout_but_not_a_wrong_answer(any_db, status, lanes):
    trial, older = made_up_run(schedule := schedule_of(abs, X), 1, winner={"lanes": 8})
    (newer,) = made_up_run(schedule, 0, day=1, winner={"lanes": 4})
    write(any_db, [trial._replace(config=newer.config, status=status, seconds=None), older, newer])
    assert chosen(any_db)[:2] == ("tuned", lanes)


def test_a_winner_that_is_invalid_or_from_the_future_hides_no_other(db, tune):
    for day, lanes in ((0, 4), (1, 999), (99999, 8)):
        write(db, made_up_run(schedule_of(abs, X), 0, day=day, winner={"lanes": lanes}))
    assert "passed over the recorded winner" in chosen(db)[2]
    assert '"lanes":4' in tune("export", "-", "--best")[1]
    tune("prune", "--yes")
    assert chosen(db)[:2] == ("tuned", 4)


@pytest.mark.parametrize(("length", "speed_up"), [(6000, 1.02), (5_000_000, 2)])
def test_a_neighbour_that_is_too_far_or_gained_too_little_is_not_used(db, length, speed_up):
    write(db, made_up_run(schedule_of(abs, tuner.Spec((length,), "float32")), winner={"lanes": 4}, speed_up=speed_up))
    assert chosen(db)[0] == "default"


def test_the_nearest_of_several_is_fitted_to_the_new_space(db):
    for length, lanes in ((40, 16), (13, 4), (7, 2)):
        write(db, made_up_run(schedule_of(abs, tuner.Spec((length,), "float64")), winner={"lanes": lanes, "unroll": 2}))
    (kernel,) = (compiled := tuner.compile(abs, x := noise((12,), "float64"), db=db)).kernels
    assert (kernel.origin, kernel.config["lanes"], kernel.config["unroll"]) == ("nearest", 4, 2)
    assert (compiled(x) == abs(x)).all()


@pytest.mark.parametrize(
    ("device", "version", "origin", "reason"),
    [
        ({"threads": 1}, 1, "nearest", "its thread count is 1, not 2"),
        ({"driver": "9.9"}, 1, "nearest", "its driver is 9.9"),
        ({"model": "Other"}, 1, "nearest", "it is from another device, Other"),
        ({}, 0, "default", "its template version is 0, not 1"),
    ],
)
def test_explain_says_why_a_record_was_passed_over(db, device, version, origin, reason):
    task = Task.of(schedule := schedule_of(abs, X, threads=2))
    task = dataclasses.replace(task, device=task.device._replace(**device), version=version)
    write(db, made_up_run(schedule, winner={"lanes": 4}, task=task))
    found, _, explained = chosen(db, threads=2)
    assert (found, reason in explained) == (origin, True)
    with pytest.raises(tuner.TunerError, match=reason):
        chosen(db, threads=2, strict=True)


def test_equal_workloads_written_differently_share_records(db):
    x = tuner.Spec((1, 3, 20, 30), "float32")
    write(db, made_up_run(schedule_of(lambda x: ops.resize(x, (40, 60), axes=(2, 3), mode="linear"), x), winner={}))
    for arguments in (
        {"sizes": [40, 60], "axes": [-2, -1]},
        {"sizes": (60, 40), "axes": (3, 2)},
        {"sizes": (1, 3, 40, 60), "coordinate_transformation_mode": "half_pixel", "antialias": False},
        {"scales": (2, 2.0), "axes": (2, 3), "nearest_mode": "floor", "cubic_coeff_a": -0.5},
    ):
        assert tuner.compile(lambda x: ops.resize(x, mode="linear", **arguments), x, db=db, strict=True)  # noqa: B023


def test_ops_on_arrays_use_shipped_records(shipped_folder, db, monkeypatch):
    x, made = noise((700,)), []
    monkeypatch.setenv("TUNER_DB", str(db))
    monkeypatch.setattr(dispatch, "Compiled", lambda *a: made.append(tuner.Compiled(*a)) or made[-1])
    write_log(shipped_folder / "cpu.jsonl", made_up_run(schedule_of(lambda x: ops.cast(x, "int8"), x), winner={}))
    ops.cast(x, "int8")
    assert made[0].kernels[0].origin == "shipped"


def test_the_shipped_logs_are_small_current_and_valid():
    paths = [path for path in (ROOT / "tuning_logs").rglob("*") if path.is_file()]
    assert 0 < sum(path.stat().st_size for path in paths) < 2_000_000
    for path in (ROOT / "tuning_logs").glob("*.jsonl"):
        for record in read_log(path):
            schedule = record.task.schedule()
            assert (record.phase, schedule.workload.key) == ("winner", record.task.current.key)
            assert record.config in schedule.space or schedule.version != record.task.version
        assert {record.phase for record in read_log(path.parent / "trials" / f"{path.name}.gz")} == {"search"}
