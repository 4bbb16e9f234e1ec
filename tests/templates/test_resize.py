"""What a resize means, against a pixel-by-pixel reading of ONNX's definition and against Pillow."""

import itertools
import math
from fractions import Fraction
from typing import get_args

import numpy as np
import pytest
from PIL import Image

import tuner
from fences import fenced
from support import any_bits, assert_same_bits, lowered, noise, sampled
from tuner import ops
from tuner.templates.evaluation import evaluate
from tuner.templates.resize.meaning.options import Coordinates, NearestMode

HALF = Fraction(1, 2)


def reference(x, *args, **options):
    (step,) = (program := lowered(lambda x: ops.resize(x, *args, **options), [x])).steps
    return evaluate(step.workload, [{0: x, **program.constants}[number] for number in step.reads])[-1]


def position(i, length, size, scale, mode, roi):
    centred = (i + HALF) / scale - HALF
    start, end = (corner * (length - 1) for corner in roi)
    return {
        "half_pixel": centred,
        "half_pixel_symmetric": centred + length * HALF * (1 - size / (scale * length)),
        "pytorch_half_pixel": centred if size > 1 else 0,
        "align_corners": Fraction(i * (length - 1), max(size - 1, 1)),
        "asymmetric": i / scale,
        "tf_half_pixel_for_nn": (i + HALF) / scale,
        "tf_crop_and_resize": start + i * (end - start) / (size - 1) if size > 1 else (start + end) / 2,
    }[mode]


def pixel(x, at, scale, mode, nearest_mode, antialias, exclude_outside):
    if mode == "nearest":
        chosen = {
            "floor": math.floor(at),
            "ceil": math.ceil(at),
            "round_prefer_floor": math.ceil(at - HALF),
            "round_prefer_ceil": math.floor(at + HALF),
        }[nearest_mode]
        return x[min(max(chosen, 0), len(x) - 1)]
    total = weights = 0
    for j in range(-3 * len(x) - 3, 4 * len(x) + 3):
        d = float(abs(j - at) * (min(scale, 1) if antialias else 1))
        cubic = 1.4 * d**3 - 2.4 * d**2 + 1 if d <= 1 else -0.6 * (d**3 - 5 * d**2 + 8 * d - 4) * (d < 2)
        if 0 <= j < len(x) or not exclude_outside:
            weight = max(1 - d, 0) if mode == "linear" else cubic
            total, weights = total + weight * x[min(max(j, 0), len(x) - 1)], weights + weight
    return total / weights


@pytest.mark.parametrize("coordinates", get_args(Coordinates))
def test_the_reference_follows_onnx(coordinates):
    settings = [("nearest", rounding, False, False) for rounding in get_args(NearestMode)]
    settings += itertools.product(["linear", "cubic"], ["floor"], [False, True], [False, True])
    roi = (Fraction(-1, 10), Fraction(4, 5))
    crop = {"roi": [-0.1, 0.8], "extrapolation_value": 9} if coordinates == "tf_crop_and_resize" else {}
    for length, scale in [(10, "7/5"), (7, "3/5"), (4, "2"), (9, "1/9"), (3, "5/2"), (1, "3"), (12, "1/4")]:
        x, scale = noise([length], "float64"), Fraction(scale)
        size = math.floor(length * scale)
        places = [position(i, length, size, scale, coordinates, roi) for i in range(size)]
        for setting in settings:
            options = dict(zip(("mode", "nearest_mode", "antialias", "exclude_outside"), setting, strict=True))
            expected = [9 if crop and not 0 <= at <= length - 1 else pixel(x, at, scale, *setting) for at in places]
            options |= {"coordinate_transformation_mode": coordinates, "cubic_coeff_a": -0.6, **crop}
            actual = reference(x, scales=[float(scale)], **options)
            np.testing.assert_allclose(actual, expected, atol=1e-12, err_msg=f"{length} {scale} {setting}")


@pytest.mark.parametrize(
    ("length", "scale", "like", "size"),
    [
        (10, 0.7, None, 7),
        (10, np.float32(0.7), None, 7),
        (9, 1 / 3, None, 3),
        (90, 0.7, None, 63),
        (90, 0.7, "torch", 62),
        (5, 0.5, "opencv", 2),
        (7, 0.5, "opencv", 4),
    ],
)
def test_length_from_a_scale(length, scale, like, size):
    assert reference(np.zeros(length), scales=[scale], like=like).shape == (size,)


