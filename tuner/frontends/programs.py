"""Traces whatever `compile` and `tune` take: a function, a model's file, or an ONNX model in memory."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tuner.errors import ModelError, TunerError
from tuner.frontends.model import Model
from tuner.graph.dims import Dims
from tuner.graph.graph import Graph
from tuner.graph.tracing import argument_names, trace

Source: TypeAlias = Any
"""A function over `ops`, the path of an `.onnx` or a `.pb` file, or an `onnx.ModelProto`."""

MODEL_SUFFIXES = (".onnx", ".pb")


def trace_inputs(program: Source, inputs: Sequence[Any], dims: Dims = None) -> Graph:
    if isinstance(program, str | os.PathLike) or type(program).__name__ == "ModelProto":
        program = read_model(program)
    if isinstance(program, Model):
        program = program.taking(len(inputs))
        graph = trace(program, program.bind(inputs), [each.name for each in program.inputs], pins="settings", dims=dims)
        graph.result_names = program.outputs
        return graph
    return trace(program, inputs, argument_names(program, len(inputs)), dims=dims)


def read_model(source: Source) -> Model:
    path = Path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.suffix.lower() not in MODEL_SUFFIXES:
        raise ModelError(f"cannot tell what {path} is; give an ONNX model (.onnx) or a frozen TensorFlow graph (.pb)")
    extra = "tensorflow" if path and path.suffix.lower() == ".pb" else "onnx"
    try:
        if path and extra == "tensorflow":
            from tuner.frontends.tensorflow.reader import read_graph

            return read_graph(path)
        from tuner.frontends.onnx.reader import read_onnx
    except ImportError as error:
        raise TunerError(f"{error}; to read this model, install the extra: pip install '.[{extra}]'") from None
    return read_onnx(path or source)
