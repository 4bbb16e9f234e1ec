"""The arrays among a jitted function's arguments and results, and the Python values around them."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from enum import Enum
from numbers import Number
from pathlib import PurePath
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np

from tuner.backends.runtime.memory import is_on_device
from tuner.errors import ArgumentTypeError
from tuner.graph.spec import MAX_RANK, Spec
from tuner.graph.tensor import Tensor

_PLAIN = frozenset((type(None), bool, int, str))
_BY_VALUE = (int, str, bytes, range, PurePath, np.dtype, MethodType, BuiltinMethodType)
_NUMBERS = (int, float, complex, np.number, np.bool_)
_PROTOCOLS = ("__array__", "__array_interface__", "__array_struct__", "__dlpack_device__", "__cuda_array_interface__")


def holds_array(value: object) -> bool:
    """Whether the value offers an array protocol or a buffer. A class or a module only defines those names."""
    if isinstance(value, type | bytes):
        return False
    own = getattr(value, "__dict__", ())
    if is_on_device(value) or any(hasattr(type(value), name) or name in own for name in _PROTOCOLS):
        return True
    try:
        memoryview(value).release()  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def is_input(value: object) -> bool:
    """Whether an argument is one input of the compiled program. Any other is passed to the function unchanged."""
    if type(value) is np.ndarray or type(value) is float:
        return True
    if type(value) in _PLAIN or isinstance(value, tuple | dict | str | Enum):
        return False
    if isinstance(value, list | deque):
        return _shape_of_numbers(value) is not None
    return isinstance(value, float | complex | Spec) or holds_array(value)


def is_result(value: object) -> bool:
    return isinstance(value, Tensor | np.ndarray | np.generic)


def _shape_of_numbers(value: Any, depth: int = MAX_RANK) -> tuple[int, ...] | None:
    """The shape of a list of numbers, or of equally long nested lists of them. None for anything else."""
    kinds = set(map(type, value))
    if all(issubclass(kind, _NUMBERS) and not issubclass(kind, Enum) for kind in kinds):
        return (len(value),)
    if not (depth and kinds <= {list, tuple}):
        return None
    first, *others = {_shape_of_numbers(part, depth - 1) for part in value}
    return None if others or first is None else (len(value), *first)


def signature(value: Any, inputs: list[Any]) -> object:
    """A cache key, equal for arguments that differ only in their inputs. The inputs are appended to `inputs`."""
    if type(value) in _PLAIN:
        return type(value), value
    if is_input(value):
        inputs.append(value)
        return None
    if isinstance(value, tuple | list | deque):
        return type(value), *[signature(part, inputs) for part in value]
    if isinstance(value, dict):
        return type(value), *[(_key(name), signature(part, inputs)) for name, part in value.items()]
    return _key(value)


def _key(value: Any) -> object:
    """A key that tells 1 from True and 1.0. An object is keyed by its id, so it must live as long as the key."""
    if isinstance(value, _BY_VALUE):
        return type(value), value
    if isinstance(value, Number):
        return type(value), repr(value)
    if isinstance(value, slice):
        return slice, _key((value.start, value.stop, value.step))
    if isinstance(value, tuple | set | frozenset):
        return type(value), *map(_key, value)
    return id(value)


def mapped(value: Any, is_leaf: Callable[[Any], bool], change: Callable[[Any, str], Any], path: str = "") -> Any:
    """A copy of nested tuples, lists and dicts. `change` gets each leaf and its path, in `signature`'s order."""
    if is_leaf(value):
        return change(value, path)
    kind = type(value)
    if isinstance(value, tuple | list | deque):
        parts: Any = [mapped(part, is_leaf, change, f"{path}[{n}]") for n, part in enumerate(value)]
        if hasattr(kind, "_make"):
            return kind._make(parts)
    elif isinstance(value, dict):
        parts = {name: mapped(part, is_leaf, change, f"{path}[{name!r}]") for name, part in value.items()}
        if isinstance(value, defaultdict):
            return kind(value.default_factory, parts)
    else:
        return value
    if kind in (tuple, list, deque, dict, OrderedDict):
        return kind(parts)
    # A subclass's constructor may have any signature, so the base class fills the copy.
    base: Any = next(each for each in (tuple, list, deque, OrderedDict, dict) if isinstance(value, each))
    copy = base.__new__(kind, parts)
    if base is not tuple:
        base.__init__(copy, parts)
    if hasattr(value, "__dict__"):
        copy.__dict__ = copy if vars(value) is value else dict(vars(value))
    return copy


def targets(out: Any, layout: Any, path: str = "out") -> Iterator[Any]:
    """The part of `out` at each place where the layout of the results has an array."""
    if is_result(layout):
        yield out
    elif isinstance(layout, tuple | list | deque):
        if not (isinstance(out, tuple | list | deque) and len(out) == len(layout)):
            raise ArgumentTypeError(f"{path} must be a tuple of {len(layout)} arrays, one for each result")
        for n, (given, part) in enumerate(zip(out, layout, strict=True)):
            yield from targets(given, part, f"{path}[{n}]")
    elif isinstance(layout, dict):
        if not (isinstance(out, dict) and out.keys() == layout.keys()):
            raise ArgumentTypeError(f"{path} must be a dict with the keys {list(layout)}, as the result is")
        for name, part in layout.items():
            yield from targets(out[name], part, f"{path}[{name!r}]")
