"""Where the database is."""

import os
import re
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote

import platformdirs

from tuner.backends.cache import user_folder
from tuner.errors import ArgumentError, ArgumentTypeError

Database: TypeAlias = str | os.PathLike[str] | None

VERSION_TABLE = "tuner_schema"
REVISIONS = ("0001", "0002")
"""The schemas that this release reads. It writes the last."""


class Location(NamedTuple):
    """The path of a SQLite file or of a log, or the URL of a server."""

    path: Path | None
    url: str = ""

    def __repr__(self) -> str:
        return str(self.path or without_secrets(self.url))

    @property
    def is_log(self) -> bool:
        return self.path is not None and self.path.name.lower().endswith((".jsonl", ".jsonl.gz"))

    def cause(self, error: BaseException) -> str:
        """A driver's error in one line. It may quote a password, or what it took for a host after an @ in one."""
        text = " ".join(str(getattr(error, "orig", error)).split("\n\n")[0].split())
        for secret in re.findall(r"://[^:/]*:(.+)@", self.url) + re.findall(r"password=([^&]+)", self.url):
            for piece in filter(None, (secret, unquote(secret), *re.split("[@/:?]", secret))):
                text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", text)
        return text


def without_secrets(text: str) -> str:
    """With no credentials in any URL, nor its query, which may hold them too."""
    text = re.sub(r"(?<=password=)[^&\s]+", "***", text)
    return re.sub(r"(://\S*?)\?\S*", r"\1", re.sub(r"(?<=://).*@|(?<=:/)(?!/)[^/\s]*:.*@", "", text))


def locate(db: Database) -> Location:
    given: Any = db
    if given is None:
        given = os.environ.get("TUNER_DB") or _default(os.environ.get("XDG_DATA_HOME"), os.environ.get("HOME"))
    elif hasattr(given, "render_as_string"):  # SQLAlchemy's URL
        given = given.render_as_string(hide_password=False)
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        kind = f"a {type(given).__name__}" if given else repr(given)
        raise ArgumentTypeError(f"db is {kind}; pass the path of a SQLite file, or a SQLAlchemy URL")
    text = os.fspath(given)
    return _parse(text, "" if text.startswith("/") or "://" in text.removeprefix("sqlite://") else os.getcwd())


@lru_cache(maxsize=4)
def _default(*environment: str | None) -> str:
    return os.path.join(user_folder(platformdirs.user_data_dir), "tuning.db")


@lru_cache(maxsize=16)
def _parse(text: str, folder: str) -> Location:
    path = re.sub(r"^sqlite(\+pysqlite)?:///(?=[^?]+$)", "", text)
    if "://" in path:
        return Location(None, text.strip())
    if re.search(r"(?i)^postgres[\w+]*(:|//.*@)|^[^/]*:[^/]*@|\bpassword=", path):
        raise ArgumentError("db is not a whole URL; write it as postgresql://USER:PASSWORD@HOST/DATABASE")
    if path == ":memory:":
        raise ArgumentError("db is :memory:, where records would not last; pass the path of a file")
    return Location(Path(folder, os.path.expanduser(path)))
