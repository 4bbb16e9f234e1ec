"""A space of configs, defined by the function that picks its knobs.

An algorithm picks each knob in turn, and what is allowed may depend on the earlier ones. Running that function
with different ways of picking gives the default, a sample, a mutation or a check, so a space is never listed
and yields only valid configs.
"""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from tuner.errors import ArgumentError, InvalidKernelError

Value: TypeAlias = int | str | bool
Config: TypeAlias = dict[str, Value]
Typical: TypeAlias = Callable[[Any], int]
"""Gives the typical value of an open length, and an integer as it is."""
V = TypeVar("V", bound=Value)
Knobs = TypeVar("Knobs")

ALGORITHM = "algorithm"
"""The knob that chooses among a workload's algorithms, where it has several."""


class Knob(NamedTuple):
    name: str
    values: Sequence[Any]
    default: Any
    allowed: Callable[[Any], bool]

    def nearest(self, wanted: object) -> Any:
        """The allowed value most like `wanted`: by ratio among numbers, else the default, else the first."""
        if wanted in self.values and self.allowed(found := self.values[self.values.index(wanted)]):
            return found
        ranked: Iterable[Any] = (self.default, *self.values)
        if type(wanted) is int and type(self.values[0]) is int:
            ranked = sorted(self.values, key=lambda value: abs(math.log((value + 0.5) / (abs(wanted) + 0.5))))
        for value in ranked:
            if value in self.values and self.allowed(value):
                return value
        raise InvalidKernelError(f"no value of the knob {self.name!r} is allowed; one of {self.values} must be")

    def options(self) -> list[Any]:
        return [value for value in self.values if self.allowed(value)]


class Pick:
    """Given to an algorithm's `knobs` method, which calls it once for each knob."""

    def __init__(self, choose: Callable[[Knob], Value], typical: Typical = abs) -> None:
        self._choose = choose
        self.typical = typical
        self.config: Config = {}
        self.values: dict[str, Sequence[Value]] = {}

    @classmethod
    def like(cls, config: Mapping[str, object], typical: Typical = abs) -> "Pick":
        """Gives each knob the allowed value that is nearest to its value in the config, or else to its default."""
        return cls(lambda knob: knob.nearest(config.get(knob.name, knob.default)), typical)

    def __call__(self, name: str, values: Sequence[V], default: V, allowed: Callable[[V], bool] = lambda _: True) -> V:
        """`values` must not depend on other knobs, and `allowed` must hold for at least one of them."""
        value: Any = self._choose(Knob(name, values, default, allowed))
        self.config[name], self.values[name] = value, values
        return value  # type: ignore[no-any-return]


class Space(Generic[Knobs]):
    def __init__(self, knobs: Callable[[Pick], Knobs], typical: Typical = abs) -> None:
        self._knobs, self._typical = knobs, typical

    def _walk(self, choose: Callable[[Knob], Value]) -> tuple[Knobs, Pick]:
        pick = Pick(choose, self._typical)
        return self._knobs(pick), pick

    @cached_property
    def _default(self) -> tuple[Knobs, Pick]:
        return self._walk(lambda knob: knob.nearest(knob.default))

    @property
    def default(self) -> Config:
        return dict(self._default[1].config)

    @property
    def knobs(self) -> Mapping[str, Sequence[Value]]:
        """Each knob's values, whether or not they are allowed together."""
        return self._default[1].values

    @property
    def optional_knobs(self) -> frozenset[str]:
        """The knobs that only some configs have."""
        return frozenset()

    @property
    def size(self) -> int:
        """An upper bound on the number of configs."""
        return math.prod(map(len, self.knobs.values()))

    def sample(self, seed: int | random.Random | None = None) -> Config:
        """A valid config at random."""
        rng = seed if isinstance(seed, random.Random) else random.Random(None if seed is None else int(seed))
        return self.draw(rng)[0]

    def fit(self, config: Mapping[str, object]) -> Config:
        """The valid config most like one from another shape or device."""
        self._knobs(pick := Pick.like(config, self._typical))
        return pick.config

    def draw(self, rng: random.Random, parent: Config | None = None, changes: int = 1) -> tuple[Config, Knobs]:
        """A valid config at random, and the knobs that it sets.

        With a parent it is a mutation: `changes` knobs change, and the others are kept as far as possible.
        """
        names = rng.sample(list(parent), min(changes, len(parent))) if parent else ()

        def choose(knob: Knob) -> Any:
            if not parent:
                return rng.choice(knob.options())
            others = knob.name in names and [value for value in knob.options() if value != parent[knob.name]]
            return rng.choice(others) if others else knob.nearest(parent[knob.name])

        knobs, pick = self._walk(choose)
        return pick.config, knobs

    def read(self, config: object) -> Knobs:
        """The knobs that a config sets. Raises ArgumentError if it is not in this space."""
        if not isinstance(config, Mapping) or set(config) != set(self.knobs):
            raise ArgumentError(f"config {config!r} must be a dict of exactly the knobs {', '.join(self.knobs)}")

        def check(knob: Knob) -> Any:
            value = config[knob.name]
            if type(value) is not type(knob.values[0]) or value not in knob.values or not knob.allowed(value):
                raise ArgumentError(f"config has {knob.name}={value!r}; here it may be one of {knob.options()}")
            return value

        return self._walk(check)[0]

    def __contains__(self, config: object) -> bool:
        try:
            self.read(config)
        except ArgumentError:
            return False
        return True

    @property
    def default_knobs(self) -> Knobs:
        return self._default[0]
