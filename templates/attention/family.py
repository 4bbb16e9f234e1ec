"""What the attention schedules share: the operands as matrices, the blocks of keys, and the online softmax.

Keys are taken a block at a time. A row keeps its largest score so far, the sum of its weights, and its weighted values.
When a block holds a larger score, the two sums are scaled down to match.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum, select
from tuner.backends.ir.grammar import Const, Expr, Index, Type, splat, type_of
from tuner.templates.attention.meaning import Attention
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.lowering.staged import Part
from tuner.templates.operators import functions
from tuner.templates.scheduling.loops import ceil_div, share
from tuner.templates.scheduling.space import Knobs


class AttentionAlgorithm(AnchoredAlgorithm[Knobs]):
    takes_open_lengths = True

    @cached_property
    def op(self) -> Attention:
        assert isinstance(self.node.op, Attention)
        return self.node.op

    @cached_property
    def batches(self) -> Any:
        return math.prod(self.node.shape[:-2])

    @cached_property
    def rows(self) -> Any:
        """The number of queries."""
        return self.node.shape[-2]

    @property
    def few_rows(self) -> int:
        """Up to so many queries, taking them one at a time beats leaving most of a vector empty."""
        return self.native_lanes // 4 if self.device.is_host else 0

    @cached_property
    def length(self) -> Any:
        """The number of keys."""
        return self.operands[1].shape[-1]

    @cached_property
    def depth(self) -> int:
        return int(self.operands[0].shape[-1])

    @cached_property
    def width(self) -> int:
        return int(self.node.shape[-1])

    @cached_property
    def multiplications(self) -> Any:
        return self.batches * self.rows * self.length * (self.depth + self.width)

    @cached_property
    def _groups(self) -> list[Sequence[int]]:
        rank = len(self.node.shape)
        return [range(rank - 2), [rank - 2], [rank - 1]]

    @cached_property
    def matrices(self) -> list[Accessor]:
        """Each operand as (batch, row, column)."""
        return [self.reader(operand, self._groups) for operand in range(len(self.operands))]

    @cached_property
    def result(self) -> Writer:
        return self.writer(self._groups)

    @property
    def step_operands(self) -> range:
        """Those after the queries, the keys and the values."""
        return range(3, len(self.operands))

    def type_of_operand(self, operand: int) -> Type:
        return type_of(self.op.working_dtype(self.operands[operand].dtype))

    def place_in(self, operand: int, batch: Index, row: Index, key: Index) -> list[Index]:
        """Where an operand of the steps has the value for a score."""
        rows, keys = self.operands[operand].shape[-2:]
        return [batch, 0 if rows == 1 else row, 0 if keys == 1 else key]

    @contextmanager
    def key_blocks(self, k: Builder, most: int, unit: int) -> Iterator[Part]:
        """Loops over even blocks of at most so many keys. All but the last hold whole units."""
        blocks = ceil_div(self.length, most)
        with k.loop("block", 0, blocks) as block:
            first, end = share(k, block, blocks, ceil_div(self.length, unit))
            yield Part(k.let(first * unit), k.let(minimum(end * unit, self.length) - first * unit))

    def adjusted(self, k: Builder, scores: Expr, others: Sequence[Expr]) -> Expr:
        dtype = self.op.accumulator
        result = self.op.adjusted(scores, others, lambda op, given: k.let(op.compute(k, dtype, *given)))
        return splat(result, scores.type.lanes)

    def lowest(self, lanes: int) -> Expr:
        """A row's largest score before any block. It is finite, so that a score of -inf gets a weight of 0."""
        return Const(self.element.times(lanes), float(np.finfo(self.element.dtype).min))

    def weight(self, k: Builder, score: Expr, largest: Expr) -> Expr:
        return k.let(functions.flushed_exp(k, score - largest))

    def normalised(self, k: Builder, sums: Expr, total: Expr) -> Expr:
        """A total is at least 1, unless it is 0 or NaN. Without keys, the result is 0."""
        value = sums * (
            1.0 / (total if isinstance(self.length, int) else select(k.index(self.length).eq(0), 1.0, total))
        )
        return k.let(select(total > 0.0, value, 0.0) if self.op.zeroes_nan else value)


def greater(a: Expr, b: Expr) -> Expr:
    """It is `b` if `a` is NaN. Such a score still makes its weight, and so its row, NaN."""
    return select(a > b, a, b)
