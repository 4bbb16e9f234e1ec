"""`tune list` and `tune show`."""

from collections import defaultdict

from tuner.cli import display
from tuner.database.code import code_of
from tuner.database.location import locate
from tuner.database.records import Identity, config_text
from tuner.database.sql.reader import Reader, Summary
from tuner.errors import ArgumentError

_ID_LENGTH = 8


def _summaries(db: str | None) -> list[Summary]:
    with Reader(locate(db)) as reader:
        return reader.summaries()


def _times(summary: Summary) -> tuple[str, str, str]:
    best = summary.best
    return display.times(best.default_seconds if best else None, best.seconds if best else None)


def list_workloads(db: str | None) -> None:
    by_device: dict[Identity, list[Summary]] = defaultdict(list)
    for summary in _summaries(db):
        by_device[summary.task.device].append(summary)
    if not by_device:
        print(display.printable(f"No records in {locate(db)}. Make some with `tune run`."))
    for device, summaries in by_device.items():
        print(display.printable(str(device)))
        rows = [(s.task.key[:_ID_LENGTH], s.trials, *_times(s), s.task.label) for s in summaries]
        display.columns(["Id", "Trials", "Default", "Tuned", "Speed-up", "Workload"], rows)


def show(wanted: str, db: str | None, as_ir: bool) -> None:
    summaries = _summaries(db)
    matches = summaries[-1:]
    if wanted:
        named = [s for s in summaries if wanted in (s.task.name, s.task.description.partition(" ")[0])]
        matches = named or [s for s in summaries if s.task.key.startswith(wanted.lower())]
    if not matches:
        raise ArgumentError(f"{locate(db)} has no workload {f'{wanted!r} ' * bool(wanted)}on record; see tune list")
    for summary in matches:
        (task, trials, record), (default, best, speed_up) = summary, _times(summary)
        with Reader(locate(db)) as reader:
            failed = sum(each.seconds is None for each in reader.records(task, "search"))
        for line in (
            f"Workload: {task.key[:_ID_LENGTH]} {task.label}",
            f"Device:   {task.device}",
            f"Template: {task.template}, version {task.version}",
            f"Time:     {best} (default {default}, speed-up {speed_up})",
            f"Trials:   {trials}, of which {failed} failed",
            f"Config:   {config_text(record.config) if record else 'none has run correctly'}",
            "",
            *(code_of(record, as_ir).splitlines() if record else ()),
            "",
        ):
            print(display.printable(line))
