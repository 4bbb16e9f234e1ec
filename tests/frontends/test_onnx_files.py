"""The ways in which a valid ONNX file may be put together."""

import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from onnxruntime.transformers import float16

import tuner
from one_node import one_node
from support import assert_same_bits, noise
from tuner import onnx_backend

X = np.float32([-1, 2])


def model(text, imports='"" : 18'):
    return parser.parse_model(f'<ir_version: 10, opset_import: [{imports}, "mine" : 1]> {text}')


def function(text, opset=18):
    return f'<domain: "mine", opset_import: ["" : {opset}, "mine" : 1]> {text}'


def calling(nodes, *functions):
    return model(f"g (float[2] x) => (float[] y) {{ {nodes} }}" + "".join(functions))


LEAKY = function("Leaky <slope: float = 0.5> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }")
OUTER = function("Outer <amount> (x) => (y) { y = mine.Leaky <slope: float = @amount> (x) }")
BARE = function("Bare <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }")
BOUNDED = function("Bounded (x, low, high) => (y, z) { y = Clip(x, low, high) \n z = Neg(y) }")


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("y = mine.Leaky(x)", [-0.5, 2]),
        ("a = mine.Leaky <slope = 3.0> (x) \n y = mine.Leaky(a)", [-1.5, 2]),
        ("y = mine.Outer(x)", [-0.5, 2]),
        ("y = mine.Outer <amount = 4.0> (x)", [-4, 2]),
        ("y = mine.Bare(x)", [-0.01, 2]),
        ("z = Constant <value = float {1}> () \n y = mine.Bounded(x, z)", [1, 2]),
        ('z = Constant <value = float {1}> () \n "", y = mine.Bounded(x, "", z)', [1, -1]),
    ],
)
def test_functions_take_default_attributes_and_optional_inputs(nodes, expected):
    assert_same_bits(tuner.compile(calling(nodes, LEAKY, OUTER, BARE, BOUNDED))(X), np.float32(expected))


def test_a_function_keeps_the_meaning_of_its_own_opset():
    old = function("Old (x) => (y) { a = Unsqueeze <axes = [0, 2]> (x) \n y = Softmax(a) }", 11)
    assert tuner.compile(calling("a = mine.Old(x) \n y = Softmax(a)", old))(X).tolist() == [[[1], [1]]]
    assert tuner.compile(calling("y = mine.Old(x)", old))(X * 0).tolist() == [[[0.5], [0.5]]]


def test_overloads_are_told_apart():
    proto = calling("y = mine.F(x)", function("F (x) => (y) { y = Abs(x) }"), function("F (x) => (y) { y = Neg(x) }"))
    proto.functions[0].overload = proto.graph.node[0].overload = "other"
    assert_same_bits(tuner.compile(proto)(X), abs(X))


@pytest.mark.parametrize("imports", ['"" : 11, "" : 13', '"" : 13, "" : 11', '"" : 11, "ai.onnx" : 13'])
def test_the_highest_import_of_a_domain_counts(imports):
    proto = model("g (float[1, 2, 2] x) => (float[] y) { y = Softmax(x) }", imports)
    assert tuner.compile(proto)(np.zeros((1, 2, 2), "float32")).ravel().tolist() == [0.5] * 4


def test_nodes_may_come_in_any_order():
    backwards = function("F (x) => (y) { y = Neg(a) \n a = Abs(x) }")
    assert_same_bits(tuner.compile(calling("y = Add(b, a) \n b = mine.F(a) \n a = Mul(x, x)", backwards))(X), X * X * 0)


def test_a_model_from_onnx_runtimes_float16_converter():
    """It appends the casts of the inputs after the nodes that read them."""
    proto = model("g (float[2] x) => (float[2] y) { a = Softplus(x) \n y = Mul(a, x) }")
    converted = float16.convert_float_to_float16(proto, keep_io_types=True)
    np.testing.assert_allclose(tuner.compile(converted)(X), np.logaddexp(0, X) * X, 1e-3)


DOUBLING = [function(f"F{n} (x) => (y) {{ a = mine.F{n + 1}(x) \n y = mine.F{n + 1}(a) }}") for n in range(40)]


