"""Loops and branches. Each body is traced into a graph of its own, which a `Control` node holds."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.sizes.functions import either, is_at_least, is_equal, substituted
from tuner.backends.ir.sizes.lengths import estimate
from tuner.backends.ir.sizes.symbols import Dim, Size, dims_of, greatest, least
from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.backends.runtime.plan import Found, Repeat, Shape
from tuner.errors import ArgumentError, ArgumentTypeError, TunerError, first_cause
from tuner.graph.graph import Graph, Value
from tuner.graph.lengths import as_length, elements_of
from tuner.graph.operations import views
from tuner.graph.operations.arguments import require_numbers
from tuner.graph.spec import Spec, is_python_number
from tuner.graph.tensor import Tensor, Tracer
from tuner.graph.tracing import tracing
from tuner.templates.operators.workload import Operator

Function = Callable[..., Sequence[Any]]

_ENDLESS = (1 << 63) - 1
_ROOM_BYTES = 16 << 20
"""A loop that may stop early gets this much room for its rows at a time."""
_MOST_ROWS = 1024


@dataclass(frozen=True)
class Control(Operator):
    """A loop, or without `repeat` a branch. Its operands and results are those of a `Nested` step."""

    bodies: tuple[Graph, ...]
    repeat: Repeat | None
    specs: tuple[Spec, ...]  # of its results
    found: tuple[Found, ...]
    dims: tuple[Dim, ...]  # the open lengths that it needs from outside

    is_control = True


@dataclass(frozen=True)
class Result(Operator):
    """One result of its operand, a `Control`."""

    position: int

    is_control = True


class RankError(ArgumentError):
    """The branches give results of different ranks."""

    def __init__(self, message: str, first_is_lower: bool = False) -> None:
        super().__init__(message)
        self.first_is_lower = first_is_lower


class _Body(NamedTuple):
    graph: Tracer
    arguments: list[Tensor]
    results: list[Tensor]


def _traced(outer: Tracer, function: Function, specs: Sequence[Spec], sibling: Graph | None = None) -> _Body:
    """The function takes a tensor for each spec. The body's first captures are those of its `sibling`."""
    graph = Tracer(outer.nodes.folds, outer)
    graph.label, arguments = outer.label, list(map(graph.input, specs))
    _capture_like(graph, sibling)
    outer.inner = graph
    try:
        results = _call_in(graph, function, arguments)
    finally:
        outer.inner = None
    for x in (*arguments, *graph.captured.values(), *results):
        require_numbers(x.dtype, "a tensor in a loop or a branch")
    return _Body(graph, arguments, results)


def _call_in(graph: Tracer, function: Function, arguments: Sequence[Tensor]) -> list[Tensor]:
    outer = tracing.set(graph)
    try:
        with tracing_user(None):
            return [_result(graph, x) for x in function(*(+x for x in arguments))]
    finally:
        tracing.reset(outer)


def _result(graph: Tracer, value: Any) -> Tensor:
    result = +graph.tensor(value, "a result")
    result.was_number |= is_python_number(value)
    return result


def _like(number: Tensor, other: Tensor) -> Tensor:
    """What was a Python number, in the dtype of a float tensor that takes its place."""
    return (
        number.astype(other.dtype) if number.was_number and not other.was_number and other.dtype.kind == "f" else number
    )


def _passed(body: Graph) -> dict[int, Value]:
    """The captures that are arguments of the body, and not constants."""
    return {number: x for number, x in body.captured.items() if x.number not in body.nodes.fixed}


def _capture_like(body: Graph, sibling: Graph | None) -> None:
    """The two bodies of a branch take the same arguments, in the same order."""
    for number, x in _passed(sibling).items() if sibling else ():
        body.capture(number, x.dtype)


def _added(
    bodies: Sequence[_Body],
    repeat: Repeat | None,
    operands: Sequence[Tensor],
    specs: Sequence[Spec],
    found: Iterable[Found],
    outside: set[Dim],
) -> list[Tensor]:
    """Adds the node and its results. `outside` are the lengths that are known before it runs."""
    graph, sizes = bodies[0].graph.parent, [repeat.most] if repeat else []
    assert isinstance(graph, Tracer)
    for body in bodies:
        body.graph.results = [x.held for x in body.results]
        sizes += [*body.graph.checks, *(size for node in body.graph.nodes for size in node.sizes())]
    op = Control(
        tuple(body.graph for body in bodies),
        repeat,
        tuple(specs),
        tuple(found),
        tuple(d for d in dims_of(sizes) if d in outside),
    )
    numbers = [*(x.number for x in operands), *_passed(bodies[0].graph)]
    control = Tensor(graph, graph.nodes.add(op, numbers, (), "bool"), np.dtype(bool))
    return [graph.add(Result(position), [control], spec.shape, spec.dtype) for position, spec in enumerate(specs)]


