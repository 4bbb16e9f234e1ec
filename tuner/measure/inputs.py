"""Data that candidates are checked on."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Elementwise
from tuner.templates.operators.tolerances import Summation
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Input, Workload
from tuner.templates.reduction.meaning import Reduce, RowTotal

_FEW_RESULTS = 64


def random_array(shape: Shape, dtype: np.dtype[Any] | str, rng: np.random.Generator, limit: int | None = None) -> Array:
    """Floats lie between -1 and 1, half of a mask is true, and integers are below the `limit` or take any value."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.uniform(-1, 1, shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if limit:
        low, high = 0, min(high, limit - 1)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def index_limits(workload: Workload, of_results: Sequence[int | None] = ()) -> dict[int, int]:
    """The inputs that indices are computed from, each with the length of the shortest axis that they index."""
    limits = {number: limit for number, limit in zip(workload.results, of_results, strict=False) if limit}
    for number, node in reversed(list(enumerate(workload.nodes))):
        own = node.op.index_limits([workload.nodes[operand].shape for operand in node.operands])
        for position, operand in enumerate(node.operands):
            if limit := own.get(position, limits.get(number)):
                limits[operand] = min(limit, limits.get(operand, limit))
    return {number: limit for number, limit in limits.items() if number < len(workload.inputs)}


def float_summation(workload: Workload) -> Summation | None:
    """The anchor's summation, or None if the anchor does not sum floats."""
    if workload.anchor is None or np.dtype((node := workload.nodes[workload.anchor]).dtype).kind != "f":
        return None
    return node.op.summation([workload.nodes[operand].shape for operand in node.operands])


def signs_input(workload: Workload, constants: Collection[int] = ()) -> int | None:
    """An input whose elements, if their signs are random, give each term of the anchor's sums a random sign.

    A constant input is chosen only if no other qualifies.
    """
    nodes, readers = workload.nodes, Counter(operand for node in workload.nodes for operand in node.operands)

    def sources(number: int, size: int) -> Iterator[int]:
        op, operands, shape, dtype, *_ = nodes[number]
        is_broadcast = math.prod(shape) < size
        if readers[number] > 1 or np.dtype(dtype).kind != "f" or is_broadcast:
            return
        if isinstance(op, Input):
            yield number
        elif isinstance(op, View):
            steps = op.view(nodes[operands[0]].shape).strides
            if all(step or n == 1 for n, step in zip(shape, steps, strict=True)):
                yield from sources(operands[0], 0)
        elif isinstance(op, Cast) or op in (Ufunc("multiply"), Ufunc("negative")):
            for operand in operands:
                yield from sources(operand, math.prod(shape))

    summed = nodes[workload.anchor].operands if workload.anchor and float_summation(workload) else ()
    return min((each for operand in summed for each in sources(operand, 0)), key=constants.__contains__, default=None)


def random_inputs(workload: Workload, rng: np.random.Generator, constants: Mapping[int, Array] = {}) -> list[Array]:
    """Random inputs, except the `constants`, by position. `signs_input` is always drawn: any weights are valid."""
    limits, signs, summation = index_limits(workload), signs_input(workload, constants), float_summation(workload)
    inputs = [
        constants[n] if n in constants and n != signs else random_array(slot.shape, slot.dtype, rng, limits.get(n))
        for n, slot in enumerate(workload.inputs)
    ]
    if (weights := workload.constant_weights) is not None and weights not in constants and workload.anchor:
        drawn = workload.nodes[workload.anchor].op.random_weights(inputs[weights].shape, rng)
        inputs[weights] = inputs[weights] if drawn is None else drawn
    # Scale sums to near 1, so that they do not saturate a following activation. Real weights are scaled already.
    if summation and signs is not None and (signs in constants or not constants):
        inputs[signs] = inputs[signs] * _sum_scale(summation.terms, 1)
    return [np.asarray(array) for array in inputs]


