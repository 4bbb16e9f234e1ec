"""Which check found a config wrong, and 64-bit ids for measurements, as SQLite has already."""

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
