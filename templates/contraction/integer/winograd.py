"""A 3x3 convolution of bytes by Winograd's F(2, 3), which is exact in integers.

G is doubled, which makes it whole, and each pass of A halves the sums again. The transformed pixels and weights fit in
int16, so pairs of them are multiplied as the direct algorithm multiplies bytes on AVX2, 2.25 times less often.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast
from tuner.backends.ir.grammar import I16, I32, U32, Expr
from tuner.backends.runtime.device import Array
from tuner.templates.contraction.integer.algorithms import InWords
from tuner.templates.contraction.integer.words import WordPanels
from tuner.templates.contraction.winograd.choice import best_tile
from tuner.templates.contraction.winograd.cpu import CpuWinograd, Knobs
from tuner.templates.contraction.winograd.transforms import TAPS, Transforms

_MOST_CHANNELS = 2**31 // (4 * TAPS * 255 * 255)
"""Four times a sum must fit in int32."""


@dataclass(frozen=True)
class IntegerTransforms(Transforms):
    def of_pixels(self, k: Builder, line: Sequence[Expr]) -> list[Expr]:
        return [bitcast(x, I32) for x in super().of_pixels(k, [bitcast(word, I16) for word in line])]

    def of_sums(self, k: Builder, line: Sequence[Expr]) -> list[Expr]:
        return [k.let(bitcast(x, I32) >> 1) for x in super().of_sums(k, [bitcast(total, U32) for total in line])]


@dataclass(frozen=True)
class TransformedPairs(WordPanels):
    def pack(self, weights: Array) -> Array:
        g = (2 * IntegerWinograd.transforms.g).astype(np.float32)  # which holds every step exactly
        points = weights.reshape(-1, TAPS).astype(np.float32) @ np.kron(g, g).T
        return super().pack(points.astype(np.int16).reshape(*weights.shape[:2], -1))


class IntegerWinograd(InWords[Knobs], CpuWinograd):
    name, transforms, accumulator, count = "winograd_2", IntegerTransforms(2), "int32", 2

    def applies(self) -> bool:
        are_bytes = all(operand.dtype in ("int8", "uint8") for operand in self.operands)
        return are_bytes and super().applies() and self.operands[1].shape[1] <= _MOST_CHANNELS

    def is_preferred(self) -> bool:
        """An instruction that multiplies four bytes gains as much, without the transforms."""
        batch, columns, height, width = map(self.typical, self.node.shape)
        pays = best_tile(self.device, batch, self.product.depth, columns, height, width, [2]) is not None
        return pays and self.device.dot_product == "pairs"

    @property
    def packed_taps(self) -> int:
        return self.transforms.side**2

    def packing(self) -> WordPanels:
        return TransformedPairs.of_words((*self.operands[1].shape[:2], self.packed_taps), 1, 2, self.count)

    def bounds(self, *operands: Array) -> None:
        return None
