"""Binds a Plan to the native entry (`entry.ll`) and the thread pool (`pool.ll`)."""

import ctypes
import hashlib
import os
import string
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tuner.backends.cpu.builtin import TYPE_OFFSET, builtin, imports_of
from tuner.backends.cpu.host import MAX_THREADS, Cpu, host_cpu
from tuner.backends.cpu.library import Library
from tuner.backends.cpu.translate import instruction_set
from tuner.backends.ir.sizes.lengths import Evaluator, Lengths
from tuner.backends.runtime.output_pool import ALIGNMENT, Array, aligned_empty, workspace
from tuner.backends.runtime.plan import Block, Code, Copy, Launch, Plan, Shape, Step

_CONTIGUOUS_AND_ALIGNED = 0x101
_WRITEABLE = 0x400
_COPY, _BLOCK, _CLOCK, _NO_FLAG = 1, 2, 3, 2
_OPENMP = ("GOMP_parallel", "omp_get_thread_num", "omp_get_max_threads")
_BYTE = np.dtype(np.uint8)
_KEEPS_GIL_BELOW = 32 << 10
"""A plan keeps the GIL if all its arrays have fewer bytes than this: releasing it would cost more than the work."""
_POOLS_WORKSPACE_FROM = 8 << 20
"""Larger workspaces are pooled: malloc may map them on every call, and page faults cost more than most kernels."""

_saved_runtimes: dict[str, bytes] = {}


def _source(name: str, cpu: Cpu) -> str:
    isa = instruction_set(cpu)
    return string.Template(Path(__file__).with_name(name).read_text()).substitute(
        max_threads=MAX_THREADS,
        pause=isa.pause,
        pause_declaration=isa.pause_declaration,
        object_head=object.__basicsize__,
        type_offset=TYPE_OFFSET,
    )


def pool_source(cpu: Cpu) -> str:
    return _source("pool.ll", cpu) + _source("float_mode_arm.ll" if cpu.is_arm else "float_mode_x86.ll", cpu)


def runtime_source(cpu: Cpu) -> str:
    return f"{pool_source(cpu)}\n{_source('entry.ll', cpu)}"


def runtime_object(cpu: Cpu) -> tuple[str, bytes]:
    """Returns the digest of the native runtime's source, and its object code."""
    source = runtime_source(cpu)
    digest = hashlib.sha256(source.encode()).hexdigest()
    if cpu == host_cpu() and digest in _saved_runtimes:
        return digest, _saved_runtimes[digest]
    from tuner.backends.cpu.jit import cached_objects

    return digest, cached_objects([(source, "none")], cpu)[0]


def offer_runtime(digest: str, code: bytes) -> None:
    """Registers a saved program's runtime, which this CPU must support. If the digest matches, none is compiled."""
    _saved_runtimes[digest] = code


@cache
def _runtime() -> Library:
    python = imports_of(runtime_source(host_cpu()), "Py", ctypes.pythonapi)
    library = Library(runtime_object(host_cpu())[1], ("call_plan", "reset_pool", "use_openmp"), python)
    reset = ctypes.PYFUNCTYPE(None)(library["reset_pool"])
    reset()
    os.register_at_fork(after_in_child=reset)
    return library


@cache
def _entry() -> Callable[[tuple[Any, ...]], Callable[..., bool]]:
    """Returns a function that binds the entry point to a plan's records."""
    return builtin(_runtime(), "call_plan")


@cache
def share_threads_with(library: str) -> None:
    """From now on, runs all kernels on the threads of the OpenMP runtime that a library is linked to, if it has one.

    A forked child goes back to our own threads, since OpenMP's do not survive a fork.
    """
    functions = [getattr(ctypes.CDLL(library), name, None) for name in _OPENMP]
    if all(functions):
        ctypes.PYFUNCTYPE(None, *[ctypes.c_void_p] * len(_OPENMP))(_runtime()["use_openmp"])(*functions)


