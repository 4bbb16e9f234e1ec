"""Lets the runs on one device take turns, whatever process, database or user each belongs to."""

import fcntl
import hashlib
import logging
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from tuner.backends.device import Device

_POLL_SECONDS = 0.01
_LONG_WAIT_SECONDS = 30


class OutOfTime(Exception):
    """The turn did not come before the deadline."""


@contextmanager
def turn(device: Device | None, deadline: float = math.inf) -> Iterator[None]:
    """Nothing in another run's turn happens during this one. None stands for the host's cores.

    The system releases a killed process's locks. Whoever waits holds the gate, so a run that ends its turn
    cannot take the next one too.
    """
    name = "cpu" if device is None or device.is_host else hashlib.sha256(device.model.encode()).hexdigest()[:12]
    with ExitStack() as held:
        with _locked(f"{name}.gate", deadline):
            held.enter_context(_locked(f"{name}.turn", deadline))
        yield


@contextmanager
def _locked(name: str, deadline: float) -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"tensor-tuner-{name}")
    with suppress(FileExistsError):
        path.touch(exist_ok=False)
        path.chmod(0o644)  # any user who can read it can lock it
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        complain = time.monotonic() + _LONG_WAIT_SECONDS
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() > deadline:
                raise OutOfTime
            if time.monotonic() > complain:
                logging.getLogger("tuner").warning("Waiting for another tuning run, which holds %s.", path)
                complain = math.inf
            time.sleep(_POLL_SECONDS)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child forked meanwhile would keep it locked
        os.close(descriptor)
