"""Runs plain SQL on a SQLite file, a log or a server, for reading.

A file is read through the standard library, because importing SQLAlchemy takes longer than compiling a kernel.
"""

import os
import queue
import sqlite3
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, TypeAlias

from tuner.database.location import REVISIONS, VERSION_TABLE, Location
from tuner.database.log import read_log
from tuner.database.records import RunId, Task, config_text
from tuner.errors import BadDatabaseError, DatabaseError
from tuner.forks import hold_across_forks

Query: TypeAlias = Callable[[str, Mapping[str, object]], Sequence[Any]]

DAMAGED = "its tables are damaged; restore it from a copy, or import your logs into a new database"
_ADVICE = {  # by SQLite's name for an error, or PostgreSQL's code
    "SQLITE_NOTADB": "a log's name must end in .jsonl",
    "SQLITE_CORRUPT": DAMAGED,
    "55P03": "another connection holds a lock on its tables, so nothing was changed; try again when that has ended",
    "22P05": "use a database that was created with ENCODING 'UTF8'",
}

_in_sqlite = hold_across_forks(threading.RLock())
"""Held during SQLite calls: SQLite has process-wide mutexes, which a forked child must not inherit locked."""

_LOG_TABLES = f"""
    CREATE TABLE {VERSION_TABLE} AS SELECT '{REVISIONS[-1]}' AS version_num;
    CREATE TABLE devices (id INTEGER PRIMARY KEY, backend, model, features, threads, driver, traits);
    CREATE TABLE workloads (id INTEGER PRIMARY KEY, key, name, description, structure, nodes);
    CREATE TABLE tasks (id INTEGER PRIMARY KEY, workload_id, device_id, template, template_version);
    CREATE TABLE runs (id INTEGER PRIMARY KEY, started, target, seed);
    CREATE TABLE winners (id INTEGER PRIMARY KEY, task_id, run_id, config, seconds, default_seconds,
        UNIQUE (task_id, run_id));
    CREATE TABLE measurements (id INTEGER PRIMARY KEY, task_id, run_id, created, phase, config, status, seconds,
        default_seconds, predicted_seconds, message, check_version, UNIQUE (task_id, phase, created, run_id));
"""


@contextmanager
def connect(location: Location, seconds: float) -> Iterator[Query | None]:
    """Yields a query function, or None for a missing or empty file. A query raises DatabaseError after `seconds`."""
    path = location.path
    if path is None:
        with _server(location, seconds) as query:
            yield query
        return
    try:
        status = path.stat()
    except (FileNotFoundError, NotADirectoryError):
        if location.is_log:
            raise BadDatabaseError(f"{location} does not exist") from None
        status = None
    except OSError as error:
        raise BadDatabaseError(f"cannot use {location} as the database: {error.strerror}") from None
    if status is None or not status.st_size:
        yield None
    elif location.is_log:
        with _in_sqlite:
            memory = _loaded_log(path, status.st_mtime_ns, status.st_size)
        yield partial(_on_sqlite, location, memory)
    elif status.st_size == 1:  # SQLite would treat a one-byte file as empty
        raise BadDatabaseError(f"cannot use {location} as the database: file is not a database")
    else:
        with _in_sqlite:
            file = _open_file(location, path, seconds)
        try:
            yield partial(_on_sqlite, location, file)
        finally:
            with _in_sqlite:
                file.close()


def failure(location: Location, error: BaseException) -> DatabaseError:
    error = getattr(error, "orig", error)
    code = getattr(error, "sqlite_errorname", None) or getattr(error, "sqlstate", None) or ""
    kind = BadDatabaseError if code in ("SQLITE_NOTADB", "SQLITE_CANTOPEN") else DatabaseError
    advice = DAMAGED if str(error).startswith(("no such table", "no such column")) else _ADVICE.get(code)
    return kind(f"cannot use {location} as the database: {location.cause(error)}{f'; {advice}' if advice else ''}")