def lay_out(sizes: Sequence[int]) -> tuple[list[int], int]:
    """Returns a cache-line-aligned offset for each buffer size, and the total size in bytes."""
    *offsets, total = accumulate((nbytes + -nbytes % ALIGNMENT for nbytes in sizes), initial=0)
    return offsets, total


def _aligned(table: Array) -> Array:
    """Makes a table contiguous and cache-line-aligned. Packed weights already are, so they are not copied."""
    if table.flags.c_contiguous and table.ctypes.data % ALIGNMENT == 0:
        return table
    copy = aligned_empty(table.shape, table.dtype)
    copy[...] = table
    return copy


class _Sized(NamedTuple):
    """Where a kernel's sizes are among the values of the `Evaluator`."""

    address: int
    buffers: int
    tasks: int
    arguments: slice
    scratch: slice


# The steps of a plan, with each size as its position among those values, and each slot as its place.


class _Launch(NamedTuple):
    when: int
    kernel: _Sized
    slots: list[int]
    owner: int


class _Copy(NamedTuple):
    sizes: slice
    source: int
    target: int


class _Block(NamedTuple):
    most: int
    flag: int | None
    wanted: bool
    steps: list["_Step"]


_Step: TypeAlias = _Launch | _Copy | _Block


class Binding:
    """Writes a plan's records for one set of lengths after another."""

    def __init__(self, plan: Plan, libraries: Sequence[Library], threads: int, clock: Array | None = None) -> None:
        self._plan, self._threads, self._sizes = plan, threads, Evaluator()
        sizes, slots = self._sizes, (*plan.inputs, *plan.written)
        self._arrays = [(sizes.places(slot.shape), np.dtype(slot.dtype)) for slot in slots]
        self._array_bytes = sizes.places(slot.nbytes for slot in slots)
        self._temporaries, self._tables = (
            sizes.places(s.nbytes for s in own) for own in (plan.temporaries, plan.tables)
        )
        constants = {name: _aligned(table) for name, table in plan.constants.items()}
        self._addresses = [table.ctypes.data for table in constants.values()]
        names = [*(slot.name for slot in (*slots, *plan.temporaries, *plan.tables)), *constants]
        places, kernels = {name: number for number, name in enumerate(names)}, dict[Code, _Sized]()
        self._filling: list[_Step] = []
        remaining, self._has_blocks = iter(libraries), any(isinstance(step, Block) for step in plan.steps)

        def placed(steps: Iterable[Step]) -> Iterator[_Step]:
            for step in steps:
                if isinstance(step, Copy):
                    yield _Copy(sizes.places(step[2:]), places[step.source], places[step.target])
                elif isinstance(step, Block):
                    flag = None if step.flag is None else places[step.flag]
                    yield _Block(sizes.place(step.most), flag, step.wanted, list(placed(step.steps)))
                else:
                    assert isinstance(step, Launch)
                    (_, buffers, arguments, scratch, ((tasks, _),)), library = step.signature, next(remaining)
                    if step.kernel not in kernels:  # a network repeats its layers
                        numbers = sizes.places(each.size for each in arguments), sizes.places(n for n, _ in scratch)
                        kernels[step.kernel] = _Sized(library["kernel"], len(buffers), sizes.place(tasks), *numbers)
                    buffer_places = [places[name] for name in step.slots]
                    own = _Launch(sizes.place(step.when), kernels[step.kernel], buffer_places, step.owner)
                    if plan.fills_tables(step):
                        self._filling.append(own)
                    else:
                        yield own

        self._running = list(placed(plan.steps))
        self._kept, self._entry, self._clock = (constants, self._arrays, libraries, clock), _entry(), clock

    def at(self, lengths: Lengths) -> Callable[..., bool]:
        """A built-in function that runs the plan; see `Executable.run`. The plan's tables are filled now."""
        values, count = self._sizes(lengths), len(self._arrays)
        offsets, workspace_bytes = lay_out(values[self._temporaries])
        is_long = self._has_blocks or max(workspace_bytes, *values[self._array_bytes], 0) >= _KEEPS_GIL_BELOW
        arrays = [(values[shape], dtype) for shape, dtype in self._arrays]
        if is_pooled := workspace_bytes > _POOLS_WORKSPACE_FROM:
            arrays.append(((workspace_bytes,), _BYTE))
        starts, table_bytes = lay_out(values[self._tables])
        tables = aligned_empty((table_bytes,), _BYTE) if starts else None
        first = 0 if tables is None else tables.ctypes.data
        addresses = [first + start for start in starts] + self._addresses

        def function(steps: Sequence[_Step], arrays: Sequence[tuple[Shape, Any]], scratch_at: int) -> Any:
            words: list[int] = []
            for position, (shape, dtype) in enumerate(arrays):
                flags = _CONTIGUOUS_AND_ALIGNED | (_WRITEABLE if position >= len(self._plan.inputs) else 0)
                words += (id(dtype), flags, len(shape), *shape)
            zero = len(arrays) + 1
            places = [*zip(range(count), repeat(0)), *zip(repeat(count), offsets), *zip(repeat(zero), addresses)]
            start = len(words)
            scratch_bytes = self._add_steps(words, steps, values, places, zero, scratch_at)
            head = len(arrays), id(np.ndarray), scratch_at + scratch_bytes, is_long, len(words) - start
            records = struct.pack(f"{len(head) + len(words)}q", *head, *words)
            return self._entry((records, tables, self._kept))

        if self._filling:
            function(self._filling, [], 0)()
        run: Callable[..., bool] = function(self._running, arrays, 0 if is_pooled else workspace_bytes)
        return (lambda *given: run(*given, workspace(workspace_bytes))) if is_pooled else run

    def _add_steps(
        self,
        words: list[int],
        steps: Sequence[_Step],
        values: Sequence[int],
        places: Sequence[tuple[int, int]],
        zero: int,
        scratch_at: int,
    ) -> int:
        """Appends their records, and returns the bytes of scratch that they need. `zero` is the base that holds 0."""
        written: dict[int, tuple[Shape, list[int]]] = {}
        scratch_bytes = 0
        head: Shape
        for step in steps:
            if isinstance(step, _Launch):
                when, kernel, slots, owner = step
                if values[when] <= 0:
                    continue
                if kernel.tasks not in written:
                    (starts, stride), tasks = lay_out(values[kernel.scratch]), values[kernel.tasks]
                    numbers, threads = [*values[kernel.arguments], *starts], min(self._threads, tasks)
                    scratch_bytes, tail = max(scratch_bytes, stride * threads), [zero] * (2 * len(numbers))
                    tail[1::2] = numbers
                    head = kernel.address, tasks, threads, scratch_at, stride, kernel.buffers + len(numbers)
                    written[kernel.tasks] = head, tail
                head, tail = written[kernel.tasks]
                if self._clock is not None:
                    words += (_CLOCK, time.CLOCK_MONOTONIC, total := self._clock[owner:].ctypes.data, -1)
                words += head
                for slot in slots:
                    words += places[slot]
                words += tail
                if self._clock is not None:
                    words += (_CLOCK, time.CLOCK_MONOTONIC, total, 1)
            elif isinstance(step, _Copy):
                nbytes, source_step, target_step = values[step.sizes]
                if nbytes > 0:
                    words += (_COPY, nbytes, *places[step.source], source_step, *places[step.target], target_step)
            else:
                inner: list[int] = []
                scratch_bytes = max(scratch_bytes, self._add_steps(inner, step.steps, values, places, zero, scratch_at))
                test = (zero, 0, _NO_FLAG) if step.flag is None else (*places[step.flag], not step.wanted)
                words += (_BLOCK, values[step.most], *test, len(inner), *inner)
        return scratch_bytes
