"""Kernels with several results, and reductions that are fused with the arithmetic on their rows."""

import pickle

import numpy as np
import pytest
from scipy import special

import tuner
from support import QUICK_ON_BOTH, check_config, lowered, noise, sampled
from tuner import ops


def residual_norm(x, r, sqrt=ops.sqrt):
    y = x + r
    return y, y / sqrt((y * y).mean(-1, keepdims=True) + 1e-6)


def assert_all_close(actual, expected, **tolerance):
    for result, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(result, wanted, strict=True, **tolerance)


@pytest.mark.parametrize("shape", [(768,), (5, 3), (2, 37, 131), (3, 70_001)])
def test_a_residual_and_its_normalisation_are_one_kernel(target, shape):
    x, r = noise(shape), noise(shape, seed=1)
    compiled = tuner.compile(residual_norm, x, r, target=target, threads=2)
    assert len(compiled.kernels) == 1
    np.testing.assert_array_equal(compiled(x, r)[0], x + r)
    assert_all_close(compiled(x, r), residual_norm(x, r, np.sqrt), rtol=1e-6)


def test_scores_and_their_softmax_are_one_kernel(target):
    x, r = noise((9, 203)), noise((203,), seed=1)
    compiled = tuner.compile(lambda x, r: (x * r, ops.softmax(x * r)), x, r, target=target)
    assert len(compiled.kernels) == 1
    assert_all_close(compiled(x, r), [x * r, special.softmax(x * r, -1)], rtol=1e-5)


W = noise((37, 24), seed=2)
ONE_KERNEL = {
    "elementwise": lambda x: (y := ops.exp(x), y > 1, (y > 1) * y),
    "transposed": lambda x: (y := x.transpose(0, 2, 1) * 2, y.astype("float16")),
    "concatenated": lambda x: (y := ops.concatenate([x, -x], 2), y + 1),
    "product": lambda x: (y := x @ W, ops.relu(y)),
    "convolution": lambda x: (y := ops.conv(x, noise((9, 11, 3))) + 1, y * y),
    "pooling": lambda x: (y := ops.max_pool(x, 2), y.astype("int8")),
    "resize": lambda x: (y := ops.resize(x, (15, 50), axes=(1, 2), mode="linear"), y > 0),
    "padded resize": lambda x: (
        y := ops.pad(ops.resize(x, (15,), axes=(1,), mode="linear"), ((0, 0), (1, 2), (0, 0))),
        y + 1,
    ),
    "sum": lambda x: (y := x.sum(1), y * 2),
    "cumsum": lambda x: (y := ops.cumsum(x, 1), -y),
    "softmax first": lambda x: (y := ops.softmax(x), y * x),
    "row maximum": lambda x: (y := x * 3, y - y.max(-1)[..., None]),
    "short rows": lambda x: (y := x[..., :6].reshape(3, 22, 3) * 2, y / abs(y).sum(-1, keepdims=True)),
    "two axes": lambda x: (y := abs(x), y / y.sum((1, 2), keepdims=True)),
    "float16": lambda x: residual_norm(x.astype("float16"), np.float16(1)),
    "integers": lambda x: (y := (x * 99).astype("int32"), y - y.min(2, keepdims=True)),
}


@pytest.mark.sweep(3)
@pytest.mark.parametrize("name", ONE_KERNEL)
def test_every_family_writes_several_results(target, name):
    program, x = ONE_KERNEL[name], noise((3, 11, 37))
    (kernel,) = (compiled := tuner.compile(program, x, target=target)).kernels
    expected = program(x)
    assert len(kernel.workload.outputs) == len(expected)
    assert_all_close(compiled(x), expected, rtol=2e-3 if name == "float16" else 1e-5, atol=1e-6)
    for seed in (3, 4) if target != "opencl" else (3,):
        check_config(program, [x], target, seed)


@pytest.mark.sweep(2, on_opencl=2)
@pytest.mark.parametrize(
    ("shape", "dtype"), [((37, 21, 3), "uint8"), ((131, 7), "float32"), ((3, 2), "float64"), ((5,), "int32")]
)
def test_short_rows_have_an_algorithm_of_their_own(target, shape, dtype):
    def program(x):
        return x - x.min(-1, keepdims=True)

    (kernel,) = (compiled := tuner.compile(program, x := noise(shape, dtype), target=target)).kernels
    assert kernel.config["algorithm"] == "short_rows" or not kernel.backend.device.is_host
    np.testing.assert_array_equal(compiled(x), np.subtract(x, x.min(-1, keepdims=True)), strict=True)
    for seed in range(1, 3 if target == "opencl" else 7):
        check_config(program, [x], target, seed)


