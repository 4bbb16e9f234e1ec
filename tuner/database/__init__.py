"""The tuning database. `lookup` and `reader` only read, and are light; `store` writes through SQLAlchemy."""
