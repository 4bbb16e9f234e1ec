"""Loads the function that `FILE.py:NAME` names."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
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


def with_arguments(
    function: Callable[..., Any], inputs: Sequence[Any], arguments: Mapping[str, Any]
) -> tuple[Callable[..., Any], Sequence[Any]]:
    """A program and its inputs, which go to the parameters that are not named. As under `jit`, a float is an input."""
    if not arguments:
        return function, inputs
    signature = inspect.signature(function)
    if unknown := arguments.keys() - signature.parameters.keys():
        raise not_one_of("the argument", min(unknown), signature.parameters)
    unnamed = [name for name in signature.parameters if name not in arguments]
    if len(inputs) > len(unnamed):
        raise ArgumentError(f"{len(inputs)} inputs were given, but only {len(unnamed)} of {signature} have no value")
    values = dict(zip(unnamed, inputs, strict=False)) | dict(arguments)
    fixed = {name for name, value in arguments.items() if not isinstance(value, float)}
    names = [name for name in signature.parameters if name in values and name not in fixed]
    try:
        signature.bind(**values)
    except TypeError as error:
        raise ArgumentError(f"the function takes {signature}: {error}") from None

    def program(*tensors: Any) -> Any:
        return function(**values | dict(zip(names, tensors, strict=True)))

    program.__name__ = getattr(function, "__name__", "program")
    vars(program)["input_names"] = names
    return program, [values[name] for name in names]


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
