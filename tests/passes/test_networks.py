"""Layers together: what fuses, which layout lies between them, and what is never stored."""

import runpy
from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

import tuner
from support import QUICK_ON_BOTH, ROOT, noise
from tuner import ops


def weights(*shape):
    return noise(shape, seed=sum(shape)) / np.float32(np.prod(shape[1:]) ** 0.5)


def network(x, ops=ops):
    x = ops.relu(ops.conv(x, weights(16, 3, 3, 3), weights(16), pads=1) * weights(16, 1, 1))
    x = ops.max_pool(x, 2, strides=2)
    y = ops.conv(x, weights(16, 1, 3, 3), pads=1, group=16)
    y = y * ops.clip(y + 3, 0, 6)
    x = ops.relu(ops.conv(y, weights(16, 16, 1, 1)) + x)
    x = x * ops.sigmoid(ops.conv(x.mean((2, 3), keepdims=True), weights(16, 16, 1, 1)))
    large = [ops.resize(x, scales=(2, 2), axes=(2, 3)), ops.conv_transpose(x, weights(16, 9, 2, 2), strides=2)]
    y = ops.conv(ops.concatenate(large, 1), weights(10, 25, 3, 3))
    return y, ops.softmax(ops.layer_norm(y.reshape(2, 10, -1).transpose(0, 2, 1)) @ weights(10, 7))


def by_onnx_runtime(op_type, *inputs, **attributes):
    arrays = {f"x{n}": x for n, x in enumerate(inputs) if x is not None}
    node = helper.make_node(op_type, [f"x{n}" * (x is not None) for n, x in enumerate(inputs)], ["y"], **attributes)
    declared = [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, x.shape) for name, x in arrays.items()]
    graph = helper.make_graph([node], "layer", declared, [helper.make_empty_tensor_value_info("y")])
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 18)])
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, arrays)[0]


# The same layers, with none of our code.
PEERS = SimpleNamespace(
    conv=lambda *inputs, pads=0, group=1: by_onnx_runtime("Conv", *inputs, pads=[pads] * 4, group=group),
    conv_transpose=lambda x, w, strides: by_onnx_runtime("ConvTranspose", x, w, strides=[strides] * 2),
    max_pool=lambda x, size, strides: by_onnx_runtime("MaxPool", x, kernel_shape=[size] * 2, strides=[strides] * 2),
    resize=lambda x, scales, axes: by_onnx_runtime("Resize", x, None, np.array(scales, "float32"), axes=axes),
    layer_norm=lambda x: by_onnx_runtime("LayerNormalization", x, np.ones(x.shape[-1], "float32")),
    softmax=lambda x: by_onnx_runtime("Softmax", x),
    sigmoid=lambda x: by_onnx_runtime("Sigmoid", x),
    relu=lambda x: np.maximum(x, 0),
    clip=np.clip,
    concatenate=np.concatenate,
)
IMAGES = noise((2, 3, 14, 18))


@QUICK_ON_BOTH
def test_a_network_agrees_with_onnx_runtime(target):
    results = tuner.compile(network, IMAGES, target=target)(IMAGES)
    for actual, expected in zip(results, network(IMAGES, PEERS), strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-5 * np.ptp(expected), strict=True)


@pytest.mark.slow
def test_a_network_is_tuned_from_end_to_end(target, db):
    assert not any(k.failed for k in tuner.tune(network, IMAGES, target=target, db=db, trials=1).kernels)
    assert all(k.seconds for k in tuner.compile(network, IMAGES, target=target, db=db, strict=True).kernels)


def test_rounding_that_is_not_monotonic_after_a_layer_is_no_fault(db):
    def program(x):
        y = ops.conv(x, weights(16, 1, 3, 3), group=16)
        return y / 7 * 7 - y

    assert not tuner.tune(program, noise((1, 16, 50, 50)), db=db, trials=1).kernels[0].failed


