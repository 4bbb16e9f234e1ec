import subprocess

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tuner
from support import TUNE, noise, query
from tuner.database.engine import create_engine
from tuner.database.location import VERSION_TABLE, locate
from tuner.database.models import Base
from tuner.database.store import Store

X = noise([100])


def test_the_migration_builds_the_models_schema(db):
    Store(locate(db), writes=True)
    with create_engine(locate(db)).connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert compare_metadata(context, Base.metadata) == []


def test_compile_creates_nothing(tmp_path):
    tuner.compile(abs, X, db=tmp_path / "folder" / "absent.db")
    assert list(tmp_path.iterdir()) == []


def newer_schema(db):
    Store(locate(db), writes=True)
    query(db, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")


@pytest.mark.parametrize(
    "make", [lambda db: db.write_text("notes " * 99), lambda db: query(db, "CREATE TABLE cats (name)"), newer_schema]
)
def test_a_file_that_is_not_ours_is_left_untouched(db, make):
    make(db)
    before = db.read_bytes()
    with pytest.raises(tuner.TunerError, match="records é"):
        tuner.tune(abs, X, db=db, trials=1)
    with pytest.warns(UserWarning, match="cannot read records"):
        assert tuner.compile(abs, X, db=db).kernels[0].origin == "default"
    assert db.read_bytes() == before


def test_a_url_goes_through_sqlalchemy(db):
    url = f"sqlite:///{db}?timeout=9"
    tuner.tune(abs, X, db=url, trials=1)
    assert tuner.compile(abs, X, db=url, strict=True).kernels[0].origin == "tuned"


def test_a_password_stays_out_of_messages():
    with pytest.raises(tuner.TunerError) as caught:
        tuner.tune(abs, X, db="nosuchdialect://me:hunter2@localhost/db?password=hunter2", trials=1)
    assert "hunter2" not in str(caught.value)


def test_processes_that_start_together_lose_no_row(db):
    commands = [[*TUNE, "run", "argwhere", f"bool:{n}", "--trials", "2", "--db", db] for n in (500, 500, 700)]
    processes = [subprocess.Popen(command, stdout=subprocess.DEVNULL) for command in commands]
    assert [process.wait(300) for process in processes] == [0, 0, 0]
    assert query(db, "SELECT count(*) FROM measurements WHERE phase = 'search'") == [(6,)]
