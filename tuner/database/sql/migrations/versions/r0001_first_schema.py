"""Devices, workloads, tasks, runs, measurements and winners."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def _table(name: str, /, *rest: Any, **columns: Any) -> None:
    """Columns are given as a type, or as the name of the table that they refer to."""
    op.create_table(
        name,
        sa.Column("id", sa.Integer, primary_key=True),
        *(
            sa.Column(column, sa.Integer, sa.ForeignKey(f"{kind}.id"), nullable=False)
            if isinstance(kind, str)
            else sa.Column(column, kind, nullable=False)
            for column, kind in columns.items()
        ),
        *rest,
    )


def upgrade() -> None:
    text, time = sa.Text(), sa.DateTime(timezone=True)
    _table(
        "devices",
        sa.UniqueConstraint("backend", "model", "features", "threads", "driver", name="one_device"),
        backend=text, model=text, features=text, threads=sa.Integer(), driver=text,
    )  # fmt: skip
    _table(
        "workloads",
        sa.UniqueConstraint("key", name="one_workload"),
        key=text, structure=text, name=text, description=text, nodes=text,
    )  # fmt: skip
    _table(
        "tasks",
        sa.UniqueConstraint("workload_id", "device_id", "template", "template_version", name="one_task"),
        workload_id="workloads", device_id="devices", template=text, template_version=sa.Integer(),
    )  # fmt: skip
    _table("runs", started=time, target=text, seed=sa.BigInteger())
    _table(
        "measurements",
        sa.Column("seconds", sa.Double),
        task_id="tasks", run_id="runs", created=time, phase=text, config=text, status=text, message=text,
    )  # fmt: skip
    _table(
        "winners",
        sa.Column("default_seconds", sa.Double),
        task_id="tasks", run_id="runs", config=text, seconds=sa.Double(),
    )  # fmt: skip
    op.create_index("measurements_by_time", "measurements", ["task_id", "seconds"])
    op.create_index("winners_by_task", "winners", ["task_id"])
