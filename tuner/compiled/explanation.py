"""The text of `Compiled.explain`."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from tuner.backends.runtime.plan import Slot

_RANKED = 12


def format_seconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.{1 if seconds * scale >= 100 else 2}f} {unit}"


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def some_names(names: Sequence[str]) -> str:
    return "".join(names[:1]) + f" and {len(names) - 1} more" * (len(names) > 1)


def explain(kernels: Sequence[Any], blocks: Sequence[Slot], where: str) -> str:
    """Equal kernels are listed once, with all their numbers."""
    equal = defaultdict(list)
    for number, kernel in enumerate(kernels, 1):
        equal[kernel.description, kernel.origin, json.dumps(kernel.config)].append(number)
    lines = [f"{counted(len(kernels), 'kernel')} on {where}"]
    if len(kernels) > 1:
        origins = ", ".join(f"{n} {origin}" for origin, n in Counter(each.origin for each in kernels).most_common())
        lines.append(f"{len(equal)} distinct. Their configs: {origins}")
    if blocks:
        total = sum(block.nbytes for block in blocks)
        size = f"{total:,} bytes" if isinstance(total, int) else "a size that depends on the call"
        lines.append(f"Intermediate results share {counted(len(blocks), 'buffer')}, of {size}")
    if len(kernels) > 1:
        lines += [*_ranking(kernels, list(equal.values())), "Kernels:"]
    for (description, origin, config), (first, *others) in equal.items():
        kernel = kernels[first - 1]
        recorded = "" if kernel.seconds is None else f", recorded at {format_seconds(kernel.seconds)}"
        lines += [f"{first}. {description}", f"   {origin}{recorded}: {config}"]
        lines += [f"   {note}" for note in kernel.notes]
        lines += [f"   it is also kernel {', '.join(map(str, others))}"] * bool(others)
    return "\n".join(lines)


def _ranking(kernels: Sequence[Any], groups: Sequence[Sequence[int]]) -> Iterator[str]:
    """The lines that rank groups of equal kernels by their share of the time."""
    firsts = [kernels[numbers[0] - 1] for numbers in groups]
    seconds = [len(own) * (each.seconds or each.estimated_seconds) for each, own in zip(firsts, groups, strict=True)]
    total, ranked = sum(seconds), sorted(range(len(groups)), key=seconds.__getitem__, reverse=True)
    unrecorded = sum(kernel.seconds is None for kernel in kernels)
    yield "Share of the time" + f" (a rough estimate for the {unrecorded} without a record)" * bool(unrecorded) + ":"
    for own in ranked[:_RANKED]:
        first, *others = groups[own]
        uses = f" and {len(others)} like it" * bool(others)
        yield f"{seconds[own] / total:7.1%}  {firsts[own].name}, kernel {first}{uses}"
    if rest := ranked[_RANKED:]:
        yield f"{sum(map(seconds.__getitem__, rest)) / total:7.1%}  all others"
