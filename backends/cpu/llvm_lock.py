"""LLVM, with the locks that keep a fork out of its calls."""

import threading
from typing import Any

import llvmlite.binding as llvm

from tuner.forks import hold_across_forks

__all__ = ["building", "llvm", "lock", "unlocked"]

building = hold_across_forks(threading.RLock())
"""Held by a thread while it, or the threads that it waits for, may be in an `unlocked` call."""

# llvmlite's own lock, since the garbage collector also calls LLVM, in any thread, to unload a library.
lock = hold_across_forks(llvm.ffi.lib._lock._lock)


def unlocked(name: str) -> Any:
    """A function of llvmlite's C library, without that lock. LLVM allows this for objects that no threads share."""
    return getattr(llvm.ffi.lib, f"LLVMPY_{name}")._cfn
