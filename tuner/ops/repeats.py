"""Sends a call on arrays straight to native code, if the operator has had the same arguments before."""

import ctypes
import functools
import os
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from tuner.database.caches import program_caches, record_caches
from tuner.graph.tracing import tracing

P = ParamSpec("P")

# `os.environ.get` raises and catches two exceptions for a name that is not set, which takes several times as long.
_getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.pythonapi))


class Ran(NamedTuple):
    """A program that an operator ran."""

    program: Callable[..., Any]
    arrays: list[Any]
    result: Any


ran: ContextVar[list[Ran] | None] = ContextVar("ran", default=None)
"""While an operator runs with new arguments, `dispatch` adds to this list."""


@functools.lru_cache(maxsize=256)
def _slot(*signature: object) -> list[Callable[..., Any]]:
    """Holds the program for a signature, once that is known."""
    return []


def _settings() -> tuple[object, ...]:
    """The variables that choose the default target and database."""
    db = _getenv(b"TUNER_DB")
    place = (_getenv(b"XDG_DATA_HOME"), _getenv(b"HOME")) if not db else db if db[:1] == b"/" else (db, os.getcwd())
    return _getenv(b"TUNER_TARGET"), _getenv(b"TUNER_THREADS"), place


def repeatable(count: int) -> Callable[[Callable[P, Any]], Callable[P, Any]]:
    """For an operator whose first `count` arguments are its arrays, and which does not look at their values."""

    def decorate(function: Callable[P, Any]) -> Callable[P, Any]:
        @functools.wraps(function)
        def call(*args: P.args, **named: P.kwargs) -> Any:
            arrays = args[:count]
            kinds = [(x.shape, x.dtype) for x in arrays if type(x) is np.ndarray]
            if len(kinds) < count or tracing.get():
                return function(*args, **named)
            try:  # unlike equality, a pickle tells 1 from 1.0 and True, and 0.0 from -0.0
                others = pickle.dumps((args[count:], named))
            except (pickle.PicklingError, AttributeError, TypeError):
                return function(*args, **named)
            if slot := _slot(function, others, *kinds, *_settings()):
                return slot[0](*arrays)
            outer = ran.set(programs := list[Ran]())
            try:
                result = function(*args, **named)
            finally:
                ran.reset(outer)
            if len(programs) == 1 and programs[0].result is result:
                slot += [programs[0].program] * (list(map(id, programs[0].arrays)) == list(map(id, arrays)))
            return result

        return call

    return decorate


record_caches.add(_slot)
program_caches.add(_slot)
os.register_at_fork(after_in_child=_slot.cache_clear)  # a worker process may have another default thread count
