"""Constant weights as panels of columns, each of which a kernel reads in one stream.

The layout hangs on no knob and no device, so weights are packed once, while tracing. The last panel steps back over
its neighbour, so that no panel has padding.
"""

import numpy as np

from tuner.backends.ir.expressions import select
from tuner.backends.ir.grammar import Expr
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import aligned_empty
from tuner.templates.scheduling.loops import ceil_div, power_below


def panel_width(columns: int) -> int:
    return min(16, power_below(columns))


def pack(matrices: Array) -> Array:
    """From (groups, any axes of depth, columns) to (groups, panels, depth, width)."""
    groups, *depth, columns = matrices.shape
    width = panel_width(columns)
    panels = aligned_empty((groups, ceil_div(columns, width), *depth, width), matrices.dtype)
    for number in range(panels.shape[1]):
        start = min(number * width, columns - width)
        panels[:, number] = matrices[..., start : start + width]
    return panels.reshape(groups, panels.shape[1], -1, width)


def unpack(panels: Array, columns: int) -> Array:
    """To (groups, depth, columns)."""
    groups, count, depth, width = panels.shape
    beside = panels.transpose(0, 2, 1, 3).reshape(groups, depth, count * width)
    whole = (count - 1) * width
    return np.concatenate([beside[..., :whole], beside[..., whole - columns :]], -1)


def packed_position(column: Expr, columns: int, depth: int) -> Expr:
    """Within a group, of a vector's first row. It starts on a multiple of its lanes, or ends with the last column."""
    width = panel_width(columns)
    usual = column // width * (depth * width) + column % width
    if columns % width == 0:
        return usual
    last = columns // width * depth * width + (column - (columns - width))
    return select(column >= columns - width, last, usual)
