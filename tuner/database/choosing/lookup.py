"""Chooses a kernel's config from the records: the user's, the shipped ones, a neighbour's, or else the default."""

import math
import re
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import lru_cache
from itertools import islice
from typing import Literal, NamedTuple, Self, TypeVar

from tuner.backends.runtime.device import Device
from tuner.database.caches import record_caches
from tuner.database.choosing.nearness import carry_over, distance
from tuner.database.choosing.programs import may_change, program_task
from tuner.database.choosing.shipped import shipped_winners
from tuner.database.location import Location
from tuner.database.records import PROGRAM, Identity, Record, Task, is_default_only
from tuner.database.sql.reader import Reader
from tuner.errors import DatabaseError, NotTunedError, TunerError
from tuner.passes.program import Program
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import ALGORITHM, Config

Origin = Literal["tuned", "shipped", "nearest", "default", "given"]
T = TypeVar("T")

PATIENCE_SECONDS = 2
_MOST_NEIGHBOURS = 2000
_MAX_DISTANCE = 3.0
_LEAST_GAIN = 1.03
_MOST_NOTES = 4

_warned: set[str] = set()


class Choice(NamedTuple):
    origin: Origin
    config: Config | None = None  # None for the default
    seconds: float | None = None  # recorded for exactly this task
    notes: tuple[str, ...] = ()
    has_won: bool = False  # the config won a play-off of this task
    wrong: tuple[Config, ...] = ()  # the configs that are ruled out
    is_tunable: bool = True  # not if the typical lengths leave the workload empty, or break the program's checks


class Recorded(NamedTuple):
    """The workloads that have records on a device."""

    keys: frozenset[str]
    elements: frozenset[int]  # the sizes of their inputs and outputs, which rule out most shapes without tracing


