"""A real Dask scheduler, and workers that are separate processes, on loopback."""

import json
import os
import re
import shutil
import socket
import ssl
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from distributed import Client

from support import ROOT, TUNE, eventually, query, unavailable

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


@pytest.mark.slow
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


@pytest.mark.slow
def test_a_lost_scheduler_ends_the_run_with_a_message_and_its_records(cluster, db):
    scheduler, _, run = cluster([1], "--trials", "500", "--db", db)
    assert has_trials(db, 3)
    scheduler.kill()
    out, err = run.communicate(timeout=300)
    assert (run.returncode, out) == (1, "")
    assert "error: lost the scheduler" in err
    assert "Traceback" not in err
    assert query(db, "SELECT DISTINCT status FROM measurements") == [("ok",)]


def test_the_documented_cluster_serves_only_those_who_have_its_key(tmp_path, db, tune, monkeypatch):
    if not shutil.which("openssl"):
        unavailable("openssl is not installed")
    section = (ROOT / "docs" / "database.md").read_text().partition("### Many machines")[2]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    section = section.replace("head:8786", f"127.0.0.1:{port}").replace("node1", "127.0.0.1")
    make_key, settings, commands = re.findall(r"```text\n(.*?)```", section, re.DOTALL)
    *servers, client = (
        commands.replace("workloads.toml", " ".join(WHERE)).replace("--seconds 600", "--trials 2").splitlines()
    )
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("TUNER_DB", str(db))
    stranger = tmp_path / "stranger"
    stranger.mkdir()
    for folder in (tmp_path, stranger):
        subprocess.run(make_key, shell=True, cwd=folder, check=True, capture_output=True)
    assert (tmp_path / "cluster.key").stat().st_mode & 0o077 == 0

    def run(command, folder):
        return subprocess.run(settings + command, shell=True, cwd=folder, capture_output=True, text=True, timeout=300)

    def is_answered(connection):
        with connection, suppress(OSError):
            return bool(connection.recv(1))
        return False

    with ExitStack() as running:
        log, processes = running.enter_context((tmp_path / "log").open("w")), []
        for command in servers:
            processes.append(
                running.enter_context(
                    subprocess.Popen(f"{settings}exec {command}", shell=True, cwd=tmp_path, stderr=log)
                )
            )
            running.callback(processes[-1].kill)
        assert eventually(lambda: "Registered to" in (tmp_path / "log").read_text())
        assert (result := run(client, tmp_path)).returncode == 0, result.stderr
        assert query(db, "SELECT DISTINCT status FROM measurements") == [("ok",)]

        sockets = [each for process in processes for each in psutil.Process(process.pid).net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == "LISTEN"} == {"127.0.0.1"}
        # Dask speaks first, to anyone whom it accepts.
        context = ssl.create_default_context(cafile=tmp_path / "cluster.pem")
        context.check_hostname = False
        assert not is_answered(context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60)))
        context.load_cert_chain(tmp_path / "cluster.pem", tmp_path / "cluster.key")
        assert is_answered(context.wrap_socket(socket.create_connection(("127.0.0.1", port), 60)))

        for refused in (run(client, stranger), run(client.replace("tls:", "tcp:"), tmp_path)):
            assert (refused.returncode, "Traceback" in refused.stderr) == (1, False), refused.stderr
            assert "distributed.comm.tls" in refused.stderr
        status, _, err = tune(*client.split()[1:])
        assert (status, "distributed.comm.tls" in err) == (1, True)
