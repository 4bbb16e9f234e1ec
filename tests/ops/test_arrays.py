"""Arrays as users hold them."""

import tracemalloc

import numpy as np
import pytest
from PIL import Image

import tuner
from support import assert_same_bits, noise
from tuner import ops
from tuner.backends.cpu import backend


class Foreign:
    """A tensor of another library, which speaks only DLPack."""

    def __init__(self, array, device=(1, 0)):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, lambda: device


def unaligned(x):
    copy = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), 1)
    copy[...] = x
    return copy


def read_only(x):
    return np.frombuffer(x.tobytes(), x.dtype).reshape(x.shape)


LAYOUTS = {
    "sliced": lambda x: np.repeat(x, 2, 1)[:, ::2],
    "cropped": lambda x: np.pad(x, 3)[3:-3, 3:-3],
    "transposed": np.asfortranarray,
    "reversed": lambda x: x[::-1, ::-1].copy()[::-1, ::-1],
    "read-only": read_only,
    "unaligned": unaligned,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "subclass": lambda x: x.view(np.recarray),
    "list": lambda x: x.tolist(),
    "dlpack": Foreign,
}


def double(x):
    return ops.resize(x, scales=(2, 2), mode="linear")


@pytest.fixture(scope="module")
def compiled(target):
    return tuner.compile(double, tuner.Spec((90, 110), "float64"), target=target)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout_gives_the_clean_answer(layout, compiled, eager):
    x = noise((90, 110), "float64")
    held = LAYOUTS[layout](x)
    assert_same_bits(compiled(held), compiled(x))
    assert_same_bits(double(held), double(x))
    assert_same_bits(ops.where(held, held, 1), np.where(x, x, 1))
    assert_same_bits(ops.argwhere(held), np.argwhere(x))


def test_broadcast_arrays_and_images(compiled):
    x = np.broadcast_to(noise([110], "float64"), (90, 110))
    assert_same_bits(compiled(x), compiled(x.copy()))
    pixels = noise((9, 7, 3), "uint8")
    assert_same_bits(ops.resize(Image.fromarray(pixels), (18, 7, 3)), pixels.repeat(2, 0))


def test_python_numbers_take_the_compiled_dtype():
    compiled = tuner.compile(ops.where, *(tuner.Spec(*s) for s in [((2,), bool), ((2,), "float32"), ((), "float32")]))
    assert_same_bits(compiled([True, False], [1, 2], 0.5), np.array([1, 0.5], "float32"))


@pytest.mark.parametrize("crop", [np.s_[:, :], np.s_[100:-100, 50:-70]], ids=["contiguous", "crop"])
def test_input_is_read_in_place(crop):
    x = noise((1500, 1500, 3), "uint8")[crop]

    def shrink(x):
        return ops.resize(x, (40, 40), axes=(0, 1), mode="linear", like="pillow")

    expected = shrink(x.copy())
    for function in (shrink, tuner.compile(shrink, x)):
        assert_same_bits(function(x), expected)
        tracemalloc.start()
        function(x)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < x.nbytes / 10


@pytest.mark.parametrize("layout", ["sliced", "transposed", "unaligned", "byte-swapped", "dlpack"])
def test_out_in_any_layout(layout, compiled):
    x, out = noise((90, 110), "float64"), LAYOUTS[layout](np.zeros((180, 220)))
    assert compiled(x, out=out) is out
    np.testing.assert_array_equal(np.from_dlpack(out) if layout == "dlpack" else out, compiled(x))


def test_streaming_stores_into_each_row_of_a_batch():
    x = noise((1_000_003,))
    space = tuner.compile(lambda x: -x, x).kernels[0].space
    compiled = tuner.compile(lambda x: -x, x, configs=[space.default | {"stores": "streaming"}])
    batch = np.zeros((5, len(x)), "float32")
    for i in (1, 2, 3):
        compiled(x, out=batch[i])
    assert_same_bits(batch, np.stack([0 * abs(x), -x, -x, -x, 0 * abs(x)]))


def test_out_may_overlap_an_input(target):
    x = noise([5000])
    expected = x[::-1].copy(), x + 1
    other = np.empty_like(x)
    tuner.compile(lambda x: (x[::-1], x + 1), x, target=target)(x, out=(x, other))
    assert_same_bits(x, expected[0])
    assert_same_bits(other, expected[1])


def test_empty_and_scalar_arrays(eager):
    assert ops.resize(np.zeros((0, 3, 4, 4)), (8, 8), axes=(2, 3), mode="linear").shape == (0, 3, 8, 8)
    assert ops.resize(np.zeros((0, 4)), (0, 8)).shape == (0, 8)
    assert ops.where(np.zeros((0, 1), bool), np.zeros(3), 1).shape == (0, 3)
    assert_same_bits(ops.resize(np.float32(3), ()), np.float32(3))
    assert_same_bits(ops.where(False, 1, 2.5), np.float64(2.5))


def test_new_sizes_compile_nothing(monkeypatch):
    def work(height, width):
        x = noise((height, width, 3), "uint8")
        y = ops.resize(x, (64, 64), axes=(0, 1), mode="linear", like="pillow")
        assert_same_bits(y, Image.fromarray(x).resize((64, 64), Image.Resampling.BILINEAR))
        assert_same_bits(ops.where(x > 9, x, 0), np.where(x > 9, x, 0))

    work(300, 301)
    monkeypatch.setattr(backend, "translate", None)
    for size in np.random.default_rng(0).integers(150, 900, (25, 2)):
        work(*size)


X = np.zeros((90, 110))


@pytest.mark.parametrize(
    ("arrays", "out", "kind", "message"),
    [
        ([X[:5]], None, ValueError, r"x has shape \(5, 110\); pass shape \(90, 110\)"),
        ([X.astype("float32")], None, TypeError, "x has dtype float32; pass float64"),
        ([X, X], None, TypeError, "2 arrays were given; pass 1"),
        ([Foreign(X, (2, 0))], None, TypeError, r"x .* is on a GPU.*\.cpu\(\)"),
        ([[[1], [2, 3]]], None, TypeError, "x cannot be read as an array"),
        ([None], None, TypeError, "x has dtype object"),
        ([X], X, ValueError, r"out has shape \(90, 110\); pass shape \(180, 220\)"),
        ([X], np.zeros((180, 220), "int64"), TypeError, "out has dtype int64; pass float64"),
        ([X], read_only(np.zeros((180, 220))), ValueError, "out is read-only"),
        ([X], [0], TypeError, "out is a list"),
    ],
)
def test_a_wrong_call_is_refused(compiled, arrays, out, kind, message):
    with pytest.raises(kind, match=message) as caught:
        compiled(*arrays, out=out)
    assert isinstance(caught.value, tuner.TunerError)
