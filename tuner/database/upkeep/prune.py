"""Removes the records that no look-up would choose."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from tuner.database.location import Location
from tuner.database.records import Record, Task
from tuner.database.sql.models import Measurement, Run, Winner
from tuner.database.sql.reader import Reader
from tuner.database.sql.store import transaction


class Surplus(NamedTuple):
    task: Task
    records: int
    removals: tuple[sa.Delete, ...]


def find_surplus(location: Location, keep: int) -> list[Surplus]:
    """Each task keeps the record in use, its `keep` best measurements, its failures, and passes that cleared any."""
    with Reader(location) as reader:
        needed: dict[Task, list[Record]] = {task: [] for task in reader.tasks()}
        for task in needed:
            for record in filter(
                None, (reader.in_use(task), *reader.fastest(task, keep), *reader.verdicts(task).passes)
            ):
                needed[record.task].append(record)
        ids = {task: reader.id_of(task) for task in needed}
    found = []
    with transaction(location, writes=False) as connection:
        for task, records in needed.items():
            won = sa.select(Run.id).where(Run.started.in_([each.time for each in records if each.phase == "winner"]))
            kept = [each.time for each in records if each.phase != "winner"]
            unwanted: dict[Any, Any] = {
                Measurement: Measurement.seconds.is_not(None) & Measurement.created.not_in(kept),
                Winner: Winner.run_id.not_in(won),
            }
            total, removals = 0, []
            for table, condition in unwanted.items():
                where = (table.task_id == ids[task]) & condition
                count, last = connection.execute(sa.select(sa.func.count(), sa.func.max(table.id)).where(where)).one()
                if count:  # records added after the user has seen the list are kept
                    total += count
                    removals.append(sa.delete(table).where(where, table.id <= last))
            if total:
                found.append(Surplus(task, total, tuple(removals)))
    return found


def remove(location: Location, surplus: list[Surplus]) -> None:
    with transaction(location) as connection:
        for each in surplus:
            for removal in each.removals:
                connection.execute(removal)
    if location.path:  # gives the file's free pages back
        with transaction(location, writes=False) as connection:
            connection.exec_driver_sql("VACUUM")
