import numpy as np
import pytest

import tuner
from fences import fenced
from support import assert_same_bits, check_config, noise, sampled
from tuner import ops

X = noise((3, 4, 5))


@pytest.mark.parametrize(
    "call",
    [
        lambda m: m.reshape(X, (-1, 6)),
        lambda m: m.reshape(X[:0], (0, 7)),
        lambda m: m.squeeze(X[:1, :, :1]),
        lambda m: m.expand_dims(X, (-1, 0)),
        lambda m: m.flip(X),
        lambda m: m.concatenate([X, X[:0], noise((2, 4, 5), "int8")]),
        lambda m: m.concatenate([X, X[0]], None),
        lambda m: m.concatenate([X[:0], X[:0]]),
        lambda m: m.concatenate([X + n for n in range(70)], -1),
        lambda m: m.stack(X, 2),
        lambda m: m.split(X, 2, 1)[1],
        lambda m: m.split(X, [4, 2, 9], 2)[2],
        lambda m: m.tile(X, 2),
        lambda m: m.tile(X[0, 0], (2, 0, 1)),
        lambda m: m.repeat(X, 3),
        lambda m: m.repeat(X, [2, 0, 1], 0),
        lambda m: m.pad(X, ((1, 0), (2, 3), (1, 1)), constant_values=((1, 2), (3, 4), (5, 6))),
        lambda m: m.pad(X[:0], 1, constant_values=np.nan),
        lambda m: m.pad(X[:1], (2, 7), "reflect"),
        lambda m: m.pad(X, (11, 7), "symmetric"),
        lambda m: m.pad(X, (7, 11), "wrap"),
        lambda m: m.take(X, [[59, -60]]),
        lambda m: m.take(X, np.array([3, 0], "uint8"), -2),
        lambda m: m.take(X, [], 0),
        lambda m: m.take_along_axis(X, np.argsort(X, 1), 1),
        lambda m: m.take_along_axis(X[:1], np.zeros((2, 1, 3), int), -1),
        lambda m: m.tril(X, -1),
        lambda m: m.triu(X[0, 0], 2**70 if m is ops else 9),
        lambda m: m.cumsum(X),
        lambda m: m.cumsum(X > 0, 1),
        lambda m: m.cumsum(noise((300, 2), "float16"), 0),
        lambda m: m.cumsum(noise((40,), "uint8"), dtype="uint8"),
        lambda m: m.cumsum(np.array([-0.0, -0.0])),
        lambda m: m.arange(7),
        lambda m: m.arange(9, -4, -3, "int8"),
        lambda m: m.arange(0.1, 30, 0.7),
        lambda m: m.arange(0.1, 30, 0.7, "float32"),
        lambda m: m.arange(5, 2),
        lambda m: m.full((2, 3), 1.5),
        lambda m: m.full((2, 3), [1, 2, 3], "float16"),
        lambda m: m.full((), True),
    ],
)
def test_corners_follow_numpy(call):
    assert_same_bits(call(ops), call(np))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.reshape(X, (7, -1)), "60 elements, which do not make shape"),
        (lambda: ops.reshape(X, (-1, -1)), "do not make shape"),
        (lambda: ops.reshape(X, (2.5, 24)), "must be whole numbers"),
        (lambda: ops.squeeze(X, 0), "not all 1 long"),
        (lambda: ops.expand_dims(X, 5), "out of range"),
        (lambda: ops.broadcast_to(X, (4, 5)), "does not broadcast"),
        (lambda: ops.concatenate([]), "is empty"),
        (lambda: ops.concatenate([X, X[:, 1:]]), "may differ only on axis 0"),
        (lambda: ops.stack([X, X[1:]]), "needs one shape"),
        (lambda: ops.split(X, 2), "no 2 equal parts"),
        (lambda: ops.tile(X, -1), "numbers from 0"),
        (lambda: ops.tile(X, 1 << 40), "over the limit"),
        (lambda: ops.repeat(X, [1, 2], 0), "one for each of 3"),
        (lambda: ops.pad(X, [1, 2, 3]), r"a \(before, after\)"),
        (lambda: ops.pad(X, 1, "mirror"), "mode 'mirror' is unknown"),
        (lambda: ops.pad(X[:0], 1, "edge"), "nothing to repeat"),
        (lambda: ops.pad(noise([2], "uint8"), 1, constant_values=300), "does not fit in uint8"),
        (lambda: ops.take(X, [0.5]), "must be integers"),
        (lambda: ops.take(X, X > 0), "argwhere"),
        (lambda: ops.take(X[:0], [0], 0), "length 0"),
        (lambda: ops.take_along_axis(X, [0]), "the same number"),
        (lambda: ops.gather_nd(X, [[0, 0, 0, 0]]), "at most 3 axes"),
        (lambda: ops.scatter_nd(X, [[0]], [1, 2]), r"pass shape \(1, 4, 5\)"),
        (lambda: ops.scatter_nd(X, [[0]], 1, "sum"), "reduction 'sum' is unknown"),
        (lambda: ops.one_hot([1], 3, (0, 1, 2)), "pass two"),
        (lambda: ops.tril(1.0), "no axes"),
        (lambda: ops.arange(0, 5, 0), "step that is not 0"),
        (lambda: ops.full((-1,), 0), "does not broadcast"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tuner.TunerError, match=message):
        call()