def whole_inputs(
    workload: Workload, rng: np.random.Generator, others: Sequence[Array], largest: int, has_long: bool
) -> list[Array]:
    """Replaces the inputs that the anchor sums with integers up to `largest`, times a power of two.

    No element is zero, so that every term counts, unless there are so many terms that their sum would be rounded.
    With `has_long`, two elements of each have more digits than the next narrower float holds.
    """
    summation, limits, inputs = float_summation(workload), index_limits(workload), list(others)
    assert summation
    assert workload.anchor
    anchor, drawn = workload.nodes[workload.anchor], set(workload.nodes[workload.anchor].operands)
    for number in reversed(range(workload.anchor)):
        drawn.update(workload.nodes[number].operands if number in drawn else ())
    drawn = {n for n in drawn if n < len(inputs) and n not in limits and inputs[n].dtype.kind != "b"}
    room = 2.0 ** np.finfo(anchor.dtype).nmant / largest ** len(drawn)
    # Lost terms of opposite signs may cancel, but with many results they will not cancel in all of them.
    negative = 0.5 if math.prod(anchor.shape) >= _FEW_RESULTS else 0.2
    for n in sorted(drawn):
        shape, dtype = inputs[n].shape, inputs[n].dtype
        whole = rng.integers(1, largest, shape, np.int8, endpoint=True)
        if dtype.kind != "u":
            whole = np.where(rng.random(shape, np.float32) < negative, -whole, whole)
        if summation.terms > 2 * room and whole.size >= summation.terms:
            whole = whole * (rng.random(shape, np.float32) < room / summation.terms)
        inputs[n] = np.array(whole, dtype)
        if has_long and dtype.kind == "f" and dtype.itemsize > 2 and whole.size > 1:
            # One stays odd and long if a small whole number is added to both.
            longest = 2.0 ** (np.finfo(dtype).nmant // 2) + np.arange(65, 67)
            inputs[n].flat[rng.choice(whole.size, 2, replace=False)] = longest
    if (signs := signs_input(workload)) is not None:
        inputs[signs] = inputs[signs] * _sum_scale(summation.terms, largest ** len(drawn))
    return [np.asarray(array) for array in inputs]


def needle_inputs(workload: Workload, others: Sequence[Array]) -> list[Array] | None:
    """Inputs in which one element decides each result of a maximum, a minimum or a product. Else None.

    Random data repeats its extreme, or has it in the middle. Here the first result has it last, and the last first.
    """
    nodes = workload.nodes
    if (
        workload.anchor is None
        or not isinstance(op := nodes[workload.anchor].op, Reduce | RowTotal)
        or op.kind == "sum"
    ):
        return None
    (operand,) = nodes[workload.anchor].operands
    needles = {operand: np.zeros(nodes[operand].shape, bool)}
    rows = np.moveaxis(needles[operand], op.axes, range(-len(op.axes), 0))
    length = math.prod(rows.shape[-len(op.axes) :])
    count = rows.size // length
    rows.flat[np.arange(count) * length + np.linspace(length - 1, 0, count).astype(np.int64)] = True
    for number in reversed(range(len(others), workload.anchor)):
        for source in nodes[number].operands if number in needles else ():
            shape = nodes[source].shape
            if isinstance(view := nodes[number].op, View):
                places = view.reference(np.arange(math.prod(shape)).reshape(shape))[needles[number]]
                needles.setdefault(source, np.zeros(shape, bool)).flat[places] = True
            elif isinstance(view, Elementwise) and shape == nodes[number].shape:
                needles[source] = needles[number]
    inputs, limits, is_max = list(others), index_limits(workload), not op.kind.endswith("min")
    for n, x in enumerate(others):
        if n in needles and n not in limits:
            low, high = (
                (-2, 2)
                if x.dtype.kind == "f"
                else (0, 1)
                if x.dtype == bool
                else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
            )
            hay = x if x.dtype.kind == "f" else x.clip(low + (not is_max), high - is_max).astype(x.dtype)
            if op.kind == "prod" and x.dtype.kind != "b":  # a long product of random factors is 0
                hay, high = np.where(x < 0, -1, 1).astype(x.dtype) if x.dtype.kind == "f" else x | 1, 3
            inputs[n] = np.where(needles[n], x.dtype.type(high if is_max else low), hay)
    return inputs


def _sum_scale(terms: int, each: int) -> float:
    """A power of two that scales a random sum of `terms` terms of size `each` to near 1, and keeps a float16 normal."""
    return 2.0 ** -min(round(math.log2(math.sqrt(terms) * each / 2)), 10)
