"""The number formats that a resize computes in. Every config and every device keeps to these."""

import math
from collections.abc import Iterable

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.resize.meaning.coordinates import row_chunks
from tuner.templates.resize.meaning.options import Library
from tuner.templates.resize.meaning.taps import Taps

LIBRARY_BITS = 22

MOST_FLOAT32_TAPS = 128
"""With more taps than this, the error of a float32 sum could change a constant 16-bit image by one."""


def float_dtype(dtype: str, tables: Iterable[Taps]) -> str:
    long = sum(taps.count for taps in tables) > MOST_FLOAT32_TAPS
    return "float64" if long or dtype in ("float64", "int32") else "float32"


def gain(taps: Taps) -> float:
    """The largest factor by which a pass can amplify a value."""
    taps = taps.uncut or taps
    parts = (taps.weights[rows.start : rows.stop] for rows in row_chunks(taps.size, taps.count))
    return max(float((np.abs(weights) @ np.ones(taps.count)).max()) for weights in parts)


def even_weights(taps: Taps, bits: int) -> Array:
    """Weights in fixed point that sum to exactly one: each carries the rounding error of those before."""
    running: Array = np.rint(np.cumsum(taps.weights, axis=1) * (1 << bits)).astype(np.int32)
    running[:, 1:] -= running[:, :-1].copy()
    return running


def library_weights(taps: Taps, like: Library | None) -> tuple[Array, int]:
    """The integer weights that Pillow or torch uses for 8-bit images, and their number of fractional bits."""
    whole = (taps.uncut or taps).weights
    largest = float(np.abs(whole).max())
    bits = min(LIBRARY_BITS, math.floor(23 - math.log2(gain(taps))))  # so that no sum overflows
    while like == "torch" and int(largest * (1 << bits) + 0.5) >= 1 << 15:
        bits -= 1

    def rounded(weights: Array) -> Array:
        return np.asarray(weights * (1 << bits) + np.copysign(0.5, weights), np.int32)

    # With thousands of taps the libraries' own rounding would change a constant image.
    if 255 * taps.count >= 1 << bits and 510 * np.abs(rounded(whole).sum(axis=1) - (1 << bits)).max() >= 1 << bits:
        return even_weights(taps, bits), bits
    return rounded(taps.weights), bits
