"""Drawn shapes, options and configs against the NumPy reference, with arrays beside unreadable pages."""

import dataclasses
from typing import get_args

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

from support import DTYPES, any_bits, check_config, for_examples, noise
from tuner import ops
from tuner.backends.targets import backend_for
from tuner.templates.resize.options import Coordinates, Library, Mode, NearestMode

INTERPOLATED = ["float32", "uint8"] * 3 + ["float16", "float64", "int8", "int16", "uint16", "int32"]
SHORT = [1, 1, 2, 3, 3, 4, 5, 7, 8, 13]
LONG = [*SHORT, 16, 17, 31, 32, 37, 64, 67, 96, 101, 128, 211, 331]
# Hypothesis favours its simplest values, so the examples are built from a seed that it draws.
SEEDS = st.integers(0, 2**32)


def one_of(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_shape(rng, least_rank=1, most=60_000):
    while True:
        shape = tuple(one_of(rng, LONG if rng.random() < 0.6 else SHORT) for _ in range(rng.integers(least_rank, 6)))
        if np.prod(shape) <= most:
            return shape


def draw_resize(seed):
    rng = np.random.default_rng(seed)
    shape = draw_shape(rng)
    axes = rng.permutation(len(shape))[: one_of(rng, [1, 2, 2, 2, 3])].tolist()
    if rng.random() < 0.3:
        shape, axes = (one_of(rng, LONG), one_of(rng, LONG), one_of(rng, [1, 2, 3, 3, 4])), [0, 1]
    sizes = [one_of(rng, [*LONG, *[shape[a] * 2, shape[a] * 3 // 2, shape[a] // 2 + 1] * 4]) for a in axes]
    assume(np.prod(shape) * np.prod(sizes) / np.prod([shape[a] for a in axes]) < 300_000)
    assume(sizes != [shape[a] for a in axes])
    mode = one_of(rng, [*get_args(Mode), "linear", "cubic"])
    options = {"axes": axes, "mode": mode}
    if rng.random() < 0.4:
        options["like"] = one_of(rng, get_args(Library))
    elif mode != "area":
        options |= {
            "coordinate_transformation_mode": one_of(rng, get_args(Coordinates)),
            "nearest_mode": one_of(rng, get_args(NearestMode)),
            "exclude_outside": bool(rng.integers(2)),
            "antialias": bool(rng.integers(2)),
        }
    if options.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        options |= {"roi": rng.uniform(-0.2, 1.2, 2 * len(axes)).round(2).tolist(), "extrapolation_value": 7}
    x = any_bits(shape, one_of(rng, DTYPES), seed) if mode == "nearest" else noise(shape, one_of(rng, INTERPOLATED))
    if x.dtype.kind == "f" and rng.random() < 0.3:
        x.flat[rng.integers(x.size, size=2)] = [np.nan, np.inf]

    order, form = rng.permutation(len(shape)).tolist(), rng.integers(8)

    def program(x):
        y = ops.resize(x[..., ::-1] if form == 0 else x, sizes, **options)
        return ops.transpose(ops.cast(y, "float32"), order) if form == 1 else y

    return program, [x]


def draw_where(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = draw_shape(rng, least_rank=0), one_of(rng, DTYPES)

    def operand(dtype):
        own = tuple(1 if rng.random() < 0.25 else n for n in shape)
        return any_bits(own[rng.integers(len(shape) + 1) :] if rng.random() < 0.3 else own, dtype, rng.integers(99))

    condition = operand("bool")
    if rng.random() < 0.3:
        condition = np.asarray(np.where(condition, any_bits(condition.shape, one_of(rng, DTYPES)), False))
    flips = rng.random() < 0.2
    return (lambda c, x, y: ops.where(c, x, y).T if flips else ops.where(c, x, y)), [
        condition,
        operand(dtype),
        operand(dtype),
    ]


def draw_positions(seed):
    rng = np.random.default_rng(seed)
    shape = draw_shape(rng, least_rank=0)
    mask = np.where(rng.random(shape) < one_of(rng, [0, 0.02, 0.5, 1]), any_bits(shape, one_of(rng, DTYPES)), False)
    return one_of(rng, [ops.argwhere, ops.nonzero]), [mask]


DRAWS = pytest.mark.parametrize(("draw", "count"), [(draw_resize, 240), (draw_where, 80), (draw_positions, 40)])


@DRAWS
def test_every_config_is_right(target, draw, count):
    @for_examples(target, count, SEEDS)
    def check(seed):
        check_config(*draw(seed), target, 0 if seed % 7 == 0 else seed, general=seed % 5 == 0)


@DRAWS
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_schedules_for_other_vector_widths_are_right(draw, count, vector_bytes):
    device = dataclasses.replace(backend_for("cpu", 3).device, vector_bytes=vector_bytes, cache_bytes=(512, 2048, 8192))

    @for_examples("cpu", count // 4, SEEDS)
    def check(seed):
        check_config(*draw(seed + vector_bytes), "cpu", 0 if seed % 3 == 0 else seed, device=device)


@DRAWS
def test_defaults_for_a_small_gpu_are_right(opencl, draw, count):
    device = backend_for(opencl, 3).device
    limits = dataclasses.replace(device.groups, lockstep=True, items=64, local_bytes=1024)

    @for_examples(opencl, count // 4, SEEDS)
    def check(seed):
        check_config(*draw(seed + 1), opencl, 0, device=dataclasses.replace(device, groups=limits))
