"""Sends objects between the tuner and its workers. An array is not copied into the pickle, and keeps its alignment."""

import pickle
import socket
import struct
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import ALIGNMENT, aligned_empty

_BYTE = np.dtype(np.uint8)
_HEAD = struct.Struct("qq")


def placed_bytes(nbytes: int, address: int) -> Array:
    """Memory that starts as far into a cache line as `address` does, since that changes a kernel's speed."""
    return aligned_empty((address % ALIGNMENT + nbytes,), _BYTE)[address % ALIGNMENT :]


def placed_copy(array: Array, address: int | None = None) -> Array:
    """A contiguous copy, which is placed like `address`, or else like the array itself."""
    memory = placed_bytes(array.nbytes, array.ctypes.data if address is None else address)
    copy: Array = np.ndarray(array.shape, array.dtype, memory)
    copy[...] = array
    return copy


def send(channel: socket.socket, value: object) -> None:
    buffers: list[pickle.PickleBuffer] = []
    text = pickle.dumps(value, 5, buffer_callback=buffers.append)
    channel.sendall(_HEAD.pack(len(text), len(buffers)) + text)
    for buffer in buffers:
        channel.sendall(_HEAD.pack(len(raw := buffer.raw()), np.frombuffer(raw, _BYTE).ctypes.data))
        channel.sendall(raw)


def receive(channel: socket.socket) -> Any:
    def filled(memory: Any) -> Any:
        rest = memoryview(memory)
        while rest:
            if not (count := channel.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return memory

    length, count = _HEAD.unpack(filled(bytearray(_HEAD.size)))
    text = filled(bytearray(length))
    buffers = [filled(placed_bytes(*_HEAD.unpack(filled(bytearray(_HEAD.size))))) for _ in range(count)]
    return pickle.loads(text, buffers=buffers)
