"""Traces a function into a Program: the workloads to run, in order."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.errors import ArgumentError, ArgumentTypeError, TunerError
from tuner.graph.arguments import require_one_of
from tuner.graph.nodes import Nodes
from tuner.graph.spec import NUMBERS, Spec, as_array, image_mode, is_python_number, number_as, spec_of
from tuner.graph.tensor import Deferred, Graph, Held, Tensor, stand_in_length
from tuner.passes.casts import flood_fill
from tuner.passes.fusion import Step, fuse
from tuner.passes.layouts import channels_last
from tuner.passes.streaming import stream_resizes
from tuner.templates.operators.views import Transpose
from tuner.templates.operators.workload import OPEN, Input, Shape, Workload

_CASTS = ("flood_fill", "none")
_STAND_IN_COUNT = 1008

tracing: ContextVar[Graph | None] = ContextVar("tracing", default=None)
"""The graph that is being traced, for the operators that take no tensor."""


@dataclass(frozen=True)
class Program:
    """Values are numbered. The arguments come first."""

    arguments: tuple[Spec, ...]
    names: tuple[str, ...]  # of the arguments, for messages
    constants: Mapping[int, Array]
    steps: tuple[Step, ...]
    results: tuple[tuple[int, Spec], ...]
    returns_tuple: bool
    narrowed: tuple[tuple[int, np.dtype[Any]], ...]  # integer arguments, and dtypes that they must fit in
    pinned: Mapping[int, Array]  # arguments that shapes were taken from, so that they must keep these values
    rest: "Rest | None"
    refused_modes: Mapping[int, frozenset[str]] = field(default_factory=dict)  # of Pillow images, by argument

    def check_images(self, given: Sequence[object]) -> None:
        """Pillow resizes an image according to its mode, and that was chosen while tracing."""
        for position, refused in self.refused_modes.items():
            if mode := min(refused.intersection(image_mode(given[position]).split(",")), default=""):
                raise ArgumentTypeError(
                    f"{self.names[position]} is an image of mode {mode}, which like='pillow' resizes in another way "
                    "than the input that was compiled for; compile with such an image, or use tuner.jit"
                )

    def check_values(self, value_of: Callable[[int], Array]) -> None:
        """Checks what tracing assumed of the arguments' values. `value_of` fetches one by its position."""
        for position, dtype in self.narrowed:
            number_as(int(value_of(position)), dtype, self.names[position])
        for position, value in self.pinned.items():
            if not np.array_equal(value_of(position), value, equal_nan=True):
                raise ArgumentError(
                    f"{self.names[position]} sets a shape, and was {value.tolist()!r:.60} when the model was "
                    "compiled; pass that again, or compile for the new value"
                )

    def workloads(self) -> list[Workload]:
        """Those of the steps, then those of the rest at its stand-in length."""
        example = self.rest and self.rest.example()
        return [step.workload for step in self.steps] + (example.workloads() if example else [])


@dataclass(frozen=True)
class Rest:
    """The part of a program that waits for lengths: those of open inputs, or the count of an argwhere."""

    calls: Mapping[int, Deferred]  # these and the next three are by their numbers in the traced graph
    constants: Mapping[int, Array]
    inputs: Mapping[int, Spec]
    outputs: tuple[int, ...]
    reads: tuple[int, ...]  # the program's values that are its inputs
    writes: tuple[int, ...]
    names: tuple[str, ...]
    casts: str
    stand_in: int  # the length for open axes at which its kernels are tuned and shown

    def shapes(self, length: Callable[[int], int]) -> tuple[Shape, ...]:
        """Of the inputs. `length` gives an open axis its length, from how many come before it in its tensor."""
        return tuple(
            tuple(length(spec.shape[:axis].count(None)) if n is None else n for axis, n in enumerate(spec.shape))
            for spec in self.inputs.values()
        )

    def shapes_of(self, arrays: Sequence[Array]) -> tuple[Shape, ...]:
        """Of the tensors that these arrays store."""
        pairs = zip(arrays, self.inputs.values(), strict=True)
        return tuple(array.shape if spec.dtype in NUMBERS else array.shape[:-1] for array, spec in pairs)

    def example(self) -> Program | None:
        """With the stand-in length, unless its inputs must differ in length."""
        try:
            return self.program(self.shapes(lambda _: self.stand_in))
        except TunerError:
            return None

    def program(self, shapes: Sequence[Shape]) -> Program:
        def replay(*tensors: Tensor) -> list[Tensor]:
            graph = tensors[0].graph
            values = dict(zip(self.inputs, tensors, strict=True))
            values |= {number: graph.adopt(array) for number, array in self.constants.items()}
            for number, call in self.calls.items():
                given = [
                    Tensor(graph, values[x.number].number, *x[1:]) if isinstance(x, Held) else x for x in call.given
                ]
                values[number] = graph.apply(call.label, call.build, *given)
            return [values[number] for number in self.outputs]

        specs = [Spec(shape, spec.dtype) for shape, spec in zip(shapes, self.inputs.values(), strict=True)]
        return trace(replay, specs, self.names, self.casts)


