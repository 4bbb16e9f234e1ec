"""A window that slides over an image, as in convolution and pooling."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.grammar import Index
from tuner.backends.ir.sizes.symbols import Size, is_nonnegative
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.workload import OPTIONAL, Epilogue, Operator


class Window(NamedTuple):
    """Each field has an entry for each spatial axis."""

    lengths: Shape  # of the input
    kernel: Shape
    strides: Shape
    dilations: Shape
    before: Shape  # padding
    results: Shape
    skips_padding: bool = False

    @classmethod
    def pointwise(cls, length: Size) -> "Window":
        return cls((length,), (1,), (1,), (1,), (0,), (length,))

    @property
    def taps(self) -> int:
        return math.prod(self.kernel)

    @property
    def pixels(self) -> Any:
        return math.prod(self.results)

    def reach(self, axis: int, results: Index | None = None) -> Any:
        """The length of padded input that `results` outputs read along an axis; by default, all outputs."""
        count = self.results[axis] if results is None else results
        return (count - 1) * self.strides[axis] + ((self.kernel[axis] - 1) * self.dilations[axis] + 1)

    def pads(self, axis: int) -> bool:
        return bool(self.before[axis]) or not is_nonnegative(self.lengths[axis] - self.reach(axis))

    @property
    def is_padded(self) -> bool:
        return any(map(self.pads, range(len(self.kernel))))


def is_depthwise(x: Shape, weights: Shape) -> bool:
    """Whether a convolution makes each channel from that channel alone."""
    return weights[:2] == (x[1], 1)


@dataclass(frozen=True)
class Windowed(Operator):
    """Its first operand is (batch, channels, spatial axes)."""

    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape  # before each axis, then after each
    # Whether a weighted sum skips the padding. Zero padding would turn a non-finite weight into NaN.
    skips_padding: bool = field(default=False, kw_only=True, metadata=OPTIONAL)
    is_anchor = True
    epilogue = Epilogue.ANY_ORDER

    def arguments(self) -> str:
        usual = {"kernel": {None}, "strides": {1}, "dilations": {1}, "pads": {0}}
        changed = (name for name, values in usual.items() if set(getattr(self, name)) != values)
        return " ".join(f"{name}={','.join(map(str, getattr(self, name)))}" for name in changed)

    def window(self, shape: Shape) -> Window:
        rank = len(self.kernel)
        results = tuple(
            (length + before + after - (size - 1) * dilation - 1) // stride + 1
            for length, size, stride, dilation, before, after in zip(
                shape[2:], self.kernel, self.strides, self.dilations, self.pads[:rank], self.pads[rank:], strict=True
            )
        )
        return Window(
            shape[2:], self.kernel, self.strides, self.dilations, self.pads[:rank], results, self.skips_padding
        )

    def seen(self, x: Array, fill: object) -> Iterator[tuple[Shape, Array]]:
        """Yields each tap, and the input values that it reads for all outputs."""
        rank, results = len(self.kernel), self.window(x.shape).results
        widths = [(0, 0), (0, 0), *zip(self.pads[:rank], self.pads[rank:], strict=True)]
        padded = np.pad(x, widths, constant_values=np.array(fill, x.dtype))
        for tap in itertools.product(*map(range, self.kernel)):
            steps = zip(tap, self.dilations, self.strides, results, strict=True)
            yield tap, padded[:, :, *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, d, s, n in steps)]

    def weighted(self, x: Array, products: Callable[[Shape, Array], Array], fill: int = 0) -> Array:
        """Sums `products(tap, input values of that tap)` over all taps."""
        everywhere = np.ones((1, 1, *x.shape[2:]), bool)
        terms = (
            np.where(inside, products(tap, seen), 0) if self.skips_padding else products(tap, seen)
            for (tap, seen), (_, inside) in zip(self.seen(x, fill), self.seen(everywhere, False), strict=True)
        )
        return reduce(np.add, terms)
