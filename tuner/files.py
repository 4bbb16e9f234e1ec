"""The one way that the package writes a file."""

import errno
import os
import secrets
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

_ACL = "system.posix_acl_access"


@contextmanager
def atomic_write(path: Path, mode: int = 0o666, sync: bool = True) -> Iterator[IO[bytes]]:
    """A file that replaces `path` when the block ends. After an error or a crash, the old file is whole.

    A symbolic link is followed, and an existing file keeps its mode and its owner; a new one gets `mode`, less the
    umask. A pipe or a device is written in place. Turn `sync` off only for data that can be regenerated.
    """
    try:
        old = path.stat()
    except FileNotFoundError:
        old = None
    final = path.resolve()
    if old and not (stat.S_ISREG(old.st_mode) and final.exists()):  # /dev/fd/N may be a file that has no name
        with path.open("wb") as stream:
            yield stream
        return
    if old and not os.access(path, os.W_OK):  # a rename would need only the folder's permission
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))

    draft = final.with_name(f".tuner-{secrets.token_hex(8)}")
    try:
        descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600 if old else mode)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    try:
        with open(descriptor, "wb") as file:
            if old:
                _copy_permissions(final, old, descriptor)
            yield file
            file.flush()
            if sync:
                os.fsync(descriptor)
        draft.replace(final)
    finally:
        draft.unlink(missing_ok=True)
    if sync:
        _sync_folder(final.parent)


def _copy_permissions(path: Path, old: os.stat_result, descriptor: int) -> None:
    """Copies the owner, access list and mode. If a step is not permitted, the new file stays more private."""
    for owner, group in ((old.st_uid, -1), (-1, old.st_gid)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    if sys.platform == "linux":  # with an access list, the mode's group bits are not the group's rights
        with suppress(OSError):
            os.removexattr(descriptor, _ACL)  # the list inherited from the folder
        with suppress(OSError):
            os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))
    mode = stat.S_IMODE(old.st_mode)
    if os.fstat(descriptor).st_gid != old.st_gid:
        mode &= ~stat.S_IRWXG  # these rights belonged to another group
    with suppress(OSError):
        os.fchmod(descriptor, mode)


def _sync_folder(folder: Path) -> None:
    """Makes a rename durable, on file systems that can sync a folder."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
