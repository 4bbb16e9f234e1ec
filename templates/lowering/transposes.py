"""Transposes squares of elements in registers."""

from collections.abc import Sequence

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import concatenate, shuffle
from tuner.backends.ir.grammar import Expr


def interleaved(k: Builder, vectors: Sequence[Expr]) -> list[Expr]:
    """One round of `transposed`: within each square, the first half of the rows is interleaved with the second."""
    side, lanes = len(vectors), vectors[0].type.lanes
    half = side // 2
    low = [square + i + other for square in range(0, lanes, side) for i in range(half) for other in (0, lanes)]
    return [
        k.let(shuffle([vectors[i], vectors[i + half]], (pick + first for pick in low)))
        for i in range(half)
        for first in (0, half)
    ]


def transposed(k: Builder, vectors: Sequence[Expr]) -> Sequence[Expr]:
    """Transposes each square block, where the vectors are the rows of several blocks side by side."""
    for _ in range(len(vectors).bit_length() - 1):
        vectors = interleaved(k, vectors)
    return vectors


def transposed_pieces(k: Builder, pieces: Sequence[Expr]) -> Sequence[Expr]:
    """Transposes n vectors of m lanes into m vectors of n lanes. Pieces of 16 bytes need no shuffle across blocks."""
    side = pieces[0].type.lanes
    return transposed(k, [concatenate(pieces[first::side]) for first in range(side)])