def _hoist(body: Tracer, margins: Iterable[Size], outside: set[Dim], runs: Size) -> None:
    """Moves the checks that need no length from inside a body to its parent, so that the backend can run it alone."""
    assert body.parent
    for margin in [each for each in margins if each in body.checks and outside.issuperset(dims_of([each]))]:
        _, message, _, is_index = body.checks.pop(margin)
        body.parent.require(either(runs, margin, 0), message.__str__, is_index)
        if margin in body.size_limits:
            body.parent.size_limits.add(either(runs, margin, 0))


def _are_equal(graph: Graph, a: Size, b: Size) -> bool:
    return a == b or graph.is_checked(is_equal(a, b) - 1)


def truth_of(x: Tensor, name: str) -> Any:
    """A tensor of one element as 0 or 1: a size if it is known while tracing, and else a tensor."""
    if x.ndim:
        x.graph.require(is_equal(x.size, 1) - 1, lambda: f"{name} has shape {x.shape}; pass one element")
    return elements_of(x.reshape(()).astype(bool), name)[0]


def branch(condition: Tensor, then: Function, otherwise: Function) -> list[Tensor]:
    """The results of one of two functions. The other does not run, and so cannot fail."""
    graph, truth = condition.graph, truth_of(condition, "the condition")
    if isinstance(truth, int):
        return _call_in(graph, then if truth else otherwise, [])
    outside, bodies = set(graph.origins), _both_branches(graph, (then, otherwise))
    if len(bodies[0].results) != len(bodies[1].results):
        raise ArgumentError(f"the branches return {len(bodies[0].results)} and {len(bodies[1].results)} results")
    specs, found = [], []
    for body, other in (bodies, bodies[::-1]):
        body.results[:] = map(_like, body.results, other.results)
    for position, (a, b) in enumerate(zip(bodies[0].results, bodies[1].results, strict=True)):
        if a.dtype != b.dtype or a.ndim != b.ndim:
            message = f"the branches return {a.spec} and {b.spec}; give them one dtype and one number of axes"
            raise ArgumentTypeError(message) if a.dtype != b.dtype else RankError(message, a.ndim < b.ndim)
        shape: list[Size] = []
        for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=True)):
            if outside.issuperset(dims_of([m, n])) and (_are_equal(graph, m, n) or not isinstance(truth, Value)):
                shape.append(m if isinstance(truth, Value) else either(truth, m, n))
            else:
                shape.append(length := graph.new_count("length", "of a branch's result", greatest(m, n)))
                found.append(Found(length, position, axis))
        specs.append(Spec(shape, a.dtype))
    for body in bodies:
        _hoist(body.graph, body.graph.size_limits, outside, 1)
    return _added(bodies, None, [condition.reshape(()).astype(bool)], specs, found, outside)


def _both_branches(graph: Tracer, functions: Sequence[Function]) -> list[_Body]:
    """A branch whose shapes do not fit is an error only in a call that takes it."""
    outside, attempts = set(graph.origins), list[Any]()
    for function in functions:
        try:
            sibling = next((each.graph for each in attempts if isinstance(each, _Body)), None)
            attempts.append(_traced(graph, function, [], sibling))
        except TunerError as error:
            is_misfit = isinstance(cause := first_cause(error), ArgumentError) and not isinstance(cause, RankError)
            if not is_misfit or (attempts and not isinstance(attempts[0], _Body)):
                raise
            attempts.append(error)
    *earlier, working = (each for each in attempts if isinstance(each, _Body))
    for body in earlier:
        _capture_like(body.graph, working.graph)
    inside = dict.fromkeys(graph.origins.keys() - outside, 0)

    def failing(error: TunerError) -> _Body:
        body = _traced(graph, list, [], working.graph)
        body.graph.check(-1, f"the call takes a branch that cannot run: {error}")
        for x in working.results:
            zero = body.graph.tensor(np.zeros((), x.dtype))
            body.results.append(views.broadcast_to(zero, tuple(greatest(substituted(n, inside), 0) for n in x.shape)))
        return body

    return [each if isinstance(each, _Body) else failing(each) for each in attempts]