class Lookup:
    """A context manager. Unless `strict`, a database that cannot be read gives one warning and counts as empty."""

    def __init__(self, location: Location, strict: bool = False) -> None:
        self.location = location
        self._strict = strict
        self._opened = ExitStack()
        self._readers: dict[Location, Reader | str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._opened.close()

    def _read(self, location: Location, read: Callable[[Reader], Sequence[T]]) -> Sequence[T]:
        try:
            if location not in self._readers:
                self._readers[location] = opened = self._opened.enter_context(Reader(location, PATIENCE_SECONDS))
                if opened.revision is None and location.url:
                    raise DatabaseError(f"{location} has none of our tables; run `tune migrate` on it")
            reader = self._readers[location]
            return read(reader) if isinstance(reader, Reader) else ()
        except TunerError as error:
            self._readers[location] = problem = f"cannot read records: {error}"
            if self._strict:
                raise DatabaseError(problem) from None
            if problem not in _warned:
                _warned.add(problem)
                warnings.warn(f"{problem}; going on without them", stacklevel=1)
            return ()

    def recorded(self, device: Identity) -> Recorded:
        places = (self.location, *shipped_winners())
        found = [each for place in places for each in self._read(place, lambda reader: reader.workloads(device))]
        found += [(task.key, task.description) for task in self._tasks_with_verdicts(device)]
        shapes = {shape for _, description in found for shape in re.findall(r":((?:\d+x)*\d+)\b", description)}
        elements = {math.prod(map(int, shape.split("x"))) for shape in shapes}
        return Recorded(frozenset(key for key, _ in found), frozenset(elements | {1} if found else ()))

    def _tasks_with_verdicts(self, device: Identity) -> list[Task]:
        found = (task.with_threads(device.threads) for task in self._read(self.location, Reader.tasks_with_verdicts))
        return [task for task in dict.fromkeys(found) if task.device == device]

    def lowering(self, program: Program, device: Device) -> Config:
        """The choices of lowering that won the latest play-off of a program, which is given with its default ones."""
        if len(program.steps) < 2 or not self._read(self.location, lambda reader: reader.tasks(1, template=PROGRAM)):
            return {}
        task = program_task(program, device)
        won = next((each.config for each in self._read(self.location, lambda reader: reader.winners(task))), {})
        return {name: value for name, value in won.items() if may_change(name, program)}

    def wrong_configs(self, task: Task) -> tuple[Config, ...]:
        verdicts = self._read(self.location, lambda reader: reader.verdicts(reader.as_recorded(task)).standing)
        return tuple(each.config for each in verdicts)

    def verdicts_at_any_size(self, schedule: Schedule) -> tuple[list[Config], list[Config]]:
        """The configs that are wrong for the workload at some size, and the best on record at those sizes."""
        own, wrong, best = Task.of(schedule), list[Config](), list[Config]()
        for task in self._tasks_with_verdicts(own.device):
            if (task.structure, task.template, task.version) == (own.structure, own.template, own.version):
                wrong += self.wrong_configs(task)
                best += [each.config for each in self._read(self.location, lambda r: list(islice(r.best(task), 1)))]  # noqa: B023
        return wrong, best

    def choose(self, schedule: Schedule, exact: bool = False) -> Choice:
        """With `exact`, no neighbour's record is used. Raises NotTunedError if only wrong configs are left."""
        wrong = self.wrong_configs(task := Task.of(schedule))
        choice = self._first_right(task, schedule, exact, wrong)
        if not wrong:
            return choice
        if choice.config is None and schedule.space.default in wrong:
            raise none_right(schedule)
        note = "passed over the configs that gave wrong answers on this device"
        return choice._replace(notes=(*choice.notes, note), wrong=wrong)

    def _first_right(self, task: Task, schedule: Schedule, exact: bool, wrong: Sequence[Config]) -> Choice:
        places, notes = [self.location], list[str]()
        if found := self._exact(self.location, task, schedule, wrong, notes):
            if is_default_only(found, schedule):
                return Choice(
                    "default", found.config, found.seconds, (*notes, "only its default config has been measured")
                )
            return Choice("tuned", found.config, found.seconds, tuple(notes), found.phase == "winner")
        if isinstance(problem := self._readers[self.location], str):
            notes.append(problem)
        for place in shipped_winners():
            places.append(place)
            if found := self._exact(place, task, schedule, wrong, []):
                notes += self._passed_over(places[:1], task)
                return Choice("shipped", found.config, found.seconds, tuple(notes), found.phase == "winner")
        notes += self._passed_over(places, task)
        config, why = (None, "") if exact else self._nearest(places, task, schedule, wrong)
        return Choice("nearest" if config else "default", config, None, tuple(filter(None, (why, *notes))))

    def _exact(
        self, place: Location, task: Task, schedule: Schedule, wrong: Sequence[Config], notes: list[str]
    ) -> Record | None:
        def first_valid(reader: Reader) -> list[Record]:
            if reader.id_of(recorded := reader.as_recorded(task)) is None:
                return []
            for record in reader.best(recorded, schedule):
                if record.config in wrong:
                    continue
                if record.config in schedule.space:
                    if record.phase != "winner":
                        notes.append("this is the best measurement, with no play-off behind it; tune again to hold one")
                    return [record]
                if record.phase == "winner":
                    notes.append("passed over the recorded winner: its config is not valid for this kernel")
            notes.append("passed over this kernel's records: none has a valid config that ran correctly")
            return []

        return next(iter(self._read(place, first_valid)), None)

    def _passed_over(self, places: Sequence[Location], task: Task) -> list[str]:
        """Notes on why other records of this workload do not apply. Shipped ones for other machines are left out."""
        others = [
            (other, "a record" if place == self.location else "a shipped record")
            for place in places
            for other in self._read(place, lambda reader: reader.tasks(key=task.key))
            if other != task and (place == self.location or other.device[:3] == task.device[:3])
        ]
        others.sort(key=lambda each: distance(task, each[0]))
        notes = [f"passed over {kind} of this workload: {_differences(other, task)}" for other, kind in others]
        return notes if len(notes) <= _MOST_NOTES else [*notes[:_MOST_NOTES], f"and {len(notes) - _MOST_NOTES} more"]

    def _nearest(
        self, places: Sequence[Location], task: Task, schedule: Schedule, wrong: Sequence[Config]
    ) -> tuple[Config | None, str]:
        """The nearest record's config if it is expected to beat the default, and the reason either way."""
        neighbours = [
            (apart, place, other)
            for place in places
            for other in self._read(place, lambda reader: reader.tasks(_MOST_NEIGHBOURS, structure=task.structure))
            if other != task and (apart := distance(task, other)) <= _MAX_DISTANCE
        ]
        unusable = ""
        for apart, place, other in sorted(neighbours, key=lambda each: each[0])[:8]:
            named = other.description + (f" on {other.device}" if other.device != task.device else "")
            if other.version != task.version:
                if other.key != task.key:  # otherwise `_passed_over` has a note for it
                    unusable = unusable or f"passed over a record of {named}: its template version is {other.version}"
                continue
            found = self._read(place, lambda reader: [reader.in_use(other)])  # noqa: B023
            record, source = next(iter(found), None), other.schedule(schedule.device, schedule.workload)
            if record and is_default_only(record, source):
                continue
            # OpenCL on a CPU uses the same templates as a GPU, but performs very differently.
            if source and source.device.is_host != schedule.device.is_host:
                continue
            if not (record and record.speed_up and source):
                unusable = (
                    unusable or f"passed over a record of {named}: it has no valid config timed beside the default"
                )
                continue
            config = carry_over(record.config, source, schedule.space)
            # The record may be from before the algorithm that is the default here existed.
            if config in wrong or (ALGORITHM in schedule.space.default and ALGORITHM not in record.config):
                continue
            # The more distant the task, the more its speed-up is discounted.
            expected = math.exp(math.log(max(record.speed_up, 1)) / (1 + apart))
            if expected >= _LEAST_GAIN and record.config in source.space and config != schedule.space.default:
                return config, f"fitted from {named}, where it ran {record.speed_up:.2f} times as fast as the default"
            return None, f"the nearest record, {named}, is not expected to beat the default here"
        return None, unusable


def none_right(schedule: Schedule) -> NotTunedError:
    return NotTunedError(
        f"the default config of {schedule.workload} gave a wrong answer on {schedule.device}, and no right config is "
        "on record; run tuner.tune or `tune run` with the same target, threads and db, or mend the template"
    )


def _differences(recorded: Task, wanted: Task) -> str:
    if recorded.device[:2] != wanted.device[:2]:
        return f"it is from another device, {recorded.device}"
    pairs = {
        "instruction set": (recorded.device.features, wanted.device.features),
        "thread count": (recorded.device.threads, wanted.device.threads),
        "driver": (recorded.device.driver, wanted.device.driver),
        "template": (recorded.template, wanted.template),
        "template version": (recorded.version, wanted.version),
    }
    return "; ".join(f"its {what} is {theirs}, not {ours}" for what, (theirs, ours) in pairs.items() if theirs != ours)


@lru_cache(maxsize=16)
def recorded_keys(location: Location, device: Device) -> Recorded:
    """The workloads that have records. They are read once per process, and again after it has tuned."""
    with Lookup(location) as lookup:
        return lookup.recorded(Identity.of(device))


record_caches.add(recorded_keys)
