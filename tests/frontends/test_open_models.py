"""Models whose named dimensions stay open, with the shape arithmetic that exporters write."""

import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from c_programs import run_in_c

import tuner
from support import forbid_compiling, noise
from tuner import Dim
from tuner.compiled.c_export import write_library

HEAD = '<ir_version: 9, opset_import: ["" : 18]> model '
ATTENTION = """
(float[batch, seq, 8] x, float[batch, 2, past, 4] cache, int64[batch, total] mask)
=> (float[?, ?, ?] y, float[?, ?, ?, ?] keys)
<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64[1] first = {0}, int64[1] last = {-1},
 int64[2] heads = {2, 4},
 int64[1] unit = {1}, int64[2] middle = {1, 2}, float low = {-1e9}, float nothing = {0}> {
    shape = Shape(x)
    batch = Gather(shape, zero)
    seq = Gather(shape, one)
    leading = Slice(shape, first, last)
    split = Concat <axis = 0> (leading, heads)
    q4 = Reshape(x, split)
    q = Transpose <perm = [0, 2, 1, 3]> (q4)
    keys = Concat <axis = 2> (cache, q)
    cached = Shape <start = 2, end = 3> (cache)
    past = Squeeze(cached)
    end = Add(past, seq)
    rows = Range(past, end, one)
    columns = Range(zero, end, one)
    column = Unsqueeze(rows, last)
    causal = LessOrEqual(columns, column)
    batches = Unsqueeze(batch, first)
    wanted = Concat <axis = 0> (batches, unit, last, last)
    rank = Shape(wanted)
    ones = ConstantOfShape <value = int64[1] {1}> (rank)
    minus = Mul(ones, last)
    kept = Equal(wanted, minus)
    target = Where(kept, ones, wanted)
    expanded = Expand(causal, target)
    mask4 = Unsqueeze(mask, middle)
    given = Cast <to = 9> (mask4)
    allowed = And(expanded, given)
    bias = Where(allowed, nothing, low)
    turned = Transpose <perm = [0, 1, 3, 2]> (keys)
    scores = MatMul(q, turned)
    length = Cast <to = 1> (end)
    root = Sqrt(length)
    scaled = Div(scores, root)
    masked = Add(scaled, bias)
    weights = Softmax(masked)
    mixed = MatMul(weights, keys)
    back = Transpose <perm = [0, 2, 1, 3]> (mixed)
    y = Reshape(back, shape)
}"""
UPSAMPLE = """
(float[n, 2, h, w] x) => (float[?, ?, ?, ?] y)
<float factor = {1.5}, int64[2] two = {2, 2}, float[2, 2, 3, 3] k = {WEIGHTS}> {
    c = Conv <auto_pad = "SAME_UPPER", strides = [2, 2]> (x, k)
    p = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1], ceil_mode = 1> (c)
    t = ConvTranspose <strides = [2, 2], pads = [1, 0, 1, 0]> (p, k)
    spatial = Shape <start = 2> (x)
    real = Cast <to = 1> (spatial)
    larger = Mul(real, factor)
    whole = Floor(larger)
    lengths = Cast <to = 7> (whole)
    halves = Div(lengths, two)
    sum = Add(lengths, halves)
    leading = Shape <end = 2> (t)
    sizes = Concat <axis = 0> (leading, sum)
    y = Resize <mode = "linear"> (t, "", "", sizes)
}""".replace("WEIGHTS", ", ".join(map(str, np.linspace(-1, 1, 36))))
FOUND = """
(float[n] x) => (int64[?] shape, int64[?, ?] kept) <int64[1] start = {0}, int64[1] stop = {5}, int64[1] axis = {1}> {
    found = NonZero(x)
    kept = Slice(found, start, stop, axis)
    shape = Shape(kept)
}"""


def parsed(text):
    return onnx.parser.parse_model(HEAD + text)


def assert_as_onnx_runtime(model, feeds, monkeypatch, **options):
    session, compiled = onnxruntime.InferenceSession(model.SerializeToString()), tuner.compile(model, **options)
    forbid_compiling(monkeypatch)
    for feed in feeds:
        for actual, expected in zip(compiled.run(feed).values(), session.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-4, 1e-5, strict=True)
    return compiled


