"""What running sums and products compute."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.workload import Epilogue, Operator


@dataclass(frozen=True)
class Cumsum(Operator):
    axis: int
    is_anchor = True
    epilogue = Epilogue.SAME_ORDER
    function: ClassVar[str] = "add"

    def reference(self, *operands: Array) -> Array:
        return np.asarray(getattr(np, self.function).accumulate(operands[0], self.axis, operands[0].dtype))


@dataclass(frozen=True)
class Cumprod(Cumsum):
    function = "multiply"
