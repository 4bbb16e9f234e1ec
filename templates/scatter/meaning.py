"""What a scatter computes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Shape
from tuner.templates.operators.indexed import in_range
from tuner.templates.operators.workload import Operator

Reduction = Literal["none", "add", "mul", "max", "min"]
FUNCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class Scatter(Operator):
    """Its operands are the data, the updates as (count, columns), and `count` indices for each leading axis."""

    reduction: Reduction
    is_anchor = True

    @property
    def copies_bits(self) -> bool:  # type: ignore[override]
        return self.reduction == "none"

    def index_limits(self, shapes: Sequence[Shape]) -> dict[int, int]:
        return dict(enumerate(shapes[0][: len(shapes) - 2], 2))

    def reference(self, *operands: Array) -> Array:
        x, updates, *indices = operands
        rows = np.ravel_multi_index(tuple(map(in_range, indices, x.shape)), x.shape[: len(indices)])
        result = x.reshape(-1, updates.shape[1]).copy()
        if self.reduction == "none":
            rows, from_end = np.unique(rows[::-1], return_index=True)
            result[rows] = updates[::-1][from_end]
        else:
            getattr(np, FUNCTIONS[self.reduction]).at(result, rows, updates)
        return result.reshape(x.shape)
