"""What the commands print. Results go to standard output, and everything else to standard error."""

import logging
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box
from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.table import Column, Table

from tuner.backends.cpu.host import NAMED_CPUS
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.explanation import format_seconds, some_names
from tuner.database.location import without_secrets
from tuner.progress import progress_bar

if TYPE_CHECKING:
    from tuner.tuning.terms import Progress, Result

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


def columns(heads: Sequence[str], rows: Iterable[Sequence[object]], wraps: bool = False) -> None:
    """Prints rows of an id, numbers and a text of any length. Unlike `table`, it is fast for thousands of rows.

    In a terminal, a text that does not fit is cut short, or `wraps` onto indented lines.
    """
    lines = [heads, *([printable(str(cell)) for cell in row] for row in rows)]
    first, *widths = (max(len(line[column]) for line in lines) for column in range(len(heads) - 1))
    texts(
        ("  ".join([name.ljust(first), *map(str.rjust, numbers, widths), text]) for name, *numbers, text in lines),
        wraps,
    )


def texts(lines: Iterable[str], wraps: bool = True) -> None:
    console = _console()
    width = console.width if console.is_terminal else sys.maxsize
    for line in map(printable, lines):
        if cell_len(line) > width:
            line = line.replace("float32:", "")  # most of the shapes have it
        if cell_len(line) > width and wraps:
            line = textwrap.fill(line, width, subsequent_indent=" " * 10, break_on_hyphens=False)
        elif cell_len(line) > width:
            line = set_cell_size(line, width - 3) + "..."
        print(line)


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
    """The kernels by falling time, then the whole program."""
    rows = []
    for k in sorted(result.kernels, key=lambda k: -k.uses * (k.default_seconds or k.best_seconds or 0)):
        default, best, speed_up = times(k.default_seconds, k.best_seconds)
        if k.error:
            speed_up = "failed"
        elif not k.is_searched and k.best_seconds == k.default_seconds:
            best, speed_up = "-", "untuned"
        label = k.description if k.description.startswith(f"{k.name} ") else f"{k.name}: {k.description}"
        rows.append((k.id, k.uses, k.trials, k.failed, default, best, speed_up, some_names(k.nodes), label))
    heads = ["Id", "Uses", "Trials", "Failed", "Default", "Tuned", "Speed-up"]
    columns([*heads, "Kernel"], [(*row[:-2], row[-1] + f" ({row[-2]})" * bool(row[-2])) for row in rows], wraps=True)
    if result.default_seconds and result.best_seconds:
        print("In all: {} by default, {} tuned, {}".format(*times(result.default_seconds, result.best_seconds)))
    if result.advice:
        note(result.advice)


@contextmanager
def progress() -> Iterator[Callable[["Progress"], None]]:
    """A bar in a terminal. Anywhere else, a line when a stage first comes."""
    console, seen = _console(stderr=True), set[str]()
    with progress_bar(console) as update:

        def report(state: "Progress") -> None:
            update(state.done, printable(", ".join(filter(None, (state.stage, state.detail)))))
            if not console.is_terminal and state.stage not in seen:
                seen.add(state.stage)
                note(state.stage)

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
