"""ONNX's standard backend interface. "CPU" is the default target, and "CUDA", ONNX's only other device, is OpenCL.

>>> import numpy as np, onnx
>>> node = onnx.helper.make_node("Relu", ["x"], ["y"])
>>> run_node(node, [np.array([-1.0, 2.0])])[0].tolist()
[0.0, 2.0]
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from tuner.api.compiler import compile
from tuner.api.jit import JIT_CACHE_SIZE
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.compiled import Compiled
from tuner.errors import ArgumentError, ModelError, TunerError
from tuner.frontends.onnx.reader import read_onnx

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(BackendRep):
    """Compiles for each new set of shapes, and for each new value of an input that is pinned."""

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        self._model, self._options = read_onnx(model, options.get("outputs")), options
        self._outputs = namedtupledict("Outputs", self._model.outputs)
        self._compiled: list[tuple[list[str], Compiled]] = []  # each with the names of its inputs

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        """`inputs` is a sequence, a dict by name, or one array."""
        if isinstance(inputs, Mapping):
            model = self._model.overriding(inputs)
            if set(inputs) != {each.name for each in model.inputs}:
                listed = [each.name + " (optional)" * each.has_default for each in self._model.declared]
                raise ArgumentError(f"the inputs given are {list(inputs)}; the model takes {listed}")
            inputs = [inputs[each.name] for each in model.inputs]
        else:
            inputs = inputs if isinstance(inputs, Sequence) else [inputs]
            model = self._model.taking(len(inputs))
        arrays, names = model.bind(inputs), [each.name for each in model.inputs]
        compiled = next((each for taken, each in self._compiled if taken == names and each._takes(arrays)), None)
        if compiled is None:
            compiled = compile(model, *arrays, **self._options)
            self._compiled = [(names, compiled), *self._compiled[: JIT_CACHE_SIZE - 1]]
        results = compiled(*arrays)
        return self._outputs(*(results if isinstance(results, tuple) else [results]))


def _target(device: str) -> str | None:
    kind, _, number = device.partition(":")
    if kind not in ("CPU", "CUDA"):
        raise ArgumentError(f"device is {device!r}; pass 'CPU' or 'CUDA', or a target such as target='opencl'")
    return None if kind == "CPU" else f"opencl:{number}" if number else "opencl"


def supports_device(device: str) -> bool:
    """Whether the device can be used. "CUDA" needs a GPU that OpenCL can use."""
    try:
        target = _target(device)
        return target is None or not backend_for(resolve(target, None)).device.is_host
    except TunerError:
        return False


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **_: Any) -> bool:
    """Whether its operators, its opset and the types of its inputs are supported."""
    try:
        read_onnx(model)
    except ModelError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """`options` are those of `tuner.compile`. Others, such as the tolerances that ONNX's tests pass, are ignored."""
    ours = {name: value for name, value in options.items() if name in (compile.__kwdefaults__ or {})}
    return _Prepared(model, {"target": _target(device), **ours})


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """The option `opset_version` is the latest by default."""
    helper, arrays = onnx.helper, dict(zip(filter(None, node.input), map(np.asarray, inputs), strict=True))
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape) for n, a in arrays.items()
    ]
    graph = helper.make_graph(
        [node], "node", declared, [helper.make_empty_tensor_value_info(n) for n in node.output if n]
    )
    opset = helper.make_opsetid("", options.get("opset_version", onnx.defs.onnx_opset_version()))
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device, **options)
