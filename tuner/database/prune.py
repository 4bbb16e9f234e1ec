"""Removes the records that no look-up would choose."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from tuner.database.location import Location
from tuner.database.models import Measurement, Run, Winner
from tuner.database.reader import Reader
from tuner.database.records import Task
from tuner.database.store import transaction


class Surplus(NamedTuple):
    task: Task
    records: int
    removals: tuple[sa.Delete, ...]


def find_surplus(location: Location, keep: int) -> list[Surplus]:
    """Each task keeps the record in use, its `keep` best measurements, and its failures, which stop a config's use."""
    with Reader(location) as reader:
        tasks = [(task, reader.id_of(task), reader.in_use(task), reader.fastest(task, keep)) for task in reader.tasks()]
    found = []
    with transaction(location, writes=False) as connection:
        for task, number, best, fastest in tasks:
            has_won = best and best.phase == "winner"
            won: Any = sa.select(Run.id).filter_by(**best.run._asdict()) if best and has_won else []
            kept = [record.time for record in (*fastest, None if has_won else best) if record]
            unwanted: dict[Any, Any] = {
                Measurement: Measurement.seconds.is_not(None) & Measurement.created.not_in(kept),
                Winner: Winner.run_id.not_in(won),
            }
            total, removals = 0, []
            for table, condition in unwanted.items():
                where = (table.task_id == number) & condition
                count, last = connection.execute(sa.select(sa.func.count(), sa.func.max(table.id)).where(where)).one()
                if count:  # what is recorded after the user has seen the list stays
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
