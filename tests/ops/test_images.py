"""`like="pillow"` on images of every mode, beside the installed Pillow."""

import numpy as np
import pytest
from PIL import Image

import tuner
from support import assert_same_bits, lowered, noise, sampled
from tuner import ops
from tuner.templates.evaluation import evaluate

FILTERS = {"nearest": "NEAREST", "linear": "BILINEAR", "cubic": "BICUBIC", "area": "BOX", "lanczos": "LANCZOS"}
SIZES = [(20, 14), (111, 100), (7, 35), (42, 6), (42, 36)]


def image_of(mode, seed=0, size=(36, 42)):
    if mode == "F":
        return Image.fromarray(abs(noise(size[::-1], seed=seed)) % 1)
    if mode == "I":  # short of where Pillow's own conversion overflows
        return Image.fromarray(noise(size[::-1], "int32", seed) >> 2)
    data = np.random.default_rng(seed).integers(-60, 316, 4 * size[0] * size[1]).clip(0, 255)
    return Image.frombytes(mode, size, data.astype("uint8").tobytes())


def resize(image, size=(20, 14), mode="cubic"):
    return ops.resize(image, size, axes=(0, 1), mode=mode, like="pillow")


def assert_as_pillow(actual, image, size=(20, 14), mode="cubic"):
    if image.mode in ("I;16B", "I;16N"):  # Pillow reads these with their bytes swapped
        image = Image.fromarray(np.asarray(image).astype("<u2"))
    expected = np.asarray(image.resize(size[::-1], Image.Resampling[FILTERS[mode]]))
    assert actual.dtype == expected.dtype
    if image.mode == "F":
        np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.sweep(1, on_opencl=3)
@pytest.mark.parametrize("image_mode", Image.MODES)
def test_every_mode(image_mode, eager):
    assert_as_pillow(resize(image := image_of(image_mode)), image)


@pytest.mark.slow
@pytest.mark.sweep(1, on_opencl=11)
@pytest.mark.parametrize("mode", FILTERS)
@pytest.mark.parametrize("image_mode", Image.MODES)
def test_every_mode_and_filter_at_many_sizes(image_mode, mode, eager):
    for seed, size in enumerate(SIZES):
        assert_as_pillow(resize(image := image_of(image_mode, seed), size, mode), image, size, mode)


def test_a_transparent_colour_does_not_bleed():
    image = Image.fromarray(np.uint8([[[255, 0, 0, 255], [0, 255, 0, 0]]]))
    assert resize(image, (1, 4), "linear")[0, 1].tolist() == [255, 0, 0, 191]
    assert resize(np.asarray(image), (1, 4), "linear")[0, 1].tolist() == [191, 64, 0, 191]


def test_every_pair_of_colour_and_alpha(eager):
    image = Image.fromarray(np.indices((256, 256), "uint8").transpose(1, 2, 0).copy())
    for size, mode in ((512, 256), "area"), ((300, 311), "lanczos"):
        assert_as_pillow(resize(image, size, mode), image, size, mode)


def test_nearest_positions_of_a_16_bit_image():
    image = image_of("I;16", size=(2, 2))
    for length in range(3, 40, 2):  # the middle pixel lies just on an edge
        assert_as_pillow(resize(image, (2, length), "nearest"), image, (2, length), "nearest")


@pytest.mark.sweep(2, on_opencl=2)
@pytest.mark.parametrize("image_mode", ["P", "RGBA", "LAB", "I", "I;16"])
def test_an_image_as_the_input_of_a_program(image_mode, target):
    def program(x):
        return resize(x, (60, 20), "linear")

    for seed in range(2):
        compiled = sampled(program, image_of(image_mode), seed=seed, target=target)
        assert_as_pillow(compiled(image := image_of(image_mode, 1)), image, (60, 20), "linear")


def test_a_program_refuses_an_image_that_needs_other_steps(tmp_path):
    rgba, cmyk = image_of("RGBA"), image_of("CMYK")
    tuner.compile(resize, rgba).save(tmp_path / "saved")
    plain = tuner.compile(resize, tuner.Spec((None, None, 4), "uint8"))
    for compiled, taken, refused in (tuner.load(tmp_path / "saved"), rgba, cmyk), (plain, cmyk, rgba):
        assert_as_pillow(compiled(taken), taken)
        assert_as_pillow(compiled(np.asarray(taken)), taken)
        with pytest.raises(tuner.TunerError, match=f"image is an image of mode {refused.mode}"):
            compiled(refused)
    assert_same_bits(tuner.compile(lambda x: x + 1, cmyk)(rgba), np.asarray(rgba) + 1)


def test_jit_tells_modes_apart():
    jitted = tuner.jit(resize)
    for image in map(image_of, ("L", "P", "RGBA", "CMYK")):
        assert_as_pillow(jitted(image), image)
    assert_same_bits(jitted(pixels := np.asarray(image_of("RGBA"))), resize(pixels))


def test_the_reference_of_a_wide_pass_is_pillows():
    image = image_of("I")
    (step,) = lowered(lambda x: resize(x, (42, 60), "linear"), [image]).steps
    assert_as_pillow(evaluate(step.workload, [np.asarray(image)])[-1], image, (42, 60), "linear")


def test_a_crop_and_a_list_of_images_keep_their_mode():
    image = image_of("RGBA")
    assert_as_pillow(tuner.compile(lambda x: resize(x[3:30, 5:]), image)(image), image.crop((5, 3, 36, 30)))
    for actual in ops.resize([image, image], (20, 14), axes=(1, 2), mode="cubic", like="pillow"):
        assert_as_pillow(actual, image)


def test_a_bilevel_image_holds_ones(eager):
    image = image_of("1")
    assert_same_bits(ops.cast(resize(image), "uint8"), np.asarray(image.resize((14, 20))).astype("uint8"))
    assert ops.sum(image) == np.count_nonzero(image)


def test_what_pillow_has_no_answer_for_is_refused():
    with pytest.raises(tuner.TunerError, match="holds an image's channels"):
        ops.resize(image_of("RGBA"), (5, 5, 3), mode="linear", like="pillow")
    with pytest.raises(tuner.TunerError, match="modes L, P"):
        ops.resize([image_of("P"), image_of("L")], (5, 5), axes=(1, 2), mode="linear", like="pillow")
