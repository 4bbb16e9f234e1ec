"""Makes `os.fork` safe while other threads compile.

A child has only the thread that forked, so a lock that another thread held stays locked, and a module that another
thread was importing stays half made. A fork therefore waits for that work, and keeps more of it from starting.
"""

import _imp
import logging  # noqa: F401 (fork hooks run newest first, and imports need the lock that logging's hook takes)
import os
import sys
import threading
import time
from contextlib import ExitStack
from functools import cached_property
from types import FrameType

_IMPORT_PATIENCE_SECONDS = 30
"""The limit on waiting for imports, since a traced function may import a module that waits for the forking thread."""

_locks: "list[threading.RLock]" = []
_forking = threading.local()


def hold_across_forks(lock: "threading.RLock") -> "threading.RLock":
    """Makes each fork wait for this lock, so that a child never inherits the native code it guards half way through."""
    _locks.append(lock)
    return lock


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] == "tuner"


def _is_importing(frame: FrameType | None) -> bool:
    """Whether the thread with this innermost frame is importing this package, or a module that this package imports."""
    inside_import = False
    while frame:
        code = frame.f_code
        if _is_ours(str(frame.f_globals.get("__name__"))) and (inside_import or code.co_name == "<module>"):
            return True
        inside_import = inside_import or code.co_filename.startswith("<frozen importlib.")
        frame = frame.f_back
    return False


def _try_to_hold(held: ExitStack, waits_for_imports: bool) -> bool:
    _imp.acquire_lock()  # no import starts without it
    held.callback(_imp.release_lock)
    others = (frame for thread, frame in sys._current_frames().items() if thread != threading.get_ident())
    if waits_for_imports and any(map(_is_importing, others)):
        return False
    for lock in _locks:
        if not lock.acquire(timeout=1):  # its holder may be waiting for a lock that is held here
            return False
        held.callback(lock.release)
    return True


def _before() -> None:
    deadline = time.monotonic() + _IMPORT_PATIENCE_SECONDS
    held = _forking.held = ExitStack()
    while not _try_to_hold(held, time.monotonic() < deadline):
        held.close()
        time.sleep(0.005)


def _release() -> None:
    _forking.held.close()


def _unlock_cached_properties() -> None:
    """Before Python 3.12, a cached property has one lock for all instances. The child replaces it, and recomputes."""
    for name, module in list(sys.modules.items()):
        for member in list(vars(module).values()) if module and _is_ours(name) else ():
            for attribute in vars(member).values() if isinstance(member, type) else ():
                if isinstance(attribute, cached_property):
                    vars(attribute)["lock"] = threading.RLock()


os.register_at_fork(before=_before, after_in_parent=_release, after_in_child=_release)
if sys.version_info < (3, 12):
    os.register_at_fork(after_in_child=_unlock_cached_properties)
