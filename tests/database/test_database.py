"""Schemas, and what becomes of a database under abuse."""

import shutil
import signal
import sqlite3
import subprocess
import sys
import warnings
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tuner
from support import ROOT, TUNE, made_up_run, query, read, schedule_of, write
from tuner.database.location import REVISIONS, VERSION_TABLE, locate
from tuner.database.log import write_log
from tuner.database.sql.engine import create_engine
from tuner.database.sql.models import Base

X = tuner.Spec((5000,), "float32")
SCHEMAS = Path(__file__).with_name("schemas")


def test_the_migrations_build_the_models_schema(any_db):
    write(any_db, [])
    with create_engine(locate(any_db)).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, Base.metadata) == []


def test_tune_record_and_compile(any_db, tune):
    assert "was given schema" in tune("migrate", "--db", any_db)[1]
    (kernel,) = tuner.tune(abs, X, db=any_db, trials=3).kernels
    assert tuner.compile(abs, X, db=any_db, strict=True).kernels[0].config == kernel.config
    assert tune("list", "--db", any_db)[1].splitlines()[-1].split()[1] == "3"
    assert "define void" in tune("show", "--code", "--db", any_db)[1]


@pytest.mark.sweep(3)
@pytest.mark.parametrize("revision", REVISIONS)
def test_a_database_of_each_schema_opens_whole(revision, db, tune):
    """Each was written by `tune run argwhere bool:4000 --trials 4 --threads 1`, when its schema was the newest."""
    shutil.copy(SCHEMAS / f"{revision}.db", db)
    assert query(db, f"SELECT * FROM {VERSION_TABLE}") == [(revision,)]
    # They were measured on some other machine.
    device = schedule_of(abs, X, threads=1).device
    query(db, "UPDATE devices SET model = ?, features = ?", device.model, device.features)
    query(db, "UPDATE tasks SET template_version = ?", schedule_of(tuner.ops.argwhere, X).version)
    before, records, exported = db.read_bytes(), read(db), tune("export", "-")[1]
    assert len(records) == 1 + query(db, "SELECT count(*) FROM measurements")[0][0] > 4

    def compiled():
        return tuner.compile(tuner.ops.argwhere, tuner.Spec((4000,), bool), db=db, threads=1, strict=True).kernels[0]

    assert "to remove" in tune("prune")[1]
    assert (compiled().config, db.read_bytes()) == (records[0].config, before)
    assert tune("migrate")[0] == 0
    assert (read(db), tune("export", "-")[1], compiled().config) == (records, exported, records[0].config)
    assert tune("run", "argwhere", "bool:4000", "--trials", 2, "--threads", 1)[0] == 0
    assert len({str(record.config) for record in read(db) if record.phase == "search"}) == 6


def test_compile_creates_nothing(tmp_path):
    tuner.compile(abs, X, db=tmp_path / "folder" / "absent.db")
    assert list(tmp_path.iterdir()) == []


