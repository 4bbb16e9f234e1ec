"""Binds a Plan to the native entry points, for one queue and one set of lengths."""

import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyopencl as cl

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.opencl.arrays import layout_of
from tuner.backends.opencl.native import OBJECTS, entries
from tuner.backends.opencl.queues import Queue
from tuner.backends.opencl.translate import launch_shape
from tuner.backends.runtime.plan import Block, Copy, Launch, Plan, Slot, Step
from tuner.errors import DeviceError

_LAUNCH, _COPY, _BLOCK, _NO_FLAG = 0, 1, 2, 2
_KEEPS_GIL_UP_TO = 16
"""Launches. Releasing the GIL costs more than enqueueing a few."""
_identities = itertools.count(1)


class Resident:
    """A plan on a queue: its constants, and a kernel object for each launch, which keeps that launch's arguments."""

    def __init__(self, queue: Queue, plan: Plan, trial: bool) -> None:
        built = [queue.programs.built(launch.kernel, trial) for launch in plan.launches]
        self.kernels = [(cl.Kernel(program, name), takes_any_group) for program, name, takes_any_group in built]
        self.constants = {name: queue.upload(table) for name, table in plan.constants.items()}
        self.holder = np.zeros(1, np.int64)  # the identity of the binding whose arguments the kernels hold

    @classmethod
    def of(cls, queue: Queue, plan: Plan, trial: bool) -> "Resident":
        if plan not in queue.loaded:
            queue.loaded[plan] = cls(queue, plan, trial)
        resident: Resident = queue.loaded[plan]
        return resident


class Binding:
    """It holds no reference to its queue, which holds it."""

    def __init__(self, queue: Queue, plan: Plan, trial: bool, lengths: Lengths, slots: Sequence[Slot]) -> None:
        """`slots` are the plan's arrays at these lengths. The queue's `launching` lock must be held."""
        self._resident = resident = Resident.of(queue, plan, trial)
        self._temporaries, self._arrays = [lengths[slot.nbytes] for slot in plan.temporaries], len(slots)
        for nbytes in (*self._temporaries, *(slot.nbytes for slot in slots)):
            queue.check_allocation(nbytes)
        fixed = {slot.name: queue.allocate(lengths[slot.nbytes]) for slot in plan.tables} | resident.constants
        records = _Records(plan, lengths, [slot.name for slot in (*slots, *plan.temporaries)], fixed)
        steps = records.of(plan.steps, iter(resident.kernels), is_outermost=True)
        self._values, self._generation = np.array(records.values, np.int64), np.full(1, -1, np.int64)

        def packed(arrays: int, identity: int, steps: Sequence[int]) -> tuple[Any, ...]:
            is_long = records.has_blocks or len(plan.launches) > _KEEPS_GIL_UP_TO
            head = queue.commands.int_ptr, queue.is_in_order, arrays, self._values.ctypes.data, is_long
            words = *head, resident.holder.ctypes.data, identity, len(steps), *steps
            return _packed(words), None, self._values, resident, fixed

        if records.filling:
            _ended(queue, entries()[0](packed(0, 0, records.filling))(None, *(event.int_ptr for event in queue.last)))
        # A block that is skipped sets no arguments, so a plan with blocks sets them all in every run.
        own = packed(len(slots), 0 if records.has_blocks else next(_identities), steps)
        self._enqueue: Callable[..., int] = entries()[0](own)
        self.direct: Callable[..., list[Any] | None] = lambda *arrays: None
        """See `Executable.direct`."""
        is_plain = not (records.has_blocks or plan.checks_indices) and all(slot.nbytes for slot in slots)
        if queue.is_in_order and is_plain:
            self.direct = self._direct(queue, own, len(plan.inputs), slots)

    def _direct(self, queue: Queue, plan: tuple[Any, ...], inputs: int, slots: Sequence[Slot]) -> Callable[..., Any]:
        allocate = partial(cl.Buffer, queue.context, cl.mem_flags.READ_WRITE)
        objects = [queue.last, queue.launching.locked, *OBJECTS.values()]
        for _, shape, dtype in slots:
            layout = layout_of(shape, dtype) | {"context": queue.context}
            also = np.dtype(np.int8) if dtype == "bool" else layout["dtype"]  # what pyopencl's comparisons give
            objects += shape, layout["strides"], layout["dtype"], also, layout, layout["nbytes"], allocate
        words, generations = np.frombuffer(plan[0], np.int64), (queue.temporaries.generation, self._generation)
        head = words.ctypes.data, inputs, *(each.ctypes.data for each in generations)
        return entries()[1]((_packed((*head, *map(id, objects))), plan, generations, objects))

    def has_temporaries(self, queue: Queue) -> bool:
        """Whether the next run allocates and frees none."""
        return bool(self._generation[0] == queue.temporaries.generation[0])

    def enqueue(self, queue: Queue, handles: Sequence[int], log: list[int] | None = None) -> cl.Event:
        """Enqueues the plan, and returns its last event. The queue's `launching` lock must be held.

        `handles` has each array's buffer, then the events to wait for. The `log` gets each launch's owner and event.
        """
        if not self.has_temporaries(queue):
            generation = queue.temporaries.generation[0]
            buffers = queue.temporaries.take(self._temporaries)
            self._values[self._arrays : self._arrays + len(buffers)] = [buffer.int_ptr for buffer in buffers]
            self._generation[0], self._resident.holder[0] = generation, 0
        busy = () if queue.is_in_order else [event.int_ptr for event in queue.last]  # with the temporaries
        return _ended(queue, self._enqueue(log, *handles, *busy))


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def _ended(queue: Queue, result: int) -> cl.Event:
    if result < 0:
        codes: Any = cl.status_code
        raise DeviceError(f"{queue.device.model}: a launch failed with {codes.to_string(result, '%d')}")
    queue.last[:] = [event := cl.Event.from_int_ptr(result, False)]
    return event


