"""Turns the `target` and `threads` options into a backend."""

import os
import re
from functools import cache
from numbers import Integral
from typing import Any, Literal, NamedTuple, assert_never

from tuner.backends.cpu.backend import CpuBackend
from tuner.backends.cpu.host import MAX_THREADS, NAMED_CPUS, default_threads
from tuner.backends.runtime.device import Backend
from tuner.errors import ArgumentError, DeviceError, not_one_of

_TARGETS = ("cpu", *(f"cpu:{name}" for name in NAMED_CPUS), "opencl", "opencl:N")


class Target(NamedTuple):
    """Where a program runs."""

    backend: Literal["cpu", "opencl"]
    variant: str  # a CPU's level or a device's number; empty for the default
    threads: int

    @property
    def name(self) -> str:
        """As the `target` option spells it."""
        return f"{self.backend}:{self.variant}" if self.variant else self.backend


def resolve(target: str | None, threads: int | None) -> Target:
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
    backend: Any
    backend, _, variant = target.partition(":")
    return Target(backend, variant, int(given))


@cache
def backend_for(target: Target) -> Backend:
    match target.backend:
        case "cpu":
            return CpuBackend.for_host(target.variant or None, target.threads)
        case "opencl":
            from tuner.backends.opencl.backend import open_backend

            return open_backend(int(target.variant) if target.variant else None)
        case _:
            assert_never(target.backend)


def runnable_backend(target: Target) -> Backend:
    backend = backend_for(target)
    if backend.refusal:
        raise DeviceError(
            f"cannot measure on {target.name}: {backend.refusal}; tune on such a CPU, or use the target 'cpu'"
        )
    return backend
