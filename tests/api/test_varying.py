"""`jit` opens the axes whose lengths keep varying."""

import warnings
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import Image

import tuner
from support import assert_same_bits, noise
from tuner import ops


def test_jit_opens_the_axes_that_have_varied():
    traced = []

    @tuner.jit
    def centre(x, y):
        traced.append((x.shape, y.shape))
        return x - y[:, None] / x.shape[1]

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for rows, columns in [*((n, 5) for n in range(2, 40)), (3, 6), (7, 9), (1, 1)]:
            x, y = noise((rows, columns)), noise((rows,))
            np.testing.assert_allclose(centre(x, y), x - y[:, None] / columns, 1e-6)
        assert [str(shapes) for shapes in traced[9::2]] == ["((n0, 5), (n0,))", "((n0, n1), (n0,))"]
        assert len(traced) == 12
        np.testing.assert_allclose(centre(x := noise((4, 2)), y), x - y / 2, 1e-6)
        with pytest.raises(ValueError, match="do not broadcast"):
            centre(x, noise((3,)))


def test_jit_warns_once_if_the_function_needs_its_lengths():
    jitted = tuner.jit(lambda x: x * len(x))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in [1, 2, 3] * 9:
            jitted(np.ones(length))
        assert not caught
        assert [jitted(np.ones(length))[0] for length in range(1, 14)] == list(range(1, 14))
    assert [("cannot be compiled with those lengths open" in str(w.message), w.filename) for w in caught] == [
        (True, __file__)
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.astype("uint8") * (x.shape[0] * np.int64(4)),
        lambda x: x * (2 if isinstance(x.shape[0], int) else 3),
        lambda x: {"y": x + 1, "share": 1 / x.shape[0]},
    ],
)
def test_jit_opens_no_function_whose_results_would_change(function):
    jitted = tuner.jit(function)
    with pytest.warns(UserWarning, match="its results then differ"):
        results = [jitted(np.ones(n, "float32")) for n in range(2, 13)]
    assert repr(results) == repr([function(np.ones(n, "float32")) for n in range(2, 13)])


def test_jit_compiles_a_shape_that_its_open_program_refuses():
    jitted = tuner.jit(lambda x: x.squeeze() + 1)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [jitted(np.ones((n, 3))).ndim for n in [*range(2, 13), 1, 20]] == [2] * 11 + [1, 2]


@pytest.mark.parametrize(("mode", "opens"), [("RGB", True), ("RGBA", False)])
def test_jit_opens_the_images_that_pillow_treats_as_arrays(mode, opens):
    images, traced = [Image.fromarray(noise((n, 20, len(mode)), "uint8")) for n in range(20, 32)], []

    @tuner.jit
    def shrink(x):
        traced.append(x.shape)
        return ops.resize(x, (8, 8), axes=(0, 1), mode="linear", like="pillow")

    with nullcontext() if opens else pytest.warns(UserWarning, match="of mode RGBA has fixed lengths"):
        for image in images:
            assert_same_bits(shrink(image), np.asarray(image.resize((8, 8), Image.Resampling.BILINEAR)))
    assert len(traced) == (10 if opens else 12)
