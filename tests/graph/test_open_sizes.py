import math
import pickle
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

import tuner
from fences import fenced
from support import assert_same_bits, forbid_compiling, noise, run_python
from tuner import Dim, Spec, ops
from tuner.backends.ir.sizes.lengths import Lengths

IMAGE = tuner.Spec((None, None, 3), "uint8")
SIZES = [(1, 1), (1, 300), (2, 3), (56, 64), (56, 17), (168, 192), (97, 131), (700, 45), (45, 900), (0, 0), (300, 64)]


def shrink(mode, like):
    def program(x):
        y = ops.resize(x[..., ::-1], (56, 64), axes=(0, 1), mode=mode, like=like)
        return ops.transpose(ops.cast(y, "float32") - np.arange(3, dtype="float32"), (2, 0, 1))

    return program


def double(x):
    return ops.clip(ops.resize(ops.cast(x, "float32") / 2, scales=(2, 1.5), axes=(0, 1), mode="linear"), 5, 100)


def brighten(x):
    return ops.where(x > 200, x, x + np.array([1, 2, 3], "uint8"))


PROGRAMS = {
    "linear": (shrink("linear", None), 1),
    "pillow": (shrink("cubic", "pillow"), 0),
    "area": (shrink("area", "opencv"), 1),
    "nearest": (shrink("nearest", "torch"), 0),
    "scales": (double, 1e-4),
    "elementwise": (brighten, 0),
}


@pytest.mark.sweep(3, on_opencl=2)
@pytest.mark.parametrize("name", PROGRAMS)
def test_any_size_runs_with_no_further_compilation(name, target, monkeypatch):
    program, tolerance = PROGRAMS[name]
    images = [noise((*size, 3), "uint8") for size in SIZES if all(size) or name in ("scales", "elementwise")]
    expected, compiled = list(map(program, images)), tuner.compile(program, IMAGE, target=target)
    assert len(compiled.kernels) == 1
    forbid_compiling(monkeypatch)
    for number, (image, wanted) in enumerate(zip(images, expected, strict=True)):
        np.testing.assert_allclose(compiled(fenced(image, number % 2)), wanted, 0, tolerance, strict=True)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_photos_do_not_get_the_variant_that_assumes_nothing(name):
    plan = tuner.compile(PROGRAMS[name][0], Spec(("h", "w", 3), "uint8")).kernels[0].plan
    for size in [(480, 640), (1080, 1920), (333, 517), (1000, 300), (168, 192), (100, 80)]:
        assert not Lengths(zip(map(Dim, "hw"), size, strict=True))[plan.launches[-1].when], size


def letterbox(photo):
    y = ops.resize(photo, (64, 64), axes=(0, 1), mode="linear", keep_aspect_ratio_policy="not_larger", like="pillow")
    h, w = y.shape[:2]
    top, left = (64 - h) // 2, (64 - w) // 2
    return ops.pad(y, ((top, 64 - h - top), (left, 64 - w - left), (0, 0)), constant_values=114)


def test_a_letterbox_keeps_its_padding(target):
    compiled = tuner.compile(letterbox, IMAGE, target=target)
    assert compiled.outputs["output 0"] == Spec((64, 64, 3), "uint8")
    for size in [(48, 200), (333, 100), (64, 64), (2, 3)]:
        assert_same_bits(compiled(photo := noise((*size, 3), "uint8")), letterbox(photo))


def test_a_length_is_a_number():
    def program(x):
        y, n = x[:100], x.shape[0]
        scaled = x * n**-0.5, x / n**0.5, x / ops.sqrt(n), x.astype("int8") + ops.minimum(n, 5)
        return y.sum() / y.shape[0], *scaled, n / 4, ops.full((2,), n % 4), n

    compiled = tuner.compile(program, Spec((Dim("n", min=1),), "float32"))
    for x in (np.ones(10, "float32"), noise((131,))):
        for actual, expected in zip(compiled(x), program(x), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-5, 1e-7, strict=True)


def test_a_range_decides_a_branch():
    def program(x):
        n = x.shape[0]
        return x[1] if n and n > 1 and n != 20 and not n >= 10 else x

    assert tuner.compile(program, Spec((Dim("n", 2, 9),), "int8"))(np.int8([4, 5, 6])) == 5


@pytest.mark.parametrize(
    "program",
    [
        lambda x: x if x.shape[0] > 3 else -x,
        lambda x: x if x.shape[0] == 1 else -x,
        lambda x: x if x.shape[0] else -x,
        lambda x: x if x.shape == (4, 3) else -x,
        lambda x: x if x.shape[0] in {1, 2} else -x,
        lambda x: x * {1: 2}.get(x.shape[0], 1),
        lambda x: x * len(x),
        lambda x: x * sum([1] * x.shape[0]),
        lambda x: x * (x.shape[0] == Fraction(4)),
        lambda x: x * max(x.shape),
        lambda x: x * math.gamma(x.shape[0]),
        lambda x: x * np.hanning(x.shape[0])[:, None],
        lambda x: ops.stack(list(x)),
        lambda x: ops.max_pool(x[None], x.shape[0]),
    ],
)
def test_a_length_is_never_guessed(program):
    with pytest.raises(tuner.TunerError, match=r"\bn\b.* is not known while tracing"):
        tuner.compile(program, Spec(("n", 3), "float32"))