def test_a_value_that_later_kernels_read_is_written_by_its_first_reader():
    def program(x, r):
        y, normalised = residual_norm(x, r)
        return y + normalised @ noise((37, 37))

    x, r = noise((11, 37)), noise((11, 37), seed=1)
    compiled = tuner.compile(program, x, r)
    assert [len(kernel.workload.outputs) for kernel in compiled.kernels] == [2, 1]
    np.testing.assert_allclose(compiled(x, r), program(x, r), atol=1e-5)


def test_a_product_keeps_its_epilogue_before_a_normalisation():
    steps = lowered(lambda x: residual_norm(x @ W, np.float32(1))[1], [noise((11, 37))]).steps
    assert [(step.workload.name.split("+")[0], len(step.writes)) for step in steps] == [("matmul", 1), ("multiply", 1)]


@pytest.mark.parametrize(
    ("program", "shape"),
    [
        (lambda x: x - x.mean(0), (9, 40)),  # not a row
        (lambda x: x.T - x.T.max(1, keepdims=True), (9, 40)),  # the rows are strided
        (lambda x: (x - x.max(1, keepdims=True)).T, (9, 40)),
        (lambda x: (y := ops.exp(x), ops.softmax(y)), (9, 40)),  # it would be computed twice
        (lambda x: x - x.sum(1), (9, 9)),  # the totals are broadcast down the columns
        (lambda x: (total := x.sum(1, keepdims=True), x / total), (9, 40)),  # they are a result too
        (lambda x: x - x.mean(1, keepdims=True), (1, 1 << 20)),  # one thread would do all the work
    ],
)
def test_what_would_be_slower_stays_apart(program, shape):
    compiled = tuner.compile(program, x := noise(shape), threads=2)
    assert len(compiled.kernels) == 2
    np.testing.assert_allclose(np.hstack(compiled(x)), np.hstack(program(x)), rtol=1e-4, atol=1e-5)


@QUICK_ON_BOTH
def test_several_results_are_tuned_recorded_and_shipped(target, db, tune, tmp_path):
    x, r = noise((9, 131)), noise((131,), seed=1)
    (result,) = tuner.tune(residual_norm, x, r, target=target, db=db, trials=3).kernels
    assert (result.trials, result.failed) == (3, 0)
    assert tune("export", "log.jsonl")[0] == tune("import", "log.jsonl", "--db", "copy.db")[0] == 0
    assert "-> float32:9x131 float32:9x131" in (shown := tune("show", "--code", "--db", "copy.db")[1])
    assert "y1" in shown
    compiled = tuner.compile(residual_norm, x, r, target=target, db=tmp_path / "copy.db", strict=True)
    compiled.save(tmp_path / "saved")
    for each in (tuner.load(tmp_path / "saved"), pickle.loads(pickle.dumps(compiled))):
        assert_all_close(each(x, r), residual_norm(x, r, np.sqrt), rtol=1e-6)


def test_several_results_go_into_out_even_over_an_input():
    x, r = noise((300, 400)), noise((300, 400), seed=1)
    expected, compiled = residual_norm(x, r, np.sqrt), sampled(residual_norm, x, r, seed=1)
    cropped = np.pad(x, 3)[3:-3, 3:-3]
    assert_all_close(compiled(cropped, r), expected, rtol=1e-6)
    compiled(x, r, out=(x, other := np.empty_like(x)))
    assert_all_close((x, other), expected, rtol=1e-6)


@QUICK_ON_BOTH
def test_several_results_of_an_open_program(target):
    compiled = tuner.compile(residual_norm, tuner.Spec((None, 40), "float32"), noise((40,)), target=target)
    assert len(compiled.kernels) == 1
    for rows in (0, 1, 50):
        x, r = noise((rows, 40)), noise((40,), seed=1)
        assert_all_close(compiled(x, r), residual_norm(x, r, np.sqrt), rtol=1e-6)
