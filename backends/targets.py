"""Turns the `target` and `threads` options into a backend."""

import os
import re
from functools import cache
from numbers import Integral

from tuner.backends.cpu.backend import CpuBackend
from tuner.backends.cpu.host import MAX_THREADS, NAMED_CPUS, default_threads
from tuner.backends.runtime.device import Backend
from tuner.errors import ArgumentError, DeviceError, not_one_of

_TARGETS = ("cpu", *(f"cpu:{name}" for name in NAMED_CPUS), "opencl", "opencl:N")


def resolve(target: str | None, threads: int | None) -> tuple[str, int]:
    """The options, checked, with the environment's defaults filled in."""
    what = "target"
    if target is None:
        target, what = os.environ.get("TUNER_TARGET") or "cpu", "TUNER_TARGET"
    if not (target in _TARGETS[:-1] or re.fullmatch("opencl:[0-9]+", str(target))):
        raise not_one_of(what, target, _TARGETS)
    given: object = threads
    what = "threads"
    if threads is None:
        text, what = os.environ.get("TUNER_THREADS", "").strip(), "TUNER_THREADS"
        given = int(text) if text.isdecimal() else text or default_threads()
    if isinstance(given, bool) or not isinstance(given, (int, Integral)) or not 1 <= int(given) <= MAX_THREADS:
        raise ArgumentError(f"{what} is {given!r}; pass a whole number from 1 to {MAX_THREADS}")
    return target, int(given)


@cache
def backend_for(target: str, threads: int) -> Backend:
    """The backend for options that `resolve` returned."""
    kind, _, which = target.partition(":")
    if kind == "cpu":
        return CpuBackend.for_host(which or None, threads)
    from tuner.backends.opencl.backend import open_backend

    return open_backend(int(which) if which else None)


def runnable_backend(target: str, threads: int) -> Backend:
    backend = backend_for(target, threads)
    if backend.refusal:
        raise DeviceError(f"cannot measure on {target}: {backend.refusal}; tune on such a CPU, or use the target 'cpu'")
    return backend
