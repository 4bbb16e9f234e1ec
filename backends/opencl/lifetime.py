"""When the driver may be called: not after a fork, and not by a daemon thread once Python shuts down."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Protocol
from weakref import WeakSet

import pyopencl as cl

from tuner.backends.runtime import inherited_driver
from tuner.errors import DeviceError

_EXIT_SECONDS = 10.0
"""How long the exit waits for the driver. Work that waits for a user's event may never end."""


class Work(Protocol):
    last: list[cl.Event]

    def stop_direct_calls(self) -> None: ...


in_flight: WeakSet[Work] = WeakSet()
"""Exit waits for these queues' last events, since a driver's threads may crash once its libraries are unloaded."""

_depths: dict[int, int] = {}  # how many `Driver` blocks each thread is in
_exiting_thread: int | None = None


class Driver:
    """A context manager for calls into the driver, which turns its failures into `DeviceError`."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        inherited_driver.refuse()
        thread = threading.get_ident()
        depth = _depths[thread] = _depths.get(thread, 0) + 1
        if _exiting_thread not in (None, thread) and depth == 1:
            del _depths[thread]
            threading.Event().wait()

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        thread = threading.get_ident()
        if _depths[thread] > 1:
            _depths[thread] -= 1
        else:
            del _depths[thread]
        if isinstance(error, cl.Error):
            raise DeviceError(f"{self._name}: {error}") from error


class _Exit:
    """Blocks daemon threads from entering the driver at exit, and waits for those that are inside it.

    Python ends such a thread when it next asks for the GIL, and inside pyopencl that aborts the process. Exit
    handlers may still need those threads, so this acts when `atexit` drops it, after the last handler has run.
    """

    is_exiting = False  # `multiprocessing` drops a child's handlers without running them

    def __call__(self) -> None:
        self.is_exiting = True

    def __del__(self) -> None:
        global _exiting_thread
        if self.is_exiting and not inherited_driver.is_inherited:
            _exiting_thread, deadline = threading.get_ident(), time.monotonic() + _EXIT_SECONDS
            _wait(lambda: bool(_depths), deadline)
            _stop_direct_calls()
            with suppress(cl.Error):
                events = [event for work in list(in_flight) for event in work.last]
                for event in events:
                    event.command_queue.flush()
                _wait(lambda: any(event.command_execution_status > 0 for event in events), deadline)


def _wait(is_busy: Callable[[], bool], deadline: float) -> None:
    while is_busy() and time.monotonic() < deadline:
        time.sleep(0.001)


def _stop_direct_calls() -> None:
    for work in list(in_flight):
        work.stop_direct_calls()


atexit.register(_Exit())
os.register_at_fork(after_in_child=_stop_direct_calls)
