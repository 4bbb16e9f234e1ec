"""Chooses the lengths that an open program's kernels are picked and tuned for."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Dim, dims_of
from tuner.graph.graph import Graph

_LONG = (1 << 20, 61440, 3840, 960, 384, 192)
_SHORT = (128, 96, 64, 48, 32, 24, 16, 8, 4, 2, 1)
"""The lengths to try. Most have many factors, so that they pass a program's checks."""
_MOST_ELEMENTS = 1 << 22
_BATCH = 4


class Typical(NamedTuple):
    lengths: Lengths
    is_valid: bool  # a call could have these lengths


def typical_lengths(graph: Graph) -> tuple[Typical, ...]:
    """The n-th entry has each `Dim`'s n-th typical length, or its last. Those without any get one common length."""
    dims = [dim for dim in graph.origins if dim not in graph.counts]
    shapes = {node.shape: None for node in graph.nodes if dims_of(node.shape)} if graph.origins else {}
    # A count's typical value is a guess, so a check on it rules out only the steps that depend on it.
    found, margins = [], [check.margin for check in graph.checks.values() if not check.needs_any(graph.counts)]
    for number in range(max([1, *(len(dim.typicals) for dim in dims)])):
        given = {dim: dim.typicals[min(number, len(dim.typicals) - 1)] for dim in dims if dim.typicals}
        options = _candidates(graph, given, [dim for dim in dims if dim not in given])
        valid = (lengths for lengths in options if all(lengths[margin] >= 0 for margin in margins))
        chosen = None
        for chosen in itertools.islice(valid, 2 * len(_LONG) + len(_SHORT)):
            if all(math.prod(chosen.of(shape)) <= _MOST_ELEMENTS for shape in shapes):
                break
        fallback = _completed(graph, {dim: _within(dim, 96) for dim in dims} | given)
        found.append(Typical(fallback, False) if chosen is None else Typical(chosen, True))
    return tuple(found)


def _candidates(graph: Graph, given: dict[Dim, int], others: Sequence[Dim]) -> Iterator[Lengths]:
    """From long to short. If not all can be long, an axis that is only ever the first is taken for a batch."""
    inner = dims_of(n for _, spec in graph.arguments.values() for n in spec.shape[1:])
    has_batch = any(dim in inner for dim in others)
    pairs = [(n, n) for n in _LONG] + [(min(n, _BATCH) if has_batch else n, n) for n in (*_LONG[3:], *_SHORT)]
    for first, later in (*pairs, *((n, n) for n in range(3, 1025))) if others else [(0, 0)]:
        yield _completed(graph, given | {dim: _within(dim, later if dim in inner else first) for dim in others})


def _within(dim: Dim, length: int) -> int:
    return int(min(max(length, dim.min), dim.bounds[1]))


def _completed(graph: Graph, dims: dict[Dim, int]) -> Lengths:
    lengths = Lengths(dims.items())
    for count, typical in graph.counts.items():
        lengths[count] = max(lengths[typical], 0)
    return lengths
