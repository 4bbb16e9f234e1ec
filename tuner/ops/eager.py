"""Runs an operator on arrays at once, or adds it to the graph that is being traced."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tuner.backends.ir.sizes.symbols import Symbolic
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.device import Array
from tuner.backends.targets import Target, backend_for, resolve
from tuner.compiled.compiled import Compiled
from tuner.compiled.kernel import Kernel
from tuner.compiled.linking import with_packed_weights
from tuner.database.caches import program_caches
from tuner.database.choosing.lookup import Choice, Lookup, Recorded, recorded_keys
from tuner.database.location import Location, locate
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations.arithmetic import ufunc
from tuner.graph.spec import Spec, as_array, is_python_number, nested
from tuner.graph.tensor import Tensor, Tracer
from tuner.graph.tracing import trace, tracing
from tuner.ops.opening import Fixed, Kinds, closed, has_sizes, opened
from tuner.ops.repeats import Ran, ran
from tuner.passes.lowering import lower_with
from tuner.passes.program import Program
from tuner.templates.operators.workload import Workload
from tuner.templates.registry import schedule_for
from tuner.templates.variants import Wish

Operand: TypeAlias = Tensor | Array
_NOTHING_FIXED = Fixed()


class _Call(NamedTuple):
    """An operator, with all that its program depends on."""

    label: str
    build: Callable[..., Any]
    kinds: Kinds
    settings: tuple[Hashable, ...]
    where: Target
    free: tuple[Any, ...] = ()  # the `Dim`s that only the settings have


def as_operand(value: object, name: str) -> Operand:
    """Converts a value to a tensor or an array. A list that holds tensors is stacked, as NumPy would stack arrays."""
    if isinstance(value, list | tuple | Symbolic) and (traced := nested(value, Tensor | Symbolic)):
        graph = next((x.graph for x in traced if isinstance(x, Tensor)), tracing.get())
        value = graph.tensor(value, name) if graph else value
    return value if isinstance(value, Tensor) else as_array(value, name)


def as_operand_or_number(value: object, name: str) -> Any:
    return value if is_python_number(value) else as_operand(value, name)


def dispatch(
    label: str,
    build: Callable[..., Any],
    operands: Mapping[str, Any],
    *settings: Hashable,
    fixed: Fixed = _NOTHING_FIXED,
) -> Any:
    """`build` takes the operands, as tensors or Python numbers, and then the settings.

    On arrays, it is compiled with open lengths, but for those that are `fixed`. An `Open` setting is one of them.
    """
    graph: Tracer | None
    if tensors := [x for x in operands.values() if isinstance(x, Tensor)]:
        graph = tensors[0].graph
        given = (graph.operand(value, name) for name, value in operands.items())
        return graph.apply(label, build, *given, *closed(settings))
    if (graph := tracing.get()) and has_sizes(settings):  # the result depends on the call, though the operands do not
        return dispatch(label, build, {name: graph.operand(x, name) for name, x in operands.items()}, *settings)
    # A number is keyed by its repr, which tells 1 from 1.0 and 0.0 from -0.0.
    kinds = tuple(
        [(name, x.shape, x.dtype) if isinstance(x, np.ndarray) else (name, repr(x), x) for name, x in operands.items()]
    )
    arrays = [x for x in operands.values() if isinstance(x, np.ndarray)]
    if not graph:
        result = (program := _compiled(label, build, kinds, settings, fixed, *environment()))(*arrays)
        if (programs := ran.get()) is not None:
            programs.append(Ran(program, arrays, result))
        return result
    with tracing_user(None):
        return _compiled(label, build, kinds, settings, fixed, *environment())(*arrays)


def elementwise(name: str, *given: object) -> Any:
    """Applies one of the functions in `templates/operators/ufuncs.py`."""
    convert = as_operand if all(map(is_python_number, given)) else as_operand_or_number
    result = dispatch(name, _ufunc, {side: convert(x, side) for side, x in zip("xy", given, strict=False)}, name)
    if isinstance(result, Tensor) and not any(isinstance(x, Tensor) for x in given):
        result.was_number = False  # of a fixed length, the result would be an array
    return result


def _ufunc(*given: Any) -> Any:
    return ufunc(given[-1], *given[:-1])


def environment() -> tuple[Target, Location, Recorded]:
    """The default target and threads, the default database, and the workloads that it has records of."""
    where, location = resolve(None, None), locate(None)
    return where, location, recorded_keys(location, backend_for(where).device)


@lru_cache(maxsize=64)
def _compiled(
    label: str,
    build: Callable[..., Any],
    kinds: Kinds,
    settings: tuple[Hashable, ...],
    fixed: Fixed,
    where: Target,
    location: Location,
    recorded: Recorded,
) -> Callable[..., Any]:
    """A shape with a record gets its own kernel. Others share one with open lengths, if the operator allows that."""
    shapes, device = [shape for _, shape, _ in kinds if not isinstance(shape, str)], backend_for(where).device
    exact, program = _Call(label, build, kinds, closed(settings), where), None
    if not recorded.elements.isdisjoint(map(math.prod, shapes)):
        program = _lowered(exact)
    if program is None or recorded.keys.isdisjoint(each.key for each in _typical_workloads(program)):
        open_kinds, open_settings, free = opened(kinds, settings, fixed)
        shared = _with_open_lengths(_Call(label, build, open_kinds, open_settings, where, tuple(dict(free))))
        if shared and (bound := shared._bound_to(shapes, free)):
            return bound
    # Tracing with the lengths themselves also gives the plainest message for a mistake.
    program, kernels = program or _lowered(exact), []
    with Lookup(location) as lookup:
        for step, workload in zip(program.steps, _typical_workloads(program), strict=True):
            choice = Choice("default")
            if workload.key in recorded.keys:
                choice = lookup.choose(schedule_for(workload, device), exact=True)
            kernels.append(Kernel(step.workload, where, choice, [Wish(program.typical[0].lengths, choice.config)]))
    return Compiled(with_packed_weights(program, kernels), kernels, where)


def _typical_workloads(program: Program) -> list[Workload]:
    """Even on arrays of fixed shapes, a kernel's lengths may depend on the data."""
    return [step.workload.at(program.typical[0].lengths) for step in program.steps]


@lru_cache(maxsize=256)
def _with_open_lengths(call: _Call) -> Compiled | None:
    try:
        program = _lowered(call)
    except (ArgumentError, ArgumentTypeError):
        return None
    wishes, lazy = [Wish(program.typical[0].lengths)], not program.flows  # a backend repeats only built kernels
    kernels = [Kernel(step.workload, call.where, Choice("default"), wishes, lazy) for step in program.steps]
    return Compiled(with_packed_weights(program, kernels), kernels, call.where)


def _lowered(call: _Call) -> Program:
    specs = {name: Spec(shape, dtype) for name, shape, dtype in call.kinds if not isinstance(shape, str)}

    def function(*tensors: Tensor) -> Any:
        operands = {name: number for name, _, number in call.kinds} | dict(zip(specs, tensors, strict=True))
        return dispatch(call.label, call.build, operands, *call.settings)

    # Folding would leave the work of an operator such as `arange` to NumPy.
    graph = trace(function, list(specs.values()), list(specs), folds=False, free=call.free)
    return lower_with(graph, backend_for(call.where).device, {"casts": "none"})


program_caches.add(_compiled)
