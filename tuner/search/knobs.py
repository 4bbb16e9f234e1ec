"""Encodes configs as numbers. A point holds, for each knob, the index of its value in the knob's list."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from enum import Enum, auto
from numbers import Real
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Points: TypeAlias = NDArray[np.intp]
Matrix: TypeAlias = NDArray[np.float32]

_MOST_FLAGS = 16


class Absent(Enum):
    """A knob's value in the configs that do not have that knob."""

    KNOB = auto()


def typed(value: Any) -> tuple[type, Any]:
    """A key that tells 1, 1.0 and True apart."""
    return type(value), value


def distinct(values: Iterable[Any]) -> list[Any]:
    return [value for _, value in dict.fromkeys(map(typed, values))]


class Knobs:
    def __init__(self, values: Mapping[Any, Sequence[Hashable]]) -> None:
        self.values = values
        self._places = [{typed(value): place for place, value in enumerate(each)} for each in values.values()]
        self._tables = [_coordinates(each) for each in values.values()]
        self._salts = np.random.default_rng(0).integers(1 << 63, size=len(values), dtype=np.uint64)

    def point(self, config: Mapping[Any, Any]) -> list[int] | None:
        """The point of a config, or None if it has an unknown knob or value."""
        try:
            point = [
                places[typed(config.get(name, Absent.KNOB))]
                for name, places in zip(self.values, self._places, strict=True)
            ]
        except (KeyError, TypeError):
            return None
        return point if config.keys() <= self.values.keys() else None

    def points(self, configs: Iterable[Mapping[Any, Any]]) -> Points:
        """The points of the configs, skipping those with an unknown knob or value."""
        found = [point for config in configs if (point := self.point(config)) is not None]
        return np.array(found, np.intp).reshape(len(found), len(self.values))

    def by_columns(self, columns: Sequence[Sequence[Hashable]], count: int) -> Points:
        """The points of `count` configs, from a column of values for each knob."""
        rows = [[own[typed(value)] for value in column] for own, column in zip(self._places, columns, strict=True)]
        return np.array(rows, np.intp).reshape(len(rows), count).T.copy()

    def closest(self, config: Mapping[Any, Any]) -> list[int]:
        """The point of a config, where a value that is unknown here becomes the nearest number, or the first value."""

        def gap(value: Any, wanted: Any) -> float:
            return (
                abs(float(value) - float(wanted)) if isinstance(value, Real) and isinstance(wanted, Real) else math.inf
            )

        wanted = [config.get(name, Absent.KNOB) for name in self.values]
        return [
            places[min(places, key=lambda other: (other != typed(value), gap(other[1], value)))]
            for value, places in zip(wanted, self._places, strict=True)
        ]

    def config(self, point: Iterable[int]) -> dict[Any, Any]:
        pairs = zip(self.values.items(), point, strict=True)
        return {name: values[place] for (name, values), place in pairs if values[place] is not Absent.KNOB}

    def keys(self, points: Points) -> NDArray[np.uint64]:
        """A hash of each point."""
        return points.astype(np.uint64) @ self._salts

    def key(self, point: Sequence[int]) -> int:
        return int(self.keys(np.array([point], np.intp))[0])

    def coordinates(self, points: Points) -> Matrix:
        """Maps points into a unit cube, in which nearby configs tend to take similar times."""
        columns = [table[points[:, knob]] for knob, table in enumerate(self._tables)]
        return np.concatenate([np.empty((len(points), 0), np.float32), *columns], axis=1)

    @property
    def owners(self) -> list[Any]:
        """The knob that each coordinate comes from."""
        return [name for name, table in zip(self.values, self._tables, strict=True) for _ in table.T]

    def widened(self, configs: Sequence[Mapping[Any, Any]]) -> "Knobs":
        """These knobs with the configs' values appended, so that existing points keep their meaning."""
        more = {name: [config[name] for config in configs if name in config] for name in self.values}
        return Knobs({name: distinct([*values, *more[name]]) for name, values in self.values.items()})


def _coordinates(values: Sequence[Any]) -> Matrix:
    """Encodes a number as its logarithm and a power-of-two flag, which matter to hardware. Other values get flags."""
    is_number = np.array([isinstance(value, Real) and abs(float(value)) < math.inf for value in values], bool)
    numbers = np.array([value if counts else 0 for value, counts in zip(values, is_number, strict=True)], float)
    columns = []
    if len(ordered := np.unique(numbers[is_number])) > 1:
        shift = 0 if ordered[0] > 0 else ordered[1] - 2 * ordered[0]
        logs = np.log2(np.where(is_number, numbers, ordered[0]) + shift)
        columns.append((logs - logs.min()) / max(np.ptp(logs), 1e-9))
        powers = np.log2(np.maximum(numbers, 1)) % 1 == 0
        if len(ordered) > 2 and (ordered % 1 == 0).all() and not powers.all() and powers.any():
            columns.append(powers)
    if len(ordered) < is_number.sum():  # equal numbers of different types
        columns += [np.array([type(value) is kind for value in values]) for kind in (bool, float)]
    others = np.flatnonzero(~is_number)
    if len(others) > _MOST_FLAGS:
        columns += list(np.random.default_rng(0).random((_MOST_FLAGS, len(values))) * ~is_number * 0.6)
    elif len(values) > 2:
        columns += [(np.arange(len(values)) == place) * math.sqrt(0.5) for place in others]
    elif len(values) == 2 and len(others):
        columns.append(np.arange(2))
    return np.array(columns, np.float32).reshape(len(columns), len(values)).T.copy()
