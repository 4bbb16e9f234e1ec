"""Reads a workload file: TOML with one `[[workload]]` table for each call."""

import difflib
import tomllib
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tuner.errors import ArgumentError, TunerError, not_one_of
from tuner.frontends.programs import trace_inputs
from tuner.frontends.text.calls import Call, parse_input

MAX_BYTES = 4 << 20
_KEYS = ("name", "op", "inputs")


def read_workloads(path: Path) -> list[Call]:
    """Every call is checked here, so that a mistake in the last is found before the first is tuned."""
    calls = []
    for name, read in read_rows(path):
        try:
            calls.append(read())
        except TunerError as error:
            raise ArgumentError(f"{path}, workload {name}: {error}") from None
    return calls


def read_rows(path: Path) -> list[tuple[str, Callable[[], Call]]]:
    """Each workload's name, and a function that checks it and returns its call."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is over the limit of {MAX_BYTES >> 20} MiB")
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise ArgumentError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ArgumentError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    tables = document.pop("workload", None)
    if document:
        raise ArgumentError(f"{path}: {not_one_of('the top-level key', next(iter(document)), ['workload'])}")
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise ArgumentError(f"{path} has no [[workload]] table; start each workload with that line")
    return [
        (str(table.get("name", f"number {number}")), partial(_call, table, path.parent))
        for number, table in enumerate(tables, 1)
    ]


def _call(table: dict[str, object], folder: Path) -> Call:
    for key in table:
        if key not in _KEYS and difflib.get_close_matches(key.lower(), _KEYS, cutoff=0.7):
            raise not_one_of("the key", key, _KEYS)
    name, op, inputs = (table.pop(key, None) for key in _KEYS)
    others = f"; its other keys are {', '.join(map(repr, table))}" if table else ""
    if not isinstance(op, str):
        raise ArgumentError(f'it needs a line such as op = "resize"{others}')
    if not isinstance(inputs, list) or not all(isinstance(text, str) for text in inputs):
        raise ArgumentError(f'it needs a line such as inputs = ["float32:1x3x224x224"]{others}')
    call = Call(op, tuple(parse_input(text, folder) for text in inputs), table, None if name is None else str(name))
    trace_inputs(call, call.inputs)
    return call
