"""A file whose tables were dropped or altered gives a message in every command, and is not written to."""

import shutil
import warnings
from pathlib import Path

import pytest

import tuner
from support import made_up_run, query, schedule_of, write
from tuner.database.log import write_log
from tuner.database.sql.models import Base

X = tuner.Spec((5000,), "float32")
TABLES = Base.metadata.tables
READING = (["list"], ["show", "--ir"], ["export", "-"], ["export", "-", "--best"], ["prune"])


@pytest.fixture
def damaged(db, tmp_path):
    """Gives the database new damage each time."""
    write(tmp_path / "whole.db", made_up_run(schedule_of(abs, X), 2, winner={}))
    write_log(tmp_path / "log.jsonl", made_up_run(schedule_of(abs, X), 2, day=1, winner={}))

    def damage(*statements):
        shutil.copy(tmp_path / "whole.db", db)
        for statement in statements:
            query(db, statement)
        return db.read_bytes()

    return damage


def rebuilt(table, columns="*"):
    """Without its keys and constraints."""
    return (
        f"CREATE TABLE copy AS SELECT {columns} FROM {table}",
        f"DROP TABLE {table}",
        f"ALTER TABLE copy RENAME TO {table}",
    )


def read_in_every_way(tune, db):
    for words in READING:
        status, _, err = tune(*words)
        assert status == 0 or err.startswith("error: ")
    with warnings.catch_warnings(action="ignore"):
        for spec in (X, tuner.Spec((6000,), "float32")):
            assert tuner.compile(abs, spec, db=db).kernels


@pytest.mark.sweep(6)
@pytest.mark.parametrize("table", TABLES)
def test_a_lost_table_column_or_key_stops_every_writer(damaged, tune, db, table):
    renamed = [[f"ALTER TABLE {table} RENAME {column.name} TO other"] for column in TABLES[table].c]
    for statements in ([f"DROP TABLE {table}"], rebuilt(table), *renamed):
        before = damaged(*statements)
        read_in_every_way(tune, db)
        for words in (["import", "log.jsonl"], ["migrate"]):
            status, _, err = tune(*words)
            assert (status, "damaged" in err) == (1, True), statements
        with pytest.raises(tuner.TunerError, match="damaged"):
            tuner.tune(abs, X, db=db, trials=1)
        assert db.read_bytes() == before


@pytest.mark.sweep(12)
@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize(
    "value",
    ["NULL", "x'ff'", pytest.param("'text'", marks=pytest.mark.slow), pytest.param("-1.5", marks=pytest.mark.slow)],
)
def test_a_column_of_another_type_gives_no_traceback(damaged, tune, db, table, value):
    names = TABLES[table].c.keys()
    for changed in names:
        damaged(*rebuilt(table, ", ".join(f"{value} AS {name}" if name == changed else name for name in names)))
        read_in_every_way(tune, db)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage", ["DROP TABLE winners", "DROP INDEX winners_by_task", "ALTER TABLE runs RENAME seed TO s"]
)
def test_a_damaged_older_schema_is_not_half_migrated(tune, db, damage):
    shutil.copy(Path(__file__).with_name("schemas") / "0001.db", db)
    query(db, damage)
    before = db.read_bytes()
    assert (tune("migrate")[0], tune("report")[0] in (0, 1), db.read_bytes()) == (1, True, before)


def test_a_schema_that_is_not_text_gives_a_message(damaged, tune, db):
    db.write_bytes(damaged().replace(b"CREATE TABLE runs", b"CREATE \xff\xfe\xfdLE runs"))
    assert {tune(*words)[0] for words in (*READING, ["migrate"], ["report"])} == {1}
