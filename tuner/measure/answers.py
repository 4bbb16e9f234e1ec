"""Data to tune on, and the answers that a candidate must give for it."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np

from tuner.backends.device import Array
from tuner.measure.worker import Check
from tuner.templates.evaluation import evaluate
from tuner.templates.workload import Shape, Workload

_MOST_CORNERED = 3
"""Only a concatenation has more operands, and it moves each element alone."""


def random_array(shape: Shape, dtype: np.dtype[Any] | str, rng: np.random.Generator, limit: int | None = None) -> Array:
    """Floats lie between -1 and 1, half of a mask is true, and integers are below the `limit` or take any value."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.uniform(-1, 1, shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if limit:
        low, high = 0, min(high, limit - 1)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def index_limits(workload: Workload, of_result: int | None = None) -> dict[int, int]:
    """The inputs that indices are made from, each with the length of the shortest axis that they pick from."""
    limits = {len(workload.nodes) - 1: of_result} if of_result else {}
    for number, node in reversed(list(enumerate(workload.nodes))):
        own = node.op.index_limits([workload.nodes[operand].shape for operand in node.operands])
        for position, operand in enumerate(node.operands):
            if limit := own.get(position, limits.get(number)):
                limits[operand] = min(limit, limits.get(operand, limit))
    return {number: limit for number, limit in limits.items() if number < len(workload.inputs)}


def random_inputs(workload: Workload, rng: np.random.Generator) -> list[Array]:
    limits = index_limits(workload)
    inputs = [random_array(slot.shape, slot.dtype, rng, limits.get(n)) for n, slot in enumerate(workload.inputs)]
    for node in workload.nodes:
        for position, operand in enumerate(node.operands):
            if operand < len(inputs):
                inputs[operand] = node.op.admissible(position, inputs[operand])
    return inputs


def checks_for(workload: Workload, given: Sequence[Array] | None, rng: np.random.Generator) -> list[Check]:
    """All that a candidate must pass. The first check's inputs are timed.

    The user's data comes first, but may be too bland to show a fault, so random data is checked too.
    """
    data = [] if given is None else [given]
    return [check_for(workload, inputs) for inputs in (*data, random_inputs(workload, rng))]


def check_for(workload: Workload, inputs: Sequence[Array]) -> Check:
    """From the NumPy reference. The anchor's tolerance is carried through whatever is fused after it."""
    inputs = [np.asarray(array, order="C") for array in inputs]
    values, bounds = evaluate(workload, inputs), None
    expected = np.asarray(values[-1], order="C")
    with np.errstate(all="ignore"):
        if workload.anchor is not None:
            anchor = workload.nodes[workload.anchor]
            bounds = anchor.op.bounds(*(values[operand] for operand in anchor.operands))
        if bounds is None:
            # Arithmetic may give any NaN for a NaN, so it is compared by value.
            return Check(inputs, expected, None if all(node.op.copies_bits for node in workload.nodes) else expected)
        low, high = _carried(workload, values, bounds)
        if expected.dtype.kind == "f" and workload.anchor != len(workload.nodes) - 1:
            # An operator such as abs is not monotonic between the ends that were tried.
            width = np.nan_to_num(high - low, nan=0, posinf=0)
            low, high = low - width, high + width
    return Check(inputs, np.asarray(low, order="C"), np.asarray(high, order="C"))


def _carried(workload: Workload, values: Sequence[Array], bounds: tuple[Array, Array]) -> tuple[Array, Array]:
    """The range of the result, from the anchor's, by interval arithmetic.

    Each node is tried at every corner of its operands' ranges. Trying only the anchor's two ends would not do: where
    a formula is flat they may give equal results, while the roundings of a value between them do not.
    """
    assert workload.anchor is not None
    ranges = {workload.anchor: _spanning([values[workload.anchor], *bounds])}
    for number, node in enumerate(workload.nodes):
        if varying := sorted(ranges.keys() & node.operands):
            few = len(varying) <= _MOST_CORNERED
            found = [values[number]]
            for ends in product((0, 1), repeat=len(varying)) if few else ([end] * len(varying) for end in (0, 1)):
                corner = {operand: ranges[operand][end] for operand, end in zip(varying, ends, strict=True)}
                operands = [corner.get(operand, values[operand]) for operand in node.operands]
                found += node.op.bounds(*operands) or [np.asarray(node.op.reference(*operands))]
            ranges[number] = _spanning(found)
    return ranges[len(workload.nodes) - 1]


def _spanning(arrays: Sequence[Array]) -> tuple[Array, Array]:
    return np.asarray(reduce(np.fmin, arrays)), np.asarray(reduce(np.fmax, arrays))
