"""What a task's trials show."""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tuner.database.records import Record, Task
from tuner.database.sql.reader import Reader
from tuner.search.model import knob_shares

MOST_TRIALS = 5000


class Findings(NamedTuple):
    trials: int
    best_so_far: list[tuple[int, float]]  # a trial count, and the best seconds up to it
    knobs: dict[str, float]  # each knob's share of the variation that a model explains, largest first
    predictions: list[tuple[float, float]]  # predicted and measured seconds
    failures: Sequence[tuple[tuple[str, str], int]]  # how often each status came with each message
    default_seconds: float | None


def findings(reader: Reader, task: Task) -> Findings:
    """Analyses a task's first trials. Times are scaled to the default's median time, to remove the machine's drift."""
    trials: Sequence[Record] = list(itertools.islice(reader.records(task, "search"), MOST_TRIALS))
    defaults = [record.default_seconds for record in trials if record.default_seconds]
    usual = float(np.median(defaults)) if defaults else None
    scales = [usual / record.default_seconds if usual and record.default_seconds else 1 for record in trials]
    seconds = [(record.seconds or math.inf) * scale for record, scale in zip(trials, scales, strict=True)]
    failed = (r for r in itertools.chain(trials, reader.records(task, "playoff")) if r.seconds is None)
    return Findings(
        len(trials),
        [(n, best) for n, best in enumerate(itertools.accumulate(seconds, min), 1) if best < math.inf],
        knob_shares([record.config for record in trials], seconds),
        [
            (record.predicted_seconds * scale, taken)
            for record, scale, taken in zip(trials, scales, seconds, strict=True)
            if record.predicted_seconds and record.seconds
        ],
        Counter((record.status, record.message.partition("\n")[0][:200]) for record in failed).most_common(20),
        usual,
    )
