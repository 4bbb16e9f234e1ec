"""In-place operators on traced tensors, with NumPy's rules."""

from typing import Any

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.graph import V
from tuner.graph.operations import views
from tuner.graph.operations.arithmetic import cast
from tuner.graph.spec import is_python_number


def fitted(result: V, target: Any, operand: object) -> V:
    """The result of `target += operand` or the like, once it is checked that the target can hold it."""

    def misfit() -> str:
        return (
            f"an in-place operator cannot put a result of shape {result.shape} into shape {target.shape}; "
            "write y = y + z, not y += z"
        )

    result.graph.require(-abs(result.ndim - target.ndim), misfit)
    for pair in zip(result.shape, target.shape, strict=True):
        result.graph.common_length(pair, misfit)
    # Arithmetic on Python's integers is traced as int64, but they have no dtype of their own.
    is_number = is_python_number(operand) or getattr(operand, "was_number", False)
    both_integers = result.dtype.kind in "iu" and target.dtype.kind in "iu"
    if not (np.can_cast(result.dtype, target.dtype, "same_kind") or (is_number and both_integers)):
        raise ArgumentTypeError(
            f"an in-place operator cannot put a result of {result.dtype} into {target.dtype}; "
            "write y = y + z, not y += z, or cast first"
        )
    return result.with_shape(target.shape)


def assigned(value: V, shape: Any, dtype: np.dtype[Any]) -> V:
    """A value as assignment stores it in this shape: cast in any case, broadcast, and without leading axes of 1."""
    spare = max(0, value.ndim - len(shape))
    try:
        return views.broadcast_to(views.squeeze(cast(value, dtype), tuple(range(spare))), shape)
    except ArgumentError:
        raise ArgumentError(f"a value of shape {value.shape} cannot be assigned to shape {shape}") from None
