"""The contraction's schedules, with a dot product of words for each multiplication."""

from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np

from tuner.backends.ir.grammar import I16, Type, type_of
from tuner.templates.contraction.cpu import CpuContraction
from tuner.templates.contraction.family import ContractionAlgorithm, Product
from tuner.templates.contraction.gpu.matrix_vector import MatrixVector
from tuner.templates.contraction.gpu.tiles import GpuContraction
from tuner.templates.contraction.integer.words import BytePairs, WordPanels, Words, add_pairs, add_quads
from tuner.templates.contraction.meaning import Contraction, Conv
from tuner.templates.contraction.packing import Panels
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.scheduling.loops import ceil_div
from tuner.templates.scheduling.space import Knobs


class InWords(ContractionAlgorithm[Knobs]):
    count: ClassVar[int]
    """The channels in a word."""

    def applies(self) -> bool:
        dtypes = {"int8", "uint8", *["int16"] * (self.count == 2)}
        are_narrow = all(operand.dtype in dtypes for operand in self.operands)
        return are_narrow and self.node.dtype == "int32" and super().applies()

    @property
    def large_words(self) -> str:
        assert isinstance(self.node.op, Contraction)
        return self.node.op.large_words

    @property
    def are_small(self) -> bool:
        """Whether no word that the kernel multiplies by is large."""
        return self.large_words == "none"

    def read_as(self, dtype: str) -> str:
        return dtype

    def packing(self) -> Panels | None:
        op, weights = self.node.op, self.operands[1]
        if not isinstance(op, Conv) and len(weights.shape) != 2:
            return None
        groups = op.groups if isinstance(op, Conv) else 1
        return WordPanels.of_words(weights.shape, groups, np.dtype(weights.dtype).itemsize, self.count)

    @cached_property
    def products(self) -> list[Product]:
        types = [type_of(operand.dtype) for operand in self.operands]
        return [self._in_words(each, *types[:: (-1) ** n]) for n, each in enumerate(super().products)]

    def _in_words(self, product: Product, left: Type, right: Type) -> Product:
        fields = (I16, I16) if self.count == 2 else (left, right)
        depth, most_lanes = product.depth, 16 if self.device.groups else 64
        weights: Accessor = Words(product.right.terms, fields[1], -2, depth, depth, most_lanes)
        if product.packed:
            weights = BytePairs(product.right.terms, right) if right != fields[1] else product.right
        return product._replace(
            left=Words(product.left.terms, fields[0], -1, depth * product.groups, depth, most_lanes),
            right=weights,
            depth=ceil_div(depth, self.count),
            fill=np.full(self.count, product.fill, fields[0].dtype).view(np.int32).item(),
            step=add_pairs if self.count == 2 else partial(add_quads, fields, self.are_small),
            step_registers=3 * (self.count == 2 or self.device.dot_product == "pairs"),
        )


class CpuPairs(InWords[Any], CpuContraction):
    name, count = "dot_pairs", 2

    def is_preferred(self) -> bool:
        return self.device.dot_product in ("pairs", "mixed_bytes")


class CpuQuads(InWords[Any], CpuContraction):
    name, count = "dot_quads", 4

    def is_preferred(self) -> bool:
        are_alike = self.operands[0].dtype == self.operands[1].dtype
        if self.device.dot_product == "pairs":
            return self.are_small
        return self.device.dot_product == ("alike_bytes" if are_alike else "mixed_bytes")


class GpuQuads(InWords[Any], GpuContraction):
    name, count = "dot_quads", 4

    def is_preferred(self) -> bool:
        """A GPU loads a word as fast as a byte."""
        return not self.device.is_host


class QuadsMatrixVector(InWords[Any], MatrixVector):
    name, count = "quads_matrix_vector", 4
