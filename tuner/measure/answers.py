"""Data to tune on, and the answers that a candidate must give for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.backends.device import Array
from tuner.measure.worker import Check
from tuner.templates.evaluation import evaluate
from tuner.templates.workload import Shape, Workload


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
        sides = (0, 1) if any(node.op.approximates(node.dtype) for node in workload.nodes) else (0,)
        ends = [expected, *(_after_anchor(workload, values, bound, side) for bound in bounds for side in sides)]
        low, high = np.fmin.reduce(ends), np.fmax.reduce(ends)
        if expected.dtype.kind == "f" and workload.anchor != len(workload.nodes) - 1:
            # What follows the anchor need not be monotonic between the points that were tried.
            width = np.nan_to_num(high - low, nan=0, posinf=0)
            low, high = low - width, high + width
    return Check(inputs, np.asarray(low, order="C"), np.asarray(high, order="C"))


def _after_anchor(workload: Workload, values: Sequence[Array], anchor: Array, side: int) -> Array:
    """The result if the anchor had this value, and each approximation after it were at its lower or upper bound."""
    changed = {workload.anchor: anchor}
    for number, node in enumerate(workload.nodes):
        if not changed.keys().isdisjoint(node.operands):
            operands = [changed.get(operand, values[operand]) for operand in node.operands]
            bounds = node.op.bounds(*operands)
            changed[number] = bounds[side] if bounds else np.asarray(node.op.reference(*operands))
    return changed[len(workload.nodes) - 1]
