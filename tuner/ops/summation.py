"""Einstein summation, as transposes, sums and matrix products."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from tuner.backends.ir.sizes.lengths import estimate
from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import broadcast
from tuner.graph.operations.arithmetic import promoted
from tuner.graph.operations.reductions import computable
from tuner.graph.tensor import Tensor
from tuner.ops.eager import as_operand, dispatch
from tuner.ops.rearranging import diagonal_of

Labels = tuple[str | int, ...]
"""A letter, or for an axis under the ellipsis its position from the end."""


class _Term(NamedTuple):
    x: Tensor
    labels: Labels

    def arranged(self, *groups: Sequence[str | int]) -> Tensor:
        """With an axis for each group of labels."""
        axes = [[self.labels.index(label) for label in group] for group in groups]
        return self.x.transpose([*itertools.chain(*axes)]).reshape(
            [math.prod(self.x.shape[axis] for axis in group) for group in axes]
        )

    def summed(self, kept: Collection[str | int]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in kept]
        return (
            _Term(self.x.sum(axes, self.x.dtype), tuple(label for label in self.labels if label in kept))
            if axes
            else self
        )


def einsum(subscripts: str, *arrays: Any, optimize: Any = True) -> Any:
    """NumPy's einsum. Whatever `optimize` says, it takes two operands at a time, with the smallest result first.

    >>> einsum("ij,jk->ki", [[1, 2]], [[3, 4], [5, 6]]).tolist(), einsum("ii", [[1, 2], [3, 4]]).tolist()
    ([[13], [16]], 5)
    """
    if not isinstance(subscripts, str):
        raise ArgumentTypeError(f"subscripts is {subscripts!r:.60}; pass a string such as 'ij,jk->ik'")
    operands = {f"array {number}": as_operand(x, f"array {number}") for number, x in enumerate(arrays)}
    return dispatch("einsum", _einsum, operands, *_parsed(subscripts, [x.ndim for x in operands.values()]))


def _parsed(subscripts: str, ranks: Sequence[int]) -> tuple[tuple[Labels, ...], Labels]:
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if not all(re.fullmatch(r"[A-Za-z]*(\.\.\.)?[A-Za-z]*", text) for text in (*texts, right)):
        raise ArgumentError(f"subscripts {subscripts!r:.60} must be letters and ellipses, such as '...ij,jk->...ik'")
    if len(texts) != len(ranks):
        raise ArgumentError(f"subscripts {subscripts!r:.60} is for {len(texts)} arrays, and {len(ranks)} were given")

    def labels(text: str, spare: int) -> Labels:
        before, dots, after = text.partition("...")
        if spare < 0 or (spare and not dots):
            raise ArgumentError(f"subscripts {text!r:.60} need a letter for each axis, or an ellipsis for the others")
        return (*before, *range(-spare, 0), *after)

    inputs = tuple(labels(text, rank - len(text.replace(".", ""))) for text, rank in zip(texts, ranks, strict=True))
    counts = Counter(label for each in inputs for label in each)
    once = "".join(sorted(label for label, n in counts.items() if n == 1 and isinstance(label, str)))
    output = labels(right if arrow else f"...{once}", sum(isinstance(label, int) for label in counts))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ArgumentError(f"the result's subscripts {right!r:.60} must each be an input's, and come once")
    return inputs, output


def _einsum(*given: Any) -> Tensor:
    *arrays, inputs, output = given
    tensors: list[Tensor] = promoted(arrays)
    dtype, terms = tensors[0].dtype, [_without_repeats(_Term(*pair)) for pair in zip(tensors, inputs, strict=True)]
    lengths: dict[str | int, Any] = {}
    for label in dict.fromkeys(label for term in terms for label in term.labels):
        shapes = {
            f"{label!r} of array {n}": (x.shape[own.index(label)],) for n, (x, own) in enumerate(terms) if label in own
        }
        (lengths[label],) = broadcast(tensors[0].graph, **shapes)
    terms = [
        _Term(views.broadcast_to(x if dtype.kind == "b" else computable(x), tuple(map(lengths.__getitem__, own))), own)
        for x, own in terms
    ]

    def needed(pair: Collection[int]) -> set[str | int]:
        """The labels of these terms that the result or another term has."""
        others = {*output, *(label for n, term in enumerate(terms) if n not in pair for label in term.labels)}
        return others.intersection(label for n in pair for label in terms[n].labels)

    terms = [term.summed(needed([n])) for n, term in enumerate(terms)]
    while len(terms) > 1:
        pair = min(
            itertools.combinations(range(len(terms)), 2),
            key=lambda each: estimate(math.prod(map(lengths.__getitem__, needed(each)))),
        )
        terms = [
            _product(terms[pair[0]], terms[pair[1]], needed(pair), lengths),
            *(t for n, t in enumerate(terms) if n not in pair),
        ]
    return terms[0].arranged(*([label] for label in output)).astype(dtype)


def _without_repeats(term: _Term) -> _Term:
    x, labels = term
    for label in [label for label, count in Counter(labels).items() for _ in range(count - 1)]:
        axes = tuple(axis for axis, each in enumerate(labels) if each == label)[:2]
        message = f"the axes that are labelled {label!r} in shape {term.x.shape} must be equally long"
        x.graph.common_length([x.shape[axis] for axis in axes], message.__str__)
        x, labels = diagonal_of(x, 0, axes), (*(each for axis, each in enumerate(labels) if axis not in axes), label)
    return _Term(x, labels)


def _product(a: _Term, b: _Term, kept: Collection[str | int], lengths: dict[str | int, Any]) -> _Term:
    shared = [label for label in a.labels if label in b.labels]
    batch, depth = [label for label in shared if label in kept], [label for label in shared if label not in kept]
    rows, columns = ([label for label in each.labels if label not in shared] for each in (a, b))
    batches, labels = [[label] for label in batch], (*batch, *rows, *columns)
    left, right = a.arranged(*batches, rows, depth), b.arranged(*batches, depth, columns)
    return _Term((left @ right if depth else left * right).reshape([lengths[label] for label in labels]), labels)
