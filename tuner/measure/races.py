"""Times versions of a whole program side by side, and each kernel as it runs there."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array, Backend
from tuner.backends.runtime.plan import Check, Plan
from tuner.backends.runtime.runner import Given, Runner
from tuner.measure.timing import Heat, time_heat

_SAMPLE_SECONDS = 0.002
_WARMS_BELOW_SECONDS = 0.005
"""A longer run replaces what is in the caches anyway."""
_MOST_ROUNDS = 40


class Call(NamedTuple):
    """A program, and what it is run on."""

    plan: Plan
    inputs: Sequence[Array]
    given: Given
    checks: Sequence[Check]
    kernels: int
    results: Sequence[int]  # the position of each among the plan's outputs


class Race(NamedTuple):
    entrants: Sequence[Sequence[Call]]  # each has a call for each typical size
    heats: int
    seconds: float


class Raced(NamedTuple):
    heats: list[Heat[Array]]  # a sample has the seconds of each kernel, for one call after another
    agree: list[bool]  # whether each entrant's results are near the first one's


class _Entrant:
    def __init__(self, backend: Backend, calls: Sequence[Call]) -> None:
        self._clock = np.zeros(sum(call.kernels for call in calls), np.int64)
        clocks = np.split(self._clock, np.cumsum([call.kernels for call in calls[:-1]], dtype=int))
        self._calls = [
            (Runner(backend, call.plan, True, call.checks, clock), call)
            for call, clock in zip(calls, clocks, strict=True)
        ]
        self._seconds = math.inf

    def run(self) -> list[Array]:
        start, results = time.perf_counter(), []
        for runner, call in self._calls:
            outputs = runner([array.view(array.dtype.name) for array in call.inputs], given=call.given)
            results += [outputs[position] for position in call.results]
        self._seconds = min(self._seconds, time.perf_counter() - start)
        return results

    def sample(self) -> Array:
        if self._seconds < _WARMS_BELOW_SECONDS:
            self.run()
        self._clock.fill(0)
        for _ in range(runs := math.ceil(_SAMPLE_SECONDS / self._seconds)):
            self.run()
        return self._clock * (1e-9 / runs)


def race(backend: Backend, request: Race) -> Raced:
    entrants = [_Entrant(backend, calls) for calls in request.entrants]
    first = entrants[0].run()
    agree = [True, *(all(map(_is_near, each.run(), first)) for each in entrants[1:])]
    samplers, seconds = [each.sample for each in entrants], request.seconds / request.heats
    return Raced([time_heat(samplers, seconds, _MOST_ROUNDS) for _ in range(request.heats)], agree)


def _is_near(found: Array, expected: Array) -> bool:
    """Floats may differ by the rounding errors of a whole network, which are a small part of a result's range."""
    if found.shape != expected.shape or found.dtype.kind != "f":
        return np.array_equal(found, expected)
    largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
    return np.allclose(found, expected, 0, largest * (1e-2 if found.itemsize == 2 else 1e-3), equal_nan=True)
