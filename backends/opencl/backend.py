"""An OpenCL device as a backend."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from tuner.backends.ir.grammar import Kernel
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.opencl.arrays import DeviceMemory
from tuner.backends.opencl.devices import choose_device, describe, target_of
from tuner.backends.opencl.lifetime import Driver
from tuner.backends.opencl.programs import Built
from tuner.backends.opencl.queues import Queue
from tuner.backends.opencl.translate import launch_shape
from tuner.backends.runtime import inherited_driver
from tuner.backends.runtime.device import Array, Loaded
from tuner.backends.runtime.memory import HOST, Memory
from tuner.backends.runtime.plan import FAULT, Plan
from tuner.errors import ArgumentError


class OpenClBackend:
    """In a forked child this builds nothing, and only calls raise: an error in unpickling would hang a process pool."""

    refusal, shares_host_memory = "", False

    def __init__(self, device: cl.Device) -> None:
        self.device = describe(device)
        if not inherited_driver.is_inherited:
            with Driver(self.device.model):
                profiling = cl.command_queue_properties.PROFILING_ENABLE
                self._commands = cl.CommandQueue(cl.Context([device]), properties=profiling)

    @property
    def commands(self) -> cl.CommandQueue:
        inherited_driver.refuse()
        return self._commands

    @property
    def queue(self) -> Queue:
        return Queue.of(self.commands)

    def source(self, plan: Plan) -> str:
        return "\n".join(map(self.queue.programs.source, plan.kernels))

    def code(self, kernel: Kernel) -> tuple[str, bytes]:
        with self.queue.driver:
            source = self.queue.programs.source(kernel)
            return source, self.queue.programs.binary(source)

    def build(self, plan: Plan) -> None:
        if not inherited_driver.is_inherited:
            with self.queue.driver:
                for launch in plan.launches:
                    self.queue.programs.built(launch.kernel)

    def load(self, plan: Plan, trial: bool = False) -> Loaded:
        if not inherited_driver.is_inherited:
            with self.queue.driver:
                _on_queue(self.queue, plan, trial)
        return partial(OpenClExecutable, self, plan, trial)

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


class _Prepared(NamedTuple):
    """The parts of a launch that are the same in every run."""

    kernel: cl.Kernel
    slots: list[str]
    sizes: list[Any]
    shape: tuple[tuple[int, ...], tuple[int, ...] | None]


def _on_queue(queue: Queue, plan: Plan, trial: bool) -> tuple[list[Built], dict[str, cl.Buffer]]:
    """Returns the plan's kernels and constant buffers, created once for each queue."""
    if plan not in queue.loaded:
        built = [queue.programs.built(launch.kernel, trial) for launch in plan.launches]
        queue.loaded[plan] = built, {name: queue.upload(table) for name, table in plan.constants.items()}
    loaded: tuple[list[Built], dict[str, cl.Buffer]] = queue.loaded[plan]
    return loaded


