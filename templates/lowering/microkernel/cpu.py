"""The micro-kernel on a CPU, and the tile shapes that suit one."""

from collections.abc import Callable, Iterator
from functools import lru_cache

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Expr, Index
from tuner.templates.lowering.microkernel.sums import Sums
from tuner.templates.scheduling.loops import Span, ceil_div

ROWS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 13, 14)
VECTORS = (1, 2, 3, 4, 5, 6, 8)
_MOST_POINTERS = 8
"""The limit on tile rows that are not evenly spaced, since each needs a general-purpose register."""
_FEW_STEPS = 4


def multiply(
    sums: Sums,
    left: Callable[[int, Index], Expr],
    right: Callable[[int, Index], Expr],
    depth: Span,
    unroll: int = 1,
    prefetch: Callable[[Index], None] = lambda step: None,
) -> None:
    """Accumulates the products over `depth`. `left` takes a row and a step, and `right` a vector and a step."""
    for step in _steps(sums.k, depth, unroll):
        vectors = [right(vector, step) for vector in range(sums.vectors)]
        prefetch(step)
        # Each scalar is loaded just before its row uses it, so that all of them share one register.
        sums.add_products((left(row, step) for row in range(len(sums.rows))), vectors)


def _steps(k: Builder, depth: Span, unroll: int) -> Iterator[Index]:
    start, stop = depth
    if isinstance(start, int) and isinstance(stop, int) and stop - start <= _FEW_STEPS:
        yield from range(start, stop)
    else:
        with k.loop("step", start, stop, unroll=unroll) as step:
            yield step


def step_cycles(rows: int, vectors: int) -> float:
    """Estimated cycles per tile step: bound by multiplies, loads, L2 bandwidth or the accumulators' latency."""
    return max(rows * vectors / 2, (rows + vectors) / 2, 2 * vectors, 4) + 0.25 * vectors + 0.1 * rows


@lru_cache(maxsize=1024)
def tile_shapes(rows: int, line: int, vectors: int, registers: int, is_open: bool) -> list[tuple[int, int]]:
    """The (rows, vectors) tile shapes that fit in registers, best first, for a product of `rows` by `vectors`.

    The left operand's rows are evenly spaced in runs of `line`. If their number `is_open`, `rows` is only typical.
    """
    spare = 1 + registers // 16  # with fewer spare registers, LLVM spills an accumulator
    shapes = [
        (m, n)
        for m in ROWS
        for n in VECTORS
        if m <= rows and n <= vectors and m * n + n + spare <= registers
        if m <= _MOST_POINTERS or line == rows or line % m == 0
    ]

    def cycles(shape: tuple[int, int]) -> float:
        # Over many lengths, the last tile is half empty on average.
        tiles = (rows + (shape[0] - 1) / 2) / shape[0] if is_open else ceil_div(rows, shape[0])
        return tiles * ceil_div(vectors, shape[1]) * step_cycles(*shape)

    shapes.sort(key=cycles)
    return [(m, n) for m, n in shapes if 4 * m * n > shapes[0][0] * shapes[0][1]]
