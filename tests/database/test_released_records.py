"""A database and a log that release 0.1.0 wrote, by tuning the programs of `released.py` for `OPTIONS`."""

import gzip
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tuner
from released import IMAGE, centred, layers
from support import lowered, query, read
from tuner.backends.targets import backend_for, resolve
from tuner.database.location import locate
from tuner.templates.registry import schedule_for
from tuner.tuning.kernels.experience import Experience

FOLDER = Path(__file__).with_name("released")
OPTIONS = {"target": "cpu:x86-64-v2", "threads": 1}
BACKEND = backend_for(resolve(**OPTIONS))


@pytest.fixture(params=["database", "log"])
def records(request, db, tune):
    """As if they had been measured on this machine."""
    if request.param == "database":
        shutil.copy(FOLDER / "records.db", db)
    else:
        assert tune("import", FOLDER / "records.jsonl.gz")[0] == 0
    query(db, "UPDATE devices SET model = ?", BACKEND.device.model)
    return db


def test_they_list_and_export_whole(records, tune):
    listed = tune("list")[1]
    assert all(name in listed for name in ("conv+relu", "mean+matmul", "subtract"))
    lines = gzip.decompress((FOLDER / "records.jsonl.gz").read_bytes()).splitlines()
    written, exported = (list(map(json.loads, each)) for each in (lines, tune("export", "-")[1].splitlines()))
    for record in written:
        record["task"]["device"]["model"] = BACKEND.device.model
    assert exported == written
    assert "define void" in tune("show", "conv+relu", "--code")[1]


def test_kernels_whose_keys_have_changed_keep_their_configs(records):
    winners = [record for record in read(records) if record.phase == "winner"]
    compiled = tuner.compile(layers, IMAGE, db=records, strict=True, **OPTIONS)
    assert [kernel.origin for kernel in compiled.kernels] == ["tuned"] * 4
    assert sum(kernel.workload.key in {each.task.key for each in winners} for kernel in compiled.kernels) == 1
    for kernel in compiled.kernels:
        assert (kernel.config, kernel.seconds) in [(each.config, each.seconds) for each in winners]


def test_their_verdicts_stand(records):
    config = tuner.compile(layers, IMAGE, db=records, **OPTIONS).kernels[0].config
    banned = "UPDATE measurements SET status = 'wrong', seconds = NULL, created = '2099-01-01 00:00:00.000000'"
    query(
        records,
        f"{banned} WHERE id = (SELECT min(id) FROM measurements WHERE config = ?)",
        json.dumps(config, sort_keys=True),
    )
    configs = [config, *(kernel.config for kernel in tuner.compile(layers, IMAGE, **OPTIONS).kernels[1:])]
    with pytest.raises(ValueError, match="gave a wrong answer"):
        tuner.compile(layers, IMAGE, db=records, configs=configs, **OPTIONS)


def test_they_teach_the_search_of_another_shape(records):
    workload = lowered(layers, [np.tile(IMAGE, 2)], BACKEND.device).steps[0].workload
    advice = Experience(locate(records), BACKEND.device).advise(schedule_for(workload, BACKEND.device), 100)
    assert sorted(len(prior.costs) for prior in advice.priors) == [3, 3]


def test_strict_says_to_tune_again_where_kernels_were_fused(records):
    with pytest.raises(tuner.TunerError, match=r"earlier release.*tune again"):
        tuner.compile(centred, IMAGE, db=records, strict=True, **OPTIONS)


def test_their_best_configs_are_hints_for_tuning_again(records):
    schedule = schedule_for(lowered(layers, [IMAGE], BACKEND.device).steps[0].workload, BACKEND.device)
    old = [each.config for each in read(records) if each.task.name == "conv+relu" and each.phase == "search"]
    query(
        records,
        "UPDATE winners SET config = ? WHERE task_id IN (SELECT task_id FROM measurements WHERE config = ?)",
        *[json.dumps(old[-1], sort_keys=True)] * 2,
    )
    assert Experience(locate(records), BACKEND.device).advise(schedule, 100).hints[0] == old[-1]
