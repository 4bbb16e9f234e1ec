"""Evaluates operators on small tensors of size expressions, as models do to compute shapes."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.sizes.functions import either, is_at_least, is_equal, scaled
from tuner.backends.ir.sizes.symbols import Size, greatest, is_nonnegative, least
from tuner.backends.runtime.device import Array
from tuner.errors import ArgumentError
from tuner.templates.operators.cast import Cast
from tuner.templates.operators.elementwise import Where
from tuner.templates.operators.indexed import Concatenate, Gather
from tuner.templates.operators.ufuncs import Ufunc
from tuner.templates.operators.views import View
from tuner.templates.operators.workload import Operator
from tuner.templates.reduction.meaning import Reduce

MOST_ELEMENTS = 64
DTYPES = ("bool", "int32", "int64", "float32", "float64")
_MOST_DIGITS = 1 << 12


class _UnknownError(Exception):
    """The result is no size expression."""


@dataclass(frozen=True)
class Real:
    """A float that is `above / below`. It is exact if `below` is a power of two, and has else been rounded once.

    With a `factor`, a positive constant of many digits, it is `above * factor`, rounded once.
    """

    above: Any
    below: int = 1
    factor: float = 0.0
    terms: tuple[Size, ...] = ()  # numerators that it was computed from, which must fit in the mantissa too

    @classmethod
    def of(cls, number: float) -> "Real":
        above, below = number.as_integer_ratio()
        if max(abs(above), below) <= _MOST_DIGITS:
            return cls(above, below)
        return cls(1 if number > 0 else -1, factor=abs(number))

    @property
    def is_whole(self) -> bool:
        return self.below == 1 and not self.factor

    @property
    def exact(self) -> tuple[Any, int]:
        if self.below.bit_count() != 1 or self.factor:
            raise _UnknownError
        return self.above, self.below


class Folded(NamedTuple):
    values: Array  # of objects: a `Size` for each integer or bool, and a `Real` for each float
    margins: list[Size]  # the values are right where none of these is negative


def _truncated_remainder(a: Size, b: Size) -> Size:
    if not is_nonnegative(b):
        raise _UnknownError
    return either(is_at_least(a, 0), a % b, -(-a % b))


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "fmod": _truncated_remainder,
    "negative": operator.neg,
    "absolute": abs,
    "minimum": least,
    "maximum": greatest,
    "equal": is_equal,
    "not_equal": lambda a, b: 1 - is_equal(a, b),
    "less": lambda a, b: is_at_least(b, a + 1),
    "less_equal": lambda a, b: is_at_least(b, a),
    "floor": operator.pos,
    "ceil": operator.pos,
}
_TOTALS: dict[str, Callable[..., Any]] = {"sum": operator.add, "prod": operator.mul, "min": least, "max": greatest}
_ON_BOOLS: dict[str, Callable[..., Any]] = {
    "logical_not": lambda a: 1 - a,
    "bitwise_and": least,
    "bitwise_or": greatest,
    "equal": is_equal,
}


def as_objects(constant: Array) -> Array | None:
    """A constant as `fold` takes it, or None if it is not finite."""
    values = constant.reshape(-1).tolist()
    if constant.dtype.kind == "f":
        is_finite = np.isfinite(constant).all()
        return np.array(list(map(Real.of, values)), object).reshape(constant.shape) if is_finite else None
    return np.array(list(map(int, values)), object).reshape(constant.shape)


def fold(op: Operator, operands: Sequence[Array], operand_dtype: str, dtype: str) -> Folded | None:
    """The operator's result, if it is made of sizes. `operand_dtype` is that of the last operand."""
    margins: list[Size] = []
    try:
        if isinstance(op, View | Concatenate):
            return Folded(np.asarray(op.reference(*operands), object), [])
        if isinstance(op, Gather):
            if not all(isinstance(n, int) for indices in operands[1:] for n in indices.flat):
                return None
            return Folded(
                np.asarray(op.reference(operands[0], *(x.astype(np.int64) for x in operands[1:])), object), []
            )
        if isinstance(op, Reduce) and dtype == "int64" and op.kind in _TOTALS and operands[0].size:
            total = np.frompyfunc(_TOTALS[op.kind], 2, 1)
            return Folded(reduce(lambda x, axis: total.reduce(x, axis, keepdims=True), op.axes, operands[0]), [])
        compute = _elementwise(op, operand_dtype, dtype, margins)
        given = np.broadcast_arrays(*operands)
        values = [compute(*each) for each in zip(*(x.flat for x in given), strict=True)]
    except (_UnknownError, ZeroDivisionError, ArgumentError):  # the kernel gives its own answer for a divisor of 0
        return None
    if dtype == "int32":
        margins += [margin for value in values for margin in (2**31 - 1 - value, 2**31 + value)]
    return Folded(np.array(values, object).reshape(given[0].shape), margins)


def _elementwise(op: Operator, source: str, dtype: str, margins: list[Size]) -> Callable[..., Any]:
    def fits(x: Real) -> None:
        margins.extend(2 ** (np.finfo(source).nmant + 1) - 1 - abs(each) for each in (x.above, *x.terms))

    def whole(x: Real, rounds_up: bool) -> Size:
        """Rounding a quotient to a float cannot reach the next integer while the dividend fits in the mantissa."""
        fits(x)
        sign = -1 if rounds_up else 1
        if x.factor:
            return sign * scaled(sign * x.above, x.factor, "floor32" if source == "float32" else "floor")
        return sign * (sign * x.above // x.below)  # type: ignore[no-any-return]

    def nearest(x: Real) -> Real:
        above, below = x.exact
        fits(x)
        return Real(scaled(above, 1 / below, "round"))

    match op, source.startswith("float"):
        case Where(), False:
            return either
        case Cast("bool"), False:
            return lambda x: 1 - is_equal(x, 0)
        case Cast(), False:
            return Real if dtype.startswith("float") else operator.pos
        case Cast("int32" | "int64"), True:
            return lambda x: either(is_at_least(x.above, 0), whole(x, False), whole(x, True))
        case Ufunc("floor" | "ceil" as name), True:
            return lambda x: Real(whole(x, name == "ceil"))
        case Ufunc("rint"), True:
            return nearest
        case Ufunc("add" | "subtract" as name), True:
            return partial(_sum, _ON_INTEGERS[name])
        case Ufunc("multiply"), True:
            return _product
        case Ufunc("divide"), True:
            return _quotient
        case Ufunc(name), False if name in (table := _ON_BOOLS if source == "bool" else _ON_INTEGERS):
            return table[name]
    raise _UnknownError


def _sum(combine: Callable[[Size, Size], Size], x: Real, y: Real) -> Real:
    (a, b), (c, d) = x.exact, y.exact
    below = max(b, d)
    return Real(combine(a * (below // b), c * (below // d)), below, terms=(a, c, *x.terms, *y.terms))


def _product(x: Real, y: Real) -> Real:
    x, y = (y, x) if x.factor else (x, y)
    (above, below), terms = x.exact, (x.above, y.above, *x.terms, *y.terms)
    if y.factor and y.above in (1, -1) and not y.terms:
        return Real(above * y.above, 1, y.factor / below, terms)
    return Real(above * y.exact[0], below * y.below, terms=terms)


def _quotient(x: Real, y: Real) -> Real:
    (a, b), (c, d) = x.exact, y.exact
    if not (isinstance(c, int) and c > 0):
        raise _UnknownError
    return Real(a * d, b * c, terms=(c, *x.terms, *y.terms))
