"""Imported operators in their tails and at their dtypes' limits, against exact mathematics and the specification."""

import math

import numpy as np
import onnx
import pytest
from scipy import special

import tuner
from one_node import one_node, run_node
from support import FLOATS, assert_same_bits, noise
from tuner import ops

f16, f32, f64, i32, i64, u64 = np.float16, np.float32, np.float64, np.int32, np.int64, np.uint64


def elu(x, alpha=1):
    return np.where(x < 0, alpha * np.expm1(x), x)


ACTIVATIONS = [
    ("Celu", {"alpha": 0.75}, lambda x: np.where(x < 0, 0.75 * np.expm1(x / 0.75), x)),
    ("Elu", {}, elu),
    ("Gelu", {}, lambda x: x * special.ndtr(x)),
    ("Gelu", {"approximate": "tanh"}, lambda x: x * special.expit(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))),
    ("HardSwish", {}, lambda x: x * np.clip((x + 3) / 6, 0, 1)),
    ("LeakyRelu", {}, lambda x: np.where(x < 0, x * float(f32(0.01)), x)),
    ("Mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x))),
    ("Selu", {}, lambda x: 1.05070102214813232421875 * elu(x, 1.67326319217681884765625)),
    ("Softplus", {}, lambda x: np.logaddexp(0, x)),
    ("Softsign", {}, lambda x: x / (1 + abs(x))),
    ("Swish", {"alpha": 2.0}, lambda x: x * special.expit(2 * x)),
    ("ThresholdedRelu", {"alpha": 0.9999}, lambda x: np.where(x > 0.9999, x, 0)),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("operator", "attributes", "exact"), ACTIVATIONS)
@np.errstate(all="ignore")
def test_activations_keep_their_digits_in_the_tails(operator, attributes, exact, dtype):
    limits = np.finfo(dtype)
    sizes = np.concatenate([np.geomspace(1e-30, 1e4, 2000), np.linspace(0, 20, 2001), [limits.max / 4, 2.9999]])
    x = np.concatenate([sizes, -sizes, [np.inf, np.nan]]).astype(dtype)
    # The exponent of Gelu's tanh form is itself rounded, and so is that of SciPy's `ndtr`.
    roundings = {"float16": 0.51, "float32": 150 if "approximate" in attributes else 6, "float64": 6}[dtype]
    roundings = 1500 if (operator, dtype) == ("Gelu", "float64") else roundings
    actual = run_node(operator, x, opset=24, **attributes)
    assert actual.dtype == dtype
    floor = float(limits.smallest_subnormal if dtype == "float16" else limits.tiny * 1000)
    np.testing.assert_allclose(actual.astype(f64), exact(x.astype(f64)), roundings * float(limits.eps), floor)


def case(expected, *node, **attributes):
    return pytest.param(node, attributes, expected, id=node[0])


def halves(*shape, of):
    return np.full(shape, of, f16)


