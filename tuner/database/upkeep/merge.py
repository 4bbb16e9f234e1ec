"""Joins a database's records with those of the log that they are exported to."""

import heapq
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from tuner.database.log import read_log
from tuner.database.records import PHASES, Record, RunId, export_order
from tuner.database.sql.reader import Reader
from tuner.errors import ArgumentError


def merged(reader: Reader, log: Path, best_only: bool) -> Iterator[Record]:
    """The records of both, each once, in `export_order`. Raises ArgumentError at once if the log cannot be read."""
    # A log from `export` is already sorted, so it can be streamed.
    is_sorted = all(a <= b for a, b in itertools.pairwise(map(export_order, read_log(log))))
    logged: Iterable[Record] = read_log(log) if is_sorted else sorted(read_log(log), key=export_order)
    if best_only:
        logged = _without_superseded(logged, reader)
    return _each_once(heapq.merge(reader.everything(best_only), logged, key=export_order), log)


def _without_superseded(logged: Iterable[Record], reader: Reader) -> Iterator[Record]:
    """Where the log has only a task's best, and the database has that record too, the database's best replaces it."""
    for task, group in itertools.groupby(logged, key=lambda record: record.task):
        records = list(group)
        if sum(record.status != "wrong" for record in records) <= 1:
            stored = {_identity(each): each for phase in PHASES for each in reader.records(task, phase)}
            records = [each for each in records if not _holds(stored.get(_identity(each)), each)]
        yield from records


def _identity(record: Record) -> tuple[object, ...]:
    return record.run, record.phase, record.time


def _holds(stored: Record | None, logged: Record) -> bool:
    return stored is not None and stored.config == logged.config and stored.is_provisional <= logged.is_provisional


def _each_once(records: Iterable[Record], log: Path) -> Iterator[Record]:
    for _, group in itertools.groupby(records, key=export_order):
        by_run: dict[RunId, Record] = {}
        for record in group:
            first = by_run.setdefault(record.run, record)
            if first.config != record.config:
                raise ArgumentError(
                    f"{log} has another config for the same record of {record.task.label}, in the run of "
                    f"{record.run.started}; give an edited record a later `started`, or pass --replace"
                )
            # Keep the more informative copy: a final verdict, then a workload with a name.
            by_run[record.run] = max(first, record, key=lambda each: (not each.is_provisional, each.task.is_named))
        yield from (by_run[run] for run in sorted(by_run))
