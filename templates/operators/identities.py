"""The identity of each way of combining values."""

import math
from typing import Any

import numpy as np


def neutral(kind: str, dtype: np.dtype[Any]) -> float:
    """The value that changes no result."""
    if kind in ("sum", "prod"):
        return int(kind == "prod")
    lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if kind.endswith("max") else highest
