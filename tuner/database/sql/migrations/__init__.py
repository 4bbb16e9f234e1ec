"""Alembic migrations. `tuner.database.sql.store` runs them."""
