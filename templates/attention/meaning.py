"""What attention computes, and its error bounds."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeVar

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.elementwise import Elementwise, Where
from tuner.templates.operators.tolerances import Bounds, around, finite_magnitudes, may_overflow, unbounded_where
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.workload import Epilogue, Operator

T = TypeVar("T")

STEPS = {
    "add": (0, 1), "subtract": (0, 1), "multiply": (0, 1), "divide": (0,), "maximum": (0, 1), "minimum": (0, 1),
    "tanh": (0,), "where": (1, 2),
}  # fmt: skip
"""What may be applied to the scores, and the operands that they may be. Each is monotonic in those."""
MOST_KEYS = 256
"""In a block, whose sums start from 0."""
_OTHERS = {"tanh": 0, "where": 2}


@dataclass(frozen=True)
class Attention(Operator):
    """softmax(steps(queries @ keys)) @ values, with the same batch axes on every operand.

    The keys are (depth, length), and the values (length, width). Each of the `steps` is one of `STEPS` and the position
    of the scores among its operands. Its others follow the values, and their last two axes may be 1 long.
    """

    steps: tuple[tuple[str, int], ...]
    zeroes_nan: bool  # a row whose softmax is NaN, as when all of it is masked, has weights of 0
    accumulator: str

    is_anchor = True
    epilogue = Epilogue.ANY_ORDER

    def arguments(self) -> str:
        return f"scores={','.join(name for name, _ in self.steps)}" * bool(self.steps)

    def working_dtype(self, operand: str) -> str:
        return operand if operand == "bool" else self.accumulator

    def multiply_adds(self, shapes: Sequence[Shape], result: Shape) -> Any:
        depth, length = shapes[1][-2:]
        return math.prod(result[:-1]) * length * (depth + result[-1])

    @property
    def masks(self) -> dict[int, bool]:
        """The operands that are the condition of a `where`, each with the value at which it keeps a score."""
        firsts = accumulate((_OTHERS.get(name, 1) for name, _ in self.steps), initial=3)
        return {n: position == 1 for n, (name, position) in zip(firsts, self.steps, strict=False) if name == "where"}

    def adjusted(self, scores: T, others: Sequence[T], apply: Callable[[Elementwise, list[T]], T]) -> T:
        """Applies the steps. It works on arrays and on IR alike."""
        remaining = iter(others)
        for name, position in self.steps:
            operands = [next(remaining) for _ in range(_OTHERS.get(name, 1))]
            operands.insert(position, scores)
            scores = apply(Where() if name == "where" else Ufunc(name), operands)
        return scores

    def reference(self, *operands: Array) -> Array:
        return self._by_matrix(operands, lambda *each: (self._exact(*each)[-1].astype(self.accumulator),))[0]

    def bounds(self, *operands: Array) -> Bounds:
        low, high = self._by_matrix(operands, self._matrix_bounds)
        return low, high

    def _by_matrix(self, operands: Sequence[Array], compute: Callable[..., Sequence[Array]]) -> list[Array]:
        """One matrix of the batch at a time, which keeps the memory for the scores small."""
        given, batch = [x.astype(self.working_dtype(x.dtype.name)) for x in operands], operands[0].shape[:-2]
        results = np.empty((2, *operands[0].shape[:-1], operands[2].shape[-1]), self.accumulator)
        for at in np.ndindex(batch):
            results[:, *at] = compute(*(x[at] for x in given))
        return list(results)

    def _exact(self, queries: Array, keys: Array, values: Array, *others: Array) -> tuple[Array, Array, Array]:
        """The adjusted scores, their softmax and the result. Only the steps round."""
        products = (queries.astype(np.float64) @ keys).astype(self.accumulator)
        scores = self.adjusted(products, others, lambda op, given: op.reference(*given)).astype(np.float64)
        powers = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights = powers / powers.sum(-1, keepdims=True)
        weights = np.where(np.isnan(weights), 0, weights) if self.zeroes_nan else weights
        return scores, weights, weights @ values

    def _matrix_bounds(self, queries: Array, keys: Array, values: Array, *others: Array) -> Bounds:
        dtype, (depth, length) = np.dtype(self.accumulator), keys.shape
        scores, weights, result = self._exact(queries, keys, values, *others)
        size, limits = finite_magnitudes(queries) @ finite_magnitudes(keys), np.finfo(dtype)
        ends = np.stack(around(queries.astype(np.float64) @ keys, size, depth + 2, dtype))
        ends = self.adjusted(ends, others, _widest)
        is_same = (ends == scores) | (np.isnan(ends) & np.isnan(scores))
        moved = np.nan_to_num(np.where(is_same, 0, abs(ends - scores)).max(0), nan=np.inf)
        # How far each weight may be off: by its score's error, by the rounding of its exponent, and by underflow.
        below = scores - scores.max(-1, keepdims=True, initial=-np.inf)
        highest = np.exp(np.minimum(below * (1 - limits.eps) + moved + 8 * limits.eps, 1)) + 4 * float(limits.tiny)
        spread = np.nan_to_num(highest * weights.max(-1, keepdims=True, initial=0) - weights)
        magnitudes, total = finite_magnitudes(values), spread.sum(-1, keepdims=True)
        mean = weights @ magnitudes
        roundings = min(length, MOST_KEYS) + length / 2 + 16  # within a block of keys, and between blocks
        error = 1.5 * (spread @ magnitudes + total * mean) + roundings * float(limits.eps) * mean + length * limits.tiny
        is_unsure = (total > 0.25) | (may_overflow(size, dtype) | ~(moved < limits.max)).any(-1, keepdims=True)
        # A value that is not finite may or may not reach a row that gives it no weight.
        is_wild = ~np.isfinite(values).all(0) | may_overflow(magnitudes.sum(0), dtype)
        error = np.nan_to_num(error)
        return unbounded_where(is_unsure | is_wild, ((result - error).astype(dtype), (result + error).astype(dtype)))


def _widest(op: Elementwise, given: list[Array]) -> Array:
    """A step on the two ends of each score's range, which are stacked on the first axis."""
    if (bounds := op.bounds(*given)) is None:
        return op.reference(*given)
    return np.stack([bounds[0].min(0), bounds[1].max(0)])
