import math

import numpy as np
import pytest

import tuner
from support import DTYPES, FLOATS, any_bits, assert_same_bits, noise
from tuner import ops
from tuner.ops.eager import elementwise
from tuner.templates.operators.ufuncs import DEFINITIONS, Ufunc

BINARY = [
    "add",
    "subtract",
    "multiply",
    "divide",
    "floor_divide",
    "remainder",
    "fmod",
    "minimum",
    "maximum",
    "equal",
    "not_equal",
    "less",
    "less_equal",
    "greater",
    "greater_equal",
    "logical_and",
    "logical_or",
    "logical_xor",
    "bitwise_and",
    "bitwise_or",
    "bitwise_xor",
    "left_shift",
    "right_shift",
]
UNARY = ["negative", "abs", "sign", "floor", "ceil", "round", "sqrt", "logical_not", "invert", "isnan", "isinf"]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -0.5, 1.5, 2.5, 2.0, -2.0, 3.0, -3.0, 7.0, math.inf, -math.inf, math.nan]


def corners(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if dtype in FLOATS:
        limits = np.finfo(dtype)
        return np.array([*SPECIAL, limits.max, limits.min, limits.tiny, limits.smallest_subnormal], dtype)
    limits = np.iinfo(dtype)
    return np.array([n for n in (0, 1, -1, 2, 3, 7, -7, 8, 63, 64, limits.min, limits.max) if n >= limits.min], dtype)


def numpy_takes(name, *arrays):
    try:
        with np.errstate(all="ignore"):
            return getattr(np, name)(*arrays)
    except TypeError:
        return None


@pytest.mark.sweep(5)
# The other dtypes take the same paths through the OpenCL translator, whose builds are slow.
@pytest.mark.parametrize(
    ("dtype", "target"),
    [(dtype, "cpu") for dtype in DTYPES]
    + [pytest.param(d, "opencl", marks=pytest.mark.slow) for d in ("bool", "int8", "uint64", "float16", "float32")],
    indirect=["target"],
)
def test_exact_functions_match_numpy_on_corners_and_noise(dtype, target):
    values = np.concatenate([corners(dtype), noise([21], dtype)])
    a, b = (each.ravel() for each in np.meshgrid(values, values))
    calls = {name: 2 if name in BINARY else 1 for name in BINARY + UNARY}
    expected = {name: y for name, n in calls.items() if (y := numpy_takes(name, *(a, b)[:n])) is not None}

    def program(*inputs):
        return [getattr(ops, name)(*inputs[: calls[name]]) for name in expected]

    for (name, wanted), actual in zip(expected.items(), tuner.compile(program, a, b, target=target)(a, b), strict=True):
        np.testing.assert_array_equal(actual, wanted, name, strict=True)
        if wanted.dtype.kind == "f" and name not in ("minimum", "maximum"):
            assert (np.signbit(actual) == np.signbit(wanted))[wanted == 0].all(), name
    for name in calls.keys() - expected.keys():
        with pytest.raises(TypeError, match=f"does not take {dtype}"):
            getattr(ops, name)(*(a, b)[: calls[name]])


def long_erf(x):
    """A series of positive terms, which loses nothing."""
    term = total = x = np.clip(x, -7, 7)
    for n in range(1, 220):
        term = term * 2 * x * x / (2 * n + 1)
        total = total + term
    return total * np.exp(-x * x) * 2 / np.sqrt(np.arccos(np.longdouble(-1)))


def long_normal_cdf(x):
    """In the tails by Laplace's continued fraction."""
    rest = size = np.clip(abs(x), 1, 50)
    for n in range(700, 0, -1):
        rest = size + n / rest
    tail = np.exp(-size * size / 2) / rest / np.sqrt(2 * np.arccos(np.longdouble(-1)))
    return np.where(abs(x) < 1, (1 + long_erf(x / np.sqrt(np.longdouble(2)))) / 2, np.where(x < 0, tail, 1 - tail))


EXACT = {
    **{
        name: getattr(np, name)
        for name in ("exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh")
    },
    **{name: getattr(np, name) for name in ("arcsin", "arccos", "arctan", "arcsinh", "arccosh", "arctanh")},
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": long_erf,
}


def assert_within_its_bound(name, actual, exact):
    dtype = actual.dtype
    ulps = 1 if dtype == np.float16 else DEFINITIONS[name].ulps[dtype == np.float64]
    if np.finfo(np.longdouble).bits == dtype.itemsize * 8:  # the reference then has rounding errors of its own
        ulps += 8
    rounded = exact.astype(dtype)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(actual[~finite], rounded[~finite], name)
    last_place = np.spacing(np.minimum(abs(rounded), np.nextafter(np.finfo(dtype).max, dtype.type(0))))
    assert (abs(actual - exact) / last_place)[finite].max() <= ulps, name
    assert (np.signbit(actual) == np.signbit(rounded))[rounded == 0].all(), name


@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_approximations_keep_their_stated_bounds(dtype, target):
    spread = [noise([20_000], dtype) * reach for reach in (1, 7, 110, 750)]
    x = np.concatenate([corners(dtype), any_bits([20_000], dtype), *spread])
    program = tuner.compile(lambda x: [getattr(ops, name)(x) for name in EXACT], x, target=target)
    for (name, exact), actual in zip(EXACT.items(), program(x), strict=True):
        assert_within_its_bound(name, actual, exact(x.astype(np.longdouble)))

    pairs = [
        np.concatenate([each.ravel(), np.roll(x, n)])
        for n, each in enumerate(np.meshgrid(corners(dtype), corners(dtype)))
    ]
    angles = tuner.compile(ops.arctan2, *pairs, target=target)(*pairs)
    assert_within_its_bound("arctan2", angles, np.arctan2(*(each.astype(np.longdouble) for each in pairs)))

    base = noise([40_000], dtype) * 0.7 + 1.3
    exponent = (noise([40_000], dtype, 1) * 0.99 * np.log(np.finfo(dtype).max) / np.log(base)).astype(dtype)
    grid = [each.ravel() for each in np.meshgrid(corners(dtype), corners(dtype))]
    a, b = np.concatenate([base, grid[0]]), np.concatenate([exponent, grid[1]])
    assert_within_its_bound("power", tuner.compile(ops.pow, a, b, target=target)(a, b), a.astype(np.longdouble) ** b)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_sine_and_cosine_keep_their_digits_near_their_zeros(dtype, target):
    multiples = np.concatenate([np.arange(1, 9000), np.arange(1, 9000) * 1021]) * np.arccos(np.longdouble(0))
    hardest = 16367173 * 2.0**72 if dtype == "float32" else 6381956970095103 * 2.0**797
    x = np.append(multiples, hardest).astype(dtype)
    program = tuner.compile(lambda x: (ops.sin(x), ops.cos(x)), x, target=target)
    for name, actual in zip(("sin", "cos"), program(x), strict=True):
        assert_within_its_bound(name, actual, EXACT[name](x.astype(np.longdouble)))
    order = np.random.default_rng(0).permutation(len(x))  # a large neighbour changes no bit
    assert_same_bits(program(x[order])[0], program(x)[0][order])


@pytest.mark.parametrize("dtype", FLOATS)
@np.errstate(all="ignore")
def test_the_normal_distribution_keeps_its_bound_in_the_tail(dtype, target):
    x = np.concatenate([corners(dtype), *(noise([3000], dtype) * reach for reach in (1, 6, 15, 40))])
    actual = tuner.compile(lambda x: elementwise("normal_cdf", x), x, target=target)(x)
    assert_within_its_bound("normal_cdf", actual, long_normal_cdf(x.astype(np.longdouble)))
    low, high = Ufunc("normal_cdf").bounds(x)
    assert ((low <= actual) & (actual <= high))[~np.isnan(x)].all()


def test_an_approximation_has_the_same_bits_on_both_targets_fused_or_not(opencl):
    def program(x):
        return ops.erf(ops.tanh(x) * 3) + ops.log(ops.sigmoid(x)) * ops.pow(ops.exp(x), x) + ops.log1p(ops.expm1(x))

    x = noise([1001]) * 4
    assert {tuner.compile(program, x, target=t)(x).tobytes() for t in ("cpu", opencl)} == {program(x).tobytes()}


@pytest.mark.sweep(1, on_opencl=2)
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int64", "float32", "float64"])
def test_whole_powers_are_exact(dtype, eager):
    a, b = np.arange(0 if dtype[0] == "u" else -20, 21).astype(dtype)[:, None], np.arange(6).astype(dtype)
    np.testing.assert_array_equal(ops.pow(a, b), (a.astype(np.int64) ** np.arange(6)).astype(dtype), strict=True)
    for constant in (2, 3, 4):
        np.testing.assert_array_equal(ops.pow(a, constant), ops.pow(a, b)[:, constant, None], strict=True)


def test_negative_powers_of_integers():
    assert ops.pow([1, -1, -1, 2], [-3, -3, -2, -1]).tolist() == [1, -1, 1, 0]
    with pytest.raises(ValueError, match="negative power"):
        ops.pow([2], -1)


@pytest.mark.parametrize("name", ["equal", "not_equal", "less", "less_equal", "greater", "greater_equal"])
def test_signed_integers_compare_with_uint64(name):
    a, b = corners("int64")[:, None], corners("uint64")
    assert np.array_equal(getattr(ops, name)(a, b), getattr(np, name)(a, b))
    assert np.array_equal(getattr(ops, name)(b, a), getattr(np, name)(b, a))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.clip(noise([9], "uint8"), -5, 300),
        lambda m: m.clip(noise([9], "int16"), None, 0.5),
        lambda m: m.clip(noise([9]), noise([2, 1]), 0.25),
        lambda m: m.round(noise([9]) * 100, 2),
        lambda m: m.round(noise([9], "float64") * 1e4, -2),
        lambda m: m.round(noise([9], "int32"), -3),
        lambda m: m.multiply(noise([9], "float16"), 0.1),
        lambda m: m.add(noise([9], "uint8"), True),
        lambda m: m.add(1, 2.5),
        lambda m: m.sqrt(noise([9], "uint8")),
    ],
)
@np.errstate(all="ignore")
def test_promotion_follows_numpy(call):
    np.testing.assert_array_equal(call(ops), call(np), strict=True)


def test_equal_numbers_of_other_types_are_not_confused():
    x = np.ones(2, "int8")
    assert [ops.multiply(x, n).dtype for n in (1, 1.0)] == ["int8", "float64"]
    assert [bool(np.signbit(ops.multiply(x, n)[0])) for n in (0.0, -0.0)] == [False, True]
