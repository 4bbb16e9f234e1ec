"""The factors by which GELU and SiLU multiply their argument, in fewer operations than their spelt-out forms.

They use fused multiply-adds on every device, and so have the same bits in every kernel.
"""

import math
from dataclasses import dataclass

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import fma, select
from tuner.backends.ir.grammar import Expr
from tuner.backends.runtime.device import Array
from tuner.templates.operators.elementwise import Elementwise, magnitude, with_sign_of
from tuner.templates.operators.functions import polynomial, sigmoid
from tuner.templates.operators.minimax import GELU_SATURATED, GELU_TAILS
from tuner.templates.operators.ufuncs import Ufunc

_GELU_ERROR = 5.5 * 2.0**-24
"""The error is absolute, as that of `1 + erf` is."""


def inner(function: str, x: Array) -> Array:
    """What GELU applies `erf` or `tanh` to."""
    return x / math.sqrt(2) if function == "erf" else math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


@dataclass(frozen=True)
class GeluGate(Elementwise):
    """(1 + function(inner(x))) / 2, in float32."""

    function: str

    def reference(self, *operands: Array) -> Array:
        odd = Ufunc(self.function).reference(inner(self.function, operands[0].astype(np.float64)))
        return np.asarray((1 + odd) / 2, np.float32)

    def approximates(self, dtype: str) -> bool:
        return True

    def bounds(self, *operands: Array) -> tuple[Array, Array]:
        near, slack = self.reference(*operands), _GELU_ERROR + 2.0**-24  # the reference and the ends are rounded too
        return np.asarray(np.maximum(near - slack, 0)), np.asarray(np.minimum(near + slack, 1))

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        size = k.let(magnitude(x := k.let(operands[0])))
        size = k.let(select(size > GELU_SATURATED, GELU_SATURATED, size))
        root = polynomial(k, size, GELU_TAILS[self.function], fma)
        square = k.let(root * root)
        return with_sign_of(magnitude(fma(square, square, -0.5)), x) + 0.5


@dataclass(frozen=True)
class SiluGate(Ufunc):
    """A float32 sigmoid, with the same bounds."""

    function: str = "sigmoid"

    def compute(self, k: Builder, dtype: str, *operands: Expr) -> Expr:
        return sigmoid(k, k.let(operands[0]), fma)