class _Records:
    """Writes steps as words, which refer to buffers and sizes by their place in `values`."""

    def __init__(self, plan: Plan, lengths: Lengths, changing: Sequence[str], fixed: dict[str, cl.Buffer]) -> None:
        self._plan, self._lengths, self._arrays = plan, lengths, len(plan.inputs) + len(plan.written)
        self._places = {name: place for place, name in enumerate((*changing, *fixed))}
        self.values = [0] * len(changing) + [buffer.int_ptr for buffer in fixed.values()]
        self.filling: list[int] = []  # the launches that fill tables
        self.has_blocks = False

    def of(self, steps: Iterable[Step], kernels: Iterator[tuple[cl.Kernel, bool]], is_outermost: bool) -> list[int]:
        lengths, places, words, ending = self._lengths, self._places, list[int](), None
        for step in steps:
            if isinstance(step, Block):
                inner, self.has_blocks, ending = self.of(step.steps, kernels, False), True, None
                test = (0, _NO_FLAG) if step.flag is None else (places[step.flag], not step.wanted)
                words += (_BLOCK, lengths[step.most], *test, len(inner), *inner)
            elif isinstance(step, Copy):
                nbytes, source_step, target_step = lengths.of(step[2:])
                if nbytes > 0:
                    words += (_COPY, nbytes, places[step.source], source_step, places[step.target], target_step)
                    ending = None
            else:
                assert isinstance(step, Launch)
                kernel = next(kernels)
                if lengths[step.when] <= 0:
                    continue
                if self._plan.fills_tables(step):
                    self.filling += self._launch(step, *kernel)
                else:
                    ending = len(words) + 3  # the word that says whether the launch ends the plan
                    words += self._launch(step, *kernel)
        if is_outermost and ending:
            words[ending] = True
        return words

    def _launch(self, launch: Launch, kernel: cl.Kernel, takes_any_group: bool) -> list[int]:
        signature, lengths = launch.signature, self._lengths
        items, group = launch_shape(signature, [lengths[extent] for extent, _ in signature.grid])
        arguments = [(position, 8, self._places[name]) for position, name in enumerate(launch.slots)]
        for position, each in enumerate(signature.sizes, len(arguments)):
            arguments.append((position, each.type.itemsize, len(self.values)))
            self.values.append(lengths[each.size])
        arguments.sort(key=lambda argument: argument[2])
        shape = len(items), *(*items, 1)[:2], *((0, 0) if takes_any_group else (*group, 1)[:2])
        counts = sum(place < self._arrays for _, _, place in arguments), len(arguments)
        return [_LAUNCH, kernel.int_ptr, launch.owner, False, *shape, *counts, *(n for each in arguments for n in each)]
