"""A real Dask scheduler, and workers that are separate processes, on loopback."""

import json
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
from distributed import Client

from support import TUNE, eventually, query

WHERE = ["where", "bool:9x1", "float32:9x301", "float32:301"]  # its space has over 16 configs on any CPU


@pytest.fixture
def cluster(tmp_path):
    with ExitStack() as running:

        def spawn(*command, **options):
            process = running.enter_context(subprocess.Popen(command, cwd=tmp_path, text=True, **options))
            running.callback(process.kill)
            return process

        def dask(*words, **environment):
            options = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
            command = [sys.executable, "-m", "dask", *words, *options, "--scheduler-file", "scheduler.json"]
            return spawn(*command, env={**os.environ, **environment}, stderr=subprocess.DEVNULL)

        def start(threads_by_worker, *words):
            scheduler = dask("scheduler", "--port", "0")
            workers = [dask("worker", "--no-nanny", TUNER_THREADS=str(threads)) for threads in threads_by_worker]
            with Client(scheduler_file=str(tmp_path / "scheduler.json"), timeout=120) as client:
                client.wait_for_workers(len(workers), timeout=120)
                address = client.scheduler.address
            words = ["run", *WHERE, "--cluster", address, "--json", *words]
            return scheduler, workers, spawn(*TUNE, *words, stdout=subprocess.PIPE, stderr=subprocess.PIPE)

        yield start


def has_trials(db, count):
    return eventually(lambda: db.exists() and len(query(db, "SELECT id FROM measurements")) >= count)


def test_a_lost_worker_costs_only_its_trial_and_records_name_their_device(cluster, db):
    _, workers, run = cluster([1, 1, 3], "--trials", "16", "--db", db)
    assert has_trials(db, 6)
    workers[0].kill()
    out, err = run.communicate(timeout=300)
    assert run.returncode == 0, err
    assert [(kernel["trials"], kernel["failed"]) for kernel in json.loads(out)["kernels"]] == [(16, 0)] * 2
    by_device = """SELECT threads, count(DISTINCT config) FROM {} JOIN tasks ON tasks.id = task_id
        JOIN devices ON devices.id = device_id GROUP BY threads"""
    assert query(db, by_device.format("measurements")) == [(1, 16), (3, 16)]
    assert query(db, by_device.format("winners")) == [(1, 1), (3, 1)]


def test_a_lost_scheduler_ends_the_run_with_a_message_and_its_records(cluster, db):
    scheduler, _, run = cluster([1], "--trials", "500", "--db", db)
    assert has_trials(db, 3)
    scheduler.kill()
    out, err = run.communicate(timeout=300)
    assert (run.returncode, out) == (1, "")
    assert "error: lost the scheduler" in err
    assert "Traceback" not in err
    assert query(db, "SELECT DISTINCT status FROM measurements") == [("ok",)]