def _open_file(location: Location, path: Path, seconds: float) -> sqlite3.Connection:
    """Opens an existing file, read-write if that is safe. It never creates one.

    Only a writable connection rolls back the journal of a killed writer, and removes the files that reading in WAL
    mode creates. But it would also checkpoint an existing WAL into the database, so such a file is opened read-only.
    """
    is_read_only = ("mode", "ro") in location.options or os.path.exists(f"{os.path.realpath(path)}-wal")
    if path.is_dir():
        raise BadDatabaseError(f"cannot use {location} as the database: it is a folder")
    try:
        seconds = seconds if location.timeout is None else min(seconds, location.timeout)
        return sqlite3.connect(location.uri(mode="ro" if is_read_only else "rw"), seconds, uri=True)
    except sqlite3.Error as error:
        raise failure(location, error) from None


def _on_sqlite(location: Location, file: sqlite3.Connection, sql: str, parameters: Mapping[str, object]) -> list[Any]:
    try:
        with _in_sqlite:
            return file.execute(sql, parameters).fetchall()
    except (sqlite3.Error, UnicodeError) as error:  # SQLite's message may quote a damaged schema's bytes
        raise failure(location, error) from None


@lru_cache(maxsize=16)
def _loaded_log(path: Path, *version: int) -> sqlite3.Connection:
    """A log as a database in memory, so that the same queries serve both."""
    memory = sqlite3.connect(":memory:", check_same_thread=False, cached_statements=0)
    memory.executescript(_LOG_TABLES)
    tasks: dict[Task, int] = defaultdict(lambda: len(tasks))
    runs: dict[RunId, int] = defaultdict(lambda: len(runs))

    def insert(table: str, *values: object) -> None:
        values = tuple(
            f"{each:%Y-%m-%d %H:%M:%S.%f}".zfill(26) if isinstance(each, datetime) else each for each in values
        )
        memory.execute(f"INSERT OR IGNORE INTO {table} VALUES ({', '.join('?' * len(values))})", values)

    for record in read_log(path):
        ids, config = (None, tasks[record.task], runs[record.run]), config_text(record.config)
        if record.phase == "winner":
            insert("winners", *ids, config, record.seconds, record.default_seconds)
        else:
            insert("measurements", *ids, record.time, record.phase, config, *record[5:10], record.check_version)
    for task, number in tasks.items():
        insert("devices", number, *task.device, task.traits)
        insert("workloads", number, task.key, task.name, task.description, task.structure, task.nodes)
        insert("tasks", number, number, number, task.template, task.version)
    for run, number in runs.items():
        insert("runs", number, *run)
    memory.commit()
    return memory


@contextmanager
def _server(location: Location, seconds: float) -> Iterator[Query]:
    """A thread holds the connection, because no driver's time limit covers every way that a server can hang."""
    import sqlalchemy as sa

    from tuner.database.sql.engine import create_engine

    engine = create_engine(location)
    requests: queue.SimpleQueue[tuple[str, Mapping[str, object]] | None] = queue.SimpleQueue()
    answers: queue.SimpleQueue[Sequence[Any] | Exception] = queue.SimpleQueue()
    hung = threading.Event()

    def serve() -> None:
        try:
            with engine.connect() as connection:
                if engine.dialect.name == "postgresql":
                    connection.exec_driver_sql(f"SET LOCAL statement_timeout = {int(1000 * seconds)}")
                for sql, parameters in iter(requests.get, None):
                    answers.put(connection.execute(sa.text(sql), parameters).all())
        except Exception as error:
            answers.put(error)

    def query(sql: str, parameters: Mapping[str, object]) -> Sequence[Any]:
        requests.put((sql, parameters))
        try:
            answer = answers.get(timeout=seconds)
        except queue.Empty:
            hung.set()
            answer = TimeoutError(f"no answer within {seconds:g} s")
        if isinstance(answer, Exception):
            raise failure(location, answer)
        return answer

    thread = threading.Thread(target=serve, daemon=True)
    thread.start()
    try:
        yield query
    finally:
        requests.put(None)
        thread.join(0 if hung.is_set() else seconds)
