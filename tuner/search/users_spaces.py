"""The configs that a user gives `minimize`, as a domain: a list of them, or each knob's values and a constraint."""

import itertools
import math
import random
import uuid
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.search.domains import Domain, Drawn, ListDomain
from tuner.search.knobs import Absent, Knobs, Matrix, Points, distinct
from tuner.templates.scheduling.space import Config

Flat: TypeAlias = dict[str, Any]
Labelled: TypeAlias = dict[str, list[tuple[Any, str]]]
"""The values that are neither numbers nor texts, by their looks, each with a label of its own."""
Constraint: TypeAlias = Callable[[dict[Any, Any]], object]

_MOST_VALUES = 100_000
_MOST_MAGNITUDE = 1 << 63
_MOST_LISTED = 20_000
"""A product of up to this many configs is searched as a list, which knows each one's nearest neighbours."""
_MOST_TRIED = 1_000_000
"""The most configs that are put to a constraint at once, in search of one that it accepts."""


class UsersSpace(NamedTuple):
    domain: Domain
    config: Callable[[Sequence[int]], Mapping[Any, Any]]  # the user's own for a point


def flat(config: Mapping[Any, Any], labelled: Labelled, prefix: str = "") -> Flat:
    """A config as it is searched and recorded. Each entry of a tuple, such as a work-group's shape, is a knob."""
    found: Flat = {}
    for key, value in config.items():
        name = f"{prefix}[{key}]" if prefix else key if isinstance(key, str) else f"<{key!r}>"
        if isinstance(value, list | tuple | Mapping) and value:
            found |= flat(value if isinstance(value, Mapping) else dict(enumerate(value)), labelled, name or "''")
        else:
            found[name] = _plain(value, labelled)
    return found


def _plain(value: Any, labelled: Labelled) -> object:
    value = value.item() if isinstance(value, np.bool_ | np.str_) else value
    if type(value) is bool or (type(value) is str and value.isprintable()):
        return value
    if isinstance(value, Real) and -_MOST_MAGNITUDE < value < _MOST_MAGNITUDE:  # type: ignore[operator]
        return int(value) if isinstance(value, Integral) else float(value)
    others = labelled.setdefault(label := _label(value), [])
    for other, own in others:
        if other is value or (type(other) is type(value) and (other == value) is True):
            return own
    # Values that only look alike get labels that no other run has, since their order may change.
    others.append((value, f"{label} {uuid.uuid4().hex[:8]}" if others else label))
    return others[-1][1]


def _label(value: Any) -> str:
    """A function has its name, since its repr has an address, which changes between runs."""
    name, owner = getattr(value, "__qualname__", "<"), getattr(value, "__self__", None)
    if "<" not in name and (owner is None or isinstance(owner, ModuleType)):
        return f"<{getattr(value, '__module__', '')}.{name}>"
    if isinstance(value, np.ndarray):
        return f"<array {value.dtype} {value.shape} {zlib.crc32(value.tobytes()):08x}>"
    return f"<{value!a}>"


def users_space(configs: Any, constraint: Constraint | None) -> UsersSpace:
    if constraint is not None and not callable(constraint):
        raise ArgumentTypeError(f"constraint is a {type(constraint).__name__}; pass a function from a config to a bool")
    if isinstance(configs, Mapping):
        values = {name: _checked_values(name, own) for name, own in configs.items()}
        if math.prod(map(len, values.values())) > _MOST_LISTED:
            domain = ProductDomain(values, constraint)
            return UsersSpace(domain, domain.users_config)
        configs = (dict(zip(values, each, strict=True)) for each in itertools.product(*values.values()))
    listed = list(configs) if isinstance(configs, Iterable) else [configs]
    if not all(isinstance(config, Mapping) for config in listed):
        raise ArgumentTypeError('configs must be a list of dicts, or a dict of lists such as {"tile": [8, 16]}')
    if not listed:
        raise ArgumentError("configs is empty; pass at least one dict of knobs")
    if constraint and not (listed := [config for config in listed if constraint(dict(config))]):
        raise ArgumentError("the constraint rejects every config")
    labelled: Labelled = {}
    knobs, points = _encoded([flat(config, labelled) for config in listed])
    by_key = dict(zip(knobs.keys(points)[::-1].tolist(), listed[::-1], strict=True))
    return UsersSpace(ListDomain(knobs, points), lambda point: by_key[knobs.key(point)])


