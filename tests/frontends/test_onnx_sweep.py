"""Every imported operator beside ONNX Runtime, with drawn opsets, dtypes, shapes and attributes.

ONNX Runtime gets float32 in place of float16, so that our float16 answers must be those rounded once.
"""

import os
import zlib
from contextlib import suppress
from functools import partial

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.capi import onnxruntime_pybind11_state as runtime_errors

from one_node import one_node, run_node
from support import DTYPES, FLOATS
from tuner.frontends.onnx.operators import CONTROL, FUSED, OPERATORS, QUANTISED, RANDOM, SEQUENCES

EFFORT = int(os.environ.get("TUNER_TEST_EFFORT", 1))
LAST_OPSET = 26
ONLY_IN_NODE_TESTS = ("BitCast", "Expm1", "Log1p", "MelWeightMatrix")
TYPE_NAMES = {"float32": "tensor(float)", "float64": "tensor(double)"}
onnxruntime.set_default_logger_severity(4)


class Draw:
    """Draws the parts of one node. The same seed gives the same numbers in any `stored` dtype."""

    def __init__(self, operator, seed, stored=None):
        self.rng = np.random.default_rng([zlib.crc32(operator.encode()), seed])
        opsets = [n for n in range(9, LAST_OPSET + 1) if onnx.defs.has(operator, n)]
        self.opset = self.pick(*(n for n in opsets if not onnx.defs.get_schema(operator, n).deprecated))
        self.schema = onnx.defs.get_schema(operator, self.opset)
        kind = {"Where": "T", "OneHot": "T3"}.get(operator) or (self.schema.inputs or self.schema.outputs)[0].type_str
        allowed = [
            name for c in self.schema.type_constraints if c.type_param_str == kind for name in c.allowed_type_strs
        ]
        dtypes = [d for d in DTYPES if TYPE_NAMES.get(d, f"tensor({d})") in allowed] or ["int64"]
        self.dtype = "float16" if seed == 0 and "float16" in dtypes else self.pick(*dtypes)
        self.stored = stored or self.dtype

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def ints(self, low, high, count=None):
        return self.rng.integers(low, high + 1, count).tolist()

    def shape(self, rank=None, low=1):
        return self.ints(low, 5, self.ints(1, 4) if rank is None else rank)

    def axis(self, x):
        return self.ints(-x.ndim if self.opset >= 11 else 0, x.ndim - 1)

    def data(self, shape=None, low=-4, high=4):
        shape = self.shape() if shape is None else shape
        values = self.rng.uniform(low if self.dtype[0] in "fi" else max(low, 0), high, shape)
        return np.asarray(values > 2 if self.dtype == "bool" else values).astype(self.dtype).astype(self.stored)

    def like(self, x, **limits):
        return self.data([self.pick(n, n, 1) for n in x.shape[self.ints(0, x.ndim) :]], **limits)

    def some(self, **attributes):
        """Of those that this opset has, each is left to its default half of the time."""
        return {name: v for name, v in attributes.items() if name in self.schema.attributes and self.pick(0, 1)}

    def floats(self):
        return self.some(**{name: self.pick(0.3, 1.7) for name in ("alpha", "beta", "gamma", "epsilon", "bias")})

    def moved(self, operands, attributes, **lists):
        """Lists of integers that were attributes in one opset and are inputs in another."""
        if lists.keys() & self.schema.attributes.keys():
            return operands, attributes | {name: v for name, v in lists.items() if v is not None}
        return [*operands, *lists.values()], attributes

    def window(self, rank):
        padding = self.pick({}, {"pads": self.ints(0, 1, 2 * rank)}, {"auto_pad": self.pick("VALID", "")})
        steps = self.some(strides=self.ints(1, 2, rank), dilations=self.ints(1, 2, rank))
        if not padding and "dilations" not in steps:
            padding = {"auto_pad": self.pick("SAME_UPPER", "SAME_LOWER")}
        return padding | steps


