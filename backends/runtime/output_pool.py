"""Memory for results: aligned where that pays, and pooled so that a large result costs no page faults."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ALIGNMENT = 64
POOLED_FROM = 128 << 10
POOL_BYTES = 256 << 20
"""The most memory that the pool keeps while nothing uses it."""
POOL_BLOCKS = 16

Block = tuple[Array, int]
"""A byte array, and the first aligned address within it."""


class _Pool:
    def __init__(self) -> None:
        self.idle: deque[Block] = deque()
        self.renew_lock()

    def renew_lock(self) -> None:
        # Never acquired blocking: the garbage collector may release a lease in a thread that already holds the lock.
        self.lock = threading.Lock()

    def take(self, nbytes: int, or_larger: bool = False) -> Block:
        # Eight size classes per power of two let results of similar size share blocks.
        grain = 1 << (nbytes.bit_length() - 4)
        length = -(-nbytes // grain) * grain + ALIGNMENT
        if self.lock.acquire(blocking=False):
            try:
                for position, block in enumerate(self.idle):
                    if len(block[0]) == length or (or_larger and len(block[0]) > length):
                        del self.idle[position]
                        return block
            finally:
                self.lock.release()
        memory = np.empty(length, np.uint8)
        return memory, -(-memory.ctypes.data // ALIGNMENT) * ALIGNMENT

    def give_back(self, block: Block) -> None:
        if len(block[0]) <= POOL_BYTES and self.lock.acquire(blocking=False):
            try:
                self.idle.appendleft(block)
                while len(self.idle) > POOL_BLOCKS or sum([len(b[0]) for b in self.idle]) > POOL_BYTES:
                    self.idle.pop()
            finally:
                self.lock.release()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.renew_lock)


class _Lease:
    """The `.base` of a pooled result. It lives as long as the result or any view of it."""

    __slots__ = ("__array_interface__", "block", "pool")

    def __init__(self, block: Block, shape: tuple[int, ...], typestr: str) -> None:
        self.block = block
        self.pool = _pool
        self.__array_interface__ = {
            "version": 3,
            "shape": shape,
            "typestr": typestr,
            "data": (block[1], False),
        }

    def __del__(self) -> None:
        self.pool.give_back(self.block)


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Allocates a cache-line-aligned array outside the pool."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % ALIGNMENT)


def workspace(nbytes: int) -> Array:
    """Bytes for the length of one call. Any block that is large enough will do, so calls of many sizes share one."""
    rounded = 1 << (nbytes - 1).bit_length()  # few blocks are outgrown, and pages that are never touched cost nothing
    block = _pool.take(rounded if rounded < POOL_BYTES else nbytes, or_larger=True)
    return np.asarray(_Lease(block, (nbytes,), "|u1"))


def allocator(shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> Callable[[], Array]:
    """A function that returns an uninitialised array."""
    dtype = np.dtype(dtype)
    nbytes, typestr = math.prod(shape) * dtype.itemsize, dtype.str
    if nbytes < POOLED_FROM:
        return partial(np.empty, shape, dtype)
    return lambda: np.asarray(_Lease(_pool.take(nbytes), shape, typestr))