EXACT = [
    # float16 between an operator's own steps
    case(halves(2, 2, of=12800), "Gemm", halves(2, 64, of=40), halves(64, 2, of=40), alpha=0.125),
    case(f16([[10000]]), "Gemm", f16([[300]]), f16([[300]]), f16([-40000]), beta=2.0),
    case(f16([60000]), "Sum", f16([60000]), f16([60000]), f16([-60000])),
    case(f16([60000]), "Mean", f16([60000]), f16([60000])),
    case(f16([2048, 2048, 2050]), "CumSum", f16([2048, 1, 1]), (i64(0),)),
    case(f16([2050]), "ScatterND", f16([2048]), i64([[0], [0]]), f16([1, 1]), reduction="add"),
    case(f16([300]), "ScatterND", f16([300]), i64([[0], [0]]), f16([256, 1 / 256]), reduction="mul"),
    case(f16([0, 0.25]), "HardSigmoid", f16([0, 2**-19]), alpha=2.0**17, beta=0.0),
    case(f16([20000] * 4 + [60000]),
         "LayerNormalization", f16([0] * 4 + [5]), f16([0] * 4 + [60000]), f16([20000] * 4 + [-60000]), epsilon=0.0),
    case(f16([[0]]),
         "BatchNormalization", f16([[60000]]), f16([2]), f16([-60000]), f16([-60000]), f16([16]), epsilon=0.0),
    case(f16(50000), "ReduceL2", f16([30000, 40000]), keepdims=0),
    # Cancellation
    case(f32([[0.5]]),
         "BatchNormalization", f32([[2**23 + 1]]), *((f32([n]),) for n in (1.5, 0, 2**23, 9)), epsilon=0.0),
    case(f32([np.exp(-30.0)]), "ReduceLogSumExp", f32([0, -30])),
    case(f32([np.inf, -np.inf, np.nan]),
         "ReduceLogSumExp", f32([[np.inf, 1], [-np.inf] * 2, [np.nan, 0]]), [1], keepdims=0),
    # Operands that a cast would narrow, and integers that would wrap
    case(f16([-1]), "Pow", f16([-1]), i32([2049])),
    case(f16([-1]), "Pow", f16([-1]), (i32([2049]),)),
    case(f16([np.float64(f16(1.001)) ** 4099]), "Pow", f16([1.001]), f32([4099])),
    case(f32([-1, 1, -np.inf, -0.0]), "Pow", f32([-1, -1, -2, -2]), i64([2**62 + 1, 2**62, 2**24 + 1, -(2**40) - 1])),
    case(f32([-1]), "Pow", f32([-1]), (i32([2**24 + 1]),)),
    case(f64([-1]), "Pow", f64([-1]), u64([2**64 - 1])),
    case(f32([np.nan, 0]), "Pow", f32([-1, 0]), f64([1 + 1e-12, 1e-300])),
    case(f32([np.inf, 0, 3]), "Pow", f32([-np.inf, -0.0, 9]), (f32(0.5),)),
    case(i32([0, -1, 1]), "Pow", i32([0, -1, 1]), i64([2**32, 2**32 + 1, 2**31])),
    case(i32([0, -1, 1]), "Pow", i32([2, -1, 1]), (i32(-1),)),
    case(i64([3**39, 2, 0, -27]), "Pow", i64([3, 8, 2, -3]), f32([39, 0.5, -1, 3])),
    case(i32([100000]), "ReduceL2", i32([60000, 80000])),
    case(i64([5 * 2**40]), "ReduceL2", i64([3 * 2**40, -4 * 2**40])),
    case(i64([2**62 + 2, -(2**62) - 1]),
         "ReduceMean", i64([[2**62 + 1, 2**62 + 3], [-(2**62) - 1, -(2**62) - 2]]), [1], keepdims=0),
    case(u64([2**64 - 2]), "ReduceMean", u64([2**64 - 1, 2**64 - 2])),
    case(i64([44]), "ReduceLogSum", i64([2**63 - 1] * 2), opset=13),
    case(np.uint32([100]), "ReduceLogSumExp", np.uint32([100, 1]), opset=13),
    case(i32([2**31 - 1]), "ReduceLogSumExp", i32([2**31 - 1, -(2**31)]), opset=13),
    case(i64([[2**61 + 3]]), "Gemm", i64([[2**60 + 1]]), i64([[1]]), i64([-1]), alpha=2.0, beta=-1.0),
    case(i32([[2**30]]), "Gemm", i32([[2**16]]), i32([[2**16]]), alpha=0.25),
    case(i64([2**63 - 2, -2]),
         "ScatterND", i64([2**63 - 1, -1]), i64([[0], [1]]), i64([2**63 - 2, -2]), reduction="mean", opset=29),
    case(f32([[0, 0]]), "OneHot", u64([2**64 - 1]), (i64(2),), f32([0, 1])),
    case(f64([[1 / 3]]), "BatchNormalization", f64([[1]]), f32([1]), f32([0]), f32([0]), f32([9]), epsilon=0.0),
    case(i64([[0, 2**38, 3 * 2**38, 2**40]]), "Resize", i64([[0, 2**40]]), None, None, [1, 4], mode="linear"),
    # Index rules, and what differs between opsets
    case(i64([0]), "Slice", np.arange(5), [-9], [-99], [0], [-1]),
    case(i64([]), "Slice", np.arange(5), [4], [2**63 - 1], [0], [-1]),
    case(i64([4, 2, 0]), "Slice", np.arange(5), [2**63 - 1], [-(2**63)], [0], [-2]),
    case(f32([[0, 0]]), "OneHot", i64([-1]), (i64(2),), f32([0, 1]), opset=9),
    case(f32([0, 0.1, 0.2, 0.3]), "Range", (f32(0),), (f32(0.3),), (f32(0.1),)),
    case(f32([-(2.0**127), 0]), "Range", (f32(-(2.0**127)),), (f32(2.0**127),), (f32(2.0**127),)),
    case(f32([np.finfo(f32).max, 0]), "Clip", f32([np.inf, -np.inf]), f32(0)),
    case(f16([1, 60000]), "Clip", f16([0, 60000]), min=1.0, opset=9),
    case(f32([3]), "ReduceSum", f32([1, 2]), [0, -1]),
    case(np.zeros((1, 0), f32), "Resize", f32([[1]]), None, (f32([1, 0.5]),)),
]  # fmt: skip