def _checked_values(name: object, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ArgumentTypeError(f"the knob {name!r} has {values!r:.40}; give it a list of values")
    listed = list(itertools.islice(values, _MOST_VALUES + 1))
    if not 0 < len(listed) <= _MOST_VALUES:
        raise ArgumentError(f"the knob {name!r} must have from 1 to {_MOST_VALUES:,} values")
    return sorted(listed, key=repr) if isinstance(values, set | frozenset) else listed


def _encoded(configs: Sequence[Flat]) -> tuple[Knobs, Points]:
    def order(value: object) -> float:
        return float(value) if isinstance(value, Real) else math.inf

    names = list(dict.fromkeys(name for config in configs for name in config))
    columns = [[config.get(name, Absent.KNOB) for config in configs] for name in names]
    knobs = Knobs({name: sorted(distinct(column), key=order) for name, column in zip(names, columns, strict=True)})
    return knobs, knobs.by_columns(columns, len(configs))


class ProductDomain:
    """All combinations of the knobs' values that a constraint accepts. It is asked only about those that are drawn.

    A choice has the position of a value for each of the user's knobs. In a point, a tuple is several knobs.
    """

    default: Config | None = None
    round_size = 768

    def __init__(self, values: Mapping[Any, Sequence[Any]], constraint: Constraint | None) -> None:
        self._values, self._constraint = values, constraint
        self._counts = [len(own) for own in values.values()]
        labelled: Labelled = {}
        self._parts = [_encoded([flat({name: value}, labelled) for value in own]) for name, own in values.items()]
        self.knobs = Knobs({name: own for knobs, _ in self._parts for name, own in knobs.values.items()})
        self._valid = self._accepted(self._sample(np.random.default_rng(0), 2000))
        if not len(self._valid):
            self._valid = self._accepted(self._widely(np.random.default_rng(1)))
        if not len(self._valid):
            raise ArgumentError(
                f"the constraint rejects all {min(math.prod(self._counts), _MOST_TRIED):,} configs that were tried; "
                "loosen it, or list the configs that it accepts"
            )

    def users_config(self, point: Sequence[int]) -> dict[Any, Any]:
        return self._config(self._choice(point))

    def _config(self, choice: Iterable[int]) -> dict[Any, Any]:
        return {name: own[n] for (name, own), n in zip(self._values.items(), choice, strict=True)}

    def _choice(self, point: Sequence[int]) -> list[int]:
        """Each knob's nearest value."""
        ends = np.cumsum([rows.shape[1] for _, rows in self._parts])
        pairs = zip(self._parts, np.split(np.array(point), ends[:-1]), strict=True)
        return [int(abs(rows - own).sum(1).argmin()) for (_, rows), own in pairs]

    def _sample(self, rng: np.random.Generator, count: int) -> Points:
        return rng.integers(self._counts, size=(count, len(self._counts)))

    def _widely(self, rng: np.random.Generator) -> Points:
        if (size := math.prod(self._counts)) > _MOST_TRIED:
            return self._sample(rng, _MOST_TRIED)
        return np.stack(np.unravel_index(np.arange(size), self._counts), 1)

    def _accepted(self, choices: Points) -> Points:
        accepts = self._constraint
        return choices[np.fromiter((accepts(self._config(each)) for each in choices), bool)] if accepts else choices

    def _mutated(self, rng: np.random.Generator, parents: Points, count: int) -> Points:
        """Changes about two knobs of each parent: to a neighbouring value, or to any."""
        own = parents[(len(parents) * rng.random(count) ** 2).astype(int)]
        near = np.clip(own + rng.choice([-2, -1, -1, 1, 1, 2], own.shape), 0, np.array(self._counts) - 1)
        changed = np.where(rng.random(own.shape) < 0.5, near, self._sample(rng, count))
        return np.where(rng.random(own.shape) < min(2 / len(self._counts), 0.7), changed, own)

    def _drawn(self, choices: Points) -> Drawn:
        points = np.concatenate([rows[own] for (_, rows), own in zip(self._parts, choices.T, strict=True)], 1)
        return Drawn(points, self.describe(points))

    def draw(self, rng: random.Random, count: int, leaders: Points) -> Drawn:
        """Where few combinations are valid, most of those that it finds are near the ones that it knows."""
        own = np.random.default_rng(rng.getrandbits(64))
        known = own.permutation(self._valid)[: max(count // 8, 1)]
        parents = np.array(list(map(self._choice, leaders))) if len(leaders) else known
        found = self._accepted(np.concatenate([self._sample(own, count), self._mutated(own, parents, count)]))
        self._valid = np.concatenate([found[: len(found) // 8 + 1], self._valid])[:2000]
        return self._drawn(np.concatenate([found, known]))

    def remainder(self, rng: random.Random) -> Drawn:
        return self._drawn(self._accepted(self._widely(np.random.default_rng(rng.getrandbits(64)))))

    def describe(self, points: Points) -> Matrix:
        return np.empty((len(points), 0), np.float32)

    def nearest(self, point: Sequence[int]) -> list[int]:
        wanted = np.array([self._choice(point)])
        if not len(options := self._accepted(wanted)):
            options = np.concatenate([self._accepted(self._mutated(np.random.default_rng(0), wanted, 64)), self._valid])
        return list(self._drawn(options).points[(abs(options - wanted) / self._counts).sum(1).argmin()])
