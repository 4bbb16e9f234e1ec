"""The tuning database. `lookup` only reads and is light; `store` writes through SQLAlchemy."""
