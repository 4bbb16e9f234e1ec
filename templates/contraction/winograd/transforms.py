"""The transforms of F(m, 3), on arrays and in the IR, and their error bounds.

A tile of m by m results is `A @ sum((G @ weights @ G.T) * (B @ pixels @ B.T)) @ A.T`, summed over the channels. The
matrices evaluate and interpolate polynomials at 0, at pairs of opposite points, and at infinity, in that order.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial.polynomial import polyfromroots, polyval

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Expr
from tuner.backends.runtime.device import Array
from tuner.templates.contraction.meaning import Conv
from tuner.templates.contraction.packing import Panels
from tuner.templates.lowering.microkernel.sums import multiply_add
from tuner.templates.operators.tolerances import Bounds, around, finite_magnitudes, may_overflow, unbounded_where

TAPS = 9
_PAIRS = {2: (1.0,), 4: (0.75, 1.5), 6: (0.5, 1.0, 2.0)}
"""Points near 1 keep the errors small, and these give A and B entries that are exact in float32."""
_ROUNDINGS = 32
"""In the transforms, between a pixel and a result."""
_COLUMNS_AT_ONCE = 64


@dataclass(frozen=True)
class Transforms:
    results: int  # along one side of a tile

    @property
    def side(self) -> int:
        """The pixels that a tile reads along one side."""
        return self.results + 2

    @cached_property
    def _points(self) -> Array:
        return np.array([0, *(sign * point for point in _PAIRS[self.results] for sign in (1, -1))])

    @cached_property
    def b(self) -> Array:
        rows = [np.append(polyfromroots(np.delete(self._points, n)), 0) for n in range(self.side - 1)]
        return np.array([*rows, polyfromroots(self._points)])

    @cached_property
    def g(self) -> Array:
        rows = [point ** np.arange(3) / polyval(point, row) for point, row in zip(self._points, self.b, strict=False)]
        return np.array([*rows, [0, 0, 1]])

    @cached_property
    def a(self) -> Array:
        return np.column_stack([self._points ** np.arange(self.results)[:, None], np.eye(self.results)[-1]])

    def of_pixels(self, k: Builder, line: Sequence[Expr]) -> list[Expr]:
        """B times a line of pixels. Two opposite points share their even and their odd terms."""
        found = [_dot(k, self.b[0], line)]
        for row in self.b[1:-1:2]:
            even, odd = (_dot(k, row[n::2], line[n::2]) for n in (0, 1))
            found += [k.let(even + odd), k.let(even - odd)]
        return [*found, _dot(k, self.b[-1], line)]

    def of_sums(self, k: Builder, line: Sequence[Expr]) -> list[Expr]:
        """A times a line of sums."""
        pairs = list(zip(line[1:-1:2], line[2::2], strict=True))
        even, odd = [k.let(x + y) for x, y in pairs], [k.let(x - y) for x, y in pairs]
        terms = ([line[0], *(odd if n % 2 else even), line[-1]] for n in range(self.results))
        return [_dot(k, [row[0], *row[1::2]], each) for row, each in zip(self.a, terms, strict=True)]

    def of_weights(self, weights: Array) -> Array:
        """As (outputs, channels, points), in float64."""
        return np.asarray(weights.reshape(*weights.shape[:2], TAPS) @ np.kron(self.g, self.g).T)

    def bounds(self, op: Conv, x: Array, weights: Array) -> Bounds:
        """The errors are in proportion to the magnitudes in the transforms, which mix the pixels of a tile."""
        step, dtype, (height, width) = self.results, np.dtype(op.accumulator), op.window(x.shape).results
        summation, underflow = op.summation([x.shape]), float(np.finfo(dtype).tiny / np.finfo(dtype).eps)
        padded = np.pad(finite_magnitudes(x), [(0, 0), (0, 0), *((op.pads[n], op.pads[n + 2] + step) for n in (0, 1))])
        tiles = np.lib.stride_tricks.sliding_window_view(padded, (self.side,) * 2, (2, 3))
        a, b, g = (np.kron(abs(each), abs(each)) for each in (self.a, self.b, self.g))
        tiles, points = tiles[:, :, :height:step, :width:step].transpose(4, 5, 0, 2, 3, 1), self.side**2
        pixels = (b @ tiles.reshape(points, -1) + underflow).reshape(points, -1, x.shape[1])
        factors = (g @ finite_magnitudes(weights).reshape(-1, TAPS).T + underflow).reshape(points, len(weights), -1)
        sums = pixels @ factors.transpose(0, 2, 1) + underflow
        sizes = (sums.reshape(points, -1).T @ a.T).reshape(len(x), *tiles.shape[3:5], -1, step, step)
        mixed = sizes.transpose(0, 3, 1, 4, 2, 5).reshape(len(x), len(weights), tiles.shape[3] * step, -1)
        # A tile whose results are not all finite is computed again, directly.
        direct = summation.total(finite_magnitudes(x), finite_magnitudes(weights))
        size = np.maximum((x.shape[1] + _ROUNDINGS) * mixed[..., :height, :width], summation.roundings * direct)
        exact = summation.total(x.astype(np.float64), weights.astype(np.float64))
        return unbounded_where(may_overflow(direct, dtype), around(exact, size, 1, dtype))


def _dot(k: Builder, factors: Sequence[float] | Array, values: Sequence[Expr]) -> Expr:
    terms = sorted(((float(n), x) for n, x in zip(factors, values, strict=True) if n), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, x in terms[1:]:
        total = total + x if factor == 1 else total - x if factor == -1 else multiply_add(x, factor, total)
    return k.let(total)


@dataclass(frozen=True)
class TransformedPanels(Panels):
    """Panels whose taps are a tile's points, and then the nine taps themselves, for direct computation."""

    transforms: Transforms = Transforms(2)

    def pack(self, weights: Array) -> Array:
        taps = np.empty((*weights.shape[:2], self.transforms.side**2 + TAPS), self.dtype)
        taps[..., -TAPS:] = weights.reshape(*weights.shape[:2], TAPS)
        with np.errstate(all="ignore"):
            for first in range(0, len(weights), _COLUMNS_AT_ONCE):
                part = slice(first, first + _COLUMNS_AT_ONCE)
                taps[part, :, :-TAPS] = self.transforms.of_weights(weights[part])
        return super().pack(taps)
