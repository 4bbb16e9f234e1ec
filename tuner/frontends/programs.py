"""Traces whatever `compile` and `tune` take: a function, a model's file, or an ONNX model in memory."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from tuner.errors import ArgumentError, ModelError, OpenLengthError, TunerError, first_cause
from tuner.frontends.model import Model, chosen_outputs
from tuner.frontends.numpy.tracing import trace_numpy
from tuner.graph.control import RankError
from tuner.graph.dims import Dims
from tuner.graph.graph import Graph
from tuner.graph.spec import Spec
from tuner.graph.tracing import argument_names, trace

if TYPE_CHECKING:
    from tuner.frontends.torch.exported import Exported

Source: TypeAlias = Any
"""A function over `ops`, the path of an `.onnx`, `.pb` or `.pt2` file, an `onnx.ModelProto`, a `torch.nn.Module` or
an exported program of PyTorch's."""

Outputs: TypeAlias = Sequence[str] | None
"""The option `outputs`: the names of the results to keep."""

MODEL_SUFFIXES = (".onnx", ".pb", ".pt2")


def is_model(program: object) -> bool:
    return isinstance(program, str | os.PathLike | Model) or type(program).__name__ == "ModelProto"


def is_torch(program: object) -> bool:
    """Whoever has a module or an exported program has imported PyTorch."""
    if isinstance(program, str | os.PathLike):
        return Path(program).suffix.lower() == ".pt2"
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(program, torch.nn.Module | torch.export.ExportedProgram)


def read_torch(program: Source, inputs: Sequence[Any], dims: Dims) -> "Exported":
    try:
        from tuner.frontends.torch.exported import Exported
    except ImportError as error:
        raise TunerError(f"{error}; to read this model, install the `torch` extra") from None
    return Exported(program, inputs, dims)


def trace_inputs(program: Source, inputs: Sequence[Any], dims: Dims = None, outputs: Outputs = None) -> Graph:
    if not is_model(program):
        names = argument_names(program, len(inputs))
        calls_model = getattr(program, "calls_model", False)
        graph = (_trace_model if calls_model else trace_numpy)(program, inputs, names, dims)
        if outputs is not None:
            if graph.writes:
                raise ArgumentError(
                    "outputs cannot choose among the results of a function that writes to its arguments"
                )
            results = {f"output {number}": result for number, result in enumerate(graph.results)}
            graph.result_names = tuple(chosen_outputs(outputs, list(results)))
            graph.results, graph.returns_tuple = [results[name] for name in outputs], len(outputs) > 1
        return graph
    model = (program if isinstance(program, Model) else read_model(program, outputs)).taking(len(inputs))
    graph = _trace_model(model, model.bind(inputs), [each.name for each in model.inputs], dims, model.pins_lengths)
    graph.result_names = model.outputs
    return graph


def _trace_model(
    model: Any, given: Sequence[Any], names: Sequence[str], dims: Dims, pins_lengths: bool = False
) -> Graph:
    try:
        return trace(model, given, names, pins="lengths" if pins_lengths else "settings", dims=dims)
    except ModelError as error:
        # An operator may need the value of a length, or one rank from both branches. The given arrays can settle that.
        if not isinstance(first_cause(error), OpenLengthError | RankError) or all(isinstance(x, Spec) for x in given):
            raise
        return trace(model, given, names, pins="lengths", dims=dims)


def read_model(source: Source, outputs: Outputs = None) -> Model:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.suffix.lower() not in MODEL_SUFFIXES:
        raise ModelError(
            f"cannot tell what {path} is; give an ONNX model (.onnx), a frozen TensorFlow graph (.pb) or an exported "
            "program of PyTorch's (.pt2)"
        )
    extra = "tensorflow" if path and path.suffix.lower() == ".pb" else "onnx"
    try:
        if path and extra == "tensorflow":
            from tuner.frontends.tensorflow.reader import read_graph

            return read_graph(path, outputs)
        from tuner.frontends.onnx.reader import read_onnx
    except ImportError as error:
        raise TunerError(f"{error}; to read this model, install the `{extra}` extra") from None
    return read_onnx(path or source, outputs)
