"""The horizontal pass on bytes, computed on transposed data.

A band of rows is transposed, so that each vector holds one column. Blending columns is then like blending rows:
all lanes have the same weights, and none is idle. That pays for the two transposes when there are many taps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import BLOCK_BYTES, concatenate, minimum, shuffle
from tuner.backends.ir.grammar import U8, Expr, Index
from tuner.templates.lowering.transposes import interleaved
from tuner.templates.resize.passes import Pass
from tuner.templates.scheduling.loops import repeat


@dataclass(frozen=True)
class Columns:
    blend: Pass  # from bytes to bytes
    channels: int
    length: Index  # pixels in an input row; input and output rows have at least 16 bytes
    width: Index
    rows: int  # in a band: a multiple of 16

    overhang = 0

    def resample(
        self,
        k: Builder,
        fetch: Callable[[int, Index], Expr],
        sink: Callable[[int, Index, Expr], None],
        prefetch: Callable[[Index], None],
    ) -> None:
        """Resamples one band. `fetch` loads and `sink` stores 16 bytes, given a row of the band and an offset.

        `prefetch` takes an offset into the next band, which is prefetched while this one is blended.
        """
        rows, blocks = self.rows, range(0, self.rows, BLOCK_BYTES)
        before, after = self.length * self.channels, self.width * self.channels
        source, result = k.allocate("columns", U8, before * rows), k.allocate("blended", U8, after * rows)

        with k.loop("x", 0, before, BLOCK_BYTES) as step:
            x = k.let(minimum(step, before - BLOCK_BYTES))
            band = [concatenate([fetch(block + i, x) for block in blocks]) for i in range(BLOCK_BYTES)]
            for i, column in enumerate(_transposed(k, band, unrolled=True)):
                k.store(source, (x + i) * rows, column)

        def column_of(channel: Expr, pixel: Index) -> Expr:
            return k.load(source, (pixel * self.channels + channel) * rows, rows)

        portion = k.let(before * rows // self.width)
        with k.loop("pixel", 0, self.width) as pixel:
            with k.loop("line", pixel * portion, (pixel + 1) * portion, 64) as line:
                prefetch(line)
            with k.loop("channel", 0, self.channels) as channel:
                blended = self.blend.blend(k, pixel, rows, partial(column_of, channel))
                k.store(result, (pixel * self.channels + channel) * rows, blended)

        with k.loop("x", 0, after, BLOCK_BYTES) as step:
            x = k.let(minimum(step, after - BLOCK_BYTES))
            columns = [k.load(result, (x + i) * rows, rows) for i in range(BLOCK_BYTES)]
            # There is less data to transpose back, so a loop is fast enough, and it compiles faster.
            for i, row in enumerate(_transposed(k, columns, unrolled=False)):
                for block in blocks:
                    sink(block + i, x, shuffle([row], range(block, block + BLOCK_BYTES)))


def _transposed(k: Builder, vectors: Sequence[Expr], unrolled: bool) -> Sequence[Expr]:
    """Transposes each 16x16 block of bytes, in four rounds."""
    held = [k.variable(vector, "bytes") for vector in vectors]
    for _ in repeat(k, "round", 4, unrolled):
        for variable, value in zip(held, interleaved(k, held), strict=True):
            k.assign(variable, value)
    return held