def test_layers_keep_their_epilogues_and_their_channels_last():
    kernels = tuner.compile(network, IMAGES).kernels
    assert [(k.name, k.workload.output.shape) for k in kernels[:4]] == [
        ("conv+multiply+relu", (2, 14, 18, 16)),
        ("max_pool", (2, 7, 9, 16)),
        ("conv+add+clip+multiply", (2, 7, 9, 16)),
        ("conv+add+relu", (2, 7, 9, 16)),
    ]
    assert kernels[0].description.startswith("conv+multiply+relu float32:2x3x14x18 float32:16x3x3x3 ")
    assert " float32:2x16x7x9 float32:16x1x3x3 " in kernels[2].description
    assert " -> float32:2x16x7x9 " in kernels[2].description
    assert [slot.shape for slot in (kernels[0].plan.inputs[1], kernels[2].plan.inputs[1])] == [(1, 1, 27, 16), (9, 16)]
    assert all(k.workload.anchor is not None for k in kernels if "multiply" not in k.name)


def test_explain_ranks_kernels_by_their_share(db):
    def program(x):
        return (x @ weights(256, 256)).sum(1)

    x = noise((300, 256))
    assert "rough estimate for the 2 without" in tuner.compile(program, x, db=db).explain()
    tuner.tune(program, x, trials=2, db=db)
    compiled = tuner.compile(program, x, db=db)
    times = sorted(((k.seconds, k.name) for k in compiled.kernels), reverse=True)
    ranking = compiled.explain().splitlines()[4:6]
    expected = [[f"{seconds / (times[0][0] + times[1][0]):.1%}", f"{name},"] for seconds, name in times]
    assert [line.split()[:2] for line in ranking] == expected


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resized_scores_are_never_stored(target, mode):
    def large(x):
        return ops.resize(x, (160, 200), axes=(1, 2), mode=mode)

    x = noise((11, 20, 25))
    x[3, 1, 4], x[5, 18, 9] = np.inf, np.nan
    compiled = tuner.compile(lambda x: large(x).max(0), x, target=target)
    assert max(k.workload.output.nbytes for k in compiled.kernels) == 11 * 20 * 200 * 4
    np.testing.assert_allclose(compiled(x), large(x).max(0), atol=1e-6)
    both = tuner.compile(lambda x: (large(x).argmax(0), large(x)), x)(x)
    np.testing.assert_array_equal(both[0], both[1].argmax(0))


def test_squeezenet_agrees_with_onnxs_reference(target):
    """At a smaller size."""
    model = runpy.run_path(str(ROOT / "scripts" / "benchmarks" / "networks.py"))["with_random_weights"]("squeezenet")
    for axis in model.graph.input[0].type.tensor_type.shape.dim[2:]:
        axis.dim_value = 40
    model.graph.node.pop()  # the reference lacks this opset's softmax
    model.graph.output[0].name = model.graph.node[-1].output[0]
    x = noise((1, 3, 40, 40))
    (expected,) = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x})
    np.testing.assert_allclose(tuner.compile(model, target=target)(x), expected, atol=1e-5 * np.ptp(expected))


def test_weights_that_are_shared_outlive_their_first_use():
    text = """<ir_version: 9, opset_import: ["" : 18]> g (float[3, 4] x) => (float[3, 4] y) {
        turned = Transpose(w)   a = MatMul(x, turned)   again = Transpose(w)   b = MatMul(a, again)
        alias = Identity(w)     c = MatMul(b, w)        d = MatMul(c, alias)   y = MatMul(d, twin) }"""
    model, x, w = onnx.parser.parse_model(text), noise((3, 4)), noise((4, 4), seed=1)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(w, name) for name in ("w", "twin"))
    np.testing.assert_allclose(tuner.compile(model)(x), x @ w.T @ w.T @ w @ w @ w, atol=1e-5)


def test_explain_lists_equal_kernels_once():
    def program(x):
        for _ in range(30):
            x = ops.relu(x @ weights(16, 16))
        return x

    text = tuner.compile(program, noise((4, 16))).explain()
    assert text.splitlines()[1] == "1 distinct. Their configs: 30 default"
    assert (text.count("tile_rows") + text.count("tile_vectors") <= 2, "also kernel 2, 3, 4" in text) == (True, True)
