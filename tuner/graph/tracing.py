"""Traces a function into a Graph. No device is known yet."""

import inspect
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Literal, cast

import numpy as np

from tuner.backends.ir.sizes.symbols import Dim, Symbolic, dims_of
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.dims import Dims, with_dims
from tuner.graph.graph import ArgumentWrites, Graph
from tuner.graph.ndarray.ufunc_hook import LOST_WRITE
from tuner.graph.spec import NUMBERS, Spec, as_array, image_mode, is_python_number, spec_of
from tuner.graph.tensor import Tensor, Tracer

tracing: ContextVar[Tracer | None] = ContextVar("tracing", default=None)
"""The graph that is being traced, for the operators that take no tensor."""


Pins = Literal["nothing", "settings", "lengths"]
"""Settings are such as axes and scales. With "lengths", shapes and the conditions of branches are pinned as well."""


def argument_names(function: object, count: int) -> tuple[str, ...]:
    """The inputs' names for messages. It also checks that the function takes `count` inputs."""
    if not callable(function):
        raise ArgumentTypeError(f"program must be a function over tuner.ops or a model, not {function!r:.60}")
    if hasattr(function, "input_names"):
        return tuple(function.input_names)
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*range(count)).arguments
    except TypeError as error:
        raise ArgumentTypeError(f"{count} inputs were given for a program of {signature}: {error}") from None
    named = {position: name for name, position in bound.items() if isinstance(position, int)}
    return tuple(named.get(position, f"input {position}") for position in range(count))


def trace(
    function: Callable[..., Any],
    inputs: Sequence[object],
    names: Sequence[str],
    *,
    folds: bool = True,
    pins: Pins = "nothing",
    dims: Dims = None,
    free: Sequence[Dim] = (),
    graph: Tracer | None = None,
) -> Graph:
    """`inputs` are specs, arrays or Python numbers. `pins` says what may be taken from the values of those arrays.

    `free` are open lengths that no input has, and that the caller of the program will supply. The nodes go into
    `graph`, or else into a new one.
    """
    graph, inputs = graph or Tracer(folds), with_dims(inputs, names, dims)
    graph.origins, graph.pins_lengths = dict.fromkeys(free, ""), pins == "lengths"
    arguments = [_argument(graph, value, name, pins != "nothing") for value, name in zip(inputs, names, strict=True)]
    returned = _call(graph, function, arguments)
    if graph.lost_writes:
        raise ArgumentError(LOST_WRITE)
    results = _results(graph, returned, arguments)
    graph.results = [result.held for result in results]

    live = graph.nodes.sources(result.number for result in results)
    used = dims_of(
        [*graph.checks, *(size for number in (*graph.arguments, *live) for size in graph.nodes[number].sizes())]
    )
    if unbound := [dim for dim in used if dim not in graph.origins]:
        raise ArgumentError(
            f"the Dim {unbound[0].name!r} is not the length of any axis of an input, or the input's has another min, "
            "max, typical or entry in dims; put it in a Spec, and read it from that tensor's shape"
        )
    for number, value in enumerate(inputs):
        if type(value) is bool and number not in live:
            raise ArgumentTypeError(
                f"{names[number]} is a run-time input that no result depends on, and a test such as `is True` cannot "
                "see its value; use tuner.jit or functools.partial for a flag"
            )
    return graph


def _results(graph: Tracer, returned: Any, arguments: Sequence[Tensor]) -> list[Tensor]:
    """What the function returned, and then the arguments that it wrote to and did not return."""
    written = {position: x for position, x in enumerate(arguments) if x.storage.writes}
    graph.returns_tuple, results = isinstance(returned, tuple | list), list[Tensor]()
    for value in returned if graph.returns_tuple else [] if returned is None and written else [returned]:
        if not isinstance(value, Tensor | Symbolic | np.ndarray | np.generic):
            raise ArgumentTypeError(f"the program returned {value!r:.60}; return a tensor or a tuple of tensors")
        results.append(graph.tensor(value, "the result"))
    if not (results or written):
        raise ArgumentTypeError("the program returned no tensor; return one, or a tuple of them")
    if written:
        count, returns = len(results), "tuple" if graph.returns_tuple else "array" if results else "nothing"
        results += [x for x in written.values() if all(x is not each for each in results)]
        places = tuple((position, n) for position, x in written.items() for n, each in enumerate(results) if each is x)
        ordered = tuple(position for position, x in written.items() if x.storage.needs_c_order)
        graph.writes, graph.returns_tuple = ArgumentWrites(places, count, cast(Any, returns), ordered), True
    return results


def _argument(graph: Tracer, value: object, name: str, pins: bool) -> Tensor:
    tensor = graph.input(spec := spec_of(value, name))
    graph.arguments[tensor.number] = name, spec
    for axis, length in enumerate(spec.shape):
        if isinstance(length, Dim):
            graph.origins.setdefault(length, f" (axis {axis} of {name})")
    tensor.was_number = is_python_number(value)
    tensor.is_scalar &= tensor.was_number or isinstance(value, np.generic | Spec)
    tensor.image = tensor.number, image_mode(value)
    if tensor.was_number:
        graph.number_examples[tensor.number] = np.asarray(value)
    if pins and not isinstance(value, Spec) and tensor.dtype in NUMBERS:
        graph.examples[tensor.number] = as_array(value, name).astype(tensor.dtype, copy=False)
    return tensor


def _call(graph: Tracer, function: Callable[..., Any], arguments: Sequence[Tensor]) -> Any:
    outer = tracing.set(graph)
    try:
        with tracing_user(graph):
            return function(*arguments)
    finally:
        tracing.reset(outer)