def test_an_open_length_of_one_broadcasts(target):
    compiled = tuner.compile(lambda a, b: (a + b).sum(1), *[Spec((None, None), "int32")] * 2, target=target)
    for shapes in [((5, 40), (5, 40)), ((5, 1), (1, 40)), ((1, 1), (0, 7)), ((3, 1), (3, 0))]:
        a, b = (noise(shape, "int32") for shape in shapes)
        assert_same_bits(compiled(a, b), (a + b).sum(1))


def test_each_typical_length_has_a_variant_over_one_copy_of_the_weights(db):
    weights = noise((64, 96))

    def layer(x):
        return x @ weights

    spec = Spec((Dim("rows", typical=(1, 48)), 64), "float32")
    assert [each.failed for each in tuner.tune(layer, spec, trials=4, db=db).kernels] == [0, 0]
    compiled = tuner.compile(layer, spec, db=db, strict=True)
    assert "its config is for rows = 48, and another for rows = 1" in compiled.explain()
    assert [table.nbytes for table in compiled._part.plan.constants.values()] == [weights.nbytes]
    for rows in (0, 1, 5, 48, 301):
        np.testing.assert_allclose(compiled(x := noise((rows, 64))), x @ weights, atol=1e-5)
    assert tuner.compile(layer, Spec((48, 64), "float32"), db=db).kernels[0].origin == "tuned"


def scaled(x, factor):
    return ops.resize(x, (4, 4), axes=(-2, -1)) * factor, x + 1, factor * 2


def test_an_open_program_takes_out_and_other_inputs_and_is_pickled():
    compiled = tuner.compile(scaled, tuner.Spec((None, None, None), "float32"), np.float32(1))
    assert "it takes any size" in compiled.explain()
    for shape in [(1, 8, 9), (3, 2, 2)]:
        x, out = (
            noise(shape),
            (np.empty((shape[0], 4, 4), "float32"), np.empty(shape, "float32"), np.empty((), "float32")),
        )
        pickle.loads(pickle.dumps(compiled))(x, 3, out=out)
        for actual, expected in zip(out, scaled(x, np.float32(3)), strict=True):
            assert_same_bits(actual, expected)
    with pytest.raises(ValueError, match=r"out has shape \(3, 4, 4\); pass shape \(2, 4, 4\)"):
        compiled(noise((2, 2, 2)), 3, out=out)


def test_an_open_program_is_tuned_without_typical_lengths(db):
    (result,) = tuner.tune(brighten, IMAGE, trials=3, db=db).kernels
    compiled = tuner.compile(brighten, IMAGE, db=db, strict=True)
    assert (result.failed, compiled.kernels[0].origin) == (0, "tuned")
    assert_same_bits(compiled(x := noise((9, 70, 3), "uint8")), brighten(x))


PAIR = Spec((Dim("n", 1, 9), "m"), "float32"), Spec(("n",), "float32")


@pytest.mark.parametrize(
    ("program", "shapes", "message"),
    [
        (lambda x, y: x, [(4, 2), (5,)], "the dimension 'n' is 5 on axis 0 of y, but 4 on axis 0 of x"),
        (lambda x, y: x, [(10, 2), (10,)], "the dimension 'n' is 10 on axis 0 of x; pass a length from 1 to 9"),
        (lambda x, y: x, [(4,), (4,)], r"x has shape \(4,\); pass shape \(n, m\)"),
        (lambda x, y: x + y, [(4, 2), (4,)], r"do not broadcast.* m is 2 \(axis 1 of x\), n is 4 \(axis 0 of x\)"),
        (lambda x, y: x @ y, [(4, 2), (4,)], "cannot be multiplied.* m is 2"),
        (lambda x, y: x.squeeze(), [(4, 1), (4,)], r"squeeze would give another rank.* m is 1 \(axis 1 of x\)"),
        (lambda x, y: x.squeeze(1), [(4, 2), (4,)], "are not all 1 long"),
        (lambda x, y: x[:, 2], [(4, 2), (4,)], "index 2 is out of range for an axis of length m"),
        (lambda x, y: x.max(1), [(4, 0), (4,)], "no elements along axes"),
        (lambda x, y: x.reshape(-1, 3), [(4, 2), (4,)], "do not make shape"),
        (lambda x, y: x.astype("uint8") + x.shape[1], [(4, 256), (4,)], "does not fit in uint8"),
        (lambda x, y: ops.gather_nd(x, ops.argwhere(x > 5)).max(), [(4, 2), (4,)], "count is 0"),
    ],
)
def test_mistakes_in_a_call_name_the_input_and_the_dimension(program, shapes, message):
    compiled = tuner.compile(program, *PAIR)
    with pytest.raises(ValueError, match=message):
        compiled(*map(noise, shapes))


