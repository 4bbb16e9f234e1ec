"""Against NumPy, and against sums written out from ONNX's definitions."""

import itertools
import random

import numpy as np
import pytest

import tuner
from support import DTYPES, assert_same_bits, noise, sampled
from tuner import ops


def whole(shape, seed=0):
    """Floats whose sums are exact in any order."""
    return np.rint(4 * noise(shape, seed=seed))


@pytest.mark.parametrize(
    "shapes",
    [
        [(5,), (5,)],
        [(5,), (2, 5, 3)],
        [(2, 4, 5), (5,)],
        [(2, 1, 4, 5), (3, 5, 19)],
        [(4, 5), (1, 1, 5, 2)],
        [(4, 0), (0, 3)],
        [(0, 4, 5), (5, 3)],
    ],
)
def test_matmul_shapes(shapes):
    a, b = whole(shapes[0]), whole(shapes[1], 1)
    for result in (ops.matmul(a, b), tuner.compile(lambda x: x @ b, a)(a), tuner.compile(lambda y: a @ y, b)(b)):
        np.testing.assert_array_equal(result, a @ b, strict=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_matmul_dtypes(dtype):
    a, b = (whole(shape).astype(dtype) if "float" in dtype else noise(shape, dtype) for shape in ((7, 3), (3, 18)))
    np.testing.assert_array_equal(ops.matmul(a, b), a @ b, strict=True)


def links(inner, outer, kernel, strides, dilations, pads):
    """Each place of the strided side, each tap, and the place of the other side that they meet."""
    for place, tap in itertools.product(np.ndindex(*inner), np.ndindex(*kernel)):
        met = np.multiply(place, strides) + np.multiply(tap, dilations) - pads[: len(kernel)]
        if ((met >= 0) & (met < outer)).all():
            yield place, tap, tuple(met)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(24))
def test_conv_and_its_transpose(seed):
    rng = random.Random(seed)
    rank, group, depth, outputs = rng.choice([1, 2, 2, 3]), *(rng.choice([1, 1, 2, 3]) for _ in range(3))
    kernel, strides, dilations = (np.array([rng.randint(1, most) for _ in range(rank)]) for most in (3, 3, 2))
    pads, spans = np.array([rng.randint(0, 2) for _ in range(2 * rank)]), (kernel - 1) * dilations + 1
    large = spans + [rng.randint(0, 5) for _ in range(rank)]
    small, extra = divmod(large + pads[:rank] + pads[rank:] - spans + strides, strides)
    x, y, w = (
        whole((2, group, depth, *large)),
        whole((2, group, outputs, *small), 1),
        whole((group, outputs, depth, *kernel), 2),
    )
    forwards, backwards = np.zeros_like(y), np.zeros_like(x)
    for place, tap, met in links(small, large, kernel, strides, dilations, pads):
        forwards[..., *place] += np.einsum("bgc,goc->bgo", x[..., *met], w[..., *tap])
        backwards[..., *met] += np.einsum("bgo,goc->bgc", y[..., *place], w[..., *tap])
    options, w = (
        {"strides": strides, "dilations": dilations, "pads": pads, "group": group},
        w.reshape(-1, depth, *kernel),
    )
    for function, given, expected in (
        (lambda x, w: ops.conv(x, w, **options), x, forwards),
        (lambda y, w: ops.conv_transpose(y, w, output_padding=extra, **options), y, backwards),
    ):
        given, expected = (each.reshape(2, -1, *each.shape[3:]) for each in (given, expected))
        run = tuner.compile(lambda x, f=function: f(x, w), given) if seed % 2 else lambda x, f=function: f(x, w)
        np.testing.assert_array_equal(run(given), expected, strict=True)


def transposed_by_taps(x, w, strides, dilations, pads, group):
    spans = np.multiply(np.subtract(w.shape[2:], 1), dilations) + 1
    large = np.multiply(np.subtract(x.shape[2:], 1), strides) + spans - np.reshape(pads, (2, -1)).sum(0)
    x, w = x.reshape(len(x), group, -1, *x.shape[2:]), w.reshape(group, -1, *w.shape[1:])
    y = np.zeros((len(x), group, w.shape[2], *large), x.dtype)
    with np.errstate(invalid="ignore"):
        for place, tap, met in links(x.shape[3:], large, w.shape[3:], strides, dilations, pads):
            y[..., *met] += (x[..., None, *place] * w[..., *tap]).sum(2)
    return y.reshape(len(x), -1, *large)


def test_a_gap_between_taps_makes_no_nan(eager):
    y = ops.conv_transpose(np.float32([[[1, np.inf, 3]]]), np.float32([[[1, 1]]]), dilations=2)
    assert y.tolist() == [[[1, np.inf, 4, np.inf, 3]]]


