"""Runs an operator on arrays at once, or adds it to the graph that is being traced."""

from collections.abc import Callable, Hashable, Mapping
from functools import lru_cache
from typing import Any, TypeAlias

from tuner.backends.device import Array
from tuner.backends.targets import backend_for, resolve
from tuner.compiled import Compiled
from tuner.database.location import Location, locate
from tuner.database.lookup import Choice, Lookup, recorded_keys
from tuner.graph.program import trace
from tuner.graph.spec import Spec, as_array
from tuner.graph.tensor import Tensor
from tuner.kernel import Kernel
from tuner.templates.families import schedule_for

Operand: TypeAlias = Tensor | Array


def as_operand(value: object, name: str) -> Operand:
    return value if isinstance(value, Tensor) else as_array(value, name)


def dispatch(build: Callable[..., Tensor], operands: Mapping[str, Operand], *settings: Hashable) -> Any:
    """`build` takes the operands as tensors, then the settings."""
    for operand in operands.values():
        if isinstance(operand, Tensor):
            return build(*(operand.graph.tensor(value, name) for name, value in operands.items()), *settings)
    specs = tuple([(name, array.shape, array.dtype) for name, array in operands.items()])
    return _compiled(build, specs, settings, *environment())(*operands.values())


def environment() -> tuple[tuple[str, int], Location, frozenset[str]]:
    """The default target and threads, the default database, and the workloads that it has records of."""
    where, location = resolve(None, None), locate(None)
    return where, location, recorded_keys(location, backend_for(*where).device)


@lru_cache(maxsize=64)
def _compiled(
    build: Callable[..., Tensor],
    specs: tuple[tuple[str, Any, Any], ...],
    settings: tuple[Hashable, ...],
    where: tuple[str, int],
    location: Location,
    keys: frozenset[str],
) -> Compiled:
    """A shape without a record gets a general kernel, whose code other shapes have usually built already."""
    device, kernels = backend_for(*where).device, []
    names = [name for name, _, _ in specs]
    program = trace(lambda *tensors: build(*tensors, *settings), [Spec(*spec[1:]) for spec in specs], names)
    for step in program.steps:
        choice = Choice("default")
        if keys and step.workload.key in keys:
            with Lookup(location) as lookup:
                choice = lookup.choose(schedule_for(step.workload, device), exact=True)
        kernels.append(Kernel(step.workload, where, choice, general=choice.origin == "default"))
    return Compiled(program, kernels, device)
