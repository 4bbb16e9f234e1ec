"""Folding, fusion, cast propagation and buffer planning."""

import numpy as np
import pytest

import tuner
from support import assert_same_bits, check_config, lowered, noise, sampled
from tuner import ops
from tuner.templates.operators.cast import Cast

MEAN, DEVIATION = np.array([123.7, 116.3, 103.5], "float32"), np.array([58.4, 57.1, 57.4], "float32")


def nodes(program, *inputs, casts="flood_fill"):
    return [n for step in lowered(program, inputs, casts=casts).steps for n in step.workload.nodes[len(step.reads) :]]


def camera(frame):
    small = ops.resize(frame, (36, 64), axes=(0, 1), mode="linear", like="pillow")[..., ::-1]
    padded = ops.pad(small, ((14, 14), (0, 0), (0, 0)), constant_values=114)
    return ops.transpose((ops.cast(padded, "float32") - MEAN) / DEVIATION, (2, 0, 1))


def test_camera_preprocessing_makes_no_intermediate_image(target):
    frame = noise((108, 190, 3), "uint8")
    compiled = tuner.compile(camera, frame, target=target)
    assert "1. resize+slice+pad+cast+subtract+divide+transpose " in compiled.explain()
    assert len(compiled.kernels) == 1
    assert target == "opencl" or not compiled.kernels[0].plan.temporaries
    for seed in range(4):
        assert_same_bits(sampled(camera, frame, seed=seed, target=target)(frame), camera(frame))


AFTER = {
    "crop": lambda y, x: y[3:-2, 5:40],
    "mirror": lambda y, x: y[::-1, ::-2, ::-1],
    "one plane": lambda y, x: y[..., 1].T,
    "letterbox": lambda y, x: ops.pad(y, ((2, 1), (1, 5), (0, 0))),
    "skip connection": lambda y, x: ops.concatenate([y.transpose(2, 0, 1), ops.full((2, 29, 50), 7, y.dtype)]),
    "flatten": lambda y, x: y.transpose(2, 0, 1).reshape(3, -1) * 2,
    "threshold": lambda y, x: ops.sigmoid((y - MEAN) / DEVIATION) > 0.5,
}


@pytest.mark.sweep(14, on_opencl=5)
@pytest.mark.parametrize("after", AFTER)
@pytest.mark.parametrize(("dtype", "like"), [("uint8", "torch"), ("float32", None)])
def test_index_operators_fuse_into_the_loads_and_stores_of_a_resize(after, dtype, like, target):
    def program(x):
        before = ops.pad(x[..., ::-1], ((1, 0), (2, 2), (0, 0)), "reflect") + np.arange(3, dtype=dtype)
        return AFTER[after](ops.resize(before, (29, 50), axes=(0, 1), mode="cubic", like=like), x)

    x = noise((40, 33, 3), dtype)
    is_open = target != "opencl" and like is None
    check_config(program, [x], target, 3 * is_open, is_open=is_open)


def test_each_node_keeps_its_rounding(target):
    def program(a, b):
        return (a * b + a) * 1000 - b, ops.cast(ops.cast(a, "float16") * 3, "float32") + b

    a, b = noise([999]), noise([999], seed=1)
    expected = (a * b + a) * 1000 - b, (a.astype("float16") * 3).astype("float32") + b
    for actual, wanted in zip(tuner.compile(program, a, b, target=target)(a, b), expected, strict=True):
        assert_same_bits(actual, wanted)


def test_constants_fold_and_common_and_dead_nodes_go():
    def program(x):
        ops.tanh(x)
        table = ops.exp(ops.arange(8, dtype="float32") / 3)
        return ops.sqrt(x * 2) * table + ops.sqrt(x * 2)

    x = abs(noise([8]))
    assert [node.op.name for node in nodes(program, x)] == ["multiply", "sqrt", "multiply", "add"]
    assert_same_bits(tuner.compile(program, x)(x), program(x))


def test_large_ranges_and_fills_are_not_stored():
    spec = tuner.Spec((2000, 2000), "int64")
    traced = lowered(lambda x: ops.tril(x + ops.full(x.shape, 3) * ops.arange(4_000_000).reshape(x.shape)), [spec])
    assert len(traced.steps) == 1
    assert sum(array.size for array in traced.constants.values()) < 5000


def test_buffers_are_planned_once_and_reused(target):
    def program(x):
        for step in range(8):
            x = ops.resize(x, (64 + step % 2, 64)) + 1
        return x

    x = noise((64, 64))
    compiled = tuner.compile(program, x, target=target)
    assert "Intermediate results share 2 buffers, of 33,024 bytes" in compiled.explain()
    assert_same_bits(compiled(x), program(x))


