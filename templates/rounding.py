"""The range of right answers for floats that are summed in any order."""

from typing import Any

import numpy as np

from tuner.backends.device import Array


def widened(x: Array) -> Array:
    return x.astype(np.float64) if x.dtype.kind == "f" else x


def around(exact: Array, size: Array, roundings: int, dtype: np.dtype[Any]) -> tuple[Array, Array]:
    """`size` is the sum of the magnitudes. A GPU may flush subnormals, and in float64 `exact` is itself rounded."""
    limits = np.finfo(dtype)
    each = float(limits.eps) * (1 if dtype == np.float64 else 0.5)
    slack = np.nan_to_num(roundings * (each * size + float(limits.tiny)), nan=0, posinf=0)
    return np.asarray(exact - slack, dtype), np.asarray(exact + slack, dtype)
