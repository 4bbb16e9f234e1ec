"""Tensors of more than 2**31 elements. They take about 8 GB; run them with `pytest -m huge`."""

import numpy as np
import pytest

from tuner import ops

pytestmark = [pytest.mark.huge, pytest.mark.usefixtures("eager")]
SIDE = 46_400


def test_resize_to_and_from():
    small = np.random.default_rng(0).integers(0, 256, (SIDE // 100, SIDE // 100), np.uint8)
    large = ops.resize(small, (SIDE, SIDE))
    assert np.array_equal(large[-1], small[-1].repeat(100))
    assert np.array_equal(ops.resize(large, small.shape, mode="linear"), small)


def test_where_and_argwhere():
    column, row = np.zeros((SIDE, 1), bool), np.zeros(SIDE, bool)
    column[[3, -1]] = row[[5, -1]] = True
    mask = ops.where(column, row, False)
    assert ops.argwhere(mask).tolist() == [[3, 5], [3, SIDE - 1], [SIDE - 1, 5], [SIDE - 1, SIDE - 1]]
    assert ops.nonzero(ops.cast(mask.ravel(), "uint8"))[0, -1] == SIDE * SIDE - 1
