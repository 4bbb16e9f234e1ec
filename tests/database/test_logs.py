"""`tune export`, `import` and `prune`, and a log as a database."""

import codecs
import getpass
import json
import random
import re
import socket

import pytest

import tuner
from support import made_up_run, read, schedule_of, write
from tuner.database.sql import reader

X, Y = tuner.Spec((5000,), "float32"), tuner.Spec((70, 70), "int8")


def some_records():
    records = made_up_run(schedule_of(abs, X), 6, winner={"lanes": 4}) + made_up_run(schedule_of(abs, Y), 3, day=1)
    records[2] = records[2]._replace(status="crashed", seconds=None, default_seconds=None)
    return records


@pytest.fixture
def log(tune, tmp_path):
    write(tmp_path / "source.db", some_records())
    assert tune("export", "all.jsonl", "--db", "source.db")[0] == 0
    return tmp_path / "all.jsonl"


@pytest.mark.parametrize("name", ["again.jsonl", "again.jsonl.gz"])
def test_import_merges_and_is_idempotent_and_exports_the_same_bytes(tune, log, any_db, name, monkeypatch):
    monkeypatch.setattr(reader, "_PAGE", 2)
    lines = log.read_bytes().splitlines(keepends=True)
    log.with_name("part.jsonl").write_bytes(b"".join(random.Random(0).sample(lines, 4)))
    assert tune("migrate", "--db", any_db)[0] == 0
    assert "Added 4 records" in tune("import", "part.jsonl", "--db", any_db)[1]
    assert "Added 6 records" in tune("import", log, log, "--db", any_db)[1]
    assert "Added 0 records" in tune("import", log, "--db", any_db)[1]
    tune("export", name, "--db", any_db)
    assert tune("export", "-", "--db", name)[1] == log.read_text()
    stored = read(any_db)
    assert len(stored) == 10
    assert all(record in stored for record in some_records())


def test_a_file_saved_on_windows_imports_the_same(tune, log, db):
    saved = codecs.BOM_UTF8 + log.read_bytes().replace(b"\n", b"\r\n\r\n  \r\n")
    log.with_name("joined.jsonl").write_bytes(saved + saved.rstrip())
    assert tune("import", "joined.jsonl")[0] == 0
    assert read(db) == read(log)


def edit(**changes):
    return lambda line: json.dumps({**json.loads(line), **changes}).encode()


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit(seconds=float("nan")), "seconds is NaN"),
        (edit(seconds=-1.0), r"\$.seconds"),
        (edit(default_seconds=0), r"\$.default_seconds"),
        (edit(seconds=None), "exactly when"),
        (edit(config=[1]), r"\$.config"),
        (edit(format=2, task=0), "format 2.*upgrade"),
        (edit(task={}), "workload"),
        (edit(time="0001-01-01T00:00:00+05:00"), "out of range"),
        (lambda line: line.replace(b'"name":"', b'"name":"\\u0000'), "name"),
        (lambda line: line[:200], "truncated"),
        (lambda line: b"<<<<<<< HEAD", "malformed"),
        (lambda line: line.decode().encode("utf-16"), "UTF-8"),
        (lambda line: b'{"format":1,"x":' + b"[" * 99999, "recursion"),
        (lambda line: line + b" " * (1 << 20), "limit of 1 MiB"),
    ],
)
def test_a_bad_line_is_named_and_nothing_is_imported(tune, log, any_db, damage, message, monkeypatch):
    monkeypatch.setattr("tuner.database.sql.store._BATCH", 2)
    lines = log.read_bytes().splitlines()
    log.with_name("bad.jsonl").write_bytes(b"\n".join([*lines, b"", damage(lines[-1])]))
    write(any_db, [])
    status, _, err = tune("import", log, "bad.jsonl", "--db", any_db)
    assert (status, err.count("\n"), read(any_db)) == (2, 1, [])
    assert re.search(f"bad.jsonl, line 12: .*{message}", err)


def test_an_edited_winner_is_not_passed_over_in_silence(tune, log):
    log.with_name("edited.jsonl").write_text(log.read_text().replace('"lanes":4', '"lanes":8'))
    status, _, err = tune("import", "edited.jsonl", "--db", "source.db")
    assert (status, "already has another winner" in err) == (2, True)


def test_the_best_records_serve_as_a_read_only_database(tune, log, tmp_path):
    best = tmp_path / "best.jsonl"
    tune("export", best, "--best", "--db", "source.db")
    assert len((before := best.read_bytes()).splitlines()) == 2
    for spec in (X, Y):
        configs = [tuner.compile(abs, spec, db=db, strict=True).kernels[0].config for db in (best, log, "source.db")]
        assert configs[0] == configs[1] == configs[2]
    with pytest.raises(tuner.TunerError, match="read-only"):
        tuner.tune(abs, X, db=best, trials=1)
    assert "absolute int8:70x70" in tune("list", "--db", best)[1]
    assert best.read_bytes() == before
    with pytest.warns(UserWarning, match="absent.jsonl does not exist"):
        tuner.compile(abs, X, db="absent.jsonl")


def test_an_export_holds_no_user_host_or_path(tune, db, tmp_path):
    tune("run", "argwhere", "bool:99", "--trials", 2)
    message = f"{getpass.getuser()}@{socket.gethostname()}:{tmp_path}"
    write(db, [some_records()[2]._replace(message=message)])
    text = tune("export", "-")[1]
    assert len(text.splitlines()) >= 4
    assert not set(re.findall(r"[\w.-]+", text)) & {getpass.getuser(), socket.gethostname()}
    assert "/" not in text


def test_an_export_never_replaces_a_database_or_leaves_half_a_file(tune, log, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert tune("export", "source.db", "--db", "source.db")[0] == 2
    assert tune("export", log, "--db", "mistyped.db")[0] == 2
    assert tune("export", "no/folder.jsonl", "--db", "source.db")[0] == 2
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_prune_shows_what_it_will_remove_and_keeps_the_best(tune, any_db):
    write(any_db, some_records() + made_up_run(schedule_of(abs, X), 4, day=-1, winner={"lanes": 8}))
    best = tune("export", "-", "--best", "--db", any_db)[1]
    shown = tune("prune", "--db", any_db)[1]
    assert ("11 records to remove" in shown, "absolute int8:70x70" in shown, len(read(any_db))) == (True, True, 15)
    assert "Removed 9 records" in tune("prune", "--keep", 2, "--yes", "--db", any_db)[1]
    assert "Removed 2 records" in tune("prune", "--yes", "--db", any_db)[1]
    assert tune("export", "-", "--best", "--db", any_db)[1] == best
    assert sorted(record.status for record in read(any_db)) == ["crashed", "ok", "ok", "ok"]
    assert "nothing to remove" in tune("prune", "--db", any_db)[1]
