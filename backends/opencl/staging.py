"""Copies NumPy arrays to a device and back.

A GPU's copy engine reaches only pinned memory, and pinning is slow. So arrays cross in pieces, through a ring of pinned
memory that a queue keeps, and the host copies one piece while the engine moves another.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyopencl as cl

from tuner.backends.runtime.device import Array

_RING_BYTES = 8 << 20
_PIECE_BYTES = 1 << 20
_ALIGNMENT = 256
_MOST_IDLE = 16


class _Piece(NamedTuple):
    start: int  # in bytes since the ring was made
    done: cl.Event
    pinned: Array
    target: Array | None  # where a piece from the device goes


class Staging:
    """Use it with the queue's `launching` lock held."""

    def __init__(self, commands: cl.CommandQueue, is_pinned: bool) -> None:
        """Unless `is_pinned`, the driver copies straight from and to an array, which suits a device on the CPU."""
        self._commands, self._is_pinned = commands, is_pinned
        self._ring: Array | None = None
        self._pending: deque[_Piece] = deque()
        self._end = self._awaited = 0  # the latter counts the pending pieces that involve a caller's array

    def send(self, buffer: Any, array: Array, after: Sequence[cl.Event]) -> list[cl.Event]:
        """Returns the events of the copy. The array may change once `finish` has returned."""
        events = []
        for offset, piece, pinned in self._pieces(array):
            if pinned is not piece:
                pinned[:] = piece
            options: Any = {"dst_offset": offset, "wait_for": after, "is_blocking": False}
            events.append(cl.enqueue_copy(self._commands, buffer, pinned, **options))
            self._note(events[-1], pinned, None, offset + len(piece) < array.nbytes)
        return events

    def receive(self, array: Array, buffer: Any, start: int, after: Sequence[cl.Event]) -> None:
        """The array holds the bytes from `start` once `finish` has returned."""
        for offset, piece, pinned in self._pieces(array):
            options: Any = {"src_offset": start + offset, "wait_for": after, "is_blocking": False}
            done = cl.enqueue_copy(self._commands, pinned, buffer, **options)
            self._note(done, pinned, None if pinned is piece else piece, offset + len(piece) < array.nbytes)

    def finish(self) -> None:
        """Waits for the pieces that involve a caller's array. Those that lie in the ring may still be on their way."""
        while self._awaited:
            self._retire()
        while len(self._pending) > _MOST_IDLE and self._pending[0].done.command_execution_status <= 0:
            self._retire()

    def _pieces(self, array: Array) -> Iterator[tuple[int, Array, Array]]:
        """Yields each piece's offset, its bytes, and free pinned memory for them."""
        whole = array.reshape(-1).view(np.uint8)
        if not self._is_pinned:
            yield from [(0, whole, whole)] * bool(whole.size)
            return
        if self._ring is None:
            buffer = cl.Buffer(self._commands.context, cl.mem_flags.ALLOC_HOST_PTR, _RING_BYTES)
            access: Any = cl.map_flags.READ | cl.map_flags.WRITE
            self._ring = cl.enqueue_map_buffer(self._commands, buffer, access, 0, (_RING_BYTES,), np.dtype(np.uint8))[0]
        for offset in range(0, len(whole), _PIECE_BYTES):
            piece, start = whole[offset : offset + _PIECE_BYTES], self._end + -self._end % _ALIGNMENT
            if start % _RING_BYTES + len(piece) > _RING_BYTES:
                start += -start % _RING_BYTES
            self._end = start + len(piece)
            while self._pending and self._pending[0].start + _RING_BYTES < self._end:
                self._retire()
            yield offset, piece, self._ring[start % _RING_BYTES :][: len(piece)]

    def _note(self, done: cl.Event, pinned: Array, target: Array | None, has_more: bool) -> None:
        self._pending.append(_Piece(self._end - len(pinned), done, pinned, target))
        self._awaited += self._is_awaited(target)
        if has_more:
            self._commands.flush()

    def _is_awaited(self, target: Array | None) -> bool:
        return target is not None or not self._is_pinned

    def _retire(self) -> None:
        _, done, pinned, target = self._pending.popleft()
        self._awaited -= self._is_awaited(target)
        done.wait()
        if target is not None:
            target[:] = pinned
