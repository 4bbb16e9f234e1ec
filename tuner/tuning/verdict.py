"""Picks a play-off's winner from its heats."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from tuner.measure.timing import Heat

_CLEAR_WIN = 1.03
"""Equal kernels differ by up to about this much in a play-off."""
_CROWDED = 1.1


class Verdict(NamedTuple):
    winner: int
    seconds: list[float]  # each entrant's time
    crowding: float  # the slowdown from other processes, or 1 if that is negligible


def judge(
    heats: Sequence[Heat[float]], default: int | None, earlier: int | None, cores: int, margin: float = _CLEAR_WIN
) -> Verdict:
    """Picks the winner. The default stays, unless an entrant beats it in every heat, and by the `margin` overall.

    Kernels that share `cores` cores with other processes slow down unequally: one that uses a single thread, or
    waits for memory, may lose nothing while the default loses its other threads. So a win must then also be as
    large as that loss could be, and the winner of an earlier play-off has the same protection as the default.
    """
    entrants, base = range(len(heats[0].rounds[0])), default or 0
    crowding = min(statistics.median(heat.crowding for heat in heats), cores)
    crowding = crowding if crowding > _CROWDED else 1.0

    def leads(entrant: int, other: int) -> list[float]:
        return [statistics.median(times[other] / times[entrant] for times in heat.rounds) for heat in heats]

    def beats(entrant: int, other: int) -> bool:
        by_heat = leads(entrant, other)
        return min(by_heat) > crowding and statistics.geometric_mean(by_heat) > margin * crowding

    reference = statistics.median(times[base] for heat in heats for times in heat.rounds)
    seconds = [reference / statistics.geometric_mean(leads(entrant, base)) for entrant in entrants]
    holder = default
    if earlier is not None and crowding > 1 and (default is None or not beats(default, earlier)):
        holder = earlier
    contenders = [entrant for entrant in entrants if holder is None or beats(entrant, holder)]
    return Verdict(min(contenders, key=seconds.__getitem__, default=holder or 0), seconds, crowding)


def standard_error(heats: Sequence[Heat[float]]) -> float:
    """That of the median of the last entrant's log ratios to the first, estimated from their median deviation."""
    ratios = [math.log(times[-1] / times[0]) for heat in heats for times in heat.rounds]
    middle = statistics.median(ratios)
    return 1.86 * statistics.median(abs(ratio - middle) for ratio in ratios) / math.sqrt(len(ratios))