def reduction(d, low=-4):
    x = d.data(low=low)
    axes = d.pick(None, [d.axis(x)], list(range(0, x.ndim, 2)))
    return d.moved([x], d.some(keepdims=0), axes=axes)


def pooling(d):
    rank = d.ints(1, 3)
    window = d.window(rank) | d.some(count_include_pad=1)
    window |= {} if "auto_pad" in window or "dilations" in window else d.some(ceil_mode=1)
    return [d.data([2, 3, *d.ints(5, 8, rank)])], window | {"kernel_shape": d.ints(2, 3, rank)}


def max_pool(d):
    operands, window = pooling(d)
    return operands, window | d.some(storage_order=1) | {"outputs": d.pick(1, 2)}


def convolution(d):
    rank, group = d.ints(1, 2), d.pick(1, 2)
    x, w = d.data([2, 4, *d.ints(5, 8, rank)]), d.data([4, 4 // group, *d.ints(2, 3, rank)])
    return [x, d.pick(w, (w,)), *d.pick([], [d.data([4])])], d.window(rank) | {"group": group}


def gemm(d):
    flags = d.some(transA=1, transB=1)
    a, b = d.data([3, 7][:: -1 if "transA" in flags else 1]), d.data([7, 5][:: -1 if "transB" in flags else 1])
    return [a, b, d.data(d.pick([], [5], [3, 1]))], flags | (d.floats() if d.dtype in FLOATS else d.some(alpha=2.0))


def slicing(d):
    x = d.data()
    axes = d.rng.permutation(x.ndim)[: d.ints(1, x.ndim)].tolist()
    steps = {"steps": [d.pick(-3, -1, 1, 2) for _ in axes]} if d.opset >= 10 else {}
    return d.moved([x], {}, starts=d.ints(-9, 9, len(axes)), ends=d.ints(-9, 9, len(axes)), axes=axes, **steps)


def padding(d):
    x, mode = d.data(d.shape(low=4)), d.pick("constant", "edge", "reflect", "wrap" if d.opset >= 19 else "edge")
    operands, attributes = d.moved([x], {"mode": mode}, pads=d.ints(-(mode == "constant"), 3, 2 * x.ndim))
    return operands + [d.data([])] * (d.opset >= 11), attributes | d.some(value=1.5)


def resizing(d):
    mode = d.pick("nearest", "linear", "cubic" if d.opset >= 11 else "linear") if d.dtype in FLOATS else "nearest"
    x = d.data([1, 2, 6, 7])
    scales = (np.float32([1, 1, d.pick(1.5, 2, 4), d.pick(1.25, 3, 0.5 if d.opset >= 10 else 1)]),)
    if d.opset < 11:
        return [x, scales], {"mode": mode}
    options = d.some(
        coordinate_transformation_mode=d.pick("asymmetric", "pytorch_half_pixel"),
        nearest_mode=d.pick("floor", "ceil", "round_prefer_ceil"),
        cubic_coeff_a=-0.5,
    )
    return [x, (np.float32([]),), scales], options | {"mode": mode}


def scattering(d):
    reductions = ["none", "add", "mul", "max", "min"][: 5 if d.opset >= 18 else 3]
    options = {} if d.dtype == "bool" else d.some(reduction=d.pick(*reductions))
    repeated = options.get("reduction", "none") != "none"
    return [d.data([4, 3]), np.array([[1], [-1], [int(repeated)]]), d.data([3, 3])], options


def splitting(d):
    x, lengths = d.data([2, 6]), d.pick(None, [1, 0, 5])
    parts = {"num_outputs": 3} if d.opset >= 18 and not lengths else {}
    return d.moved([x], {"axis": 1, "outputs": 3} | parts, split=lengths)


def scattering_elements(d):
    operands, options = scattering(d)
    repeated = options.get("reduction", "none") != "none"
    return [operands[0], np.array([[1, -3], [-1, -3 if repeated else 0]]), d.data([2, 2])], options | d.some(axis=1)


def recurrent(d, gates):
    direction = d.pick("forward", "reverse", "bidirectional")
    count, (steps, batch), hidden = 1 + (direction == "bidirectional"), d.shape(2), d.pick(3, 17)
    state = [count, batch, hidden]
    weights = [d.data([count, gates * hidden, n], -0.4, 0.4) for n in (5, hidden)]
    optional = [
        d.data([count, 2 * gates * hidden], -1, 1),
        d.rng.integers(0, steps + 1, batch, "int32"),
        d.data(state, -1, 1),
    ]
    optional += [d.data(state, -1, 1), d.data([count, 3 * hidden], -1, 1)] * (gates == 4)
    names = [d.pick("Tanh", "Sigmoid", "Softsign", "HardSigmoid") for _ in range(count * max(gates - 1, 1))]
    options = d.some(clip=0.7, input_forget=1, linear_before_reset=1, activations=names)
    options |= {"activation_alpha": [0.3] * 6, "activation_beta": [0.4] * 6} if "activations" in options else {}
    options |= {"direction": direction, "hidden_size": hidden, "outputs": 2 + (gates == 4)}
    return [
        d.data([steps, batch, 5]),
        *(d.pick(w, (w,)) for w in weights),
        *(d.pick(None, x) for x in optional),
    ], options


def grid_sampling(d):
    rank, prefix = d.pick(2, 3) if d.opset >= 20 else 2, "" if d.opset >= 20 else "bi"
    mode = d.pick("nearest", f"{prefix}linear", f"{prefix}cubic" if rank == 2 else "nearest")
    options = d.some(align_corners=1, padding_mode=d.pick("border", "reflection")) | {"mode": mode}
    grid = (
        d.rng.uniform(-2, 2, [2, *d.shape(rank), rank])
        .astype("float16")
        .astype(d.stored if d.stored in FLOATS else "float32")
    )
    return [d.data([2, d.pick(3, 9), *d.shape(rank, 2)]), grid], options


def region_pooling(d):
    options = d.some(sampling_ratio=2, spatial_scale=0.5, coordinate_transformation_mode="output_half_pixel")
    options |= d.some(output_height=3, output_width=6) | (d.some(mode="max") if "sampling_ratio" not in options else {})
    corners = np.sort(d.data([4, 2, 2], 0, 11), 1).reshape(4, 4)
    return [d.data([2, d.pick(3, 17), 9, 8]), corners, d.rng.integers(0, 2, 4)], options


def suppression(d):
    settings = [np.int64(d.pick(0, 2, 99)), np.float32(d.pick(0, 0.3)), np.float32(d.pick(0, 0.5))][: d.pick(1, 3, 3)]
    scores = (d.rng.permutation(240).reshape(2, 3, 40) / 240).astype("float32")
    return [d.data([2, 40, 4], 0), scores, *(d.pick(x, (x,)) for x in settings)], d.some(center_point_box=1)


def fourier(d):
    x, options = d.data([2, d.pick(6, 8, 600), 5, d.pick(1, 2)], -0.2, 0.2), d.some(inverse=1)
    options |= d.some(onesided=1) if x.shape[-1] == 1 and not options else {}
    return [x, d.pick(None, (np.int64(7),))] + [(np.int64(1),)] * (d.opset >= 20), options


def by_channel(d, *lows):
    return [d.data([2, 4, 3, 5]), *(d.pick(v := d.data([4], low), (v,)) for low in lows)]


def each(names, case):
    return dict.fromkeys(names.split(), case)


CASES = {
    **each(
        "Abs BitwiseNot Ceil Celu Dropout Elu Erf Exp Floor HardSigmoid HardSwish Identity IsInf IsNaN LeakyRelu Mish "
        "Cos Neg NonZero Not Relu Round Selu Sigmoid Sign Sin Size Softplus Softsign Swish Tanh ThresholdedRelu",
        lambda d: ([d.data(d.shape(low=0))], d.floats()),
    ),
    **each("Asinh Atan Cosh Sinh", lambda d: ([d.data()], {})),
    **each("Acos Asin Atanh Tan", lambda d: ([d.data(low=-0.9, high=0.9)], {})),
    **each("Scatter ScatterElements", scattering_elements),
    **each("CumProd CumSum", lambda d: ([x := d.data(), (np.int32(d.axis(x)),)], d.some(exclusive=1, reverse=1))),
    **{name: partial(recurrent, gates=gates) for name, gates in (("RNN", 1), ("GRU", 3), ("LSTM", 4))},
    "Acosh": lambda d: ([d.data(low=1)], {}),
    "AffineGrid": lambda d: ([d.data([2, n := d.pick(2, 3), n + 1]), [2, 1, *d.shape(n, 2)]], d.some(align_corners=1)),
    "Col2Im": lambda d: ([d.data([2, 12, 12]), [5, 6], [2, 3]], {"strides": [2, 1], "pads": [1, 0, 0, 0]}),
    "DeformConv": lambda d: (
        [
            d.data([2, 4, 5, 6]),
            d.data([6, 2, 2, 3]),
            d.data([2, 24, 4, 2], -2, 2),
            d.data([6]),
            d.pick(None, d.data([2, 12, 4, 2])),
        ],
        {"group": 2, "offset_group": 2, "strides": [1, 2]},
    ),
    "DFT": fourier,
    "Einsum": lambda d: (
        [d.data([2, 3, 4]), d.data([4, 3])],
        {"equation": d.pick("bij,jk", "...ij,ji->...", "aij,kl->lia")},
    ),
    "EyeLike": lambda d: ([d.data(d.shape(2))], d.some(k=d.ints(-3, 3), dtype=onnx.TensorProto.INT32)),
    "GlobalLpPool": lambda d: ([d.data(d.shape(4))], d.some(p=d.pick(1, 3))),
    "GridSample": grid_sampling,
    "LpNormalization": lambda d: ([x := d.data()], d.some(axis=d.axis(x), p=1)),
    "LpPool": lambda d: ((case := pooling(d))[0], case[1] | d.some(p=d.pick(1, 3))),
    "MaxUnpool": lambda d: (
        [d.data([1, 2, 3]), d.rng.permutation(12)[:6].reshape(1, 2, 3)],
        {"kernel_shape": [2], "strides": [2]},
    ),
    "NonMaxSuppression": suppression,
    "ReverseSequence": lambda d: (
        [d.data([4, 4, 2]), d.rng.integers(1, 5, 4)],
        d.pick({}, {"batch_axis": 0, "time_axis": 1}),
    ),
    "RoiAlign": region_pooling,
    "STFT": lambda d: (
        [d.data([2, 40, 1], -1, 1), (np.int64(d.ints(1, 9)),), d.data([16], 0, 1), (np.int64(16),)],
        d.some(onesided=0),
    ),
    "TensorScatter": lambda d: (
        [d.data([2, 3, 6, 4]), d.data([2, 3, 2, 4]), np.array([4, 1])],
        d.some(mode="circular"),
    ),
    "TopK": lambda d: d.moved(
        [x := d.data(d.shape(low=3))], d.some(axis=d.axis(x), largest=0) | {"outputs": 2}, k=[2] if d.opset > 9 else 2
    ),
    "Unique": lambda d: ([x := d.data(low=0, high=2).round()], d.some(axis=d.axis(x), sorted=0) | {"outputs": 4}),
    **each("Log Reciprocal Sqrt", lambda d: ([d.data(low=0.1)], {})),
    **each(
        "Add And BitwiseAnd BitwiseOr BitwiseXor Equal Greater GreaterOrEqual Less LessOrEqual Mul Or PRelu Sub Xor",
        lambda d: (
            ([x := d.data(), d.like(x)], {}) if d.dtype[0] != "u" else ([x := d.data(low=4, high=9), d.like(x)], {})
        ),
    ),
    **each("Max Mean Min Sum", lambda d: ([x := d.data(), *(d.like(x) for _ in range(d.ints(0, 3)))], {})),
    **each("ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare", reduction),
    **each("ReduceLogSum ReduceLogSumExp", lambda d: reduction(d, low=1)),
    **each("ArgMax ArgMin", lambda d: ([x := d.data()], d.some(axis=d.axis(x), keepdims=0, select_last_index=1))),
    **each("Flatten Hardmax LogSoftmax Softmax", lambda d: ([x := d.data(d.shape(3))], d.some(axis=d.axis(x)))),
    **each("GlobalAveragePool GlobalMaxPool", lambda d: ([d.data(d.shape(d.ints(3, 5)))], {})),
    **each("Conv ConvTranspose", convolution),
    **each("Resize Upsample", resizing),
    **each("DepthToSpace SpaceToDepth", lambda d: ([d.data([2, 8, 4, 6])], {"blocksize": 2} | d.some(mode="CRD"))),
    **each(
        "LayerNormalization RMSNormalization",
        lambda d: ([d.data([2, 3, 5]), d.data([3, 5])], {"axis": d.pick(1, -2)} | d.floats()),
    ),
    "AveragePool": pooling,
    "BatchNormalization": lambda d: (by_channel(d, -4, -4, -4, 0.5), d.floats()),
    "BitShift": lambda d: ([x := d.data(), d.like(x)], {"direction": d.pick("LEFT", "RIGHT")}),
    "Cast": lambda d: ([d.data(low=0)], {"to": onnx.helper.np_dtype_to_tensor_dtype(np.dtype(d.pick(*DTYPES)))}),
    "CastLike": lambda d: ([d.data(low=0), np.zeros(1, d.pick(*DTYPES))], {}),
    "Clip": lambda d: (
        [d.data(), *(d.pick(None, d.data([])) for _ in range(2 * (d.opset >= 11)))],
        d.some(min=-1.1, max=0.7),
    ),
    "Compress": lambda d: ([x := d.data(d.shape(low=3)), d.rng.random(3) < 0.6], d.some(axis=d.axis(x))),
    "Concat": lambda d: ([d.data([2, d.ints(0, 3), 3]) for _ in range(3)], {"axis": 1}),
    "Constant": lambda d: ([], {"value": onnx.numpy_helper.from_array(d.data())}),
    "ConstantOfShape": lambda d: ([d.shape(low=0)], d.some(value=onnx.numpy_helper.from_array(np.int32([7])))),
    "Div": lambda d: ([x := d.data(low=-50, high=50), d.like(x, low=1)], {}),
    "Expand": lambda d: ([d.data([3, 1]), d.pick([2, 1, 4], [1], [3, 0])], {}),
    "Gather": lambda d: ([x := d.data(d.shape(low=2)), d.rng.integers(-2, 2, [2, 3])], d.some(axis=d.axis(x))),
    "GatherElements": lambda d: ([x := d.data([4, 5]), d.rng.integers(-4, 4, [2, 3])], d.some(axis=d.axis(x))),
    "GatherND": lambda d: ([d.data([3, 3, 4]), d.rng.integers(-3, 3, [3, 2, d.ints(1, 2)])], d.some(batch_dims=1)),
    "Gelu": lambda d: ([d.data()], d.some(approximate="tanh")),
    "Gemm": gemm,
    "GroupNormalization": lambda d: (by_channel(d, -4, -4), {"num_groups": d.pick(1, 2, 4)} | d.floats()),
    "InstanceNormalization": lambda d: (by_channel(d, -4, -4), d.floats()),
    "LRN": lambda d: (by_channel(d), {"size": d.pick(1, 3, 5)} | d.floats()),
    "MatMul": lambda d: ([d.data(d.pick([7], [3, 7], [2, 1, 3, 7])), d.data(d.pick([7], [7, 5], [4, 7, 2]))], {}),
    "MaxPool": max_pool,
    "Mod": lambda d: ([x := d.data(low=-50, high=50), d.like(x, low=1)], {"fmod": d.pick(1, int(d.dtype in FLOATS))}),
    "OneHot": lambda d: ([d.rng.integers(-5 * (d.opset > 10), 5, [2, 3]), (np.int64(4),), d.data([2])], d.some(axis=1)),
    "Pad": padding,
    "Pow": lambda d: (
        [
            x := d.data(low=1),
            d.like(x, low=0).astype(d.pick("int32", "int64", "float32") if d.opset >= 12 else x.dtype),
        ],
        {},
    ),
    "Range": lambda d: ([(d.data([]),), (d.data([], 5, 40),), (d.data([], 1),)], {}),
    "Reshape": lambda d: ([d.data([2, 3, 4]), d.pick([0, -1], [-1, 0, 2], [24])], {}),
    "ScatterND": scattering,
    "Shape": lambda d: ([d.data()], d.some(start=d.ints(-6, 6), end=d.ints(-6, 6))),
    "Slice": slicing,
    "Split": splitting,
    "Squeeze": lambda d: d.moved([d.data([1, 3, 1])], {}, axes=d.pick(None, [2])),
    "Tile": lambda d: ([x := d.data(), d.ints(0, 2, x.ndim)], {}),
    "Transpose": lambda d: ([x := d.data()], d.some(perm=d.rng.permutation(x.ndim).tolist())),
    "Trilu": lambda d: ([d.data(d.shape(3)), d.pick(None, (np.int64(d.ints(-6, 6)),))], d.some(upper=0)),
    "Unsqueeze": lambda d: d.moved([x := d.data()], {}, axes=[x.ndim + 1, 0]),
    "Where": lambda d: ([d.rng.random([3, 1]) < 0.5, d.data([3, 4]), d.data([4])], {}),
}


def drawn(operator, seed, stored=None):
    operands, attributes = CASES[operator](draw := Draw(operator, seed, stored))
    while operands and operands[-1] is None:
        operands.pop()
    return draw.dtype, [operator, *operands], attributes | {"opset": draw.opset}


def runtimes_answer(operator, seed, dtype):
    """In the node's own dtype, or if ONNX Runtime has no kernel for that, in one that holds the same numbers."""
    choices = [dtype, "float32"] if dtype in FLOATS else [dtype, "int32", "float32"]
    # It truncates each exp of an integer ReduceLogSumExp.
    for stored in ["float32"] if dtype == "float16" or operator == "ReduceLogSumExp" else choices:
        _, node, attributes = drawn(operator, seed, stored)
        model, inputs = one_node(*node, **attributes)
        with suppress(runtime_errors.NotImplemented, runtime_errors.InvalidGraph):
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads = 1
            return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)
    return None


def test_every_operator_is_swept():
    """Those with graphs, sequences or random numbers, and the fused and the quantised ones, have tests of their own."""
    others = {*CONTROL, *SEQUENCES, *RANDOM, *FUSED, *QUANTISED, *ONLY_IN_NODE_TESTS}
    assert CASES.keys() == OPERATORS.keys() - others


@pytest.mark.sweep(3)
@pytest.mark.parametrize("operator", sorted(CASES))
def test_beside_onnx_runtime(operator):
    compared = 0
    for seed in range(40 * EFFORT):
        dtype, node, attributes = drawn(operator, seed)
        expected = runtimes_answer(operator, seed, dtype)
        if expected is None:
            continue
        results, case = run_node(*node, **attributes), f"seed {seed}: {dtype}, {attributes}"
        model = onnx.shape_inference.infer_shapes(one_node(*node, **attributes)[0])
        for actual, wanted, output in zip(
            results if len(expected) > 1 else [results], expected, model.graph.output, strict=True
        ):
            inferred = output.type.tensor_type.elem_type
            declared = onnx.helper.tensor_dtype_to_np_dtype(inferred) if inferred else np.dtype(dtype)
            assert (actual.dtype, actual.shape) == (declared, wanted.shape), case
            if declared.kind != "f":
                np.testing.assert_array_equal(actual, wanted.astype(declared), case)
                continue
            # Half a last place of float16, and what float32 loses in a few dozen steps, as attributes are float32.
            slack = 2e-6 * max(1, abs(wanted).max(initial=0))
            np.testing.assert_allclose(actual, wanted, 2.0**-11 * (declared == "float16"), slack, err_msg=case)
        if (compared := compared + 1) == 3 * EFFORT:
            break
    assert compared
