"""Estimates whether a 3x3 layer is faster on a CPU by Winograd's transforms, and with which tile."""

from collections.abc import Sequence

from tuner.backends.runtime.device import Device
from tuner.templates.scheduling.loops import ceil_div

_TILES = (2, 4)
"""Tiles of 6 have several times the error, so only tuning chooses them."""
_TRANSFORM_CYCLES = 3.5
"""For each point of a vector of channels, on the way in or out."""
_BYTES_PER_CYCLE, _SHARED_BYTES_PER_CYCLE = 6, 32
"""What one core reads from memory, and all of them together. In a model the weights come from there."""
_LEAST_GAIN = 1.15


def best_tile(
    device: Device, batch: int, depth: int, columns: int, height: int, width: int, tiles: Sequence[int] = _TILES
) -> int | None:
    """None if a direct convolution is about as fast."""
    lanes = device.vector_bytes // 4

    def cycles(points: int, tiles: int, transformed: int) -> float:
        arithmetic = points * tiles * (depth * ceil_div(columns, lanes) / 2 + _TRANSFORM_CYCLES * transformed)
        reading = 4 * points * depth * columns / min(_BYTES_PER_CYCLE, _SHARED_BYTES_PER_CYCLE / device.threads)
        return max(arithmetic, reading) + min(arithmetic, reading) / 4

    vectors = ceil_div(depth, lanes) + ceil_div(columns, lanes)
    costs: dict[int | None, float] = {None: cycles(9, batch * height * width, 0) / _LEAST_GAIN}
    costs |= {n: cycles((n + 2) ** 2, batch * ceil_div(height, n) * ceil_div(width, n), vectors) for n in tiles}
    return min(costs, key=costs.__getitem__)
