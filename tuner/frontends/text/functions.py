"""Loads the function that `FILE.py:NAME` names."""

import runpy
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from tuner.errors import ArgumentError, TunerError, not_one_of


def read_function(path: Path, name: str) -> Callable[..., Any]:
    """Runs the file as a module, skipping its `if __name__ == "__main__"` part. It can import the files beside it."""
    if not path.is_file():
        raise ArgumentError(f"cannot read {path}: there is no such file")
    sys.path.insert(0, str(path.resolve().parent))
    with users_code(path):
        names = runpy.run_path(str(path), run_name=path.stem)
    functions = [
        each for each, value in names.items() if callable(value) and getattr(value, "__module__", "") == path.stem
    ]
    if not name:
        raise ArgumentError(f"name the function, as in {path}:{next(iter(functions), 'function')}")
    if not callable(names.get(name)):
        raise not_one_of(f"in {path}, the function", name, functions)
    function: Callable[..., Any] = names[name]
    return function


@contextmanager
def users_code(path: Path) -> Iterator[None]:
    """Turns an error in the user's file into a message with its line, and sends the file's output to standard error."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except Exception as error:
        lines = [each.lineno for each in traceback.extract_tb(error.__traceback__) if each.filename == str(path)]
        if not lines and not isinstance(error, SyntaxError):
            raise
        cause = error if isinstance(error, TunerError) else f"{type(error).__name__}: {error}"
        raise ArgumentError(f"{path}, line {lines[-1] if lines else getattr(error, 'lineno', '?')}: {cause}") from None
