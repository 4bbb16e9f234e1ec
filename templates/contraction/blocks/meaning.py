"""The format of block-quantised weights, and what a product with them computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.contraction.meaning import Contraction
from tuner.templates.operators.tolerances import Summation


@dataclass(frozen=True)
class BlockMatmul(Contraction):
    """x @ weights, where each weight is (code - zero) * scale. The second operand is a matrix of uint32.

    Down a column, each block has its unsigned codes, the first in the low bits of a word, then its scale as a float32,
    and then its zero point as a float32, unless all blocks share one. The last block is filled up with any codes.
    """

    bits: int
    block: int  # in codes; a multiple of those in a word
    zero: int | None

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def code_words(self) -> int:
        return self.block // self.per_word

    @property
    def block_words(self) -> int:
        return self.code_words + 1 + (self.zero is None)

    def arguments(self) -> str:
        return f"bits={self.bits} block={self.block}"

    def encoded(self, codes: Array, scales: Array, zeros: Array) -> Array:
        """The second operand, from uint8 codes of (depth, columns), and scales and zeros of (blocks, columns)."""
        (blocks, columns), per_byte = scales.shape, 8 // self.bits
        by_column = np.zeros((columns, blocks * self.block), np.uint8)
        by_column[:, : len(codes)] = codes.T
        packed = sum(by_column[:, n::per_byte] << np.uint8(n * self.bits) for n in range(per_byte))
        parts = [np.asarray(packed).view(np.uint32).reshape(columns, blocks, -1)]
        parts += [x.T.astype(np.float32).view(np.uint32)[..., None] for x in (scales, zeros)[: 1 + (self.zero is None)]]
        return np.concatenate(parts, 2).reshape(columns, -1).T

    def random_weights(self, shape: Shape, rng: np.random.Generator) -> Array:
        blocks, columns = shape[0] // self.block_words, shape[1]
        codes, zeros = (
            rng.integers(2**self.bits, size=(n, columns), dtype=np.uint8) for n in (blocks * self.block, blocks)
        )
        return np.ascontiguousarray(self.encoded(codes, rng.uniform(-1, 1, zeros.shape) / 2**self.bits, zeros))

    def factors(self, operands: Sequence[Array]) -> Sequence[Array]:
        x, words = operands
        blocks = np.ascontiguousarray(words).reshape(-1, self.block_words, words.shape[1])
        shifts, rest = (
            np.arange(0, 32, self.bits, dtype=np.uint32)[:, None],
            blocks[:, self.code_words :].view(np.float32),
        )
        codes = (blocks[:, : self.code_words, None] >> shifts) & (2**self.bits - 1)
        codes = codes.astype(np.float32).reshape(len(blocks), self.block, -1)
        weights = (codes - (rest[:, 1:] if self.zero is None else self.zero)) * rest[:, :1]
        return x, weights.reshape(-1, words.shape[1])[: x.shape[-1]]

    def reference(self, *operands: Array) -> Array:
        return super().reference(*self.factors(operands))

    def summation(self, shapes: Sequence[Shape]) -> Summation:
        return super().summation(shapes)._replace(factors=self.factors)

    def _products(self, x: Array, w: Array) -> Array:
        return np.asarray(x @ w)

    def _terms(self, x: Shape) -> Any:
        return x[-1]
