"""Binds a Plan to the native entry (`entry.ll`) and the thread pool (`pool.ll`)."""

import ctypes
import hashlib
import math
import os
import re
import string
import struct
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate
from pathlib import Path

import numpy as np

from tuner.backends.cpu.host import MAX_THREADS, Cpu, host_cpu
from tuner.backends.cpu.jit import Library, cached_object
from tuner.backends.cpu.translate import instruction_set
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.output_pool import ALIGNMENT, POOL_BYTES, Array, aligned_empty, allocator
from tuner.backends.runtime.plan import Code, Plan

_METH_FASTCALL = 0x80
_CONTIGUOUS_AND_ALIGNED = 0x101
_WRITEABLE = 0x400
_BYTE = np.dtype(np.uint8)
_KEEPS_GIL_BELOW = 32 << 10
"""A plan keeps the GIL if all its arrays have fewer bytes than this: releasing it would cost more than the work."""
_POOLS_WORKSPACE_FROM = 8 << 20
"""Larger workspaces are pooled: malloc may map them on every call, and page faults cost more than most kernels."""

_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_saved_runtimes: dict[str, bytes] = {}


def _source(name: str, cpu: Cpu) -> str:
    isa = instruction_set(cpu)
    return string.Template(Path(__file__).with_name(name).read_text()).substitute(
        max_threads=MAX_THREADS,
        pause=isa.pause,
        pause_declaration=isa.pause_declaration,
        object_head=object.__basicsize__,
        type_offset=object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p),
    )


def pool_source(cpu: Cpu) -> str:
    return _source("pool.ll", cpu) + _source("float_mode_arm.ll" if cpu.is_arm else "float_mode_x86.ll", cpu)


def runtime_source(cpu: Cpu) -> str:
    return f"{pool_source(cpu)}\n{_source('entry.ll', cpu)}"


def runtime_object(cpu: Cpu) -> tuple[str, bytes]:
    """Returns the digest of the native runtime's source, and its object code."""
    source = runtime_source(cpu)
    digest = hashlib.sha256(source.encode()).hexdigest()
    return digest, (cpu == host_cpu() and _saved_runtimes.get(digest)) or cached_object(source, cpu, "none")


def offer_runtime(digest: str, code: bytes) -> None:
    """Registers a saved program's runtime, which this CPU must support. If the digest matches, none is compiled."""
    _saved_runtimes[digest] = code


@cache
def _method() -> int:
    """Loads the runtime, and returns the address of the `PyMethodDef` of its entry point."""
    source = runtime_source(host_cpu())
    python = {
        name: ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value or 0
        for name in re.findall(r"^declare .* @(Py\w+)", source, re.MULTILINE)
    }
    library = Library(runtime_object(host_cpu())[1], ("call_plan", "reset_pool"), python)
    reset = ctypes.PYFUNCTYPE(None)(library["reset_pool"])
    reset()
    os.register_at_fork(after_in_child=reset)
    method = _MethodDef(b"run", library["call_plan"], _METH_FASTCALL, None)
    # Never released: workers run this code until the process ends.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, method)))
    return ctypes.addressof(method)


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


class Binding:
    """The part of a plan's records that is the same at all lengths."""

    def __init__(self, plan: Plan, libraries: Sequence[Library], threads: int) -> None:
        self._plan, self._threads = plan, threads
        self._arrays = [(slot, np.dtype(slot.dtype)) for slot in (*plan.inputs, *plan.written)]
        self._temporaries = [slot.nbytes for slot in plan.temporaries]
        self._constants = {name: _aligned(table) for name, table in plan.constants.items()}
        self._addresses = [table.ctypes.data for table in self._constants.values()]
        names = [*(slot.name for slot, _ in self._arrays), *self._constants, *(slot.name for slot in plan.temporaries)]
        places = {name: number for number, name in enumerate(names)}
        self._launches = [
            (launch.when, launch.kernel, library["kernel"], [places[name] for name in launch.slots])
            for launch, library in zip(plan.launches, libraries, strict=True)
        ]
        self._kept = self._constants, self._arrays, libraries

    def at(self, lengths: Lengths) -> Callable[..., bool]:
        """A built-in function that runs the plan; see `Executable.run`."""
        offsets, workspace_bytes = lay_out(lengths.of(self._temporaries))
        arrays = [(lengths.of(slot.shape), dtype) for slot, dtype in self._arrays]
        is_long = workspace_bytes >= _KEEPS_GIL_BELOW or any(
            math.prod(shape) * dtype.itemsize >= _KEEPS_GIL_BELOW for shape, dtype in arrays
        )
        # A power of two lets calls of many sizes share a few blocks. Pages that are never touched cost nothing.
        pooled = [((1 << (workspace_bytes - 1).bit_length(),), _BYTE)] * (workspace_bytes > _POOLS_WORKSPACE_FROM)
        if workspace_bytes > POOL_BYTES // 2:
            pooled = [((workspace_bytes,), _BYTE)]
        workspace, zero = len(arrays), len(arrays) + len(pooled) + 1
        places = [(base, 0) for base in range(workspace)] + [(zero, address) for address in self._addresses]
        places += [(workspace, offset) for offset in offsets]

        words: list[int] = []
        for position, (shape, dtype) in enumerate(arrays + pooled):
            flags = _CONTIGUOUS_AND_ALIGNED | (_WRITEABLE if position >= len(self._plan.inputs) else 0)
            words += [id(dtype), flags, len(shape), *shape]
        scratch_at, scratch_bytes, launches = 0 if pooled else workspace_bytes, 0, 0
        sized: dict[Code, tuple[list[int], list[int]]] = {}  # a network repeats its layers
        for when, kernel, address, slots in self._launches:
            if lengths[when] <= 0:
                continue
            if kernel not in sized:
                _, _, sizes, scratch, ((extent, _),) = kernel.signature
                starts, stride = lay_out([lengths[nbytes] for nbytes, _ in scratch])
                numbers, threads = [lengths[each.size] for each in sizes] + starts, min(self._threads, lengths[extent])
                scratch_bytes = max(scratch_bytes, stride * threads)
                head = [address, lengths[extent], threads, scratch_at, stride, len(slots) + len(numbers)]
                sized[kernel] = head, [word for number in numbers for word in (zero, number)]
            head, tail = sized[kernel]
            words += head
            for slot in slots:
                words += places[slot]
            words += tail
            launches += 1
        words[:0] = [len(arrays) + len(pooled), id(np.ndarray), scratch_at + scratch_bytes, is_long, launches]
        records = struct.pack(f"{len(words)}q", *words)
        function: Callable[..., bool] = _new_function(_method(), (records, self._kept), None)
        if not pooled:
            return function
        allocate = allocator(*pooled[0])
        return lambda *given: function(*given, allocate())
