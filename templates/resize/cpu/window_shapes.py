"""The methods for the horizontal pass on a CPU, where each lane of a vector needs different taps.

A vector of taps is put together from one or more loads of neighbouring elements, its windows:

    block    each 16-byte block of the vector has a window of 16 bytes, and a byte shuffle picks from it
    shared   all blocks pick from one such window: for enlarging
    vector   one window as wide as the vector, and a permute of 32-bit words
    double   the same from a window twice as wide: for shrinking by up to two
    gather   a load for each lane, which works for anything
    dotN     a window holds N taps of one output, and lanes are added up at the end: for one channel

Where a window cannot feed every lane, the spare lanes are computed and dropped.
"""

import math
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from tuner.backends.ir.expressions import BLOCK_BYTES
from tuner.backends.ir.grammar import U8, U32, Type
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.device import Array
from tuner.templates.resize.arithmetic import Arithmetic, Floating
from tuner.templates.resize.meaning.taps import Taps
from tuner.templates.resize.open_taps import OpenTaps
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import ceil_div
from tuner.templates.scheduling.sizing import Sizing

Method = Literal["block", "shared", "vector", "double", "gather", "dot2", "dot4", "dot8", "dot16"]

_MOST_PIXELS = 1 << 20
"""On an axis up to this long, a position in float32 is wrong by less than a quarter of a pixel."""


class Shape(NamedTuple):
    """How a vector of taps is put together."""

    lanes: int  # taps in the vector
    windows: int
    window: int  # elements in each window
    depth: int  # taps of one output
    live: int  # outputs of one window that are kept
    picks: Type | None  # the unit of the permute, if there is one

    @property
    def slots(self) -> int:
        """The number of outputs that fit in the vector."""
        return self.lanes // self.depth

    @property
    def outputs(self) -> int:
        return self.slots if self.picks is None else self.live * self.windows

    def row_needed(self, taps: Size, channels: int) -> Any:
        """The minimum row length, in elements, for every window to lie inside the row."""
        advance = self.depth * channels
        return (ceil_div(taps, self.depth) - 1) * advance + max(advance, self.window)

    def cost(self, taps: int) -> float:
        """Estimates the instructions per output element."""
        permutes = 0 if self.picks is None else 4 if self.window > self.lanes and self.picks == U32 else 1
        return (ceil_div(taps, self.depth) * (1.5 * self.windows + permutes + 2) + self.windows + 1) / self.outputs


class Reach:
    """How far apart the taps of neighbouring outputs lie."""

    def __init__(self, taps: Taps | OpenTaps, channels: int, sizing: Sizing) -> None:
        self.channels, self._taps, self._sizing = channels, taps, sizing
        self._jumps: dict[tuple[int, int], int] = {}

    def span(self, outputs: int, depth: int, grain: int) -> float:
        """The maximum input span of one step, for `outputs` outputs that start at a multiple of `outputs`.

        Tiles start and end at multiples of `grain` pixels.
        """
        channels = self.channels
        if channels % outputs == 0:
            return outputs + (depth - 1) * channels
        every = math.gcd(outputs // channels, grain) if outputs % channels == 0 else 1
        return (self._jump(self._pixel_distance(outputs), every) + depth) * channels

    def state_needs(self, shape: Shape, binder: Binder) -> None:
        """States the ratio up to which the shape's windows hold their taps."""
        taps, distance = self._taps, self._pixel_distance(shape.live)
        if isinstance(taps, OpenTaps) and shape.picks and self.channels % shape.live and distance:
            (a, d), halves = taps.slope, 2 * (shape.window // self.channels - shape.depth) - (not taps.has_exact_starts)
            binder.need_margin(self._ratio_key, halves * d - 2 * distance * a)
            if taps.op.like or taps.op.antialias:
                binder.need_margin(self._ratio_key, _MOST_PIXELS - taps.length - taps.size)

    @property
    def _ratio_key(self) -> Any:
        """Stands for the ratio among the extents that a variant relaxes."""
        return -self._taps.length - self._taps.size - self._taps.axis.above  # type: ignore[union-attr]

    def _pixel_distance(self, outputs: int) -> int:
        return outputs // self.channels - 1 if outputs % self.channels == 0 else ceil_div(outputs - 1, self.channels)

    def _jump(self, distance: int, every: int) -> float:
        """The most that a pixel's first tap lies after that of the pixel `distance` before it."""
        taps = self._taps
        if isinstance(taps, OpenTaps):
            crops = taps.op.coordinate_transformation_mode == "tf_crop_and_resize"
            if crops or self._sizing.is_relaxed(self._ratio_key) or not isinstance(taps.count, int):
                return math.inf if distance else 0
            a, d = self._sizing.lengths.of(taps.slope)
            return distance and ceil_div(2 * distance * a + d * (not taps.has_exact_starts), max(2 * d, 1))
        distance = min(distance, taps.size - 1)
        if (distance, every) not in self._jumps:
            ends = self._travelled[distance::every]
            self._jumps[distance, every] = int((ends - self._travelled[::every][: len(ends)]).max())
        return self._jumps[distance, every]

    @cached_property
    def _travelled(self) -> Array:
        assert isinstance(self._taps, Taps)
        starts = self._taps.starts
        if (starts[1:] < starts[:-1]).any():
            return np.cumsum(np.abs(np.diff(starts, prepend=starts[:1])), dtype=np.int64)
        return starts


def shape_for(
    method: Method, element: Type, arithmetic: Arithmetic, vector_bytes: int, reach: Reach, grain: int
) -> Shape | None:
    """The method's shape, or None if it cannot resample a row of `element` values."""
    operand, step = arithmetic.operand, arithmetic.step
    lanes = vector_bytes // operand.itemsize
    if method == "gather":
        return Shape(lanes, lanes, 1, step, 1, None)
    if method.startswith("dot"):
        depth = int(method[3:])
        in_order = isinstance(arithmetic, Floating) and arithmetic.as_pillow
        possible = reach.channels == 1 and arithmetic.limbs and depth <= lanes and not in_order
        return Shape(lanes, lanes // depth, depth, depth, 1, None) if possible else None
    if method != "block" and vector_bytes == BLOCK_BYTES:
        return None
    if method in ("block", "shared"):
        windows = vector_bytes // BLOCK_BYTES if method == "block" else 1
        window, picks = BLOCK_BYTES // element.itemsize, U8
    elif element == operand and element.bits >= 32:
        windows, window, picks = 1, lanes * (2 if method == "double" else 1), U32
    else:
        return None
    slots = lanes // step // windows
    whole_pixels = slots - slots % reach.channels
    for live in (slots, whole_pixels, slots * 3 // 4, whole_pixels - reach.channels, slots // 2, reach.channels):
        if slots / 4 < live <= slots and reach.span(live, step, grain) <= window:
            return Shape(lanes, windows, window, step, live, picks)
    return None
