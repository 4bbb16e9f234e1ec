"""An OpenCL device as a backend."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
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
from tuner.backends.runtime.plan import FAULT, Block, Copy, Launch, Plan, Step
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
            with self.queue.driver:
                _on_queue(self.queue, plan, trial)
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


class _Prepared(NamedTuple):
    """The parts of a launch that are the same in every run."""

    kernel: cl.Kernel
    slots: list[str]
    sizes: list[Any]
    shape: tuple[tuple[int, ...], tuple[int, ...] | None]
    owner: int


class _Block(NamedTuple):
    """A `Block` at one set of lengths."""

    steps: list["_Step"]
    most: int
    flag: str | None
    wanted: bool


_Step = _Prepared | Copy | _Block


def _on_queue(queue: Queue, plan: Plan, trial: bool) -> tuple[list[Built], dict[str, cl.Buffer]]:
    """Returns the plan's kernels and constant buffers, created once for each queue."""
    if plan not in queue.loaded:
        built = [queue.programs.built(launch.kernel, trial) for launch in plan.launches]
        queue.loaded[plan] = built, {name: queue.upload(table) for name, table in plan.constants.items()}
    loaded: tuple[list[Built], dict[str, cl.Buffer]] = queue.loaded[plan]
    return loaded


class OpenClExecutable:
    """A plan that runs on the queue of its last device array, or without one on the backend's queue.

    `DeviceMemory` has already bound every device array to the call's queue.
    """

    def __init__(self, backend: OpenClBackend, plan: Plan, trial: bool, clock: Array | None, lengths: Lengths) -> None:
        self._backend, self._plan, self._trial, self._clock, self._lengths = backend, plan, trial, clock, lengths
        self._slots = [slot.at(lengths) for slot in (*plan.inputs, *plan.written)]
        self._temporaries = [lengths[slot.nbytes] for slot in plan.temporaries]
        self._has_work = any(not isinstance(step, Launch) or lengths[step.when] > 0 for step in plan.steps)

    def run(self, *arrays: Any) -> bool:
        plan, slots = self._plan, self._slots
        if len(arrays) != len(slots):
            return False
        resident: list[Any] = [array for array in arrays if isinstance(array, DeviceArray)]
        if not all(isinstance(a, DeviceArray) or s.fits(a) for s, a in zip(slots, arrays, strict=True)):
            return False
        if not self._has_work:
            return True
        queue = Queue.of(resident[-1].queue) if resident else self._backend.queue
        with queue.driver:
            buffers = self._buffers(queue, arrays)
            earlier = [event for array in resident for event in array.events]
            commands = self._launch(queue, buffers, earlier, 1 if self._clock is None else None)
            done = [event for _, event in commands[-1:]]
            if self._clock is not None:
                queue.commands.finish()
                for step, event in commands:
                    if isinstance(step, _Prepared):
                        self._clock[step.owner] += event.profile.end - event.profile.start
            for slot, array in zip(plan.written, arrays[len(plan.inputs) :], strict=True):
                if isinstance(array, DeviceArray):
                    array.events[:] = done  # `add_event` would wait once there are a dozen
                elif array.size:
                    cl.enqueue_copy(queue.commands, array, buffers[slot.name], wait_for=done)
        return True

    def timer(self, calls: Iterator[Sequence[Array]]) -> Callable[[int], float]:
        queue, uploaded = self._backend.queue, dict[tuple[int, int], cl.Buffer]()

        def buffer_of(array: Any) -> Any:
            if isinstance(array, DeviceArray):
                return queue.buffer_of(array)
            if (key := (array.ctypes.data, array.nbytes)) not in uploaded:
                uploaded[key] = queue.upload(array)
            return uploaded[key]

        def buffers_of(arrays: Sequence[Array]) -> dict[str, cl.Buffer]:
            return {slot.name: buffer_of(array) for slot, array in zip(self._slots, arrays, strict=True)}

        def seconds_per_run(runs: int) -> float:
            with queue.driver:
                each_run = list(map(buffers_of, islice(calls, runs)))
                events = [event for buffers in each_run for _, event in self._launch(queue, buffers, [], None)]
                queue.commands.finish()
                return float(sum(event.profile.end - event.profile.start for event in events) * 1e-9 / runs)

        seconds_per_run(1)
        return seconds_per_run

    def _loaded(self, queue: Queue) -> tuple[list[_Step], dict[str, cl.Buffer]]:
        """Returns the plan's steps, constants and filled tables, created once for each queue."""
        if self not in queue.loaded:
            (kernels, constants), filling = _on_queue(queue, self._plan, self._trial), list[_Step]()
            steps = list(self._prepared(self._plan.steps, iter(kernels), filling))
            constants = constants | {
                slot.name: queue.allocate(self._lengths[slot.nbytes]) for slot in self._plan.tables
            }
            list(_enqueued(queue, filling, constants))
            queue.loaded[self] = steps, constants
        loaded: tuple[list[_Step], dict[str, cl.Buffer]] = queue.loaded[self]
        return loaded

    def _prepared(self, steps: Iterable[Step], kernels: Iterator[Built], filling: list[_Step]) -> Iterator[_Step]:
        """`kernels` has one for each launch. Those that fill tables go to `filling`."""
        lengths = self._lengths
        for step in steps:
            if isinstance(step, Block):
                yield _Block(list(self._prepared(step.steps, kernels, filling)), lengths[step.most], *step[2:])
            elif isinstance(step, Copy):
                if lengths[step.nbytes] > 0:
                    yield Copy(step.source, step.target, *lengths.of(step[2:]))
            else:
                assert isinstance(step, Launch)
                (built, takes_any_group), signature = next(kernels), step.signature
                if lengths[step.when] <= 0:
                    continue
                items, group = launch_shape(signature, [lengths[extent] for extent, _ in signature.grid])
                typed = [each.type.dtype.type(lengths[each.size]) for each in signature.sizes]
                prepared = _Prepared(built, step.slots, typed, (items, None if takes_any_group else group), step.owner)
                if self._plan.fills_tables(step):
                    filling.append(prepared)
                else:
                    yield prepared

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

    def _launch(
        self, queue: Queue, given: dict[str, cl.Buffer], earlier: list[cl.Event], kept: int | None
    ) -> list[tuple[_Step, cl.Event]]:
        """Returns the last `kept` commands, or all of them."""
        temporaries = self._plan.temporaries
        with queue.launching:
            steps, constants = self._loaded(queue)
            allocated = queue.temporaries(self._temporaries)
            buffers = (
                constants | given | {slot.name: buffer for slot, buffer in zip(temporaries, allocated, strict=True)}
            )
            queue.last = earlier + queue.last
            return list(deque(_enqueued(queue, steps, buffers), kept))


