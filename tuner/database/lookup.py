"""Finds the best recorded configs. It never writes, and never creates a database.

The queries are plain SQL so that a SQLite file can be read without importing SQLAlchemy, which takes longer
than compiling a kernel.
"""

import json
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import lru_cache
from typing import Any, Self

from tuner.backends.device import Device
from tuner.database.location import REVISION, VERSION_TABLE, Location
from tuner.errors import DatabaseError

Query = Callable[[str, Mapping[str, object]], Sequence[Any]]

DEVICE_FIELDS = ("backend", "model", "features", "threads", "driver")

_DEVICE = f"(SELECT id FROM devices WHERE {' AND '.join(f'{name} = :{name}' for name in DEVICE_FIELDS)})"
_TASK = f"""(SELECT id FROM tasks WHERE workload_id = (SELECT id FROM workloads WHERE key = :key)
    AND device_id = {_DEVICE} AND template = :template AND template_version = :version)"""
_NEVER_FAILED = f"config NOT IN (SELECT config FROM measurements WHERE task_id = {_TASK} AND seconds IS NULL)"
_BEST = (
    f"SELECT config, seconds FROM winners WHERE task_id = {_TASK} AND {_NEVER_FAILED} ORDER BY id DESC LIMIT 1",
    f"""SELECT config, seconds FROM measurements WHERE task_id = {_TASK} AND seconds IS NOT NULL
        AND {_NEVER_FAILED} ORDER BY seconds LIMIT 8""",
)
_KEYS = f"SELECT key FROM workloads WHERE id IN (SELECT workload_id FROM tasks WHERE device_id = {_DEVICE})"


def identity(device: Device) -> dict[str, object]:
    return {name: getattr(device, name) for name in DEVICE_FIELDS}


def check_revision(location: Location, revision: object) -> None:
    if revision != REVISION:
        raise DatabaseError(f"{location} has schema {revision!r}, from another release; upgrade tensor-tuner")


class Records:
    """One device's records. A database that cannot be read holds none, with a warning, unless `strict`."""

    def __init__(self, location: Location, device: Device, strict: bool = False) -> None:
        self.location = location
        self.device = device
        self._strict = strict
        self._open = ExitStack()
        self._query: Query | None = None
        self._errors: tuple[type[Exception], ...] = (OSError, sqlite3.Error, DatabaseError)
        self._absent = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def best(self, key: str, template: str, version: int) -> Iterator[tuple[Any, float]]:
        """The newest play-off's winner, then the fastest measurements, which serve a run that was cut short."""
        for sql in _BEST:
            for config, seconds in self._rows(sql, key=key, template=template, version=version):
                try:
                    yield json.loads(config), float(seconds)
                except ValueError:
                    continue

    def keys(self) -> frozenset[str]:
        return frozenset(key for (key,) in self._rows(_KEYS))

    def _rows(self, sql: str, **parameters: object) -> Sequence[Any]:
        try:
            if self._query is None and not self._absent:
                self._connect()
            return self._query(sql, {**parameters, **identity(self.device)}) if self._query else ()
        except self._errors as error:
            self._query, self._absent = None, True
            problem = f"cannot read records from {self.location}: {getattr(error, 'orig', error)}"
            if self._strict:
                raise DatabaseError(problem) from error
            warnings.warn(f"{problem}; using default schedules", stacklevel=1)
            return ()

    def _connect(self) -> None:
        path, self._absent = self.location.path, True
        if path is None:
            import sqlalchemy

            from tuner.database.engine import create_engine

            self._errors += (sqlalchemy.exc.SQLAlchemyError,)
            connection = self._open.enter_context(create_engine(self.location).connect())
            self._query = lambda sql, parameters: connection.execute(sqlalchemy.text(sql), parameters).all()
        elif path.exists() and path.stat().st_size:
            file = self._open.enter_context(closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", 2, uri=True)))
            self._query = lambda sql, parameters: file.execute(sql, parameters).fetchall()
        if self._query:
            revisions = self._query(f"SELECT version_num FROM {VERSION_TABLE}", {})
            check_revision(self.location, revisions[0][0] if revisions else None)


@lru_cache(maxsize=16)
def recorded_keys(location: Location, device: Device) -> frozenset[str]:
    """The workloads that have records. Read once in a process, and again after it has tuned."""
    with Records(location, device) as records:
        return records.keys()
