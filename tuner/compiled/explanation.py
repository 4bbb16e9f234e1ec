"""The text of `Compiled.explain`."""

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.backends.runtime.plan import Slot

_RANKED = 12


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if seconds * scale >= 100 else 2}f} {unit}"


def explain(kernels: Sequence[Any], blocks: Sequence[Slot], where: str) -> str:
    lines = [f"{len(kernels)} kernel{'s' * (len(kernels) != 1)} on {where}"]
    for number, kernel in enumerate(kernels, 1):
        recorded = "" if kernel.seconds is None else f", recorded at {format_seconds(kernel.seconds)}"
        lines += [
            f"{number}. {kernel.description}",
            f"   {kernel.origin}{recorded}: {json.dumps(kernel.config)}",
            *(f"   {note}" for note in kernel.notes),
        ]
    if blocks:
        total = sum(block.nbytes for block in blocks)
        size = f"{total:,} bytes" if isinstance(total, int) else "a size that depends on the call"
        lines.append(f"Intermediate results share {len(blocks)} buffer{'s' * (len(blocks) > 1)}, of {size}")
    return "\n".join([*lines, *(_ranking(kernels) if len(kernels) > 1 else ())])


def _ranking(kernels: Sequence[Any]) -> Iterator[str]:
    """The lines that rank kernels by their share of the time. Equal kernels count together."""
    seconds, numbers = defaultdict[str, float](float), defaultdict(list)
    for number, kernel in enumerate(kernels, 1):
        seconds[kernel.description] += kernel.seconds or kernel.estimated_seconds
        numbers[kernel.description].append(number)
    total, ranked = sum(seconds.values()), sorted(seconds, key=seconds.__getitem__, reverse=True)
    unrecorded = sum(kernel.seconds is None for kernel in kernels)
    yield "Share of the time" + f" (a rough estimate for the {unrecorded} without a record)" * bool(unrecorded) + ":"
    for own in ranked[:_RANKED]:
        name, listed = kernels[numbers[own][0] - 1].name, ", ".join(map(str, numbers[own]))
        yield f"{seconds[own] / total:7.1%}  {name}, kernel{'s' * (',' in listed)} {listed}"
    if others := ranked[_RANKED:]:
        yield f"{sum(map(seconds.__getitem__, others)) / total:7.1%}  all others"
