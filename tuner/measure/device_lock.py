"""Lets the runs on one device take turns, whatever process, database or user each belongs to.

A run queues by creating an empty file, its ticket, in a folder that all share, and renews the file's time while it
lives. There is no file lock, since anyone who can read a file can hold its lock, and NFS may refuse one.
"""

import hashlib
import logging
import math
import os
import re
import secrets
import socket
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path

from tuner.backends.runtime.device import Device

_POLL_SECONDS = 0.01
_RENEWAL_SECONDS = 1.0
_EXPIRY_SECONDS = 10.0
"""A ticket that has not been renewed for this long belongs to a stopped or killed run."""
_LONG_WAIT_SECONDS = 30
_LONGEST_WAIT_SECONDS = 900
"""Longer than a trial's time limits. Tickets that still block a run after this long are ignored from then on."""

_TICKET = re.compile(r"\d{20}-(?P<namespace>\d+)-(?P<pid>\d{1,9})-\w+\.(waiting|running)")

_log = logging.getLogger("tuner")
_ignored: set[Path] = set()


class OutOfTime(Exception):
    """The turn did not come before the deadline."""


@contextmanager
def turn(device: Device | None, deadline: float = math.inf) -> Iterator[None]:
    """Holds the device, so that no other run's turn overlaps this one. A device of None means the host's cores.

    Turns are first come, first served. They only keep timings clean, so a run that cannot queue goes on without
    the lock.
    """
    with ExitStack() as held:
        try:
            _wait(held.enter_context(_ticket(_queue(device))), deadline)
        except OSError as error:
            _warn_once(f"Cannot take turns with other tuning runs ({error.strerror}); set TMPDIR to a shared folder.")
        yield


@cache
def _warn_once(message: str) -> None:
    _log.warning(message)


def _queue(device: Device | None) -> Path:
    name = "cpu" if device is None or device.is_host else _digest(device.model)
    folder = Path(tempfile.gettempdir(), f"tensor-tuner-{name}-{_digest(_machine())}")
    with suppress(FileExistsError):
        folder.mkdir()
        folder.chmod(0o1777)
    return folder


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


@cache
def _machine() -> str:
    """An id for this machine, since machines may share a temporary folder. Containers share a boot id, not a name."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return socket.gethostname()


def _pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


@contextmanager
def _ticket(folder: Path) -> Iterator[Path]:
    """Creates and renews a ticket, whose name sorts by request time. Its `.running` file is renewed and removed too."""
    waiting = folder / f"{time.time_ns():020}-{_pid_namespace()}-{os.getpid()}-{secrets.token_hex(4)}.waiting"
    files, ended = (waiting.with_suffix(".running"), waiting), threading.Event()

    def renew() -> None:
        while not ended.wait(_RENEWAL_SECONDS):
            for file in files:
                with suppress(OSError):
                    _stamp(file)

    try:
        _create(waiting)
        threading.Thread(target=renew, daemon=True).start()
        yield waiting
    finally:
        ended.set()
        for file in files:
            with suppress(OSError):
                file.unlink()


def _create(file: Path) -> None:
    file.touch(0o600, exist_ok=False)
    _stamp(file)


def _stamp(file: Path) -> None:
    """Sets a file's time from this machine's clock, since a file server's clock may differ."""
    os.utime(file, (time.time(), time.time()))


def _wait(ticket: Path, deadline: float) -> None:
    """Waits in the queue. The first ticket marks itself running and rechecks: an earlier ticket may appear late."""
    running, started, complained = ticket.with_suffix(".running"), time.monotonic(), False
    while True:
        ahead = [other for other in _others(ticket) if other.suffix == ".running" or other.name < ticket.name]
        if not ahead:
            _create(running)
            if not (ahead := [other for other in _others(ticket) if other.suffix == ".running"]):
                return
            running.unlink()
        if time.monotonic() > deadline:
            raise OutOfTime
        if time.monotonic() - started > _LONGEST_WAIT_SECONDS:
            _log.warning("Going on without waiting for %s.", ahead[0])
            _ignored.update(ahead)
            return
        if time.monotonic() - started > _LONG_WAIT_SECONDS and not complained:
            _log.warning("Waiting for another tuning run, which holds %s.", ahead[0])
            complained = True
        time.sleep(_POLL_SECONDS)


def _others(ticket: Path) -> list[Path]:
    return [file for file in ticket.parent.iterdir() if file.stem != ticket.stem and _is_live(file)]


def _is_live(file: Path) -> bool:
    if file in _ignored or not (name := _TICKET.fullmatch(file.name)):
        return False
    try:
        if int(name["namespace"]) == _pid_namespace():
            with suppress(PermissionError):  # another user's process
                os.kill(int(name["pid"]), 0)
        return abs(time.time() - file.lstat().st_mtime) < _EXPIRY_SECONDS
    except ProcessLookupError:
        with suppress(OSError):
            file.unlink()
    except FileNotFoundError:
        pass
    return False
