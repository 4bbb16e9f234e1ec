"""All the ways to compute a workload on a device, as one space of configs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

from tuner.backends.runtime.plan import Plan
from tuner.templates.operators.workload import digest
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.algorithm_space import AlgorithmSpace
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.space import Config, Pick, Space


class Configured(NamedTuple):
    """What a config sets: an algorithm, and that algorithm's knobs."""

    algorithm: Algorithm[Any]
    knobs: Any

    @classmethod
    def picked(cls, algorithm: Algorithm[Any], pick: Pick) -> "Configured":
        return cls(algorithm, algorithm.knobs(pick))

    def loop_features(self) -> LoopFeatures:
        return self.algorithm.loop_features(self.knobs)

    def plan(self) -> Plan:
        return replace(self.algorithm.lower(self.knobs), algorithm=self.algorithm.name)


class Schedule:
    def __init__(self, algorithms: Sequence[Algorithm[Any]]) -> None:
        """`algorithms` are those that apply, in the registry's order. Records are filed under the first."""
        self.algorithms = {each.name: each for each in algorithms}
        assert len(self.algorithms) == len(algorithms), "two algorithms of one workload have the same name"
        first = algorithms[0]
        self.workload, self.device, self.template = first.workload, first.device, first.template
        self.version = first.version
        self.default_algorithm = next((each for each in reversed(algorithms) if each.is_preferred()), first)

    @cached_property
    def recorded_version(self) -> int:
        """The version in records. User-defined code has no reliable version number, so a hash replaces it."""
        edits = next(iter(self.algorithms.values())).edits()
        return int(digest([self.version, edits])[:7], 16) if edits else self.version

    @cached_property
    def space(self) -> Space[Configured]:
        spaces = {
            name: Space(partial(Configured.picked, each), each.sizing.typical) for name, each in self.algorithms.items()
        }
        default = self.default_algorithm.name
        return spaces[default] if len(spaces) == 1 else AlgorithmSpace(spaces, default)

    def configured(self, config: Config | None = None) -> Configured:
        """The algorithm and knobs that a config selects; without a config, the defaults."""
        return self.space.default_knobs if config is None else self.space.read(config)

    def plan(self, config: Config | None = None) -> Plan:
        return self.configured(config).plan()
