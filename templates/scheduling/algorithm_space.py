"""The space of a workload that has several algorithms.

A config has the knob `algorithm`, and the knobs of that algorithm. The first algorithm's configs leave `algorithm`
out, so that configs and records stay valid when a workload gains its second algorithm.
"""

import random
from collections.abc import Mapping, Sequence
from functools import cached_property

from tuner.errors import ArgumentError
from tuner.templates.scheduling.space import ALGORITHM, Config, Knobs, Space, Value


class AlgorithmSpace(Space[Knobs]):
    def __init__(self, spaces: Mapping[str, Space[Knobs]], default: str) -> None:
        self._spaces, self._first, self._default_algorithm = spaces, next(iter(spaces)), default

    def _named(self, algorithm: str, config: Config) -> Config:
        return config if algorithm == self._first else {ALGORITHM: algorithm, **config}

    @property
    def default(self) -> Config:
        return self._named(self._default_algorithm, self._spaces[self._default_algorithm].default)

    @property
    def default_knobs(self) -> Knobs:
        return self._spaces[self._default_algorithm].default_knobs

    @cached_property
    def knobs(self) -> Mapping[str, Sequence[Value]]:
        """The knobs of all the algorithms, merged."""
        merged: dict[str, Sequence[Value]] = {ALGORITHM: tuple(self._spaces)}
        for space in self._spaces.values():
            merged |= {name: tuple(dict.fromkeys([*merged.get(name, ()), *own])) for name, own in space.knobs.items()}
        return merged

    @property
    def optional_knobs(self) -> frozenset[str]:
        return frozenset(name for name in self.knobs if any(name not in each.knobs for each in self._spaces.values()))

    @property
    def size(self) -> int:
        return sum(space.size for space in self._spaces.values())

    def algorithm_of(self, config: Mapping[str, object]) -> str:
        """The algorithm that a config names; else the first, if it sets all that one's knobs; else the default."""
        if isinstance(named := config.get(ALGORITHM), str) and named in self._spaces:
            return named
        is_whole = named is None and config.keys() >= self._spaces[self._first].knobs.keys()
        return self._first if is_whole else self._default_algorithm

    def fit(self, config: Mapping[str, object]) -> Config:
        algorithm = self.algorithm_of(config)
        return self._named(algorithm, self._spaces[algorithm].fit(config))

    def draw(self, rng: random.Random, parent: Config | None = None, changes: int = 1) -> tuple[Config, Knobs]:
        """A mutation changes the algorithm as often as any other knob, and then starts from its default config."""
        algorithm = self.algorithm_of(parent) if parent else rng.choice(list(self._spaces))
        if parent:
            parent = _without_algorithm(parent)
            if rng.randrange(len(parent) + 1) < changes:
                algorithm = rng.choice([name for name in self._spaces if name != algorithm])
                parent, changes = self._spaces[algorithm].default, changes - 1
        config, knobs = self._spaces[algorithm].draw(rng, parent, changes)
        return self._named(algorithm, config), knobs

    def read(self, config: object) -> Knobs:
        if not isinstance(config, dict):
            return self._spaces[self._default_algorithm].read(config)
        algorithm = config.get(ALGORITHM, self._first)
        if not (isinstance(algorithm, str) and algorithm in self._spaces):
            raise ArgumentError(f"config has {ALGORITHM}={algorithm!r}; here it may be one of {list(self._spaces)}")
        return self._spaces[algorithm].read(_without_algorithm(config))


def _without_algorithm(config: Config) -> Config:
    return {name: value for name, value in config.items() if name != ALGORITHM}
