"""Binds a Plan to the native entry (`entry.ll`) and the thread pool (`pool.ll`)."""

import ctypes
import hashlib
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
from tuner.backends.ir.expressions import evaluate
from tuner.backends.runtime.output_pool import ALIGNMENT, Array, aligned_empty, allocator
from tuner.backends.runtime.plan import Launch, Plan, Slot

_METH_FASTCALL = 0x80
_CONTIGUOUS_AND_ALIGNED = 0x101
_WRITEABLE = 0x400
_ANY_LENGTH = -1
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


def scratch_of(launch: Launch, plan: Plan) -> tuple[list[int], int]:
    """The layout of one thread's scratch buffers."""
    sizes = launch.sizes(plan)
    return lay_out([evaluate(nbytes, sizes) for nbytes, _ in launch.signature.scratch])


def _aligned(table: Array) -> Array:
    """Makes a table contiguous and cache-line-aligned. Packed weights already are, so they are not copied."""
    if table.flags.c_contiguous and table.ctypes.data % ALIGNMENT == 0:
        return table
    copy = aligned_empty(table.shape, table.dtype)
    copy[...] = table
    return copy


def bind(plan: Plan, libraries: Sequence[Library], threads: int) -> Callable[..., bool]:
    """A built-in function that runs the plan; see `Executable.run`."""
    offsets, workspace_bytes = lay_out([slot.nbytes for slot in plan.temporaries])
    pooled = (Slot("workspace", (workspace_bytes,), "uint8"),) * (workspace_bytes > _POOLS_WORKSPACE_FROM)
    arrays = (*plan.inputs, *plan.written, *pooled)
    dtypes = [np.dtype(slot.dtype) for slot in arrays]
    workspace, zero = len(arrays) - len(pooled), len(arrays) + 1
    constants = {name: _aligned(table) for name, table in plan.constants.items()}
    places = {slot.name: (base, 0) for base, slot in enumerate(arrays)}
    places |= {name: (zero, table.ctypes.data) for name, table in constants.items()}
    places |= {slot.name: (workspace, offset) for slot, offset in zip(plan.temporaries, offsets, strict=True)}
    scratch_at = 0 if pooled else workspace_bytes

    words: list[int] = []
    for position, (slot, dtype) in enumerate(zip(arrays, dtypes, strict=True)):
        flags = _CONTIGUOUS_AND_ALIGNED | (_WRITEABLE if position >= len(plan.inputs) else 0)
        words += [id(dtype), flags, len(slot.shape), *slot.shape_with(_ANY_LENGTH)]
    scratch_bytes = 0
    for launch, library in zip(plan.launches, libraries, strict=True):
        sizes = launch.sizes(plan)
        offsets, stride = scratch_of(launch, plan)
        arguments = [places[name] for name in launch.slots] + [(zero, n) for n in (*sizes.values(), *offsets)]
        tasks = evaluate(launch.signature.grid[0][0], sizes)
        active_threads = min(threads, tasks)
        scratch_bytes = max(scratch_bytes, stride * active_threads)
        words += [library["kernel"], tasks, active_threads, scratch_at, stride, len(arguments)]
        words += [word for argument in arguments for word in argument]

    is_long = any(slot.nbytes >= _KEEPS_GIL_BELOW for slot in (*arrays, *plan.temporaries))
    words = [len(arrays), id(np.ndarray), scratch_at + scratch_bytes, is_long, len(libraries), *words]
    records = struct.pack(f"{len(words)}q", *words)
    function: Callable[..., bool] = _new_function(_method(), (records, constants, dtypes, libraries), None)
    if not pooled:
        return function
    allocate = allocator(pooled[0].shape, pooled[0].dtype)
    return lambda *given: function(*given, allocate())
