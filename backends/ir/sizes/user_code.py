"""Tells a user's traced function from the compiler's own code. Sizes and tensors answer the two differently."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Protocol


class UserTrace(Protocol):
    def tensor(self, value: object) -> Any: ...

    def ufunc(self, ufunc: Any, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any: ...

    def require(self, margin: Any, message: Callable[[], str]) -> None: ...


_user: ContextVar[UserTrace | None] = ContextVar("user", default=None)


@contextmanager
def tracing_user(trace: UserTrace | None) -> Iterator[None]:
    """Marks a block as a user's code, or with None as the compiler's own."""
    outer = _user.set(trace)
    try:
        yield
    finally:
        _user.reset(outer)


def user_trace() -> UserTrace | None:
    """The trace, if a user's function is being traced and the compiler has not marked a block as its own."""
    return _user.get()


def calling_user() -> UserTrace | None:
    """The trace, if the method that asks was called by the user's function itself, and not through an operator."""
    if not (trace := _user.get()):
        return None
    caller = sys._getframe(2).f_globals.get("__name__", "")
    if caller == "abc":  # `isinstance` with an abstract class, which asks for its own caller
        caller = sys._getframe(3).f_globals.get("__name__", "")
    return None if caller.startswith("tuner.") else trace
