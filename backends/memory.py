"""Where the arrays of one call live: in this machine's memory, or on a queue's device."""

import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tuner.backends.outputs import allocator
from tuner.backends.plan import Slot


def is_on_device(value: object) -> bool:
    """Whether it is a `pyopencl.array.Array`. That module is slow to import, and whoever has one has imported it."""
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)


class Memory:
    """The host's. A device's overrides these to take arrays of both kinds."""

    def empty(self, shape: tuple[int, ...], dtype: str) -> Any:
        return allocator(shape, dtype)()

    def fits(self, array: Any, slot: Slot) -> bool:
        """Whether kernels can use it as it is."""
        return slot.fits(array)

    def fitted(self, array: Any, slot: Slot) -> Any:
        """An array of the slot's shape and dtype, copied if its layout or its byte order is another."""
        # The native entry knows a dtype by its address, and an unpickled array has a copy of its own.
        return (array if slot.fits(array) else np.array(array, slot.dtype, order="C")).view(slot.dtype)

    def viewed(self, array: Any, shape: tuple[int, ...], dtype: np.dtype[Any] | str) -> Any:
        """Its bytes in order, as other elements."""
        return np.ascontiguousarray(array).reshape(-1).view(dtype).reshape(shape)

    def overlap(self, a: Any, b: Any) -> bool:
        """It may err towards yes."""
        return np.may_share_memory(a, b)

    def share(self, a: Any, b: Any) -> bool:
        """Whether they do overlap."""
        return np.shares_memory(a, b)

    def copy(self, target: Any, source: Any) -> None:
        np.copyto(target, source)

    def fetch(self, array: Any) -> NDArray[Any]:
        """On the host."""
        return np.asarray(array)


HOST = Memory()
