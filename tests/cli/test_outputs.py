"""`tune export` and `tune report` lose nothing that was in their way."""

import gzip
import os
import subprocess

import numpy as np
import pytest

import tuner
from support import TUNE, made_up_run, read, schedule_of, write
from tuner.database.log import append_record, read_log, write_log
from tuner.database.records import export_order

X, Y = tuner.Spec((5000,), "float32"), tuner.Spec((70, 70), "float32")


def run_of(spec, day, trials=3):
    return made_up_run(schedule_of(abs, spec), trials, day=day, winner={"lanes": 4})


@pytest.mark.parametrize("name", ["log.jsonl", "log.jsonl.gz", "log.txt"])
@pytest.mark.parametrize("is_sorted", [True, False])
def test_export_merges_unless_told_to_replace(tune, db, tmp_path, name, is_sorted):
    ours, both, theirs = run_of(X, 2), run_of(X, 1), run_of(X, 0) + run_of(Y, 0)
    write(db, ours + both)
    write(tmp_path / "theirs.db", both + theirs)
    write(tmp_path / "all.db", ours + both + theirs)
    write_log(log := tmp_path / name, read(tmp_path / "theirs.db") if is_sorted else theirs + both + theirs)
    for _ in range(2):
        assert tune("export", name)[0] == 0
        assert list(read_log(log)) == read(tmp_path / "all.db")
    assert tune("export", name, "--replace")[0] == 0
    assert list(read_log(log)) == read(db)


def test_exporting_the_best_replaces_only_a_winner_that_the_database_has(tune, db, tmp_path):
    old, new, theirs = run_of(X, 0, 0), run_of(X, 1), run_of(Y, 0, 0)
    write(db, old + new + run_of(Y, 1, 0))
    write_log(best := tmp_path / "best.jsonl", old + theirs)
    tune("export", best, "--best")
    assert list(read_log(best)) == sorted(new[-1:] + theirs + run_of(Y, 1, 0), key=export_order)
    write_log(whole := tmp_path / "whole.jsonl", old + new)
    tune("export", whole, "--best")
    assert [record for record in old + new if record not in read(whole)] == []


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("a.jsonl", lambda log: b"my notes"),
        ("a.jsonl", lambda log: log + b"<<<<<<< HEAD\n"),
        ("a.jsonl", lambda log: log.replace(b'"lanes":4', b'"lanes":8')),
        ("a.jsonl.gz", lambda log: gzip.compress(log)[:-20]),
    ],
)
def test_a_target_that_cannot_be_merged_is_left_alone(tune, db, tmp_path, name, change):
    write(db, run_of(X, 0))
    (target := tmp_path / name).write_bytes(before := change(tune("export", "-")[1].encode()))
    status, _, err = tune("export", name)
    assert (status, "--replace" in err, target.read_bytes()) == (2, True, before)
    assert tune("export", name, "--replace")[0] == 0


def test_export_writes_to_a_pipe_without_reading_it(tune, db):
    write(db, run_of(X, 0))
    result = subprocess.run([*TUNE, "export", "/dev/stdout", "--db", db], capture_output=True, text=True, timeout=300)
    assert result.stdout == tune("export", "-")[1] != ""


@pytest.mark.parametrize("command", [["export", "--replace"], ["report", "-o"]])
def test_no_output_lands_on_a_database_or_the_log_that_is_read(tune, tmp_path, command):
    write(tmp_path / "my.db", run_of(X, 0))
    write(tmp_path / "other.db", [])
    write_log(tmp_path / "my.jsonl", run_of(X, 0))
    for name in ("my.db", "my.jsonl"):
        (tmp_path / f"{name}.soft").symlink_to(name)
        (tmp_path / f"{name}.hard").hardlink_to(tmp_path / name)
    (tmp_path / "wal").symlink_to("my.db-wal")
    before = {path: path.exists() and path.read_bytes() for path in tmp_path.iterdir()}
    for target in ("my.db", "my.db.soft", "my.db.hard", "my.db-journal", "wal", "other.db", "other.db-shm"):
        for db in ("my.db", "my.db.soft", "sqlite:///my.db?timeout=5"):
            assert tune(*command, target, "--db", db)[0] == 2
    for target in ("my.jsonl", "my.jsonl.soft", "my.jsonl.hard"):
        assert tune(*command, target, "--db", "my.jsonl")[0] == 2
    assert {path: path.exists() and path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("command", ["export", "report"])
def test_an_output_keeps_its_link_and_mode_and_outlives_a_failure(tune, db, tmp_path, monkeypatch, command):
    write(db, [])
    (real := tmp_path / "real").write_text("\n")
    real.chmod(0o600)
    (link := tmp_path / "link").symlink_to(real)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", disk_is_full)
        assert (tune(command, link)[0] != 0, real.read_text()) == (True, "\n")
    assert tune(command, link)[0] == 0
    assert (link.is_symlink(), real.stat().st_mode & 0o777, real.read_text() == "\n") == (True, 0o600, False)


def disk_is_full(descriptor):
    raise OSError(28, "No space left on device")


def test_a_failed_append_leaves_the_unsaved_records_whole(tmp_path, monkeypatch):
    *saved, lost = run_of(X, 0)
    for record in saved:
        append_record(tmp_path / "unsaved.jsonl", record)
    monkeypatch.setattr(os, "fsync", disk_is_full)
    with pytest.raises(OSError, match="No space"):
        append_record(tmp_path / "unsaved.jsonl", lost)
    assert read(tmp_path / "unsaved.jsonl") == saved


@pytest.mark.parametrize("name", ["team.jsonl", "team.jsonl.gz"])
def test_a_saved_program_or_a_report_never_replaces_a_log(tune, db, tmp_path, name):
    write(db, records := made_up_run(schedule_of(abs, np.ones(8))))
    write_log(tmp_path / name, records)
    before = (tmp_path / name).read_bytes()
    assert "is the name of a log" in tune("build", "exp", "float32:8", "--save", name)[2]
    assert tune("report", "-o", name)[0] == 2
    assert (tmp_path / name).read_bytes() == before
