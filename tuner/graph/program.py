"""Traces a function into a Program: the workloads to run, in order."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tuner.backends.device import Array
from tuner.errors import ArgumentTypeError, not_one_of
from tuner.graph.fusion import Step, fuse
from tuner.graph.spec import Spec, is_python_number, spec_of
from tuner.graph.tensor import Graph, Tensor
from tuner.templates.injective.views import Transpose
from tuner.templates.workload import Input

_CASTS = ("flood_fill", "none")


@dataclass(frozen=True)
class Program:
    """Values are numbered. The arguments come first."""

    arguments: tuple[Spec, ...]
    names: tuple[str, ...]  # of the arguments, for messages
    constants: Mapping[int, Array]
    steps: tuple[Step, ...]
    results: tuple[tuple[int, np.dtype[Any]], ...]
    returns_tuple: bool
    narrowed: tuple[tuple[int, np.dtype[Any]], ...]  # integer arguments, and dtypes that they must fit in


def argument_names(function: object, count: int) -> tuple[str, ...]:
    """What messages call the inputs. Checks that the function takes so many."""
    if not callable(function):
        raise ArgumentTypeError(f"program must be a function over tuner.ops, not {function!r:.60}")
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise ArgumentTypeError(f"{count} inputs were given for a program of {signature}: {error}") from None
    named = {position: name for name, position in bound.items() if isinstance(position, int)}
    return tuple(named.get(position, f"input {position}") for position in range(count))


def trace(
    function: Callable[..., Any], inputs: Sequence[object], names: Sequence[str], casts: str = _CASTS[0]
) -> Program:
    """`inputs` are specs, arrays or Python numbers."""
    if casts not in _CASTS:
        raise not_one_of("casts", casts, _CASTS)
    graph = Graph(cancels_casts=casts != "none")
    specs = [spec_of(value, name) for value, name in zip(inputs, names, strict=True)]
    arguments = [graph.input(spec) for spec in specs]
    for tensor, value in zip(arguments, inputs, strict=True):
        tensor.was_number = is_python_number(value)
    returned = function(*arguments)
    returns_tuple = isinstance(returned, tuple | list)
    results: list[Tensor] = []
    for value in returned if returns_tuple else [returned]:
        if not isinstance(value, Tensor | np.ndarray | np.generic):
            raise ArgumentTypeError(f"the program returned {value!r:.60}; return a tensor or a tuple of tensors")
        result = graph.tensor(value, "the result")
        node = graph.nodes[result.number]
        # Every result is an array of its own, which some kernel has written.
        if isinstance(node.op, Input) or any(result.number == other.number for other in results):
            result = graph.add(Transpose(tuple(range(len(node.shape)))), [result], result.shape, result.dtype)
        results.append(result)
    steps = fuse(graph.nodes, [result.number for result in results])
    read = {number for step in steps for number in step.reads}
    return Program(
        arguments=tuple(specs),
        names=tuple(names),
        constants={number: array for number, array in graph.constants.items() if number in read},
        steps=steps,
        results=tuple((result.number, result.dtype) for result in results),
        returns_tuple=returns_tuple,
        narrowed=tuple(graph.narrowed),
    )
