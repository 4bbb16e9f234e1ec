import itertools
import threading

import numpy as np
import pytest

import tuner
from fences import fenced
from support import DTYPES, any_bits, assert_same_bits, noise, sampled
from tuner import ops
from tuner.backends.cpu.host import host_cpu
from tuner.templates.operators.cast import Cast


def edge_values(dtype):
    floats = [0, -0.0, 0.2, -0.9, 2.5, 127.9, 128, -129, 255.5, 256, 2049, 32768, 65519.99999, 65520, 1e-7, 1e-42]
    floats += [2.0**31, 2.0**31 - 1, -(2.0**31) - 1, 2.0**32, 2.0**63, -(2.0**63), 2.0**64, 1e300, np.inf, -np.inf]
    floats += [np.nan, 1 + 2**-11 + 2**-40, 1 + 2**-11, 2**-25 + 2**-70]
    whole = [0, 1, -1, 2049, 2**24 + 1, 2**31 - 1, -(2**31), 2**53 + 1, 2**60 + 2**36 + 1, 2**63 - 1, -(2**63)]
    with np.errstate(all="ignore"):
        edges = np.array(floats if "float" in dtype else whole).astype(dtype)
    return np.concatenate([edges, any_bits([101], dtype)])


def assert_same_values(actual, expected):
    """The same bits, but for which NaN it is."""
    nan = expected != expected
    assert np.array_equal(actual != actual, nan)
    assert_same_bits(actual[~nan], expected[~nan])


@pytest.mark.sweep(1, on_opencl=2)
@pytest.mark.parametrize("source", DTYPES)
def test_cast_between_all_dtypes(source, target):
    x = edge_values(source)
    results = tuner.compile(lambda x: [ops.cast(x, to) for to in DTYPES], x, target=target)(x)
    with np.errstate(all="ignore"):
        for to, actual in zip(DTYPES, results, strict=True):
            assert_same_values(actual, Cast(to).reference(x))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32", "int64", "uint64"])
def test_float_to_integer_truncates_saturates_and_zeroes_nan(dtype, eager):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.array([np.nan, np.inf, -np.inf, 1e30, -1e30, 2.9, -2.9], "float32")
    assert ops.cast(x, dtype).tolist() == [0, high, low, high, low, 2, max(-2, low)]


def test_every_half_converts_alike_with_and_without_the_instruction(target):
    halves = np.arange(1 << 16, dtype="uint16").view("float16")
    with np.errstate(all="ignore"):
        singles = halves.astype("float32").view("uint32")[:, None] + np.array([0, 0xFFF, 0x1000, 0x1001], "uint32")
        software = "cpu:x86-64-v2" if target != "opencl" and not host_cpu().is_arm else target
        for x, to in ((halves, "float32"), (singles.view("float32"), "float16")):
            actual = tuner.compile(lambda x, to=to: ops.cast(x, to), x, target=software)(x)
            assert_same_values(actual, x.astype(to))
            assert_same_bits(actual, ops.cast(x, to))


def test_where_promotes_as_numpy_does(eager):
    condition = np.array([1, 0, 2.5, np.nan, -0.0], "float32")
    pairs = [("uint8", "int8"), ("int32", "float32"), ("bool", "float16"), ("uint64", "int64")]
    sides = [[noise([5], dtype) for dtype in pair] for pair in pairs]
    sides += itertools.product([noise([5], "uint8"), noise([5], "float32"), 3], [True, 7, -0.0, np.float64(2)])
    for x, y in sides:
        assert_same_bits(ops.where(condition, x, y), np.where(condition, x, y))


def test_any_non_zero_byte_of_a_bool_is_true(eager):
    condition = np.arange(200, dtype="uint8").view(bool)
    assert ops.where(condition, 1, 0).tolist() == [0] + [1] * 199
    assert ops.argwhere(condition).ravel().tolist() == list(range(1, 200))


def test_select_picks_rows_where_broadcasting_would_pick_columns(eager):
    condition, x, y = np.array([True, False, True]), noise((3, 3)), noise((3, 3), seed=1)
    assert_same_bits(ops.select(condition, x, y), np.where(condition[:, None], x, y))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1,), (5, 7)])
def test_positions(shape, eager):
    x = np.resize(np.array([np.nan, -0.0, 1e-45, 0], "float32"), shape)
    assert_same_bits(ops.argwhere(x), np.argwhere(x))
    assert_same_bits(ops.nonzero(x), np.argwhere(x).T)


@pytest.mark.parametrize("op", [ops.argwhere, ops.nonzero])
@pytest.mark.parametrize("later", [True, False])
def test_a_mask_that_changes_between_count_and_write_stays_in_bounds(op, later, target):
    mask = noise((90, 70), "bool")
    for seed in range(3):
        counting, writing = sampled(op, mask, seed=seed, target=target, threads=3)._runner._stages
        (slot,) = counting.plan.outputs
        offsets = np.empty(slot.shape, slot.dtype)
        assert counting.bound(()).executable.run(mask, offsets)
        bound = writing.bound(((counting.then.dim, int(offsets[-1])),))
        result = fenced(np.full(bound.outputs[0].shape, -1), at_end=True)
        assert bound.executable.run(np.full_like(mask, later), offsets, result)
        rows = result if op is ops.argwhere else result.T
        assert ((rows >= 0) & (rows < mask.shape)).all()


def test_argwhere_while_another_thread_changes_the_mask():
    mask, stop = np.zeros((700, 700), bool), threading.Event()

    def flip():
        while not stop.is_set():
            np.logical_not(mask, out=mask)

    thread = threading.Thread(target=flip)
    thread.start()
    try:
        for _ in range(100):
            rows = ops.argwhere(mask)
            assert ((rows >= 0) & (rows < 700)).all()
    finally:
        stop.set()
        thread.join()
