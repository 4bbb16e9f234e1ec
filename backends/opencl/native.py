"""Loads the native entry points, `entry.ll` and `direct.ll`."""

import ctypes
import string
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import pyopencl as cl
import pyopencl.tools
from pyopencl.array import Array as DeviceArray

from tuner.backends.cpu.builtin import TYPE_OFFSET, builtin, imports_of
from tuner.backends.cpu.host import host_cpu
from tuner.backends.cpu.library import Library

_FIELDS = ("allocator", "base_data", "dtype", "events", "int_ptr", "offset", "queue", "shape", "strides")
OBJECTS: dict[str, object] = {
    **{name: sys.intern(name) for name in _FIELDS},
    "None": None,
    "False": False,
    "zero": 0,
    "list": list,
    "from_int_ptr": cl.Event.from_int_ptr,
    "Array": DeviceArray,
    "Buffer": cl.Buffer,
    "PooledBuffer": cl.tools.PooledBuffer,
}
"""What `direct.ll` needs of Python. It refers to each by its position."""

Bind = Callable[[tuple[Any, ...]], Callable[..., Any]]


@cache
def entries() -> tuple[Bind, Bind]:
    """`enqueue_plan` and `call_direct`. They call the OpenCL library that pyopencl does, where a preloaded one wins."""
    from tuner.backends.cpu.jit import cached_objects

    text = "".join(Path(__file__).with_name(name).read_text() for name in ("entry.ll", "direct.ll"))
    source = string.Template(text).substitute(
        {name: position for position, name in enumerate(OBJECTS)},
        objects=len(OBJECTS),
        type_offset=TYPE_OFFSET,
        ASSOCIATED_MEMOBJECT=cl.mem_info.ASSOCIATED_MEMOBJECT,
        COMMAND_QUEUE=cl.event_info.COMMAND_QUEUE,
        COMMAND_EXECUTION_STATUS=cl.event_info.COMMAND_EXECUTION_STATUS,
    )
    opencl = imports_of(source, "cl", ctypes.CDLL(None), ctypes.CDLL(cl._cl.__file__))
    names, imports = ("enqueue_plan", "call_direct"), {**opencl, **imports_of(source, "Py", ctypes.pythonapi)}
    library = Library(cached_objects([(source, "full")], host_cpu())[0], names, imports)
    return builtin(library, names[0]), builtin(library, names[1])
