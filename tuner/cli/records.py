"""`tune list` and `tune show`."""

import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from tuner.cli import display
from tuner.database.code import code_of
from tuner.database.location import locate
from tuner.database.records import PROGRAM, Identity, config_text
from tuner.database.sql.reader import Reader, Summary
from tuner.errors import ArgumentError, not_one_of

ORDERS: dict[str, Callable[[Summary], Any]] = {
    "oldest": lambda _: 0,
    "time": lambda each: -((each.best and each.best.seconds) or 0),
    "speed-up": lambda each: -((each.best and each.best.speed_up) or 0),
    "trials": lambda each: -each.trials,
    "name": lambda each: each.task.label,
}


def _summaries(db: str | None) -> list[Summary]:
    with Reader(locate(db)) as reader:
        return reader.summaries()


def _times(summary: Summary) -> tuple[str, str, str]:
    best = summary.best
    if best and summary.is_default_only:
        return display.times(best.seconds, None)[0], "-", "untuned"
    return display.times(best.default_seconds if best else None, best.seconds if best else None)


def list_workloads(db: str | None, text: str, order: str, as_json: bool) -> None:
    if order not in ORDERS:
        raise not_one_of("--sort", order, list(ORDERS))
    summaries = _summaries(db)
    found = [s for s in summaries if text.casefold() in f"{s.task.id} {s.task.label} {s.task.device}".casefold()]
    found.sort(key=ORDERS[order])
    if as_json:
        print(json.dumps(list(map(_as_json, found))))
    elif found:
        _print_rows(found)
    else:
        advice = f" match {text!r}." if summaries else ". Make some with `tune run`."
        print(display.printable(f"No records in {locate(db)}{advice}"))


def _as_json(summary: Summary) -> dict[str, object]:
    task, trials, best = summary
    return {
        "id": task.id,
        "name": task.name,
        "description": task.description,
        "template": task.template,
        "device": str(task.device),
        "trials": trials,
        "default_seconds": best and (best.seconds if summary.is_default_only else best.default_seconds),
        "best_seconds": best and best.seconds,
        "is_searched": not summary.is_default_only,
        "config": best and best.config,
    }


def _print_rows(summaries: Sequence[Summary]) -> None:
    by_device: dict[Identity, list[Summary]] = defaultdict(list)
    for summary in summaries:
        by_device[summary.task.device].append(summary)
    for device, own in by_device.items():
        display.texts([str(device)])
        rows = [(s.task.id, s.trials, *_times(s), s.task.label) for s in own]
        display.columns(["Id", "Trials", "Default", "Tuned", "Speed-up", "Workload"], rows)


def show(wanted: str, db: str | None, as_code: bool, as_ir: bool) -> None:
    summaries = _summaries(db)
    matches = ([s for s in summaries if s.task.template != PROGRAM] or summaries)[-1:]
    if wanted:
        named = [s for s in summaries if wanted in (s.task.name, s.task.description.partition(" ")[0])]
        matches = named or [s for s in summaries if s.task.key.startswith(wanted.lower())]
    if not matches:
        raise ArgumentError(f"{locate(db)} has no workload {f'{wanted!r} ' * bool(wanted)}on record; see tune list")
    if (count := len({summary.task.key for summary in matches})) > 1:
        _print_rows(matches)
        display.note(f"{count} workloads match {wanted!r}; show one by its id.")
        return
    for summary in matches:
        (task, trials, record), (default, best, speed_up) = summary, _times(summary)
        with Reader(locate(db)) as reader:
            failed = sum(each.seconds is None for each in reader.records(task, "search"))
        beside = f" (default {default}, speed-up {speed_up})" * (default != "-")
        time = f"{default}; only the default config has been measured" if summary.is_default_only else best + beside
        for line in (
            f"Workload: {task.id} {task.label}",
            f"Device:   {task.device}",
            f"Template: {task.template}, version {task.version}",
            f"Time:     {time}",
            f"Trials:   {trials}, of which {failed} failed",
            f"Config:   {config_text(record.config) if record else 'none has run correctly'}",
            "",
            *([*code_of(record, as_ir).splitlines(), ""] if record and (as_code or as_ir) else ()),
        ):
            print(display.printable(line))
