"""Adds unique keys that identify a record in any database, and the columns that transfer between tasks needs."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("devices", sa.Column("traits", sa.Text))
    op.add_column("measurements", sa.Column("default_seconds", sa.Double))
    op.add_column("measurements", sa.Column("predicted_seconds", sa.Double))
    op.create_index("one_run", "runs", ["started", "target", "seed"], unique=True)
    op.create_index("one_measurement", "measurements", ["task_id", "phase", "created", "run_id"], unique=True)
    op.drop_index("winners_by_task", "winners")
    op.create_index("one_winner", "winners", ["task_id", "run_id"], unique=True)
    op.create_index("workloads_by_structure", "workloads", ["structure"])
