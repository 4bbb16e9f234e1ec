"""Data to tune on, and the answers that a candidate must give for it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tuner.backends.device import Array
from tuner.measure.worker import Check
from tuner.templates.workload import Shape, Workload


def random_array(shape: Shape, dtype: np.dtype[Any] | str, rng: np.random.Generator) -> Array:
    """Floats lie between -1 and 1, integers take their whole range, and half of a mask is true."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.uniform(-1, 1, shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def check_for(workload: Workload, inputs: Sequence[Array]) -> Check:
    """From the NumPy reference. The anchor's tolerance is carried through whatever is fused after it."""
    inputs = [np.asarray(array, order="C") for array in inputs]
    values, bounds = workload.evaluate(inputs), None
    expected = np.asarray(values[-1], order="C")
    with np.errstate(all="ignore"):
        if workload.anchor is not None:
            anchor = workload.nodes[workload.anchor]
            bounds = anchor.op.bounds(*(values[operand] for operand in anchor.operands))
        if bounds is None:
            # Arithmetic may give any NaN for a NaN, so it is compared by value.
            return Check(inputs, expected, None if all(node.op.copies_bits for node in workload.nodes) else expected)
        ends = [workload.evaluate(inputs, bound)[-1] for bound in bounds]
        low, high = np.fmin(np.fmin(*ends), expected), np.fmax(np.fmax(*ends), expected)
        if expected.dtype.kind == "f" and workload.anchor != len(workload.nodes) - 1:
            # What follows the anchor need not be monotonic between the three points that were tried.
            width = np.nan_to_num(high - low, nan=0, posinf=0)
            low, high = low - width, high + width
    return Check(inputs, np.asarray(low, order="C"), np.asarray(high, order="C"))