def test_a_large_workspace_comes_from_the_pool():
    def program(x):
        return ops.cumsum(ops.cumsum(x, 0), 1)

    x = noise((1500, 1500))
    assert_same_bits(tuner.compile(program, x)(x), x.cumsum(0).cumsum(1))


def test_repeated_views_do_not_multiply_the_code():
    def program(x):
        for step in range(40):
            x = x + ops.flip(x, step % 2).T
        return x

    x = noise((5, 5), "int32")
    compiled = tuner.compile(program, x)
    assert_same_bits(compiled(x), program(x))
    assert max(len(kernel.source) for kernel in compiled.kernels) < 400_000


def test_explain_points_out_float64():
    def note(program):
        return [
            line.strip()
            for line in tuner.compile(program, noise([3], "uint8")).explain().splitlines()
            if "promoted" in line
        ]

    assert note(lambda x: x.astype("float32") - np.array([0.5, 0.4, 0.3]))[0].startswith(
        "subtract of float32 and float64"
    )
    assert note(lambda x: x / 255)[0].startswith("divide of uint8 and int was promoted to float64")
    assert note(lambda x: x.astype("float64") * 2) == note(lambda x: x.astype("float32") / 255) == []


def moves(x, mask):
    y = ops.relu(ops.pad(ops.where(mask, x, 2).T, 1))
    return ops.resize(ops.resize(y, (9, 9)), (20, 7))


def casts(program, *inputs, **options):
    return [node.dtype for node in nodes(program, *inputs, **options) if isinstance(node.op, Cast)]


def between_kernels(program, *inputs, casts="flood_fill"):
    return [step.workload.output.dtype for step in lowered(program, inputs, casts=casts).steps[:-1]]


def test_a_widening_cast_moves_down_and_a_narrowing_one_up():
    mask, narrow, wide = noise((4, 6), "bool"), noise((4, 6), "int8"), noise((4, 6), "float32")
    for program, x, dtype in (
        (lambda x, mask: moves(ops.cast(x, "float32"), mask), narrow, "int8"),
        (lambda x, mask: ops.cast(moves(x, mask), "float16"), wide, "float16"),
    ):
        assert between_kernels(program, x, mask) == [dtype]
        assert between_kernels(program, x, mask, casts="none") == ["float32"]
        assert_same_bits(tuner.compile(program, x, mask)(x, mask), program(x, mask))


def test_pairs_cancel_across_a_region_and_siblings_merge():
    x, mask = noise((4, 6), "float16"), noise((4, 6), "bool")

    def pair(x, mask):
        return ops.cast(moves(ops.cast(x, "float32"), mask), "float16")

    assert (casts(pair, x, mask), casts(pair, x, mask, casts="none")) == ([], ["float32", "float16"])
    assert casts(lambda a, b: ops.concatenate([ops.cast(a, "float32"), ops.cast(b, "float32")]), x, x) == ["float32"]
    assert casts(lambda a: ops.cast(a, "float32") * ops.cast(ops.cast(a, "float64"), "float32"), x) == ["float32"]


@pytest.mark.parametrize(
    ("values", "chain", "expected"),
    [
        ([1.0001, 70000, 2049], ["float32", "float16", "float32"], [1, np.inf, 2048]),
        ([0.2], ["float32", "int32", "bool"], [False]),
        ([-1], ["int32", "uint32", "int64"], [4294967295]),
        ([300, -5], ["int16", "float32", "uint8"], [255, 0]),
        ([2**53 + 1], ["int64", "float64", "int64"], [2**53]),
        ([2], ["uint8", "bool", "uint8"], [1]),
    ],
)
def test_a_pair_that_loses_values_stays(values, chain, expected, target):
    x = np.array(values, chain[0])
    compiled = tuner.compile(lambda x: x.astype(chain[1])[::-1].astype(chain[2])[::-1], x, target=target)
    assert_same_bits(compiled(x), np.array(expected, chain[2]))


@pytest.mark.parametrize(
    ("program", "x"),
    [
        (lambda x: ops.relu(x).astype("int8"), np.array([200, -200], "int32")),
        (lambda x: ops.relu(x).astype(bool), np.array([-1.0])),
        (lambda x: ops.maximum(0, x).astype("float16"), np.array([-1e-30], "float32")),
        (lambda x: ops.pad(x.astype("float32"), 1, constant_values=-0.0), np.array([1], "int8")),
        (lambda x: ops.where(x > 1, x.astype("float32"), 0.1), np.array([1, 2], "float16")),
    ],
)
def test_a_cast_does_not_cross_what_would_change(program, x):
    assert_same_bits(tuner.compile(program, x)(x), tuner.compile(program, x, casts="none")(x))
