"""What only a server can do wrong."""

import dataclasses
import re
import socket
import subprocess
import threading
import traceback

import psycopg
import pytest

import tuner
from support import TUNE, eventually, made_up_run, read, schedule_of, write
from tuner.database.log import write_log
from tuner.database.records import Task

X = tuner.Spec((5000,), "float32")


def test_a_schema_changes_only_through_migrate(postgres, tune):
    url, tables = postgres.new_database(), "SELECT tablename FROM pg_tables WHERE schemaname = 'public'"
    postgres.execute(url, "CREATE TABLE cats (name text)")
    with pytest.raises(tuner.TunerError, match="tune migrate"):
        tuner.tune(abs, X, db=url, trials=1)
    with pytest.warns(UserWarning, match="tune migrate"):
        tuner.compile(abs, X, db=url)
    assert postgres.execute(url, tables) == [("cats",)]
    assert tune("migrate", "--db", url.replace("postgresql:", "postgres:"))[0] == 0
    postgres.execute(url, "UPDATE tuner_schema SET version_num = '9999'")
    assert "upgrade tensor-tuner" in tune("migrate", "--db", url)[2]


def test_a_read_only_role_can_look_up_but_not_tune_and_no_connection_stays(postgres, monkeypatch):
    url = postgres.new_database()
    write(url, made_up_run(schedule_of(abs, X), winner={}))
    postgres.execute(url, f"CREATE ROLE reader LOGIN PASSWORD '{postgres.password}'")
    postgres.execute(url, "GRANT SELECT ON ALL TABLES IN SCHEMA public TO reader")
    reading, threads = url.replace("owner", "reader"), threading.active_count()
    assert tuner.compile(abs, X, db=reading, strict=True).kernels[0].origin == "tuned"
    assert threading.active_count() <= threads
    assert eventually(lambda: not postgres.execute(url, "SELECT 1 FROM pg_stat_activity WHERE usename = 'reader'"))
    monkeypatch.setattr("tuner.measure.supervisor.Supervisor.measure", None)
    with pytest.raises(tuner.TunerError, match="permission denied"):
        tuner.tune(abs, X, db=reading, trials=1)


@pytest.mark.slow
def test_a_look_up_gives_up_on_a_server_that_never_answers():
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.warns(UserWarning, match="no answer within 2 s"):
        compiled = tuner.compile(abs, X, db=f"postgresql://me@127.0.0.1:{silent.getsockname()[1]}/db")
    assert compiled.kernels[0].origin == "default"


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://owner:swordfish@127.0.0.1:{}/db",
        "postgresql://owner:sword%2Ffish@127.0.0.1:{}/db",
        "postgresql://owner@127.0.0.1:{}/db?password=swordfish&sslmode=nonsense",
        "postgresql://owner:swordfish@127.0.0.1:port/db",
        "postgresql:/owner:swordfish@127.0.0.1:{}/db",
        "nosuchdialect://owner:swordfish@127.0.0.1:{}/db",
        "host=127.0.0.1 port={} password=swordfish",
    ],
)
def test_a_password_reaches_no_message(postgres, tune, url):
    url = url.format(postgres.port)
    with pytest.raises(tuner.TunerError) as caught:
        tuner.tune(abs, X, db=url, trials=1)
    said = traceback.format_exception(caught.value)
    for words in (["list", "--db", url], ["migrate", "--db", url], ["list", url], ["import", url]):
        status, *printed = tune(*words)
        said += printed
        assert status in (1, 2)
    assert not re.search(r"\bsword|fish", "".join(said))


