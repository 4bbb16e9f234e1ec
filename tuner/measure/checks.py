"""What a right result is, and how one is told from a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.runner import Runner

POISON = 0x55


class Answer(NamedTuple):
    """A correct result: the exact bytes in `low`, or, given `high`, the range that each element may lie in."""

    low: Array
    high: Array | None = None

    def poisoned(self) -> Array:
        """An output buffer in which every byte is wrong, so that an element that is never written cannot pass."""
        array = allocator(self.low.shape, self.low.dtype.name)()
        np.bitwise_xor(_bytes(self.low), POISON, out=_bytes(array))
        return array

    def fault(self, result: Array) -> str:
        low, high = self
        if result.shape != low.shape:
            return f"the result has shape {result.shape}, not {low.shape}"
        if high is None:
            right = (_bytes(result) == _bytes(low)).all()
        else:
            inside = (result >= low) & (result <= high)
            right = inside.all() or (inside | ((result != result) & _allows_nan(low, high))).all()
            if low.dtype == bool:  # any byte but 0 is true, and so is the poison
                right = right and (_bytes(result) != _bytes(low) ^ POISON).all()
        return "" if right else "the result differs from the reference"


@dataclass(frozen=True)
class Check:
    """Inputs, with the right answer for each output."""

    inputs: Sequence[Array]
    answers: Sequence[Answer]

    def fault(self, runner: Runner) -> str:
        """What is wrong with a candidate's results, or an empty string."""
        results = runner(usable(self.inputs), dict(enumerate(map(Answer.poisoned, self.answers))))
        return next(filter(None, map(Answer.fault, self.answers, results)), "")


def _allows_nan(low: Array, high: Array) -> Array:
    """Where NaN is a correct result: the bound itself is NaN, or the range is unbounded."""
    return np.asarray((low != low) | ((low == -np.inf) & (high == np.inf)))


def _bytes(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def usable(inputs: Sequence[Array]) -> list[Array]:
    return [array.view(array.dtype.name) for array in inputs]
