"""What tuning takes from other records."""

import dataclasses
import json

import pytest

import tuner
from support import made_up_run, query, read, schedule_of, write
from tuner import ops
from tuner.database.location import locate
from tuner.database.log import write_log
from tuner.database.records import Task
from tuner.templates.scheduling.cost_features import describer
from tuner.tuning.kernels.experience import Experience

X = tuner.Spec((5000,), "float32")
ODD = {"lanes": 4, "unroll": 4}


def tried(db):
    rows = query(
        db, "SELECT config FROM measurements WHERE phase = 'search' AND run_id = (SELECT max(id) FROM runs) ORDER BY id"
    )
    return [json.loads(config) for (config,) in rows]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("source", ["older template", "shipped for an older template", "nearby shape"])
def test_a_related_winner_is_tried_right_after_the_default(db, shipped_folder, source):
    schedule = schedule_of(abs, X)
    if source == "nearby shape":
        records = made_up_run(schedule_of(abs, tuner.Spec((6000,), "float32")), winner=ODD)
    else:
        old = dataclasses.replace(Task.of(schedule), version=0)
        records = made_up_run(schedule, 0, winner={**ODD, "unroll": 5, "dropped_knob": 1}, task=old)
    if source.startswith("shipped"):
        write_log(shipped_folder / "cpu.jsonl", records)
    else:
        write(db, records)
    tuner.tune(abs, X, db=db, trials=2)
    assert tried(db) == [schedule.space.default, {**schedule.space.default, **ODD}]


def test_the_cost_model_learns_from_the_database_and_the_shipped_logs(db, shipped_folder):
    schedules = [schedule_of(abs, tuner.Spec((n,), "float32")) for n in (5000, 9000, 99000)]
    write(db, made_up_run(schedules[0], 3) + made_up_run(schedules[2], 20))
    write_log(shipped_folder / "trials" / "cpu.jsonl.gz", made_up_run(schedules[1], 30))
    priors = Experience(locate(db), schedules[0].device).advise(schedules[0], 1000).priors
    assert [len(prior.costs) for prior in priors] == [30, 20]
    tuner.tune(abs, X, db=db, trials=6, seed=1)
    assert any(record.predicted_seconds for record in read(db) if record.run.seed == 1)


def test_the_earlier_winner_and_the_default_meet_the_leaders_in_the_play_off(db):
    schedule = schedule_of(abs, X)
    write(db, made_up_run(schedule, 0, winner={"lanes": 4}, speed_up=1e6))
    tuner.tune(abs, X, db=db, trials=3)
    played = [record.config for record in read(db) if record.phase == "playoff"]
    assert played[:2] == [schedule.space.default, {**schedule.space.default, "lanes": 4}]
    assert tuner.compile(abs, X, db=db).kernels[0].seconds > 2e-9  # the old time no longer counts


def test_a_neighbours_config_that_was_in_use_competes_even_in_one_trial(db):
    write(db, made_up_run(schedule_of(abs, tuner.Spec((6000,), "float32")), winner=ODD))
    before = tuner.compile(abs, X, db=db).kernels[0]
    tuner.tune(abs, X, db=db, trials=1)
    assert (before.origin, before.config) == ("nearest", [r.config for r in read(db) if r.phase == "playoff"][1])


def test_a_default_that_once_timed_out_competes_again(db):
    (trial,) = made_up_run(schedule := schedule_of(abs, X), 1)
    write(db, [trial._replace(config=schedule.space.default, status="timeout", seconds=None)])
    assert tuner.tune(abs, X, db=db, trials=2).kernels[0].default_seconds
    assert tuner.compile(abs, X, db=db).kernels[0].origin == "tuned"


@pytest.mark.parametrize(
    ("program", "spec"),
    [
        (abs, ((), "float32")),
        (lambda x: x[..., ::-1] + 1, ((50, 60, 3), "uint8")),
        (ops.argwhere, ((0, 4), "bool")),
        (ops.argwhere, ((500, 40), "bool")),
        (lambda x: ops.resize(x, (9, 70, 3)), ((50, 60, 3), "int16")),
        (lambda x: ops.resize(x, (9, 70), axes=(0, 1), mode="cubic"), ((50, 60, 16), "uint8")),
        (lambda x: ops.resize(x, (1,), mode="linear"), ((3,), "float64")),
    ],
)
def test_every_schedule_describes_its_loop_nests(target, program, spec):
    schedule = schedule_of(program, tuner.Spec(*spec), target=target)
    space, describe = schedule.space, describer(schedule)
    rows = [tuple(describe(space.read(space.sample(seed)))) for seed in range(30)]
    assert all(0 <= feature < 1e12 for row in rows for feature in row)
    assert len(set(rows)) > 1 or spec[0] in ((), (3,))


@pytest.mark.slow
@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_the_baselines_can_be_chosen(db, sampler):
    assert tuner.tune(abs, X, db=db, trials=4, sampler=sampler).kernels[0].trials == 4
    assert not any(record.predicted_seconds for record in read(db))
