"""The public operators on codes, and the kernels that multiply them."""

import dataclasses
import random

import numpy as np
import pytest
from c_programs import run_in_c
from quantised import integer_layer, weight_only_layer

import tuner
from support import assert_same_bits, lowered, noise, opened_and_saved, sampled
from tuner import ops
from tuner.backends.cpu.host import host_cpu
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.compiled.c_export import write_library
from tuner.templates.registry import schedule_for


def test_quantize_rounds_to_even_and_saturates(eager):
    x = np.float32([-np.inf, -1e30, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 124.4, 1e30, np.inf, np.nan])
    codes = [-128, -128, 1, 1, 3, 3, 5, 5, 127, 127, 127, -128]
    assert_same_bits(ops.quantize(x * 2, 2, np.int8(3)), np.int8(codes))
    assert_same_bits(ops.quantize(x[2:9], 0.5, dtype="uint16"), np.uint16([0, 0, 0, 1, 3, 5, 249]))


@pytest.mark.sweep(3)
@pytest.mark.parametrize(("axis", "block_size", "shape"), [(0, 0, [5]), (-1, 4, [5, 3]), (0, 5, [1, 11])])
def test_codes_by_axis_and_by_block(target, tmp_path, axis, block_size, shape):
    x, scale, zero = noise((5, 11)) * 9, abs(noise(shape, seed=1)) / 8 + 0.01, noise(shape, "uint8", 2)

    def both(x):
        codes = ops.quantize(x, scale, zero, axis=axis, block_size=block_size)
        return codes, ops.dequantize(codes, scale, zero, axis=axis, block_size=block_size)

    steps, zeros = (each.repeat(block_size, axis)[:5, :11] if block_size else each[:, None] for each in (scale, zero))
    expected = (np.rint(x / steps) + zeros).clip(0, 255)
    for codes, reals in (both(x), opened_and_saved(both, [x], target, tmp_path)(x)):
        assert_same_bits(codes, expected.astype("uint8"))
        assert_same_bits(reals, (expected - zeros) * steps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.quantize(x, 0.1, 256), "zero_point 256 does not fit in uint8"),
        (lambda x: ops.quantize(x, 0.1, 0.5), "zero_point has dtype float64"),
        (lambda x: ops.quantize(x, 0.1, dtype="int32"), "the codes would be int32"),
        (lambda x: ops.quantize(x, 0.1, np.uint8(1), dtype="int8"), "give both the same dtype"),
        (lambda x: ops.quantize(x, [0.1, 0.2]), r"scale has shape \(2,\).*the shape \(3,\)"),
        (lambda x: ops.quantize(x, x, block_size=2), r"the shape \(2, 2\)"),
        (lambda x: ops.quantize(x, [0.1, 0.2], axis=2), "are out of range"),
        (lambda x: ops.dequantize(x, 0.1), "x has dtype float32"),
        (lambda x: ops.dequantize(x.astype("int8"), 0.1, dtype="int32"), "pass a float dtype"),
        (lambda x: ops.matmul(x, x.T, dtype="int32"), "x has dtype float32, which dtype int32 cannot hold"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tuner.TunerError, match=message):
        call(noise((2, 3)))


@pytest.mark.sweep(4)
@pytest.mark.parametrize("left", ["uint8", "int8"])
@pytest.mark.parametrize("right", ["int8", "uint8"])
def test_an_accumulator_dtype(eager, left, right):
    a, b, bias = noise((9, 37), left), noise((37, 21), right, 1), noise((21,), "int16")
    exact = a.astype("int32") @ b
    assert_same_bits(ops.matmul(a, b, dtype="int32"), exact)
    assert_same_bits(ops.conv(a.T[None], b.T[..., None], bias, dtype="int32")[0].T, exact + bias)


def _extreme_layer(x):
    """Each pair of products overflows int16."""
    weights = np.where(noise((24, 18, 3, 3)) < 0.9, np.int8(-128), np.int8(127))
    return ops.conv(x, weights, pads=1, dtype="int32" if x.dtype.kind != "f" else None)


_BRIGHT = np.where(noise((1, 18, 6, 7)) < 0.9, np.uint8(255), np.uint8(0))


def test_no_algorithm_saturates(target):
    (kernel,) = tuner.compile(_extreme_layer, _BRIGHT, target=target).kernels
    names = kernel.space.knobs["algorithm"]
    assert {"contraction", "dot_quads", *["dot_pairs", "winograd_2"] * (target != "opencl")} == set(names)
    for choice in ({"algorithm": name} for name in names):
        compiled = tuner.compile(_extreme_layer, _BRIGHT, target=target, configs=[kernel.space.fit(choice) | choice])
        assert_same_bits(compiled(_BRIGHT), _extreme_layer(_BRIGHT.astype("float64")).astype("int32"))


