"""Creates SQLAlchemy engines for SQLite and PostgreSQL."""

import sqlite3

import sqlalchemy as sa

from tuner.database.location import Location
from tuner.errors import ArgumentError, DatabaseError

LOCK_SECONDS = 60.0
"""How long a writer waits for another's lock."""
_SERVER_SECONDS = 10


def create_engine(location: Location, writes: bool = False) -> sa.Engine:
    """An engine that keeps no connection open, so that none crosses a fork."""
    return _on_file(location, writes) if location.path else _on_server(location)


def _on_server(location: Location) -> sa.Engine:
    try:
        url = sa.make_url(location.url)
        if url.drivername in ("postgres", "postgresql"):
            url = url.set(drivername="postgresql+psycopg")
        if url.get_backend_name() != "postgresql":
            raise ArgumentError(f"db {location} is neither SQLite nor PostgreSQL; pass a path or a postgresql:// URL")
        limits = {
            "connect_timeout": str(_SERVER_SECONDS),
            "tcp_user_timeout": str(1000 * _SERVER_SECONDS),
            "keepalives_idle": str(_SERVER_SECONDS),
        }
        # With this client encoding, the server converts text from its own encoding, or reports that it cannot.
        url = url.set(query={**limits, **url.query, "client_encoding": "utf8"})
        return sa.create_engine(url, poolclass=sa.NullPool)
    except ArgumentError:
        raise
    except (sa.exc.ArgumentError, ValueError):
        raise ArgumentError(f"db {location} is not a SQLAlchemy URL; pass one, or a SQLite file's path") from None
    except ImportError as error:
        raise DatabaseError(f"db {location} needs a driver ({error}); install the `postgres` extra") from None


def _on_file(location: Location, writes: bool) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        seconds = LOCK_SECONDS if location.timeout is None else location.timeout
        # With an isolation level, sqlite3 commits before each CREATE TABLE.
        connection = sqlite3.connect(location.uri(), seconds, isolation_level=None, uri=True)
        connection.execute("PRAGMA foreign_keys = ON")
        return connection

    engine = sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool)
    if writes:
        # Lock first: a transaction that reads and then writes fails at once if another wrote in between.
        sa.event.listen(engine, "begin", lambda connection: connection.exec_driver_sql("BEGIN IMMEDIATE"))
    return engine
