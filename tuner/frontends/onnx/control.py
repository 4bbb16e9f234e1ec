"""ONNX's If, Loop and Scan. See `operators.py` for the form of each."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tuner import ops
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Symbolic, dims_of
from tuner.errors import ModelError
from tuner.frontends.onnx.sequences import CarriedSequenceError, TensorSequence, flattened, rebuilt
from tuner.graph import control
from tuner.graph.operations.arguments import as_axis
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing


class Closure(NamedTuple):
    """An attribute that is a graph."""

    call: Callable[[Sequence[Any], Tensor | None], list[Any]]
    """Takes the graph's inputs, and in a loop the iteration's number."""
    inputs: int
    outputs: int


def _if(condition: Tensor, then_branch: Closure, else_branch: Closure) -> list[Any]:
    forms = list[list[Any]]()

    def flat(closure: Closure) -> list[Tensor]:
        forms.append(closure.call([], None))
        if len({tuple(map(_form, each)) for each in forms}) > 1:
            forms.pop()
            raise ModelError("its branches give sequences of different lengths, or an optional that may be empty")
        return flattened(forms[-1])

    try:
        results = control.branch(condition, lambda: flat(then_branch), lambda: flat(else_branch))
    except control.RankError as error:
        if not isinstance(truth := control.truth_of(condition, "the condition"), Symbolic) or not forms:
            raise
        return _assumed(condition, truth, error.first_is_lower, then_branch, else_branch)
    return rebuilt(forms[0], iter(results))


def _form(value: Any) -> object:
    return (len(value.own), value.follows) if isinstance(value, TensorSequence) else value is None


def _assumed(condition: Tensor, truth: Symbolic, first_is_lower: bool, then: Closure, otherwise: Closure) -> list[Any]:
    """A program has one rank for each value, so each call must take the same branch.

    That is the one for the typical lengths. Without those it is the lower rank: exporters write such an If for a
    `squeeze`, whose author expected a length of 1.
    """
    dims = dims_of([truth])
    is_first = (
        bool(Lengths({dim: dim.typicals[0] for dim in dims})[truth])
        if all(dim.typicals for dim in dims)
        else first_is_lower
    )
    message = (
        f"an If gives results of other ranks unless {truth} is {int(is_first)}; "
        "compile with dims that fix these lengths, or give them typical values"
    )
    condition.graph.require(truth - 1 if is_first else -truth, message.__str__)
    return (then if is_first else otherwise).call([], None)


def _loop(trips: Tensor | None = None, going: Tensor | None = None, *states: Any, body: Closure) -> list[Any]:
    """A sequence that the body only appends to becomes stacked rows. Any other is carried as one growing tensor."""
    markers = {n: object() for n, state in enumerate(states) if isinstance(state, TensorSequence)}
    while True:
        try:
            return _carrying(trips, going, states, body, markers)
        except CarriedSequenceError as error:
            if error.args[0] not in markers.values():
                raise
            markers = {n: marker for n, marker in markers.items() if marker is not error.args[0]}


def _carrying(
    trips: Tensor | None, going: Tensor | None, states: Sequence[Any], body: Closure, markers: dict[int, object]
) -> list[Any]:
    graph, appended = tracing.get(), dict[int, int]()
    assert graph
    if body.inputs != 2 + len(states) or body.outputs <= len(states) or any(state is None for state in states):
        raise ModelError(
            f"it carries {len(states)} values, and its body has {body.inputs} inputs and {body.outputs} outputs"
        )
    carried = [n for n in range(len(states)) if n not in markers]

    def as_tensor(value: Any) -> Any:
        return value.stacked() if isinstance(value, TensorSequence) else value

    def as_given(n: int, x: Tensor) -> Any:
        return TensorSequence((x,)) if isinstance(states[n], TensorSequence) else x

    def step(iteration: Tensor, *given: Tensor) -> list[Any]:
        inputs = {n: as_given(n, x) for n, x in zip(carried, given, strict=True)}
        inputs |= {n: TensorSequence((), marker) for n, marker in markers.items()}
        first = [iteration, iteration.graph.tensor(True)]
        goes_on, *results = body.call([*first, *(inputs[n] for n in sorted(inputs))], iteration)
        for n, marker in markers.items():
            if results[n].follows is not marker:
                raise CarriedSequenceError(marker)
            appended[n] = len(results[n].own)
        rows = [ops.concatenate(results[n].own) for n in markers if appended[n]]
        return [goes_on, *(as_tensor(results[n]) for n in carried), *rows, *results[len(states) :]]

    results = iter(control.loop(step, trips, going, [as_tensor(states[n]) for n in carried], graph))
    last = {n: as_given(n, next(results)) for n in carried}
    for n in markers:
        runs = [(x := next(results)).reshape(x.shape[0] * x.shape[1], *x.shape[2:])] if appended[n] else []
        last[n] = TensorSequence((*states[n].own, *runs), states[n].follows)
    return [*(last[n] for n in sorted(last)), *results]


def _scan(
    *given: Any,
    body: Closure,
    num_scan_inputs: int,
    opset: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Any]:
    if opset < 9:
        raise ModelError("it is the Scan of opset 8, over a batch; convert the model to a later opset")
    count, scanned = len(given) - num_scan_inputs, []
    for n, x in enumerate(given[count:]):
        axis = as_axis(scan_input_axes[n], x.ndim) if scan_input_axes else 0
        x = x.transpose(axis, *(each for each in range(x.ndim) if each != axis))
        scanned.append(x[::-1] if scan_input_directions and scan_input_directions[n] else x)

    def step(iteration: Tensor, *tensors: Tensor) -> list[Any]:
        return [iteration + 1, *body.call(tensors, iteration)]

    results = control.scan(step, [scanned[0].graph.tensor(np.int64(0)), *given[:count]], scanned)[1:]
    for n, x in enumerate(results[count:]):
        x = x[::-1] if scan_output_directions and scan_output_directions[n] else x
        axis = as_axis(scan_output_axes[n], x.ndim) if scan_output_axes else 0
        results[count + n] = x.transpose(*range(1, axis + 1), 0, *range(axis + 1, x.ndim))
    return results


CONTROL: dict[str, Any] = {"If": _if, "Loop": _loop, "Scan": _scan}
