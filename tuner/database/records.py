"""What is recorded. Databases and logs hold these same values."""

import dataclasses
import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec

from tuner.backends.runtime.device import Device, device_name
from tuner.database.earlier_keys import current_nodes
from tuner.templates.operators.workload import Workload, digest
from tuner.templates.registry import schedule_for, workload_from_json
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import Config

Phase = Literal["winner", "playoff", "search"]
Status = Literal["ok", "wrong", "error", "crashed", "timeout"]

PROGRAM, MINIMIZE = "program", "minimize"
"""The templates of the tasks that are not kernels."""
PHASES: tuple[Phase, ...] = get_args(Phase)
_CHECK_VERSION = 2
"""The version of the correctness check. Version 1 rejected some correct kernels, and its records name no version."""


class Identity(NamedTuple):
    """The fields of a `Device` that identify it in records."""

    backend: str
    model: str
    features: str
    threads: int
    driver: str

    @classmethod
    def of(cls, device: Device) -> Self:
        return cls(*(getattr(device, name) for name in cls._fields))

    def __str__(self) -> str:
        return device_name(*self)


@dataclasses.dataclass(frozen=True, order=True)
class Task:
    """One workload, on one device, with one version of its template. Times are comparable only within a task."""

    key: str
    device: Identity
    template: str
    version: int
    name: str = dataclasses.field(compare=False)
    description: str = dataclasses.field(compare=False)
    structure: str = dataclasses.field(compare=False)
    nodes: str = dataclasses.field(compare=False)  # JSON
    traits: str | None = dataclasses.field(compare=False)  # JSON: the rest of the `Device`

    @classmethod
    def of(cls, schedule: Schedule, name: str | None = None) -> Self:
        workload = schedule.workload
        return cls(
            workload.key,
            Identity.of(schedule.device),
            schedule.template,
            schedule.recorded_version,
            name or workload.name,
            str(workload),
            workload.structure,
            json.dumps(workload.to_json()),
            _traits(schedule.device),
        )

    @classmethod
    def of_whole(cls, template: str, fields: Mapping[str, Any], device: Device, name: str, description: str) -> Self:
        """A task that is no kernel of ours: a whole program, or a user's own search. The `fields` identify it."""
        nodes = [{"op": template, "operands": [], "shape": [], "dtype": "", "fields": fields}]
        key = digest(nodes)
        return cls(key, Identity.of(device), template, 1, name, description, key, json.dumps(nodes), _traits(device))

    @property
    def id(self) -> str:
        return self.key[:8]

    @property
    def is_named(self) -> bool:
        """Whether a user gave the workload its name."""
        return not self.description.startswith(f"{self.name} ")

    @property
    def label(self) -> str:
        return f"{self.name}: {self.description}" if self.is_named else self.description

    @property
    def current(self) -> Self:
        """The task with the key and the nodes that its workload has in this release."""
        if (nodes := current_nodes(self.nodes)) == self.nodes:
            return self
        return dataclasses.replace(self, nodes=nodes, **_keys(nodes))

    def with_threads(self, threads: int) -> Self:
        return dataclasses.replace(self, device=self.device._replace(threads=threads))

    def schedule(self, like: Device | None = None, custom: Workload | None = None) -> Schedule | None:
        """Today's schedule for the workload on its device, if this release can make one.

        If the record does not describe its device, the traits of `like` are used. A record holds no user's
        code, so such operators are taken from the workload `custom`.
        """
        try:
            traits = json.loads(self.traits) if self.traits else msgspec.to_builtins(like)
            device = msgspec.convert({**traits, **self.device._asdict()}, Device)
            schedule = schedule_for(workload_from_json(json.loads(self.current.nodes), custom), device)
            schedule.space.default  # noqa: B018
        except Exception:  # records are data: the operator may be unknown here, and any field may be nonsense
            return None
        return schedule if schedule.template == self.template else None


def _traits(device: Device) -> str:
    described = dataclasses.asdict(device)
    return json.dumps({field: value for field, value in described.items() if field not in Identity._fields})


@lru_cache(maxsize=4096)
def _keys(nodes: str) -> dict[str, Any]:
    try:
        workload = workload_from_json(json.loads(nodes))
        return {"key": workload.key, "structure": workload.structure}
    except (LookupError, TypeError):  # it has an operator that is defined outside the project
        return {"key": digest(json.loads(nodes))}


class RunId(NamedTuple):
    started: datetime
    target: str
    seed: int


class Record(NamedTuple):
    """A measurement, or the winner of a play-off."""

    task: Task
    run: RunId
    time: datetime  # for a winner, the start of its run
    phase: Phase
    config: Config
    status: Status
    seconds: float | None  # None unless the status is ok
    default_seconds: float | None = None  # the default config's time, measured alongside
    predicted_seconds: float | None = None  # the search's prediction, made before the measurement
    message: str = ""
    is_provisional: bool = False  # a wrong answer according to an older check, which a later pass clears

    @property
    def check_version(self) -> int | None:
        """The version that is stored with a final wrong answer, to tell it from a provisional one. Otherwise None."""
        return _CHECK_VERSION if self.status == "wrong" and not self.is_provisional else None

    def checked_by(self, version: int | None) -> Self:
        """The record, marked provisional if its stored `check_version` shows that an older check found it wrong."""
        return (
            self._replace(is_provisional=True) if self.status == "wrong" and (version or 1) < _CHECK_VERSION else self
        )

    @property
    def speed_up(self) -> float | None:
        return self.default_seconds / self.seconds if self.default_seconds and self.seconds else None


def is_default_only(record: Record, schedule: Schedule | None) -> bool:
    """Whether the record is a winner that met no other config. It then has no default's time beside its own."""
    is_alone = record.phase == "winner" and record.default_seconds is None
    return is_alone and schedule is not None and record.config == schedule.space.default


def export_order(record: Record) -> tuple[Task, int, datetime]:
    """The sort key of an export. It depends only on the records' contents, so that two exports diff well."""
    return record.task, PHASES.index(record.phase), record.time


def config_text(config: Config) -> str:
    return json.dumps(config, sort_keys=True)
