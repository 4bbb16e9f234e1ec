"""Winograd's convolution, and windows that lie mostly in the padding."""

import numpy as np
import pytest

import tuner
from support import lowered, noise, opened_and_saved
from tuner import ops

WINOGRAD = ["winograd_2", "winograd_4", "winograd_6"]


def direct(x, w, dilation=1):
    """A 3x3 convolution that keeps the size, in float64."""
    padded = np.pad(x.astype("float64"), [(0, 0), (0, 0), (dilation, dilation), (dilation, dilation)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (2 * dilation + 1,) * 2, (2, 3))
    return np.einsum("ncyxij,kcij->nkyx", windows[..., ::dilation, ::dilation], w)


def forced(algorithm, w, x, target=None):
    def program(x):
        return ops.conv(x, w, pads=1)

    (kernel,) = tuner.compile(program, x, target=target).kernels
    compiled = tuner.compile(program, x, target=target, configs=[kernel.space.fit({"algorithm": algorithm})])
    assert compiled.kernels[0].config["algorithm"] == algorithm
    return compiled


@pytest.mark.parametrize("algorithm", WINOGRAD)
def test_winograd_is_accurate_on_a_layer_after_a_relu(algorithm):
    rng = np.random.default_rng(0)
    x, w = (
        np.maximum(rng.standard_normal((1, 256, 14, 14), "float32"), 0),
        rng.standard_normal((32, 256, 3, 3), "float32"),
    )
    expected = direct(x, w)
    assert abs(forced(algorithm, w, x)(x) - expected).max() < 2e-5 * np.ptp(expected)


@pytest.mark.parametrize("algorithm", WINOGRAD)
def test_winograd_does_not_spread_what_is_not_finite(algorithm, target):
    x, w = noise((2, 16, 13, 18)), noise((24, 16, 3, 3), seed=1)
    x[0, 3, 5, 5], x[0, 0, 12, 17], x[1, 15, 0, 8] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(forced(algorithm, w, x, target)(x), direct(x, w), atol=2e-4)
        w[2, 1, 0, 0] = np.inf
        np.testing.assert_allclose(forced(algorithm, w, x, target)(x), direct(x, w), atol=2e-4)


def test_winograd_is_the_default_and_takes_any_size_once_saved(tmp_path):
    w, spec = (
        noise((32, 32, 3, 3)),
        tuner.Spec(("n", 32, tuner.Dim("h", typical=56), tuner.Dim("w", typical=56)), "float32"),
    )
    compiled = tuner.compile(lambda x: ops.conv(x, w, pads=1), spec)
    assert compiled.kernels[0].config["algorithm"] == "winograd_4"
    compiled.save(tmp_path / "saved")
    for shape in ((1, 32, 1, 1), (3, 32, 2, 131), (2, 32, 37, 5), (0, 32, 4, 4)):
        np.testing.assert_allclose(tuner.load(tmp_path / "saved")(x := noise(shape)), direct(x, w), atol=1e-4)


@pytest.mark.parametrize("is_channels_last", [False, True])
@pytest.mark.parametrize("weight", [0.5, np.inf])
def test_taps_in_the_padding_are_skipped_if_the_weights_are_finite(weight, is_channels_last, target, tmp_path):
    x, w = noise((2, 20, 16, 13)), noise((18, 20, 3, 3), seed=1)
    w[0, 0, 0, 0], given = weight, x.transpose(0, 2, 3, 1).copy() if is_channels_last else x

    def program(x):
        return ops.conv(x.transpose(0, 3, 1, 2) if is_channels_last else x, w, dilations=12, pads=12)

    ((workload, *_),) = lowered(program, [given]).steps
    assert workload.nodes[workload.anchor].op.skips_padding == np.isfinite(weight)
    with np.errstate(invalid="ignore"):
        expected = direct(x, w, 12)
    for compiled in (
        tuner.compile(program, given, target=target),
        opened_and_saved(program, [given], target, tmp_path, [20]),
    ):
        np.testing.assert_allclose(compiled(given), expected, atol=2e-5)
