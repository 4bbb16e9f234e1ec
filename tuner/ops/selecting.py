"""The three forms of where."""

from typing import Any

import numpy as np

from tuner.errors import ArgumentError, ArgumentTypeError
from tuner.graph.operations import views
from tuner.graph.operations.arguments import broadcast, require_numbers
from tuner.graph.operations.arithmetic import promotion_note, settled
from tuner.graph.operations.gathers import true_positions
from tuner.graph.spec import is_python_number, number_as
from tuner.graph.tensor import Tensor
from tuner.ops.eager import Operand, as_operand, dispatch
from tuner.ops.repeats import repeatable
from tuner.templates.operators.elementwise import Where


@repeatable(3)
def where(condition: Any, x: Any = None, y: Any = None) -> Any:
    """`x` where `condition` is not zero, else `y`, with NumPy's broadcasting and type promotion.

    >>> import numpy as np
    >>> where([True, False], np.array([1, 2], "float32"), -1)
    array([ 1., -1.], dtype=float32)
    """
    return dispatch("where", _where, _operands(condition, x, y))


@repeatable(3)
def select(condition: Any, x: Any, y: Any) -> Any:
    """TensorFlow's Select: `x` and `y` have one shape, and a 1-D condition picks along axis 0.

    >>> select([True, False], [[1, 2], [3, 4]], [[5, 6], [7, 8]]).tolist()
    [[1, 2], [7, 8]]
    """
    return dispatch("select", _select, _operands(condition, x, y))


def argwhere(condition: Any) -> Any:
    """The coordinates of the elements that are not zero, in row-major order, as int64 of (count, rank).

    >>> argwhere([[0, 1], [float("nan"), -0.0]]).tolist()
    [[0, 1], [1, 0]]
    """
    return dispatch("argwhere", true_positions, {"condition": as_operand(condition, "condition")}, False)


def nonzero(condition: Any) -> Any:
    """The transpose of `argwhere`, of (rank, count), as ONNX's NonZero.

    >>> nonzero([[0, 1, 1], [1, 0, 0]]).tolist()
    [[0, 0, 1], [1, 2, 0]]
    """
    return dispatch("nonzero", true_positions, {"condition": as_operand(condition, "condition")}, True)


def _operands(condition: Any, x: Any, y: Any) -> dict[str, Operand]:
    """Python numbers become arrays, so that one kernel serves every value."""
    if x is None or y is None:
        raise ArgumentTypeError("x or y is missing; pass both, or use argwhere or nonzero for positions")
    sides = {name: v if is_python_number(v) else as_operand(v, name) for name, v in (("x", x), ("y", y))}
    if is_python_number(x) or is_python_number(y):
        dtypes = (v if is_python_number(v) else require_numbers(v.dtype.newbyteorder("="), n) for n, v in sides.items())
        dtype = np.result_type(*dtypes)
        sides = {name: number_as(v, dtype, name) if is_python_number(v) else v for name, v in sides.items()}
    return {"condition": as_operand(condition, "condition"), **sides}


def _where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    require_numbers(condition.dtype, "condition")
    sides: list[Tensor] = settled([x, y])
    x, y = sides
    dtype = np.result_type(require_numbers(x.dtype, "x"), require_numbers(y.dtype, "y"))
    shape = broadcast(x.graph, condition=condition.shape, x=x.shape, y=y.shape)
    return x.graph.add(
        Where(), [condition, x.astype(dtype), y.astype(dtype)], shape, dtype, promotion_note("where", sides, dtype)
    )


def _select(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    x, y = views.alike([x, y], None, "x has shape {0} and y has {2}; select needs one shape, where broadcasts")

    def mismatch() -> str:
        return f"condition has shape {condition.shape}; pass a scalar, {x.shape[:1]} or {x.shape}"

    if condition.ndim not in (0, min(1, x.ndim), x.ndim):
        raise ArgumentError(mismatch())
    for pair in zip(condition.shape, x.shape, strict=False):
        x.graph.common_length(pair, mismatch)
    condition = condition.with_shape(x.shape[: condition.ndim])
    if 0 < condition.ndim < x.ndim:
        condition = condition[(..., *[None] * (x.ndim - 1))]
    return _where(condition, x, y)
