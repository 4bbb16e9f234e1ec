"""Checks ONNX's attributes of a sliding window."""

import math
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from tuner.backends.ir.sizes.symbols import Size, dims_of, greatest, least
from tuner.backends.runtime.plan import Shape
from tuner.errors import ArgumentError
from tuner.graph.graph import Graph
from tuner.graph.operations.arguments import require_one_of, whole_numbers
from tuner.graph.tensor import Tensor
from tuner.templates.operators.window import Windowed

_AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_LARGEST = 1 << 31
_MOST_PADDING = 1 << 30
W = TypeVar("W", bound=Windowed)


def spatial_rank(shape: Shape) -> int:
    if len(shape) < 3:
        raise ArgumentError(f"x has shape {shape}; pass (batch, channels, spatial axes), such as 1x3x224x224")
    return len(shape) - 2


def per_axis(values: Any, name: str, count: int, least: int) -> Shape:
    """Checks `count` numbers of at least `least`. One number applies to all axes, and None means `least`."""
    numbers = (least,) if values is None else whole_numbers(values, name)
    numbers *= count if len(numbers) == 1 else 1
    if len(numbers) != count or min(numbers) < least:
        each = (
            "for the start of each spatial axis, then for each end" if name == "pads" else "one for each spatial axis"
        )
        raise ArgumentError(f"{name} is {values!r:.60}; pass {count} numbers from {least} up, {each}")
    if max(numbers) > _LARGEST:
        raise ArgumentError(f"{name} is {values!r:.60}; the limit is 2^31")
    return numbers


def require_filled(graph: Graph, lengths: Shape, kernel: Shape) -> None:
    for n in lengths + kernel:
        graph.require(
            n - 1, lambda: f"the spatial axes of x are {lengths} and the kernel is {kernel}; none may be empty"
        )


class Sliding(NamedTuple):
    strides: Shape
    dilations: Shape
    pads: Shape
    auto_pad: str

    @classmethod
    def of(cls, rank: int, strides: Any, dilations: Any, pads: Any, auto_pad: str) -> "Sliding":
        require_one_of(auto_pad, "auto_pad", _AUTO_PADS)
        widths = per_axis(pads, "pads", 2 * rank, 0)
        if any(widths) and auto_pad != "NOTSET":
            raise ArgumentError(f"pads and auto_pad={auto_pad!r} were both given; keep one")
        return cls(per_axis(strides, "strides", rank, 1), per_axis(dilations, "dilations", rank, 1), widths, auto_pad)

    def spans(self, kernel: Shape) -> list[int]:
        return [(size - 1) * dilation + 1 for size, dilation in zip(kernel, self.dilations, strict=True)]

    def halved(self, totals: list[Size]) -> Shape:
        """Splits each total into start and end pads. An odd one goes at the end for SAME_UPPER, else the start."""
        before = [total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
        return (*before, *(total - first for total, first in zip(totals, before, strict=True)))

    def padding(self, x: Tensor, kernel: Shape) -> Shape:
        """The pads for this input."""
        lengths, pads, spans = x.shape[2:], self.pads, self.spans(kernel)
        if self.auto_pad.startswith("SAME"):
            axes = zip(lengths, spans, self.strides, strict=True)
            pads = self.halved([greatest(0, (-(-n // stride) - 1) * stride + span - n) for n, span, stride in axes])
        padded = tuple(n + pads[axis] + pads[axis + len(kernel)] for axis, n in enumerate(lengths))
        require_filled(x.graph, lengths, kernel)
        for n, span in zip(padded, spans, strict=True):
            x.graph.require(
                n - span,
                lambda: (
                    f"a window of {tuple(spans)} does not fit in spatial axes of {lengths}, or {padded} with the pads; "
                    "pad more, or use a smaller kernel"
                ),
            )
        return pads


def trimmed(op: W, x: Tensor) -> tuple[W, Tensor, tuple[slice, ...]] | None:
    """Drops the taps that read only padding. Returns the new operator, its operand, and the taps that are left.

    Returns None if no tap is left. The pads of `op` may be negative, to crop.
    """
    window, rank = op.window(x.shape), len(op.kernel)
    axes, crops, taps = [], [], []
    for axis, (length, size, stride, dilation, before, results) in enumerate(zip(*window[:6], strict=True)):
        first, end = 0, size
        if not dims_of([length, before, results]):
            first = max(0, -(((results - 1) * stride - before) // dilation))
            end = min(size, (length - 1 + before) // dilation + 1)
        if first >= end:
            return None
        before, after = before - first * dilation, op.pads[rank + axis] - (size - end) * dilation
        crops.append(slice(greatest(-before, 0), length + least(after, 0)))
        taps.append(slice(first, end))
        axes.append((end - first, stride, dilation if end - first > 1 else 1, greatest(before, 0), greatest(after, 0)))
    kernel, strides, dilations, starts, ends = zip(*axes, strict=True)
    op = replace(op, kernel=kernel, strides=strides, dilations=dilations, pads=starts + ends)
    if any(crop != slice(0, length) for crop, length in zip(crops, window.lengths, strict=True)):
        x = x[..., *crops]
        require_filled(x.graph, x.shape[2:], op.kernel)
    reaches = map(op.window(x.shape).reach, range(rank))
    x.graph.require(
        _MOST_PADDING - x.shape[1] * (math.prod(reaches) - math.prod(x.shape[2:])),
        lambda: (
            "the windows reach over 2^30 elements outside each image of x, which is the limit; "
            "use smaller pads, strides or dilations"
        ),
    )
    return op, x, tuple(taps)