@pytest.mark.sweep(2, on_opencl=2)
@pytest.mark.parametrize("seed", range(8))
def test_conv_transpose_spreads_an_infinity_only_through_its_taps(target, seed):
    rng = random.Random(seed)
    rank, (group, depth, outputs) = rng.choice([1, 2]), rng.choice([(1, 3, 5), (1, 9, 17), (2, 2, 3), (9, 1, 1)])
    kernel, strides, dilations = ([rng.randint(1, most) for _ in range(rank)] for most in (4, 3, 3))
    options = {"strides": strides, "dilations": dilations, "pads": [rng.randint(0, 2) for _ in range(2 * rank)]}
    x, w = whole((1, group * depth, *(5, 11)[-rank:])) + 5, whole((group * depth, outputs, *kernel), 1) + 5
    for array in (x, w)[: 1 + seed % 2]:
        array.flat[rng.randrange(array.size)] = np.inf
    inputs = (x, w)[: 1 + seed // 2 % 2]
    compiled = sampled(
        lambda x, w=w: ops.conv_transpose(x, w, group=group, **options), *inputs, seed=seed, target=target
    )
    np.testing.assert_array_equal(compiled(*inputs), transposed_by_taps(x, w, group=group, **options), strict=True)


def test_windows_far_larger_than_the_image(eager):
    x, w, far = whole((1, 4, 5, 6)), whole((4, 4, 3, 3), 1), {"dilations": 1 << 30, "pads": 1 << 30}
    assert_same_bits(ops.conv(x, w, **far) + 0, np.einsum("bchw,oc->bohw", x, w[..., 1, 1]) + 0)
    assert_same_bits(ops.conv_transpose(x, w, **far) + 0, np.einsum("bchw,co->bohw", x, w[..., 1, 1]) + 0)
    assert_same_bits(ops.max_pool(x, 3, **far), x)
    assert_same_bits(ops.average_pool(x, 3, **far) + 0, x + 0)
    assert ops.conv(x, w[..., :2, :2], dilations=1 << 30, pads=1 << 29).tolist() == np.zeros(x.shape).tolist()
    assert_same_bits(ops.max_pool(x, 1, strides=1 << 30), x[..., :1, :1])


def test_constant_weights_are_copied():
    x, w = whole((3, 20)), whole((20, 20), 1)
    compiled, expected = tuner.compile(lambda x: x @ w, x), x @ w
    w[...] = 0
    assert_same_bits(compiled(x) + 0, expected + 0)


IMAGE, WEIGHTS = noise((1, 4, 8, 8)), noise((6, 4, 3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.matmul(noise((2, 3)), noise((2, 3))), r"shapes \(2, 3\) and \(2, 3\) cannot be multiplied"),
        (lambda: ops.matmul(noise((2, 3, 3)), noise((4, 3, 3))), "do not broadcast"),
        (lambda: ops.matmul(2.0, noise((2, 3))), "cannot be multiplied"),
        (lambda: ops.conv(IMAGE[0, 0], WEIGHTS), "batch, channels, spatial axes"),
        (lambda: ops.conv(IMAGE[0], WEIGHTS), "the same number of axes"),
        (lambda: ops.conv(IMAGE, WEIGHTS, group=2), "x has 4 channels and group is 2"),
        (lambda: ops.conv(IMAGE, WEIGHTS, noise((4,))), "each of 6 outputs"),
        (lambda: ops.conv(IMAGE, WEIGHTS, pads=(1, 1)), "pass 4 numbers"),
        (lambda: ops.conv(IMAGE, WEIGHTS, strides=0), "from 1 up"),
        (lambda: ops.conv(IMAGE, WEIGHTS, dilations=5), "does not fit"),
        (lambda: ops.conv(IMAGE, WEIGHTS, dilations=1 << 40), r"the limit is 2\^31"),
        (lambda: ops.conv(IMAGE, WEIGHTS, strides=1 << 30, pads=1 << 30), r"over 2\^30 elements"),
        (lambda: ops.conv(IMAGE[:, :, :0], WEIGHTS, pads=2), "none may be empty"),
        (lambda: ops.conv_transpose(IMAGE[:, :, :0], WEIGHTS[:4]), "none may be empty"),
        (lambda: ops.conv_transpose(IMAGE, WEIGHTS[:4], dilations=1 << 30), "the limit"),
        (lambda: ops.conv(IMAGE, WEIGHTS, auto_pad="same"), "SAME_UPPER"),
        (lambda: ops.conv(IMAGE, WEIGHTS, pads=1, auto_pad="VALID"), "keep one"),
        (lambda: ops.conv_transpose(IMAGE, WEIGHTS), "channels, outputs / group"),
        (lambda: ops.conv_transpose(IMAGE, WEIGHTS[:4], pads=5), "leave nothing"),
        (lambda: ops.max_pool(IMAGE, (2, 2, 2)), "kernel_shape"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(ValueError, match=message):
        call()
