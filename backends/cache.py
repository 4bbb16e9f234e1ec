"""Generated code on disk. The cache is an optimisation: when it fails, code is generated again."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_BYTES = 128 << 20
_SHARDS = 16
_SUFFIX = ".tuner-code"
_CHECKSUM_BYTES = 32


def user_folder(find: Callable[[str], str]) -> str:
    """One of platformdirs' folders. For a user without a home, it is a path where nothing can be read or made."""
    with suppress(RuntimeError):
        if os.path.isabs(folder := find("tensor-tuner")):
            return folder
    return os.path.join(os.devnull, "no home folder")


def can_write_user_cache() -> bool:
    folder = Path(user_folder(platformdirs.user_cache_dir)).parent
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return os.path.isdir(folder) and os.access(folder, os.W_OK)


def cached(recipe: str, build: Callable[[], bytes]) -> bytes:
    """What `build` returns. `recipe` must hold everything that the result depends on."""
    key = hashlib.sha256(recipe.encode()).hexdigest()
    folder = os.environ.get("TUNER_CACHE") or user_folder(platformdirs.user_cache_dir)
    path = Path(folder, key[0], key + _SUFFIX)
    with suppress(OSError):
        stored = path.read_bytes()
        code = stored[_CHECKSUM_BYTES:]
        if stored[:_CHECKSUM_BYTES] == _checksum(key, code):
            with suppress(OSError):
                path.touch()
            return code
    code = build()
    with suppress(OSError):
        _write(path, _checksum(key, code) + code)
        _trim(path.parent)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _write(path: Path, content: bytes) -> None:
    """Readers and other writers see the whole file or none of it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, suffix=_SUFFIX, delete=False) as file:
        file.write(content)
    os.replace(file.name, path)


def _trim(shard: Path) -> None:
    """Removes the files used longest ago. Each shard has its own bound, so a write lists few files."""
    files = [(path.stat(), path) for path in shard.glob("*" + _SUFFIX)]
    room = MAX_BYTES // _SHARDS
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        room -= status.st_size
        if room < 0:
            path.unlink(missing_ok=True)
