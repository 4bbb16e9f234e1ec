"""A program to tune, before the device is known."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tuner.api.flat_call import FlatCall
from tuner.api.structures import is_input
from tuner.backends.runtime.memory import is_on_device
from tuner.frontends.programs import Outputs, Source, is_torch, read_torch, trace_inputs
from tuner.graph.dims import Dims
from tuner.graph.graph import Graph


@dataclass(frozen=True)
class Traced:
    graphs: Sequence[tuple[Graph, Sequence[Any]]]  # each with its inputs
    name: str | None  # that the user chose for its kernels' records
    title: str  # of the whole program
    casts: str

    @classmethod
    def of(
        cls,
        program: Source,
        inputs: Sequence[Any],
        name: str | None = None,
        dims: Dims = None,
        outputs: Outputs = None,
        casts: str = "flood_fill",
    ) -> Self:
        """Traces as `compile` does, and also as `jit` does if that would pass the function an integer, flag or tuple.

        A function may suit only one of the two, so it is an error only if neither can trace it.
        """
        graphs, errors = [], list[Exception]()
        for function, own in read_torch(program, inputs, dims).programs() if is_torch(program) else ():
            graphs.append((trace_inputs(function, own), own))
        for as_jit in () if graphs else (False, True):
            if as_jit and not (callable(program) and (errors or not all(map(is_input, inputs)))):
                break
            try:
                source = FlatCall(program, inputs, {}) if as_jit else program
                given = [x.get() if is_on_device(x) else x for x in (source.inputs if as_jit else inputs)]
                graphs.append((trace_inputs(source, given, dims, outputs), given))
            except Exception as error:  # the user's code may raise anything
                errors.append(error)
        if not graphs:
            raise errors[0]
        is_file = isinstance(program, str | os.PathLike)
        title = Path(program).name if is_file else getattr(program, "__name__", "program")
        return cls(graphs, name, name or str(title), casts)

    @property
    def is_empty(self) -> bool:
        return all(0 in graph.nodes[x.number].shape for graph, _ in self.graphs for x in graph.results)
