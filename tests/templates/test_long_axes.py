"""A resize's tables are made a stretch at a time."""

import tracemalloc

import pytest

import tuner
from support import assert_same_bits, noise
from tuner import ops
from tuner.templates.resize.meaning import coordinates

CASES = [
    {"mode": "nearest", "like": "pillow"},
    {"mode": "nearest", "like": "torch"},
    {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize", "roi": (1.2, -0.1)},
    {"mode": "cubic", "antialias": True},
    {"mode": "area"},
    {"mode": "area", "like": "pillow"},
]


@pytest.mark.parametrize("options", CASES, ids=str)
def test_stretches_join_without_a_seam(options, monkeypatch):
    def resized():
        return tuner.compile(lambda x: ops.resize(x, (331,), axes=(0,), **options), x)(x)

    x = noise((457, 3), "uint8")
    whole = resized()
    monkeypatch.setattr(coordinates, "_CHUNK_ENTRIES", 37)
    assert_same_bits(resized(), whole)


def test_compiling_a_long_nearest_resize_takes_a_few_bytes_a_pixel(target):
    tracemalloc.start()
    try:
        tuner.compile(lambda x: ops.resize(x, (1 << 22,)), tuner.Spec((1000,), "uint8"), target=target)
        assert tracemalloc.get_traced_memory()[1] < 10 << 22
    finally:
        tracemalloc.stop()
