import json
import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper, parser
from tensorboard.compat.proto import graph_pb2, types_pb2
from tensorboard.util.tensor_util import make_tensor_proto

import tuner
from support import assert_same_bits, noise, shared
from tuner import onnx_backend, ops


def model(text, opset=18):
    return parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "mine" : 1]> {text}')


EXPORTED = """exported (float[n, 2, h, w] x, float[n, 2, H, W] like) => (float[] y) {
    own = Shape(x)
    zero = Constant <value = int64[1] {0}> ()
    two = Constant <value = int64[1] {2}> ()
    four = Constant <value = int64[1] {4}> ()
    leading = Slice(own, zero, two)
    other = Shape(like)
    lengths = Slice(other, two, four)
    real = Cast <to = 1> (lengths)
    floored = Floor(real)
    whole = Cast <to = 7> (floored)
    sizes = Concat <axis = 0> (leading, whole)
    resized = Resize <mode = "linear", coordinate_transformation_mode = "pytorch_half_pixel"> (x, , , sizes)
    y = Add(resized, like)
}"""


def exported(x, like):
    return ops.resize(x, like.shape, mode="linear", coordinate_transformation_mode="pytorch_half_pixel") + like


def test_shape_arithmetic_folds_and_symbols_are_bound(target):
    x, like = noise((3, 2, 5, 7)), noise((3, 2, 9, 16))
    compiled = tuner.compile(model(EXPORTED, 13), x, like, target=target)
    assert [kernel.name for kernel in compiled.kernels] == ["resize+add"]
    np.testing.assert_allclose(compiled(x, like), exported(x, like), atol=1e-6)


