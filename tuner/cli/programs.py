"""What `tune run` and `tune build` are given to work on."""

import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tuner.backends.ir.sizes.symbols import dims_of
from tuner.errors import ArgumentError
from tuner.frontends.programs import MODEL_SUFFIXES, Source
from tuner.frontends.text.calls import parse_arguments, parse_dims, parse_input, parse_words
from tuner.frontends.text.functions import read_function, users_code, with_arguments
from tuner.frontends.text.workload_file import read_workloads
from tuner.graph.dims import Dims

T = TypeVar("T")


class Given(NamedTuple):
    program: Source
    inputs: Sequence[Any]
    name: str
    label: str | None = None  # a name that the user chose for its records
    dims: Dims = None


def for_each(what: str, words: Sequence[str], described: Sequence[str], work: Callable[[Given], T]) -> list[T]:
    """Does the work for each program that the command line names. `described` has each `--dim`."""
    dims = parse_dims(described)
    if what.lower().endswith(".toml"):
        if words:
            raise ArgumentError(f"a workload file holds its own inputs and arguments; remove {words[0]!r}")
        calls = read_workloads(Path(what))
        names = [{dim.name for x in call.inputs for dim in dims_of(x.shape)} for call in calls]
        if unknown := dims.keys() - set().union(*names):
            raise ArgumentError(f"--dim has {min(unknown)!r}, but no input in {what} has a length of that name")
        own = ({name: dims[name] for name in each & dims.keys()} for each in names)
        return [work(Given(call, call.inputs, call.name or call.op, call.name, next(own))) for call in calls]
    if what.lower().endswith(MODEL_SUFFIXES):
        return [work(Given(what, [parse_input(word) for word in words], Path(what).stem, dims=dims))]
    if named := re.fullmatch(r"(.+\.py)(?::(\w*))?", what):
        function = read_function(path := Path(named[1]), named[2] or "")
        with users_code(path):
            return [work(Given(*with_arguments(function, *parse_arguments(words)), named[2], dims=dims))]
    if "." in what or "/" in what:
        raise ArgumentError(
            f"cannot tell what {what!r} is; give an operator, FILE.toml, MODEL.onnx, MODEL.pt2, GRAPH.pb or "
            "FILE.py:FUNCTION"
        )
    call = parse_words(what, words)
    return [work(Given(call, call.inputs, call.op, dims=dims))]


@contextmanager
def files_read() -> Iterator[set[Path]]:
    """Collects the files that the block reads. Only `open` calls show which weights a model or a function loads."""
    paths, is_open = set[Path](), True

    def note(event: str, arguments: tuple[Any, ...]) -> None:
        if is_open and event == "open" and not isinstance(arguments[0], int) and not arguments[2] & os.O_WRONLY:
            paths.add(Path(os.fsdecode(arguments[0])).absolute())

    known = set(sys.modules)
    sys.addaudithook(note)
    try:
        yield paths
    finally:
        is_open = False  # a hook cannot be removed
    imported = (getattr(sys.modules[name], "__file__", None) for name in sys.modules.keys() - known)
    paths.update(Path(file) for file in imported if isinstance(file, str))  # Python may have opened only their .pyc
