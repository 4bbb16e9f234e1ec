"""Python's operators, in place or not."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Self, cast

from tuner.backends.ir.sizes.user_code import calling_user
from tuner.graph.ndarray.stored import Method, Stored, T
from tuner.graph.operations import arithmetic, products, python_numbers, writes


def _operator(name: str, swapped: bool = False) -> Method:
    def method(self: T, *others: object) -> T:
        operands = [self, *(self.graph.operand(x, "an operand") for x in others)]
        build = arithmetic.ufunc if self.graph.label else python_numbers.operate  # inside an operator, NumPy's rules
        return self._apply(name, build, name, *(operands[::-1] if swapped else operands))

    return cast(Method, method)


def _or_repetition(multiply: Callable[..., Any]) -> Method:
    """An integer times a list or a tuple repeats it, which needs the integer's value."""

    def method(self: Any, other: object) -> Any:
        is_count = self.is_scalar and self.dtype.kind in ("biu" if self.was_number else "iu")
        if is_count and isinstance(other, list | tuple) and calling_user():
            return other * int(self)
        return multiply(self, other)

    return cast(Method, method)


def _in_place(operator: Callable[..., Any]) -> Method:
    def method(self: T, other: object) -> T:
        result: T = operator(self, other)
        if self.is_scalar:
            return result
        result = self._apply("copy", writes.fitted, result, self, other)
        return self.overwrite(result.astype(self.dtype))

    return cast(Method, method)


class Operators(Stored):
    def __matmul__(self, other: object) -> Self:
        return self._apply("matmul", products.matmul, self, self.graph.tensor(other, "an operand"))

    def __rmatmul__(self, other: object) -> Self:
        return self._apply("matmul", products.matmul, self.graph.tensor(other, "an operand"), self)

    def __divmod__(self, other: object) -> tuple[Self, Self]:
        return self // other, self % other

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = (_or_repetition(_operator("multiply", swapped)) for swapped in (False, True))
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __floordiv__, __rfloordiv__ = _operator("floor_divide"), _operator("floor_divide", True)
    __mod__, __rmod__ = _operator("remainder"), _operator("remainder", True)
    __pow__, __rpow__ = _operator("power"), _operator("power", True)
    __lshift__, __rlshift__ = _operator("left_shift"), _operator("left_shift", True)
    __rshift__, __rrshift__ = _operator("right_shift"), _operator("right_shift", True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("greater")
    __le__, __ge__ = _operator("less_equal"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __neg__, __abs__, __invert__ = _operator("negative"), _operator("absolute"), _operator("invert")
    __iadd__, __isub__, __imul__ = map(_in_place, (__add__, __sub__, __mul__))
    __imatmul__ = _in_place(__matmul__)
    __itruediv__, __ifloordiv__, __imod__, __ipow__ = map(_in_place, (__truediv__, __floordiv__, __mod__, __pow__))
    __ilshift__, __irshift__ = map(_in_place, (__lshift__, __rshift__))
    __iand__, __ior__, __ixor__ = map(_in_place, (__and__, __or__, __xor__))
