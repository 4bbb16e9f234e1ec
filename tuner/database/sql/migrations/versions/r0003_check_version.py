"""Adds the version of the check that found a config wrong, and 64-bit measurement ids, which SQLite already has."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.add_column("measurements", sa.Column("check_version", sa.Integer))
    if op.get_bind().dialect.name == "postgresql":
        op.alter_column("measurements", "id", type_=sa.BigInteger)
        sequence = op.get_bind().scalar(sa.text("SELECT pg_get_serial_sequence('measurements', 'id')"))
        op.execute(f"ALTER SEQUENCE {sequence} AS bigint")