def repeated(
    step: Function,
    states: Sequence[Tensor],
    scanned: Sequence[Tensor],
    most: Size,
    tests: bool = False,
    has_room: bool = True,
) -> list[Tensor]:
    """A loop as `Repeat` describes it. A state may change its lengths, but not its rank or its dtype.

    With `has_room`, each stack has `most` rows, and those that a loop which stops early leaves unwritten hold anything.
    """
    graph = (*states, *scanned)[0].graph
    outside, (body, found) = set(graph.origins), _settled(step, states, scanned)
    specs, rows = [x.spec for x in body.arguments[: len(states)]], body.results[len(states) :]
    height: Size = most
    if rows and not has_room:
        height = count = graph.new_count("iterations", "of a loop", least(most, 16))
        found.append(Found(count, len(specs), 0))
    for position, x in enumerate(rows, len(specs)):
        shape = list(x.shape)
        for axis, n in enumerate(shape):
            if not outside.issuperset(dims_of([n])):
                shape[axis] = length = graph.new_count("length", "of a loop's result", n)
                found.append(Found(length, position, axis + 1))
        specs.append(Spec([height, *shape], x.dtype))
    _hoist(body.graph, body.graph.checks, outside, is_at_least(most, 1))
    repeat = Repeat(len(states), len(scanned), most, tests)
    return _added([body], repeat, [*states, *scanned], specs, found, outside)


def _settled(step: Function, states: Sequence[Tensor], scanned: Sequence[Tensor]) -> tuple[_Body, list[Found]]:
    """Traces the body until each length of a state is either kept by it, or is a `Dim` of its own."""
    graph, shapes = (*states, *scanned)[0].graph, [list(x.shape) for x in states]
    found: dict[tuple[int, int], Dim] = {}
    while True:
        specs = [Spec(shape, x.dtype) for shape, x in zip(shapes, states, strict=True)]
        body, before = _traced(graph, step, specs + [Spec(x.shape[1:], x.dtype) for x in scanned]), len(found)
        if len(body.results) < len(states):
            raise ArgumentError(f"the body returns {len(body.results)} results, fewer than its {len(states)} states")
        for position, (x, spec) in enumerate(zip(body.results, specs, strict=False)):
            if x.dtype != spec.dtype or x.ndim != len(spec.shape):
                raise ArgumentError(
                    f"the body turns a state of {spec} into {x.spec}; keep its dtype and its number of axes"
                )
            for axis, (m, n) in enumerate(zip(spec.shape, x.shape, strict=True)):
                if (position, axis) not in found and not _are_equal(body.graph, m, n):
                    found[position, axis] = shapes[position][axis] = graph.new_count("length", "of a loop's state", n)
        if len(found) == before:
            break
    for position, (x, shape) in enumerate(zip(body.results, shapes, strict=False)):
        kept = (x.shape[axis] if (position, axis) in found else n for axis, n in enumerate(shape))
        body.results[position] = x.with_shape(tuple(kept))
    return body, [Found(dim, *place) for place, dim in found.items()]


def _typed(step: Function, before: Sequence[Tensor], states: Sequence[Tensor], rows: Sequence[Spec]) -> list[Tensor]:
    """A state that starts as a Python float gets the dtype that the body gives it."""
    given = [*before, *states]
    if not any(numbers := [x.was_number and x.dtype.kind == "f" for x in given]):
        return list(states)

    def with_numbers(*arguments: Tensor) -> Sequence[Any]:
        for x, was_number in zip(arguments, numbers, strict=False):
            x.was_number = was_number
        return step(*arguments)

    results = _traced(states[0].graph, with_numbers, [*(x.spec for x in given), *rows]).results
    typed = [_like(x, result) if x.dtype.kind == "f" else x for x, result in zip(states, results, strict=False)]
    return [*typed, *states[len(typed) :]]