class OpenClExecutable:
    """A plan that runs on its last array's queue if that is a device array, and otherwise on the backend's queue.

    `DeviceMemory` has already bound every device array to the call's queue.
    """

    def __init__(self, backend: OpenClBackend, plan: Plan, trial: bool, lengths: Lengths) -> None:
        self._backend, self._plan, self._trial, self._lengths = backend, plan, trial, lengths
        self._slots = [slot.at(lengths) for slot in (*plan.inputs, *plan.written)]
        self._temporaries = [lengths[slot.nbytes] for slot in plan.temporaries]
        self._running = [number for number, launch in enumerate(plan.launches) if lengths[launch.when] > 0]

    def run(self, *arrays: Any) -> bool:
        plan, slots = self._plan, self._slots
        if len(arrays) != len(slots):
            return False
        is_resident = bool(arrays) and isinstance(arrays[-1], DeviceArray)
        if not all(
            (is_resident and isinstance(a, DeviceArray)) or s.fits(a) for s, a in zip(slots, arrays, strict=True)
        ):
            return False
        if not self._running:
            return True
        queue = Queue.of(arrays[-1].queue) if is_resident else self._backend.queue
        with queue.driver:
            buffers = self._buffers(queue, arrays)
            earlier = [event for array in arrays if isinstance(array, DeviceArray) for event in array.events]
            done = self._launch(queue, buffers, earlier)[-1:]
            for slot, array in zip(plan.written, arrays[len(plan.inputs) :], strict=True):
                if isinstance(array, DeviceArray):
                    array.events[:] = done  # `add_event` would wait once there are a dozen
                elif array.size:
                    cl.enqueue_copy(queue.commands, array, buffers[slot.name], wait_for=done)
        return True

    def timer(self, calls: Sequence[Sequence[Array]]) -> Callable[[int], float]:
        queue = self._backend.queue
        with queue.driver:
            buffers = self._buffers(queue, calls[0])

        def seconds_per_run(runs: int) -> float:
            with queue.driver:
                events = [event for _ in range(runs) for event in self._launch(queue, buffers, [])]
                queue.commands.finish()
                return float(sum(event.profile.end - event.profile.start for event in events) * 1e-9 / runs)

        seconds_per_run(1)
        return seconds_per_run

    def _loaded(self, queue: Queue) -> tuple[list[_Prepared], dict[str, cl.Buffer]]:
        """Returns the plan's launches, constants and filled tables, created once for each queue."""
        if self not in queue.loaded:
            (kernels, constants), lengths, launches = (
                _on_queue(queue, self._plan, self._trial),
                self._lengths,
                list[_Prepared](),
            )
            filling: list[_Prepared] = []
            for number in self._running:
                (built, takes_any_group), launch = kernels[number], self._plan.launches[number]
                signature = launch.signature
                items, group = launch_shape(signature, [lengths[extent] for extent, _ in signature.grid])
                typed = [each.type.dtype.type(lengths[each.size]) for each in signature.sizes]
                prepared = _Prepared(built, launch.slots, typed, (items, None if takes_any_group else group))
                (filling if self._plan.fills_tables(launch) else launches).append(prepared)
            constants = constants | {slot.name: queue.allocate(lengths[slot.nbytes]) for slot in self._plan.tables}
            _enqueue(queue, filling, constants, [])
            queue.loaded[self] = launches, constants
        loaded: tuple[list[_Prepared], dict[str, cl.Buffer]] = queue.loaded[self]
        return loaded

    def _buffers(self, queue: Queue, arrays: Sequence[Any]) -> dict[str, cl.Buffer]:
        plan, buffers = self._plan, {}
        for position, (slot, array) in enumerate(zip((*plan.inputs, *plan.written), arrays, strict=True)):
            if isinstance(array, DeviceArray):
                buffers[slot.name] = queue.buffer_of(array)
            elif position < len(plan.inputs) or slot == FAULT or self._trial:
                buffers[slot.name] = queue.upload(array)
            else:
                buffers[slot.name] = queue.allocate(array.nbytes)
        return buffers

    def _launch(self, queue: Queue, given: dict[str, cl.Buffer], earlier: list[cl.Event]) -> list[cl.Event]:
        temporaries = self._plan.temporaries
        with queue.launching:
            launches, constants = self._loaded(queue)
            allocated = queue.temporaries(self._temporaries)
            buffers = (
                constants | given | {slot.name: buffer for slot, buffer in zip(temporaries, allocated, strict=True)}
            )
            return _enqueue(queue, launches, buffers, earlier)


def _enqueue(
    queue: Queue, launches: Sequence[_Prepared], buffers: dict[str, cl.Buffer], earlier: list[cl.Event]
) -> list[cl.Event]:
    """Each launch waits for the previous one, since a caller's queue may be out-of-order."""
    awaited, events = earlier + queue.last, []
    for kernel, slots, sizes, shape in launches:
        kernel.set_args(*(buffers[name] for name in slots), *sizes)
        awaited = queue.last = [cl.enqueue_nd_range_kernel(queue.commands, kernel, *shape, wait_for=awaited)]
        events += awaited
    return events


@cache
def open_backend(number: int | None) -> OpenClBackend:
    return OpenClBackend(choose_device(number))
