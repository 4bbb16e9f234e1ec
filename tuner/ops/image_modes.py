"""What Pillow's resize does for each mode of an image, beyond what it does for the image's array."""

from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

import numpy as np

from tuner.errors import ArgumentError
from tuner.graph.operations.arguments import fixed_lengths
from tuner.graph.spec import image_mode
from tuner.graph.tensor import Tensor
from tuner.ops.indexing import take
from tuner.ops.selecting import where
from tuner.templates.resize.meaning.operator import Resize
from tuner.templates.resize.meaning.wide_pass import WidePass


class Treatment(Enum):
    PLAIN = auto()
    NEAREST = auto()  # whatever filter was asked for
    PREMULTIPLIED = auto()
    SIGNED_CHROMA = auto()  # the array holds a and b as signed bytes
    WIDE_PASSES = auto()
    DIRECT_POSITIONS = auto()  # nearest positions are products, not a running sum


_PILLOWS_NEAREST = ("tf_half_pixel_for_nn", "floor")
_16_BITS = ("I;16", "I;16L", "I;16B", "I;16N")
_FOR_NEAREST = dict.fromkeys(_16_BITS, Treatment.DIRECT_POSITIONS)
_FOR_FILTERS = {
    **dict.fromkeys(("1", "P"), Treatment.NEAREST),
    **dict.fromkeys(("LA", "RGBA"), Treatment.PREMULTIPLIED),
    "LAB": Treatment.SIGNED_CHROMA,
    **dict.fromkeys(("I", *_16_BITS), Treatment.WIDE_PASSES),
}
_MODES = (*_FOR_FILTERS, "L", "La", "PA", "RGB", "RGBa", "RGBX", "CMYK", "YCbCr", "HSV", "F")


def is_plain(modes: str) -> bool:
    """Whether Pillow resizes images of these comma-separated modes as it would their arrays."""
    return all(mode not in _FOR_FILTERS for mode in modes.split(","))


def treatment_of(x: object, mode: str) -> Treatment:
    """How Pillow treats x in this resize mode. A traced program will refuse images that are treated otherwise."""
    table = _FOR_NEAREST if mode == "nearest" else _FOR_FILTERS
    if type(x) is np.ndarray:
        return Treatment.PLAIN
    modes = (x.image[1] if isinstance(x, Tensor) and x.image else image_mode(x)).split(",")
    treatments = {table.get(each, Treatment.PLAIN) for each in modes}
    if len(treatments) > 1:
        raise ArgumentError(
            f"x holds images of modes {', '.join(modes)}, which Pillow resizes differently; pass each alone"
        )
    (treatment,) = treatments
    if isinstance(x, Tensor) and x.image:
        others = {each for each in _MODES if table.get(each, Treatment.PLAIN) != treatment}
        refused, argument = x.graph.refused_modes, x.image[0]
        refused[argument] = refused.get(argument, frozenset()) | others
    return treatment


def resize_image(x: Tensor, op: Resize, treatment: Treatment, resized: Callable[[Tensor, Resize], Tensor]) -> Tensor:
    """Resizes an image with its treatment. `resized` adds a plain resize to the graph."""
    if not op.axes:
        return x
    if treatment in (Treatment.PREMULTIPLIED, Treatment.SIGNED_CHROMA) and x.ndim - 1 in op.axes:
        raise ArgumentError(
            f"the last axis of x, of shape {x.shape}, holds an image's channels, which Pillow does not resize; "
            "pass axes=(0, 1), or np.asarray(x)"
        )
    if treatment in (Treatment.WIDE_PASSES, Treatment.DIRECT_POSITIONS):
        fixed_lengths((*(x.shape[axis] for axis in op.axes), *op.sizes), "the size of an image of 16 or 32 bits")
    match treatment:
        case Treatment.PREMULTIPLIED:
            return _divided_by_alpha(resized(_multiplied_by_alpha(x), op))
        case Treatment.SIGNED_CHROMA:
            signs = np.array([0, 128, 128], np.uint8)
            return resized(x ^ signs, op) ^ signs
        case Treatment.WIDE_PASSES:
            for number in op.library_order(x.shape):
                x = resized(x, WidePass(**vars(_along(op, number))))
            return x
        case Treatment.DIRECT_POSITIONS if (op.coordinate_transformation_mode, op.nearest_mode) == _PILLOWS_NEAREST:
            for number, axis in op.resized_axes(x.shape).items():
                positions = (np.arange(axis.size) + 0.5) * float(1 / axis.scale)
                x = take(x, np.minimum(positions, axis.length - 1).astype(np.int32), number)
            return x
    return resized(x, op)


def _along(op: Resize, axis: int) -> Resize:
    n = op.axes.index(axis)
    return replace(op, axes=(axis,), sizes=(op.sizes[n],), scales=(op.scales[n],), roi=(op.roi[n],))


def _factors(x: Tensor, alpha: Tensor) -> Tensor:
    """The factor for each channel: alpha for the colours, and 255, which changes nothing, for alpha itself."""
    factors: Tensor = where(np.arange(x.shape[-1]) < x.shape[-1] - 1, alpha, 255)
    return factors


def _multiplied_by_alpha(x: Tensor) -> Tensor:
    """Premultiplies: colour * alpha / 255, rounded to nearest."""
    product = x.astype(np.uint16) * _factors(x, x[..., -1:]) + 128
    return (((product >> 8) + product) >> 8).astype(np.uint8)


def _divided_by_alpha(x: Tensor) -> Tensor:
    """Un-premultiplies: colour * 255 / alpha, rounded down and clipped. float32 is precise enough to be exact."""
    alpha = x[..., -1:]
    return (x.astype(np.float32) * 255 / _factors(x, where(alpha == 0, 255, alpha))).astype(np.uint8)
