"""Quantised models, as ONNX Runtime's tools write them."""

import itertools

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import tuner
from one_node import beside_runtime, one_node, parsed, run_node
from support import assert_same_bits, lowered, noise
from tuner import ops
from tuner.frontends.onnx.tensors import NARROW_CODES

U8, I8 = quantization.QuantType.QUInt8, quantization.QuantType.QInt8
NETWORK = """net (float[N, 3, H, W] x) => (float[N, 10] y) <float[4] twice = {1, 1, 2, 2}> {
    a = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
    b = Relu (a)
    c = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (b)
    d = Conv <pads = [1, 1, 1, 1], group = 16> (c, w2, b2)
    e = Conv (d, w3)
    f = Conv <pads = [1, 1, 1, 1]> (c, w4, b4)
    g = Add (e, f)
    h = Sigmoid (g)
    i = Mul (g, h)
    j = Resize (i, "", twice)
    k = LeakyRelu (b)
    l = Concat <axis = 1> (j, k)
    m = AveragePool <kernel_shape = [2, 2]> (l)
    n = GlobalAveragePool (m)
    o = Flatten (n)
    y = Gemm <transB = 1> (o, w5, b5)
}"""
WEIGHTS = {"w1": (16, 3, 3, 3), "w2": (16, 1, 3, 3), "w3": (16, 16, 1, 1), "w4": (16, 16, 3, 3), "w5": (10, 32)}
WEIGHTS |= {"b1": (16,), "b2": (16,), "b4": (16,), "b5": (10,)}
ENCODER = """net (float[N, 64] x) => (float[N, 40] y) {
    a = MatMul (x, w1)
    b = Add (a, b1)
    c = Transpose (b)
    d = MatMul (b, c)
    e = Softmax (d)
    f = MatMul (e, b)
    y = MatMul (f, w2)
}"""
MATRICES = {"w1": (64, 96), "b1": (96,), "w2": (96, 40)}


def saved(text, shapes, folder):
    model = parsed(text)
    for seed, (name, shape) in enumerate(shapes.items()):
        model.graph.initializer.append(onnx.numpy_helper.from_array(noise(shape, seed=seed) / 4, name))
    onnx.save(model, folder / "float.onnx")
    return folder / "float.onnx"


def statically(original, x, **options):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": x}])

        def get_next(self):
            return next(self.feeds, None)

    quantization.quantize_static(original, path := original.with_name("static.onnx"), Reader(), **options)
    return path


def on_runtime(path, x):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or its sums saturate on AVX2
    return onnxruntime.InferenceSession(path, options).run(None, {"x": x})[0]


def assert_as_close_as_the_runtime(y, path, original, x):
    exact = on_runtime(original, x)
    assert np.linalg.norm(y - exact) <= 1.25 * np.linalg.norm(on_runtime(path, x) - exact) < 0.3 * np.linalg.norm(exact)


@pytest.mark.sweep(4, on_opencl=2)
@pytest.mark.parametrize(
    ("form", "activations", "weights"), [("QDQ", U8, I8), ("QDQ", I8, I8), ("QOperator", U8, I8), ("QDQ", U8, U8)]
)
def test_a_static_network_stays_narrow(target, tmp_path, form, activations, weights):
    original, x = saved(NETWORK, WEIGHTS, tmp_path), noise((3, 3, 12, 14))
    options = {"activation_type": activations, "weight_type": weights, "per_channel": weights == I8}
    path = statically(original, x, quant_format=quantization.QuantFormat[form], **options)
    compiled = tuner.compile(path, x, target=target)
    assert_as_close_as_the_runtime(compiled(x), path, original, x)
    workloads = [step.workload for step in lowered(path, [x]).steps]
    wide = [slot.shape for each in workloads[:-1] for slot in each.outputs if slot.dtype not in ("uint8", "int8")]
    assert wide == [(3, 1)] * (weights == U8), "only the sums of rows, for a zero point of the last layer's weights"
    sums = [each.nodes[each.anchor] for each in workloads if each.multiply_adds]
    assert [node.dtype for node in sums].count("int32") == 4, "all but the depthwise layer"


