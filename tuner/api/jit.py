"""`jit`: compiles a function when it is called."""

import functools
import itertools
import warnings
from collections.abc import Callable
from typing import Any

from tuner.compiled import Compiled
from tuner.compiler import compile
from tuner.errors import ArgumentTypeError, not_one_of
from tuner.graph.spec import Spec, as_any_array, is_python_number
from tuner.graph.tensor import Tensor

JIT_CACHE_SIZE = 64
_WARNS_AT_COMPILATION = 9


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """Compiles a function for each new set of shapes and dtypes, and keeps the latest 64.

    Use it bare, or with the options of `compile`.

    >>> import numpy as np, tuner
    >>> @tuner.jit(threads=1)
    ... def double(x):
    ...     return tuner.ops.resize(x, scales=[2])
    >>> double(np.array([1, 2]))
    array([1, 1, 2, 2])
    """
    unknown = options.keys() - (compile.__kwdefaults__ or {}).keys()
    if unknown:
        raise not_one_of("the option", min(unknown), compile.__kwdefaults__ or {})
    if function is None:
        return functools.partial(jit, **options)

    compilations = itertools.count(1)

    @functools.lru_cache(JIT_CACHE_SIZE)
    def compiled(*inputs: Any) -> Compiled:
        if next(compilations) == _WARNS_AT_COMPILATION:
            warnings.warn(
                f"{getattr(function, '__name__', 'a jitted function')} keeps recompiling: it has now been called with "
                f"{_WARNS_AT_COMPILATION} sets of shapes and dtypes. To compile once for all sizes, give tuner.compile "
                "open dimensions, as in tuner.Spec((None, None, 3), 'uint8')",
                stacklevel=3,
            )
        return compile(function, *(Spec(*each) if isinstance(each, tuple) else each() for each in inputs), **options)

    @functools.wraps(function)
    def call(*arrays: Any, out: Any = None, **named: Any) -> Any:
        if named:
            raise ArgumentTypeError(f"{min(named)} was passed by name; pass a jitted function's inputs by position")
        if any(isinstance(array, Tensor) for array in arrays):
            return function(*arrays)
        held = [as_any_array(array, f"input {position}") for position, array in enumerate(arrays)]
        kinds: list[Any] = [
            type(x) if is_python_number(x) else (a.shape, a.dtype) for x, a in zip(arrays, held, strict=True)
        ]
        return compiled(*kinds)(*held, out=out)

    return call
