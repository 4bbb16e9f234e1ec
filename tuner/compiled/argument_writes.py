"""A call of a program that writes to its arguments. It computes their new values as results, and copies those back."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Backend
from tuner.backends.runtime.memory import is_on_device
from tuner.compiled.arguments import check_array, checked_out
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.spec import Spec, as_any_array
from tuner.passes.program import Program


def call_and_write(
    compute: Callable[..., Any], program: Program, backend: Backend, arrays: Sequence[Any], out: Any
) -> Any:
    """`compute` gives all the program's results. Nothing is written unless it succeeds."""
    assert program.writes
    places, count, returns, in_c_order = program.writes
    written = dict(places)  # an argument that is returned twice has two places
    outs = [] if out is None else list(out) if isinstance(out, tuple | list) and returns == "tuple" else [out]
    if out is not None and len(outs) != count:
        raise ArgumentTypeError(f"out must hold {count} arrays, one for each result")
    if len(arrays) != len(program.arguments):
        compute(*arrays)  # which says so
    viewed = [as_any_array(x, name) for x, name in zip(arrays, program.names, strict=True)]
    for position in written:
        _require_writeable(arrays[position], viewed[position], program.names[position])
    if strided := [program.names[n] for n in in_c_order if not viewed[n].flags.c_contiguous]:
        raise ArgumentError(f"the program reshapes {strided[0]} and writes to it; pass an array in C order")
    memory = backend.memory([*viewed, *outs], False)
    targets = [checked_out(x, spec, memory) for x, (_, spec) in zip(outs, program.results, strict=False)]
    for position in written:
        others = [*zip(viewed, program.names, strict=True), *((x, "out") for x in targets)]
        del others[position]
        if shared := next((name for x, name in others if memory.any_shared([viewed[position], x])), None):
            raise overlap_error(program.names[position], shared)
    results = list(compute(*arrays))
    for target, result in zip(targets, results, strict=False):  # an open length is known only now
        check_array(target, Spec(result.shape, target.dtype), "out")
    with memory:
        for position, target in [*((n, viewed[argument]) for argument, n in written.items()), *enumerate(targets)]:
            memory.copy(target, memory.placed(results[position]) if is_on_device(target) else results[position])
    for argument, position in places:
        results[position] = arrays[argument]
    returned = outs or results[:count]
    return tuple(returned) if returns == "tuple" else returned[0] if returned else None


def overlap_error(written: str, other: str) -> ArgumentError:
    return ArgumentError(f"the program writes to {written}, which overlaps {other}; pass a copy")


def _require_writeable(given: Any, array: Any, name: str) -> None:
    if is_on_device(given):
        return
    if not hasattr(given, "__dlpack_device__"):
        raise ArgumentTypeError(f"the program writes to {name}, which is a {type(given).__name__}; pass an array")
    if not array.flags.writeable or any(
        n > 1 and not step for n, step in zip(np.shape(array), array.strides, strict=True)
    ):
        raise ArgumentError(f"the program writes to {name}, which is read-only; pass a copy")
