"""Checks that a container or an array still holds what it held."""

import mmap
import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import is_
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.memory import is_on_device
from tuner.errors import TunerError
from tuner.graph.spec import as_array, image_mode

Check = Callable[[], bool]


def is_same(a: object, b: object) -> bool:
    """Whether `a` and `b` are one object, or equal numbers or strings of the same type."""
    is_plain = type(a) is type(b) and type(a) in (int, float, complex, str, bytes)
    return a is b or (is_plain and a == b and (bool(a) or repr(a) == repr(b)))  # 0.0 equals -0.0


def same_items(items: Iterable[Any]) -> Check:
    """Checks that the items have not changed. `items` must be iterable more than once."""
    before = tuple(items)

    def check() -> bool:
        now = tuple(items)
        return len(now) == len(before) and (all(map(is_, now, before)) or all(map(is_same, now, before)))

    return check


def same_answer(ask: Callable[[], object]) -> Check:
    before = ask()
    return lambda: ask() == before


def same_layout(array: Array) -> Check:
    return same_answer(lambda: (array.shape, array.strides, array.dtype))


def same_contents(array: Array) -> Check:
    """Compares bytes with a copy, unless the array and all its bases are read-only. It ignores the layout."""
    if _is_frozen(array):
        return lambda: _is_frozen(array)
    # View the elements in memory order, with each broadcast element only once.
    key: Any = [slice(None, None if stride else 1, -1 if stride < 0 else 1) for stride in array.strides]
    dense = np.asarray(array)[*key, ...]
    dense = dense.transpose(np.argsort(dense.strides)[::-1])
    before = dense.tobytes()
    if not dense.flags.c_contiguous:
        return lambda: dense.tobytes() == before
    memory = dense.reshape(-1).view(np.uint8).data
    return lambda: before.startswith(memory)  # one memcmp, with no copy


def _is_frozen(owner: Any) -> bool:
    while isinstance(owner, np.ndarray | memoryview):
        if isinstance(owner, memoryview):
            owner = owner.obj
        elif owner.flags.writeable:
            return False
        elif owner.base is None:
            return bool(owner.flags.owndata)
        else:
            owner = owner.base
    return isinstance(owner, bytes) or (isinstance(owner, mmap.mmap) and memoryview(owner).readonly)


def same_foreign_array(value: Any) -> Check:
    """Checks another library's array. It is converted again for each check, since its memory may move."""

    def read() -> tuple[object, Array]:
        try:
            held = value.get() if is_on_device(value) else value.detach() if hasattr(value, "detach") else value
            array = as_array(held, "it")
        except TunerError:
            return _state(value), np.empty(0, np.uint8)
        palette = value.getpalette() if (mode := image_mode(value)) else None
        return (array.shape, array.dtype, mode, palette), np.ascontiguousarray(array).reshape(-1).view(np.uint8)

    if _is_frozen(value):
        return lambda: True
    layout, memory = read()
    before = memory.tobytes()
    return lambda: (now := read())[0] == layout and before.startswith(now[1].data)


def shares_memory(value: Any, array: Any) -> bool:
    """Whether any library's array overlaps a NumPy array. Only host memory can."""
    try:
        held = as_array(value.detach() if hasattr(value, "detach") else value, "it")
    except TunerError:
        return False
    return isinstance(array, np.ndarray) and np.shares_memory(held, array)


def _state(value: Any) -> object:
    """A snapshot of a value that cannot be read as a numeric array, such as a table with a column of text."""
    if hasattr(value, "_version"):  # PyTorch counts the writes to a tensor, whatever its dtype and its device
        return value._version
    with suppress(pickle.PicklingError, AttributeError, TypeError):
        return pickle.dumps(value)
    return None
