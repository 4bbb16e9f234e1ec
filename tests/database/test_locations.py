"""Each way of naming a SQLite file reaches that file, and reading leaves its folder as it was."""

from urllib.parse import quote

import pytest
import sqlalchemy as sa

import tuner
from support import made_up_run, query, read, schedule_of, write

X = tuner.Spec((5000,), "float32")


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("name", ["café", "50% off", "a%20b", "what?", "no#1", "a+b&c=d", "画像"])
def test_every_spelling_of_a_path_reaches_the_same_file(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    path = tmp_path / name / f"{name}.db"
    spellings = [
        sa.URL.create("sqlite", database=str(path)),
        sa.URL.create("sqlite+pysqlite", database=f"{name}/{name}.db", query={"timeout": "5"}),
        sa.URL.create("sqlite", database=f"file:{quote(str(path))}", query={"uri": "true", "mode": "rwc"}),
        f"sqlite:///{quote(str(path))}",
        f"sqlite:///{quote(name)}/{quote(name)}.db?timeout=5",
        str(path),
    ]
    for day, db in enumerate(spellings):
        write(db, made_up_run(schedule_of(abs, X), 1, day=day))
        assert len(read(db)) == day + 1
    assert contents(tmp_path).keys() == {path.parent, path}


def test_a_url_still_finds_a_file_with_a_percent_sign_in_its_name(tmp_path):
    write(tmp_path / "a%20b.db", records := made_up_run(schedule_of(abs, X)))
    assert read(f"sqlite:///{tmp_path}/a%20b.db") == records


@pytest.mark.parametrize(
    "db",
    ["sqlite:///new.db?timeout=5", "sqlite:///file:new.db?uri=true&mode=rwc", "sqlite+pysqlite:///a/new.db?timeout=1"],
)
def test_reading_creates_nothing(tmp_path, tune, db):
    assert [tune(*words, "--db", db)[0] for words in (["list"], ["show"], ["export", "-"], ["prune"])] == [0, 2, 2, 2]
    assert tuner.compile(abs, X, db=db).kernels[0].origin == "default"
    assert contents(tmp_path) == {}


def test_reading_in_wal_mode_leaves_nothing(db, tmp_path):
    write(db, made_up_run(schedule_of(abs, X), winner={}))
    query(db, "PRAGMA journal_mode = WAL")
    before = contents(tmp_path)
    assert tuner.compile(abs, X, db=db).kernels[0].origin == "tuned"
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    "db",
    [
        "sqlite://",
        "sqlite:///:memory:?timeout=1",
        "sqlite:///file:a?mode=memory&uri=true",
        "sqlite://host/a.db",
        "sqlite:///a.db?timeout=soon",
        "sqlite:///a%00.db",
        "sqlite+aiosqlite:///a.db",
    ],
)
def test_a_url_that_names_no_file_is_refused(tune, tmp_path, db):
    status, _, err = tune("migrate", "--db", db)
    assert (status, err.startswith("error: db "), contents(tmp_path)) == (2, True, {})
