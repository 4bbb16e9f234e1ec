"""What only a server can do wrong."""

import re
import socket
import subprocess
import threading
import traceback

import pytest

import tuner
from support import TUNE, eventually, made_up_run, read, schedule_of, write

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
