"""What the commands print. Results go to standard output, and everything else to standard error."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tuner.backends.cpu.host import NAMED_CPUS
from tuner.backends.targets import backend_for, resolve
from tuner.compiled import format_seconds
from tuner.errors import DeviceError
from tuner.tuning.jobs import Result

if TYPE_CHECKING:
    from tuner.tuning import run

_PIPED_WIDTH = 400
"""Where there is no terminal to fit, each row stays on one line."""


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def printable(text: str) -> str:
    """One line with no control characters: names come from files and databases."""
    return "".join(c if c.isprintable() else " " if c.isspace() else repr(c)[1:-1] for c in text)


def note(text: str) -> None:
    _console(stderr=True).print(printable(text), soft_wrap=True)


def error(text: str) -> None:
    note(f"error: {text}")


def table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of text, then columns of numbers."""
    columns = [Column(name, overflow="fold") for name in left]
    columns += [Column(name, justify="right", no_wrap=True) for name in right]
    result = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for row in rows:
        result.add_row(*(printable(str(cell)) for cell in row))
    _console().print(result)


def times(default: float | None, best: float | None) -> tuple[str, str, str]:
    return (
        format_seconds(default),
        format_seconds(best),
        f"{default / best:.2f}x" if default and best else "-",
    )


def results(result: Result) -> None:
    rows = [(k.name, k.trials, k.failed, *times(k.default_seconds, k.best_seconds)) for k in result.kernels]
    table(["Kernel"], ["Trials", "Failed", "Default", "Tuned", "Speed-up"], rows)


@contextmanager
def progress() -> Iterator[Callable[["run.Progress"], None]]:
    # Drawn between trials only: a thread that redrew it would disturb the timing.
    bars = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TextColumn("{task.fields[status]}"),
        TimeElapsedColumn(),
        console=_console(stderr=True),
        auto_refresh=False,
    )
    tasks: list[TaskID] = []

    def report(state: "run.Progress") -> None:
        status = f"{state.trials} trials, best {format_seconds(state.best_seconds)}"
        if not state.done:
            tasks.append(bars.add_task(printable(state.name), total=1, status=status))
        bars.update(tasks[-1], completed=state.done, status=status, refresh=True)

    with bars:
        yield report


def devices() -> None:
    from tuner.backends.opencl.devices import NO_DRIVER, choose_device, describe, list_devices

    rows = []
    for target in ("cpu", *(f"cpu:{name}" for name in NAMED_CPUS)):
        try:
            rows.append((target, backend_for(*resolve(target, None)).device))
        except DeviceError:
            continue
    found = list_devices()
    for number, device in enumerate(found):
        rows.append((f"opencl:{number}" + ", opencl" * (device == choose_device(None)), describe(device)))
    table(["Target", "Device"], [], rows)
    if not found:
        print(NO_DRIVER)
