"""A hash of users' code that needs no source file, so that it works in a notebook. Comments do not change it."""

import dis
import hashlib
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType

import numpy as np

from tuner.api.bytecode import contents_of
from tuner.api.libraries import is_standard

_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, np.dtype)


def fingerprint(value: object, skipped: tuple[type, ...] = ()) -> str:
    """Hashes a class or a parameter, with the functions and values that it uses, except those of `skipped` types."""
    return hashlib.sha256("\0".join(_texts(value, set(), skipped)).encode(errors="replace")).hexdigest()


def _is_library(value: FunctionType | type) -> bool:
    package = (value.__module__ or "").partition(".")[0]
    return package in ("tuner", "numpy", "scipy") or is_standard(package)


def _names(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


def _texts(value: object, seen: set[int], skipped: tuple[type, ...]) -> Iterator[str]:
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
        if isinstance(value, FunctionType | type) and _is_library(value):
            yield value.__qualname__
        elif isinstance(value, FunctionType):
            named = [value.__globals__.get(name) for name in _names(value.__code__)]
            cells = [contents_of(cell, None) for cell in value.__closure__ or ()]
            hashed = [each for each in (*named, *cells) if not isinstance(each, skipped)]
            parts = [value.__code__, value.__defaults__, value.__kwdefaults__, *hashed]
        elif isinstance(value, type):
            own = {name: each for name, each in vars(value).items() if not name.startswith("__") or name == "__init__"}
            parts = [*sorted(own.items()), *value.__bases__]
        elif isinstance(value, Mapping):
            parts = [each for item in value.items() for each in item]
        elif isinstance(value, list):
            parts = [len(value), *value]
        else:
            yield str(getattr(value, "__name__", type(value).__name__))
            parts = [] if callable(value) or isinstance(value, type(sys)) else [getattr(value, "__dict__", None)]
    for part in parts:
        yield from _texts(part, seen, skipped)
