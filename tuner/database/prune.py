"""Removes the records that no look-up would choose."""

from typing import Any, NamedTuple

import sqlalchemy as sa

from tuner.database.models import Measurement, Run, Winner
from tuner.database.reader import Reader
from tuner.database.records import Task
from tuner.database.store import Store


class Surplus(NamedTuple):
    task: Task
    records: int
    removals: tuple[sa.Delete, ...]


def find_surplus(store: Store, keep: int) -> list[Surplus]:
    """Each task keeps its winner, its `keep` best measurements, and its failures, which stop a config's use."""
    with Reader(store.location) as reader:
        tasks = [(task, reader.id_of(task), reader.winner(task), reader.fastest(task, keep)) for task in reader.tasks()]
    found = []
    with store.transaction() as connection:
        for task, number, winner, fastest in tasks:
            won: Any = sa.select(Run.id).filter_by(**winner.run._asdict()) if winner else []
            kept = [record.time for record in fastest]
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


def remove(store: Store, surplus: list[Surplus]) -> None:
    with store.transaction() as connection:
        for each in surplus:
            for removal in each.removals:
                connection.execute(removal)
    store.compact()
