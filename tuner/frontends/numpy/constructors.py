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
from tuner.frontends.numpy.arrays import filled, linspace
from tuner.frontends.numpy.protocols import Protocols, UnsupportedError
from tuner.graph.ndarray.call_site import CallSite
from tuner.graph.spec import nested
from tuner.graph.tensor import Tensor, Tracer
from tuner.graph.tracing import tracing

_LIBRARIES = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_is_active = ContextVar("is_active", default=False)
_lock, _depth, _originals = threading.Lock(), 0, list[tuple[Any, str, Any]]()


def _graph() -> Tracer:
    graph = tracing.get()
    assert graph
    return graph


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: str = "C") -> Tensor:
    return filled(_graph(), shape, fill_value, dtype).copy(order)


def _of(value: int) -> Callable[..., Tensor]:
    return lambda shape, dtype=None, order="C": _full(shape, value, np.dtype(dtype), order)


def _traced_like(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *given, **named: Protocols().function(function, (_graph().tensor(x, "x"), *given), named)


def _as_tensor(function: Callable[..., Any]) -> Callable[..., Tensor]:
    return lambda *given, **named: _graph().tensor(function(*given, **named))


def _array(given: Any, dtype: Any = None, *, copy: bool | None = True, order: str = "K") -> Tensor:
    x, is_given = _graph().tensor(given, "the array"), isinstance(given, Tensor)
    if is_given and not (copy or x.is_scalar) and np.dtype(x.dtype if dtype is None else dtype) == x.dtype:
        return x.ravel(order).reshape(x.shape, order=order) if order in ("C", "F") else x
    result: Tensor = x.astype(x.dtype if dtype is None else dtype).copy(order)
    result.is_scalar = False
    return result


def _as_array(given: Any, dtype: Any = None, order: str | None = None) -> Tensor:
    return _array(given, dtype, copy=None, order=order or "K")


def _of_a_float(function: Callable[..., Any]) -> Callable[..., Tensor]:
    def traced(x: Any, *others: Any) -> Tensor:
        if others:
            raise UnsupportedError(f"math.{function.__name__} with {1 + len(others)} arguments")
        result: Tensor = function(_graph().tensor(x).astype(np.float64))
        result.was_number = True
        return result

    return traced


_ALWAYS: dict[tuple[Any, str], Callable[..., Any]] = {
    (np, "zeros"): _of(0),
    (np, "empty"): _of(0),
    (np, "ones"): _of(1),
    (np, "full"): _full,
    **{(np, f"{kind}_like"): _traced_like(getattr(np, f"{kind}_like")) for kind in ("zeros", "empty", "ones", "full")},
    (np, "copy"): _traced_like(np.copy),
    (np, "eye"): _as_tensor(np.eye),
    (np, "identity"): _as_tensor(np.identity),
}
_IF_TRACED: dict[tuple[Any, str], Callable[..., Any]] = {
    (np, "array"): _array,
    (np, "asarray"): _as_array,
    (np, "asanyarray"): _as_array,
    (np, "ascontiguousarray"): lambda given, dtype=None: _as_array(given, dtype, "C"),
    (np, "arange"): ops.arange,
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
        return (traced if has_traced or is_own_call else original)(*given, **named)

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
