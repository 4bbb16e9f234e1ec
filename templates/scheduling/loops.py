"""Loop shapes that several schedules use. Each generator yields inside the loop that it builds."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import TypeVar, cast

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import convert, maximum, minimum
from tuner.backends.ir.grammar import I64, Expr, Index

Span = tuple[Index, Index]
"""A start and a stop."""
N = TypeVar("N", bound=Index)


def ceil_div(a: N, b: Index) -> N:
    return cast(N, (a + (b - 1)) // b)


def round_up(a: N, multiple: int) -> N:
    return cast(N, ceil_div(a, multiple) * multiple)


def power_below(n: int) -> int:
    """The largest power of two that is at most n."""
    return 1 << (max(n, 1).bit_length() - 1)


def power_above(n: int) -> int:
    """The smallest power of two that is at least n."""
    return 1 << (max(n, 1) - 1).bit_length()


def share(k: Builder, task: Expr, tasks: Index, pieces: Index) -> tuple[Expr, Expr]:
    """The range of pieces that falls to a task."""
    number = convert(task, I64)  # its product with `pieces` can overflow 32 bits, though each of them fits
    tasks, pieces = (convert(n, I64) if isinstance(n, Expr) else n for n in (tasks, pieces))
    return k.let(k.index(number * pieces // tasks), "first"), k.let(k.index((number + 1) * pieces // tasks), "end")


def unflatten(k: Builder, flat: Expr, extents: Sequence[Index]) -> list[Index]:
    """The row-major coordinates of a flat position."""
    coordinates: list[Index] = []
    for extent in reversed(extents[1:]):
        coordinates.append(k.let(flat % extent, "at"))
        flat = k.let(flat // extent)
    return [flat, *reversed(coordinates)] if extents else []


def counted(k: Builder, first: Expr, end: Expr, extents: Sequence[Index]) -> Iterator[list[Index]]:
    """Loops over a range of flat positions, and yields their row-major coordinates.

    Dividing by an open extent takes tens of cycles, so the coordinates are then counted up instead.
    """
    if all(isinstance(extent, int) for extent in extents[1:]):
        with k.loop("piece", first, end) as piece:
            yield unflatten(k, piece, extents)
        return
    counters = [k.variable(at, "at") for at in unflatten(k, first, extents)]
    with k.loop("piece", first, end), ExitStack() as carries:
        yield [0 if extent == 1 else k.let(counter) for counter, extent in zip(counters, extents, strict=True)]
        for counter, extent in zip(counters[:0:-1], extents[:0:-1], strict=True):
            k.assign(counter, counter + 1)
            carries.enter_context(k.when(counter.eq(extent)))
            k.assign(counter, 0)
        k.assign(counters[0], counters[0] + 1)


def flatten(coordinates: Sequence[Index], extents: Sequence[Index]) -> Index:
    flat: Index = 0
    for coordinate, extent in zip(coordinates, extents, strict=True):
        flat = flat * extent + coordinate
    return flat


def repeat(k: Builder, name: str, count: Index, unrolled: bool) -> Iterator[Index]:
    if unrolled and isinstance(count, int):
        yield from range(count)
    else:
        with k.loop(name, 0, count) as i:
            yield i


def vectors(
    k: Builder, start: Index, stop: Index, lanes: int, unroll: int = 1, origin: Index | None = None
) -> Iterator[Index]:
    """Yields the positions of whole vectors that cover start..stop.

    The last vector overlaps the previous one, so `stop` must be at least `lanes`, and the body must be safe
    to repeat. With `origin`, all but the first and the last make `origin + position` a multiple of `lanes`.
    """
    if origin is not None:
        with k.loop("x", start - (origin + start) % lanes, stop, lanes, unroll) as x:
            yield k.let(minimum(maximum(x, start), stop - lanes))
    elif isinstance(start, int) and isinstance(stop, int):
        with k.loop("x", start, stop - lanes + 1, lanes, unroll) as x:
            yield x
        if (stop - start) % lanes:
            yield stop - lanes
    else:
        with k.loop("x", start, stop, lanes, unroll) as x:
            yield k.let(minimum(x, stop - lanes))


def vectors_then_scalars(k: Builder, start: Index, stop: Index, lanes: int) -> Iterator[tuple[Expr, int]]:
    """Yields (position, lanes) for a vector loop and its scalar tail, which cover start..stop exactly once."""
    middle = k.let(stop - (stop - start) % lanes)
    with k.loop("x", start, middle, lanes) as x:
        yield x, lanes
    if lanes > 1:
        with k.loop("x", middle, stop) as x:
            yield x, 1


def vector_or_scalars(k: Builder, start: Expr, stop: Index, lanes: int) -> Iterator[tuple[Expr, int]]:
    """One vector at `start`, or as much of it as lies before `stop`, lane by lane."""
    with k.when(start + lanes <= stop):
        yield start, lanes
    if lanes > 1 and (isinstance(stop, Expr) or stop % lanes != 0):
        with k.otherwise(), k.loop("x", start, stop) as x:
            yield x, 1
