"""Runs an operator on arrays at once, or adds it to the graph that is being traced."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.targets import Target, backend_for, resolve
from tuner.compiled.compiled import Compiled
from tuner.compiled.kernel import Kernel
from tuner.compiled.linking import with_packed_weights
from tuner.database.caches import program_caches
from tuner.database.choosing.lookup import Choice, Lookup, recorded_keys
from tuner.database.location import Location, locate
from tuner.graph.operations.arithmetic import ufunc
from tuner.graph.spec import Spec, as_array, is_python_number, nested
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import trace
from tuner.passes.lowering import lower_with
from tuner.templates.registry import schedule_for

Operand: TypeAlias = Tensor | Array


def as_operand(value: object, name: str) -> Operand:
    """Converts a value to a tensor or an array. A list that holds tensors is stacked, as NumPy would stack arrays."""
    if isinstance(value, list | tuple) and (tensors := nested(value, Tensor)):
        value = tensors[0].graph.tensor(value, name)
    return value if isinstance(value, Tensor) else as_array(value, name)


def as_operand_or_number(value: object, name: str) -> Any:
    return value if is_python_number(value) else as_operand(value, name)


def dispatch(label: str, build: Callable[..., Tensor], operands: Mapping[str, Any], *settings: Hashable) -> Any:
    """`build` takes the operands, as tensors or Python numbers, and then the settings."""
    tensors = [x for x in operands.values() if isinstance(x, Tensor)]
    if tensors:
        graph = tensors[0].graph
        given = (graph.operand(value, name) for name, value in operands.items())
        return graph.apply(label, build, *given, *settings)
    # A number is keyed by its repr, which tells 1 from 1.0 and 0.0 from -0.0.
    kinds = tuple(
        [(name, x.shape, x.dtype) if isinstance(x, np.ndarray) else (name, repr(x), x) for name, x in operands.items()]
    )
    arrays = [x for x in operands.values() if isinstance(x, np.ndarray)]
    return _compiled(label, build, kinds, settings, *environment())(*arrays)


def elementwise(name: str, *given: object) -> Any:
    """Applies one of the functions in `templates/operators/ufuncs.py`."""
    convert = as_operand if all(map(is_python_number, given)) else as_operand_or_number
    return dispatch(name, _ufunc, {side: convert(x, side) for side, x in zip("xy", given, strict=False)}, name)


def _ufunc(*given: Any) -> Any:
    return ufunc(given[-1], *given[:-1])


def environment() -> tuple[Target, Location, frozenset[str]]:
    """The default target and threads, the default database, and the workloads that it has records of."""
    where, location = resolve(None, None), locate(None)
    return where, location, recorded_keys(location, backend_for(where).device)


@lru_cache(maxsize=64)
def _compiled(
    label: str,
    build: Callable[..., Tensor],
    kinds: tuple[tuple[str, Any, Any], ...],
    settings: tuple[Hashable, ...],
    where: Target,
    location: Location,
    keys: frozenset[str],
) -> Compiled:
    """A shape without a record gets a general kernel, whose code other shapes have usually built already."""
    specs = {name: Spec(shape, dtype) for name, shape, dtype in kinds if not isinstance(shape, str)}

    def call(*tensors: Tensor) -> Any:
        operands = {name: number for name, _, number in kinds} | dict(zip(specs, tensors, strict=True))
        return dispatch(label, build, operands, *settings)

    # Folding would leave the work of an operator such as `arange` to NumPy.
    graph, device = trace(call, list(specs.values()), list(specs), folds=False), backend_for(where).device
    program, kernels = lower_with(graph, device, {"casts": "none"}), []
    for step in program.steps:
        choice = Choice("default")
        if keys and step.workload.key in keys:
            with Lookup(location) as lookup:
                choice = lookup.choose(schedule_for(step.workload, device), exact=True)
        is_general = (
            choice.origin == "default" and not choice.wrong
        )  # a general kernel's default could be a wrong config
        kernels.append(Kernel(step.workload, where, choice, general=is_general))
    return Compiled(with_packed_weights(program, kernels), kernels, where)


program_caches.add(_compiled)
