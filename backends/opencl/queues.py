"""The state of each command queue, ours or a caller's: built kernels, constants and temporary buffers."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyopencl as cl

from tuner.backends.opencl.lifetime import Driver, in_flight
from tuner.backends.opencl.programs import Programs
from tuner.backends.runtime.device import Array
from tuner.errors import DeviceError

_KEPT_BYTES = 256 << 20
"""The maximum size of the temporary buffers that a queue keeps between calls."""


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


class Queue:
    def __init__(self, commands: cl.CommandQueue) -> None:
        # Use a new handle: a reference to the caller's would form a cycle, which keeps the buffers alive.
        self.commands, self.context = cl.CommandQueue.from_int_ptr(commands.int_ptr), commands.context
        self.programs = Programs(self.context, commands.device)
        self.device = self.programs.device
        self.driver = Driver(self.device.model)
        self.launching = threading.Lock()  # held while a whole plan is enqueued
        self.last: list[cl.Event] = []  # the latest command, which may still be using the temporaries
        self.loaded: WeakKeyDictionary[object, Any] = WeakKeyDictionary()  # by plan, and by executable
        self._alignment = commands.device.mem_base_addr_align // 8
        self._temporaries: list[cl.Buffer] = []
        in_flight.add(self)

    @classmethod
    def of(cls, commands: cl.CommandQueue) -> "Queue":
        """The `Queue` for `commands`. It is stored on `commands`, since pyopencl's queues allow no weak reference."""
        attributes = vars(commands)
        queue: Queue = attributes.get("_tuner_queue") or attributes.setdefault("_tuner_queue", cls(commands))
        return queue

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

    def temporaries(self, sizes: Sequence[int]) -> list[cl.Buffer]:
        """Returns temporary buffers. This queue's plans share them: GPU allocation is slow, and freeing may block."""
        kept = self._temporaries
        buffers = [
            kept[n] if n < len(kept) and kept[n].size >= size else self.allocate(size) for n, size in enumerate(sizes)
        ]
        if sum(buffer.size for buffer in (*buffers, *kept[len(buffers) :])) <= _KEPT_BYTES:
            kept[: len(buffers)] = buffers
        return buffers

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
