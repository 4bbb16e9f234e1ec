"""An autotuning compiler for tensor operators.

>>> import numpy as np
>>> import tuner
>>> from tuner import ops
>>> relu = tuner.compile(lambda x: ops.where(x > 0, x, 0), tuner.Spec((3,), "float32"))
>>> relu(np.array([-1, 0, 2], "float32"))
array([0., 0., 2.], dtype=float32)
"""

from tuner import ops
from tuner.compiled import Compiled
from tuner.compiler import compile, jit
from tuner.errors import TunerError
from tuner.graph.spec import Spec
from tuner.tuning import tune

__all__ = ["Compiled", "Spec", "TunerError", "compile", "jit", "ops", "tune"]
