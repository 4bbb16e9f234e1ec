"""A progress bar, which shows only in a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column


@contextmanager
def progress_bar(console: Console) -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes the fraction that is done, and a text."""
    text = TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True, overflow="ellipsis"))
    # It is drawn between trials only: a thread that redrew it would disturb the timing.
    bar = Progress(
        BarColumn(20),
        TimeElapsedColumn(),
        text,
        console=console,
        auto_refresh=False,
        transient=True,
        disable=not console.is_terminal,
    )
    task = bar.add_task("", total=1)
    with bar:
        yield lambda done, description: bar.update(task, completed=done, description=description, refresh=True)
