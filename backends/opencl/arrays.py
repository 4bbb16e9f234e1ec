"""Support for `pyopencl.array.Array` arguments. Only `fetch` and copies to the host wait for the device."""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from tuner.backends.opencl.queues import Queue, region_of
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.memory import HOST, Memory, Span, clusters
from tuner.backends.runtime.plan import Slot


@cache
def _attributes() -> dict[str, Any]:
    """Those of an array that has no memory yet."""
    return vars(DeviceArray(None, (0,), np.uint8))


@lru_cache(maxsize=256)
def layout_of(shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> dict[str, Any]:
    """The attributes of a contiguous array, but for where it is."""
    dtype, size = np.dtype(dtype), math.prod(shape)
    strides = tuple(math.prod(max(n, 1) for n in shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape)))
    return _attributes() | {
        "shape": shape,
        "dtype": dtype,
        "strides": strides,
        "size": size,
        "nbytes": size * dtype.itemsize,
    }


def assembled(layout: dict[str, Any], commands: cl.CommandQueue, context: cl.Context, data: Any, allocator: Any) -> Any:
    """A device array, made without its constructor, which takes as long as three launches."""
    array = object.__new__(DeviceArray)
    array.__dict__ = layout.copy()
    array.queue, array.context, array.base_data, array.allocator, array.events = commands, context, data, allocator, []
    return array


class DeviceMemory(Memory):
    def __init__(
        self,
        commands: cl.CommandQueue,
        given: Sequence[DeviceArray] = (),
        allocator: Callable[[int], Any] | None = None,
    ) -> None:
        """`commands` is the call's queue, and `given` its arrays. Results come from `allocator`, such as a pool."""
        self._commands, self._queue, self._allocator = commands, Queue.of(commands), allocator
        self._given = given
        self._others = {array.queue for array in given if array.queue and array.queue != commands}

    def __enter__(self) -> None:
        """Orders the call after all work on its arrays' other queues. A queue must be flushed to be waited on."""
        with self._queue.driver:
            markers = [cl.enqueue_marker(other) for other in self._others]
            for event in (*markers, *(event for array in self._given for event in array.events)):
                with suppress(cl.LogicError):  # its queue is gone, and releasing a queue flushes it
                    if (other := event.command_queue) and other != self._commands:
                        other.flush()
            if markers:
                cl.enqueue_barrier(self._commands, markers)

    def __exit__(self, *error: object) -> None:
        """Orders later commands on the arrays' other queues after the call."""
        if self._others:
            with self._queue.driver:
                done = [cl.enqueue_marker(self._commands)]
                self._commands.flush()
                for other in self._others:
                    cl.enqueue_barrier(other, done)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> Any:
        queue, layout = self._queue, layout_of(shape, dtype)
        with queue.driver:
            queue.check_allocation(nbytes := layout["nbytes"])
            data = (self._allocator or queue.allocate)(nbytes) if nbytes else None
            return assembled(layout, self._commands, queue.context, data, self._allocator)

    def fits(self, array: Any, slot: Slot) -> bool:
        return isinstance(array, DeviceArray) and array.shape == slot.shape and self._queue.can_address(array)

    def fitted(self, array: Any, slot: Slot) -> Any:
        if not isinstance(array, DeviceArray):
            return HOST.fitted(array, slot)
        if self._queue.can_address(array):
            return array if array.queue is self._commands else self.viewed(array, array.shape, array.dtype)
        aligned = self.empty(array.shape, array.dtype)
        self.copy(aligned, array)
        return aligned

    def viewed(self, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> Any:
        if not isinstance(array, DeviceArray):
            return HOST.viewed(array, shape, dtype)
        view = assembled(layout_of(shape, dtype), self._commands, self._queue.context, array.base_data, None)
        view.offset, view.events = array.offset, array.events
        return view

    def span(self, array: Any) -> Span:
        """An array at offset 0 spans its whole buffer: the kernel gets all of it, and OpenCL counts it as used."""
        if not (isinstance(array, DeviceArray) and array.size):
            return HOST.span(array)
        data: Any = array.base_data
        span = _bytes_of(array)
        return span if array.offset else span._replace(stop=span.start + data.size)

    def overlap(self, a: Any, b: Any) -> bool:
        if isinstance(a, DeviceArray) and isinstance(b, DeviceArray):
            return self.span(a).meets(self.span(b))
        return not (isinstance(a, DeviceArray) or isinstance(b, DeviceArray)) and HOST.overlap(a, b)

    def any_shared(self, arrays: Sequence[Any]) -> bool:
        resident = [_bytes_of(array) for array in arrays if isinstance(array, DeviceArray) and array.size]
        return bool(clusters(resident)) or HOST.any_shared([a for a in arrays if not isinstance(a, DeviceArray)])

    def copy(self, target: Any, source: Any) -> None:
        queue = self._queue
        if isinstance(target, np.ndarray):
            HOST.copy(target, self.fetch(source))
        elif target.size:
            with queue.driver, queue.launching:
                to, origin = region_of(target), region_of(source)
                target.events[:] = queue.last[:] = [
                    cl.enqueue_copy(
                        queue.commands,
                        to.owner,
                        origin.owner,
                        byte_count=target.nbytes,
                        src_offset=origin.start,
                        dst_offset=to.start,
                        wait_for=source.events + target.events + queue.last,
                    )
                ]

    def placed(self, array: Any) -> Any:
        if isinstance(array, DeviceArray):
            return array
        queue, placed = self._queue, self.empty(array.shape, array.dtype)
        with queue.driver, queue.launching:
            placed.events += queue.staging.send(placed.base_data, np.ascontiguousarray(array), [])
            queue.staging.finish()
        return placed

    def fetch(self, array: Any) -> Array:
        if not isinstance(array, DeviceArray):
            return HOST.fetch(array)
        return self._received(HOST.empty(array.shape, array.dtype.name), array, 0)

    def last_of(self, array: Any) -> int:
        if not isinstance(array, DeviceArray):
            return HOST.last_of(array)
        return int(self._received(np.empty(1, array.dtype), array, array.nbytes - array.dtype.itemsize)[0])

    def _received(self, target: Array, array: DeviceArray, start: int) -> Array:
        queue = self._queue
        with queue.driver, queue.launching:
            try:
                queue.staging.receive(target, array.base_data, array.offset + start, array.events)
            finally:
                queue.staging.finish()
        return target


def _bytes_of(array: DeviceArray) -> Span:
    owner, start, stop = region_of(array)
    return Span(owner.int_ptr, start, stop)
