"""A product of a few rows with block-quantised weights on a CPU, as in decoding. No weight is stored as a float.

for each tile of rows: stage it
    for each panel of columns, for each block:
        for each word, for each of its codes: sums[row][vector] += left[row] * (code - zero)
        totals += sums * scale
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, mad, minimum, zeros
from tuner.backends.ir.grammar import F32, Expr, Index
from tuner.backends.runtime.plan import Plan
from tuner.templates.contraction.blocks.family import FEW_ROWS, BlockAlgorithm, Decoded
from tuner.templates.contraction.family import Product
from tuner.templates.contraction.packing import panel_width
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.lowering.staged import Part, Staged
from tuner.templates.scheduling.knobs import pick_tasks
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import Span, ceil_div, repeat, round_up, share
from tuner.templates.scheduling.space import Pick

_MOST_ROWS = 128
_MANTISSA, _BIAS = 23, 127
_ANY_EXPONENT = 0b1001_1110 << _MANTISSA
"""Has the bits of every exponent that `_floats` needs, so that one mask chooses both a code and its exponent."""


def _floats(k: Builder, word: Expr, bits: int) -> Iterator[tuple[Expr, float]]:
    """Yields each code plus a power of two, as a float, with that power. It takes no conversion and only one shift."""
    for half in (word & 0xFFFF, word >> 16):
        half = k.let(half | _ANY_EXPONENT)
        for place in range(0, 16, bits):
            mask = (2**bits - 1) << place | (_BIAS + _MANTISSA - place) << _MANTISSA
            yield bitcast(half & mask, F32), 2.0 ** (_MANTISSA - place)


@dataclass(frozen=True)
class Knobs:
    lanes: int
    rows: int
    vectors: int
    chains: int  # independent sums for each result of a single row, which hide the additions' latency
    ahead: int  # the prefetch distance, in words
    tasks: Any


class FewRows(BlockAlgorithm[Knobs]):
    name = "few_rows"

    @property
    def product(self) -> Product:
        return self.products[0]

    @property
    def weights(self) -> Decoded:
        assert isinstance(self.product.right, Decoded)
        return self.product.right

    def applies(self) -> bool:
        has_many = isinstance(self.product.rows, int) and self.product.rows > _MOST_ROWS
        return not (self.device.groups or has_many) and self.product.result.is_contiguous(-1)

    def is_preferred(self) -> bool:
        return self.typical(self.product.rows) <= FEW_ROWS

    def _panels(self, lanes: int, vectors: int) -> int:
        return int(ceil_div(self.product.columns, lanes * vectors))

    def knobs(self, pick: Pick) -> Knobs:
        product, lanes = self.product, min(panel_width(self.product.columns), self.native_lanes)
        most = product.rows if isinstance(product.rows, int) else 4
        rows = pick("tile_rows", (1, 2, 3, 4), ceil_div(most, ceil_div(most, 4)), lambda n: n <= most)
        vectors = pick("tile_vectors", (1, 2, 4), 2, lambda n: n == 1 or n * lanes <= product.columns)
        chains = pick("chains", (1, 2, 4), 2)
        ahead = pick("prefetch", (0, 128, 512, 2048), 512)
        work = (product.rows + 1) * product.depth * product.columns
        tasks = pick_tasks(pick, self.device, work, self._panels(lanes, vectors))
        return Knobs(lanes, rows, vectors, chains, ahead, tasks)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        product = self.product
        steps = ceil_div(product.rows, knobs.rows) * product.depth * ceil_div(product.columns, knobs.lanes)
        return LoopFeatures(
            operations=steps * (knobs.rows + 3),
            vector_bytes=4 * knobs.lanes,
            inner_iterations=ceil_div(product.depth, self.weights.op.block),
            tasks=knobs.tasks,
            sums=knobs.rows * knobs.vectors * knobs.chains,
        )

    def lower(self, knobs: Knobs) -> Plan:
        k, product = Builder(self.workload.symbol), self.product
        whole = product.rows // knobs.rows * knobs.rows
        with k.parallel(knobs.tasks) as task:
            panels = share(k, task, knobs.tasks, self._panels(knobs.lanes, knobs.vectors))
            for start, stop, rows in ((0, whole, knobs.rows), (whole, product.rows, 1)):
                if start != stop:
                    with k.loop("top", start, stop, rows) as top:
                        self._tile(k, knobs, top, rows, panels)
        return self.finish(self.binder(), [k.finish()])

    def _tile(self, k: Builder, knobs: Knobs, top: Expr, rows: int, panels: Span) -> None:
        product, weights, lanes = self.product, self.weights, knobs.lanes
        padded = round_up(product.depth, weights.op.block)
        left = Staged.allocate(k, self.element, rows, padded, self.native_lanes)
        left.fill(product.left, [0], Part(top, rows), Part(0, product.depth), -1)
        for row in range(rows * (padded > product.depth)):
            with k.loop("at", product.depth, padded) as at:
                left.store(row, at, zeros(self.element))
        with k.loop("panel", *panels) as panel:
            wanted = ((panel * knobs.vectors + n) * lanes for n in range(knobs.vectors))
            columns = [k.let(minimum(column, product.columns - lanes)) for column in wanted]
            starts = [weights.words.start(k, 0, column) for column in columns]
            totals = Sums.zeroed(k, rows, knobs.vectors, self.element.times(lanes))
            with k.loop("block", 0, padded // weights.op.block) as block:
                self._add_block(totals, knobs, left, starts, block)
            for row, own in enumerate(totals.rows):
                for column, total in zip(columns, own, strict=True):
                    product.result.write(k, [0, top + row, column], k.let(total))

    def _add_block(self, totals: Sums, knobs: Knobs, left: Staged, starts: Sequence[Expr], block: Expr) -> None:
        k, weights, op, lanes, rows = totals.k, self.weights, self.weights.op, knobs.lanes, len(totals.rows)
        chains = [Sums.zeroed(k, rows, knobs.vectors, F32.times(lanes)) for _ in range(ceil_div(knobs.chains, rows))]
        zero_points = [weights.zero(k, start, block, lanes) for start in starts]
        for number in repeat(k, "word", op.code_words, unrolled=False):
            self._prefetch(k, knobs, starts, block * op.block_words + number)
            words = [_floats(k, weights.word(k, start, block, number, lanes), op.bits) for start in starts]
            for place, codes in enumerate(zip(*words, strict=True)):
                centred = [k.let(code - (zero + power)) for (code, power), zero in zip(codes, zero_points, strict=True)]
                channel = block * op.block + number * op.per_word + place
                chains[place % len(chains)].add_products((left.load(row, channel) for row in range(rows)), centred)
        scales = [weights.scale(k, start, block, lanes) for start in starts] * rows
        for total, scale, *sums in zip(totals, scales, *chains, strict=True):
            k.assign(total, mad(reduce(add, sums), scale, total))

    def _prefetch(self, k: Builder, knobs: Knobs, starts: Sequence[Expr], word: Index) -> None:
        words, packed = self.weights.words, self.weights.words.right.plain
        if knobs.ahead and words.packed and packed and packed.buffer:
            for start in starts[:: panel_width(words.columns) // knobs.lanes]:
                k.prefetch(packed.buffer, words.packed_step(start, 0, word) + knobs.ahead)
