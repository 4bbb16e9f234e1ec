"""Independent items in rows and columns, on either kind of device: shared between threads, or in work-groups."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import maximum, minimum
from tuner.backends.ir.grammar import Expr
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.device import Device
from tuner.templates.scheduling.knobs import pick_group, pick_tasks
from tuner.templates.scheduling.loops import ceil_div, share
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Grid:
    rows: Size
    columns: Size  # neighbours in a row run one after another on a thread, and side by side on a GPU
    tasks: Size
    group: tuple[int, int] | None

    @contextmanager
    def items(self, k: Builder) -> Iterator[tuple[Expr, Expr]]:
        """Opens the outermost loops of a kernel, and yields the row and the column."""
        if self.group:
            with k.grid((self.columns, self.rows), self.group) as (column, row):
                yield row, column
            return
        with k.parallel(self.tasks) as task:
            first, end = share(k, task, self.tasks, self.rows * self.columns)
            with k.loop("row", first // self.columns, ceil_div(end, self.columns)) as row:
                start = k.let(row * self.columns)
                with k.loop("column", maximum(first - start, 0), minimum(end - start, self.columns)) as column:
                    yield row, column


def pick_grid(pick: Pick, device: Device, rows: Size, columns: Size, work: Size, scratch: int = 0) -> Grid:
    """Adds the knobs that distribute rows x columns items. They move `work` bytes in all; each uses `scratch`."""
    if limits := device.groups:
        group = pick_group(pick, device, columns, rows, fits=lambda x, y: x * y * scratch <= limits.private_bytes)
        return Grid(rows, columns, 1, group)
    return Grid(rows, columns, pick_tasks(pick, device, work, rows * columns), None)
