"""Packs constant weights into panels of columns, each of which a kernel reads sequentially.

The last panel is shifted back to overlap the previous one, so that no panel needs padding.
"""

import math
from dataclasses import dataclass

import numpy as np

from tuner.backends.ir.expressions import select
from tuner.backends.ir.grammar import Expr
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import aligned_empty
from tuner.backends.runtime.plan import Shape
from tuner.templates.scheduling.algorithm import Packing
from tuner.templates.scheduling.loops import ceil_div, power_below


def panel_width(columns: int) -> int:
    return min(16, power_below(columns))


@dataclass(frozen=True)
class Panels(Packing):
    """The layout (groups, panels, depth, width). A convolution's depth is ordered by tap, then by channel."""

    @classmethod
    def of(cls, weights: Shape, groups: int, dtype: str) -> "Panels":
        """The packing for a matrix, or for a convolution's weights, of this shape."""
        columns = weights[1] if len(weights) == 2 else weights[0] // groups
        depth, width = math.prod(weights) // (groups * columns), panel_width(columns)
        return cls((groups, ceil_div(columns, width), depth, width), dtype)

    def pack(self, weights: Array) -> Array:
        groups, count, _, width = self.shape
        if weights.ndim == 2:
            matrices = weights[None]
        else:
            matrices = weights.reshape(groups, len(weights) // groups, weights.shape[1], -1).transpose(0, 3, 2, 1)
        panels = aligned_empty((groups, count, *matrices.shape[1:-1], width), np.dtype(self.dtype))
        for number in range(count):
            start = min(number * width, matrices.shape[-1] - width)
            panels[:, number] = matrices[..., start : start + width]
        return panels.reshape(self.shape)


def packed_position(column: Expr, columns: int, depth: int) -> Expr:
    """The offset, within its group's panels, of the first row of the vector that starts at `column`.

    The vector must start at a multiple of its lane count, or end at the last column.
    """
    width = panel_width(columns)
    usual = column // width * (depth * width) + column % width
    if columns % width == 0:
        return usual
    last = columns // width * depth * width + (column - (columns - width))
    return select(column >= columns - width, last, usual)
