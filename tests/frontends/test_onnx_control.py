"""Models with graphs, sequences and shapes that depend on values, beside ONNX Runtime."""

import numpy as np
import onnx
import pytest

import tuner
from one_node import beside_runtime, parsed
from support import assert_same_bits, noise
from tuner import ops

X = noise((5, 3))
NUMBERS = "<int64 one = {1}, int64[1] first = {0}, int64[1] second = {1}, float half = {0.5}, bool yes = {1}>"

NATIVE = {
    "a counted loop that slices": (
        f"""g (float[n, 3] x) => (float[] total, float[] rows) {NUMBERS} {{
            shape = Shape <end = 1> (x)  n = Squeeze(shape)  start = Constant <value = float[1, 3] {{0, 0, 0}}> ()
            total, rows = Loop(n, yes, start)
            <body = step (int64 i, bool going, float[] sum) => (bool more, float[] next, float[] row) {{
                more = Identity(going)  j = Add(i, one)  from = Unsqueeze(i, first)  to = Unsqueeze(j, first)
                row = Slice(x, from, to, first)  scaled = Mul(sum, half)  next = Add(scaled, row)
            }}>
        }}""",
        [X],
        [X[:1]],
    ),
    "nested loops with a branch": (
        f"""g (float[n, 3] x, int64 times) => (float[] y) {NUMBERS} {{
            y = Loop(times, yes, x)
            <body = outer (int64 i, bool a, float[] p) => (bool b, float[] q) {{
                b = Identity(a)
                q = Loop(i, yes, p)
                <body = inner (int64 j, bool c, float[] r) => (bool d, float[] s) {{
                    top = ReduceMax <keepdims = 0> (r)  is_high = Greater(top, half)  d = Less(j, times)
                    s = If(is_high) <
                        then_branch = t () => (float[] u) {{ u = Mul(r, half) }},
                        else_branch = e () => (float[] u) {{ u = Add(r, x) }}>
                }}>
            }}>
        }}""",
        [X, 5],
        [X[:2], 0],
    ),
    "a scan in both directions": (
        """g (float[3] start, float[3, n] x, float[n, 3] y) => (float[] last, float[] a, float[] b) {
            last, a, b = Scan(start, x, y) <
                num_scan_inputs = 2, scan_input_axes = [1, 0], scan_input_directions = [0, 1],
                scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
                body = step (float[3] s, float[3] p, float[3] q) => (float[3] t, float[3] u, float[3] v) {
                    u = Mul(s, p)  t = Add(u, q)  v = Identity(t)
                }>
        }""",
        [X[0], X.T, X],
        [X[0], X.T[:, :1], X[:1]],
    ),
    "sequences of known length": (
        f"""g (float[n, 3] x) => (float[] y, float[] z, int64 count) {NUMBERS} {{
            columns = SplitToSequence <axis = 1> (x)  longer = SequenceInsert(columns, x, one)
            fewer = SequenceErase(longer)
            doubled = SequenceMap(fewer, half)
            <body = each (float[] a, float b) => (float[] c) {{ c = Div(a, b) }}>
            y = ConcatFromSequence <axis = -1> (doubled)  count = SequenceLength(doubled)
            pair = SequenceConstruct(x, y)  maybe = Optional(pair)  again = OptionalGetElement(maybe)
            has = OptionalHasElement(maybe)  place = Cast <to = 7> (has)  z = SequenceAt(again, place)
        }}""",
        [X],
        [X[:0]],
    ),
    "a sequence that a loop appends to": (
        f"""g (float[n, 3] x) => (float[] y) {NUMBERS} {{
            rows = SplitToSequence <keepdims = 0> (x)  count = SequenceLength(rows)  empty = SequenceEmpty()
            all = Loop(count, yes, empty)
            <body = step (int64 i, bool going, seq(float[]) old) => (bool more, seq(float[]) new) {{
                more = Identity(going)  row = SequenceAt(rows, i)  less = Neg(row)
                both = SequenceInsert(old, row)  new = SequenceInsert(both, less)
            }}>
            y = ConcatFromSequence <axis = 1, new_axis = 1> (all)
        }}""",
        [X],
        [X[:1]],
    ),
}
STAGED = {
    "a loop that stops early": (
        f"""g (float[3] x, int64 most, bool go) => (float[] y, float[] rows) {NUMBERS} {{
            y, rows = Loop(most, go, x)
            <body = step (int64 i, bool going, float[3] p) => (bool more, float[3] q, float[3] row) {{
                q = Mul(p, half)  row = Neg(p)  top = ReduceMax <keepdims = 0> (q)  more = Greater(top, half)
            }}>
        }}""",
        [[90, 1, 2], 2**63 - 1, True],
        [[90, 1, 2], 3, True],
        [[90, 1, 2], 3, False],
    ),
    "a sequence that a loop reads": (
        f"""g (float[3] x, int64 count) => (float[] y) {NUMBERS} {{
            start = SequenceConstruct(x, x)
            all = Loop(count, yes, start)
            <body = step (int64 i, bool going, seq(float[]) old) => (bool more, seq(float[]) new) {{
                more = Identity(going)  j = Add(i, one)  a = SequenceAt(old, i)  b = SequenceAt(old, j)  c = Add(a, b)
                new = SequenceInsert(old, c)
            }}>
            y = ConcatFromSequence <axis = 0> (all)
        }}""",
        [X[0], 6],
        [X[0], 0],
    ),
    "branches of other lengths, with counts": (
        f"""g (float[n, 3] x, bool flag) => (float[] y) {NUMBERS} {{
            kept = If(flag) <
                then_branch = t () => (float[] u) {{ a = Greater(x, half)  b = NonZero(a)  u = Cast <to = 1> (b) }},
                else_branch = e () => (float[] u) <float[2] own = {{3, 4}}> {{ u = Unsqueeze(own, first) }}>
            y = Add(kept, half)
        }}""",
        [X, True],
        [X, False],
        [X * 0, True],
    ),
    "shapes from values": (
        """g (float[n, 3] x, int64[2] shape, int64[1] k, int64[4] pads, int64[2] ends, int64[2] split)
            => (float[] a, float[] b, float[] c, float[] d, float[] e, float[] f, float[] h)
            <int64[1] back = {-2}, int64[1] zero = {0}> {
            a = Reshape(x, shape)  b, places = TopK(x, k)  c = Pad(x, pads)  start, end = Split <num_outputs = 2> (ends)
            d = Slice(x, start, end, zero, back)  e, rest = Split <axis = 1> (x, split)
            f = Tile(x, split)  h = ConstantOfShape(split)
        }""",
        [X, [-1, 5], [2], [1, -1, 0, 2], [-1, 0], [1, 2]],
        [X[:4], [0, 3], [3], [-2, 0, 3, -1], [-9, -99], [3, 0]],
    ),
    "sizes of a resize": (
        """g (float[1, 2, 5, 3] x, int64[4] sizes) => (float[] y) { y = Resize <mode = "linear"> (x, , , sizes) }""",
        [np.stack([X, -X])[None], [1, 2, 9, 7]],
        [np.stack([X, -X])[None], [1, 2, 2, 40]],
        [np.stack([X, -X])[None], [1, 2, 5, 3]],
    ),
    "sizes that resize the channels": (
        """g (float[1, 5, 3] x, int64[3] sizes) => (float[] y) { y = Resize(x, , , sizes) }""",
        [X[None], [1, 5, 7]],
        [X[None], [2, 3, 4]],
    ),
    "ranges, and a root of a length": (
        """g (float[n] x, float limit, int64 depth) => (float[] y, float[] steps, float[] hot)
            <float start = {0.5}, float step = {0.75}, float[2] values = {0, 1}, int64[3] picks = {0, 2, 1}> {
            shape = Shape(x)  real = Cast <to = 1> (shape)  root = Sqrt(real)  side = Cast <to = 7> (root)
            square = Concat <axis = 0> (side, side)  y = Reshape(x, square)
            steps = Range(start, limit, step)  hot = OneHot(picks, depth, values)
        }""",
        [noise((9,)), 3.1, 3],
        [noise((49,)), -1, 5],
    ),
}


