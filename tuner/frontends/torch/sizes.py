"""PyTorch's symbolic sizes as ours."""

import math
from collections.abc import Mapping
from functools import reduce
from typing import Any

import torch

from tuner import ops
from tuner.backends.ir.sizes.functions import is_equal
from tuner.backends.ir.sizes.symbols import Dim, Size

_FUNCTIONS: dict[str, Any] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Pow": lambda base, exponent: math.prod([base] * exponent),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), lambda a, b: a // b),
    **dict.fromkeys(("Mod", "PythonMod"), lambda a, b: a % b),
    "Max": lambda *sizes: reduce(ops.maximum, sizes),
    "Min": lambda *sizes: reduce(ops.minimum, sizes),
    # A relation gives a margin, which is negative unless the relation holds.
    "Equality": lambda a, b: is_equal(a, b) - 1,
    "Unequality": lambda a, b: -is_equal(a, b),
    "LessThan": lambda a, b: b - a,
    "StrictLessThan": lambda a, b: b - a - 1,
    "GreaterThan": lambda a, b: a - b,
    "StrictGreaterThan": lambda a, b: a - b - 1,
}


def hint(size: Any) -> int | None:
    """A size's value in the example, without a guard on it. None if it depends on the data."""
    return size.node.hint if isinstance(size, torch.SymInt) else int(size)


def expression(size: Any) -> Any:
    """An integer, or a SymPy expression that is not one."""
    own = size.node.expr if isinstance(size, torch.SymInt) else size
    return int(own) if getattr(own, "is_Integer", True) else own


def length_of(size: Any, dims: dict[str, Dim], actual: int | None = None) -> Size:
    """The length of an input's axis. Each distinct expression is a `Dim`, which is kept in `dims`."""
    if isinstance(own := expression(size), int):
        return own
    return dims.setdefault(str(own), Dim(str(own), typical=hint(size) if actual is None else actual))


def size_of(own: Any, sizes: Mapping[str, Size]) -> Size:
    """An expression, from the sizes that others have, by their text. Raises KeyError if that cannot be done."""
    if isinstance(own, int) or own.is_Integer:
        return int(own)
    if str(own) in sizes:
        return sizes[str(own)]
    size: Size = _FUNCTIONS[type(own).__name__](*(size_of(each, sizes) for each in own.args))
    return size
