"""Branches and loops that run inside the program."""

from collections.abc import Callable, Sequence
from typing import Any

from tuner.backends.ir.sizes.user_code import tracing_user
from tuner.errors import ArgumentTypeError
from tuner.graph import control
from tuner.graph.tensor import Tensor
from tuner.graph.tracing import tracing
from tuner.ops.counting import traced
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.opening import Fixed


def cond(condition: Any, then: Callable[..., Any], otherwise: Callable[..., Any], *operands: Any) -> Any:
    """ONNX's If: `then(*operands)` or `otherwise(*operands)`. Each returns a tensor, or a tuple of them.

    Only the chosen one runs. Their results must agree in dtype and in rank, but not in length.

    >>> cond(False, lambda x: x + 1, lambda x: x[:2] * 10, [1, 2, 3]).tolist()
    [10, 20]
    """

    def build(flag: Tensor, *given: Tensor) -> Any:
        bodies = _Body(then, given), _Body(otherwise, given)
        results = control.branch(flag, *bodies)
        return tuple(results) if any(body.returns_several for body in bodies) else results[0]

    return _dispatch("cond", build, [condition, *operands])


def scan(body: Callable[..., Any], states: Sequence[Any], xs: Sequence[Any], *operands: Any) -> Any:
    """ONNX's Scan, over the first axis of each of `xs`. It returns the last states, and then the stacked rows.

    `body(*states, *rows, *operands)` returns the next states, which keep their shapes, and then any rows.

    >>> [part.tolist() for part in scan(lambda total, x: (total * 2 + x, total), [0], [[1, 0, 1]])]
    [5, [0, 1, 2]]
    """
    first, second = len(_listed(states, "states")), len(states) + len(_listed(xs, "xs"))

    def build(*given: Tensor) -> Any:
        return tuple(control.scan(_Body(body, given[second:]), given[:first], given[first:second]))

    return _dispatch("scan", build, [*states, *xs, *operands])


def loop(
    body: Callable[..., Any], states: Sequence[Any], *operands: Any, trip_count: Any = None, condition: Any = True
) -> Any:
    """ONNX's Loop: at most `trip_count` iterations, while a condition holds. It returns the last states and the rows.

    `body(iteration, *states, *operands)` returns the next condition, the next states, and then any rows, which are
    stacked. A state may change its lengths, but not its rank or its dtype.

    >>> [part.tolist() for part in loop(lambda i, x: (x * 3 < 50, x * 3, x), [2])]
    [54, [2, 6, 18]]
    """
    count = len(_listed(states, "states"))

    def build(going: Tensor, *given: Tensor) -> Any:
        trips, given = (None, given) if trip_count is None else (given[-1], given[:-1])
        return tuple(control.loop(_Body(body, given[count:]), trips, going, given[:count], going.graph))

    return _dispatch("loop", build, [condition, *states, *operands, *([] if trip_count is None else [trip_count])])


class _Body:
    """A user's function, which is traced as theirs and not as a part of an operator."""

    def __init__(self, function: Callable[..., Any], operands: Sequence[Tensor]) -> None:
        if not callable(function):
            raise ArgumentTypeError(f"a body is {function!r:.60}; pass a function over tuner.ops")
        self._function, self._operands, self.returns_several = function, operands, False

    def __call__(self, *tensors: Tensor) -> Sequence[Any]:
        graph = tracing.get()
        assert graph
        outer, graph.label = graph.label, ""
        with tracing_user(graph):
            returned = self._function(*tensors, *(+x for x in self._operands))
        graph.label, self.returns_several = outer, isinstance(returned, tuple | list)
        return returned if self.returns_several else [returned]


def _listed(values: Sequence[Any], name: str) -> Sequence[Any]:
    if not isinstance(values, list | tuple):
        raise ArgumentTypeError(f"{name} is a {type(values).__name__}; pass a list of tensors, such as [x]")
    return values


def _dispatch(name: str, build: Callable[..., Any], given: Sequence[Any]) -> Any:
    """On arrays each call is traced anew, since `build` is new, and so sees what its bodies capture at that time."""
    operands = {f"operand {n}": traced(as_operand(x, f"operand {n}")) for n, x in enumerate(given)}

    def build_with_numbers(*tensors: Tensor) -> Any:
        own = [+x for x in tensors]
        for x, value in zip(own, given, strict=True):
            x.was_number |= type(value) is float  # it takes the dtype of what it meets
        return build(*own)

    return dispatch(name, build_with_numbers, operands, fixed=Fixed(tuple(operands)))
