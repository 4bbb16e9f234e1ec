"""What a tensor answers when it is asked for its values, or for its type."""

from __future__ import annotations

from typing import Any

import numpy as np

from tuner.backends.ir.sizes.user_code import calling_user
from tuner.backends.runtime.device import Array
from tuner.errors import ArgumentTypeError
from tuner.graph.ndarray.refusals import NoValuesError
from tuner.graph.ndarray.stored import Stored
from tuner.graph.spec import NUMBERS


class Conversions(Stored):
    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """In a user's function, `isinstance` also sees the type that the value would have without tracing."""
        if not calling_user():
            return type(self)
        if not self.is_scalar:
            return np.ndarray
        return type(self.dtype.type(0).item()) if self.was_number else self.dtype.type

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        graph, own = (+self).origin
        needed = graph.arguments_of(own)
        if needed is None or self.dtype not in NUMBERS or not graph.examples.keys() >= needed:
            self.graph.root.array_uses += 1
            raise NoValuesError
        graph.pinned |= {number: graph.examples[number].copy() for number in sorted(needed - graph.pinned.keys())}
        return np.array(graph.nodes.value(own, graph.pinned), dtype)

    def __float__(self) -> float:
        return float(self.__array__())

    def __int__(self) -> int:
        return int(self.__array__())

    def __bool__(self) -> bool:
        if (known := self.constant) is None:
            raise ArgumentTypeError("a traced tensor has no values to branch on; use ops.where or ops.cond")
        return bool(known)