def newer_schema(db):
    write(db, [])
    query(db, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")


@pytest.mark.parametrize(
    "make",
    [
        lambda db: db.write_text("x"),
        lambda db: db.write_text("notes " * 99),
        lambda db: query(db, "CREATE TABLE cats (name)"),
        newer_schema,
    ],
)
def test_a_file_that_is_not_ours_is_left_untouched(db, make, tune, tmp_path):
    make(db)
    before = db.read_bytes()
    write_log(tmp_path / "log.jsonl", made_up_run(schedule_of(abs, X)))
    with pytest.raises(tuner.TunerError, match="records é"):
        tuner.tune(abs, X, db=db, trials=1)
    for words in (["migrate"], ["import", "log.jsonl"], ["prune", "--yes"], ["list"], ["export", "-"]):
        assert tune(*words)[0] in (1, 2)
    with pytest.warns(UserWarning, match="cannot read records"):
        assert tuner.compile(abs, X, db=db).kernels[0].origin == "default"
    assert db.read_bytes() == before


@pytest.mark.parametrize(
    "damage",
    ["devices SET threads = 'x'", "workloads SET nodes = '{'", "winners SET seconds = -1", "runs SET started = 7"],
)
def test_a_damaged_row_gives_a_message(db, tune, damage):
    write(db, made_up_run(schedule_of(abs, X), winner={}))
    query(db, f"UPDATE {damage}")
    status, _, err = tune("export", "out.jsonl")
    assert (status, "damaged" in err) == (1, True)
    with warnings.catch_warnings(action="ignore"):
        assert tuner.compile(abs, tuner.Spec((6000,), "float32"), db=db).kernels[0].origin == "default"


@pytest.mark.slow
def test_a_locked_database_gets_one_warning_and_the_defaults(db):
    write(db, made_up_run(schedule_of(abs, X), winner={}))
    with closing(sqlite3.connect(db)) as other, warnings.catch_warnings(record=True, action="always") as caught:
        other.execute("BEGIN EXCLUSIVE")
        for _ in range(2):
            compiled = tuner.compile(lambda x: (abs(x), tuner.ops.argwhere(x)), X, db=db)
    assert ["locked" in str(warning.message) for warning in caught] == [True]
    assert "database is locked" in compiled.explain()
    assert tuner.compile(abs, X, db=db).kernels[0].origin == "tuned"


def test_a_read_only_database_serves_compile_and_stops_tune_before_it_measures(db, monkeypatch):
    write(db, made_up_run(schedule_of(abs, X), winner={}))
    url = f"sqlite:///file:{db}?mode=ro&uri=true"  # permissions would not bind root
    monkeypatch.setattr("tuner.measure.supervisor.Supervisor.measure", None)
    assert tuner.compile(abs, X, db=url, strict=True).kernels[0].origin == "tuned"
    with pytest.raises(tuner.TunerError, match="readonly"):
        tuner.tune(abs, X, db=url, trials=1)


@pytest.mark.slow
def test_eight_writers_that_start_together_lose_no_row(any_db):
    if "://" in any_db:
        write(any_db, [])
    code = f"""import sys; sys.path.insert(0, {str(ROOT / "tests" / "support")!r}); from support import *
day = int(sys.argv[1])
records = made_up_run(schedule_of(abs, tuner.Spec((100 + day % 2,), "int8")), 24, day=day, winner={{}})
print(flush=True); input()
store = Store(locate({any_db!r}))
for record in records: store.add([record])"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    writers = [subprocess.Popen([sys.executable, "-c", code, str(day)], **pipes) for day in range(8)]
    for writer in writers:
        writer.stdout.readline()
    for writer in writers:
        writer.stdin.write(b"\n")
        writer.stdin.flush()
    assert [(writer.communicate(timeout=300), writer.returncode)[1] for writer in writers] == [0] * 8
    assert len(read(any_db)) == 8 * 25


def killed_at(statement, count, *words):
    """Runs the command, and kills it just after a statement has run for the so-manieth time."""
    code = f"""import itertools, os, sqlalchemy as sa
seen = itertools.count(1)
@sa.event.listens_for(sa.Engine, "after_cursor_execute")
def kill(connection, cursor, sql, *_):
    if {statement!r} in sql and next(seen) == {count}: os.kill(os.getpid(), 9)
{TUNE[-1]}"""
    assert subprocess.run([sys.executable, "-c", code, *map(str, words)]).returncode == -signal.SIGKILL


@pytest.mark.slow
def test_a_kill_during_an_import_loses_nothing(any_db, tmp_path, tune):
    schedule = schedule_of(abs, X)
    write(any_db, before := made_up_run(schedule, 1, winner={"lanes": 4}))
    write_log(tmp_path / "large.jsonl", made_up_run(schedule, 21000, day=1, winner={"lanes": 8}))
    killed_at("INSERT INTO measurements", 10, "import", tmp_path / "large.jsonl", "--db", any_db)
    assert tuner.compile(abs, X, db=any_db, strict=True).kernels[0].config["lanes"] == 4
    assert read(any_db) == before[::-1]
    assert "Added 21,001 records" in tune("import", "large.jsonl", "--db", any_db)[1]


@pytest.mark.slow
@pytest.mark.parametrize("statement", ["ADD COLUMN predicted_seconds", f"UPDATE {VERSION_TABLE}"])
def test_a_kill_during_a_migration_loses_nothing(db, tune, statement):
    shutil.copy(SCHEMAS / "0001.db", db)
    before = read(db)
    killed_at(statement, 1, "migrate", "--db", db)
    assert read(db) == before
    assert "went from schema 0001" in tune("migrate")[1]
    assert read(db) == before
