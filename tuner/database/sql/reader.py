"""Reads records from a database of any schema that has been released, or from a log. It never writes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, NamedTuple, Self

import msgspec

from tuner.database import earlier_keys
from tuner.database.location import REVISIONS, VERSION_TABLE, Location
from tuner.database.records import (
    PHASES,
    Identity,
    Phase,
    Record,
    RunId,
    Status,
    Task,
    config_text,
    export_order,
    is_default_only,
)
from tuner.database.sql.connections import connect
from tuner.errors import BadDatabaseError, DatabaseError
from tuner.templates.scheduling.schedule import Schedule

_PAGE = 2000
_FASTEST = 64
_NEWEST = 16
_ADDED_IN = {"d.traits": "0002", "m.default_seconds": "0002", "m.predicted_seconds": "0002", "m.check_version": "0003"}

_TASKS = """SELECT t.id, w.key, d.backend, d.model, d.features, d.threads, d.driver, t.template, t.template_version,
    w.name, w.description, w.structure, w.nodes, d.traits
    FROM tasks t JOIN workloads w ON w.id = t.workload_id JOIN devices d ON d.id = t.device_id"""
_MEASUREMENTS = """SELECT m.task_id, m.run_id, r.started, r.target, r.seed, m.created, m.phase, m.config, m.status,
    m.seconds, m.default_seconds, m.predicted_seconds, m.message, m.check_version
    FROM measurements m JOIN runs r ON r.id = m.run_id"""
_WINNERS = """SELECT x.task_id, x.run_id, r.started, r.target, r.seed, r.started, 'winner', x.config, 'ok',
    x.seconds, x.default_seconds, NULL, '', NULL FROM winners x JOIN runs r ON r.id = x.run_id"""
# A crash or a timeout may be the machine's fault, so a later run clears it. For wrong answers, see `Reader.verdicts`.
_NOT_FAILED = """NOT EXISTS (SELECT 1 FROM measurements f WHERE f.task_id = {0}.task_id AND f.seconds IS NULL
    AND f.config = {0}.config AND f.created >= r.started)"""
_WRONG = "m.seconds IS NULL AND m.status = 'wrong'"

_CONFIG: Any = dict[str, int | float | bool | str]
"""Only `minimize` records floats."""
_TASK_ROW = tuple[int, str, str, str, str, int, str, str, int, str, str, str, str, str | None]


class _RecordRow(msgspec.Struct, array_like=True):
    task_id: int
    run_id: int
    started: Any  # a time, or its text
    target: str
    seed: int
    created: Any
    phase: Phase
    config: Any
    status: Status
    seconds: float | None
    default_seconds: float | None
    predicted_seconds: float | None
    message: str
    check_version: int | None


class Summary(NamedTuple):
    task: Task
    trials: int
    best: Record | None

    @property
    def is_default_only(self) -> bool:
        best = self.best
        return bool(best and not best.default_seconds and is_default_only(best, self.task.schedule()))


class Verdicts(NamedTuple):
    standing: list[Record]  # wrong answers that rule their configs out
    passes: list[Record]  # correct results that cleared a provisional verdict


class Reader:
    """A context manager. Every method raises DatabaseError if the records cannot be read."""

    def __init__(self, location: Location, seconds: float = 60) -> None:
        self.location = location
        self.revision: str | None = None
        """The schema's revision. None for a database that is missing or empty, and so holds no records."""
        self._seconds = seconds
        self._ids: dict[Task, int] = {}
        self._by_key: dict[str, list[Task]] = {}
        self._verdicts: dict[Task, Verdicts] = {}

    def __enter__(self) -> Self:
        with ExitStack() as opened:
            self._query = opened.enter_context(connect(self.location, self._seconds))
            self.revision = self._find_revision()
            self._opened = opened.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def _find_revision(self) -> str | None:
        if self._query is None:
            return None
        location = self.location
        # A server's database may hold other programs' tables too.
        listing = f"SELECT relname FROM pg_class WHERE oid = to_regclass('{VERSION_TABLE}')"
        tables = {name for (name,) in self._query("SELECT name FROM sqlite_master" if location.path else listing, {})}
        if not tables:
            return None
        if VERSION_TABLE not in tables:
            raise BadDatabaseError(f"{location} belongs to another program; choose another database")
        found = ", ".join(str(row[0]) for row in self._query(f"SELECT version_num FROM {VERSION_TABLE}", {}))
        if not found:
            raise BadDatabaseError(f"{location} is damaged: its table {VERSION_TABLE} is empty")
        if found not in REVISIONS:
            raise DatabaseError(f"{location} has schema {found!r}, newer than this release's; upgrade tensor-tuner")
        return found

    def _rows(self, sql: str, **parameters: object) -> Sequence[Any]:
        if self._query is None or self.revision is None:
            return ()
        for column, revision in _ADDED_IN.items():
            if self.revision < revision:
                sql = sql.replace(column, "NULL")
        return self._query(sql, parameters)

    def tasks(self, limit: int | None = None, **equal: str) -> list[Task]:
        """The tasks with the given `key`, `structure` or `template`, oldest first. `limit` keeps only the newest."""
        where = "".join(f" AND {name} = :{name}" for name in equal)
        rows = self._rows(
            f"{_TASKS} WHERE 1 = 1{where} ORDER BY t.id DESC{f' LIMIT {limit}' if limit else ''}", **equal
        )
        return self._tasks(rows)

    def _tasks(self, rows: Sequence[Any]) -> list[Task]:
        try:
            rows = msgspec.convert(list(map(tuple, rows)), list[_TASK_ROW])
        except msgspec.ValidationError as error:
            raise DatabaseError(f"{self.location} has a damaged workload, device or task: {error}") from None
        ids = {Task(row[1], Identity(*row[2:7]), *row[7:]): row[0] for row in reversed(rows)}
        self._ids |= ids
        return list(ids)

    def tasks_with_verdicts(self) -> list[Task]:
        """The tasks in which a config has given a wrong answer."""
        found = f"SELECT 1 FROM measurements m WHERE m.task_id = t.id AND {_WRONG}"
        return self._tasks(self._rows(f"{_TASKS} WHERE EXISTS ({found}) ORDER BY t.id DESC"))

    def _tasks_of(self, key: str) -> list[Task]:
        if key not in self._by_key:
            self._by_key[key] = self.tasks(key=key)
        return self._by_key[key]

    def id_of(self, task: Task) -> int | None:
        if task not in self._ids:
            self._tasks_of(task.key)
        return self._ids.get(task)

    def as_recorded(self, task: Task) -> Task:
        """The task itself, unless its only records are under the key that an earlier release gave its workload."""
        if task.template not in earlier_keys.TEMPLATES or self.id_of(task) is not None:
            return task
        return self._rekeyed.get(task, task)

    @cached_property
    def _rekeyed(self) -> dict[Task, Task]:
        tasks = (task for template in earlier_keys.TEMPLATES for task in self.tasks(template=template))
        return {current: task for task in tasks if (current := task.current) is not task}

    def workloads(self, device: Identity) -> list[tuple[str, str]]:
        """The key and the description of each workload that has records on a device."""
        where = " AND ".join(f"{name} = :{name}" for name in device._fields)
        rows = self._rows(f"SELECT key, description FROM ({_TASKS}) a WHERE {where}", **device._asdict())
        rekeyed = ((task.key, task.description) for task in self._rekeyed if task.device == device)
        return [*((key, str(description)) for key, description in rows), *rekeyed]

    def _records(self, task: Task, sql: str, **parameters: object) -> list[Record]:
        return [self._record(task, row) for row in self._rows(sql, task=self.id_of(task), **parameters)]

    def _record(self, task: Task, row: Sequence[Any]) -> Record:
        try:
            config = msgspec.json.decode(row[7], type=_CONFIG)
        except (TypeError, msgspec.MsgspecError):
            config = {}  # no space contains this config, so it is never chosen
        try:
            msgspec.convert(tuple(row), _RecordRow)  # SQLite lets a column hold any type
            run, created = RunId(_utc(row[2]), row[3], row[4]), _utc(row[5])
            if not all(seconds is None or 0 < seconds < math.inf for seconds in row[9:12]):
                raise ValueError(f"its times are {row[9:12]}")
        except (AttributeError, TypeError, ValueError, msgspec.ValidationError) as error:
            raise DatabaseError(f"{self.location} has a damaged record of {task.name}: {error}") from None
        return Record(task, run, created, row[6], config, *row[8:13]).checked_by(row[13])

    def verdicts(self, task: Task) -> Verdicts:
        """A config that gave a wrong answer on a device is ruled out there, for any number of threads.

        A final verdict stands for good. A provisional one is cleared once a later run has passed the config, with
        the verdict's thread count or with this task's.
        """
        if task not in self._verdicts:
            found = Verdicts([], [])
            for other in self._tasks_of(task.key):
                if other.with_threads(task.device.threads) != task:
                    continue
                where = f"m.task_id = :task AND {_WRONG} ORDER BY m.created"
                wrong = self._records(other, f"{_MEASUREMENTS} WHERE {where}")
                passes = self._latest_passes({task, other}) if any(each.is_provisional for each in wrong) else {}
                for verdict in wrong:
                    passed = passes.get(config_text(verdict.config)) if verdict.is_provisional else None
                    if passed and passed.run.started > verdict.time:
                        found.passes.append(passed)
                    else:
                        found.standing.append(verdict)
            self._verdicts[task] = found
        return self._verdicts[task]

    def _latest_passes(self, tasks: set[Task]) -> dict[str, Record]:
        """The latest correct result in these tasks for each config of the workload that has been found wrong."""
        ids = ", ".join(str(self._ids[each]) for each in self._tasks_of(next(iter(tasks)).key))
        suspects = f"SELECT m.config FROM measurements m WHERE m.task_id IN ({ids}) AND {_WRONG}"
        queries = (
            f"{_MEASUREMENTS} WHERE m.task_id = :task AND m.seconds IS NOT NULL AND m.config IN ({suspects})",
            f"{_WINNERS} WHERE x.task_id = :task AND x.config IN ({suspects})",
        )
        found = [record for task in sorted(tasks) for sql in queries for record in self._records(task, sql)]
        return {
            config_text(each.config): each for each in sorted(found, key=lambda each: (each.run.started, each.time))
        }

    def _not_ruled_out(self, task: Task, sql: str, limit: int) -> list[Record]:
        """The first records of a query that have not been ruled out."""
        wrong, wanted = {config_text(verdict.config) for verdict in self.verdicts(task).standing}, limit
        while True:
            found = self._records(task, f"{sql} LIMIT {wanted}")
            right = [record for record in found if config_text(record.config) not in wrong] if wrong else found
            if len(right) >= limit or len(found) < wanted:
                return right[:limit]
            wanted *= 4

    def winners(self, task: Task) -> list[Record]:
        """The task's winners that have not failed since they won, newest first."""
        where = f"x.task_id = :task AND {_NOT_FAILED.format('x')}"
        found = self._not_ruled_out(task, f"{_WINNERS} WHERE {where} ORDER BY r.started DESC", _NEWEST)
        return sorted(found, key=_recency, reverse=True)

    def fastest(self, task: Task, count: int = _FASTEST) -> list[Record]:
        """Measurements of configs that have not failed, ordered by speed-up over the default, best first."""
        where = f"m.task_id = :task AND m.seconds IS NOT NULL AND {_NOT_FAILED.format('m')}"
        found = self._not_ruled_out(task, f"{_MEASUREMENTS} WHERE {where} ORDER BY m.seconds", max(count, _FASTEST))
        return sorted(found, key=lambda record: -(record.speed_up or -math.inf))[:count]

    def best(self, task: Task, schedule: Schedule | None = None) -> Iterator[Record]:
        """The winners, then the fastest measurements, which are all that an interrupted run leaves.

        Given the `schedule`, a default that met no other config comes after the winners of real play-offs.
        """
        yield from sorted(self.winners(task), key=lambda winner: is_default_only(winner, schedule))
        yield from self.fastest(task)

    def in_use(self, task: Task) -> Record | None:
        """The best record whose config is valid for today's template, or simply the best if that cannot be checked."""
        schedule = task.schedule()
        judges = schedule is not None and schedule.version == task.version
        return next(
            (each for each in self.best(task, schedule) if not (judges and schedule) or each.config in schedule.space),
            None,
        )

    def records(self, task: Task, phase: Phase) -> Iterator[Record]:
        """The task's records of one phase, oldest first, read a page at a time."""
        if phase == "winner":
            yield from self._records(task, f"{_WINNERS} WHERE x.task_id = :task ORDER BY r.started")
            return
        after, last = "", {"task": self.id_of(task), "phase": phase}
        while True:
            where = f"m.task_id = :task AND m.phase = :phase{after}"
            rows = self._rows(f"{_MEASUREMENTS} WHERE {where} ORDER BY m.created, m.run_id LIMIT {_PAGE}", **last)
            yield from (self._record(task, row) for row in rows)
            if len(rows) < _PAGE:
                return
            after = " AND (m.created, m.run_id) > (:created, :run)"
            last |= {"created": rows[-1][5], "run": rows[-1][1]}

    def everything(self, best_only: bool = False) -> Iterator[Record]:
        """All records, in `export_order`. `best_only` keeps only each task's record in use and standing verdicts."""
        for task in sorted(self.tasks()):
            if not best_only:
                for phase in PHASES:
                    yield from self.records(task, phase)
            else:
                needed = [self.in_use(task), *self.verdicts(task).standing]
                yield from sorted((each for each in needed if each and each.task == task), key=export_order)

    def summaries(self) -> list[Summary]:
        """A summary of each task, oldest first."""
        count = "SELECT count(*) FROM measurements m WHERE m.task_id = t.id AND m.phase = 'search'"
        tasks = {self._ids[task]: task for task in self.tasks()}
        trials = {row[0]: row[1] for row in self._rows(f"SELECT t.id, ({count}) FROM tasks t")}
        rows = self._rows(f"{_WINNERS} WHERE {_NOT_FAILED.format('x')}")
        won = sorted((self._record(tasks[row[0]], row) for row in rows if row[0] in tasks), key=_recency)
        doubtful = {task.key for task in self.tasks_with_verdicts()}
        newest = {record.task: record for record in won if record.task.key not in doubtful}
        searched = {record.task for record in won if record.default_seconds}
        newest |= {
            task: next(self.best(task, task.schedule()), record)
            for task, record in newest.items()
            if task in searched and not record.default_seconds
        }
        return [Summary(task, trials[n], newest.get(task) or next(self.best(task), None)) for n, task in tasks.items()]


def _recency(winner: Record) -> tuple[bool, datetime]:
    """A sort key by date. A future date counts as oldest: it is from a wrong clock, and would override later tuning."""
    return winner.time <= datetime.now(UTC), winner.time


def _utc(value: datetime | str) -> datetime:
    """SQLite holds a time as text, in UTC."""
    return datetime.fromisoformat(f"{value}+00:00") if isinstance(value, str) else value.astimezone(UTC)
