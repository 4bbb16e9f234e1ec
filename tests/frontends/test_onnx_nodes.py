"""ONNX's own node tests: every one whose operators are imported, and whose tensors are of dtypes that we have."""

import copy
import os
import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tuner
from tuner import onnx_backend
from tuner.frontends.onnx.operators import FUSED, OPERATORS, RANDOM, SEQUENCES
from tuner.frontends.onnx.quantised import QUANTISED, RUNTIME_QUANTISED
from tuner.frontends.onnx.tensors import NARROW_CODES
from tuner.graph.spec import NUMBERS

TYPES = {onnx.helper.np_dtype_to_tensor_dtype(dtype) for dtype in NUMBERS}
SHARDS = 16
WHOLE = ("Resize", "Upsample", "Where", "NonZero", *QUANTISED)
LEFT_OUT = re.compile(
    "test_training_dropout|test_bernoulli"  # these expect NumPy's random numbers
    "|test_scan_sum$"  # the Scan of opset 8
    # The tolerances of the others are beyond their graphs' arithmetic; docs/models.md has the details.
    "|small_log_probability.*_expanded|test_attention_4d_causal_fp16_expanded|test_dft_inverse"
)
NEEDS_FIXED = re.compile("is not known while tracing|depends on an input, which has no value")
"""Why a model may refuse open lengths: weights, windows and ranks are fixed, and a setting must be given."""


def applies(case):
    graph = case.model.graph
    types = [value.type.tensor_type.elem_type for value in (*graph.input, *graph.output)]
    types += [each.i for node in graph.node for each in node.attribute if each.name == "to"]
    known = TYPES.union(NARROW_CODES) if graph.node[0].op_type in QUANTISED else TYPES
    return known.issuperset(types) and not LEFT_OUT.search(case.name) and onnx_backend.is_compatible(case.model)


@pytest.fixture(scope="session")
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


@pytest.fixture(scope="session")
def cases(all_cases):
    return sorted(filter(applies, all_cases), key=lambda case: case.name)


def as_arrays(values):
    return [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x) for x in values]


def chosen(cases, target):
    """A sample, where all would take too long. TUNER_TEST_EFFORT adds the rest.

    The CPU gets a third of the cases that spell an operator out in others. OpenCL builds slowly, so it gets none of
    those, each operator's first case, and a twelfth of the rest.
    """
    is_whole, plain = "TUNER_TEST_EFFORT" in os.environ, [case for case in cases if "_expanded" not in case.name]
    if target != "opencl":
        return plain + [case for case in cases if "_expanded" in case.name][:: 1 if is_whole else 3]
    firsts = {node.op_type: case.name for case in reversed(plain) for node in case.model.graph.node}.values()
    return [case for number, case in enumerate(plain) if is_whole or number % 12 == 0 or case.name in firsts]


@pytest.mark.sweep(SHARDS)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(cases, target, shard):
    failures, own = {}, chosen(cases, target)[shard::SHARDS]
    for case in own:
        try:
            prepared = onnx_backend.prepare(case.model, target=target)
            for inputs, outputs in case.data_sets:
                Runner.assert_similar_outputs(as_arrays(outputs), prepared.run(as_arrays(inputs)), case.rtol, case.atol)
        except Exception as error:
            failures[case.name] = f"{type(error).__name__}: {error}"[:500]
    assert own
    assert failures == {}


def with_open_lengths(case):
    """Compiles the case with each axis of its first input open, and of any other input that has that shape."""
    inputs = as_arrays(case.data_sets[0][0])
    spec = tuner.Spec([f"n{axis}" for axis in range(inputs[0].ndim)], inputs[0].dtype)
    given = [spec if (x.shape, x.dtype) == (inputs[0].shape, inputs[0].dtype) and x.ndim else x for x in inputs]
    model = copy.deepcopy(case.model)
    for value in (*model.graph.input, *model.graph.output, *model.graph.value_info):
        value.type.tensor_type.ClearField("shape")
    results = tuner.compile(model, *given)(*inputs)
    return results if isinstance(results, tuple) else [results]


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(0, SHARDS, 1 if "TUNER_TEST_EFFORT" in os.environ else 8))
def test_node_cases_with_open_lengths(cases, shard):
    failures, own = {}, [case for case in chosen(cases, "cpu")[shard::SHARDS] if case.model.graph.input]
    for case in own:
        try:
            Runner.assert_similar_outputs(
                as_arrays(case.data_sets[0][1]), with_open_lengths(case), case.rtol, case.atol
            )
        except Exception as error:
            if not NEEDS_FIXED.search(str(error)):
                failures[case.name] = f"{type(error).__name__}: {error}"[:500]
    assert failures == {}


@pytest.mark.slow
def test_the_cases_cover_every_operator(cases, all_cases):
    covered = {node.op_type for case in chosen(cases, "opencl") for node in case.model.graph.node}
    assert covered >= OPERATORS.keys() - {
        *SEQUENCES,
        *RANDOM,
        *FUSED,
        *RUNTIME_QUANTISED,
    }  # those have tests of their own
    assert all(
        applies(case) for case in all_cases if [node.op_type in WHOLE for node in case.model.graph.node] == [True]
    )
    assert len(cases) >= 1850
