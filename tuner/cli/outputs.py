"""Keeps a command from writing over the database, or over a file that it reads."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from tuner.database.location import Database, Location, locate
from tuner.errors import ArgumentError

_JOURNAL_SUFFIXES = ("-journal", "-wal", "-shm")


def check_output(path: Path, db: Database, inputs: Iterable[Path] = ()) -> None:
    """Raises ArgumentError if `path` is a database, a SQLite journal or one of the `inputs`, even through a link.

    Call it before the database is opened: closing any descriptor of a file drops this process's SQLite locks on it.
    """
    if records := locate(db).path:
        if _is_same(path, records):
            raise ArgumentError(f"{path} is the database, and would be lost; name another file")
        if any(_is_same(path, Path(os.path.realpath(records) + suffix)) for suffix in _JOURNAL_SUFFIXES):
            raise ArgumentError(f"{path} is a part of the database {records}; name another file")
    if _is_sqlite(path):
        raise ArgumentError(f"{path} is a database, and would be lost; name another file, and use --db")
    if _is_sqlite(owner := Path(re.sub(f"({'|'.join(_JOURNAL_SUFFIXES)})$", "", os.path.realpath(path)))):
        raise ArgumentError(f"{path} is a part of the database {owner}; name another file")
    for source in inputs:
        if _is_same(path, source):
            raise ArgumentError(f"{path} is the input {source}, and would be lost; name another file")


def refuse_log(path: Path, wanted: str) -> None:
    """Raises ArgumentError if `path` names a log, for a command that would write something else there."""
    if Location(path).is_log or Location(Path(os.path.realpath(path))).is_log:
        raise ArgumentError(f"{path} is the name of a log; name {wanted}, and give the log with --db")


def _is_same(path: Path, other: Path) -> bool:
    """Whether two paths name one file, also through symbolic and hard links. Neither needs to exist yet."""
    with suppress(OSError):
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def _is_sqlite(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(16) == b"SQLite format 3\0"
    return False
