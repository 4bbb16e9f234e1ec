"""Expresses every contraction as one general product, which is all that the schedules see.

    result[batch, row, group * columns + column] = the sum over taps and channels of
        left[batch, what the tap sees for the row, group * depth + channel]
        * right[batch, tap, channel, group * columns + column]

Vectors lie along the columns, and the left operand is read an element at a time.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import zeros
from tuner.backends.ir.grammar import Const, Expr, Index, Type
from tuner.templates.contraction.meaning import Conv
from tuner.templates.contraction.packing import Panels, packed_position, panel_width
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.lowering.microkernel.sums import multiply_add
from tuner.templates.operators.functions import MultiplyAdd
from tuner.templates.operators.window import Window, is_depthwise
from tuner.templates.scheduling.loops import ceil_div
from tuner.templates.scheduling.space import Knobs, Pick


class Product(NamedTuple):
    left: Accessor
    right: Accessor  # one-dimensional if it is packed
    result: Writer
    window: Window
    batches: Any
    groups: int
    depth: Any
    columns: Any
    packed: bool
    shares_right: bool = False  # every batch has the same right operand
    fill: int = 0  # what the left operand's padding holds
    step: MultiplyAdd = multiply_add
    step_registers: int = 0  # that the steps need for their intermediate values

    def padding(self, of: Type) -> Expr:
        return Const(of, self.fill) if self.fill else zeros(of)

    @property
    def rows(self) -> Any:
        return self.window.pixels

    @property
    def steps(self) -> Any:
        """The number of multiply-adds for one output element."""
        return self.window.taps * self.depth

    @property
    def panel_depth(self) -> Any:
        return self.steps

    def start(self, k: Builder, group: Index, column: Expr) -> Expr:
        """The `start` argument of `read_right` for the vector that begins at this column."""
        if not self.packed:
            return k.let(column + group * self.columns)
        width = panel_width(self.columns)
        whole = ceil_div(self.columns, width) * self.panel_depth * width
        return k.let(packed_position(column, self.columns, self.panel_depth) + group * whole)

    def packed_step(self, start: Expr, tap: Index, channel: Index) -> Any:
        """A position in the packed weights.

        The channel is added last. If LLVM sees `tap * depth + channel` in both operands, it computes the addresses
        anew in each step, loads every row's scalar meanwhile, and spills the sums.
        """
        width = panel_width(self.columns)
        return start + tap * (self.depth * width) + channel * width

    def read_right(self, k: Builder, batch: Index, tap: Index, channel: Index, start: Expr, lanes: int) -> Expr:
        if self.packed:
            return self.right.read(k, [self.packed_step(start, tap, channel)], lanes)
        return self.right.read(k, [batch, tap, channel, start], lanes)


class ContractionAlgorithm(AnchoredAlgorithm[Knobs]):
    name = "contraction"
    takes_open_lengths = True

    def applies(self) -> bool:
        """Excludes depthwise convolutions: each group has one column, which would fill only one lane."""
        x, w = self.operands
        return not (isinstance(self.node.op, Conv) and is_depthwise(x.shape, w.shape))

    def packing(self) -> Panels | None:
        op, shape = self.node.op, self.operands[1].shape
        if isinstance(op, Conv):
            return Panels.of(shape, op.groups, op.accumulator)
        return Panels.of(shape, 1, self.node.dtype) if len(shape) == 2 else None

    @cached_property
    def products(self) -> list[Product]:
        """The product as written and, where possible, its form with swapped operands and a transposed result."""
        op, (x, w), rank = self.node.op, self.operands, len(self.node.shape)
        packed = bool(self.packings)
        left: list[Sequence[int]]
        right: list[Sequence[int]]
        if isinstance(op, Conv):
            window, spatial, groups = op.window(x.shape), range(2, rank), op.groups
            left, right = [[0], *([axis] for axis in spatial), [1]], [[], spatial, [1], [0]]
            result, depth, columns = [[0], spatial, [1]], x.shape[1] // groups, self.node.shape[1] // groups
            if window.taps == 1 and window.results == window.lengths and not window.is_padded:
                window, left = Window.pointwise(window.pixels), result
        else:
            shared = len(w.shape) == 2
            batch, rows = ([], [*range(rank - 1)]) if shared else ([*range(rank - 2)], [rank - 2])
            left = result = [batch, rows, [rank - 1]]
            right = [batch, [], [len(w.shape) - 2], [len(w.shape) - 1]]
            window = Window.pointwise(math.prod(x.shape[axis] for axis in rows))
            groups, depth, columns = 1, x.shape[-1], self.node.shape[-1]
        batches = math.prod(x.shape[axis] for axis in left[0])
        operands = self.reader(0, left), self.reader(1, [range(4)] if packed else right)
        sizes = batches, groups, depth, columns
        fill = op.fill if isinstance(op, Conv) else 0
        products = [Product(*operands, self.writer(result), window, *sizes, packed, isinstance(op, Conv), fill)]
        if groups == 1 and not packed and window == Window.pointwise(window.pixels):
            operands = self.reader(1, [right[0], right[3], right[2]]), self.reader(0, [left[0], [], left[2], left[1]])
            transposed = self.writer([result[0], result[2], result[1]])
            products.append(
                Product(*operands, transposed, Window.pointwise(columns), batches, 1, depth, window.pixels, False)
            )
        return products

    def pick_product(self, pick: Pick) -> Product:
        def merit(product: Product) -> int:
            return min(panel_width(self.typical(product.columns)), self.native_lanes) * (
                1 + product.result.is_contiguous(-1)
            )

        products = self.products
        better = merit(products[-1]) > merit(products[0])
        return products[pick("exchanged", (False, True), better, lambda e: e < len(products))]
