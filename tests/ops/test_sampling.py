"""Warps beside OpenCV. ONNX's node tests and the sweep cover the other sampling operators."""

import cv2
import numpy as np
import pytest

import tuner
from support import assert_same_bits, noise, opened_and_saved
from tuner import ops

MODES = {"nearest": cv2.INTER_NEAREST, "linear": cv2.INTER_LINEAR, "cubic": cv2.INTER_CUBIC}
BORDERS = ["constant", "replicate", "reflect", "reflect_101", "wrap"]
TURN = cv2.getRotationMatrix2D((40.3, 20.1), 25, 0.8)
TILT = np.vstack([TURN, [0.002, -0.001, 1]])


@pytest.fixture(autouse=True)
def _opencvs_own_code():
    cv2.ipp.setUseIPP(False)  # Intel's library rounds ties and treats the border in other ways


@pytest.mark.sweep(5, on_opencl=4)
@pytest.mark.parametrize("border", BORDERS)
@pytest.mark.parametrize("mode", MODES)
def test_warps_beside_opencv(mode, border, eager):
    options = {"borderMode": getattr(cv2, f"BORDER_{border.upper()}"), "borderValue": (9, 200, 31)}
    for x, matrix, is_inverse in (
        (noise((47, 83, 3), "uint8"), TURN, False),
        (noise((47, 83, 3)) * 255, TILT, mode == "cubic"),
    ):
        ours, theirs = (
            (ops.warp_affine, cv2.warpAffine) if len(matrix) == 2 else (ops.warp_perspective, cv2.warpPerspective)
        )
        actual = ours(x, matrix, (101, 59), mode, border, (9, 200, 31), is_inverse)
        expected = theirs(x, matrix, (101, 59), flags=MODES[mode] | cv2.WARP_INVERSE_MAP * is_inverse, **options)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        # OpenCV fuses its multiplications and additions, so a coordinate may differ in its last place.
        errors = abs(actual.astype(float) - expected)
        assert np.mean(errors > 0.02) < 0.003
        # Far outside, OpenCV's cubic gives a few pixels that differ from its own result on a padded image.
        is_far_off = mode == "cubic" and border not in ("constant", "replicate")
        assert mode == "nearest" or is_far_off or errors.max() <= (1 if x.dtype == np.uint8 else 0.02)


def test_grey_images_batches_and_open_sizes(target, tmp_path):
    images, matrices = noise((2, 30, 41, 1), "uint16"), np.stack([TURN, TURN * 1.5])

    def program(x, m):
        return ops.warp_affine(x, m, (x.shape[2] + 9, x.shape[1]))

    loaded = opened_and_saved(program, [images, matrices], target, tmp_path, fixed=[1, 2, 3])
    for x in (images, images[:, :3, :2], noise((2, 70, 90, 1), "uint16")):
        for actual, image, matrix in zip(loaded(x, matrices), x, matrices, strict=True):
            assert_same_bits(actual[..., 0], ops.warp_affine(image[..., 0], matrix, (x.shape[2] + 9, x.shape[1])))


def test_a_singular_matrix_and_the_horizon():
    x = np.arange(1, 9, dtype="uint8")[None].repeat(2, 0)
    for matrix, is_inverse in ((np.zeros((3, 3)), False), (np.array([[1, 0, 0], [0, 1, 0], [1, 0, -2.0]]), True)):
        expected = cv2.warpPerspective(x, matrix, (8, 1), flags=1 | cv2.WARP_INVERSE_MAP * is_inverse, borderValue=99)
        assert_same_bits(ops.warp_perspective(x, matrix, (8, 1), border_value=99, inverse_map=is_inverse), expected)


def test_an_affine_grid_is_never_stored():
    x, theta = noise((2, 3, 9, 11)), noise((2, 2, 3))
    compiled = tuner.compile(lambda x, theta: ops.grid_sample(x, ops.affine_grid(theta, (2, 3, 40, 50))), x, theta)
    assert len(compiled.kernels) == 1
    assert_same_bits(compiled(x, theta), ops.grid_sample(x, ops.affine_grid(theta, (2, 3, 40, 50))))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.grid_sample(x, noise((2, 5, 5, 3))), "pass .batch, channels, n axes"),
        (lambda x: ops.grid_sample(x[:, :, :0], noise((2, 5, 5, 2))), "each needs from 1"),
        (lambda x: ops.grid_sample(x, x, padding_mode="zero"), "did you mean 'zeros'"),
        (lambda x: ops.affine_grid(x[0], (3, 1, 4, 4)), "theta has shape"),
        (lambda x: ops.roi_align(x, [[0, 0, 1, 1]], [2]), "index 2 is out of range"),
        (lambda x: ops.roi_align(x, [[0, 0, 0, 1, 1]], [0]), r"\(count, 4\)"),
        (lambda x: ops.warp_affine(x, np.eye(3), (4, 4)), r"pass \(2, 3\)"),
        (lambda x: ops.warp_affine(x, TURN, (4, -4)), "dsize is"),
        (lambda x: ops.warp_affine(x, TURN, (4, 4), border_value=(1, 2)), "border_value has shape"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tuner.TunerError, match=message):
        call(noise((2, 3, 4, 5)))
