"""Generated code on disk. The cache is an optimisation: when it fails, code is generated again.

It holds machine code, so it uses only folders and entries that no other user owns or can write.
"""

import fcntl
import hashlib
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import platformdirs

from tuner.files import atomic_write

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
    """Returns `build()`, from the cache if possible. `recipe` must hold everything that the result depends on."""
    key = hashlib.sha256(recipe.encode()).hexdigest()
    shard = _shard(key)
    if shard is None:
        return build()
    path = shard / (key + _SUFFIX)
    if (code := _read(path, key)) is None:
        with _alone(shard / f".tuner-{key}"):
            if (code := _read(path, key)) is None:
                code = build()
                _write(path, _checksum(key, code) + code)
    return code


@contextmanager
def _alone(lock: Path) -> Iterator[None]:
    """Keeps other processes from building the same entry. PoCL gives one of two such builds a damaged binary."""
    with ExitStack() as held:
        with suppress(OSError):
            file = held.enter_context(open(lock, "ab", opener=_open_entry))
            held.callback(lock.unlink, missing_ok=True)
            fcntl.lockf(file, fcntl.LOCK_EX)  # unlike flock's, a forked child does not inherit this lock
        yield


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _ensure_private(folder: Path) -> bool:
    """Creates the folder if it is missing, and returns whether it is private to this user."""
    folder.mkdir(0o700, exist_ok=True)
    return not folder.is_symlink() and _is_private(folder.stat())


def _shard(key: str) -> Path | None:
    """The folder for an entry. In a cache that others can write, each user keeps a private one."""
    root = Path(os.environ.get("TUNER_CACHE") or user_folder(platformdirs.user_cache_dir))
    with suppress(OSError):
        root.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(root.stat()) and _ensure_private(root / key[0]):
            return root / key[0]
        if _ensure_private(own := root / f"user-{os.geteuid()}") and _ensure_private(own / key[0]):
            return own / key[0]
    return None


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _read(path: Path, key: str) -> bytes | None:
    with suppress(OSError), open(path, "rb", opener=_open_entry) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and _is_private(status):
            checksum, code = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, code):
                with suppress(OSError):
                    os.utime(file.fileno())
                return code
    return None


def _open_entry(path: str, flags: int) -> int:
    """Opens a file without following a symlink or blocking on a FIFO."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _write(path: Path, content: bytes) -> None:
    with suppress(OSError):
        path.unlink(missing_ok=True)  # or a rejected entry would pass on its owner and its mode
        with atomic_write(path, 0o600, sync=False) as file:
            file.write(content)
        _trim(path.parent)


def _trim(shard: Path) -> None:
    """Evicts the least recently used files. Each shard has its own size limit, so a write lists few files."""
    drafts = shard.glob(".tuner-*")  # temporary files left by a killed writer
    files = [(path.lstat(), path) for path in (*shard.glob("*" + _SUFFIX), *drafts)]
    bytes_left = MAX_BYTES // _SHARDS
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        bytes_left -= status.st_size
        if bytes_left < 0:
            path.unlink(missing_ok=True)
