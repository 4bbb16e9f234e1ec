"""The schema. A change here needs a migration in `migrations/versions`."""

from datetime import datetime
from typing import Annotated, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

Id = Annotated[int, mapped_column(primary_key=True)]
Time = Annotated[datetime, mapped_column(sa.DateTime(timezone=True))]


class Base(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {str: sa.Text, float: sa.Double}


class Device(Base):
    __tablename__ = "devices"
    __table_args__ = (sa.UniqueConstraint("backend", "model", "features", "threads", "driver", name="one_device"),)

    id: Mapped[Id]
    backend: Mapped[str]
    model: Mapped[str]
    features: Mapped[str]
    threads: Mapped[int]
    driver: Mapped[str]
    traits: Mapped[str | None]  # JSON


class Workload(Base):
    __tablename__ = "workloads"
    __table_args__ = (sa.UniqueConstraint("key", name="one_workload"), sa.Index("workloads_by_structure", "structure"))

    id: Mapped[Id]
    key: Mapped[str]
    structure: Mapped[str]
    name: Mapped[str]
    description: Mapped[str]
    nodes: Mapped[str]  # JSON


class Task(Base):
    __tablename__ = "tasks"
    __table_args__ = (sa.UniqueConstraint("workload_id", "device_id", "template", "template_version", name="one_task"),)

    id: Mapped[Id]
    workload_id: Mapped[int] = mapped_column(sa.ForeignKey("workloads.id"))
    device_id: Mapped[int] = mapped_column(sa.ForeignKey("devices.id"))
    template: Mapped[str]
    template_version: Mapped[int]


class Run(Base):
    __tablename__ = "runs"
    __table_args__ = (sa.Index("one_run", "started", "target", "seed", unique=True),)

    id: Mapped[Id]
    started: Mapped[Time]
    target: Mapped[str]
    seed: Mapped[int] = mapped_column(sa.BigInteger)


class Measurement(Base):
    __tablename__ = "measurements"
    __table_args__ = (
        sa.Index("measurements_by_time", "task_id", "seconds"),
        sa.Index("one_measurement", "task_id", "phase", "created", "run_id", unique=True),
    )

    id: Mapped[Id] = mapped_column(sa.BigInteger().with_variant(sa.Integer, "sqlite"))
    task_id: Mapped[int] = mapped_column(sa.ForeignKey("tasks.id"))
    run_id: Mapped[int] = mapped_column(sa.ForeignKey("runs.id"))
    created: Mapped[Time]
    phase: Mapped[str]  # search or playoff
    config: Mapped[str]  # JSON with sorted keys
    status: Mapped[str]
    seconds: Mapped[float | None]  # null unless the status is ok
    default_seconds: Mapped[float | None]
    predicted_seconds: Mapped[float | None]
    message: Mapped[str]
    check_version: Mapped[int | None]  # see `Record.check_version`


class Winner(Base):
    __tablename__ = "winners"
    __table_args__ = (sa.Index("one_winner", "task_id", "run_id", unique=True),)

    id: Mapped[Id]
    task_id: Mapped[int] = mapped_column(sa.ForeignKey("tasks.id"))
    run_id: Mapped[int] = mapped_column(sa.ForeignKey("runs.id"))
    config: Mapped[str]
    seconds: Mapped[float]
    default_seconds: Mapped[float | None]  # in the same play-off
