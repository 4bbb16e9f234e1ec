"""Measures how alike two tasks are, and transfers a config from one to the other."""

import json
import math
from functools import lru_cache
from typing import Any

from tuner.database.records import Identity, Task
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import ALGORITHM, Config, Space

_OTHER_STRUCTURE = 4.0


@lru_cache(maxsize=4096)
def _log_extents(nodes: str) -> list[list[float]]:
    """The log of each extent of each node."""
    try:
        return [[math.log2(max(n, 1)) for n in node["shape"]] for node in json.loads(nodes)]
    except (LookupError, TypeError, ValueError):
        return []


def distance(task: Task, other: Task) -> float:
    """Roughly how many doublings of size separate two tasks. It is infinite if configs cannot transfer between them."""
    mine, theirs = _log_extents(task.nodes), _log_extents(other.nodes)
    if task.template != other.template or not theirs:
        return math.inf
    sizes = abs(max(map(sum, mine)) - max(map(sum, theirs)))
    apart = _OTHER_STRUCTURE
    if task.structure == other.structure and list(map(len, mine)) == list(map(len, theirs)):
        apart = max(
            (abs(a - b) for pair in zip(mine, theirs, strict=True) for a, b in zip(*pair, strict=True)), default=0
        )
    return (apart + sizes) / 2 + _between_devices(task.device, other.device) + 0.25 * (task.version != other.version)


def _between_devices(mine: Identity, theirs: Identity) -> float:
    threads = abs(math.log2(mine.threads / max(theirs.threads, 1))) / 2
    return (
        threads
        + 0.1 * (mine.driver != theirs.driver)
        + (mine.model != theirs.model)
        + (mine.features != theirs.features)
    )


def carry_over(config: Config, source: Schedule, space: Space[Any]) -> Config:
    """The config of `space` that differs from its default in the way that `config` differs from the source's default.

    Defaults already follow the shape and the device. So a knob is carried over only where the two defaults
    agree on it: where they differ, the shapes lie on either side of a limit, such as the size of a cache.
    """
    algorithm = source.configured(source.space.fit(config)).algorithm
    chosen = {} if algorithm is source.default_algorithm else {ALGORITHM: algorithm.name}
    theirs, mine = source.space.fit(chosen), space.fit(chosen)
    return space.fit(chosen | {k: config[k] for k in mine if k in config and config[k] != theirs.get(k) == mine[k]})
