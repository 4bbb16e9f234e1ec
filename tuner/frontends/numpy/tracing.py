"""Traces a function that may call NumPy.

NumPy hands us a call only if it has a tensor among its arguments, and is not a constructor. So `np.zeros(n)` gives an
array, to which no tensor can be assigned. A function that tries is traced again, with the constructors replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any

from tuner.errors import OpenLengthError, TunerError, first_cause
from tuner.frontends.numpy.constructors import traced_constructors
from tuner.frontends.numpy.protocols import Protocols
from tuner.graph.dims import Dims
from tuner.graph.graph import Graph
from tuner.graph.ndarray.refusals import NoValuesError, UnsupportedError
from tuner.graph.tensor import Tracer
from tuner.graph.tracing import trace


def trace_numpy(function: Callable[..., Any], inputs: Sequence[Any], names: Sequence[str], dims: Dims) -> Graph:
    graph = Tracer(numpy=Protocols())
    try:
        return trace(function, inputs, names, dims=dims, graph=graph)
    except Exception as error:  # NumPy may have wrapped ours
        if isinstance(error, UnsupportedError) or not (
            graph.array_uses or isinstance(first_cause(error), OpenLengthError)
        ):
            raise
    try:
        with traced_constructors():
            return trace(function, inputs, names, dims=dims, graph=Tracer(numpy=Protocols()))
    except Exception as error:
        cause = first_cause(error)
        if isinstance(cause, NoValuesError) and (cause is error or not isinstance(error, TunerError)):
            raise cause.located().with_traceback(error.__traceback__) from None
        raise
