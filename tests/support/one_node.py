"""ONNX models of one node."""

import numpy as np
from onnx import helper, numpy_helper

import tuner


def one_node(operator, *operands, opset=21, outputs=1, **attributes):
    """The model and its inputs. An array is an input, a list is an int64 constant, and a tuple holds any constant."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    inputs = {n: np.asarray(x) for n, x in zip(names, operands, strict=True) if isinstance(x, np.ndarray | np.generic)}
    graph = helper.make_graph(
        [helper.make_node(operator, names, results := [f"y{n}" for n in range(outputs)], **attributes)],
        operator,
        [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for n, x in inputs.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results],
        [
            numpy_helper.from_array(np.array(x, "int64") if isinstance(x, list) else np.asarray(x[0]), name)
            for name, x in zip(names, operands, strict=True)
            if isinstance(x, list | tuple)
        ],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10), inputs


def run_node(*node, target=None, **attributes):
    model, inputs = one_node(*node, **attributes)
    return tuner.compile(model, *inputs.values(), target=target)(*inputs.values())