def argument_names(function: object, count: int) -> tuple[str, ...]:
    """What messages call the inputs. Checks that the function takes so many."""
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
    casts: str = _CASTS[0],
    *,
    folds: bool = True,
    pins: bool = False,
) -> Program:
    """`inputs` are specs, arrays or Python numbers. With `pins`, the function may use the values of those arrays."""
    require_one_of(casts, "casts", _CASTS)
    graph, specs = Graph(folds), [spec_of(value, name) for value, name in zip(inputs, names, strict=True)]
    arguments = [graph.input(spec) for spec in specs]
    for tensor, value in zip(arguments, inputs, strict=True):
        tensor.was_number = is_python_number(value)
        tensor.is_scalar &= tensor.was_number or isinstance(value, np.generic | Spec)
        tensor.storage.is_argument = True
        tensor.image = tensor.number, image_mode(value)
        if tensor.was_number:
            graph.number_examples[tensor.number] = np.asarray(value)
        if pins and not isinstance(value, Spec) and tensor.dtype in NUMBERS:
            graph.examples[tensor.number] = as_array(value, names[tensor.number]).astype(tensor.dtype, copy=False)
    returned = _call(graph, function, arguments)
    returns_tuple, results = isinstance(returned, tuple | list), list[Tensor]()
    for value in returned if returns_tuple else [returned]:
        if not isinstance(value, Tensor | np.ndarray | np.generic):
            raise ArgumentTypeError(f"the program returned {value!r:.60}; return a tensor or a tuple of tensors")
        result = graph.tensor(value, "the result")
        if result.is_open and (result.number < len(specs) or any(result.number == x.number for x in results)):
            result = graph.apply("copy", _itself, result)
        results.append(result)
    if not results:
        raise ArgumentTypeError("the program returned no tensor; return one, or a tuple of them")

    traced = graph.nodes
    live = traced.sources(x.number for x in results)
    for number, value in enumerate(inputs):
        if type(value) is bool and number not in live:
            raise ArgumentTypeError(
                f"{names[number]} is a run-time input that no result depends on, and a test such as `is True` cannot "
                "see its value; use tuner.jit or functools.partial for a flag"
            )
    calls = {n: op for n in live if isinstance(op := traced[n].op, Deferred)}
    held = {x.number: x for call in calls.values() for x in call.given if isinstance(x, Held) and x.number not in calls}
    carried = [number for number in held if number not in traced.constants]
    now = [x.number for x in results if x.number not in calls]
    nodes, numbers = flood_fill(traced, now + carried) if casts == "flood_fill" else (traced, now + carried)
    nodes, numbers = stream_resizes(nodes, numbers)
    own, reads = _own_arrays(nodes, numbers[: len(now)]), numbers[len(now) :]
    steps = channels_last(fuse(nodes, own + reads), {*own, *reads})

    later = [x.number for x in results if x.number in calls]
    writes, rest = range(len(nodes), len(nodes) + len(later)), None
    if calls:
        most = 1 << 21 if any(None in spec.shape for spec in specs) else _STAND_IN_COUNT
        rest = Rest(
            calls=calls,
            constants={number: traced.constants[number] for number in held if number in traced.constants},
            inputs={n: Tensor(graph, *held[n]).spec for n in carried},
            outputs=tuple(later),
            reads=tuple(reads),
            writes=tuple(writes),
            names=tuple(names[number] if number < len(names) else "a result" for number in carried),
            casts=casts,
            stand_in=stand_in_length([traced[n].shape for n in carried if OPEN in traced[n].shape], 1 << 21, most),
        )
    needed, firsts, seconds = {*reads, *(n for step in steps for n in step.reads)}, iter(own), iter(writes)
    return Program(
        arguments=tuple(specs),
        names=tuple(names),
        constants={number: array for number, array in nodes.constants.items() if number in needed},
        steps=steps,
        results=tuple((next(seconds if x.number in calls else firsts), x.spec) for x in results),
        returns_tuple=returns_tuple,
        narrowed=tuple(graph.narrowed),
        pinned=graph.pinned,
        rest=rest,
        refused_modes=graph.refused_modes,
    )


def _call(graph: Graph, function: Callable[..., Any], arguments: Sequence[Tensor]) -> Any:
    outer = tracing.set(graph)
    try:
        return function(*arguments)
    except TypeError as error:
        if (
            isinstance(error, TunerError)
            or "NoneType" not in str(error)
            or all(OPEN not in n.shape for n in graph.nodes)
        ):
            raise
        raise ArgumentTypeError(
            f"{error}: the length of an open axis, or of the result of argwhere, is None while tracing"
        ) from error
    finally:
        tracing.reset(outer)


def _itself(x: Tensor) -> Tensor:
    return x


def _own_arrays(nodes: Nodes, results: Sequence[int]) -> list[int]:
    """Every result is an array of its own, which some kernel has written."""
    own: list[int] = []
    for number in results:
        node = nodes[number]
        if isinstance(node.op, Input) or number in own:
            nodes.append(
                node._replace(op=Transpose(tuple(range(len(node.shape)))), operands=(number,), label="", note="")
            )
            number = len(nodes) - 1
        own.append(number)
    return own
