"""SQLAlchemy's way into the database."""

from typing import Any

import sqlalchemy as sa

from tuner.database.location import Location
from tuner.errors import ArgumentError, DatabaseError

_BUSY_SECONDS = 60
_SERVER_SECONDS = 10


def create_engine(location: Location, writes: bool = False) -> sa.Engine:
    """An engine that keeps no connection open, so that none crosses a fork."""
    try:
        url = sa.URL.create("sqlite", database=str(location.path)) if location.path else sa.make_url(location.url)
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() == "postgresql":
            limits = {"connect_timeout": str(_SERVER_SECONDS), "tcp_user_timeout": str(1000 * _SERVER_SECONDS)}
            url = url.set(query={**limits, "keepalives_idle": str(_SERVER_SECONDS), **url.query})
        elif url.get_backend_name() != "sqlite":
            raise ArgumentError(f"db {location} is neither SQLite nor PostgreSQL; pass a path or a postgresql:// URL")
        engine = sa.create_engine(url, poolclass=sa.NullPool)
    except ArgumentError:
        raise
    except (sa.exc.ArgumentError, ValueError):
        raise ArgumentError(f"db {location} is not a SQLAlchemy URL; pass one, or a SQLite file's path") from None
    except ImportError as error:
        raise DatabaseError(f"db {location} needs a driver ({error}); install the `postgres` extra") from None

    if engine.dialect.name == "sqlite":

        @sa.event.listens_for(engine, "connect")
        def configure(connection: Any, _: object) -> None:
            connection.isolation_level = None  # or sqlite3 commits before each CREATE TABLE
            connection.execute(f"PRAGMA busy_timeout = {1000 * _BUSY_SECONDS}")
            connection.execute("PRAGMA foreign_keys = ON")

        # A transaction that reads and then writes fails at once if another got in between, unless it locks first.
        @sa.event.listens_for(engine, "begin")
        def begin(connection: sa.Connection) -> None:
            if writes:
                connection.exec_driver_sql("BEGIN IMMEDIATE")

    return engine
