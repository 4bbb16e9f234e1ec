"""Replaces the functions that NumPy and `math` never hand to a tensor, while a function is traced.

A replacement acts only for that function's own code, in its thread. For anyone else it calls the original.
"""

import functools
import math
import sys
import sysconfig
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.symbols import Symbolic
from tuner.frontends.numpy.arrays import linspace, tensor
from tuner.frontends.numpy.creation import FROM_SHAPES, FROM_VALUES
from tuner.frontends.numpy.protocols import Protocols
from tuner.graph.ndarray.call_site import CallSite
from tuner.graph.ndarray.refusals import UnsupportedError
from tuner.graph.spec import nested
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_is_active = ContextVar("is_active", default=False)
_lock, _depth, _originals = threading.Lock(), 0, list[tuple[Any, str, Any]]()


def _dispatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """Makes the first argument a tensor, which NumPy would hand the call to."""

    def traced(*given: Any, **named: Any) -> Any:
        return Protocols().function(function, (*map(tensor, given[:1]), *given[1:]), named)

    return traced


def _of_a_list(function: Callable[..., Any]) -> Callable[..., Any]:
    """Open lengths alone are left to NumPy, so that `np.prod(x.shape)` stays a length."""
    traced = _dispatched(function)
    return lambda *given, **named: (traced if nested([*given, *named.values()], Tensor) else function)(*given, **named)


def _of_a_float(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def traced(x: Any, *others: Any) -> Tensor:
        if others:
            raise UnsupportedError(f"math.{function.__name__} with {1 + len(others)} arguments")
        result: Tensor = function(tensor(x).astype(np.float64))
        result.was_number = True
        return result

    return traced


_COPIES = ("zeros_like", "empty_like", "ones_like", "full_like", "copy")
_OF_LISTS = ("all", "any", "argmax", "argmin", "max", "mean", "median", "min", "prod", "std", "sum", "var")
"""NumPy does not look for a tensor inside a list, as in `np.max([x, y])`."""

_ALWAYS: dict[tuple[Any, str], Callable[..., Any]] = {
    **{(np, name): traced for name, traced in FROM_SHAPES.items()},
    **{(np, name): _dispatched(getattr(np, name)) for name in _COPIES},
}
_IF_TRACED: dict[tuple[Any, str], Callable[..., Any]] = {
    **{(np, name): traced for name, traced in FROM_VALUES.items()},
    **{(np, name): _of_a_list(getattr(np, name)) for name in _OF_LISTS},
    (np.linalg, "norm"): _of_a_list(np.linalg.norm),
    (np, "linspace"): linspace,
    **{
        (math, name): _of_a_float(getattr(ops, name))
        for name in ("sqrt", "exp", "log", "sin", "cos", "tan", "tanh", "erf")
    },
}
"""These are replaced in a call that has a tensor or an open length among its arguments."""


def _replacement(original: Any, traced: Callable[..., Any], is_always: bool) -> Callable[..., Any]:
    @functools.wraps(original)
    def call(*given: Any, **named: Any) -> Any:
        if not (_is_active.get() and tracing.get()):
            return original(*given, **named)
        caller = sys._getframe(1)
        if caller.f_globals.get("__name__", "").startswith(("tuner.", "numpy.")):
            return original(*given, **named)
        has_traced = bool(nested([*given, *named.values()], Tensor | Symbolic))
        is_users = not caller.f_code.co_filename.startswith(_LIBRARIES)
        is_own_call = is_always and is_users and CallSite.of(caller).calls(original.__name__)
        if not (has_traced or is_own_call):
            return original(*given, **named)
        named.pop("like", None)
        return traced(*given, **named)

    return call


@contextmanager
def traced_constructors() -> Iterator[None]:
    global _depth
    with _lock:
        _depth += 1
        for (module, name), traced in (_ALWAYS | _IF_TRACED).items() if _depth == 1 else ():
            _originals.append((module, name, original := getattr(module, name)))
            setattr(module, name, _replacement(original, traced, (module, name) in _ALWAYS))
    outer = _is_active.set(True)
    try:
        yield
    finally:
        _is_active.reset(outer)
        with _lock:
            _depth -= 1
            while _originals and not _depth:
                setattr(*_originals.pop())