@pytest.mark.slow
def test_open_lengths_give_the_same_codes(tmp_path):
    x = noise((3, 3, 12, 14))
    path = statically(saved(NETWORK, WEIGHTS, tmp_path), x, activation_type=U8)
    tuner.compile(path, dims={"N": 3}).save(tmp_path / "saved")
    np.testing.assert_allclose(tuner.load(tmp_path / "saved")(x), tuner.compile(path, x)(x), 0, 0.02)


@pytest.mark.sweep(5, on_opencl=2)
@pytest.mark.parametrize("kind", ["dynamic", "dynamic unsigned", "optimised", "QDQ", "QOperator"])
def test_an_encoder(target, tmp_path, kind):
    original, x, path = saved(ENCODER, MATRICES, tmp_path), noise((19, 64)) / 4, tmp_path / "dynamic.onnx"
    if kind.startswith("Q"):
        path = statically(original, x, quant_format=quantization.QuantFormat[kind], activation_type=U8)
    else:
        quantization.quantize_dynamic(original, path, weight_type=U8 if "unsigned" in kind else I8, per_channel=True)
    if kind == "optimised":
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(tmp_path / "optimised.onnx")
        onnxruntime.InferenceSession(path, options)
        path = tmp_path / "optimised.onnx"
    assert_as_close_as_the_runtime(tuner.compile(path, target=target)(x), path, original, x)


@pytest.mark.sweep(4, on_opencl=2)
@pytest.mark.parametrize(
    ("form", "bits", "is_symmetric"), [("QOperator", 4, False), ("QDQ", 4, True), ("QOperator", 8, True)]
)
def test_weights_stay_narrow_in_a_saved_program(target, tmp_path, form, bits, is_symmetric):
    original = saved("net (float[N, 512] x) => (float[N, 1000] y) { y = MatMul (x, w) }", {"w": (512, 1000)}, tmp_path)
    options = {
        "bits": bits,
        "block_size": 64,
        "is_symmetric": is_symmetric,
        "quant_format": quantization.QuantFormat[form],
    }
    (quantiser := MatMulNBitsQuantizer(onnx.load(original), **options)).process()
    onnx.save(quantiser.model.model, path := tmp_path / "narrow.onnx")
    compiled = tuner.compile(path, target=target)
    compiled.save(tmp_path / "saved")
    assert (tmp_path / "saved").stat().st_size < 512 * 1000 * (bits + 1.1) / 8 + 100_000
    settings = onnxruntime.SessionOptions()
    settings.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    for x in (noise((1, 512)), noise((21, 512))):
        (expected,) = onnxruntime.InferenceSession(path, settings).run(None, {"x": x})
        np.testing.assert_allclose(tuner.load(tmp_path / "saved")(x), expected, 0, 1e-4 if bits == 4 else 0.1)


@pytest.mark.parametrize("extra", ["float zeros", "groups", "bias", "two bits"])
def test_the_forms_of_matmul_n_bits(extra):
    depth, bits = 40, 2 if extra == "two bits" else 4
    codes, scales, x = noise((9, 3, 2 * bits), "uint8"), noise((9, 3)), noise((2, depth))
    zeros, groups, bias = noise((9, 3)) * 8 + 8, np.arange(depth, dtype="int32") % 3, noise((9,))
    given = {"float zeros": [(zeros,)], "groups": [None, (groups,)], "bias": [None, None, (bias,)]}.get(extra, [])
    settings = {"K": depth, "N": 9, "bits": bits, "block_size": 16, "domain": "com.microsoft"}
    y = run_node("MatMulNBits", x, (codes,), (scales,), *given, **settings)
    digits = np.unpackbits(codes.reshape(9, -1), 1, bitorder="little").reshape(9, -1, bits)[:, :depth]
    blocks = groups if extra == "groups" else np.arange(depth) // 16
    centred = digits @ 2.0 ** np.arange(bits) - (zeros[:, blocks] if extra == "float zeros" else 2 ** (bits - 1))
    np.testing.assert_allclose(y, x @ (centred * scales[:, blocks]).T + bias * (extra == "bias"), 0, 1e-4)


