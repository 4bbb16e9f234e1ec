"""The contraction's schedules, with a right operand that is decoded as it is read."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert
from tuner.backends.ir.grammar import F32, I32, U32, Expr, Index
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.plan import Slot
from tuner.templates.contraction.blocks.meaning import BlockMatmul
from tuner.templates.contraction.cpu import CpuContraction
from tuner.templates.contraction.family import ContractionAlgorithm, Product
from tuner.templates.contraction.gpu.matrix_vector import MatrixVector
from tuner.templates.contraction.gpu.tiles import GpuContraction
from tuner.templates.contraction.packing import Panels
from tuner.templates.fusion.accessor import Accessor, Spread
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.space import Knobs

FEW_ROWS = 32
"""With more rows, it pays a CPU to decode the weights into scratch once, and not in registers for each four rows."""


@dataclass(frozen=True)
class Decoded(Accessor):
    """The weights as floats, in vectors along the columns."""

    op: BlockMatmul
    words: Product  # whose right operand is the matrix of words

    @property
    def plain(self) -> None:
        return None

    def stride(self, axis: int) -> Size:
        return 1 if axis == -1 else 2 * self.words.columns

    def word(self, k: Builder, start: Expr, block: Index, number: Index, lanes: int) -> Expr:
        """`start` is from `words.start`."""
        return k.let(self.words.read_right(k, 0, 0, block * self.op.block_words + number, start, lanes))

    def scale(self, k: Builder, start: Expr, block: Index, lanes: int) -> Expr:
        return bitcast(self.word(k, start, block, self.op.code_words, lanes), F32)

    def zero(self, k: Builder, start: Expr, block: Index, lanes: int) -> Expr | float:
        if self.op.zero is not None:
            return float(self.op.zero)
        return bitcast(self.word(k, start, block, self.op.code_words + 1, lanes), F32)

    def read(
        self, k: Builder, at: Sequence[Index], lanes: int = 1, *, spread: Spread | None = None, ahead: int = 0
    ) -> Expr:
        assert spread is None, "a vector of weights lies along the columns"
        op, channel, start = self.op, k.index(at[-2]), self.words.start(k, 0, k.index(at[-1]))
        block = k.let(channel // op.block)
        word = self.word(k, start, block, channel % op.block // op.per_word, lanes)
        codes = (word >> convert(channel % op.per_word * op.bits, U32)) & (2**op.bits - 1)
        centred = convert(bitcast(codes, I32), F32) - self.zero(k, start, block, lanes)
        return k.let(centred * self.scale(k, start, block, lanes))


class BlockAlgorithm(ContractionAlgorithm[Knobs]):
    def read_as(self, dtype: str) -> str:
        return dtype if dtype == "uint32" else super().read_as(dtype)

    def packing(self) -> Panels:
        return Panels.of(self.operands[1].shape, 1, "uint32")

    @cached_property
    def products(self) -> list[Product]:
        product, op = super().products[0], self.node.op
        assert isinstance(op, BlockMatmul)
        words = product._replace(depth=self.operands[1].shape[0])
        return [product._replace(right=Decoded(product.right.terms, op, words), packed=False)]


class CpuBlocks(BlockAlgorithm[Any], CpuContraction):
    def binder(self, *others: Slot) -> Binder:
        """Leaves the calls that have few rows to another variant."""
        binder, product = super().binder(*others), self.products[0]
        if self.typical(product.rows) > FEW_ROWS and product.result.is_contiguous(-1):
            binder.need(product.rows, FEW_ROWS + 1)
        return binder


class GpuBlocks(BlockAlgorithm[Any], GpuContraction):
    pass


class BlocksMatrixVector(BlockAlgorithm[Any], MatrixVector):
    pass