def test_a_password_reaches_no_output(postgres, tune, tmp_path):
    write(url := postgres.new_database(), [])
    commands = (["run", "argwhere", "bool:99", "--trials", 1], ["migrate"], ["export", "-"], ["prune"], ["report"])
    results = [tune(*words, "--db", url) for words in commands]
    assert [status for status, _, _ in results] == [0] * 5
    assert postgres.password not in str(results) + (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_rows_that_a_lost_server_missed_are_saved_for_import(postgres, tune, tmp_path):
    write(url := postgres.new_database(), [])
    command = [*TUNE, "run", "argwhere", "bool:9999", "--trials", "20", "--db", url]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as run:
        assert eventually(lambda: len(read(url)) >= 2)
        postgres.stop()
        try:
            err = run.communicate(timeout=300)[1]
        finally:
            postgres.start()
    (unsaved,) = tmp_path.glob("unsaved-*.jsonl")
    assert (run.returncode, f"tune import {unsaved}" in err, postgres.password in err) == (1, True, False)
    assert tune("import", unsaved, "--db", url)[0] == 0
    phases = [record.phase for record in read(url)]
    assert (phases.count("search"), phases.count("winner")) == (20, 1)


@pytest.mark.slow
def test_a_writer_gives_up_on_a_lock_and_loses_no_record(postgres, tune, tmp_path, monkeypatch):
    monkeypatch.setattr("tuner.database.sql.store.LOCK_SECONDS", 0.1)
    write(url := postgres.new_database(), before := made_up_run(schedule_of(abs, X), 3))
    write_log(tmp_path / "log.jsonl", made_up_run(schedule_of(abs, X), day=1))
    with psycopg.connect(url) as other:
        other.execute("LOCK measurements IN EXCLUSIVE MODE")
        for words in (["import", "log.jsonl"], ["prune", "--yes"], ["run", "abs", "int8:99", "--trials", 1]):
            status, _, err = tune(*words, "--db", url)
            assert (status, "another connection holds a lock" in err) == (1, True)
        other.rollback()
        assert read(url) == before

        lock = "LOCK measurements, winners IN EXCLUSIVE MODE"
        monkeypatch.setattr("tuner.database.sql.store.Store.check_writable", lambda *_: other.execute(lock))
        assert tune("run", "abs", "int8:99", "--trials", 1, "--db", url)[0] == 1
    assert tune("import", *tmp_path.glob("unsaved-*.jsonl"), "--db", url)[0] == 0
    assert [record.phase for record in read(url) if record not in before] == ["winner", "search"]


def test_importing_again_uses_no_ids_and_measurements_have_64_bits(postgres):
    records, counters = made_up_run(schedule_of(abs, X), 9, winner={}), "SELECT * FROM pg_sequences ORDER BY 2"
    write(url := postgres.new_database(), records[:4])
    assert write(url, records + records) == (20, 6)
    before = postgres.execute(url, counters)
    assert write(url, records) == (10, 0)
    assert postgres.execute(url, counters) == before
    assert postgres.execute(url, "SELECT max(id) FROM measurements") == [(9,)]
    postgres.execute(url, f"SELECT setval('measurements_id_seq', {2**31 - 1})")
    assert write(url, made_up_run(schedule_of(abs, X), 3, day=1)) == (3, 3)


@pytest.mark.slow
@pytest.mark.parametrize(("encoding", "holds_any_name"), [("LATIN1", False), ("SQL_ASCII", True)])
def test_a_server_of_another_encoding_takes_the_names_that_it_can_hold(
    postgres, tune, tmp_path, encoding, holds_any_name
):
    other = postgres.new_database()
    postgres.execute(other, f"CREATE DATABASE {encoding} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    url = f"{other.rpartition('/')[0]}/{encoding.lower()}"
    for name, length in (("café", 5000), ("画像", 6000)):
        schedule = schedule_of(abs, tuner.Spec((length,), "float32"))
        task = dataclasses.replace(Task.of(schedule), name=name)
        write_log(tmp_path / f"{length}.jsonl", made_up_run(schedule, winner={}, task=task))
    assert tune("migrate", "--db", url)[0] == tune("import", "5000.jsonl", "--db", url)[0] == 0
    assert tuner.compile(abs, X, db=url, strict=True).kernels[0].origin == "tuned"
    status, _, err = tune("import", "6000.jsonl", "--db", url)
    assert (status, "ENCODING 'UTF8'" in err) == ((0, False) if holds_any_name else (1, True))
    assert {record.task.name for record in read(url)} == ({"café", "画像"} if holds_any_name else {"café"})
