"""The schema. A change here needs a migration in `migrations/versions`."""

from datetime import UTC, datetime
from typing import Annotated, Any, ClassVar

import sqlalchemy as sa
from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column, relationship

Id = Annotated[int, mapped_column(primary_key=True)]
Now = Annotated[datetime, mapped_column(sa.DateTime(timezone=True), default=lambda: datetime.now(UTC))]


class Base(DeclarativeBase):
    type_annotation_map: ClassVar[dict[Any, Any]] = {str: sa.Text, float: sa.Double}


class DeviceRow(Base):
    __tablename__ = "devices"
    __table_args__ = (sa.UniqueConstraint("backend", "model", "features", "threads", "driver", name="one_device"),)

    id: Mapped[Id]
    backend: Mapped[str]
    model: Mapped[str]
    features: Mapped[str]
    threads: Mapped[int]
    driver: Mapped[str]


class WorkloadRow(Base):
    __tablename__ = "workloads"
    __table_args__ = (sa.UniqueConstraint("key", name="one_workload"),)

    id: Mapped[Id]
    key: Mapped[str]
    structure: Mapped[str]
    name: Mapped[str]
    description: Mapped[str]
    nodes: Mapped[str]  # JSON


class Task(Base):
    """What times can be compared within: one workload, on one device, with one version of its template."""

    __tablename__ = "tasks"
    __table_args__ = (sa.UniqueConstraint("workload_id", "device_id", "template", "template_version", name="one_task"),)

    id: Mapped[Id]
    workload_id: Mapped[int] = mapped_column(sa.ForeignKey("workloads.id"))
    device_id: Mapped[int] = mapped_column(sa.ForeignKey("devices.id"))
    template: Mapped[str]
    template_version: Mapped[int]

    workload: Mapped[WorkloadRow] = relationship(lazy="joined")
    device: Mapped[DeviceRow] = relationship(lazy="joined")


class Run(Base):
    __tablename__ = "runs"

    id: Mapped[Id]
    started: Mapped[Now]
    target: Mapped[str]
    seed: Mapped[int] = mapped_column(sa.BigInteger)


class Measurement(Base):
    __tablename__ = "measurements"
    __table_args__ = (sa.Index("measurements_by_time", "task_id", "seconds"),)

    id: Mapped[Id]
    task_id: Mapped[int] = mapped_column(sa.ForeignKey("tasks.id"))
    run_id: Mapped[int] = mapped_column(sa.ForeignKey("runs.id"))
    created: Mapped[Now]
    phase: Mapped[str]  # search or playoff
    config: Mapped[str]  # JSON with sorted keys
    status: Mapped[str]
    seconds: Mapped[float | None]  # null unless the status is ok
    message: Mapped[str]


class Winner(Base):
    __tablename__ = "winners"
    __table_args__ = (sa.Index("winners_by_task", "task_id"),)

    id: Mapped[Id]
    task_id: Mapped[int] = mapped_column(sa.ForeignKey("tasks.id"))
    run_id: Mapped[int] = mapped_column(sa.ForeignKey("runs.id"))
    config: Mapped[str]
    seconds: Mapped[float]
    default_seconds: Mapped[float | None]  # in the same play-off
