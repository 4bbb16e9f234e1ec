"""The state of each command queue, ours or a caller's: built kernels, constants, temporary buffers and staging."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pyopencl as cl

from tuner.backends.opencl.lifetime import Driver, in_flight
from tuner.backends.opencl.programs import Programs
from tuner.backends.opencl.staging import Staging
from tuner.backends.runtime.device import Array
from tuner.errors import DeviceError

_KEPT_BYTES = 256 << 20
"""The maximum size of the buffers that a pool keeps between calls."""


class Region(NamedTuple):
    """A byte range of a top-level buffer, which is never a sub-buffer."""

    owner: Any
    start: int
    stop: int


def region_of(array: Any) -> Region:
    """The region that a non-empty device array occupies."""
    data = array.base_data
    parent = data.get_info(cl.mem_info.ASSOCIATED_MEMOBJECT)
    start = array.offset + (data.get_info(cl.mem_info.OFFSET) if parent else 0)
    return Region(parent or data, start, start + array.nbytes)


class Pool:
    """Buffers that a queue's calls use in turn: GPU allocation is slow, and freeing may block."""

    def __init__(self, context: cl.Context) -> None:
        self._context, self._kept = context, list[cl.Buffer]()
        self.generation = np.zeros(1, np.int64)  # while this stays the same, so do the buffers for any sizes

    def take(self, sizes: Sequence[int]) -> list[cl.Buffer]:
        kept, buffers = self._kept, []
        for n, size in enumerate(sizes):
            if n < len(kept) and kept[n].size >= size:
                buffers.append(kept[n])
            else:
                buffers.append(cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1)))
                self.generation += 1
        if sum(buffer.size for buffer in (*buffers, *kept[len(buffers) :])) <= _KEPT_BYTES:
            kept[: len(buffers)] = buffers
        return buffers


class Queue:
    def __init__(self, commands: cl.CommandQueue) -> None:
        # Use a new handle: a reference to the caller's would form a cycle, which keeps the buffers alive.
        self.commands, self.context = cl.CommandQueue.from_int_ptr(commands.int_ptr), commands.context
        self.programs = Programs(self.context, commands.device)
        self.device = self.programs.device
        self.driver = Driver(self.device.model)
        self.is_in_order = not commands.properties & cl.command_queue_properties.OUT_OF_ORDER_EXEC_MODE_ENABLE
        self.launching = threading.Lock()  # held while a whole plan is enqueued
        self.last: list[cl.Event] = []  # the latest command, which may still be using the temporaries
        self.loaded: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # by plan, and by executable
        self.temporaries, self.mirrors = Pool(self.context), Pool(self.context)  # a mirror holds a NumPy array
        self.staging = Staging(self.commands, not self.device.is_host)
        self._alignment = commands.device.mem_base_addr_align // 8
        in_flight.add(self)

    @classmethod
    def of(cls, commands: cl.CommandQueue) -> "Queue":
        """The `Queue` for `commands`. It is stored on `commands`, since pyopencl's queues allow no weak reference."""
        attributes = vars(commands)
        queue: Queue = attributes.get("_tuner_queue") or attributes.setdefault("_tuner_queue", cls(commands))
        return queue

    def stop_direct_calls(self) -> None:
        """Sends each plan's next call through `Driver`."""
        self.temporaries.generation += 1

    def check_allocation(self, nbytes: int) -> None:
        assert self.device.groups
        if nbytes > (most := self.device.groups.allocation_bytes):
            raise DeviceError(
                f"{self.device.model} holds at most {most:,} bytes in one array, not {nbytes:,}; split it"
            )

    def allocate(self, nbytes: int) -> cl.Buffer:
        self.check_allocation(nbytes)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE, max(nbytes, 1))

    def upload(self, array: Array) -> cl.Buffer:
        if not array.size:
            return self.allocate(0)
        self.check_allocation(array.nbytes)
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR, hostbuf=array)

    def can_address(self, array: Any) -> bool:
        """Whether a device array's offset is aligned well enough for a sub-buffer to start there."""
        return not (array.offset and array.size) or region_of(array).start % self._alignment == 0

    def buffer_of(self, array: Any) -> Any:
        if not array.size:
            return self.allocate(0)
        if not array.offset:
            return array.base_data
        owner, start, _ = region_of(array)
        whole: Any = cl.Buffer.from_int_ptr(owner.int_ptr)  # a pool's buffer lacks the method
        return whole.get_sub_region(start, array.nbytes)
