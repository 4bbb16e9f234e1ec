"""Small ONNX models."""

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper, parser

import tuner


def one_node(operator, *operands, opset=21, outputs=1, domain="", **attributes):
    """The model and its inputs. An array is an input, a list is an int64 constant, and a tuple holds any constant."""
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    inputs = {n: np.asarray(x) for n, x in zip(names, operands, strict=True) if isinstance(x, np.ndarray | np.generic)}
    graph = helper.make_graph(
        [helper.make_node(operator, names, results := [f"y{n}" for n in range(outputs)], domain=domain, **attributes)],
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
    imports = [helper.make_opsetid("", opset), *[helper.make_opsetid(domain, 1)] * bool(domain)]
    return helper.make_model(graph, opset_imports=imports, ir_version=10), inputs


def run_node(*node, target=None, **attributes):
    model, inputs = one_node(*node, **attributes)
    return tuner.compile(model, *inputs.values(), target=target)(*inputs.values())


def beside_runtime(model, *calls, target=None, atol=1e-5, compiled=None):
    """Compiles a model once, with its own open lengths, and compares each call's results with ONNX Runtime's."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    compiled = compiled or tuner.compile(model, target=target)
    for call in calls:
        feed = {name: np.asarray(x, spec.dtype) for (name, spec), x in zip(compiled.inputs.items(), call, strict=True)}
        for (name, actual), expected in zip(compiled.run(feed).items(), session.run(None, feed), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            np.testing.assert_allclose(actual, expected, 1e-5, atol, err_msg=name)
    return compiled


def parsed(text, opset=21):
    return parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}]> {text}')