@pytest.mark.parametrize(
    ("nodes", "functions", "message"),
    [
        ("y = Abs(a) \n a = Abs(y)", [], "depends on its own result"),
        ("y = Abs(x) \n y = Neg(x)", [], "'y' is also written by Abs"),
        ("y = mine.F(x)", [function("F (x) => (y) { y = mine.F(x) }")], "calls itself"),
        ("y = mine.Leaky(x, x)", [LEAKY], "more inputs or outputs than its function"),
        ("y = mine.F(x)", [function("F (x) => (y) { y = Abs(x) }", 999)], "has opset 999"),
        pytest.param("y = mine.F0(x)", DOUBLING, "over 100,000 nodes", marks=pytest.mark.slow),
    ],
)
def test_a_graph_that_cannot_run_is_refused(nodes, functions, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.compile(calling(nodes, *functions))


def sparse(indices):
    parts = numpy_helper.from_array(np.float32([5, 7]), "w"), numpy_helper.from_array(np.int64(indices))
    return helper.make_sparse_tensor(*parts, [2, 2])


@pytest.mark.parametrize("indices", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_tensors(indices):
    stored, constant = calling("y = Add(x, w)"), calling("y = Add(x, w)")
    stored.graph.sparse_initializer.append(sparse(indices))
    constant.graph.node.append(helper.make_node("Constant", [], ["w"], sparse_value=sparse(indices)))
    for proto in (stored, constant):
        assert tuner.compile(proto)(X).tolist() == [[-1, 7], [6, 2]]
    stored.graph.sparse_initializer[0].CopyFrom(sparse(np.negative(indices)))
    with pytest.raises(tuner.TunerError, match="malformed"):
        tuner.compile(stored)


DEFAULTS = """g (float[2] w, float[2] x, float[2] b) => (float[] y) <float[2] w = {2, 2}, float[2] b = {1, 1}> {
    a = Mul(x, w)
    y = Add(a, b)
}"""


def test_an_initializer_that_is_an_input_may_be_overridden():
    prepared, ten = onnx_backend.prepare(model(DEFAULTS)), np.float32([10, 10])
    for inputs, expected in [
        ([X], [-1, 5]),
        ({"x": X, "b": ten}, [8, 14]),
        ({"x": X, "w": ten}, [-9, 21]),
        ([ten, X], [-9, 21]),
        ([ten, X, ten], [0, 30]),
        ({"x": X}, [-1, 5]),
    ]:
        assert prepared.run(inputs)[0].tolist() == expected
    with pytest.raises(tuner.TunerError, match=r"takes \['w \(optional\)', 'x', 'b \(optional\)'\]"):
        prepared.run({"w": ten})
    assert tuner.compile(model(DEFAULTS), ten, X, ten)(ten, X, ten).tolist() == [0, 30]


@pytest.mark.parametrize("operator", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_empty_attributes_of_a_window_are_left_out(operator):
    operands = [noise((1, 1, 5)), *[noise((1, 1, 2))] * ("Conv" in operator)]
    plain, empty = (one_node(operator, *operands, kernel_shape=[2], pads=[1, 0])[0] for _ in range(2))
    empty.graph.node[0].attribute.extend(
        [
            helper.make_attribute("auto_pad", ""),
            helper.make_attribute("strides", [], attr_type=onnx.AttributeProto.INTS),
        ]
    )
    assert_same_bits(tuner.compile(empty)(*operands), tuner.compile(plain)(*operands))


def saved(folder, location="weights.bin", **entries):
    """A model that multiplies by 3 and adds 4, which are stored in `location`."""
    proto = calling("a = Mul(x, w) \n y = Add(a, b)")
    tensors = [onnx.TensorProto(name=name, data_type=1, data_location=onnx.TensorProto.EXTERNAL) for name in "wb"]
    for offset, tensor in zip((0, 4), tensors, strict=True):
        for key, value in {"location": location, "offset": offset, **entries}.items():
            tensor.external_data.add(key=key, value=str(value))
    proto.graph.initializer.append(tensors[0])
    proto.graph.node.append(helper.make_node("Constant", [], ["b"], value=tensors[1]))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    np.float32([3, 4]).tofile(folder / "weights.bin")
    return folder / "model.onnx"


def test_external_data_loads_from_a_hugging_face_cache(tmp_path):
    snapshot, blobs = tmp_path / "snapshots" / "0123" / "onnx", tmp_path / "blobs"
    blobs.mkdir()
    for path, blob in [(saved(snapshot), "aa"), (snapshot / "weights.bin", "bb")]:
        path.rename(blobs / blob)
        path.symlink_to(f"../../../blobs/{blob}")
    assert tuner.compile(snapshot / "model.onnx")(X).tolist() == [1, 10]


def test_external_data_loads_through_other_links(tmp_path):
    path = saved(tmp_path / "real")
    os.link(path.with_name("weights.bin"), tmp_path / "hard link")
    (tmp_path / "folder").symlink_to("real")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "latest.onnx").symlink_to(path)
    for name in ("folder/model.onnx", "elsewhere/latest.onnx"):
        assert tuner.compile(tmp_path / name)(X).tolist() == [1, 10]


@pytest.mark.parametrize("location", ["../model-2/weights.bin", "{}/model-2/weights.bin", "link", "up/weights.bin"])
def test_external_data_outside_the_folder_is_refused(location, tmp_path):
    saved(tmp_path / "model-2")
    path = saved(tmp_path / "model", location.format(tmp_path))
    path.with_name("link").symlink_to("../model-2/weights.bin")
    path.with_name("up").symlink_to("../model-2")
    with pytest.raises(tuner.TunerError, match="outside the model's folder"):
        tuner.compile(path)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "pipe"}, "no such file"),
        ({"location": "loop"}, "'loop'"),
        ({"offset": 6}, "is it whole"),
        ({"length": -1}, "is it whole"),
        ({"length": 2**60}, "is it whole"),
    ],
)
def test_external_data_that_cannot_be_read(entries, message, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(tuner.TunerError, match=message):
        tuner.compile(saved(tmp_path, **entries))
