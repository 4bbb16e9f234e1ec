"""How the benchmarks time a call, and print what they find."""

import statistics
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from peers import Path

_PAUSE = 0.02
_WARM_UP = 0.02
_BURST = 0.05


def settle() -> None:
    """Waits for the last contender's threads to stop spinning, for two seconds at most."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 10:
            return


def burst(path: Path) -> float:
    """The median time of a call, in a loop of `y = f(x)`."""
    settle()
    run, finish = path.run, path.finish or (lambda: None)
    calls, start = 0, time.perf_counter()
    while calls < 2 or time.perf_counter() - start < _WARM_UP:
        result, calls = run(), calls + 1
        finish()
    # Long enough that neither reading the clock nor waiting for a device counts.
    batch = max(1, int(calls * (5e-3 if path.finish else 1e-4) / _WARM_UP))
    samples, start = [], time.perf_counter()
    while len(samples) < 3 or time.perf_counter() - start < _BURST:
        before = time.perf_counter()
        for _ in range(batch):
            result = run()
        finish()
        samples.append((time.perf_counter() - before) / batch)
    del result
    return statistics.median(samples)


def race(runs: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The median time of each contender, over rounds in which they take turns."""
    times = [[burst(Path(run)) for run in runs.values()] for _ in range(rounds)]
    return dict(zip(runs, map(statistics.median, zip(*times, strict=True)), strict=True))


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def table(head: list[str], lines: list[list[str]]) -> None:
    for cells in (head, ["---", *["--:"] * (len(head) - 1)], *lines):
        print(f"| {' | '.join(cells)} |")
    print()