@pytest.mark.parametrize(
    "program",
    [
        lambda x, i: ops.take(x, i, 0) * 2,
        lambda x, i: ops.take(x.T, i, 1),
        lambda x, i: ops.take_along_axis(x, i[:, None], 0),
        lambda x, i: ops.gather_nd(x, i[:, None]),
        lambda x, i: ops.scatter_nd(x, i[:, None], np.float32(1), "add"),
        lambda x, i: ops.argwhere(ops.take(x, i, 0)),
        lambda x, i: ops.resize(ops.take(x, i, 0), scales=(2, 2)),
    ],
)
def test_an_index_out_of_range_raises_and_stays_inside_the_array(program, target):
    x, good = noise((50, 19)), np.arange(-50, 50, 3)
    compiled = tuner.compile(program, x, good, target=target)
    expected = compiled(x, good)
    for turn, wrong in enumerate([50, -51, 1 << 32, -(1 << 63), (1 << 63) - 1]):
        bad, out = good.copy(), None if expected.dtype == np.int64 else expected.copy()
        bad[7 * turn] = wrong
        with pytest.raises(IndexError, match=f"index {wrong} is out of range for an axis of length 50") as caught:
            compiled(fenced(x + 1, turn % 2), bad, out=out)
        assert isinstance(caught.value, tuner.TunerError)
        assert out is None or np.array_equal(out, expected)
    assert_same_bits(compiled(x, good), expected)


def test_unsigned_and_constant_indices_are_checked_too():
    with pytest.raises(IndexError, match="out of range"):
        ops.take(X, np.array([2**64 - 1], "uint64"))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        tuner.compile(lambda x: ops.take(x, [0, 3], 0), X)


@pytest.mark.sweep(1, on_opencl=2)
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_scatter_applies_updates_in_order_with_every_config(reduction, target):
    x, updates, indices = noise((9, 4, 37)), noise((200, 37), seed=1), noise((200, 2), "uint8") % np.uint8(4)
    expected = x.copy()
    combine = {"none": lambda _, b: b, "add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}[
        reduction
    ]
    for position, update in zip(map(tuple, indices), updates, strict=True):
        expected[position] = combine(expected[position], update)
    for seed in range(2):
        compiled = sampled(
            lambda *a: ops.scatter_nd(*a, reduction), x, indices, updates, seed=seed, target=target, threads=3
        )
        assert_same_bits(compiled(x, indices, updates), expected)


@pytest.mark.parametrize(
    ("shape", "axes", "dtype"),
    [((2, 37, 11, 13), (0, 2, 3, 1), "float32"), ((131, 70), (1, 0), "uint8"), ((5, 33, 9), (2, 1, 0), "float64")],
)
def test_a_transpose_is_tiled(shape, axes, dtype, target):
    x = noise(shape, dtype)

    def program(x):
        return ops.transpose(x, axes) + np.ones(shape[axes[-1]], dtype)

    assert "depth" in tuner.compile(program, x, target=target).kernels[0].config
    for seed in range(8 if target != "opencl" else 3):
        check_config(program, [x], target, seed, is_open=seed % 3 == 2)


def test_gather_nd_of_argwhere(target):
    x = noise((40, 30, 2))
    compiled = tuner.compile(lambda x, mask: ops.gather_nd(x, ops.argwhere(mask)) * 2, x, x[..., 0] > 0, target=target)
    for threshold in (0, 0.9, 0.998, 2, -2):
        mask = x[..., 0] > threshold
        assert_same_bits(compiled(x, mask), x[mask] * 2)
        assert_same_bits(ops.gather_nd(x, ops.argwhere(mask)), x[mask])


def test_any_operator_may_follow_an_argwhere():
    def program(x):
        rows, columns = ops.nonzero(x > 0)
        picked = ops.take(x.ravel(), rows * 5 + columns)
        return ops.cumsum(picked), x + 1, ops.argwhere(picked > 0.5)[:, 0], ops.scatter_nd(x, ops.argwhere(x < 0), 0)

    x = noise((8, 5))
    expected = np.cumsum(x[x > 0]), x + 1, np.flatnonzero(x[x > 0] > 0.5), np.maximum(x, 0)
    for actual, wanted in zip(tuner.compile(program, x)(x), expected, strict=True):
        assert_same_bits(actual, wanted)
