"""`pyopencl.array.Array`s as the arrays of a call. Only `fetch`, and a copy to the host, wait for the device."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from tuner.backends.device import Array
from tuner.backends.memory import HOST, Memory
from tuner.backends.opencl.queues import Queue
from tuner.backends.plan import Slot


class DeviceMemory(Memory):
    def __init__(self, queue: Queue, allocator: Callable[[int], Any] | None = None) -> None:
        """Results come from the caller's `allocator`, such as a memory pool."""
        self._queue, self._allocator = queue, allocator

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> DeviceArray:
        with self._queue.driver():
            self._queue.check_allocation(math.prod(shape) * np.dtype(dtype).itemsize)
            return DeviceArray(self._queue.commands, shape, dtype, allocator=self._allocator)

    def fits(self, array: Any, slot: Slot) -> bool:
        return isinstance(array, DeviceArray) and array.shape == slot.shape and self._queue.can_address(array)

    def fitted(self, array: Any, slot: Slot) -> Any:
        if not isinstance(array, DeviceArray):
            return HOST.fitted(array, slot)
        if self._queue.can_address(array):
            return array
        aligned = self.empty(array.shape, array.dtype)
        self.copy(aligned, array)
        return aligned

    def viewed(self, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> Any:
        if not isinstance(array, DeviceArray):
            return HOST.viewed(array, shape, dtype)
        data, offset = array.base_data, array.offset
        return DeviceArray(self._queue.commands, shape, dtype, data=data, offset=offset, events=array.events)

    def overlap(self, a: Any, b: Any) -> bool:
        if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
            return bool(a.size and b.size) and _owner(a.base_data) == _owner(b.base_data)
        return not (isinstance(a, DeviceArray) or isinstance(b, DeviceArray)) and HOST.overlap(a, b)

    def share(self, a: Any, b: Any) -> bool:
        if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
            return self.overlap(a, b) and a.offset < b.offset + b.nbytes and b.offset < a.offset + a.nbytes
        return self.overlap(a, b) and HOST.share(a, b)

    def copy(self, target: Any, source: Any) -> None:
        if isinstance(target, np.ndarray):
            HOST.copy(target, self.fetch(source))
        elif target.size:
            with self._queue.driver():
                target.events[:] = [
                    cl.enqueue_copy(
                        self._queue.commands,
                        target.base_data,
                        source.base_data,
                        byte_count=target.nbytes,
                        src_offset=source.offset,
                        dst_offset=target.offset,
                        wait_for=source.events + target.events,
                    )
                ]

    def fetch(self, array: Any) -> Array:
        if not isinstance(array, DeviceArray):
            return HOST.fetch(array)
        with self._queue.driver():
            return array.get(self._queue.commands)


def _owner(data: Any) -> int:
    """The same for a buffer and its sub-buffers."""
    return int((data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT) or data).int_ptr)