def test_a_table_in_blocks():
    table, scales, picks = noise((7, 16), "uint8"), noise((7, 2)), np.array([[6, 0, 3]])
    model, _ = one_node("GatherBlockQuantized", (table,), picks, (scales,), block_size=16, domain="com.microsoft")
    beside_runtime(model, [picks])


def test_a_choice_between_codes():
    x, y, mask = noise((40,), "uint8"), noise((40,), "uint8", 1), noise((40,), "bool")
    scales, zeros = [(np.float32(n),) for n in (0.11, 0.23, 0.31)], [(np.uint8(n),) for n in (3, 200, 99)]
    operands = mask, x, scales[0], zeros[0], y, scales[1], zeros[1], scales[2], zeros[2]
    beside_runtime(one_node("QLinearWhere", *operands, domain="com.microsoft")[0], [mask, x, y], atol=1)


@pytest.mark.sweep(5)
@pytest.mark.parametrize(
    ("number", "saturate"),
    [(n, s) for n, s in itertools.product(NARROW_CODES, (1, 0)) if s or "float8" in NARROW_CODES[n].name],
)
def test_every_code_of_a_narrow_type(number, saturate):
    dtype = NARROW_CODES[number]
    values = np.arange(2 ** int(dtype.name.partition("_")[0][-1]), dtype="uint8").view(dtype)
    np.testing.assert_array_equal(
        run_node("DequantizeLinear", values, np.float32(1), opset=25), values.astype("float32")
    )
    finite = np.unique(values.astype("float32")[np.isfinite(values.astype("float32"))])
    middles = (finite[1:] + finite[:-1]) / 2
    x = np.concatenate([finite, middles, np.nextafter(middles, 0), middles * 1.001, finite[[0, -1]] * 3])
    limited = x.clip(finite[0], finite[-1]) if saturate else x
    expected = (limited if "float" in dtype.name else np.rint(limited)).astype(dtype)
    codes = run_node("QuantizeLinear", x, np.float32(1), output_dtype=number, saturate=saturate, opset=25)
    np.testing.assert_array_equal(codes.astype("float32"), expected.astype("float32"))


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_a_layer_is_within_one_step(target, dtype):
    x, w, bias = noise((2, 20, 9, 11), dtype), noise((24, 20, 3, 3), "int8", 1), noise((24,)) * 3
    scales, zero, step = abs(noise((24,))) / 300, np.array(37, dtype), np.float32(0.09)

    def layer(x, real):
        reals = ops.dequantize(x, np.float32(0.02), zero, dtype=real), ops.dequantize(w, scales, axis=0, dtype=real)
        return ops.clip(ops.conv(*reals, bias.astype(real), pads=(1, 2, 0, 1)), -2, 6)

    def quantised(x):
        weights = ops.dequantize(w, scales, axis=0)
        y = ops.conv(ops.dequantize(x, np.float32(0.02), zero), weights, bias, pads=(1, 2, 0, 1))
        return ops.quantize(ops.clip(y, -2, 6), step, zero)

    (kernel,) = (compiled := tuner.compile(quantised, x, target=target)).kernels
    assert kernel.workload.nodes[kernel.workload.anchor].dtype == "int32"
    errors = compiled(x) - (layer(x, "float64") / step + zero)
    assert abs(errors).max() < 0.501


def test_moves_work_on_the_codes():
    def moves(x, mask):
        real = ops.dequantize(x, 0.1, 7)
        pooled = ops.resize(ops.max_pool(real, (2, 2), strides=2), (6, 8), axes=(2, 3))
        return ops.quantize(ops.concatenate([ops.where(mask, pooled, real), real[:, ::-1]], 1), 0.1, 7)

    x, mask = noise((1, 9, 6, 8), "uint8"), noise((6, 8), "bool")
    assert not any(node.dtype == "float32" for step in lowered(moves, [x, mask]).steps for node in step.workload.nodes)
    assert_same_bits(tuner.compile(moves, x, mask)(x, mask), moves(x, mask))