@pytest.mark.sweep(1, on_opencl=2)
@pytest.mark.parametrize("name", NATIVE | STAGED)
def test_beside_onnx_runtime(name, target, tmp_path):
    text, *calls = (NATIVE | STAGED)[name]
    compiled = beside_runtime(model := parsed(text), *calls, target=target)
    assert bool(compiled._part.plan.waits) == (name in STAGED)
    compiled.save(tmp_path / "saved")
    beside_runtime(model, *calls, compiled=tuner.load(tmp_path / "saved"))


@pytest.mark.parametrize("name", STAGED)
def test_arrays_pin_no_length(name):
    text, first, *others = STAGED[name]
    specs = tuner.compile(model := parsed(text)).inputs.values()
    given = [np.asarray(x, spec.dtype) for x, spec in zip(first, specs, strict=True)]
    same = [[given[0], *call[1:]] for call in others if np.shape(call[0]) == given[0].shape]
    beside_runtime(model, first, *same, compiled=tuner.compile(model, *given))


@pytest.mark.slow
@pytest.mark.parametrize("name", STAGED)
def test_tuning_with_guessed_lengths(name, db):
    text, *calls = STAGED[name]
    tuner.tune(model := parsed(text), db=db, trials=20)
    beside_runtime(model, *calls, compiled=tuner.compile(model, db=db))


