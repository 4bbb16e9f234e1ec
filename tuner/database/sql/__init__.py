"""Records in SQLite or PostgreSQL. `reader` only reads, and is light; `store` writes through SQLAlchemy."""
