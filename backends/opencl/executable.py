"""A Plan at one set of lengths, and the three ways to run it: direct, checked and timed."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

import numpy as np
import pyopencl as cl
from pyopencl.array import Array as DeviceArray

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.opencl.binding import Binding
from tuner.backends.opencl.queues import Queue
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import FAULT, Launch, Plan

_MOST_HELD_LAUNCHES = 256
"""In a timed batch. A driver whose queue is full would wait for a batch that has not been let go."""


class Queues(Protocol):
    """A backend's own queues."""

    @property
    def queue(self) -> Queue: ...

    @property
    def profiling_queue(self) -> Queue: ...


class OpenClExecutable:
    def __init__(self, backend: Queues, plan: Plan, trial: bool, clock: Array | None, lengths: Lengths) -> None:
        self._backend, self._plan, self._trial, self._clock, self._lengths = backend, plan, trial, clock, lengths
        self._slots = [slot.at(lengths) for slot in (*plan.inputs, *plan.written)]
        self._has_work = any(not isinstance(step, Launch) or lengths[step.when] > 0 for step in plan.steps)

    def _binding(self, queue: Queue) -> Binding:
        if self not in queue.loaded:
            queue.loaded[self] = Binding(queue, self._plan, self._trial, self._lengths, self._slots)
        binding: Binding = queue.loaded[self]
        return binding

    def run(self, *arrays: Any) -> bool:
        """Runs on the queue of the last device array, to which `DeviceMemory` has bound them all, or on our own."""
        slots = self._slots
        resident: list[Any] = [array for array in arrays if isinstance(array, DeviceArray)]
        if len(arrays) != len(slots):
            return False
        if not all(isinstance(a, DeviceArray) or s.fits(a) for s, a in zip(slots, arrays, strict=True)):
            return False
        if not self._has_work:
            return True
        if self._clock is None:
            self._run_on(Queue.of(resident[-1].queue) if resident else self._backend.queue, arrays, None)
            return True
        queue, log = self._backend.profiling_queue, list[int]()
        with queue.driver:
            self._backend.queue.commands.finish()
            self._run_on(queue, arrays, log)
            queue.commands.finish()
            for owner, event in _logged(log):
                self._clock[owner] += event.profile.end - event.profile.start
        return True

    def _run_on(self, queue: Queue, arrays: Sequence[Any], log: list[int] | None) -> None:
        inputs, staging = len(self._plan.inputs), queue.staging
        with queue.driver, queue.launching:
            binding, buffers, earlier = self._binding(queue), [], list[cl.Event]()
            mirrors = iter(queue.mirrors.take([array.nbytes for array in arrays if isinstance(array, np.ndarray)]))
            try:
                for position, (slot, array) in enumerate(zip(self._slots, arrays, strict=True)):
                    if isinstance(array, DeviceArray):
                        buffers.append(queue.buffer_of(array))
                        earlier += array.events
                        continue
                    buffers.append(next(mirrors))
                    if position < inputs or slot == FAULT or self._trial:
                        earlier += staging.send(buffers[-1], array, queue.last)
                done = [binding.enqueue(queue, [each.int_ptr for each in (*buffers, *earlier)], log=log)]
                for array, buffer in zip(arrays[inputs:], buffers[inputs:], strict=True):
                    if isinstance(array, DeviceArray):
                        array.events[:] = done  # `add_event` would wait once there are a dozen
                    else:
                        staging.receive(array, buffer, 0, done)
            finally:
                staging.finish()

    def direct(self, arrays: Sequence[Any]) -> list[Any] | None:
        """The first call on a queue takes the checked path, which looks at the queue's device and makes the binding."""
        try:
            binding: Binding = arrays[0].queue._tuner_queue.loaded[self]
            return binding.direct(*arrays)
        except (AttributeError, LookupError, cl.Error):
            return None

    def timer(self, calls: Iterator[Sequence[Array]]) -> Callable[[int], float]:
        """A launch's own events read about 5 us on a GPU however short it is, so batches are timed from end to end."""
        queue, uploaded = self._backend.profiling_queue, dict[tuple[int, int], cl.Buffer]()
        batch = max(1, _MOST_HELD_LAUNCHES // max(1, len(self._plan.launches)))

        def buffer_of(array: Any) -> Any:
            if isinstance(array, DeviceArray):
                return queue.buffer_of(array)
            if (key := (array.ctypes.data, array.nbytes)) not in uploaded:
                uploaded[key] = queue.upload(array)
            return uploaded[key]

        def seconds_per_run(runs: int) -> float:
            with queue.driver, queue.launching:
                self._backend.queue.commands.finish()
                each_run = [list(map(buffer_of, arrays)) for arrays in islice(calls, runs)]
                return sum(self._batch_seconds(queue, each_run[n : n + batch]) for n in range(0, runs, batch)) / runs

        seconds_per_run(1)
        return seconds_per_run

    def _batch_seconds(self, queue: Queue, runs: Sequence[Sequence[Any]]) -> float:
        """The batch is held back until all of it is enqueued, so that the device never waits for Python."""
        binding, log, gate = self._binding(queue), list[int](), cl.UserEvent(queue.context)
        first, *others = ([buffer.int_ptr for buffer in buffers] for buffers in runs)
        # A block may wait for the device, and so may freeing a buffer.
        never_waits = binding.has_temporaries(queue) and all(isinstance(step, Launch) for step in self._plan.steps)
        is_held = never_waits and bool(others)
        try:
            done = binding.enqueue(queue, first + [gate.int_ptr] * is_held, log=log)
            for handles in others:
                done = binding.enqueue(queue, handles)
        finally:
            gate.set_status(cl.command_execution_status.COMPLETE)
        queue.commands.finish()
        launches = _logged(log)
        return float(done.profile.end - launches[0][1].profile.start) * 1e-9 if launches else 0.0


def _logged(log: Sequence[int]) -> list[tuple[int, cl.Event]]:
    return [(owner, cl.Event.from_int_ptr(handle, False)) for owner, handle in zip(log[::2], log[1::2], strict=True)]
