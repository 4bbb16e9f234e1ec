"""Makes native code a built-in function of Python's, which is the cheapest kind to call."""

import ctypes
import re
from collections.abc import Callable, Mapping
from typing import Any

from tuner.backends.cpu.library import Library

TYPE_OFFSET = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)
"""Where an object holds its type."""
_METH_FASTCALL = 0x80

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


def imports_of(source: str, prefix: str, *libraries: ctypes.CDLL) -> Mapping[str, int]:
    """The address of each function with this prefix that LLVM IR declares, in the first library that has it."""
    names = re.findall(rf"^declare .* @({prefix}[A-Z_]\w+)", source, re.MULTILINE)
    functions = {name: next(each[name] for each in libraries if hasattr(each, name)) for name in names}
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}


def builtin(library: Library, name: str) -> Callable[[tuple[Any, ...]], Callable[..., Any]]:
    """Returns a function that binds a METH_FASTCALL function of the library to its `self`.

    The library is never unloaded, since threads may run its code until the process ends.
    """
    method = _MethodDef(name.encode(), library[name], _METH_FASTCALL, None)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, method)))
    return lambda own: _new_function(ctypes.addressof(method), own, None)
