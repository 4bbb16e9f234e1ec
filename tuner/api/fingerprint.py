"""A hash of users' code that needs no source file, so that it works in a notebook. Comments do not change it."""

import dis
import hashlib
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import CodeType, FunctionType, ModuleType

import numpy as np

from tuner.api.bytecode import contents_of
from tuner.api.libraries import is_standard

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)
_CHANGING = {"append", "extend", "insert", "add", "update", "setdefault", "pop", "remove", "discard", "clear"}


def fingerprint(value: object, skips_logs: bool = False) -> str:
    """Hashes a class or a parameter, with the functions and values that it uses.

    With `skips_logs`, it leaves out each list, dict and set that this code also changes, such as a log or a cache.
    """
    logs = set[int]() if skips_logs else None
    if skips_logs:
        deque(_texts(value, set(), logs), 0)  # one function may change what an earlier one reads
    return hashlib.sha256("\0".join(_texts(value, set(), logs)).encode(errors="replace")).hexdigest()


def _is_library(module: str | None) -> bool:
    package = (module or "").partition(".")[0]
    return package in ("tuner", "numpy", "scipy") or is_standard(package)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        yield from _instructions(inner) if isinstance(inner, CodeType) else ()


def _used(function: FunctionType, logs: set[int] | None) -> list[object]:
    """The globals and the closure's values that a function names, and what it names in the modules among them."""
    cells = (contents_of(cell, None) for cell in function.__closure__ or ())
    scope = function.__globals__ | dict(zip(function.__code__.co_freevars, cells, strict=True))
    steps, used = list(_instructions(function.__code__)), list[object]()
    for number, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            value, following = scope.get(step.argval), steps[number + 1 :]
            while isinstance(value, ModuleType) and following[0].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                if _is_library(value.__name__):
                    break
                value, following = getattr(value, following[0].argval, None), following[1:]
            if logs is not None and isinstance(value, list | dict | set) and _changes(following, step):
                logs.add(id(value))
            used.append(value)
    return [value for value in used if id(value) not in (logs or ())]


def _changes(following: Sequence[dis.Instruction], load: dis.Instruction) -> bool:
    """Whether the instructions after a load change the container: by a method, or by a store to one of its items."""
    start = load.positions and (load.positions.lineno, load.positions.col_offset)
    stores = (each.positions for each in following if each.opname in ("STORE_SUBSCR", "DELETE_SUBSCR"))
    is_method = following[0].opname in ("LOAD_ATTR", "LOAD_METHOD") and following[0].argval in _CHANGING
    return is_method or any(place and (place.lineno, place.col_offset) == start for place in stores)


def _texts(value: object, seen: set[int], logs: set[int] | None) -> Iterator[str]:
    parts: list[object] = []
    if isinstance(value, _PLAIN):
        yield repr(value)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    elif isinstance(value, CodeType):
        parts = [value.co_code, value.co_names, value.co_consts]
    elif isinstance(value, tuple):
        parts = [len(value), *value]
    elif isinstance(value, set | frozenset):
        parts = [*sorted(map(fingerprint, value))]
    elif isinstance(value, staticmethod | classmethod | property):
        parts = [value.fget if isinstance(value, property) else value.__func__]
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, FunctionType | type) and _is_library(value.__module__):
            yield value.__qualname__
        elif isinstance(value, FunctionType):
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, *_used(value, logs)]
        elif isinstance(value, partial):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, type):
            own = {name: each for name, each in vars(value).items() if not name.startswith("__") or name == "__init__"}
            parts = [*sorted(own.items()), *value.__bases__]
        elif isinstance(value, Mapping):
            parts = [each for item in value.items() for each in item]
        elif isinstance(value, list):
            parts = [len(value), *value]
        else:
            yield str(getattr(value, "__name__", type(value).__name__))
            if callable(value):  # a decorated function, or an object with `__call__`
                parts = [getattr(value, "__wrapped__", None), type(value)]
            elif not isinstance(value, ModuleType):
                parts = [getattr(value, "__dict__", None), type(value)]
    for part in parts:
        yield from _texts(part, seen, logs)