def test_a_length_that_an_operator_needs_is_pinned():
    model = parsed(
        """g (float[1, 1, 6] x, float[6] flat, int64[3] shape) => (float[] y) {
            w = Reshape(flat, shape)  y = Conv(x, w)
        }"""
    )
    inputs = noise((1, 1, 6)), noise((6,))
    compiled = beside_runtime(model, [*inputs, [2, 1, 3]], compiled=tuner.compile(model, *inputs, [2, 1, 3]))
    with pytest.raises(ValueError, match="shape sets a shape"):
        compiled(*inputs, [3, 1, 2])


SQUEEZE = f"""g (float[3, n] x) => (float[] y) {NUMBERS} {{
    length = Shape <start = 1> (x)  is_one = Equal(length, one)
    y = If(is_one) <
        then_branch = t () => (float[] u) {{ u = Squeeze(x, second) }},
        else_branch = e () => (float[] u) {{ u = Neg(x) }}>
}}"""


def test_a_branch_that_decides_a_rank_is_assumed_and_checked():
    squeezing, keeping = (
        tuner.compile(parsed(SQUEEZE), dims=dims) for dims in (None, {"n": tuner.Dim("n", typical=5)})
    )
    assert_same_bits(squeezing(X.T[:, :1]), X[0])
    assert_same_bits(keeping(X.T), -X.T)
    for compiled, x in ((squeezing, X.T), (keeping, X.T[:, :1])):
        with pytest.raises(ValueError, match="an If gives results of other ranks"):
            compiled(x)


def test_an_error_in_a_body_names_its_place():
    text = SQUEEZE.replace("Neg(x)", 'Pad <mode = "odd"> (x, one)').replace("[3, n]", "[3, 2]")
    with pytest.raises(tuner.TunerError, match="If node 'y': in its else_branch, Pad node 'u': "):
        tuner.compile(parsed(text))
    with pytest.raises(tuner.TunerError, match=r"not supported: 'Det' \(1 node\)"):
        tuner.compile(parsed(SQUEEZE.replace("Neg", "Det")))


TWO = """g (float[batch, 3] x, float[3] w) => (float[] y, float[] z) { a = Mul(x, w)  y = Relu(a)  z = Det(a) }"""


def test_outputs_chooses_any_values_and_needs_only_their_operators(tmp_path, db):
    onnx.save(parsed(TWO), path := tmp_path / "two.onnx")
    compiled = tuner.compile(path, outputs=["y", "a"])
    results = compiled.run({"x": X, "w": X[0]})
    assert list(results) == ["y", "a"]
    assert_same_bits(results["a"], X * X[0])
    assert_same_bits(tuner.compile(path, outputs=["y"])(X, X[0]), results["y"])
    assert len(tuner.tune(path, outputs=["a"], db=db, trials=2).kernels) == 1
    assert_same_bits(tuner.compile(lambda x: (x + 1, -x), X, outputs=["output 1"])(X), -X)
    for outputs, message in (
        (["Y"], "did you mean 'y'"),
        ("y", "pass a list"),
        ([], "at least one"),
        (["y", "y"], "each once"),
    ):
        with pytest.raises(tuner.TunerError, match=message):
            tuner.compile(path, outputs=outputs)


def test_a_model_joins_a_traced_function(target, tmp_path):
    network = tuner.jit(parsed(TWO), outputs=["y"])

    def best_two(photo):
        return ops.top_k(network(ops.resize(photo, (4, 3), axes=(0, 1)), w=[1, 2, 3]), 2)

    tuner.compile(best_two, tuner.Spec(("h", "w"), "float32"), target=target).save(tmp_path / "saved")
    for photo in (noise((9, 7)), noise((3, 20))):
        scores = np.maximum(ops.resize(photo, (4, 3), axes=(0, 1)) * np.float32([1, 2, 3]), 0)
        for program in (tuner.load(tmp_path / "saved"), tuner.jit(best_two)):
            assert_same_bits(program(photo)[0], -np.sort(-scores)[:, :2])
    with pytest.raises(tuner.TunerError, match="takes 'x' float32:batchx3"):
        tuner.compile(lambda x: network(x, X[0]), tuner.Spec(("n", "m"), "float32"))(X.T)


def test_a_jitted_model_on_arrays():
    network = tuner.jit(parsed(TWO), outputs=["a"])
    for n in range(1, 13):
        assert_same_bits(network(w=X[0], x=(x := noise((n, 3)))), x * X[0])
    assert list(network.compile().inputs) == ["x", "w"]
    assert_same_bits(tuner.jit(ops.negative).compile(X)(X), -X)
    for call, message in ((lambda: network(X), "takes 2"), (lambda: network(X, X[0].astype(float)), "cast it")):
        with pytest.raises(tuner.TunerError, match=message):
            call()
    scaling = tuner.jit(parsed("g (float[2] x, float[1] scales) => (float[] y) { y = Resize(x, , scales) }"))
    assert [scaling(X[0, :2], np.float32([n])).size for n in (2, 3, 2)] == [4, 6, 4]
