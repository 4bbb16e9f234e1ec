"""What the operators of order compute. In all of them NaN is above every number, and -0.0 equals 0.0."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.workload import EXTENT, Operator


def _ranks(x: Array) -> Array:
    """Integers in the same order as the values."""
    return np.unique(x != 0 if x.dtype == bool else x, return_inverse=True)[1].reshape(x.shape)


@dataclass(frozen=True)
class Argsort(Operator):
    """The positions of the first `count` elements of each row, in sorted order. Equal elements keep their order."""

    count: Any = field(metadata=EXTENT)
    descending: bool

    is_anchor = True

    def arguments(self) -> str:
        return "descending" * self.descending

    def reference(self, *operands: Array) -> Array:
        ranks = _ranks(operands[0])
        return np.argsort(-ranks if self.descending else ranks, kind="stable")[..., : self.count].astype(np.int64)


@dataclass(frozen=True)
class SearchSorted(Operator):
    """For each element of the second operand, how many of the first, a sorted vector, are below it.

    On the `right` side equal ones count too. The steps of the bisection are fixed, so that an unsorted vector also
    gives the same result in every kernel.
    """

    right: bool

    is_anchor = True

    def reference(self, *operands: Array) -> Array:
        table, values = np.split(_ranks(np.concatenate([x.reshape(-1) for x in operands])), [operands[0].size])
        found = np.zeros(values.shape, np.int64)
        for bit in reversed(range(len(table).bit_length())):
            probe = found + (1 << bit)
            is_below = table[np.minimum(probe, len(table)) - 1] < values + self.right
            found = np.where((probe <= len(table)) & is_below, probe, found)
        return found.reshape(operands[1].shape)


@dataclass(frozen=True)
class Suppress(Operator):
    """Greedy non-maximum suppression. For each batch and class, the chosen boxes in order, and then -1 up to `room`.

    Its operands are the scores and whether each is eligible, as (batches, classes, boxes); the boxes' two low and two
    high sides, each as (batches, boxes); the greatest overlap allowed; and the most boxes to choose.
    """

    room: Any = field(metadata=EXTENT)

    is_anchor = True

    @property
    def name(self) -> str:
        return "non_max_suppression"

    def reference(self, *operands: Array) -> Array:
        scores, eligible, *sides, threshold, most = operands
        chosen, ranks = np.full((*scores.shape[:2], self.room), -1, np.int64), _ranks(scores)
        for batch, label in np.ndindex(scores.shape[:2]):
            (left,) = np.nonzero(eligible[batch, label])
            left = left[np.argsort(-ranks[batch, label, left], kind="stable")]
            for place in range(min(int(most), self.room)):
                if not len(left):
                    break
                chosen[batch, label, place], boxes = left[0], [side[batch, left] for side in sides]
                left = left[1:][~(_overlaps(*boxes)[1:] > threshold)]
        return chosen


def _overlaps(top: Array, left: Array, bottom: Array, right: Array) -> Array:
    """The intersection over the union of each box with the first. It is NaN where they do not meet."""
    height, width = (
        np.where(high < high[0], high, high[0]) - np.where(low > low[0], low, low[0])
        for low, high in ((top, bottom), (left, right))
    )
    area, common = (bottom - top) * (right - left), height * width
    return np.where((height > 0) & (width > 0), common / (area + area[0] - common), np.nan)
