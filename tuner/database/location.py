"""Where the database is."""

import math
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import parse_qsl, quote, unquote, urlencode, urlsplit

import platformdirs

from tuner.backends.runtime.code_cache import user_folder
from tuner.errors import ArgumentError, ArgumentTypeError

Database: TypeAlias = str | os.PathLike[str] | None

VERSION_TABLE = "tuner_schema"
REVISIONS = ("0001", "0002", "0003")
"""The schemas that this release reads. It writes the last."""


class Location(NamedTuple):
    """The path of a SQLite file or of a log, or the URL of a server."""

    path: Path | None
    url: str = ""
    options: tuple[tuple[str, str], ...] = ()  # a SQLite URL's parameters, such as mode=ro
    timeout: float | None = None  # a SQLite URL's limit on waiting for a lock, in seconds

    def __repr__(self) -> str:
        return str(self.path or without_secrets(self.url))

    @property
    def is_log(self) -> bool:
        return self.path is not None and self.path.name.lower().endswith((".jsonl", ".jsonl.gz"))

    def uri(self, **options: str) -> str:
        """The URI with which SQLite opens the file."""
        assert self.path
        return f"{self.path.as_uri()}?{urlencode(dict(self.options) | options, quote_via=quote)}"

    def cause(self, error: BaseException) -> str:
        """A driver's error on one line, with the password masked, even a piece of it that was parsed as the host."""
        text = " ".join(str(getattr(error, "orig", error)).split("\n\n")[0].split())
        for secret in re.findall(r"://[^:/]*:(.+)@", self.url) + re.findall(r"password=([^&]+)", self.url):
            for piece in filter(None, (secret, unquote(secret), *re.split("[@/:?]", secret))):
                text = re.sub(rf"(?<!\w){re.escape(piece)}(?!\w)", "***", text)
        return text


def without_secrets(text: str) -> str:
    """The text without the credentials of any URL, and without its query, which may hold credentials too."""
    text = re.sub(r"(?<=password=)[^&\s]+", "***", text)
    return re.sub(r"(://\S*?)\?\S*", r"\1", re.sub(r"(?<=://).*@|(?<=:/)(?!/)[^/\s]*:.*@", "", text))


_PYTHON_OPTIONS = ("uri", "timeout", "isolation_level", "detect_types", "check_same_thread", "cached_statements")
"""The parameters of a SQLite URL that SQLAlchemy does not pass on to SQLite."""


def locate(db: Database) -> Location:
    given: Any = db
    if given is None:
        given = os.environ.get("TUNER_DB") or _default(os.environ.get("XDG_DATA_HOME"), os.environ.get("HOME"))
    elif hasattr(given, "render_as_string"):  # SQLAlchemy's URL
        if given.get_backend_name() == "sqlite":  # some releases quote the path in the URL's text, and some do not
            return _sqlite_file(given.drivername, given.database or "", given.query, os.getcwd())
        given = given.render_as_string(hide_password=False)
    if not isinstance(given, str | os.PathLike) or not os.fspath(given):
        kind = f"a {type(given).__name__}" if given else repr(given)
        raise ArgumentTypeError(f"db is {kind}; pass the path of a SQLite file, or a SQLAlchemy URL")
    text = os.fspath(given)
    is_absolute = text.startswith(("/", "sqlite:////")) or ("://" in text and not text.startswith("sqlite"))
    return _parse(text, "" if is_absolute else os.getcwd())


@lru_cache(maxsize=4)
def _default(*environment: str | None) -> str:
    return os.path.join(user_folder(platformdirs.user_data_dir), "tuning.db")


@lru_cache(maxsize=16)
def _parse(text: str, folder: str) -> Location:
    if url := re.fullmatch(r"(sqlite[\w+]*)://(?:/([^?]*))?(?:\?(.*))?", text, re.DOTALL):
        driver, name, query = url.groups("")
        # SQLAlchemy decodes a path from 2.1 on. A file that has the undecoded name is still found.
        is_literal = os.path.isfile(Path(folder, name)) and not os.path.exists(Path(folder, _unquote(name)))
        return _sqlite_file(driver, name if is_literal else _unquote(name), dict(parse_qsl(query)), folder)
    if re.match(r"\s*sqlite[\w+]*://", text):
        raise ArgumentError(f"db is {without_secrets(text)!r}; write sqlite:///RELATIVE/PATH or sqlite:////FULL/PATH")
    if "://" in text:
        return Location(None, text.strip())
    if re.search(r"(?i)^postgres[\w+]*(:|//.*@)|^[^/]*:[^/]*@|\bpassword=", text):
        raise ArgumentError("db is not a whole URL; write it as postgresql://USER:PASSWORD@HOST/DATABASE")
    return _sqlite_file("sqlite", text, {}, folder)


def _unquote(text: str) -> str:
    return unquote(text, errors="surrogateescape")


def _sqlite_file(driver: str, name: str, query: Mapping[str, Any], folder: str) -> Location:
    if driver not in ("sqlite", "sqlite+pysqlite"):
        raise ArgumentError(f"db names the driver {driver}; use a sqlite:/// URL, or the file's path")
    options = {}
    if name.startswith("file:") and str(query.get("uri")).lower() in ("true", "yes", "on", "y", "t", "1"):
        uri = urlsplit(name)
        options = {
            key: str(value) for key, value in (*parse_qsl(uri.query), *query.items()) if key not in _PYTHON_OPTIONS
        }
        name = _unquote(uri.path)
    if name in ("", ":memory:") or options.get("mode") == "memory" or options.get("vfs") == "memdb":
        raise ArgumentError("db is :memory:, where records would not last; pass the path of a file")
    if "\0" in name:
        raise ArgumentError(f"db is {name!r}, and no path holds a null character; pass the path of a file")
    timeout = _timeout(query["timeout"]) if "timeout" in query else None
    return Location(Path(folder, os.path.expanduser(name)), "", tuple(options.items()), timeout)


def _timeout(text: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 <= float(text) < math.inf:
            return min(float(text), 1e6)  # SQLite counts milliseconds in 32 bits
    raise ArgumentError(f"db has timeout={text}; give a number of seconds")
