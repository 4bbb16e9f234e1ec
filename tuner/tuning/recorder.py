"""Commits each of a run's records as it is made, or keeps it in a log once the database has failed."""

import logging
import os
import tempfile
import threading
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tuner.database.location import Location
from tuner.database.log import append_record
from tuner.database.records import Phase, Record, RunId, Task
from tuner.database.sql.store import Store
from tuner.errors import DatabaseError
from tuner.measure.worker import Outcome
from tuner.templates.scheduling.space import Config


class Recorder:
    def __init__(self, location: Location, target: str, seed: int) -> None:
        self.location = location
        self.unsaved: Path | None = None
        """The log that holds the records which could not be written to the database."""
        self._store = Store(location)
        self._run = RunId(datetime.now(UTC), target, seed)
        self._time = self._run.started
        self._lock = threading.Lock()

    def check_writable(self, tasks: Sequence[Task]) -> None:
        self._store.check_writable([Record(task, self._run, self._time, "search", {}, "ok", 1.0) for task in tasks])

    def add(self, task: Task, phase: Phase, config: Config, outcome: Outcome, predicted: float | None = None) -> None:
        with self._lock:
            # The time tells a run's records apart, so it must move on even if the clock does not.
            self._time = max(datetime.now(UTC), self._time + timedelta(microseconds=1))
            time = self._run.started if phase == "winner" else self._time
            message = outcome.message.replace("\0", "").encode(errors="backslashreplace").decode()[:2000]
            record = Record(task, self._run, time, phase, config, *outcome[:3], predicted, message)
            if self.unsaved is None:
                try:
                    self._store.add([record], is_live=True)
                    return
                except DatabaseError as error:
                    folder = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
                    self.unsaved = folder / f"unsaved-{self._run.started:%Y%m%d-%H%M%S-%f}.jsonl"
                    advice = f"The rest of this run goes to {self.unsaved}; `tune import` takes that file."
                    logging.getLogger("tuner").warning("%s. %s", error, advice)
            try:
                append_record(self.unsaved, record)
            except OSError as error:
                raise DatabaseError(f"cannot write {self.unsaved} either: {error.strerror}") from None
