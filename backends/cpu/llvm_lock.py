"""LLVM, with the lock that keeps a fork out of its calls."""

import llvmlite.binding as llvm

from tuner.forks import hold_across_forks

__all__ = ["llvm", "lock"]

# llvmlite's own lock, since the garbage collector also calls LLVM, in any thread, to unload a library.
lock = hold_across_forks(llvm.ffi.lib._lock._lock)
