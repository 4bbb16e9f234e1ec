"""What the commands print. Results go to standard output, and everything else to standard error."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from tuner.backends.cpu.host import NAMED_CPUS
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds
from tuner.database.location import without_secrets

if TYPE_CHECKING:
    from tuner.tuning import allocation
    from tuner.tuning.jobs import Result

_PIPED_WIDTH = 400
"""The width used without a terminal, large enough that each row stays on one line."""


def _console(stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPED_WIDTH
    return console


def printable(text: str) -> str:
    """The text as one line with no control characters, since names come from files and databases."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else repr(c)[1:-1] for c in text)


def note(text: str) -> None:
    _console(stderr=True).print(printable(text), soft_wrap=True)


def error(text: str) -> None:
    note(f"error: {without_secrets(text)}")


class NoteHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(record.getMessage())


def columns(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints rows of an id, numbers and a text of any length. Unlike `table`, it is fast for thousands of rows."""
    lines = [heads, *([printable(str(cell)) for cell in row] for row in rows)]
    first, *widths = (max(len(line[column]) for line in lines) for column in range(len(heads) - 1))
    for name, *numbers, text in lines:
        print(name.ljust(first), *map(str.rjust, numbers, widths), text, sep="  ")


def table(left: Sequence[str], right: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table with the text columns `left`, followed by the numeric columns `right`."""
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


def results(result: "Result") -> None:
    rows = [(k.name, k.trials, k.failed, *times(k.default_seconds, k.best_seconds)) for k in result.kernels]
    table(["Kernel"], ["Trials", "Failed", "Default", "Tuned", "Speed-up"], rows)


@contextmanager
def progress() -> Iterator[Callable[["allocation.Progress"], None]]:
    # Drawn between trials only: a thread that redrew it would disturb the timing.
    bar = Progress(
        BarColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False),
        console=_console(stderr=True),
        auto_refresh=False,
    )
    task = bar.add_task("", total=1)

    def report(state: "allocation.Progress") -> None:
        status = f"{printable(state.name)}: {state.trials} trials, best {format_seconds(state.best_seconds)}"
        bar.update(task, completed=state.done, description=status, refresh=True)

    with bar:
        yield report


def devices() -> None:
    from tuner.backends.opencl.devices import NO_DRIVER, choose_device, describe, list_devices

    rows: list[tuple[str, object]] = []
    for target in ("cpu", *(f"cpu:{name}" for name in NAMED_CPUS)):
        backend = backend_for(resolve(target, None))
        rows.append(
            (target, "not this CPU: only for tune build and saved programs" if backend.refusal else backend.device)
        )
    found = list_devices()
    for number, device in enumerate(found):
        rows.append((f"opencl:{number}" + ", opencl" * (device == choose_device(None)), describe(device)))
    table(["Target", "Device"], [], rows)
    if not found:
        print(NO_DRIVER)
