"""An autotuning compiler for tensor operators.

>>> import numpy as np
>>> import tuner
>>> from tuner import ops
>>> relu = tuner.compile(lambda x: ops.where(x > 0, x, 0), tuner.Spec((3,), "float32"))
>>> relu(np.array([-1, 0, 2], "float32"))
array([0., 0., 2.], dtype=float32)
"""

import importlib
import sys
from typing import TYPE_CHECKING

if sys.platform == "win32":
    raise ImportError(
        "tensor-tuner does not run on Windows itself; install it under WSL (https://learn.microsoft.com/windows/wsl)"
    )

from tuner import forks  # noqa: F401 (its fork hooks must be registered before any name below is loaded)
from tuner.backends.runtime import inherited_driver  # noqa: F401 (it must see every fork)
from tuner.errors import TunerError

__all__ = ["Compiled", "Dim", "Spec", "TunerError", "compile", "extend", "jit", "load", "minimize", "ops", "tune"]

if TYPE_CHECKING:
    from tuner import extend, ops
    from tuner.api.compiler import compile
    from tuner.api.jit import jit
    from tuner.api.loading import load
    from tuner.backends.ir.sizes.symbols import Dim
    from tuner.compiled.compiled import Compiled
    from tuner.graph.spec import Spec
    from tuner.tuning import tune
    from tuner.tuning.minimizing import minimize
else:
    _MODULE_OF = {
        "Compiled": "compiled.compiled",
        "Dim": "backends.ir.sizes.symbols",
        "Spec": "graph.spec",
        "compile": "api.compiler",
        "jit": "api.jit",
        "load": "api.loading",
        "minimize": "tuning.minimizing",
        "tune": "tuning",
    }

    def __getattr__(name: str) -> object:
        """Imports a name on first use, so that the measuring worker loads only the backends."""
        if name not in (*__all__, "onnx_backend"):  # `import *` must work without onnx
            raise AttributeError(f"module 'tuner' has no attribute {name!r}")
        module = importlib.import_module(f"tuner.{_MODULE_OF.get(name, name)}")
        globals()[name] = getattr(module, name) if name in _MODULE_OF else module
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
