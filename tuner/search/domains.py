"""Where a search finds its candidates: in a template's space, which is never listed, or in a list."""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from tuner.search.knobs import Absent, Knobs, Matrix, Points
from tuner.templates.scheduling.space import Config, Space

_NEIGHBOURS = 256


class Drawn(NamedTuple):
    points: Points
    features: Matrix  # of the workload, the device and the loop nest, where those are known


class Domain(Protocol):
    knobs: Knobs
    default: Config | None
    round_size: int
    """How many new candidates the domain can cheaply offer in each round."""

    def draw(self, rng: random.Random, count: int, leaders: Points) -> Drawn:
        """Draws valid configs, which may repeat: some at random, and some near the best ones so far, the `leaders`."""

    def remainder(self, rng: random.Random) -> Drawn:
        """As many of the domain's configs as can be found, for when `draw` finds nothing new."""

    def describe(self, points: Points) -> Matrix: ...

    def nearest(self, point: Sequence[int]) -> list[int]:
        """The valid point most like this one."""


class SpaceDomain:
    round_size = 96

    def __init__(self, space: Space[Any], describe: Callable[[Any], Sequence[float]] = lambda _: ()) -> None:
        """`describe` gives the features of what the space's function returns for a config."""
        optional = space.optional_knobs
        self.knobs = Knobs({name: [*own, *[Absent.KNOB] * (name in optional)] for name, own in space.knobs.items()})
        self.default: Config | None = space.default
        self._space, self._describe = space, describe
        self._width = len(describe(space.default_knobs))

    def _matrix(self, walked: Sequence[Any]) -> Matrix:
        return np.array([self._describe(each) for each in walked], np.float32).reshape(len(walked), self._width)

    def draw(self, rng: random.Random, count: int, leaders: Points) -> Drawn:
        parents = [self.knobs.config(point) for point in leaders]
        drawn = [
            self._space.draw(rng, parents[int(len(parents) * rng.random() ** 2)], rng.choice((1, 1, 2, 2, 3)))
            if parents and number % 4
            else self._space.draw(rng)
            for number in range(count)
        ]
        return Drawn(self.knobs.points(config for config, _ in drawn), self._matrix([knobs for _, knobs in drawn]))

    def remainder(self, rng: random.Random) -> Drawn:
        return self.draw(rng, min(20 * self._space.size, 4000), self.knobs.points([]))

    def describe(self, points: Points) -> Matrix:
        return self._matrix([self._space.read(self._space.fit(self.knobs.config(point))) for point in points])

    def nearest(self, point: Sequence[int]) -> list[int]:
        return list(self.knobs.points([self._space.fit(self.knobs.config(point))])[0])


class ListDomain:
    default: Config | None = None
    round_size = 2048

    def __init__(self, knobs: Knobs, points: Points) -> None:
        self.knobs, self._points = knobs, points
        self._coordinates = knobs.coordinates(points)
        self._squares = np.einsum("ij,ij->i", self._coordinates, self._coordinates)
        self._near: dict[bytes, Points] = {}

    def _distances(self, point: Points) -> Matrix:
        """The squared distance from `point` to each listed point, minus a constant."""
        distances: Matrix = self._squares - 2 * (self._coordinates @ self.knobs.coordinates(point[None])[0])
        return distances

    def _neighbours(self, point: Points) -> Points:
        if (key := point.tobytes()) not in self._near:
            count = min(_NEIGHBOURS, len(self._points))
            self._near[key] = np.argpartition(self._distances(point), count - 1)[:count].copy()
        return self._near[key]

    def draw(self, rng: random.Random, count: int, leaders: Points) -> Drawn:
        anywhere = np.random.default_rng(rng.getrandbits(64)).integers(len(self._points), size=count)
        points = self._points[np.concatenate([anywhere, *map(self._neighbours, leaders[:2])])]
        return Drawn(points, self.describe(points))

    def remainder(self, rng: random.Random) -> Drawn:
        return Drawn(self._points, self.describe(self._points))

    def describe(self, points: Points) -> Matrix:
        return np.empty((len(points), 0), np.float32)

    def nearest(self, point: Sequence[int]) -> list[int]:
        return list(self._points[self._distances(np.array(point, np.intp)).argmin()])
