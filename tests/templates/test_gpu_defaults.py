"""The defaults for a large GPU: that they fill it, and, on whatever OpenCL device there is, that they are right."""

import math
import re
from dataclasses import replace

import numpy as np
import pytest

import tuner
from families import GPU
from support import assert_same_bits, check_config, lowered, noise
from tuner import Dim, Spec, ops
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.opencl.translate import launch_shape, translate
from tuner.backends.targets import backend_for, resolve
from tuner.templates.registry import schedule_for
from tuner.templates.variants import Variants, Wish

LARGE = replace(GPU, threads=132)


def layer(side, channels, outputs, kernel, strides=1, batch=1):
    weights = noise((outputs, channels, kernel, kernel))

    def program(x):
        y = ops.conv(x.transpose(0, 3, 1, 2), weights, noise((outputs,)), strides=strides, pads=kernel // 2)
        return ops.relu(y).transpose(0, 2, 3, 1)

    return program, [(batch, side, side, channels)]


def linear(rows, depth, columns):
    return lambda x: x @ noise((depth, columns)), [(rows, depth)]


def attend(q, k, v):
    return ops.softmax(q @ k.transpose(0, 2, 1) / 8) @ v


def default_plan(program, shapes, device=LARGE):
    (step,) = lowered(program, [Spec(shape, "float32") for shape in shapes], device).steps
    return schedule_for(step.workload.at(Lengths()), device).plan()


LAYERS = {
    "small and deep": layer(7, 512, 512, 3),
    "strided": layer(28, 256, 256, 3, 2),
    "pointwise": layer(14, 1024, 256, 1),
    "shallow": layer(56, 64, 256, 1),
    "a batch of small images": layer(7, 2048, 512, 1, batch=5),
    "tokens": linear(128, 1536, 384),
    "classifier": linear(1, 2048, 1000),
    "square": (ops.matmul, [(1024, 1024)] * 2),
    "transposed": (lambda a, b: a.T @ b.T, [(512, 512)] * 2),
    "attention": (attend, [(12, 128, 32)] * 3),
    "depthwise": (
        lambda x: ops.conv(x.transpose(0, 3, 1, 2), noise((960, 1, 3, 3)), pads=1, group=960).transpose(0, 2, 3, 1),
        [(1, 7, 7, 960)],
    ),
    "softmax": (ops.softmax, [(1536, 128)]),
    "global pool": (lambda x: ops.average_pool(x.transpose(0, 3, 1, 2), 7), [(1, 7, 7, 2048)]),
    "max pool": (
        lambda x: ops.max_pool(x.transpose(0, 3, 1, 2), 3, strides=2, pads=1).transpose(0, 2, 3, 1),
        [(1, 112, 112, 64)],
    ),
}


@pytest.mark.parametrize("units", [20, 132])
@pytest.mark.parametrize("name", LAYERS)
def test_every_compute_unit_gets_a_work_group_that_loads_16_bytes(name, units):
    for kernel in default_plan(*LAYERS[name], replace(GPU, threads=units)).kernels:
        items, group = map(math.prod, launch_shape(kernel.signature, [axis.extent for axis in kernel.grid]))
        assert (items // group >= units, group >= 64) == (True, True)
        source = translate(kernel, aligned=True)
        assert "*(__global const float4 *)" in source
        assert not re.search(r"vload4\(0, (x\d|parts|slab|staged)", source)


def test_a_large_product_has_tiles_of_8_by_8_and_one_launch():
    (step,) = lowered(ops.matmul, [Spec((4096, 4096), "float32")] * 2, LARGE).steps
    config = schedule_for(step.workload, LARGE).space.default
    assert (config["tile_rows"], config["tile_vectors"] * config["lanes"], config["parts"]) == (8, 8, 1)
    assert config["prefetch"]


@pytest.mark.parametrize(
    ("case", "algorithm"),
    [
        (linear(1, 512, 512), "matrix_vector"),
        (linear(64, 512, 512), "contraction"),
        (layer(14, 256, 256, 3, batch=16), "winograd_4"),
        (layer(14, 256, 256, 3), "contraction"),
        (LAYERS["attention"], "attention_groups"),
        ((lambda x: ops.resize(x, (512, 512), mode="linear"), [(256, 256)]), "rolling_rows"),
        ((lambda x: ops.resize(x, (100, 100), mode="linear"), [(256, 256)]), "resize"),
    ],
)
def test_the_default_algorithm(case, algorithm):
    assert default_plan(*case).algorithm == algorithm


def test_more_rows_than_typical_get_fewer_parts_and_another_algorithm():
    program, _ = linear(0, 2048, 256)
    for typical in (1, 32):
        traced = lowered(program, [Spec((rows := Dim("rows", typical=typical), 2048), "float32")], LARGE)
        plan = Variants(traced.steps[0].workload, LARGE, [Wish(traced.typical[0].lengths)]).plan()
        lengths = Lengths({rows: 100_000})
        assert sum(lengths[slot.nbytes] for slot in plan.temporaries) <= 100_000 * 256 * 4
        first = next(launch.kernel for launch in plan.launches if lengths[launch.when])
        assert "slab" in translate(first)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("is_open", [False, True])
@pytest.mark.parametrize(
    "case",
    [layer(5, 64, 24, 3), linear(1, 520, 50), (attend, [(2, 9, 16), (2, 150, 16), (2, 150, 16)])],
    ids=["layer", "vector", "attention"],
)
def test_split_defaults_are_right(opencl, case, is_open):
    program, shapes = case
    device = backend_for(resolve(opencl, 3)).device
    device = replace(device, threads=132, vector_bytes=16, groups=replace(device.groups, lockstep=True))
    assert len(default_plan(program, shapes, device).launches) == 2
    inputs = [noise(shape, seed=seed) for seed, shape in enumerate(shapes)]
    check_config(program, inputs, opencl, 0, is_open=is_open, device=device)


def test_a_split_product_is_saved_with_its_epilogue_and_repeats_its_bits(opencl, tmp_path):
    weights, bias = noise((300, 24)), noise((24,), seed=1)

    def program(x):
        return ops.relu(x @ weights + bias)

    spec = Spec((Dim("rows", typical=20), 300), "float32")
    (kernel,) = tuner.compile(program, spec, target=opencl).kernels
    config = kernel.space.fit({"parts": 6, "local_tile": 16, "prefetch": True, "group_rows": 4, "group_columns": 4})
    assert config["parts"] == 6
    tuner.compile(program, spec, target=opencl, configs=[config]).save(tmp_path / "saved")
    loaded = tuner.load(tmp_path / "saved")
    for rows in (0, 1, 20, 50, 333):
        x = noise((rows, 300), seed=rows)
        np.testing.assert_allclose(loaded(x), np.maximum(x.astype("float64") @ weights + bias, 0), atol=1e-4)
        assert_same_bits(loaded(x), loaded(x))


def test_an_infinite_last_value_is_not_multiplied_by_the_keys_past_the_end(opencl):
    q, k, v = np.zeros((1, 8, 4), "float32"), np.zeros((1, 9, 4), "float32"), np.ones((1, 9, 4), "float32")
    v[0, -1, 0] = np.inf
    (kernel,) = tuner.compile(attend, q, k, v, target=opencl).kernels
    config = kernel.space.fit({"algorithm": "attention_groups"})
    result = tuner.compile(attend, q, k, v, target=opencl, configs=[config])(q, k, v)
    np.testing.assert_allclose(result[0, 0], [np.inf, 1, 1, 1], rtol=1e-6)
