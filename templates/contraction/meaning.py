"""What contractions compute, and their error bounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.tolerances import Summation, widened
from tuner.templates.operators.window import Windowed
from tuner.templates.operators.workload import OPTIONAL, Epilogue, Operator

FEW_IN = 8
"""Large words are few if at most one word in so many is."""


def in_words(weights: Array, count: int) -> Array:
    """Moves each `count` neighbouring channels to a last axis. The last ones are filled up with zeros."""
    axis = int(weights.ndim > 2)
    before, depth, after = weights.shape[:axis], weights.shape[axis], weights.shape[axis + 1 :]
    words = np.zeros((*before, -(-depth // count), *after, count), weights.dtype)
    for number in range(count):
        own = np.moveaxis(weights, axis, 0)[number::count]
        np.moveaxis(words, axis, 0)[: len(own), ..., number] = own
    return words


def large(quads: Array) -> Array:
    """Which words of four int8 have a pair whose products with uint8 may not sum to an int16."""
    first, second = (abs(np.add(quads[..., n], quads[..., n + 1], dtype=np.int16)) > 128 for n in (0, 2))
    return np.asarray(first | second)


@dataclass(frozen=True)
class Contraction(Operator):
    accumulator: str  # the dtype of the products, their sums and the result
    # For uint8 by constant int8: how many of the weights' words are `large`.
    large_words: Literal["none", "few", "any"] = field(default="any", kw_only=True, metadata=OPTIONAL)
    is_anchor = True
    epilogue = Epilogue.ANY_ORDER
    weights = 1

    def _products(self, x: Array, w: Array) -> Array:
        raise NotImplementedError

    def _terms(self, x: Shape) -> Any:
        """The number of products summed for one output element."""
        raise NotImplementedError

    def working_dtype(self, operand: str) -> str:
        return self.accumulator

    def reference(self, *operands: Array) -> Array:
        factors = (widened(x.astype(self.accumulator, copy=False)) for x in operands)
        return self._products(*factors).astype(self.accumulator)

    def random_weights(self, shape: Shape, rng: np.random.Generator) -> Array | None:
        if self.large_words == "any":
            return None
        weights = rng.integers(-64, 64, shape, np.int8, endpoint=True)
        if self.large_words == "few":
            weights.flat[rng.integers(weights.size, size=weights.size // (4 * FEW_IN))] = -128
        return weights

    def multiply_adds(self, shapes: Sequence[Shape], result: Shape) -> Any:
        return math.prod(result) * self._terms(shapes[0])

    def summation(self, shapes: Sequence[Shape]) -> Summation:
        return Summation(self._products, terms := self._terms(shapes[0]), terms + 2, self.accumulator)


@dataclass(frozen=True)
class Matmul(Contraction):
    """The second operand is one matrix, or has the batch axes of the first."""

    def _products(self, x: Array, w: Array) -> Array:
        return np.asarray(x @ w)

    def _terms(self, x: Shape) -> Any:
        return x[-1]


@dataclass(frozen=True)
class Conv(Contraction, Windowed):
    """The second operand is (outputs, channels / groups, kernel axes)."""

    groups: int
    fill: int = field(default=0, kw_only=True, metadata=OPTIONAL)  # of the padding: a quantised input's zero point

    def arguments(self) -> str:
        return super().arguments() + f" group={self.groups}" * (self.groups > 1)

    def _terms(self, x: Shape) -> Any:
        return x[1] // self.groups * math.prod(self.kernel)

    def _products(self, x: Array, w: Array) -> Array:
        groups, depth, window = self.groups, x.shape[1] // self.groups, self.window(x.shape)
        if len(x) * window.pixels <= len(w) and not self.skips_padding:  # the weights outweigh a copy of each window
            windows = np.stack([seen for _, seen in self.seen(x, self.fill)], 2)
            columns = windows.reshape(len(x), groups, depth * window.taps, window.pixels)
            total = w.reshape(groups, len(w) // groups, depth * window.taps) @ columns
            return np.asarray(total).reshape(len(x), len(w), *window.results)
        by_tap = np.moveaxis(w.reshape(groups, -1, depth, *self.kernel), (0, 1, 2), (-3, -2, -1))

        def products(tap: Shape, seen: Array) -> Array:
            total = np.ascontiguousarray(by_tap[tap]) @ seen.reshape(len(x), groups, depth, window.pixels)
            return np.asarray(total).reshape(len(x), -1, *window.results)

        return self.weighted(x, products, self.fill)
