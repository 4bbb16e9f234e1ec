"""Emits the IR that reads the taps of a sliding window."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import maximum, minimum, select
from tuner.backends.ir.grammar import Expr, Index
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.operators.window import Window


def inside(window: Window, coordinates: Sequence[Expr]) -> Expr | None:
    """Whether these coordinates on the first axes lie in the input. None if they always do."""
    tests = [(at >= 0) & (at < window.lengths[axis]) for axis, at in enumerate(coordinates) if window.pads(axis)]
    return reduce(and_, tests) if tests else None


def _coordinates(k: Builder, window: Window, pixel: Sequence[Index], tap: Sequence[Index]) -> list[Expr]:
    """The input coordinates that a tap reads for an output pixel. They may lie in the padding."""
    steps = zip(pixel, tap, window.strides, window.dilations, window.before, strict=True)
    return [k.let(x * stride + t * dilation - before) for x, t, stride, dilation, before in steps]


def contributes(k: Builder, window: Window, pixel: Sequence[Index], tap: Sequence[Index]) -> Expr | None:
    """Whether a tap contributes to a result. None if it always does."""
    return inside(window, _coordinates(k, window, pixel, tap)) if window.skips_padding else None


def nearest_pixel(
    k: Builder, window: Window, pixel: Sequence[Index], tap: Sequence[Index]
) -> tuple[list[Expr], Expr | None]:
    """The pixel of the input that is nearest to what a tap reads, and whether it is that one. None if it always is."""
    coords = _coordinates(k, window, pixel, tap)
    clamped = [
        k.let(minimum(maximum(x, 0), window.lengths[axis] - 1)) if window.pads(axis) else x
        for axis, x in enumerate(coords)
    ]
    return clamped, inside(window, coords)


def read_tap(
    k: Builder, window: Window, source: Accessor, at: Sequence[Index], tap: Sequence[Index], fill: Expr, lanes: int = 1
) -> Expr:
    """Reads a tap for the output `at` (batch, spatial axes, channel), without branches. Padding reads as `fill`."""
    batch, *pixel, channel = at
    nearest, is_inside = nearest_pixel(k, window, pixel, tap)
    value = source.read(k, [batch, *nearest, channel], lanes)
    return value if is_inside is None else k.let(select(is_inside, value, fill))
