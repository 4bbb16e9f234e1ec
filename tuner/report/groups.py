"""Groups the report's kernels by program."""

from collections.abc import Sequence
from typing import NamedTuple

from tuner.database.choosing.programs import kernels_of
from tuner.database.records import PROGRAM
from tuner.database.sql.reader import Summary


class Row(NamedTuple):
    number: int  # of the task, from the oldest on
    summary: Summary
    uses: int

    @property
    def seconds(self) -> float:
        return self.uses * ((self.summary.best and self.summary.best.seconds) or 0)


class Group(NamedTuple):
    program: Summary | None  # None for the workloads that are in no program
    rows: list[Row]  # slowest first


def grouped(summaries: Sequence[Summary]) -> list[Group]:
    """The newest program comes first. A kernel is listed under each program that has it."""
    programs = [each for each in reversed(summaries) if each.task.template == PROGRAM]
    kernels = [(number, each) for number, each in enumerate(summaries, 1) if each.task.template != PROGRAM]
    uses = [kernels_of(program.task) for program in programs]
    listed, groups = set().union(*uses), []
    for program, own in zip(programs, uses, strict=True):
        # A program's task lists the kernels of its default lowering. Those of another won in the same run as it did.
        run = program.best.run if program.best and program.best.config else None
        rows = [
            Row(number, each, own.get(each.task.key, 1))
            for number, each in kernels
            if each.task.device == program.task.device
            if each.task.key in own or (each.task.key not in listed and each.best and each.best.run == run)
        ]
        groups.append(Group(program, rows))
    placed = {row.number for group in groups for row in group.rows}
    groups.append(Group(None, [Row(number, each, 1) for number, each in kernels if number not in placed]))
    return [Group(program, sorted(rows, key=lambda row: -row.seconds)) for program, rows in groups if rows]
