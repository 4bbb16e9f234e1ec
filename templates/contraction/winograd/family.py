"""What Winograd's schedules share.

The transforms would spread a NaN or an infinity over its tile, so a tile with such a result is computed again directly.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import zeros
from tuner.backends.ir.grammar import Expr, Index
from tuner.backends.runtime.device import Array
from tuner.templates.contraction.family import ContractionAlgorithm, Product
from tuner.templates.contraction.meaning import Conv
from tuner.templates.contraction.packing import Panels, packed_position, panel_width
from tuner.templates.contraction.winograd.transforms import TAPS, TransformedPanels, Transforms
from tuner.templates.lowering.microkernel.sums import multiply_add
from tuner.templates.lowering.windows import read_tap
from tuner.templates.operators.tolerances import Bounds
from tuner.templates.scheduling.loops import ceil_div, unflatten
from tuner.templates.scheduling.space import Knobs

_LEAST_CHANNELS = 8


class WinogradAlgorithm(ContractionAlgorithm[Knobs]):
    transforms: ClassVar[Transforms]
    accumulator: ClassVar[str] = "float32"

    def applies(self) -> bool:
        op, weights = self.node.op, self.operands[1].shape
        if not isinstance(op, Conv) or self.workload.constant_weights is None or op.skips_padding:
            return False
        is_plain = (op.kernel, op.strides, op.dilations, op.groups) == ((3, 3), (1, 1), (1, 1), 1)
        return is_plain and op.accumulator == self.accumulator and min(weights[:2]) >= _LEAST_CHANNELS

    @property
    def packed_taps(self) -> int:
        return self.transforms.side**2 + TAPS

    def packing(self) -> Panels:
        plain = Panels.of((*self.operands[1].shape[:2], self.packed_taps), 1, "float32")
        return TransformedPanels(plain.shape, plain.dtype, self.transforms)

    def bounds(self, *operands: Array) -> Bounds | None:
        assert isinstance(self.node.op, Conv)
        return self.transforms.bounds(self.node.op, *operands)

    @cached_property
    def product(self) -> Product:
        return self.products[0]

    @cached_property
    def counts(self) -> list[Any]:
        """The images, and the tiles down and across each."""
        return [self.product.batches, *(ceil_div(n, self.transforms.results) for n in self.node.shape[2:])]

    def weights_at(self, k: Builder, column: Expr, tap: Index) -> Expr:
        """Where the packed weights have the first channel of a point, or of a tap after the points."""
        depth, columns = self.product.depth, self.product.columns
        start = packed_position(column, columns, self.packed_taps * depth)
        return k.let(start + tap * (depth * panel_width(columns)))

    def direct(self, k: Builder, batch: Index, pixel: Sequence[Index], column: Expr, lanes: int) -> Expr:
        product, total = self.product, k.variable(zeros(self.element.times(lanes)), "total")
        with k.loop("tap", 0, TAPS) as tap, k.loop("channel", 0, product.depth) as channel:
            x = read_tap(
                k,
                product.window,
                product.left,
                [batch, *pixel, channel],
                unflatten(k, tap, (3, 3)),
                zeros(self.element),
            )
            start = self.weights_at(k, column, self.transforms.side**2 + tap)
            weights = product.right.read(k, [start + channel * panel_width(product.columns)], lanes)
            k.assign(total, multiply_add(x, weights, total))
        return k.let(total)
