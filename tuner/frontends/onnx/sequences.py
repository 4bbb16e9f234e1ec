"""ONNX's sequences and optionals, which exist only while tracing. See `operators.py` for the form of each operator."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from tuner import ops
from tuner.errors import ArgumentError, ModelError
from tuner.graph.operations.arguments import as_axis, as_integers, as_size, as_sizes, fixed_lengths
from tuner.graph.tensor import Tensor, along
from tuner.graph.tracing import tracing


class CarriedSequenceError(Exception):
    """A loop's body does more than append to a sequence that it carries."""


@dataclass(frozen=True)
class TensorSequence:
    """Runs of elements. Each is a tensor whose first axis, which may be open, counts its elements."""

    own: tuple[Tensor, ...] = ()
    follows: object = None  # in a loop's body, stands for the elements from before this iteration

    @classmethod
    def of(cls, elements: Iterable[Tensor]) -> "TensorSequence":
        return cls(tuple(x[None] for x in elements))

    @property
    def runs(self) -> tuple[Tensor, ...]:
        if self.follows:
            raise CarriedSequenceError(self.follows)
        return self.own

    @property
    def is_counted(self) -> bool:
        return all(isinstance(run.shape[0], int) for run in self.runs)

    def elements(self) -> list[Tensor]:
        fixed_lengths(tuple(run.shape[0] for run in self.runs), "the length of a sequence")
        return [x for run in self.runs for x in run]

    def stacked(self) -> Tensor:
        if not self.runs:
            raise ArgumentError("the sequence is empty, so its elements have no shape")
        result: Tensor = ops.concatenate(self.runs)
        return result


def flattened(values: Iterable[Any]) -> list[Tensor]:
    """The tensors in these tensors, sequences and empty optionals."""
    return [
        x for each in values for x in (each.own if isinstance(each, TensorSequence) else [] if each is None else [each])
    ]


def rebuilt(like: Iterable[Any], tensors: Iterator[Tensor]) -> list[Any]:
    """The inverse of `flattened`."""
    return [
        TensorSequence(tuple(next(tensors) for _ in each.own), each.follows)
        if isinstance(each, TensorSequence)
        else None
        if each is None
        else next(tensors)
        for each in like
    ]


def _position(position: Tensor, count: int, spare: int = 0) -> int:
    (index,) = as_integers(position, "position")
    if not isinstance(index, int):
        raise ModelError("its position depends on the call, and so would the shapes in the sequence")
    if not -count <= index < count + spare:
        raise ArgumentError(f"position {index} is out of range for a sequence of {count}")
    return index + count * (index < 0)


def _at(sequence: TensorSequence, position: Tensor) -> Any:
    if not (sequence.is_counted and isinstance(as_integers(position, "position")[0], int)):
        return ops.take(sequence.stacked(), position.reshape(()), 0)
    index = _position(position, sum(map(len, sequence.runs)))
    starts = accumulate(map(len, sequence.runs), initial=0)
    return next(
        run[index - start] for run, start in zip(sequence.runs, starts, strict=False) if index < start + len(run)
    )


def _insert(sequence: TensorSequence, x: Tensor, position: Tensor | None = None) -> TensorSequence:
    if position is None:
        return TensorSequence((*sequence.own, x[None]), sequence.follows)
    elements = sequence.elements()
    elements.insert(_position(position, len(elements), 1), x)
    return TensorSequence.of(elements)


def _erase(sequence: TensorSequence, position: Tensor | None = None) -> TensorSequence:
    elements = sequence.elements()
    del elements[-1 if position is None else _position(position, len(elements))]
    return TensorSequence.of(elements)


def _length(sequence: TensorSequence) -> Tensor:
    graph = tracing.get()
    assert graph
    return graph.lengths((sum(run.shape[0] for run in sequence.runs),))[0]


def _split(x: Tensor, split: Tensor | None = None, axis: int = 0, keepdims: int = 1) -> TensorSequence:
    axis = as_axis(axis, x.ndim)
    # ONNX ignores `keepdims` beside a `split`, but PyTorch's unbind and ONNX Runtime honour it beside a split of 1.
    if split is None or (not split.ndim and as_size(split, "split") == 1):
        run = x.transpose(axis, *(each for each in range(x.ndim) if each != axis))
        return TensorSequence((ops.expand_dims(run, axis + 1) if keepdims else run,))
    if split.ndim:
        return TensorSequence.of(ops.split(x, list(accumulate(as_sizes(split, "split")))[:-1], axis))
    length, size = fixed_lengths((x.shape[axis], as_size(split, "split")), "the number of parts from")
    return TensorSequence.of(along(x, axis, slice(start, start + size)) for start in range(0, length, size))


def _concatenate(sequence: TensorSequence, axis: int, new_axis: int = 0) -> Any:
    parts = []
    for run in sequence.runs:
        place, shape = as_axis(axis, run.ndim - (not new_axis)), run.shape
        moved = run.transpose(*range(1, place + 1), 0, *range(place + 1, run.ndim))
        parts.append(
            moved
            if new_axis
            else moved.reshape(*shape[1 : place + 1], shape[0] * shape[place + 1], *shape[place + 2 :])
        )
    return ops.concatenate(parts, axis)


def _map(*given: Any, body: Any) -> list[TensorSequence]:
    count = len(given[0].elements())
    columns: Sequence[Any] = [each.elements() if isinstance(each, TensorSequence) else [each] * count for each in given]
    rows = [body.call(row, None) for row in zip(*columns, strict=True)]
    return [TensorSequence.of(row[n] for row in rows) for n in range(body.outputs)]


def _element(optional: Any) -> Any:
    if optional is None:
        raise ArgumentError("the optional is empty")
    return optional


SEQUENCES: dict[str, Any] = {
    "ConcatFromSequence": _concatenate,
    "Optional": lambda x=None, type=None: x,
    "OptionalGetElement": _element,
    "OptionalHasElement": lambda x=None: x is not None,
    "SequenceAt": _at,
    "SequenceConstruct": lambda *elements: TensorSequence.of(elements),
    "SequenceEmpty": lambda dtype=1: TensorSequence(),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SequenceMap": _map,
    "SplitToSequence": _split,
}
