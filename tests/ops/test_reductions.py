import math

import numpy as np
import pytest
from scipy import special

import tuner
from support import DTYPES, assert_same_bits, noise, sampled
from tuner import ops


@pytest.mark.sweep(2)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "argmax", "argmin"])
def test_values_and_dtypes_are_numpys(name, dtype):
    x = noise((3, 37, 5), dtype)
    for options in ({}, {"axis": -2, "keepdims": True}):
        actual, expected = getattr(ops, name)(x, **options), np.asarray(getattr(np, name)(x, **options))
        if expected.dtype.kind != "f" or name not in ("sum", "mean"):
            assert_same_bits(actual, expected)
            continue
        # A float16 is summed in float32, and rounded once.
        exact, size = (getattr(np, name)(each.astype(np.longdouble), **options) for each in (x, abs(x.astype(float))))
        slack = abs(np.spacing(expected)) / 2 + np.finfo(np.promote_types(expected.dtype, "float32")).eps * size
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        assert (abs(actual - exact) <= slack).all()


@pytest.mark.parametrize("axis", [0, 1])
def test_nan_infinity_and_ties(target, axis):
    x = noise((40, 40), "int8").astype("float32") // 64
    x[3, 7], x[3, 30], x[9, 7], x[12, 20], x[14, 20], x[:, 2], x[5] = *[np.nan] * 3, np.inf, -np.inf, *[-np.inf] * 2
    for seed, name in enumerate(["sum", "max", "min", "argmax", "argmin"]):
        with np.errstate(invalid="ignore"):
            expected = getattr(x, name)(axis)
        compiled = sampled(lambda x, name=name: getattr(x, name)(axis), x, seed=seed, target=target)
        np.testing.assert_array_equal(compiled(x), expected, strict=True)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("data", ["uniform", "equal", "equal and ragged"])
def test_long_sums_are_as_accurate_as_numpys(target, data, seed):
    length = 3_000_001 if "ragged" in data else 1 << 22
    x = noise((length,)) + 1 if data == "uniform" else np.full(length, 0.1, "float32")
    exact, total = math.fsum(x.tolist()), sampled(ops.sum, x, seed=seed, target=target)(x)
    assert abs(float(total) - exact) <= max(abs(float(x.sum()) - exact), 2 * np.spacing(total))


def test_one_accumulator_keeps_a_long_sum_accurate():
    x = np.full(1 << 24, 0.1, "float32")
    (kernel,) = tuner.compile(ops.sum, x, target="cpu").kernels
    config = kernel.space.fit(kernel.config | {"lanes": 1, "vectors": 1, "parts": 1})
    scalar = tuner.compile(ops.sum, x, target="cpu", configs=[config])
    assert abs(scalar(x) - x.sum(dtype=float)) <= np.spacing(scalar(x))
    x[5] = np.inf
    assert scalar(x) == np.inf


def test_empty_axes():
    assert_same_bits(ops.sum(np.ones((0, 3), "int8"), 0), np.zeros(3, "int64"))
    assert np.isnan(ops.mean(np.ones((2, 0), "float32"), 1)).all()
    assert ops.max(np.ones((0, 3)), 1).shape == (0,)
    assert ops.softmax(np.ones((2, 0))).shape == (2, 0)
    attend = tuner.jit(lambda q, k: ops.softmax(q @ k.T) @ k)
    assert_same_bits(attend(np.ones((9, 8)), np.ones((0, 8))), np.zeros((9, 8)))
    with pytest.raises(ValueError, match="have no argmax"):
        ops.argmax(np.ones((0, 3)), 0)


@pytest.mark.parametrize("axis", [0, -1, (0, 2)])
def test_softmax(eager, axis):
    x = noise((7, 5, 45)) * 200
    x[0, 0, :9] = -np.inf
    np.testing.assert_allclose(ops.softmax(x, axis), special.softmax(x.astype(float), axis), rtol=3e-5, atol=1e-37)
    np.testing.assert_allclose(ops.log_softmax(x, axis), special.log_softmax(x.astype(float), axis), 1e-5, 1e-12)


def test_layer_norm_far_from_zero(eager):
    x, scale, bias = noise((3, 10, 30)) + 1000, noise((10, 30), seed=1), noise((30,), seed=2)
    centred = x - x.mean((1, 2), float, keepdims=True)
    expected = centred / np.sqrt(centred.var((1, 2), keepdims=True) + 1e-5) * scale + bias
    np.testing.assert_allclose(ops.layer_norm(x, scale, bias, axis=1), expected, atol=1e-3)
    with pytest.raises(ValueError, match="scale"):
        ops.layer_norm(x, noise((2, 1, 1, 30)))


def test_layer_norm_rounds_a_float16_once():
    x, scale, bias = (noise(shape, "float16", seed) for seed, shape in enumerate([(50, 64), (64,), (64,)]))
    wide = ops.layer_norm(*(each.astype("float32") for each in (x, scale, bias)))
    assert_same_bits(ops.layer_norm(x, scale, bias), wide.astype("float16"))


def test_reductions_take_open_dimensions():
    centre = tuner.compile(lambda x: x - x.mean(0), tuner.Spec((None, 3), "float32"))
    for x in (noise((5, 3)), noise((70, 3))):
        np.testing.assert_allclose(centre(x), x - x.mean(0), atol=1e-6)