def test_a_model_takes_open_dimensions():
    spec = tuner.Spec((1, 2, None, None), "float32")
    compiled = pickle.loads(pickle.dumps(tuner.compile(model(EXPORTED, 13), spec, spec)))
    for size in (3, 40):
        x, like = noise((1, 2, 5, size)), noise((1, 2, 2 * size, 16))
        np.testing.assert_allclose(compiled(x, like), exported(x, like), atol=1e-6)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ([noise((1, 2, 3, 3))], "1 inputs were given"),
        ([noise((1, 2, 3, 3)), noise((2, 2, 3, 3))], "'n' is 1 elsewhere"),
        ([noise((1, 3, 3, 3))] * 2, "float32:1x3x3x3 was given"),
        ([noise((1, 2, 3, 3), "float64")] * 2, "cast it"),
    ],
)
def test_inputs_that_do_not_fit(inputs, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.compile(model(EXPORTED, 13), *inputs)


@pytest.mark.parametrize(
    ("opset", "node", "expected"),
    [
        (7, "Upsample <scales = [1.0, 2.0]> (x)", [0, 0, 1, 1, 2, 2, 3, 3]),
        (9, 'Upsample <mode = "linear"> (x, twice)', [0, 0.5, 1, 1.5, 2, 2.5, 3, 3]),
        (10, "Resize(x, less)", [0, 2]),
        (10, "Resize(x, twice)", [0, 0, 1, 1, 2, 2, 3, 3]),
        (11, 'Resize <coordinate_transformation_mode = "tf_half_pixel_for_nn"> (x, none, none, sizes)', [1, 3]),
        (11, 'Resize <mode = "linear"> (x, none, less)', [1 / 3, 2]),
        (19, 'Resize <mode = "linear", coordinate_transformation_mode = "align_corners"> (x, , , sizes)', [0, 3]),
        (9, "Slice <starts = [1], ends = [99], axes = [1]> (x)", [1, 2, 3]),
        (9, "Pad <pads = [0, 1, 0, -1], value = 7.0> (x)", [7, 0, 1, 2]),
        (9, "Clip <max = 2.0> (x)", [0, 1, 2, 2]),
        (11, "Squeeze <axes = [0]> (x)", [0, 1, 2, 3]),
    ],
)
def test_each_versions_form(opset, node, expected):
    stored = "float[2] twice = {1, 2}, float[2] less = {1, 0.6}, int64[2] sizes = {1, 2}"
    proto = model(f"g (float[1, 4] x) => (float[] y) <{stored}> {{ y = {node} }}", opset)
    proto.graph.initializer.append(numpy_helper.from_array(np.zeros(0, "float32"), "none"))
    np.testing.assert_allclose(tuner.compile(proto)([[0, 1, 2, 3]]).ravel(), expected, 1e-6)


def test_an_input_that_is_a_setting_is_pinned():
    proto, x = model("g (float[2] x, float[1] scales) => (float[] y) { y = Resize(x, , scales) }"), noise([2])
    compiled = tuner.compile(proto, x, [2])
    assert compiled(x, [2]).shape == (4,)
    with pytest.raises(ValueError, match=r"scales sets a shape, and was \[2.0\]"):
        compiled(x, [3])
    with pytest.raises(tuner.TunerError, match="scales depends on an input"):
        tuner.compile(proto)
    prepared = onnx_backend.prepare(proto)
    assert [prepared.run({"scales": [n], "x": x})["y"].size for n in (2, 3, 2)] == [4, 6, 4]


def test_nonzero_feeds_other_nodes():
    proto = model("""g (float[4, 5] x) => (float[] y) <float zero = {0}> {
        mask = Greater(x, zero)
        found = NonZero(mask)
        rows = Transpose(found)
        y = GatherND(x, rows)
    }""")
    assert_same_bits(tuner.compile(proto)(x := noise((4, 5))), x[x > 0])


def test_one_error_lists_every_unsupported_operator():
    proto = model(
        "g (float[2] x) => (float[] y) { a = Det(x) \n b = mine.Relu(a) \n c = Det(b) \n y = ImageDecoder(c) }"
    )
    with pytest.raises(
        tuner.TunerError, match=r"'Det' \(2 nodes\), 'ImageDecoder' \(1 node\), 'mine.Relu' \(1 node\)$"
    ):
        tuner.compile(proto)
    assert not onnx_backend.is_compatible(proto)


def test_external_data_loads(tmp_path):
    proto, weights = model("g (float[300] x) => (float[] y) { y = Mul(x, w) }"), noise([300])
    proto.graph.initializer.append(numpy_helper.from_array(weights, "w"))
    onnx.save(proto, path := tmp_path / "é m.onnx", save_as_external_data=True, location="weights.bin")
    assert_same_bits(tuner.compile(path)(weights), weights * weights)
    with pytest.raises(tuner.TunerError, match="pass the model's path"):
        tuner.compile(onnx.load(path, load_external_data=False))
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(tuner.TunerError, match=r"é m\.onnx.*weights\.bin"):
        tuner.compile(path)


@pytest.mark.parametrize(
    ("text", "opset", "message"),
    [
        ("g (bfloat16[2] x) => (float[] y) { y = Abs(x) }", 18, "input 'x': its type is BFLOAT16"),
        ("g (float[2] x) => (float[] y) { y = Abs(z) }", 18, "Abs node 'y': 'z' is not an input"),
        ("g (float[2] x) => (float[] y) { y = Abs <mystery = 1> (x) }", 18, "mystery"),
        ("g (float[2] x) => (float[] y) { y = Add(x, x) }", 6, "has opset 6"),
        ("g (float[2] x) => (float[] y) { y = Add(x, x) }", 999, "has opset 999"),
    ],
)
def test_a_bad_model_is_named_with_the_cause(text, opset, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.compile(model(text, opset))


@pytest.mark.parametrize("name", ["m.onnx", "m.pb", "m.h5"])
@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs.github.com/spec/v1\n"])
def test_a_file_that_is_no_model(name, content, tune, tmp_path):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    status, _, message = tune("run", name)
    assert (status, name in message) == (2, True)


def test_tune_run_tunes_each_distinct_kernel_of_a_model_once(tune, tmp_path, db):
    proto = model("""g (float[n, 40] x, int64[9] i) => (float[] y) <int64 axis = {0}> {
        a = CumSum(x, axis)
        b = CumSum(a, axis)
        c = CumSum(b, axis)
        d = Gather(c, i)
        y = Sigmoid(d)
    }""")
    onnx.save(proto, tmp_path / "m.onnx")
    status, printed, _ = tune("run", "m.onnx", "float32:30x40", "int64:9", "--trials", 6, "--json")
    kernels = json.loads(printed)["kernels"]
    assert (status, [(k["name"], k["failed"]) for k in kernels]) == (0, [("cumsum", 0), ("take+sigmoid", 0)])
    compiled = tuner.compile(tmp_path / "m.onnx", noise((30, 40)), np.arange(9), db=db, strict=True)
    assert [bool(kernel.seconds) for kernel in compiled.kernels] == [True] * 4


def test_tune_run_takes_a_function_in_a_file(tune, tmp_path):
    (tmp_path / "kernels.py").write_text(
        "from tuner import ops\nprint('loading')\n"
        "def masked(x, m): return ops.gather_nd(x, ops.argwhere(m))\ndef broken(x): return x.nonsense\n"
    )
    status, printed, _ = tune("run", "kernels.py:masked", "float32:9x9", "bool:9x9", "--trials", 4, "--json")
    assert (status, [(k["name"], k["failed"]) for k in json.loads(printed)["kernels"]]) == (
        0,
        [("argwhere", 0), ("gather_nd", 0)],
    )
    for what, message in [
        ("kernels.py:broken", "line 4: AttributeError"),
        ("kernels.py:maskd", "'masked'"),
        ("no.py:f", "no such"),
    ]:
        status, _, printed = tune("run", what, "float32:9")
        assert (status, message in " ".join(printed.split())) == (2, True)


@pytest.mark.parametrize("name", ["legacy_resizes", "masked_upsample", "rows_and_indices"])
def test_recorded_tensorflow_graphs(name, target):
    path = shared(f"cases/tf_graphs/{name}.pb")
    arrays, order = (
        np.load(path.with_suffix(".npz")),
        [n.name for n in graph_pb2.GraphDef.FromString(path.read_bytes()).node],
    )
    inputs, expected = ([arrays[key] for n in order if (key := f"{side}:{n}") in arrays] for side in ("in", "out"))
    results = tuner.compile(path, target=target)(*inputs)
    for actual, wanted in zip(results if len(expected) > 1 else [results], expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 0, 2e-5 * (wanted.dtype.kind == "f"), strict=True)


def frozen(path, *nodes):
    """Each node is a name, then an array for a constant, a Spec for a placeholder, or an operator with its inputs."""
    graph = graph_pb2.GraphDef()
    for name, what, *rest in nodes:
        node = graph.node.add(name=name, op=what if isinstance(what, str) else "Const")
        if isinstance(what, tuner.Spec):
            node.op, node.attr["dtype"].type = "Placeholder", make_tensor_proto(np.zeros(1, what.dtype)).dtype
            for length in what.shape:
                node.attr["shape"].shape.dim.add(size=length or -1)
        elif isinstance(what, str):
            node.input.extend(rest[0].split())
            for key, value in (rest[1] if rest[1:] else {}).items():
                setattr(node.attr[key], "type" if key == "DstT" else "b" if value is True else "i", value)
        else:
            node.attr["value"].tensor.CopyFrom(make_tensor_proto(what))
    path.write_bytes(graph.SerializeToString())
    return path


def test_the_three_forms_of_tf_where_keep_nan_and_negative_zero(tmp_path):
    spec = tuner.Spec((2, 2), "float32")
    path = frozen(
        tmp_path / "g.pb",
        ("by_rows", "Select", "c a b:0 ^wait"),
        ("c", tuner.Spec((2,), "bool")),
        ("a", spec),
        ("b", spec),
        ("wait", "NoOp", ""),
        ("by_columns", "SelectV2", "c a b"),
        ("found", "Where", "a"),
    )
    c, a, b = np.array([True, False]), np.array([[-0.0, 1], [np.nan, 0]], "float32"), np.full((2, 2), np.inf, "float32")
    expected = np.where(c[:, None], a, b), np.where(c, a, b), np.argwhere(a)
    for actual, wanted in zip(tuner.compile(path)(c, a, b), expected, strict=True):
        assert_same_bits(actual, wanted)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [({}, [0, 2, 4, 4]), ({"align_corners": True}, [0, 4 / 3, 8 / 3, 4]), ({"half_pixel_centers": True}, [0, 1, 3, 4])],
)
def test_a_tensorflow_resize_to_a_computed_size(flags, expected, tmp_path):
    path = frozen(
        tmp_path / "g.pb",
        ("x", tuner.Spec((1, None, None, 1), "uint8")),
        ("shape", "Shape", "x"),
        *((name, np.array([n], "int32")) for name, n in (("one", 1), ("three", 3))),
        ("lengths", "StridedSlice", "shape one three one"),
        ("factors", np.array([1, 2], "int32")),
        ("size", "Mul", "lengths factors"),
        ("y", "ResizeBilinear", "x size", flags),
        ("z", "Cast", "y", {"DstT": types_pb2.DT_DOUBLE}),
    )
    x = np.array([0, 4], "uint8").reshape(1, 1, 2, 1)
    np.testing.assert_allclose(tuner.compile(path, x)(x).ravel(), expected, 1e-6)


@pytest.mark.parametrize(
    ("op", "dtype", "inputs", "expected"),
    [
        ("FloorDiv", "float32", [[1, -1, np.inf], [0.1, np.inf, 2]], [10, -0.0, np.inf]),
        ("FloorDiv", "float64", [[1], [0.1]], [10]),
        ("FloorDiv", "int64", [[-7, 2**62 + 1], [2, 1]], [-4, 2**62 + 1]),
        ("FloorMod", "float32", [[-7, 7, -4], [2, -2, 2]], [1, -1, -0.0]),
        ("FloorMod", "uint8", [[255], [2]], [1]),
        ("AddN", "float16", [[60000, 2048], [60000, 1], [-60000, 1]], [60000, 2050]),
        ("SquaredDifference", "float16", [[100], [0.03]], [(100 - 0.03) ** 2]),
        ("Rsqrt", "float16", [np.arange(1, 99)], np.arange(1, 99) ** -0.5),
        ("LeakyRelu", "float16", [-np.arange(1, 99)], -np.arange(1, 99) * 0.2),
        ("ClipByValue", "float32", [[0, 9], [5], [3]], [5, 5]),
        ("Reciprocal", "int32", [[1, -1, -2]], [1, -1, 0]),
        ("Log1p", "float32", [[1e-20]], [1e-20]),
        ("Expm1", "float32", [[1e-20]], [1e-20]),
    ],
)
def test_tensorflows_arithmetic(op, dtype, inputs, expected, tmp_path):
    arrays = {f"x{n}": np.array(each, dtype) for n, each in enumerate(inputs)}
    placeholders = ((name, tuner.Spec(x.shape, dtype)) for name, x in arrays.items())
    path = frozen(tmp_path / "g.pb", *placeholders, ("y", op, " ".join(arrays)))
    assert_same_bits(tuner.compile(path)(*arrays.values()), np.array(expected, dtype))


@pytest.mark.parametrize(("axis", "batch_dims"), [(1, 1), (2, 1), (-1, -2)])
def test_a_tensorflow_gather_in_batches(axis, batch_dims, tmp_path):
    x, indices = noise((2, 3, 4, 5)), np.arange(12).reshape(2, 3, 2) % 5 % 3
    nodes = ("x", tuner.Spec(x.shape, x.dtype)), ("i", indices), ("axis", np.array(axis))
    path = frozen(tmp_path / "g.pb", *nodes, ("y", "GatherV2", "x i axis", {"batch_dims": batch_dims}))
    assert_same_bits(tuner.compile(path)(x), [np.take(x[n], indices[n], axis % 4 - 1) for n in range(2)])


def test_one_error_lists_every_unsupported_tensorflow_operator(tmp_path):
    path = frozen(tmp_path / "g.pb", ("x", tuner.Spec((2,), "float32")), ("a", "FFT", "x"), ("b", "TopKV2", "a"))
    with pytest.raises(tuner.TunerError, match=r"'FFT' \(1 node\), 'TopKV2' \(1 node\)"):
        tuner.compile(path)


def test_the_backends_interface():
    assert (onnx_backend.supports_device("CPU"), onnx_backend.supports_device("TPU")) == (True, False)
    node = helper.make_node("Split", ["x"], ["a", "b"], num_outputs=2)
    assert [part.tolist() for part in onnx_backend.run_node(node, [np.arange(3)])] == [[0, 1], [2]]
