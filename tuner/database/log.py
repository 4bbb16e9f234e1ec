"""Records as JSON Lines. Each line stands alone, so logs can be cut, joined, sorted and merged as text."""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from datetime import UTC, datetime
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Annotated, Any, cast

import msgspec
from msgspec import Meta, Raw, Struct

from tuner.database.records import Identity, Phase, Record, RunId, Status, Task
from tuner.errors import ArgumentError, DatabaseError
from tuner.files import atomic_write
from tuner.templates.operators.workload import digest

FORMAT = 1
MAX_LINE_BYTES = 1 << 20

_Word = Annotated[str, Meta(max_length=256, pattern=r"^[^\x00]*\Z")]
_Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z")]
_Count = Annotated[int, Meta(ge=0, lt=1 << 31)]
_Seconds = Annotated[float, Meta(ge=1e-12, le=1e9)]
_Time = Annotated[datetime, Meta(tz=True)]


class _Node(Struct, omit_defaults=True):
    op: str
    operands: list[int]
    shape: list[int]
    dtype: str
    fields: dict[str, Any]
    result: bool = False


class _Workload(Struct):
    name: _Text
    description: _Text
    structure: _Word
    nodes: Annotated[list[_Node], Meta(min_length=1)]


class _Device(Struct):
    backend: _Word
    model: _Word
    features: _Word
    threads: Annotated[int, Meta(ge=1, lt=1 << 31)]
    driver: _Word
    traits: dict[str, Any] | None = None


class _Task(Struct):
    workload: _Workload
    device: _Device
    template: _Word
    version: _Count


class _Run(Struct):
    started: _Time
    target: _Word
    seed: Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]


class _Format(Struct):
    format: int


class _Line(_Format, omit_defaults=True):
    task: Raw  # most lines repeat the last one's, and need not parse it again
    run: _Run
    time: _Time
    phase: Phase
    config: Mapping[str, int | float | bool | str]
    status: Status
    seconds: _Seconds | None = None
    default_seconds: _Seconds | None = None
    predicted_seconds: _Seconds | None = None
    check_version: _Count | None = None


@lru_cache(maxsize=64)
def _read_task(text: bytes) -> Task:
    task = msgspec.json.decode(text, type=_Task)
    workload, device, nodes = task.workload, task.device, msgspec.to_builtins(task.workload.nodes)
    return Task(
        digest(nodes),
        Identity(*msgspec.structs.astuple(device)[:-1]),
        task.template,
        task.version,
        workload.name,
        workload.description,
        workload.structure,
        json.dumps(nodes),
        json.dumps(device.traits) if device.traits else None,
    )


def _task_text(task: Task) -> Raw:
    try:
        workload = _Workload(task.name, task.description, task.structure, json.loads(task.nodes))
        device = _Device(*task.device, json.loads(task.traits or "null"))
    except ValueError as error:
        raise DatabaseError(f"the records of {task.label} are damaged: {error}") from None
    return Raw(msgspec.json.encode(_Task(workload, device, task.template, task.version)))


def _parse(text: bytes) -> Record:
    if (found := msgspec.json.decode(text, type=_Format).format) != FORMAT:
        raise ValueError(f"it has format {found}, and this release reads format {FORMAT}; upgrade tensor-tuner")
    line = msgspec.json.decode(text, type=_Line)
    if (line.status == "ok") != (line.seconds is not None) or (line.phase == "winner" and line.status != "ok"):
        raise ValueError('a record has `seconds` exactly when its status is "ok", which a winner\'s must be')
    run = RunId(line.run.started.astimezone(UTC), line.run.target, line.run.seed)
    return Record(
        _read_task(bytes(line.task)),
        run,
        run.started if line.phase == "winner" else line.time.astimezone(UTC),
        *msgspec.structs.astuple(line)[4:-1],
    ).checked_by(line.check_version)


def _problem(text: bytes, error: Exception) -> str:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or isinstance(error, UnicodeError):
        return "it is not UTF-8 text; save the file as UTF-8"
    if text.startswith(b"SQLite format"):
        return "this is a database; `tune export --db` makes a log of it"
    if number := re.search(rb'"(\w+)":\s*(-?(?:NaN|Infinity))', text):
        return f"{number[1].decode()} is {number[2].decode()}; it must be a finite number"
    return str(error)


def read_log(path: Path) -> Iterator[Record]:
    """Streams a file's records. Raises ArgumentError, with the file and the line, at the first bad one."""
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            for number, line in enumerate(iter(partial(file.readline, MAX_LINE_BYTES + 1), b""), 1):
                text = line.removeprefix(codecs.BOM_UTF8).strip()
                try:
                    if len(line) > MAX_LINE_BYTES:
                        raise ValueError(f"it is over the limit of {MAX_LINE_BYTES >> 20} MiB")
                    if text:
                        yield _parse(text)
                except (msgspec.MsgspecError, ValueError, OverflowError, RecursionError) as error:
                    raise ArgumentError(f"{path}, line {number}: {_problem(text, error)}") from None
    except (OSError, EOFError, zlib.error) as error:
        raise ArgumentError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def write_lines(file: IO[bytes], records: Iterable[Record]) -> int:
    """Writes records and returns their count. Failure messages are left out, since a compiler's may hold paths."""
    count, task, text = 0, None, Raw()
    for record in records:
        if record.task is not task:
            task, text = record.task, _task_text(record.task)
        config = dict(sorted(record.config.items()))
        outcome = (*record[5:9], record.check_version)
        line = _Line(FORMAT, text, _Run(*record.run), record.time, record.phase, config, *outcome)
        file.write(msgspec.json.encode(line) + b"\n")
        count += 1
    return count


def write_log(path: Path, records: Iterable[Record]) -> int:
    """Writes a log, which replaces the file only once it is complete. Returns the number of records."""
    try:
        with ExitStack() as files:
            file = files.enter_context(atomic_write(path))
            if path.suffix.lower() == ".gz":  # the gzip header gets no name and no date
                file = cast(IO[bytes], files.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0)))
            return write_lines(file, records)
    except OSError as error:
        bad_path = isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError)
        raise (ArgumentError if bad_path else DatabaseError)(f"cannot write {path}: {error.strerror}") from None


def append_record(path: Path, record: Record) -> None:
    """Adds a whole line or nothing, since half a line would keep `tune import` from taking the others."""
    if not path.exists():
        with atomic_write(path) as file:
            write_lines(file, [record])
        return
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            write_lines(file, [record])
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        os.truncate(path, size)
        raise
