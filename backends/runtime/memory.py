"""Where the arrays of one call live: in this machine's memory, or on a queue's device."""

import itertools
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.plan import Slot

_PAIRWISE_LIMIT = 12
"""Up to this many arrays, comparing each pair is faster than sorting them."""
_allocator = lru_cache(maxsize=256)(allocator)


def is_on_device(value: object) -> bool:
    """Whether it is a `pyopencl.array.Array`. That module is slow to import, and whoever has one has imported it."""
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)


class Span(NamedTuple):
    """A byte range in a device buffer, or in host memory if `space` is 0."""

    space: int
    start: int
    stop: int

    def meets(self, other: "Span") -> bool:
        return self.space == other.space and self.start < other.stop and other.start < self.stop


def clusters(spans: Sequence[Span]) -> list[list[int]]:
    """Groups spans that overlap, directly or through others. Returns the indices in each group of two or more."""
    found: list[list[int]] = []
    covered = Span(0, 0, 0)
    for position, span in sorted(enumerate(spans), key=lambda each: each[1]):
        if span.meets(covered):
            found[-1].append(position)
            covered = covered._replace(stop=max(covered.stop, span.stop))
        else:
            found.append([position])
            covered = span
    return [cluster for cluster in found if len(cluster) > 1]


class Memory:
    """Host memory. A device's subclass handles both host and device arrays. A call runs inside `with memory`."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, *error: object) -> None:
        pass

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return _allocator(shape, dtype)()

    def fits(self, array: Any, slot: Slot) -> bool:
        """Whether kernels can use the array without a copy."""
        return slot.fits(array)

    def fitted(self, array: Any, slot: Slot) -> Any:
        """Returns the array as the slot needs it, copied if its layout or byte order differs."""
        # The native entry tells equal dtypes of different C types apart, such as long and long long.
        return (array if slot.fits(array) else np.array(array, slot.dtype, order="C")).view(slot.dtype)

    def viewed(self, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> Any:
        """Reinterprets the array's bytes, in C order, with another shape and dtype."""
        return np.ascontiguousarray(array).reshape(-1).view(dtype).reshape(shape)

    def span(self, array: Any) -> Span:
        """The bytes that a kernel may touch when it is given the array."""
        return Span(0, *byte_bounds(array)) if array.size else Span(0, 0, 0)

    def overlap(self, a: Any, b: Any) -> bool:
        """Whether two arrays may overlap. False positives are possible."""
        return np.may_share_memory(a, b)

    def apart(self, targets: Sequence[Any], inputs: Sequence[Any]) -> list[bool]:
        """For each target, whether it overlaps no input. False negatives are possible."""
        if min(len(targets), len(inputs)) <= _PAIRWISE_LIMIT:
            return [not any(self.overlap(target, array) for array in inputs) for target in targets]
        joined = clusters([self.span(array) for array in (*targets, *inputs)])
        touching = {position for cluster in joined if max(cluster) >= len(targets) for position in cluster}
        return [position not in touching for position in range(len(targets))]

    def any_shared(self, arrays: Sequence[Any]) -> bool:
        """Whether any two of the arrays share a byte."""
        if len(arrays) <= _PAIRWISE_LIMIT:
            return any(itertools.starmap(np.shares_memory, itertools.combinations(arrays, 2)))
        joined = ([arrays[position] for position in cluster] for cluster in clusters(list(map(self.span, arrays))))
        return any(
            self.any_shared(each) if len(each) <= _PAIRWISE_LIMIT else _interleaved_share(each) for each in joined
        )

    def copy(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def placed(self, array: Any) -> Any:
        """Returns the array in this memory."""
        return array

    def fetch(self, array: Any) -> NDArray[Any]:
        """Returns the array in host memory."""
        return np.asarray(array)

    def last_of(self, array: Any) -> int:
        """The last element of a vector of integers."""
        return int(array[-1])


def _interleaved_share(arrays: Sequence[NDArray[Any]]) -> bool:
    """Whether interleaved arrays, such as a matrix's columns, share a byte. Each marks its elements in a bitmap."""
    starts, stops = zip(*map(byte_bounds, arrays), strict=True)
    origin = min(starts)
    offsets = [array.ctypes.data - origin for array in arrays]
    unit = math.gcd(*offsets, *(n for array in arrays for n in (array.itemsize, *array.strides)))
    taken = np.zeros((max(stops) - origin) // unit, bool)
    for array, offset in zip(arrays, offsets, strict=True):
        shape, strides = (*array.shape, array.itemsize // unit), (*(n // unit for n in array.strides), 1)
        own = np.ndarray(shape, bool, taken, offset // unit, strides)
        if own.any():
            return True
        own[...] = True
    return False


HOST = Memory()