@pytest.mark.skipif(host_cpu().is_arm, reason="the instruction is x86's")
@pytest.mark.sweep(4)
@pytest.mark.parametrize("seed", range(8))
def test_a_few_large_weights_do_not_saturate(seed):
    """On AVX2 the others are multiplied by an instruction that would."""
    rng, target = random.Random(seed), "cpu" if host_cpu().dot_product == "pairs" else "cpu:x86-64-v3"
    depth, outputs, side, size = (
        rng.choice([5, 16, 70]),
        rng.choice([16, 20, 72, 300]),
        rng.choice([4, 7, 9]),
        1 + seed % 3,
    )
    x, draws = (
        np.where(noise((2, side, 11, depth)) < 0.9, np.uint8(255), np.uint8(0)),
        noise((outputs, depth, size, size)),
    )
    w = np.select([draws < -0.98, draws > 0.98], [-128, 127], np.sign(draws) * 64).astype("int8")

    def layer(x, dtype="int32"):
        return ops.conv(x.transpose(0, 3, 1, 2), w, pads=size // 2, strides=1 + seed % 2, dtype=dtype).transpose(
            0, 2, 3, 1
        )

    for spec in (x, tuner.Spec(("n", "h", "w", depth), "uint8"))[: 1 + (seed < 2)]:
        (kernel,), choice = tuner.compile(layer, spec, target=target).kernels, {"algorithm": "dot_outliers"}
        config = kernel.space.fit(kernel.space.sample(seed) | choice) | choice
        assert_same_bits(
            tuner.compile(layer, spec, target=target, configs=[config])(x), layer(x, "float64").astype("int32")
        )


@pytest.mark.sweep(6, on_opencl=3)
@pytest.mark.parametrize("seed", range(18))
def test_integer_layers_are_exact(target, seed, tmp_path):
    program, inputs, exact = integer_layer(seed)
    assert_same_bits(sampled(program, *inputs, seed=seed, target=target)(*inputs), exact())
    if seed % 6 == 0 and len(inputs) < 3:
        assert_same_bits(opened_and_saved(program, inputs, target, tmp_path)(*inputs), exact())


@pytest.mark.sweep(6, on_opencl=3)
@pytest.mark.parametrize("seed", range(12))
def test_weight_only_layers(target, seed, tmp_path):
    program, (x,), exact = weight_only_layer(seed)
    programs = [sampled(program, x, seed=seed, target=target)]
    programs += [opened_and_saved(program, [x], target, tmp_path)] if seed % 6 == 0 else []
    for compiled in programs:
        np.testing.assert_allclose(compiled(x), exact(), 0, 1e-5 * abs(exact()).max())


@pytest.mark.parametrize(("name", "instruction"), [("x86-64-v4-vnni", "vpdpbusd"), ("arm64-dotprod", "sdot")])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_the_default_uses_the_dot_product_instruction(name, instruction, dtype):
    (kernel,) = tuner.compile(_extreme_layer, _BRIGHT.view(dtype), target=f"cpu:{name}").kernels
    assert instruction in kernel.source


@pytest.mark.parametrize("dot_product", ["mixed_bytes", "alike_bytes"])
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_codes_are_moved_to_the_signedness_of_the_instruction(dot_product, dtype):
    backend, x = backend_for(resolve(None, None)), _BRIGHT.view(dtype)
    program = lowered(_extreme_layer, [x], device := dataclasses.replace(backend.device, dot_product=dot_product))
    (step,), values = program.steps, {0: x, **program.constants}
    algorithm = (schedule := schedule_for(step.workload, device)).default_algorithm
    packed = {n: algorithm.packings[n].pack(values[step.reads[n]]) for n in algorithm.packings}
    (y,) = Runner(backend, schedule.plan())([packed.get(n, values[each]) for n, each in enumerate(step.reads)])
    assert algorithm.name == "dot_quads"
    assert_same_bits(y, _extreme_layer(x.astype("float64")).astype("int32"))


@pytest.mark.slow
def test_sdot_on_an_emulated_arm64(tmp_path):
    target, layers = "cpu:arm64-dotprod", [integer_layer(seed) for seed in range(6)]
    layers.append((_extreme_layer, [_BRIGHT], lambda: _extreme_layer(_BRIGHT.astype("float64")).astype("int32")))
    programs = [(f"f{n}", tuner.compile(each, *inputs, target=target)) for n, (each, inputs, _) in enumerate(layers)]
    assert sum("sdot" in kernel.source for _, each in programs for kernel in each.kernels) >= 2
    write_library(tmp_path, "all", programs)
    calls = [
        (f"f{n}", [*map(np.array, inputs), np.zeros(exact().shape, "int32")])
        for n, (_, inputs, exact) in enumerate(layers)
    ]
    assert run_in_c(tmp_path, "all", calls, target) == [0] * len(calls)
    for (_, arrays), (_, _, exact) in zip(calls, layers, strict=True):
        assert_same_bits(arrays[-1], exact())
    assert run_in_c(tmp_path, "all", calls[:1], target, emulated="cortex-a53") != [0], "this core has no sdot"


def test_a_scale_keeps_its_precision():
    assert_same_bits(ops.dequantize(np.int32([10**8]), np.float32(1e-8), dtype="float16"), np.float16([1]))
    assert_same_bits(ops.quantize(np.float16([2**-10]), 1e-7, dtype="uint16"), np.uint16([9766]))


def test_numbers_as_arguments_take_the_usual_dtypes():
    dequantize, codes = tuner.jit(lambda x, scale: ops.dequantize(x, scale, 3)), np.uint8([1, 200])
    assert_same_bits(dequantize(codes, 0.1), ops.dequantize(codes, 0.1, 3))
    compiled = tuner.compile(ops.dequantize, codes, 0.1, 3)
    assert_same_bits(compiled(codes, 0.5, 7), np.float32([-3, 96.5]))
    with pytest.raises(ValueError, match="uint8"):
        compiled(codes, 0.5, 300)
