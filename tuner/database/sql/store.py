"""Writes to a database. Each method is one transaction, so a kill leaves all of its work or none."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from tuner.database.caches import program_caches, record_caches
from tuner.database.location import REVISIONS, Location
from tuner.database.records import Record, RunId, Task, config_text
from tuner.database.sql import models
from tuner.database.sql.connections import DAMAGED, failure
from tuner.database.sql.engine import LOCK_SECONDS, create_engine
from tuner.database.sql.reader import Reader
from tuner.errors import ArgumentError, BadDatabaseError, DatabaseError

_BATCH = 2000
_MEASURED = ("phase", "status", "predicted_seconds", "message", "check_version")
_ONE_MEASUREMENT = ("task_id", "phase", "created", "run_id")
_INDEXED = sa.text("SELECT name FROM pragma_index_info(:index)")
# A limit that the user or the server has set is kept.
_LIMIT_LOCKS = sa.text("SELECT set_config('lock_timeout', :limit, true) WHERE current_setting('lock_timeout') = '0'")


class Added(NamedTuple):
    read: int
    new: int


@lru_cache(maxsize=8)
def _engine(location: Location, writes: bool) -> sa.Engine:
    if location.is_log:
        raise BadDatabaseError(f"{location} is a log, which is read-only; use a database, then `tune export`")
    return create_engine(location, writes)


@contextmanager
def transaction(location: Location, writes: bool = True) -> Iterator[sa.Connection]:
    try:
        with _engine(location, writes).begin() as connection:
            if connection.dialect.name == "postgresql":
                connection.execute(_LIMIT_LOCKS, {"limit": str(int(1000 * LOCK_SECONDS))})
            yield connection
    except (sa.exc.SQLAlchemyError, UnicodeError) as error:
        raise failure(location, error) from None
    for cache in record_caches:
        cache.cache_clear()


class Store:
    def __init__(self, location: Location, migrates: bool = False) -> None:
        """Creates a file, or migrates it to this release's schema. A server is migrated only if `migrates` is set."""
        self.location, engine = location, _engine(location, True)
        with Reader(location) as reader:  # refuses another program's file without writing to it
            self.found = reader.revision
            """The schema revision that the database had when it was opened."""
        if self.found == REVISIONS[-1]:
            with transaction(location, writes=False) as connection:
                _check_tables(location, connection)
            return
        if engine.dialect.name != "sqlite" and not migrates:
            has = f"schema {self.found}" if self.found else "none of our tables"
            raise DatabaseError(f"{location} has {has}; run `tune migrate` on it, as a role that may create tables")
        self._migrate()

    def _migrate(self) -> None:
        from alembic import command, config

        try:
            if self.location.path:
                self.location.path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise BadDatabaseError(f"cannot use {self.location} as the database: {error}") from None
        with transaction(self.location) as connection:
            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(settings, REVISIONS[-1])
            _check_tables(self.location, connection)

    def check_writable(self, records: Sequence[Record]) -> None:
        """Checks write access by adding the measurements, and the first one as a winner too, and then rolling back."""
        with transaction(self.location) as connection:
            _add(connection, [*records, records[0]._replace(phase="winner")], is_live=False)
            connection.rollback()

    def add(self, records: Iterable[Record], is_live: bool = False) -> Added:
        """Adds the records that the database lacks. Live ones also update its workload and device details."""
        statuses = set()

        def noted() -> Iterator[Record]:
            for record in records:
                statuses.add(record.status)
                yield record

        with transaction(self.location) as connection:
            added = _add(connection, noted(), is_live)
        if "wrong" in statuses:
            for cache in list(program_caches):
                cache.cache_clear()
        return added


def _check_tables(location: Location, connection: sa.Connection) -> None:
    """Checks a file's columns and keys. SQLite would accept duplicate rows into a table that has lost its keys."""
    if not location.path:
        return
    for table in models.Base.metadata.tables.values():
        found = {row.name: row for row in connection.exec_driver_sql(f"PRAGMA table_info({table.name})")}
        unique = [
            {column.name for column in connection.execute(_INDEXED, {"index": index.name})}
            for index in connection.exec_driver_sql(f"PRAGMA index_list({table.name})").all()
            if index.unique
        ]
        keys: list[Any] = [each for each in table.constraints if isinstance(each, sa.UniqueConstraint)]
        keys += [index for index in table.indexes if index.unique]
        lacks = [f"the column {column.name}" for column in table.c if column.name not in found]
        lacks += [f"the unique key {key.name}" for key in keys if set(key.columns.keys()) not in unique]
        if not lacks and (found["id"].pk, found["id"].type.upper()) != (1, "INTEGER"):
            lacks.append("its integer primary key")
        if lacks:
            problem = f"the table {table.name} {f'lacks {lacks[0]}' if found else 'is missing'}"
            raise DatabaseError(f"cannot use {location} as the database: {problem}; {DAMAGED}")