def test_a_convolution_with_narrow_weights_alone(target):
    x, w, scales = noise((1, 20, 9, 11)), noise((24, 20, 3, 3), "int8"), noise((24,))
    compiled = tuner.compile(lambda x: ops.conv(x, ops.dequantize(w, scales, axis=0)), x, target=target)
    assert sum(slot.nbytes for slot in compiled.kernels[0].workload.inputs[1:]) < 1.1 * w.nbytes
    np.testing.assert_allclose(compiled(x), ops.conv(x, w * scales[:, None, None, None]), 0, 0.01)


@pytest.mark.parametrize("number", [onnx.TensorProto.INT4, onnx.TensorProto.FLOAT8E5M2])
def test_narrow_types_keep_their_dtype_when_saved(tmp_path, number):
    codes = np.float32([1, 2, -3]).astype(NARROW_CODES[number])
    for operator, x, y in [
        ("DequantizeLinear", codes, codes.astype("float32")),
        ("QuantizeLinear", codes.astype("float32"), codes),
    ]:
        model, _ = one_node(operator, x, (np.float32(1),), (np.zeros((), codes.dtype),))
        tuner.compile(model).save(tmp_path / "saved")
        assert_same_bits(tuner.load(tmp_path / "saved")(x), y)


def test_float8_weights_stay_narrow():
    w, x = noise((300, 400)).astype(NARROW_CODES[onnx.TensorProto.FLOAT8E4M3FN]), noise((2, 300))
    model = parsed(
        "net (float[2, 300] x) => (float[2, 400] y) <float s = {0.5}> { d = DequantizeLinear (w, s) y = MatMul (x, d) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    assert sum(each.nbytes for each in lowered(model, [x]).constants.values()) < 1.1 * w.nbytes
    np.testing.assert_allclose(tuner.compile(model)(x), x @ w.astype("float32") / 2, 0, 1e-4)


def test_weights_from_outside_a_loop_stay_narrow():
    w, x = noise((32, 32), "int8"), noise((3, 32))

    def steps(x):
        weights = ops.dequantize(w, 0.002)
        return ops.loop(lambda _, y: (True, y @ weights), [x], trip_count=2)[0]

    compiled = tuner.compile(steps, x)
    assert any("bits=8" in kernel.description for kernel in compiled.kernels)
    np.testing.assert_allclose(compiled(x), x @ (w * 0.002) @ (w * 0.002), 0, 1e-5)


def test_dynamic_quantisation_of_nothing():
    model = parsed("net (float[N] x) => (uint8[N] y, float s, uint8 z) { y, s, z = DynamicQuantizeLinear (x) }")
    beside_runtime(model, [[]], [[-1, 2.5]])


@pytest.mark.parametrize(
    ("node", "settings", "message"),
    [
        (["QuantizeLinear", noise((2,)), np.float32(1), np.int32(0)], {}, "zero point has dtype int32"),
        (
            ["MatMulInteger", noise((1, 2), "uint8"), noise((2, 2), "uint8"), noise((5,), "uint8")],
            {},
            "does not broadcast",
        ),
        (["MatMulInteger", noise((1, 2), "uint8"), noise((2, 2), "uint8"), np.int8(0)], {}, "zero point int8"),
        (["ConvInteger", *[noise((1, 1, 2), "uint8")] * 2, noise((2,), "uint8")], {}, "must be one number"),
        (
            ["MatMulNBits", noise((1, 16)), noise((2, 1, 8), "uint8"), noise((2,))],
            {"K": 16, "N": 2, "block_size": 16, "bits": 2, "domain": "com.microsoft"},
            r"must be uint8 of shape \(2, 1, 4\)",
        ),
    ],
)
def test_a_malformed_node_is_named(node, settings, message):
    with pytest.raises(tuner.TunerError, match=message):
        run_node(*node, **settings)


def test_a_mean_of_codes():
    x, others = noise((3, 8), "uint8"), [(np.float32(0.1),), (np.uint8(7),)] * 2
    y = run_node("QLinearReduceMean", x, *others, axes=[1], keepdims=0, domain="com.microsoft")
    assert abs(y - x.mean(1)).max() <= 0.501