@pytest.mark.sweep(1, on_opencl=3)
@pytest.mark.parametrize(("node", "attributes", "expected"), EXACT)
def test_exact_answers(node, attributes, expected, target):
    actual = run_node(*node, target=target, **attributes)
    np.testing.assert_array_equal(actual, expected, strict=True)
    assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize(("dtype", "most"), [("int32", 2**28), ("uint32", 2**29), ("int64", 2**50)])
def test_an_integer_norm_is_the_floor_of_the_root(dtype, most):
    x = np.random.default_rng(0).integers(1, most, (500, 1)) * [3, 4] - np.arange(500)[:, None] % [2, 1]
    expected = np.array([math.isqrt(a * a + b * b) for a, b in x.tolist()], dtype)
    assert_same_bits(run_node("ReduceL2", x.astype(dtype), [1], keepdims=0), expected)


@pytest.mark.sweep(4)
@pytest.mark.parametrize(("operator", "opset"), [("Upsample", 9), ("Resize", 10), ("Resize", 19)])
@pytest.mark.parametrize(("length", "scale"), [(360, 1.3), (10, 1.3), (20, 1.05), (100, 1.1), (7, 2.5)])
def test_a_resize_has_the_length_of_onnxs_shape_inference(operator, opset, length, scale):
    x = np.arange(length, dtype=f32)
    model, _ = one_node(operator, x, *[None] * (opset > 10), (f32([scale]),), opset=opset)
    (inferred,) = onnx.shape_inference.infer_shapes(model).graph.output[0].type.tensor_type.shape.dim
    options = {} if opset > 10 else {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    expected = ops.resize(x, scales=[scale], **options)[: inferred.dim_value]
    assert_same_bits(tuner.compile(model)(x), expected)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert_same_bits(tuner.compile(model, tuner.Spec((None,), "float32"))(x), expected)


def test_outputs_beyond_the_first_have_their_own_dtypes():
    x, one = noise((2, 1, 3), "float16"), f32([1])
    results = run_node("BatchNormalization", x, one, one, f16([1]), f16([1]), training_mode=1, outputs=3)
    assert [y.dtype for y in results] == [f16] * 3
    assert_same_bits(run_node("Dropout", x, opset=9, outputs=2)[1], np.ones_like(x))
    far = 1e9 + f64([0, 2])
    assert [y.tolist() for y in run_node("LayerNormalization", far, f64([1, 1]), epsilon=0.0, outputs=3)] == [
        [-1, 1],
        [1e9],
        [1],
    ]


def test_a_usual_batch_normalisation_is_one_product_and_one_sum():
    model, _ = one_node("BatchNormalization", noise((1, 4, 3, 3)), *[(abs(noise([4])) + 1,)] * 4)
    assert [kernel.name for kernel in tuner.compile(model).kernels] == ["multiply+add"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "node"),
    [
        ("int64", ("Slice", [-9], [-99], [0], [-1])),
        ("int64", ("ReduceMean",)),
        ("int32", ("ReduceL2",)),
        ("float16", ("ReduceLogSumExp",)),
        ("float16", ("Pow", (i64(3),))),
    ],
)
def test_an_open_length_gives_the_same_answers(dtype, node):
    x = np.arange(-2, 3).astype(dtype)
    model, _ = one_node(node[0], x, *node[1:])
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "n"
    assert_same_bits(tuner.compile(model, tuner.Spec((None,), dtype))(x), run_node(node[0], x, *node[1:]))
