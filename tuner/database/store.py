"""Writes records, each in a transaction of its own, and summarises them."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa
from sqlalchemy.orm import Session

from tuner.backends.device import Device
from tuner.database.engine import create_engine
from tuner.database.location import REVISION, VERSION_TABLE, Location
from tuner.database.lookup import check_revision, identity, recorded_keys
from tuner.database.models import Base, DeviceRow, Measurement, Run, Task, Winner, WorkloadRow
from tuner.errors import BadDatabaseError, DatabaseError
from tuner.templates.space import Config
from tuner.templates.workload import Workload

Row = TypeVar("Row", bound=Base)


@dataclass(frozen=True)
class Summary:
    task: Task
    target: str
    trials: int
    failed: int
    config: str | None
    seconds: float | None
    default_seconds: float | None


def _text(config: Config) -> str:
    return json.dumps(config, sort_keys=True)


def _find_or_add(session: Session, table: type[Row], key: Mapping[str, Any], **rest: Any) -> Row:
    row = session.scalars(sa.select(table).filter_by(**key)).first()
    if row is None:
        row = table(**key, **rest)
        session.add(row)
        session.flush()
    return row


class Store:
    def __init__(self, location: Location, writes: bool) -> None:
        """With `writes`, creates the database if there is none."""
        self.location = location
        self._engine = create_engine(location, writes)
        self._exists = writes or location.path is None or location.path.exists()
        if self._exists:
            with self._session(creates=writes) as session:
                self._exists = self._check_schema(session.connection(), writes)

    @contextmanager
    def _session(self, creates: bool = False) -> Iterator[Session]:
        try:
            if creates and self.location.path:
                self.location.path.parent.mkdir(parents=True, exist_ok=True)
            with Session(self._engine, expire_on_commit=False) as session, session.begin():
                yield session
        except (OSError, sa.exc.SQLAlchemyError) as error:
            cause = getattr(error, "orig", error)
            bad_path = getattr(cause, "sqlite_errorname", "") in ("SQLITE_NOTADB", "SQLITE_CANTOPEN")
            kind = BadDatabaseError if bad_path or isinstance(cause, OSError) else DatabaseError
            raise kind(f"cannot use {self.location} as the database: {cause}") from error

    def _check_schema(self, connection: sa.Connection, writes: bool) -> bool:
        tables = sa.inspect(connection).get_table_names()
        if VERSION_TABLE in tables:
            check_revision(self.location, connection.scalar(sa.text(f"SELECT version_num FROM {VERSION_TABLE}")))
        elif tables:
            raise BadDatabaseError(f"{self.location} belongs to another program; choose another database with --db")
        elif writes:
            from alembic import command, config

            settings = config.Config(attributes={"connection": connection})
            settings.set_main_option("script_location", str(Path(__file__).with_name("migrations")).replace("%", "%%"))
            command.upgrade(settings, REVISION)
        return writes or bool(tables)

    def start_run(self, target: str, seed: int) -> int:
        with self._session() as session:
            session.add(run := Run(target=target, seed=seed))
        return run.id

    def task(self, workload: Workload, name: str | None, device: Device, template: str, version: int) -> int:
        """`name` is what the user calls the workload, and replaces any earlier one."""
        with self._session() as session:
            row = _find_or_add(
                session,
                WorkloadRow,
                {"key": workload.key},
                structure=workload.structure,
                name=workload.name,
                description=str(workload),
                nodes=json.dumps(workload.to_json()),
            )
            row.name = name or row.name
            device_id = _find_or_add(session, DeviceRow, identity(device)).id
            key = {
                "workload_id": row.id,
                "device_id": device_id,
                "template": template,
                "template_version": version,
            }
            task = _find_or_add(session, Task, key)
        return task.id

    def history(self, task: int) -> list[tuple[Any, float | None]]:
        """Every config measured for a task, oldest first, with its time, or None where it failed."""
        query = sa.select(Measurement.config, Measurement.seconds).filter_by(task_id=task).order_by(Measurement.id)
        with self._session() as session:
            return [(_parsed(config), seconds) for config, seconds in session.execute(query)]

    def add_measurement(
        self,
        run: int,
        task: int,
        phase: str,
        config: Config,
        status: str,
        seconds: float | None,
        message: str,
    ) -> None:
        self._add(
            Measurement(
                run_id=run,
                task_id=task,
                phase=phase,
                config=_text(config),
                status=status,
                seconds=seconds,
                message=message,
            )
        )

    def add_winner(self, run: int, task: int, config: Config, seconds: float, default_seconds: float | None) -> None:
        self._add(
            Winner(
                run_id=run,
                task_id=task,
                config=_text(config),
                seconds=seconds,
                default_seconds=default_seconds,
            )
        )

    def _add(self, row: Base) -> None:
        with self._session() as session:
            session.add(row)
        recorded_keys.cache_clear()

    def summaries(self) -> list[Summary]:
        """One for each task that has been measured, oldest first."""
        if not self._exists:
            return []
        counts = sa.select(
            Measurement.task_id,
            sa.func.count().filter(Measurement.phase == "search"),
            sa.func.count().filter(Measurement.seconds.is_(None)),
            sa.func.max(Measurement.run_id),
        ).group_by(Measurement.task_id)
        summaries = []
        with self._session() as session:
            for task, trials, failed, run in session.execute(counts.order_by(Measurement.task_id)).all():
                winner = session.scalars(sa.select(Winner).filter_by(task_id=task).order_by(Winner.id.desc())).first()
                timed = sa.select(Measurement).filter_by(task_id=task, status="ok").order_by(Measurement.seconds)
                best = winner or session.scalars(timed.limit(1)).first()
                summaries.append(
                    Summary(
                        task=session.get_one(Task, task),
                        target=session.get_one(Run, run).target,
                        trials=trials,
                        failed=failed,
                        config=best.config if best else None,
                        seconds=best.seconds if best else None,
                        default_seconds=winner.default_seconds if winner else None,
                    )
                )
        return summaries


def _parsed(config: str) -> Any:
    """A damaged config is None, which no space contains."""
    try:
        return json.loads(config)
    except ValueError:
        return None