def _enqueued(
    queue: Queue, steps: Sequence[_Step], buffers: dict[str, cl.Buffer], iteration: int = 0
) -> Iterator[tuple[_Step, cl.Event]]:
    """Each command waits for the previous one, since a caller's queue may be out-of-order.

    OpenCL 1.2 has no loop on the device, so the host enqueues each iteration, and reads a block's flag before it.
    """
    commands = queue.commands
    for step in steps:
        if isinstance(step, _Block):
            for number in range(step.most):
                if step.flag:
                    cl.enqueue_copy(commands, truth := np.zeros(1, bool), buffers[step.flag], wait_for=queue.last)
                    if bool(truth[0]) != step.wanted:
                        break
                yield from _enqueued(queue, step.steps, buffers, number)
            continue
        if isinstance(step, Copy):
            starts = iteration * step.source_step, iteration * step.target_step
            span: Any = {"byte_count": step.nbytes, "src_offset": starts[0], "dst_offset": starts[1]}
            ends = buffers[step.target], buffers[step.source]
            event = cl.enqueue_copy(commands, *ends, **span, wait_for=queue.last)
        else:
            step.kernel.set_args(*(buffers[name] for name in step.slots), *step.sizes)
            event = cl.enqueue_nd_range_kernel(commands, step.kernel, *step.shape, wait_for=queue.last)
        queue.last = [event]
        yield step, event


@cache
def open_backend(number: int | None) -> OpenClBackend:
    return OpenClBackend(choose_device(number))
