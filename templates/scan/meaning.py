"""What a running sum computes."""

from dataclasses import dataclass

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.templates.operators.workload import Epilogue, Operator


@dataclass(frozen=True)
class Cumsum(Operator):
    axis: int
    is_anchor = True
    epilogue = Epilogue.SAME_ORDER

    def reference(self, *operands: Array) -> Array:
        return np.cumsum(operands[0], self.axis, operands[0].dtype)
