"""The records of a search by `minimize`, which its name identifies."""

import math

from tuner.backends.targets import backend_for, resolve
from tuner.database.location import Database, locate
from tuner.database.records import MINIMIZE, Task
from tuner.database.sql.reader import Reader
from tuner.measure.worker import Outcome
from tuner.search.users_spaces import Flat
from tuner.tuning.recorder import Recorder


class NamedRecords:
    """The device is that of the default target, since nothing says what the user's code runs on."""

    def __init__(self, db: Database, name: str, seed: int) -> None:
        target = resolve(None, None)
        self._task = Task.of_whole(MINIMIZE, {"name": name}, backend_for(target).device, name, "by tuner.minimize")
        self._recorder = Recorder(locate(db), target.name, seed)
        self._recorder.check_writable([self._task])
        with Reader(self._recorder.location) as reader:
            found = {task: _trials(reader, task) for task in reader.tasks(key=self._task.key)}
        self.earlier = found.pop(self._task, [])
        self.elsewhere = list(found.values())

    def add(self, config: Flat, seconds: float, message: str, predicted: float | None) -> None:
        outcome = Outcome("ok", _storable(seconds)) if seconds < math.inf else Outcome("error", message=message)
        self._recorder.add(self._task, "search", config, outcome, predicted and _storable(predicted))

    def add_winner(self, config: Flat, seconds: float) -> None:
        self._recorder.add(self._task, "winner", config, Outcome("ok", _storable(seconds)))


def _storable(seconds: float) -> float:
    return min(max(seconds, 1e-12), 1e9)


def _trials(reader: Reader, task: Task) -> list[tuple[Flat, float]]:
    """A run in which nothing worked is left out, since the fault was probably not in its configs."""
    found = [*reader.records(task, "winner"), *reader.records(task, "search")]  # an export may have only winners
    working = {record.run for record in found if record.seconds}
    return [(record.config, record.seconds or math.inf) for record in found if record.run in working]
