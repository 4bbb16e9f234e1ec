"""An OpenCL device as a backend."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import Any

import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from tuner.backends.ir.grammar import Kernel
from tuner.backends.opencl.arrays import DeviceMemory
from tuner.backends.opencl.binding import Resident
from tuner.backends.opencl.devices import choose_device, describe, target_of
from tuner.backends.opencl.executable import OpenClExecutable
from tuner.backends.opencl.lifetime import Driver
from tuner.backends.opencl.queues import Queue
from tuner.backends.runtime import inherited_driver
from tuner.backends.runtime.device import Array, Loaded
from tuner.backends.runtime.memory import HOST, Memory
from tuner.backends.runtime.plan import Plan
from tuner.errors import ArgumentError


class OpenClBackend:
    """In a forked child this builds nothing, and only calls raise: an error in unpickling would hang a process pool."""

    refusal, shares_host_memory = "", False

    def __init__(self, device: cl.Device) -> None:
        self.device = describe(device)
        if not inherited_driver.is_inherited:
            with Driver(self.device.model):
                self._commands = cl.CommandQueue(cl.Context([device]))

    @property
    def commands(self) -> cl.CommandQueue:
        inherited_driver.refuse()
        return self._commands

    @property
    def queue(self) -> Queue:
        return Queue.of(self.commands)

    @cached_property
    def profiling_queue(self) -> Queue:
        """For timing only, since profiling doubles the cost of a launch."""
        with self.queue.driver:
            queue = Queue(cl.CommandQueue(self.queue.context, properties=cl.command_queue_properties.PROFILING_ENABLE))
        queue.programs = self.queue.programs
        return queue

    def source(self, plan: Plan) -> str:
        return "\n".join(map(self.queue.programs.source, plan.kernels))

    def code(self, kernel: Kernel, trial: bool = False) -> tuple[str, bytes]:
        with self.queue.driver:
            source = self.queue.programs.source(kernel)
            return source, self.queue.programs.binary(source, trial)

    def build(self, plan: Plan) -> None:
        if not inherited_driver.is_inherited:
            with self.queue.driver:
                for launch in plan.launches:
                    self.queue.programs.built(launch.kernel)

    def load(self, plan: Plan, trial: bool = False, clock: Array | None = None) -> Loaded:
        if not inherited_driver.is_inherited:
            queue = self.queue if clock is None else self.profiling_queue
            with queue.driver:
                Resident.of(queue, plan, trial)
        return partial(OpenClExecutable, self, plan, trial, clock)

    def memory(self, arrays: Sequence[Any], staged: bool) -> Memory:
        resident = [array for array in arrays if isinstance(array, DeviceArray)]
        if not resident:
            return DeviceMemory(self.commands) if staged else HOST
        first_with_queue = next((array for array in resident if array.queue is not None), None)
        if first_with_queue is None or first_with_queue.queue is None:
            raise ArgumentError("none of the device arrays has a queue; give one of them one with .with_queue(queue)")
        queue = Queue.of(first_with_queue.queue)
        if any(array.context != queue.context for array in resident):
            raise ArgumentError("the device arrays are from different contexts; make them all in one")
        if any(isinstance(array.base_data, cl.SVMPointer) for array in resident):
            raise ArgumentError("a device array is in shared virtual memory; use an allocator that makes buffers")
        if queue.device != self.device:
            raise ArgumentError(
                f"the arrays are on {queue.device}, but the program was compiled for {self.device}; "
                f"compile with target={target_of(queue.commands.device)!r}"
            )
        return DeviceMemory(first_with_queue.queue, resident, first_with_queue.allocator)


@cache
def open_backend(number: int | None) -> OpenClBackend:
    return OpenClBackend(choose_device(number))
