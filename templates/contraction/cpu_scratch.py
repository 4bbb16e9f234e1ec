"""How a contraction on a CPU moves data: its right operand into panels, and its sums out of scratch."""

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import BLOCK_BYTES, minimum
from tuner.backends.ir.grammar import Buffer, Expr, Index, Type
from tuner.backends.ir.sizes.symbols import Size
from tuner.templates.contraction.cpu_knobs import Knobs
from tuner.templates.contraction.family import Product
from tuner.templates.lowering.transposes import transposed_pieces
from tuner.templates.scheduling.loops import Span, flatten, power_below, vectors


def pack_panels(
    k: Builder, knobs: Knobs, packed: Buffer, batch: Index, group: Index, panels: Span, channels: Span
) -> None:
    """Packs a block of the right operand in the layout (panel, tap, channel, column)."""
    product, lanes, taps = knobs.product, knobs.lanes, knobs.product.window.taps
    side = min(BLOCK_BYTES // packed.type.itemsize, lanes)

    def store(vector: Expr, tap: Index, channel: Index, value: Expr) -> None:
        at = [vector // knobs.vectors - panels[0], tap, channel - channels[0], vector % knobs.vectors]
        k.store(packed, flatten(at, [1, taps, knobs.block[2], knobs.vectors]) * lanes, value)

    def column(vector: Expr) -> Expr:
        return k.let(group * product.columns + minimum(vector * lanes, product.columns - lanes))

    if product.right.stride(-2) == 1 and taps == 1 and 1 < side <= knobs.least_depth:
        with k.loop("vector", panels[0] * knobs.vectors, panels[1] * knobs.vectors) as vector:
            first = column(vector)
            for channel in vectors(k, *channels, side):
                pieces = [product.right.along(k, [batch, 0, channel, first + n], -2, side) for n in range(lanes)]
                for step, value in enumerate(transposed_pieces(k, pieces)):
                    store(vector, 0, channel + step, value)
    elif product.right.stride(-1) == 1:
        with k.loop("tap", 0, taps) as tap, k.loop("channel", *channels) as channel, k.loop("panel", *panels) as panel:
            for vector in (k.let(panel * knobs.vectors + n) for n in range(knobs.vectors)):
                store(vector, tap, channel, product.right.read(k, [batch, tap, channel, column(vector)], lanes))
    else:
        with k.loop("vector", panels[0] * knobs.vectors, panels[1] * knobs.vectors) as vector:
            first = column(vector)
            with k.loop("channel", *channels) as channel, k.loop("tap", 0, taps) as tap:
                store(vector, tap, channel, product.right.read(k, [batch, tap, channel, first], lanes))


class EpilogueBuffer:
    """Scratch for finished accumulators, from which the epilogue writes them in the output's order."""

    def __init__(
        self, k: Builder, product: Product, element: Type, rows: Size, columns: Size, lanes: int, together: int = 1
    ) -> None:
        """It writes so many vectors `together`, as far as a row has them."""
        self.k, self.product, self.lanes, self.together = k, product, lanes, together
        self.pitch = columns + 16 * (columns % 64 == 0 and not product.result.is_contiguous(-1))
        self.buffer = k.allocate("sums", element, rows * self.pitch)

    def keep(self, row: Index, column: Index, value: Expr) -> None:
        self.k.store(self.buffer, row * self.pitch + column, value)

    def write(
        self, batch: Index, group: Index, rows: Span, columns: Span, least_rows: int, first_row: Index = 0
    ) -> None:
        """The buffer holds the `rows` from its `first_row` on."""
        k, result, first = self.k, self.product.result, group * self.product.columns

        def load(row: Index, column: Index, lanes: int) -> Expr:
            return k.load(self.buffer, (row - rows[0] + first_row) * self.pitch + (column - columns[0]), lanes)

        if not result.is_contiguous(-2):
            lanes = self.lanes if result.is_contiguous(-1) else 1
            wide, start = lanes * self.together, columns[0]
            with k.loop("row", *rows) as row:
                if wide > lanes:
                    start = k.let(columns[1] - (columns[1] - columns[0]) % wide)
                    with k.loop("x", columns[0], start, wide) as x:
                        result.write(k, [batch, row, first + x], load(row, x, wide))
                for column in vectors(k, start, columns[1], lanes):
                    result.write(k, [batch, row, first + column], load(row, column, lanes))
            return
        lanes = power_below(least_rows)
        side = min(BLOCK_BYTES // self.buffer.type.itemsize, self.lanes, lanes)
        for column in vectors(k, *columns, side):
            for top in vectors(k, *rows, lanes):
                for step, value in enumerate(transposed_pieces(k, [load(top + n, column, side) for n in range(lanes)])):
                    result.write(k, [batch, top, first + column + step], k.let(value), -2)