@pytest.mark.parametrize(
    ("specs", "dims", "message"),
    [
        (PAIR, {"nn": 3}, "the dimension 'nn' is unknown"),
        (PAIR, {"n": 30}, "pass a length from 1 to 9"),
        (PAIR, {"n": "3"}, "pass a length or a tuner.Dim"),
        ((PAIR[0], Spec((Dim("n", 2),), "float32")), None, "two Dims are named 'n'"),
        ((PAIR[0], Spec((Dim("k") + 1,), "float32")), None, "'k' is not the length of any axis"),
    ],
)
def test_mistakes_in_dims(specs, dims, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.compile(lambda x, y: x, *specs, dims=dims)


def test_dims_fixes_describes_and_relates_lengths():
    specs, n = [Spec((name,), "int8") for name in "abc"], Dim("n", max=4)
    compiled = tuner.compile(lambda a, b, c: ops.concatenate([a, b]) + c, *specs, dims={"a": 2, "b": n, "c": n + 2})
    assert [spec.shape for spec in compiled.inputs.values()] == [(2,), (n,), (n + 2,)]
    assert compiled([1, 2], [3], [1, 1, 1]).tolist() == [2, 3, 4]
    with pytest.raises(ValueError, match=r"axis 0 of c is 4 long; it must be n \+ 2, which is 3"):
        compiled([1, 2], [3], [1, 1, 1, 1])


def test_memory_stays_flat_over_many_sizes():
    compiled, x = (
        tuner.compile(lambda x: ops.resize(x, (40,), mode="linear").sum(), Spec((None,), "float32")),
        noise((900,)),
    )
    tracemalloc.start()
    try:
        used = []
        for start in (100, 300, 500):
            for n in range(start, start + 192):
                compiled(x[:n])
            used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[2] - used[1] < 20_000


@pytest.mark.parametrize(
    ("number", "message"),
    [
        (lambda n: 5 % (n - 3), "5 is divided by n - 3, which is 0.*axis 0 of x"),
        (lambda n: divmod(n, n - 3)[0], "n is divided by n - 3"),
        (lambda n: n * 2**62, "does not fit in int64"),
    ],
)
def test_arithmetic_on_lengths_gives_pythons_answer_or_none(number, message):
    compiled = tuner.compile(lambda x: x * number(x.shape[0]), Spec(("n",), "float64"))
    assert compiled(np.ones(1)).tolist() == [number(1)]
    with pytest.raises(ValueError, match=message):
        compiled(np.ones(3))


def test_a_pad_that_is_empty_at_the_typical_lengths_is_tuned(db):
    def skip_connection(x):
        y = ops.conv_transpose(ops.max_pool(x, 2, strides=2), noise((8, 8, 2, 2)), strides=2)
        y = ops.pad(y, [(0, n - m) for n, m in zip(x.shape, y.shape, strict=True)])
        return ops.conv(ops.concatenate([x, y], 1), noise((2, 16, 3, 3)))

    spec, x = Spec((1, 8, Dim("h", typical=8), Dim("w", typical=8)), "float32"), noise((1, 8, 9, 12))
    tuner.tune(skip_connection, spec, db=db, trials=1)
    compiled = tuner.compile(skip_connection, spec, db=db, strict=True)
    np.testing.assert_allclose(compiled(x), skip_connection(x), atol=1e-4)


def test_no_indices_may_pick_from_an_empty_array(target):
    empty = np.zeros((0, 3), "float32")
    compiled = tuner.compile(lambda x, i: ops.take(x, i, 0), empty, Spec((None,), "int64"), target=target)
    assert compiled(empty, np.zeros(0, "int64")).shape == (0, 3)
    with pytest.raises(IndexError):
        compiled(empty, np.zeros(2, "int64"))


def test_a_typical_length_may_be_one_that_no_call_has():
    compiled = tuner.compile(lambda x: ops.max_pool(x, 4), Spec((1, 8, Dim("t", typical=(1, 128))), "float32"))
    assert_same_bits(compiled(x := noise((1, 8, 9))), ops.max_pool(x, 4))


@pytest.mark.parametrize("length", [0, Dim("n", typical=0)])
def test_an_empty_program_has_nothing_to_tune(length, db):
    assert not tuner.tune(lambda x: x + 1, Spec((length,), "float32"), db=db, trials=1).kernels


@pytest.mark.slow
def test_the_first_call_of_a_process_compiles_nothing(tmp_path):
    code = """
        import llvmlite.binding, numpy, tuner
        compiled = tuner.compile(lambda x: x + 1, tuner.Spec(("n",), "float32"))
        del llvmlite.binding.parse_assembly
        print(compiled(numpy.ones(2, "float32")))
    """
    assert run_python(code, TUNER_CACHE=tmp_path) == "[2. 2.]"


@pytest.mark.parametrize("pads", [(2, 0), (0, 2)])
def test_a_transposed_convolution_may_crop_a_whole_input_pixel(pads):
    def program(x):
        return ops.conv_transpose(x, noise((2, 3, 3)), strides=2, pads=pads)

    compiled = tuner.compile(program, Spec((1, 2, "n"), "float32"))
    for x in (noise((1, 2, n)) for n in (1, 2, 9)):
        np.testing.assert_allclose(compiled(x), tuner.compile(program, x)(x), atol=1e-5, strict=True)