def loop(
    step: Function,
    trips: Tensor | None,
    going: Tensor | None,
    states: Sequence[Tensor],
    graph: Tracer,
) -> list[Tensor]:
    """ONNX's Loop. It returns the last states, and then the stacked rows.

    `step` takes the iteration's number and the states. It returns whether to go on, the next states, and rows.
    With `trips` and without `going`, what it says of going on is ignored.
    """
    count, zero = len(states), graph.tensor(np.int64(0))
    states = _typed(lambda *given: step(*given)[1:], [zero], states, [])
    limit = None if trips is None else elements_of(trips.reshape(()), "the trip count")[0]

    def counted(number: Tensor, *given: Tensor) -> list[Any]:
        if not (returned := step(number, *given)):
            raise ArgumentError("the body returns nothing; return whether to go on, and then the next states")
        goes_on, *results = returned
        return [
            number + 1,
            *results,
            number.graph.tensor(True if going is None and trips is not None else goes_on, "the condition"),
        ]

    outside, (probe, varying) = set(graph.origins), _settled(counted, [zero, *states], [])
    *rows, goes_on = probe.results[1 + count :]
    starts, continues = (1 if going is None else truth_of(going, "the condition")), truth_of(goes_on, "the condition")
    if all(isinstance(each, int) and each for each in (starts, continues)):
        if limit is None:
            raise ArgumentError("the loop never ends; give it a trip count, or a condition that can become false")
        if rows or not isinstance(limit, Tensor):
            most = as_length(limit * (limit > 0), "the trip count") if isinstance(limit, Tensor) else greatest(limit, 0)
            return repeated(lambda *given: counted(*given)[:-1], [zero, *states], [], most)[1:]

    def tested(_: Tensor, number: Tensor, *given: Tensor) -> list[Any]:
        following, *results, goes_on = counted(number, *given)
        return [goes_on.reshape(()).astype(bool) & (following < end), following, *results]

    end = graph.tensor(np.int64(_ENDLESS) if limit is None else limit).astype(np.int64)
    first = [(graph.tensor(starts) != 0) & (end > 0), zero, *states]
    if not rows or varying or not outside.issuperset(dims_of(n for x in rows for n in x.shape)):
        return repeated(tested, first, [], _ENDLESS, tests=True, has_room=False)[2:]
    room = max(1, min(_MOST_ROWS, _ROOM_BYTES // max(1, sum(estimate(x.size) * x.dtype.itemsize for x in rows))))
    return _in_batches(tested, first, limit if isinstance(limit, int) else _ENDLESS, room)


def _in_batches(step: Function, states: Sequence[Tensor], limit: int, room: int) -> list[Tensor]:
    """A loop that may stop early, and has rows. The backend runs `room` iterations at a time, as often as needed."""
    count = len(states)

    def batch(*given: Tensor) -> list[Tensor]:
        return repeated(step, given, [], max(0, min(limit, room)), tests=True)

    if limit <= room:
        results = batch(*states)
        stacks = results[count:]
    else:
        results = repeated(batch, states, [], _ENDLESS, tests=True, has_room=False)
        stacks = [x.reshape(x.shape[0] * room, *x.shape[2:]) for x in results[count:]]
    iterations = as_length(results[1], "a loop's iterations", max(limit, 0) if limit <= room else None)
    return [*results[2:count], *(x[:iterations] for x in stacks)]


def scan(step: Function, states: Sequence[Tensor], scanned: Sequence[Tensor]) -> list[Tensor]:
    """A loop over the first axis of the scanned tensors, whose states keep their shapes."""
    if not scanned or not all(x.ndim for x in scanned):
        raise ArgumentError("there is no axis to scan; pass at least one tensor to scan, each with an axis")
    shapes: list[Shape] = [x.shape for x in scanned]
    states = _typed(step, [], states, [Spec(x.shape[1:], x.dtype) for x in scanned])
    length = scanned[0].graph.common_length(
        [shape[0] for shape in shapes], lambda: f"the scanned tensors have shapes {shapes}; give them one length"
    )

    def keeping(*given: Tensor) -> list[Any]:
        results = [given[0].graph.tensor(x, "a result") for x in step(*given)]
        for state, result in zip(given[: len(states)], results, strict=False):
            message = f"the body turns a state of {state.spec} into {result.spec}; keep its shape"
            for pair in zip(state.shape, result.shape, strict=False):
                state.graph.common_length(pair, message.__str__)
        return results

    return repeated(keeping, states, [x.with_shape((length, *x.shape[1:])) for x in scanned], length)
