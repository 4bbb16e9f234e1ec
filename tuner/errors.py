"""Every error that the package raises on purpose."""

import difflib
from collections.abc import Collection

NO_PYTHON_ANSWER = 1 - 2**63
"""The index that a kernel reports when its int64 arithmetic on a Python integer would differ from Python's result."""


class TunerError(Exception):
    """Base of every error raised on purpose."""


class ArgumentError(TunerError, ValueError):
    """An argument has the right type and a wrong value."""


class ArgumentTypeError(TunerError, TypeError):
    """An argument has a type, or a dtype, that is not accepted."""


class OpenLengthError(ArgumentTypeError):
    """Tracing needs the value of a length that is known only when the program is called."""


class IndexRangeError(ArgumentError, IndexError):
    """An index lies outside its axis."""

    @classmethod
    def of(cls, index: int, length: int) -> ArgumentError:
        if index == NO_PYTHON_ANSWER:
            return ArgumentError(
                "arithmetic on an integer input has no answer in int64: it overflows, divides by zero, or has a "
                "negative shift or exponent; pass a float, or use tuner.jit, which leaves integers to Python"
            )
        allowed = f"use {-length} to {length - 1}" if length else "it has no elements to pick"
        return cls(f"index {index} is out of range for an axis of length {length}; {allowed}")


class ModelError(TunerError, ValueError):
    """A model cannot be read, or holds what cannot be compiled."""


class DeviceError(TunerError):
    """A device is missing, or cannot build or run a kernel."""


class DatabaseError(TunerError):
    """The tuning database cannot be read or written."""


class BadDatabaseError(DatabaseError, ValueError):
    """`db` names something that cannot be our database."""


class ClusterError(TunerError):
    """A cluster's scheduler or its last worker cannot be reached."""


class NotTunedError(TunerError):
    """A kernel has no record under `strict=True`, or only configs that gave wrong answers."""


class InvalidKernelError(TunerError):
    """A template built IR that breaks the grammar's rules."""


def not_one_of(what: str, value: object, choices: Collection[str]) -> ArgumentError:
    """The error for a name outside a closed set, with the nearest right one."""
    close = difflib.get_close_matches(str(value).lower(), choices, n=1)
    guess = f" (did you mean {close[0]!r}?)" if close else ""
    return ArgumentError(f"{what} {value!r} is unknown{guess}; choose from {', '.join(choices)}")


def first_cause(error: BaseException) -> BaseException:
    return first_cause(error.__cause__) if error.__cause__ else error
