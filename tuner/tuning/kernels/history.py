"""What the database says about one kernel when a run starts, and what the run adds."""

from contextlib import suppress

from tuner.database.choosing.lookup import Choice, Lookup
from tuner.database.records import Phase, Task, config_text
from tuner.database.sql.reader import Reader
from tuner.errors import NotTunedError
from tuner.measure.worker import Outcome
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import Config
from tuner.tuning.recorder import Recorder


class History:
    def __init__(self, recorder: Recorder, schedule: Schedule, task: Task) -> None:
        self._recorder, self._task, default = recorder, task, schedule.space.default
        with Reader(recorder.location) as reader:
            records = (*reader.records(task, "search"), *reader.records(task, "playoff"))
            standing = reader.verdicts(reader.as_recorded(task)).standing
            self.earlier_gain = next((each.speed_up for each in reader.winners(task)), None)
        self.earlier: Choice | None = None
        """What `compile` chose before this run. None if it has only wrong configs."""
        with Lookup(recorder.location) as lookup, suppress(NotTunedError):
            self.earlier = lookup.choose(schedule)
        self.records = [record for record in records if record.status != "wrong"]
        """Those of earlier runs."""
        verdicts = [each for each in standing if each.config in schedule.space]
        self.wrong = [each.config for each in verdicts if not each.is_provisional]
        doubted = {config_text(each.config): each.config for each in verdicts if each.config not in self.wrong}
        self.doubted = list(doubted.values())
        """An older check rejected these."""
        self.default_works: bool | None = None
        """None if it is still to be tried. So is one that failed, since it may have been killed or starved."""
        defaults = [record.seconds for record in self.records if record.config == default]
        if default in self.wrong:
            self.default_works = False
        elif defaults and all(defaults) and default not in self.doubted:
            self.default_works = True
        self.measured = {config_text(record.config) for record in self.records}
        self.passed = {config_text(record.config) for record in self.records if record.seconds}
        self.last_failure = "every config has failed before"

    def add(self, phase: Phase, config: Config, outcome: Outcome, predicted: float | None = None) -> None:
        self._recorder.add(self._task, phase, config, outcome, predicted)
        self.measured.add(config_text(config))
        if outcome.status == "wrong":
            self.wrong.append(config)
        if outcome.seconds:
            self.passed.add(config_text(config))
        else:
            self.last_failure = f"{outcome.status}: {outcome.message}"
