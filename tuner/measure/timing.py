"""Times kernels on a machine that others share.

The machine's speed drifts by more than good configs differ, so a time is only ever compared with one taken a
moment before or after it, on the same arrays.
"""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

Sample = TypeVar("Sample")

_SAMPLE_SECONDS = 0.001
_WARM_UP_SECONDS = 0.003
_LONG_RUN_SECONDS = 0.025
_TRIAL_SECONDS = 0.2
_EARLY_STOPS = ((1, 2.0), (2, 1.25), (5, 1.02), (9, 0.0))
"""Each entry is (pairs, factor): after that many sample pairs, stop if the candidate is `factor` times the best."""


class Timer:
    def __init__(self, seconds_a_run: Callable[[int], float], is_cold: bool = False) -> None:
        """A kernel whose weights are kept cold has little to warm up."""
        self._time = seconds_a_run
        runs = 1
        while (taken := self._wall_seconds(runs)) < _SAMPLE_SECONDS / 4:
            runs *= 8
        # Run counts are even, since runs alternate between two outputs.
        step = 1 if taken > _LONG_RUN_SECONDS * runs else 2
        self._warm_up, self._runs = (
            step * math.ceil(seconds * runs / taken / step)
            for seconds in (_WARM_UP_SECONDS / (10 if is_cold else 1), _SAMPLE_SECONDS)
        )

    def _wall_seconds(self, runs: int) -> float:
        start = time.perf_counter()
        self._time(runs)
        return time.perf_counter() - start

    def sample(self) -> float:
        """Seconds per run, after a warm-up that replaces what the previous kernel left in the caches."""
        self._time(self._warm_up)
        return max(self._time(self._runs), 1e-9)


def time_beside(candidate: Timer, baseline: Timer | None, best: float) -> tuple[float, float | None]:
    """Times a candidate and the baseline alternately. `best` is the lowest ratio to the baseline of any candidate."""
    ratios: list[float] = []
    bases: list[float] = []
    deadline = time.perf_counter() + _TRIAL_SECONDS
    while True:
        bases.append(baseline.sample() if baseline else 1.0)
        ratios.append(candidate.sample() / bases[-1])
        ratio, base = statistics.median_low(ratios), statistics.median(bases)
        if time.perf_counter() > deadline or any(len(ratios) >= n and ratio >= most * best for n, most in _EARLY_STOPS):
            return ratio * base, base if baseline else None


class Heat(NamedTuple, Generic[Sample]):
    """One part of a play-off, in which all entrants are timed on one set of arrays."""

    rounds: list[list[Sample]]  # for each round, each entrant's seconds
    crowding: float  # the factor by which waiting for a core slowed our threads


def time_heat(entrants: Sequence[Callable[[], Sample]], seconds: float, most_rounds: int = 15) -> Heat[Sample]:
    """Entrants take turns, forwards and then backwards, so that a change in the machine's load falls on all alike."""
    rounds: list[list[Sample]] = []
    ran, waited = _thread_seconds()
    start = time.perf_counter()
    # After two rounds, one starts only if it is expected to end in time.
    while len(rounds) < 2 or (
        len(rounds) < most_rounds and (time.perf_counter() - start) * (1 + 1 / len(rounds)) < seconds
    ):
        step = -1 if len(rounds) % 2 else 1
        rounds.append([sample() for sample in entrants[::step]][::step])
    running, waiting = _thread_seconds()
    return Heat(rounds, 1 + max(waiting - waited, 0) / max(running - ran, 1e-3))


def _thread_seconds() -> tuple[float, float]:
    """How long this process's threads have run, and how long they have waited for a core, which only Linux reports."""
    waited = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):
            waited += int(path.read_text().split()[1])
    return time.process_time(), waited * 1e-9
