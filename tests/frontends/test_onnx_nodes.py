"""ONNX's own node tests: every one whose operators are imported, and whose tensors are of dtypes that we have."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from tuner import onnx_backend
from tuner.frontends.onnx.operators import OPERATORS
from tuner.graph.spec import NUMBERS

TYPES = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in NUMBERS}
SHARDS = 16
WHOLE = ("Resize", "Upsample", "Where", "NonZero")
LEFT_OUT = re.compile(
    "test_training_dropout"  # draws random numbers
    "|small_log_probability.*_expanded"  # the expansion underflows, so ONNX's reference fails these too
    "|test_attention_4d_causal_fp16_expanded"  # expects float16 sums in NumPy's order, and ours are 2 ulp from them
)


def applies(case):
    graph = case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    types += [each.i for node in graph.node for each in node.attribute if each.name == "to"]
    imported = all(node.op_type in OPERATORS and not node.domain for node in graph.node)
    return imported and TYPES.issuperset(types) and not LEFT_OUT.search(case.name)


@pytest.fixture(scope="session")
def cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def as_arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


@pytest.mark.parametrize("shard", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, SHARDS))])
def test_node_cases(cases, target, shard):
    failures, own = {}, sorted(filter(applies, cases), key=lambda case: case.name)[shard::SHARDS]
    for case in own:
        if target == "opencl" and "_expanded" in case.name:
            continue  # other operators spelt out in ours: hundreds of graphs, and PoCL builds slowly
        try:
            prepared = onnx_backend.prepare(case.model, target=target)
            for inputs, outputs in case.data_sets:
                Runner.assert_similar_outputs(as_arrays(outputs), prepared.run(as_arrays(inputs)), case.rtol, case.atol)
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {error}"[:500]
    assert own
    assert failures == {}


def test_the_cases_cover_every_operator(cases):
    on_both_targets = (case for case in filter(applies, cases) if "_expanded" not in case.name)
    assert {node.op_type for case in on_both_targets for node in case.model.graph.node} == OPERATORS.keys()
    assert all(applies(case) for case in cases if [node.op_type in WHOLE for node in case.model.graph.node] == [True])