def test_attention_with_a_cache_that_starts_empty(target, monkeypatch):
    feeds = [
        {"x": noise((b, seq, 8)), "cache": noise((b, 2, past, 4)), "mask": np.ones((b, total), "int64")}
        for b, seq, past, total in [(1, 21, 0, 21), (1, 1, 21, 22), (3, 2, 40, 42), (2, 1, 0, 1), (2, 3, 17, 1)]
    ]
    compiled = assert_as_onnx_runtime(parsed(ATTENTION), feeds, monkeypatch, target=target)
    assert str(compiled.outputs["keys"]) == "float32:{batch}x2x{past + seq}x4"
    with pytest.raises(ValueError, match=r"do not broadcast.*total is 5 \(axis 1 of mask\)"):
        compiled.run(feeds[0] | {"mask": np.ones((1, 5), "int64")})


def test_windows_and_a_size_that_is_computed_in_floats(target, monkeypatch):
    feeds = [{"x": noise((n, 2, h, w))} for n, h, w in [(1, 37, 64), (2, 8, 71), (3, 5, 6)]]
    assert_as_onnx_runtime(parsed(UPSAMPLE), feeds, monkeypatch, target=target)


@pytest.mark.parametrize(
    "arithmetic",
    [
        "b = Mul(a, long) c = Floor(b)",
        "b = Mul(long, a) c = Ceil(b)",
        "b = Sub(a, half) c = Mul(b, long)",
        "b = Mul(a, half) c = Round(b)",
        "b = Mul(a, half) c = Add(b, half)",
    ],
)
def test_a_length_that_is_computed_in_floats_is_rounded_as_they_are(arithmetic, monkeypatch, tmp_path):
    model = parsed(f"""(float[n] x) => (float[?] y) <float long = {{0.7}}, float half = {{0.5}}> {{
        s = Shape(x) a = Cast <to = 1> (s) {arithmetic} d = Cast <to = 7> (c) y = ConstantOfShape(d) }}""")
    compiled, lengths = tuner.compile(model), [*range(12), 30, 90, 170]  # 0.7 is a little less in float32
    write_library(tmp_path, "f", [("f", compiled)])
    calls = [("f_shapes", [n, np.zeros(1, "int64")]) for n in lengths]
    assert not any(run_in_c(tmp_path, "f", calls, threads=None))
    assert [tuple(shape) for _, (_, shape) in calls] == [compiled(noise((n,))).shape for n in lengths]
    assert_as_onnx_runtime(model, [{"x": noise((n,))} for n in lengths], monkeypatch)


def test_placeholders_name_no_dimension():
    model = parsed("(float[None, None] x) => (float[?, ?] y) { y = Relu(x) }")
    assert tuner.compile(model)(noise((2, 3))).shape == (2, 3)


def test_the_shape_of_a_slice_of_a_count(monkeypatch):
    feeds = [{"x": np.float32(x)} for x in ([0, 1, 0, 1], [1] * 9, [0, 0])]
    assert tuner.compile(parsed(FOUND), feeds[0]["x"])(feeds[0]["x"])[0].tolist() == [1, 2]
    assert_as_onnx_runtime(parsed(FOUND), feeds, monkeypatch)


def test_dims_fixes_or_describes_a_named_dimension():
    seq = Dim("seq", 1, 64, typical=(1, 16))
    compiled = tuner.compile(parsed(ATTENTION), dims={"batch": 1, "seq": seq, "total": Dim("past") + seq})
    assert [str(spec) for spec in compiled.inputs.values()] == [
        "float32:1x{seq}x8",
        "float32:1x2x{past}x4",
        "int64:1x{past + seq}",
    ]


def test_the_command_tunes_at_the_typical_lengths_and_saves(tune, tmp_path):
    onnx.save(parsed("(float[1, seq, 40] x) => (float[1, seq, 40] y) { y = Softmax(x) }"), tmp_path / "m.onnx")
    assert tune("run", "m.onnx", "--dim", "seq=1,24", "--trials", 4)[0] == 0
    assert all(f"softmax float32:1x{n}x40" in tune("list")[1] for n in (1, 24))
    status, _, printed = tune("build", "m.onnx", "float32:1x{s}x40", "--dim", "s=24", "--save", "m.tuner")
    assert (status, "tuned, recorded at" in printed) == (0, True)
    np.testing.assert_allclose(tuner.load(tmp_path / "m.tuner")(np.ones((1, 3, 40), "float32")), 1 / 40)
    for words, message in [(["--dim", "seq"], "such as seq=1,128"), (["--dim", "sq=3"], "did you mean 'seq'")]:
        status, _, printed = tune("run", "m.onnx", *words)
        assert (bool(status), message in printed) == (True, True)
