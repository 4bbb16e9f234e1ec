"""Finds the values that a function can read from outside itself, and tells when one has changed.

A chain such as `config.layers[0].gain` is followed step by step, and a method is followed with its `self`. A value
that is used in any other way, such as being passed to a function, is watched whole.
"""

import gc
import importlib.util
import inspect
import os
import pickle
import random
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial, partialmethod
from operator import call, is_
from types import (
    BuiltinMethodType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from tuner.api.bytecode import Read, Step, contents_of, reads_of
from tuner.api.libraries import is_standard
from tuner.api.snapshots import (
    Check,
    is_same,
    same_answer,
    same_contents,
    same_foreign_array,
    same_items,
    same_layout,
    shares_memory,
)
from tuner.api.structures import holds_array
from tuner.graph.tensor import Tensor

_ABSENT = object()
_IMMUTABLE = (type(None), bool, int, float, complex, str, bytes, range, object)
_OPAQUE = {
    "tuner", "pyopencl", "threading", "typing", "asyncio", "concurrent", "pathlib",
    "logging", "loguru", "tqdm", "rich", "matplotlib", "IPython", "ipykernel", "unittest", "pytest", "_pytest",
}  # fmt: skip
"""Packages whose objects hold no data that a function computes with, or none that changes."""
_LIBRARIES = {"numpy", "scipy", "torch", "pandas", "PIL", *_OPAQUE}
"""Packages whose code, like the standard library's, is assumed to read only its arguments."""
_APPENDS = ("append", "appendleft", "extend", "add")
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)


class Place(NamedTuple):
    """How a value was reached."""

    path: str  # for messages
    guessed: frozenset[str] = (
        frozenset()
    )  # attributes on the path that are watched only because their owner is watched whole

    def then(self, step: object) -> "Place":
        return Place(f"{self.path}{step}", self.guessed)


class Captures:
    """A snapshot of the values that a call can read, taken before the function is traced."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        """`arguments` and `named` have None in place of the program's inputs."""
        search = _Search()
        search.call(function, arguments, named, Place(getattr(function, "__name__", "the function")))
        search.finish()
        self._attributes = search.attributes
        self._arrays = [(array, place) for array, place in search.arrays if self._is_read(place)]
        self._keep(search.references, search.checks)

    def _is_read(self, place: Place) -> bool:
        return place.guessed <= self._attributes

    def _keep(self, references: list[tuple[Callable[[], Any], Any, Place]], checks: list[tuple[Check, Place]]) -> None:
        self._references, self._checks = references, checks
        self._readers, self._values = [each[0] for each in references], [each[1] for each in references]

    def ignore_side_effects(self) -> None:
        """After tracing, stops watching the attributes that the function changes but never reads, such as a log."""
        self._keep(
            [each for each in self._references if self._is_read(each[2]) or is_same(each[0](), each[1])],
            [(check, place) for check, place in self._checks if self._is_read(place) or check()],
        )

    def changed(self) -> str | None:
        """The path of a value that has changed, or None if none has."""
        if not all(map(is_, map(call, self._readers), self._values)):
            for read, value, place in self._references:
                if not is_same(read(), value):
                    return place.path
        for check, place in self._checks:
            if not check():
                return place.path
        return None

    def overlapping(self, array: Any) -> str | None:
        """The path of a captured array that shares memory with this one, or None if none does."""
        return next((place.path for held, place in self._arrays if shares_memory(held, array)), None)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES or is_standard(_package(module))


def _slot(member: MemberDescriptorType, owner: object) -> object:
    try:
        return member.__get__(owner)
    except AttributeError:
        return _ABSENT