def test_coordinates_are_exact_and_a_preset_is_its_library(eager):
    ramp, floor = np.arange(468), {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    assert ops.resize(ramp, [224], **floor)[168] == 351
    assert ops.resize(ramp, [224], like="torch")[168] == 350


def test_a_passed_keyword_overrides_the_preset_even_at_its_default():
    x = noise([9], "float64")
    overridden = reference(x, [4], mode="cubic", like="pillow", antialias=False, cubic_coeff_a=-0.75)
    assert_same_bits(overridden, reference(x, [4], mode="cubic", exclude_outside=True))


@pytest.mark.parametrize(("policy", "shape"), [("stretch", (7, 8)), ("not_larger", (7, 5)), ("not_smaller", (12, 8))])
def test_keep_aspect_ratio(policy, shape):
    assert reference(np.zeros((3, 2)), (8, 7), axes=(-1, 0), keep_aspect_ratio_policy=policy).shape == shape


@pytest.mark.sweep(5, on_opencl=3)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic", "area", "lanczos"])
def test_pillow_is_matched_to_the_bit_on_sharp_edges(mode, target):
    names = {"linear": "BILINEAR", "cubic": "BICUBIC", "area": "BOX"}
    x = noise((83, 131, 3), "bool").astype("uint8") * 255
    for seed, size in enumerate([(29, 37), (150, 170), (120, 50), (40, 150)]):
        expected = Image.fromarray(x).resize(size[::-1], Image.Resampling[names.get(mode, mode.upper())])
        program = lambda x, size=size: ops.resize(x, size, axes=(0, 1), mode=mode, like="pillow")  # noqa: E731
        assert_same_bits(sampled(program, x, seed=seed, target=target)(x), expected)
        assert_same_bits(program(x), expected)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_photos_of_any_size_get_the_reference_answer(mode):
    rng = np.random.default_rng(0)
    for turn in range(40):
        batch, channels = [(), (2,)][turn % 2], [(), (3,), (4,)][turn % 3]
        x = noise((*batch, *rng.integers(33, 300, 2), *channels), "bool", turn).astype("uint8") * 255
        options = {"sizes": rng.integers(32, 200, 2)} if turn % 4 else {"scales": rng.uniform(1, 2, 2)}
        options |= {"axes": (len(batch), len(batch) + 1), "mode": mode, "like": "pillow"}
        assert_same_bits(ops.resize(fenced(x, turn % 5 < 3), **options), reference(x, **options))


@pytest.mark.parametrize("like", ["torch", "opencv"])
def test_a_library_skips_a_scale_that_keeps_the_length(like):
    x = noise([40])
    assert_same_bits(reference(x, scales=[1.01], mode="linear", like=like), x)


def test_sizes_and_scales_as_users_hold_them():
    x = np.zeros((10, 10))
    for sizes in (np.array([7, 7]), (np.array(7), np.uint8(7)), range(7, 9), [7.0, 7]):
        assert reference(x, sizes).shape[0] == 7
    for scales in (np.full(2, 0.7, "float32"), [Fraction(7, 10), 0.7]):
        assert reference(x, scales=scales).shape == (7, 7)


def test_torch_rounds_and_clips_after_each_pass():
    x, options = noise((23, 31), "bool").astype("uint8") * 255, {"mode": "cubic", "like": "torch"}
    by_steps = reference(reference(x, (23, 50), **options), (40, 50), **options)
    assert_same_bits(ops.resize(x, (40, 50), **options), by_steps)
    assert np.abs(by_steps.astype(int) - reference(x, (40, 50), mode="cubic")).max() > 10


@pytest.mark.parametrize("mode", ["linear", "cubic", "lanczos"])
def test_a_tap_of_weight_zero_spreads_nothing(mode, target):
    x = noise((12, 40))
    x[5, 20], x[8, 3] = np.nan, np.inf
    options = {"mode": mode, "coordinate_transformation_mode": "align_corners"}
    for seed in range(3):
        y = sampled(lambda x: ops.resize(x, (23, 79), **options), x, seed=seed, target=target)(x)
        np.testing.assert_array_equal(y[::2, ::2], x)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32"])
def test_a_constant_image_stays_constant(dtype, eager):
    for value in (np.iinfo(dtype).min, np.iinfo(dtype).max - 1):
        for shape, size, options in [
            ((19, 47), (31, 20), {"mode": "cubic"}),
            ((3, 30_011), (2, 1), {"mode": "area", "like": "pillow"}),
        ]:
            assert_same_bits(ops.resize(np.full(shape, value, dtype), size, **options), np.full(size, value, dtype))


@pytest.mark.parametrize("size", [(100, 150), (400, 600), (200, 150), (133, 171)])
def test_eight_bit_results_have_no_bias(size, eager):
    x = noise((200, 300), "uint8")
    error = ops.resize(x, size, mode="linear") - reference(x.astype("float64"), size, mode="linear")
    assert np.abs(error).max() < 1
    assert abs(error.mean()) < 0.01


@pytest.mark.parametrize(
    "dtype", ["bool", "float16", "uint64", "complex64", "complex128", "M8[s]", "U3", "S5", "u1,f4"]
)
def test_nearest_copies_the_bits_of_any_dtype(dtype, eager):
    x = any_bits((3, 5 * np.dtype(dtype).itemsize), "uint8").view(dtype)
    assert_same_bits(ops.resize(x, scales=(2, 3)), x.repeat(2, 0).repeat(3, 1))


def test_scratch_does_not_grow_with_height():
    def scratch(height):
        program = lambda x: ops.resize(x, scales=(2, 2, 1), mode="cubic")  # noqa: E731
        plan = tuner.compile(program, tuner.Spec((height, 500, 3), "float32")).kernels[0].plan
        return [length for kernel in plan.kernels for _, length in kernel.scratch], plan.temporaries

    assert scratch(200) == scratch(20_000)
