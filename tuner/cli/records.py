"""`tune list` and `tune show`."""

import json
from typing import TYPE_CHECKING

from tuner.backends.printer import format_kernel
from tuner.backends.targets import backend_for, resolve
from tuner.cli import display
from tuner.database.location import locate
from tuner.database.lookup import identity
from tuner.errors import ArgumentError, TunerError
from tuner.templates.families import schedule_for, workload_from_json

if TYPE_CHECKING:
    from tuner.database.store import Summary

_ID_LENGTH = 8


def _summaries(db: str | None) -> list["Summary"]:
    from tuner.database.store import Store

    return Store(locate(db), writes=False).summaries()


def _device(summary: "Summary") -> str:
    device = summary.task.device
    if device.backend != "cpu":
        return f"{device.model} ({device.backend})"
    return f"{device.model} ({device.features}, {device.threads} thread{'s' * (device.threads != 1)})"


def list_workloads(db: str | None) -> None:
    summaries = _summaries(db)
    if not summaries:
        print(display.printable(f"No records in {locate(db)}. Make some with `tune run`."))
    for device in dict.fromkeys(map(_device, summaries)):
        print(display.printable(device))
        rows = [
            (
                s.task.workload.key[:_ID_LENGTH],
                _label(s),
                s.trials,
                *display.times(s.default_seconds, s.seconds),
            )
            for s in summaries
            if _device(s) == device
        ]
        display.table(["Id", "Workload"], ["Trials", "Default", "Tuned", "Speed-up"], rows)


def _label(summary: "Summary") -> str:
    row = summary.task.workload
    return row.description if row.description.startswith(f"{row.name} ") else f"{row.name}: {row.description}"


def show(wanted: str, db: str | None, as_ir: bool) -> None:
    summaries = _summaries(db)
    matches = summaries[-1:]
    if wanted:
        named = [s for s in summaries if wanted in (s.task.workload.name, s.task.workload.description.split()[0])]
        matches = named or [s for s in summaries if s.task.workload.key.startswith(wanted.lower())]
    if not matches:
        raise ArgumentError(f"{locate(db)} has no workload {f'{wanted!r} ' * bool(wanted)}on record; see tune list")
    for summary in matches:
        default, best, speed_up = display.times(summary.default_seconds, summary.seconds)
        for line in (
            f"Workload: {summary.task.workload.key[:_ID_LENGTH]} {_label(summary)}",
            f"Device:   {_device(summary)}",
            f"Time:     {best} (default {default}, speed-up {speed_up})",
            f"Trials:   {summary.trials}, of which {summary.failed} failed",
            f"Config:   {summary.config or 'none has run correctly'}",
        ):
            print(display.printable(line))
        print(f"\n{_code(summary, as_ir)}\n")


def _code(summary: "Summary", as_ir: bool) -> str:
    """Code is not stored. It is generated again, which takes the device that it was measured on."""
    task = summary.task
    try:
        backend = backend_for(*resolve(summary.target, task.device.threads if task.device.backend == "cpu" else 1))
        if any(getattr(task.device, name) != value for name, value in identity(backend.device).items()):
            return "No code: it was measured on a device that this machine does not have."
        schedule = schedule_for(workload_from_json(json.loads(task.workload.nodes)), backend.device)
        if (schedule.template, schedule.version) != (task.template, task.template_version):
            return "No code: the template has changed since. Tune the workload again."
        plan = schedule.lower(schedule.space.read(json.loads(summary.config or "null")))
    except (TunerError, LookupError, TypeError, ValueError) as error:
        return display.printable(f"No code: {error}")
    return "\n\n".join(map(format_kernel, plan.kernels)) if as_ir else backend.source(plan)