class _Search:
    def __init__(self) -> None:
        self.references: list[tuple[Callable[[], Any], Any, Place]] = []  # a getter, and the value it returned
        self.checks: list[tuple[Check, Place]] = []
        self.arrays: list[tuple[Any, Place]] = []  # those whose contents are watched
        self.attributes: set[object] = set()  # the names that some code reads
        self._seen: dict[object, object] = {}  # keeps the objects alive, so that their ids are not reused
        # Calls are followed first, so that a value counts as guessed only if no code names it.
        self._calls, self._whole_values = deque[Callable[[], None]](), deque[tuple[Any, Place]]()

    def finish(self) -> None:
        while self._calls or self._whole_values:
            if self._calls:
                self._calls.popleft()()
            else:
                self._watch_whole(*self._whole_values.popleft())

    def _is_new(self, owner: object, *key: object) -> bool:
        is_new = (id(owner), *key) not in self._seen
        self._seen[id(owner), *key] = owner
        return is_new

    def _reference(self, read: Callable[[], Any], owner: object, key: object, place: Place) -> Any:
        """Watches one variable, attribute or item, and returns its value."""
        value = read()
        if self._is_new(owner, "reference", key, place.guessed):
            self.references.append((read, value, place))
        return value

    def _entry(self, table: Any, key: object, place: Place) -> Any:
        return self._reference(partial(table.get, key, _ABSENT), table, key, place)

    def whole(self, value: object, place: Place) -> None:
        if type(value) not in _IMMUTABLE and self._is_new(value, "whole"):
            self._whole_values.append((value, place))

    def call(self, function: Any, given: Sequence[Any], named: Mapping[str, Any], place: Place) -> None:
        """Watches what a call reads. `given` are its first arguments, with None for those that are not known."""
        own_call = inspect.getattr_static(type(function), "__call__", None)
        if isinstance(function, MethodType):
            self.call(function.__func__, [function.__self__, *given], named, place)
        elif type(function) is partial:
            self.checks.append((same_items(function.keywords.values()), place))
            self.call(function.func, [*function.args, *given], {**function.keywords, **named}, place)
        elif isinstance(function, FunctionType) and not _is_library(function.__globals__.get("__name__")):
            if self._is_new(function, "call", *map(id, given), *((name, id(x)) for name, x in named.items())):
                self._calls.append(partial(self._watch_code, function, given, named, place))
        elif isinstance(own_call, FunctionType):
            self.call(own_call, [function, *given], named, place)
        else:
            for each in (function, *given, *named.values()):
                self.whole(each, place)

    def _watch_code(self, function: FunctionType, given: Sequence[Any], named: Mapping[str, Any], place: Place) -> None:
        code = self._reference(partial(getattr, function, "__code__"), function, "__code__", place)
        positional = code.co_varnames[: code.co_argcount]
        variables: dict[str, Any] = {}
        if function.__defaults__:
            defaults = self._reference(partial(getattr, function, "__defaults__"), function, "__defaults__", place)
            variables.update(zip(positional[::-1], defaults[::-1], strict=False))
        if function.__kwdefaults__:
            table = self._reference(partial(getattr, function, "__kwdefaults__"), function, "__kwdefaults__", place)
            variables |= {name: self._entry(table, name, Place(name)) for name in table}
        variables |= {**dict(zip(positional, given, strict=False)), **named}
        parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        for each in (*given[len(positional) :], *(x for name, x in named.items() if name not in parameters)):
            self.whole(each, place)

        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for read in reads_of(code):
            at = Place(read.name)
            if read.scope == "import":
                self._import(function, read.name, at)
            elif read.scope == "global":
                self._follow(self._entry(function.__globals__, read.name, at), read, at)
                if read.name in ("globals", "eval") or [step.key for step in read.steps[:1]] == ["modules"]:
                    self._watch_attributes(function.__globals__, at)
                elif read.name in ("super", "locals", "vars", "eval"):
                    for name, value in variables.items():
                        self.whole(value, Place(name))
            elif cell := cells.get(read.name):
                self._follow(self._reference(partial(contents_of, cell, _ABSENT), cell, None, at), read, at)
            else:
                self._follow(variables.get(read.name), read, at)

    def _import(self, function: FunctionType, name: str, place: Place) -> None:
        with suppress(ImportError):  # the function will raise it, if it gets that far
            name = importlib.util.resolve_name(name, function.__globals__.get("__package__"))
        if not _is_library(name):
            self.whole(self._entry(sys.modules, name, place), place)

    def _follow(self, value: Any, read: Read, place: Place) -> None:
        names = [step.key for step in read.steps if step.is_attribute]
        self.attributes.update(names[: -2 if names and names[-1] in _APPENDS else -read.is_stored_to or None])
        for step in read.steps:
            if type(value) in _IMMUTABLE:
                return
            value = (self._attribute if step.is_attribute else self._item)(value, step, place)
            place = place.then(step)
        if not read.is_stored_to:
            self.whole(value, place)

    def _item(self, owner: Any, step: Step, place: Place) -> Any:
        """Watches an item and returns it, or returns None if there is nothing more to follow."""
        key: Any = step.key
        if type(owner) is dict:
            return self._entry(owner, key, place.then(step))
        is_sequence = type(owner) in (list, tuple) or (type(owner) is np.ndarray and owner.ndim)
        if not (is_sequence and isinstance(key, int) and -len(owner) <= key < len(owner)):
            self.whole(owner, place)
        elif type(owner) is np.ndarray:
            self.checks.append((same_layout(owner), place))
            self.whole(owner[key, ...], place.then(step))
        else:
            return self._reference(
                lambda: owner[key] if -len(owner) <= key < len(owner) else _ABSENT, owner, key, place.then(step)
            )
        return None

    def _attribute(self, owner: Any, step: Step, place: Place) -> Any:
        """Watches an attribute and returns it, or None if there is nothing more to follow. It runs no user code."""
        name, at, kind = str(step.key), place.then(step), type(owner)
        if isinstance(owner, ModuleType):
            if owner is os and name in ("environ", "getenv"):
                self.whole(os.environ, at)
            return None if _is_library(owner.__name__) else self._entry(vars(owner), name, at)
        if kind in (list, deque, set) and name in _APPENDS:
            return None
        if kind is np.ndarray and name in ("shape", "ndim", "size", "dtype"):
            self.checks.append((same_layout(owner), place))
            return None

        found = inspect.getattr_static(owner, name, _ABSENT)
        is_own = not isinstance(owner, type) and found is not inspect.getattr_static(kind, name, _ABSENT)
        if found is _ABSENT or isinstance(kind.__getattribute__, FunctionType):
            self.whole(owner, place)
        elif isinstance(found, MemberDescriptorType) and not isinstance(owner, type):
            return self._reference(partial(_slot, found, owner), owner, name, at)
        elif is_own or not hasattr(type(found), "__get__"):
            read = partial(getattr, owner, name, _ABSENT)
            return self._reference(read, owner, name, at)
        elif isinstance(found, FunctionType | property | staticmethod | classmethod):
            self._method(owner, name, found, at)
        else:
            self.whole(owner, place)
        return None

    def _method(self, owner: Any, name: str, found: Any, place: Place) -> None:
        """Watches a method's code, and also whether the class replaces the method or the instance shadows it."""
        kind = owner if isinstance(owner, type) else type(owner)
        if kind is not owner and hasattr(owner, "__dict__"):
            self._entry(vars(owner), name, place)
        for base in kind.__mro__:
            if self._entry(vars(base), name, place) is not _ABSENT:
                break
        if isinstance(found, staticmethod | classmethod):
            self.call(found.__func__, [kind] * isinstance(found, classmethod), {}, place)
        else:
            function = found.fget if isinstance(found, property) else found
            self.call(function, [owner] * (kind is not owner), {}, place)

    def _watch_whole(self, value: Any, place: Place) -> None:
        if isinstance(value, np.void):  # a row of a structured array, which is a view of it
            self.checks.append((same_answer(value.tobytes), place))
        elif isinstance(value, np.ufunc):  # only the garbage collector sees the function in `np.frompyfunc`
            for part in filter(callable, gc.get_referents(value)):
                self.whole(part, place)
        elif isinstance(value, Tensor | np.generic | np.dtype):
            return
        elif isinstance(value, ModuleType):
            if not _is_library(value.__name__):
                self._watch_attributes(vars(value), place)
        elif isinstance(value, type):
            for base in value.__mro__:
                if not _is_library(base.__module__) and self._is_new(base, "class"):
                    self._watch_attributes(vars(base), place)
        elif isinstance(value, FunctionType):
            if not _is_library(value.__globals__.get("__name__")):
                self.call(value, [], {}, place)
            for part in vars(value).values():  # a library's decorator leaves the function in `__wrapped__`
                self.whole(part, place)
        elif isinstance(value, MethodType) or type(value) is partial:
            self.call(value, [], {}, place)
        else:
            for part in self._parts(value, place):
                self.whole(part, place)
            if _package(type(value).__module__) not in _OPAQUE:
                self._watch_object(value, place)

    def _parts(self, value: Any, place: Place) -> Collection[Any]:
        """Watches the contents of a built-in type, apart from its attributes, and returns the objects among them."""
        checks: list[Check] = []
        parts: Collection[Any] = ()
        if isinstance(value, np.ndarray):
            parts = list(value.flat) if value.dtype == object else ()
            checks = [
                same_layout(value),
                same_contents(value) if not value.dtype.hasobject else same_answer(value.tobytes),
            ]
        elif isinstance(value, tuple | frozenset):
            parts = value
        elif isinstance(value, list | set | deque):
            checks, parts = [same_items(value)], value
        elif isinstance(value, dict | MappingProxyType):
            checks, parts = [same_items(value), same_items(value.values())], [*value, *value.values()]
        elif isinstance(value, staticmethod | classmethod):
            parts = [value.__func__]
        elif isinstance(value, property):
            parts = [value.fget]
        elif isinstance(value, BuiltinMethodType | MethodWrapperType):
            parts = [value.__self__]
        elif isinstance(value, partial | partialmethod):
            parts = [value.func, value.args, value.keywords]
        elif isinstance(value, ContextVar | weakref.ref):
            read = partial(value.get, _ABSENT) if isinstance(value, ContextVar) else value
            parts = [self._reference(read, value, None, place)]
        elif isinstance(value, threading.local):  # each thread has a dict of its own
            parts = [self._reference(partial(vars, value), value, None, place)]
        elif isinstance(value, threading.Event):
            checks = [same_answer(value.is_set)]
        elif isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            checks = [same_answer(partial(pickle.dumps, value))]
        elif holds_array(value):
            checks = [same_foreign_array(value)]
        if checks and holds_array(value):
            self.arrays.append((value, place))
        self.checks += [(check, place) for check in checks]
        return parts

    def _watch_object(self, value: Any, place: Place) -> None:
        self.whole(type(value), place)
        is_library_array = holds_array(value) and _is_library(type(value).__module__)
        if is_library_array and not hasattr(value, "_mask"):  # only a masked array has state beyond its contents
            return
        if isinstance(table := getattr(value, "__dict__", None), dict):
            self._reference(partial(vars, value), value, "__dict__", place)
            self._watch_attributes(table, place)
        for base in type(value).__mro__:
            for name, member in vars(base).items() if "__slots__" in vars(base) else ():
                if isinstance(member, MemberDescriptorType):
                    at = Place(f"{place.path}.{name}", place.guessed | {name})
                    self.whole(self._reference(partial(_slot, member, value), value, name, at), at)

    def _watch_attributes(self, table: Mapping[str, Any], place: Place) -> None:
        self.checks.append((same_answer(partial(len, table)), place))
        for name, value in list(table.items()):
            is_special = str(name).startswith("__") and name != "__wrapped__"
            if name != "__repr__" and (not is_special or isinstance(value, FunctionType)):
                at = Place(f"{place.path}.{name}", place.guessed | {name})
                self.whole(self._entry(table, name, at), at)
