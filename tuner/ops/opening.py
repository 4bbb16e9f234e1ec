"""Replaces the lengths of a call on arrays by `Dim`s, so that calls of many shapes share a kernel."""

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from tuner.backends.ir.sizes.symbols import MAX_LENGTH, Dim, Symbolic
from tuner.backends.runtime.runner import Given

Kinds = tuple[tuple[str, Any, Any], ...]
"""Each operand's name, with its shape and dtype, or with its repr and itself if it is a Python number."""

TYPICAL = 256
"""The typical length of an operand's last two open axes."""
_SHORT = 4
"""A last axis up to this long, such as RGB, stays fixed. So does a setting."""
_LARGE_BYTES = 16 << 20
"""Larger operands outgrow the caches, so they get a kernel of their own."""


@dataclass(frozen=True)
class Open:
    """A setting that is a length, or a tuple of them."""

    value: Any
    typical: int = TYPICAL
    axis: int | None = None  # of the first operand; `typical` is for when that axis is `TYPICAL` long


class Fixed(NamedTuple):
    """The lengths that an operator's kernels are specialised on."""

    operands: tuple[str, ...] = ()  # all of their lengths
    below: int = 2  # any shorter length; 0 and 1 decide what is empty and what broadcasts
    typical: int = TYPICAL  # the length that the last two open axes are expected to have


def closed(settings: Any) -> Any:
    """The settings, with each `Open` replaced by its value."""
    if type(settings) is tuple:
        return tuple(map(closed, settings))
    return settings.value if isinstance(settings, Open) else settings


def has_sizes(settings: Any) -> bool:
    plain = closed(settings)
    return any(map(has_sizes, plain)) if type(plain) is tuple else isinstance(plain, Symbolic)


def opened(kinds: Kinds, settings: tuple[Hashable, ...], fixed: Fixed) -> tuple[Kinds, tuple[Hashable, ...], Given]:
    """The operands and the settings with open lengths, and the values of the `Dim`s that only the settings have."""
    arrays = [(name, shape, dtype) for name, shape, dtype in kinds if not isinstance(shape, str)]
    is_large = any(math.prod(shape) * dtype.itemsize >= _LARGE_BYTES for _, shape, dtype in arrays)
    dims: dict[tuple[int, int], Dim] = {}  # axes that broadcast against each other share one
    shapes = {}
    for name, shape, _ in sorted(arrays, key=lambda each: -len(each[1])):
        axes = [
            (axis, n)
            for axis, n in enumerate(shape, -len(shape))
            if name not in fixed.operands and n >= max(fixed.below, (_SHORT + 1) * (axis == -1))
        ]
        for number, key in enumerate(reversed(axes)):
            if key not in dims:
                typical = (
                    8 if number > 1 else TYPICAL**2 * 2 if len(axes) == 1 and len(arrays[0][1]) == 1 else fixed.typical
                )
                grows = 128 if is_large and number == len(axes) - 1 else 1
                dims[key] = _dim(len(dims), fixed.below, typical * grows)
        shapes[name] = tuple(dims[key] if key in axes else key[1] for key in enumerate(shape, -len(shape)))
    free: list[tuple[Dim, int]] = []

    def setting(value: Any, typical: int | None = None) -> Any:
        if isinstance(value, Open):
            along = None if value.axis is None else shapes[arrays[0][0]][value.axis]
            return setting(
                value.value,
                value.typical * along.typicals[0] // TYPICAL if isinstance(along, Dim) else value.typical,
            )
        if type(value) is tuple:
            return tuple(setting(each, typical) for each in value)
        if typical is None or not _SHORT < value <= MAX_LENGTH:
            return value
        free.append((_dim(len(dims) + len(free), _SHORT + 1, typical), value))
        return free[-1][0]

    open_settings = setting(settings)
    return tuple((name, shapes.get(name, shape), dtype) for name, shape, dtype in kinds), open_settings, tuple(free)


@lru_cache(maxsize=256)
def _dim(number: int, least: int, typical: int) -> Dim:
    return Dim(f"n{number}", least, typical=max(typical, least))