def _insert_new(connection: sa.Connection, table: type[models.Base]) -> Any:
    dialect: Any = sqlite if connection.dialect.name == "sqlite" else postgresql
    return dialect.insert(table).on_conflict_do_nothing().execution_options(preserve_rowcount=True)


def _find_or_add(connection: sa.Connection, table: type[models.Base], key: Mapping[str, Any], **rest: Any) -> Any:
    found = sa.select(table).filter_by(**key)
    if row := connection.execute(found).first():
        return row
    connection.execute(_insert_new(connection, table), {**key, **rest})  # another writer may just have added it
    return connection.execute(found).one()


def _task_id(connection: sa.Connection, is_live: bool, task: Task) -> int:
    about = {name: getattr(task, name) for name in ("name", "description", "structure", "nodes")}
    workload = _find_or_add(connection, models.Workload, {"key": task.key}, **about)
    if task.is_named and task.name != workload.name and (is_live or task.description.startswith(f"{workload.name} ")):
        connection.execute(sa.update(models.Workload).filter_by(id=workload.id).values(name=task.name))
    if is_live and task.structure != workload.structure:
        connection.execute(sa.update(models.Workload).filter_by(id=workload.id).values(structure=task.structure))
    device = _find_or_add(connection, models.Device, task.device._asdict(), traits=task.traits)
    if task.traits and task.traits != device.traits and (is_live or not device.traits):
        connection.execute(sa.update(models.Device).filter_by(id=device.id).values(traits=task.traits))
    key = {"workload_id": workload.id, "device_id": device.id, "template": task.template}
    return int(_find_or_add(connection, models.Task, {**key, "template_version": task.version}).id)


def _run_id(connection: sa.Connection, run: RunId) -> int:
    return int(_find_or_add(connection, models.Run, run._asdict()).id)


def _add_winner(connection: sa.Connection, record: Record, row: Mapping[str, Any]) -> bool:
    """Adds a winner, and returns whether it is new."""
    stored = sa.select(models.Winner.config).filter_by(task_id=row["task_id"], run_id=row["run_id"])
    config = connection.scalar(stored)
    if config not in (None, row["config"]):
        raise ArgumentError(
            f"the run of {record.run.started} already has another winner for {record.task.label}; "
            "give an edited winner a later `started`"
        )
    return config is None and bool(connection.execute(_insert_new(connection, models.Winner), row).rowcount)


def _add_measurements(connection: sa.Connection, rows: Sequence[Mapping[str, Any]]) -> int:
    """Adds measurements, and returns how many were new."""
    columns = models.Measurement.__table__.c
    insert = _insert_new(connection, models.Measurement)
    if connection.dialect.name == "postgresql":  # PostgreSQL uses up an id even for a row that conflicts
        given = {name: sa.bindparam(name, type_=columns[name].type) for name in rows[0]}
        is_stored = sa.exists().where(*(columns[name] == given[name] for name in _ONE_MEASUREMENT))
        insert = insert.from_select(list(given), sa.select(*given.values()).where(~is_stored))
    new = connection.execute(insert, rows).rowcount
    if new < len(rows):
        # An older release drops the check's version from a log, and its copy may have arrived first.
        for row in (row for row in rows if row["check_version"]):
            same = {name: row[name] for name in (*_ONE_MEASUREMENT, "status")}
            stored = sa.update(models.Measurement).filter_by(**same, check_version=None)
            connection.execute(stored.values(check_version=row["check_version"]))
    return new


def _add(connection: sa.Connection, records: Iterable[Record], is_live: bool) -> Added:
    task_id = lru_cache(_BATCH)(partial(_task_id, connection, is_live))
    run_id = lru_cache(_BATCH)(partial(_run_id, connection))
    read, new, stream = 0, 0, iter(records)
    while batch := list(itertools.islice(stream, _BATCH)):
        measurements = []
        for record in batch:
            row = {
                "task_id": task_id(record.task),
                "run_id": run_id(record.run),
                "config": config_text(record.config),
                "seconds": record.seconds,
                "default_seconds": record.default_seconds,
            }
            if record.phase == "winner":
                new += _add_winner(connection, record, row)
            else:
                rest = {name: getattr(record, name) for name in _MEASURED}
                measurements.append({**row, **rest, "created": record.time})
        if measurements:
            new += _add_measurements(connection, measurements)
        read += len(batch)
    return Added(read, new)
