"""Where the database is."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeAlias

import platformdirs

from tuner.errors import ArgumentTypeError

Database: TypeAlias = str | os.PathLike[str] | None

VERSION_TABLE = "tuner_schema"
REVISION = "0001"
"""The schema that this release reads and writes."""


class Location(NamedTuple):
    """A SQLite file's path, or the URL of any other database."""

    path: Path | None
    url: str = ""

    def __str__(self) -> str:
        # Neither credentials nor a query, which may hold them too, belong in a message.
        return str(self.path or re.sub(r"(?<=://).*@|\?.*", "", self.url))


def locate(db: Database) -> Location:
    if db is None:
        db = os.environ.get("TUNER_DB") or _default(os.environ.get("XDG_DATA_HOME"), os.environ.get("HOME"))
    if not isinstance(db, str | os.PathLike) or not os.fspath(db):
        raise ArgumentTypeError(f"db is {db!r}; pass the path of a SQLite file, or a SQLAlchemy URL")
    text = os.fspath(db)
    return _parse(text, "" if text.startswith("/") or "://" in text.removeprefix("sqlite://") else os.getcwd())


@lru_cache(maxsize=4)
def _default(*environment: str | None) -> str:
    return str(platformdirs.user_data_path("tensor-tuner") / "tuning.db")


@lru_cache(maxsize=16)
def _parse(text: str, folder: str) -> Location:
    path = re.sub(r"^sqlite(\+pysqlite)?:///(?=[^?]+$)", "", text)
    return Location(None, text) if "://" in path else Location(Path(folder, os.path.expanduser(path)))
