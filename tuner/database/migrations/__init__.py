"""Alembic migrations. `tuner.database.store` runs them."""
