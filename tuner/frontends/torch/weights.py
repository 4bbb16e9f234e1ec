"""Notices when a weight that a program holds as a constant has changed.

A tensor's version counter misses writes through `.data`. So each weight's storage is marked as copy-on-write: PyTorch
removes the mark before it lets anything write there, and copies nothing, since no one shares it. A weight without its
mark may have changed, and a checksum decides.
"""

import warnings
import weakref
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from tuner.backends.runtime.device import Array
from tuner.frontends.torch.mapped import loaded_ranges
from tuner.frontends.torch.nodes import DTYPES, refusal
from tuner.graph.spec import as_array

_C: Any = torch._C
_marks = 0
"""How many marks have been made. One program's new mark would hide a change from another that has the same weight."""


def watched(weights: Sequence[torch.Tensor]) -> list[bool]:
    """Marks weights. False for one whose change could go unseen, as in memory that is shared or lent to NumPy."""
    ranges = cache(loaded_ranges)
    return [_watch(weight, ranges) for weight in weights]


def _watch(weight: torch.Tensor, ranges: Callable[[], list[range]]) -> bool:
    global _marks
    if not _is_plain(weight):
        return False
    if _C._is_cow_tensor(weight) or not weight.numel():
        return True
    if not (storage := weight.untyped_storage()).resizable():
        if _C._storage_Use_Count(storage._cdata) > 2:  # the weight, and `storage`
            return False
        if any(storage.data_ptr() in each for each in ranges()):
            _move_off_file(storage)
    _unmark_before_resizing()
    try:
        torch._lazy_clone(weight.detach())
    except RuntimeError:
        return False
    _marks += 1
    return True


def _move_off_file(storage: Any) -> None:
    """Only PyTorch's own memory can be marked. The mapping stays, in case a raw pointer still leads there."""
    storage._swap_data_ptr_(other := storage.clone())
    weakref.finalize(storage, id, other)


@cache
def _unmark_before_resizing() -> Any:
    """PyTorch's `resize_` replaces a storage's memory but leaves its mark, and then every write fails an assertion."""
    key, library = "ADInplaceOrView", torch.library.Library("aten", "IMPL")  # operators' own calls skip this key
    resize = torch.library.get_kernel("aten::resize_", key)

    def unmarking(keys: Any, x: torch.Tensor, *given: Any, **named: Any) -> Any:
        if _is_plain(x) and _C._has_storage(x) and _C._is_cow_tensor(x):
            x.data_ptr()  # counts as a write
        return resize.call_boxed(keys, x, *given, **named)

    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        library.impl("resize_", unmarking, key, with_keyset=True)
    return library


def _is_plain(x: torch.Tensor) -> bool:
    return type(x) in (torch.Tensor, torch.nn.Parameter) and not (refusal(x) or torch._is_functional_tensor(x))


def borrowed(weight: torch.Tensor) -> Array:
    """A view to read at once. PyTorch's own ways to lend memory count as a write, and would remove the mark."""
    if not (_is_plain(weight) and weight.numel()) or weight.is_neg() or weight.is_conj():
        return as_array(weight.detach().clone(), "a weight")
    dtype, address = DTYPES[weight.dtype], (weight.const_data_ptr(), True)
    strides = tuple(stride * dtype.itemsize for stride in weight.stride())
    interface = {"version": 3, "data": address, "typestr": dtype.str, "shape": tuple(weight.shape), "strides": strides}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=weight))


def _checksum(weight: torch.Tensor) -> object:
    array = borrowed(weight)
    return array.shape, array.dtype, zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _places(weights: Sequence[torch.Tensor]) -> list[object]:
    return [(_C._data_address(x), x.storage_offset(), x.shape, x.stride()) for x in weights]


class Snapshot:
    """Of weights that are watched."""

    def __init__(self, weights: Sequence[torch.Tensor]) -> None:
        self._checksums = list(map(_checksum, weights))
        self._places, self._marks = _places(weights), _marks

    def touched(self, weights: Sequence[torch.Tensor]) -> list[int]:
        """The positions of those that may have been written to."""
        places = _places(weights)
        if places == self._places and all(map(_C._is_cow_tensor, weights)):
            return []
        pairs = enumerate(zip(weights, self._places, strict=True))
        return [n for n, (x, old) in pairs if x.numel() and (places[n] != old or not _C._is_cow_tensor(x))]

    def holds(self, weights: Sequence[torch.Tensor], touched: Sequence[int]) -> bool:
        """Whether all have their old values, and are watched again."""
        doubted = touched if self._marks == _marks else range(len(weights))
        if not doubted:
            return True
        if any(_checksum(weights[n]) != self._checksums[n] for n in doubted):
            return False
        if not all(watched([weights[n] for n in doubted])):
            return False
        self._places, self._marks = _places(weights), _marks
        return True
