"""One call of a jitted function, as a program over its inputs alone."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from numbers import Number
from typing import Any

import numpy as np

from tuner.api.structures import is_input, is_result, mapped
from tuner.errors import ArgumentTypeError
from tuner.frontends.model import ModelFunction
from tuner.graph.tensor import Tensor

_ARRAY = np.empty(0)
_CONSTANTS = (type(None), Number, str, bytes, range, slice, type, Enum, np.dtype, tuple, list, dict)


class FlatCall:
    """A callable that takes a tensor for each of `inputs`, and returns the function's one array or a tuple of them."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.inputs: list[Any] = []
        self.input_names: list[str] = []
        self.calls_model = isinstance(function, ModelFunction)
        self.layout: Any = None  # set by tracing: the results' structure, with an empty array for each tensor
        self.firsts: list[int] = []  # set by tracing: for each result, the first one that is the same array
        self._function, own = function, inspect.signature(function, follow_wrapped=False)
        try:
            bound = own.bind(*range(len(arguments)), **dict.fromkeys(named)).arguments
        except TypeError as error:
            raise ArgumentTypeError(f"the arguments do not fit a function of {own}: {error}") from None
        names = {position: name for name, position in bound.items() if isinstance(position, int)}
        self._given = [mapped(x, is_input, self._add, names.get(n, f"input {n}")) for n, x in enumerate(arguments)]
        self._named = {name: mapped(x, is_input, self._add, name) for name, x in named.items()}

    def _add(self, value: object, path: str) -> object:
        self.inputs.append(value)
        self.input_names.append(path)
        return _ARRAY

    def __call__(self, *tensors: Tensor) -> Any:
        remaining, results = iter(tensors), list[Any]()
        given, named = mapped((self._given, self._named), lambda x: x is _ARRAY, lambda *_: next(remaining))
        returned = self._function(*given, **named)

        def add(value: object, path: str) -> object:
            if not is_result(value):
                raise ArgumentTypeError(f"{path} is {value!r:.60}; return a tensor, or tuples, lists and dicts of them")
            results.append(value)
            return _ARRAY

        self.layout = mapped(returned, lambda x: is_result(x) or not isinstance(x, _CONSTANTS), add, "the result")
        if not (results or any(tensor.storage.writes for tensor in tensors)):
            raise ArgumentTypeError(f"the function returned {returned!r:.60}; return a tensor, or several")
        seen: dict[int, int] = {}
        self.firsts = [
            n if self.calls_model or _is_scalar(x) else seen.setdefault(id(x), n) for n, x in enumerate(results)
        ]
        return results[0] if self.layout is _ARRAY else tuple(results)


def _is_scalar(result: Any) -> bool:
    """A scalar comes back as an array of no axes, which can be written to, so each needs its own."""
    return result.is_scalar if isinstance(result, Tensor) else isinstance(result, np.generic)
