"""The operators that are built from several kernels, beside NumPy: on arrays, and saved with open lengths."""

import numpy as np
import pytest

import tuner
from support import as_tuple, noise, opened_and_saved
from tuner import ops

X, M = noise((3, 4, 5)), noise((4, 5), "int8") // 16
ROWS, PICKS = np.array([2, 0, -1, 2, 1, 1]), np.array([[1, 3, 0, 0, -2], [2, 2, 4, 1, 0]])
TIES = np.array([2, np.nan, -0.0, 0.0, -np.inf, 2, np.nan, 7, 0.0, -1], "float32")
COORDINATES = np.array([[3, 1], [0, 2], [3, 0], [1, 1], [0, 0], [3, 2]])


class Plain:
    """NumPy, and plain versions of what it lacks."""

    sliding_window_view = staticmethod(np.lib.stride_tricks.sliding_window_view)

    def __getattr__(self, name):
        return getattr(np, name)

    def sort(self, x, axis=-1):
        return np.sort(x, axis, stable=True)

    def argsort(self, x, axis=-1):
        return np.argsort(x, axis, stable=True)

    def top_k(self, x, k, axis=-1, largest=True):
        order = np.take(self.argsort(-x.astype(float) if largest else x, axis), range(k), axis)
        return np.take_along_axis(x, order, axis), order

    def put_along_axis(self, x, indices, values, axis, reduction="none"):
        x, ufunc = (
            x.copy(),
            {"add": np.add, "mean": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.get(reduction),
        )
        places = np.take_along_axis(np.arange(x.size).reshape(x.shape), indices, axis)
        if ufunc is None:
            np.put_along_axis(x, indices, values, axis)
            return x
        ufunc.at(x.reshape(-1), places, values)
        counts = 1 + np.bincount(places.ravel(), minlength=x.size).reshape(x.shape) * (reduction == "mean")
        return (x / counts if x.dtype.kind == "f" else x // counts).astype(x.dtype)

    def segment_sum(self, x, ids, count=None):
        return np.array([x[ids == n].sum(0) for n in range(ids.max() + 1 if count is None else count)], x.dtype)

    def fill_diagonal(self, x, values, offset=0, axis1=-2, axis2=-1):
        x = x.copy()
        (view := x.diagonal(offset, axis1, axis2)).flags.writeable = True
        view[...] = values
        return x

    def sequence_mask(self, lengths, maxlen=None):
        return np.arange(lengths.max() if maxlen is None else maxlen) < lengths[..., None]

    def reverse_sequence(self, x, lengths):
        return np.stack([np.concatenate([x[:n, b][::-1], x[n:, b]]) for b, n in enumerate(lengths)], 1)

    def sparse_to_dense(self, indices, shape, values, default):
        dense = np.full(shape, default, values.dtype)
        dense[tuple(indices.T)] = values
        return dense

    def sparse_fill_empty_rows(self, indices, values, shape, default):
        empty = ~np.isin(np.arange(shape[0]), indices[:, 0])
        entries = [*zip(indices.tolist(), values, strict=True), *(([row, 0], default) for row in np.flatnonzero(empty))]
        indices, filled = zip(*sorted(entries, key=lambda entry: entry[0][0]), strict=True)
        return np.array(indices), np.array(filled, values.dtype), empty

    def sparse_reshape(self, indices, shape, new_shape):
        new_shape = np.empty(shape).reshape(new_shape).shape
        return np.stack(np.unravel_index(np.ravel_multi_index(indices.T, shape), new_shape), 1), np.array(new_shape)

    def stft(self, x, step, window, onesided=True):
        frames = self.sliding_window_view(x.astype(float), len(window), 1)[:, ::step] * window
        y = (np.fft.rfft if onesided else np.fft.fft)(frames)
        return np.stack([y.real, y.imag], -1).astype(x.dtype)


CALLS = {
    "sort": (lambda m, x: (m.sort(x), m.argsort(x), 1 / m.sort(x)), TIES),
    "sort across": (lambda m, x: (m.sort(x, 0), m.argsort(x, None), m.sort(x > 0)), M),
    "top_k": (lambda m, x: (*m.top_k(x, 2), *m.top_k(x, 3, 0, False)), M),
    "searchsorted": (
        lambda m, a, v: (m.searchsorted(a, v), m.searchsorted(a, v, "right")),
        np.sort(TIES),
        TIES[:6].reshape(2, 3),
    ),
    "sorter": (lambda m, a, v: m.searchsorted(a, v, sorter=m.argsort(a)), ROWS, X),
    "unique": (lambda m, x: m.unique(x, True, True, True), TIES.reshape(2, 5)),
    "unique NaNs": (lambda m, x: m.unique(x, return_counts=True, equal_nan=False), TIES),
    "unique columns": (lambda m, x: m.unique(x > 0, True, True, True, axis=1), M[:2]),
    "put_along_axis": (lambda m, x, i: m.put_along_axis(x, i[:, :1], 9, 1), M[:2], PICKS),
    **{
        f"put_along_axis {how}": (
            lambda m, x, y, i, how=how: [m.put_along_axis(z, i, z[::-1], 1, how) for z in (x, y)],
            M[:2],
            X[0, :2],
            PICKS,
        )
        for how in ("add", "mul", "max", "min", "mean")
    },
    "segment_sum": (lambda m, x, i: (m.segment_sum(x, i), m.segment_sum(x, i, 7)), noise((6, 5)), ROWS),
    "bincount": (lambda m, x, w: (m.bincount(abs(x)), m.bincount(abs(x), w, 9)), ROWS, noise((6,))),
    "sparse_to_dense": (lambda m, i, v: m.sparse_to_dense(i, (5, 3), v, -1), COORDINATES, noise((6,))),
    "sparse_fill_empty_rows": (lambda m, i, v: m.sparse_fill_empty_rows(i, v, (6, 3), -1), COORDINATES, noise((6,))),
    "sparse_reshape": (lambda m, i: m.sparse_reshape(i, (4, 3), (2, -1, 3)), COORDINATES),
    "roll": (lambda m, x: (m.roll(x, 7), m.roll(x, (1, -6), (0, 2)), m.roll(x, (1, 2), 1), m.roll(x, 1, (0, 1))), X),
    "roll by data": (lambda m, x, by: m.roll(x, by[2] * 7, 1), X, ROWS),
    "meshgrid": (lambda m, a, b: (*m.meshgrid(a, b, a), *m.meshgrid(a, b, indexing="ij", sparse=True)), ROWS, TIES),
    "windows": (
        lambda m, x: (m.sliding_window_view(x, (2, 1, 3)).max((3, 5)), m.sliding_window_view(x, (2, 2), (2, 2))),
        X,
    ),
    "unravel_index": (
        lambda m, i, x: (*m.unravel_index(abs(i) * 11, x.shape), *m.unravel_index(abs(i), (3, 3), "F")),
        PICKS,
        X,
    ),
    "diagonal": (lambda m, x: (m.diagonal(x), m.diagonal(x, -1, 2, 0), m.diagonal(x, 9)), X),
    "fill_diagonal": (
        lambda m, x: (m.fill_diagonal(x, 0), m.fill_diagonal(x, x[:, 0, :3], -1), m.fill_diagonal(x, 1, 3, 0, 2)),
        X,
    ),
    "sequence_mask": (lambda m, n: (m.sequence_mask(n), m.sequence_mask(n, 2)), PICKS),
    "reverse_sequence": (lambda m, x, n: m.reverse_sequence(x, n), X, np.array([3, 0, 2, 1])),
    "products": (
        lambda m, x, n: (m.cumprod(x, 1), m.cumprod(n), m.prod(x, (0, 2)), m.prod(n + 1, 0), m.prod(x[:0], 0)),
        X,
        M,
    ),
    "any and all": (lambda m, x: (m.any(x > 3, 1), m.all(x, 0, keepdims=True), m.any(x[:0]), m.all(x[:0], 0)), M),
    "var and std": (lambda m, x, n: (m.var(x + 9, 1), m.std(x, (0, 2), ddof=1, keepdims=True), m.var(n)), X, M),
    "einsum": (
        lambda m, x, n: (m.einsum("bij,ij->bi", x, n), m.einsum("...j,kj", x, x[0]), m.einsum("iij", x[:, :3])),
        X,
        M,
    ),
    "einsum of three": (
        lambda m, x: (m.einsum("ab,cb,dc,a->d", x, x, x.T, x[:, 0]), m.einsum("i,j", x[0], x[:1, 0])),
        M,
    ),
    "stft": (
        lambda m, x: (m.stft(x, 7, np.hanning(20)), m.stft(x, 50, np.hanning(1030), onesided=False)),
        noise((2, 1100)) / 9,
    ),
}


def assert_alike(results, expected):
    for actual, wanted in zip(as_tuple(results), as_tuple(expected), strict=True):
        wanted = np.asarray(wanted)
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual, wanted, 2e-6, 2e-6 * (wanted.dtype.kind == "f"))


@pytest.mark.parametrize("name", CALLS)
@np.errstate(all="ignore")
def test_on_arrays(name):
    call, *inputs = CALLS[name]
    assert_alike(call(ops, *inputs), call(Plain(), *inputs))


@pytest.mark.sweep(4, on_opencl=3)
@pytest.mark.parametrize("name", CALLS)
@np.errstate(all="ignore")
def test_saved_with_open_lengths(name, target, tmp_path):
    call, *inputs = CALLS[name]
    loaded = opened_and_saved(lambda *given: call(ops, *given), inputs, target, tmp_path, fixed=[2])
    assert_alike(loaded(*inputs), call(Plain(), *inputs))


@pytest.mark.parametrize("name", ["sort", "unique", "unique NaNs", "segment_sum", "bincount", "roll", "any and all"])
def test_nothing_to_work_on(name, tmp_path):
    call, *inputs = CALLS[name]
    empty = [x[:0] for x in inputs]
    own = {"segment_sum": [np.zeros((n, 5), "float32") for n in (0, 7)], "bincount": [np.zeros(0, int), np.zeros(9)]}
    expected = own.get(name) or call(Plain(), *empty)
    assert_alike(call(ops, *empty), expected)
    loaded = opened_and_saved(lambda *given: call(ops, *given), inputs, None, tmp_path)
    assert_alike(loaded(*empty), expected)


KEYS = [
    lambda x, i: x[i],
    lambda x, i: x[:, i[:, None], i],
    lambda x, i: x[i, :, i],
    lambda x, i: x[1, :, i],
    lambda x, i: x[None, ..., i, None],
    lambda x, i: x[::-1, [3, 0], 1:],
    lambda x, i: x[i, ..., i, 0],
    lambda x, i: x[x > 0],
    lambda x, i: x[:, x[0, :, 0] > 0, 1],
    lambda x, i: x[x[..., 0] > 0, None, ::2],
    lambda x, i: x[np.array([True, False, True]), i[:2]],
    lambda x, i: x[i[0]],
    lambda x, i: x[True, 0],
    lambda x, i: x[[]],
    lambda x, i: x[: i[0], i[2] :, i[3] + 9 : i[1] : -2],
    lambda x, i: x[i[2] * 9 :: -1, i],
]


@pytest.mark.sweep(2, on_opencl=4)
@pytest.mark.parametrize("key", KEYS)
def test_indexing_with_arrays(key, target, tmp_path):
    assert_alike(tuner.compile(key, X, ROWS, target=target)(X, ROWS), key(X, ROWS))
    assert_alike(opened_and_saved(key, [X, ROWS], target, tmp_path)(X, ROWS), key(X, ROWS))


def test_the_order_of_first_occurrence():
    values, index, inverse, counts = ops.unique([7, 3, 7, 1, 3], True, True, True, sorted=False)
    assert [x.tolist() for x in (values, index, inverse, counts)] == [[7, 3, 1], [0, 1, 3], [0, 1, 0, 2, 1], [2, 2, 1]]


def test_nan_is_the_largest_in_both_directions():
    assert ops.top_k(TIES, 5)[1].tolist() == [1, 6, 7, 0, 5]
    assert ops.top_k(TIES, 10, largest=False)[1].tolist() == [4, 9, 2, 3, 8, 0, 5, 7, 1, 6]


def test_lengths_from_values():
    def program(x, k, shape):
        return ops.top_k(x, k)[0], x.reshape(shape), ops.full((k, 2), 1), ops.arange(0.5, k, 0.75), ops.triu(x, -k)

    compiled = tuner.compile(program, M, np.int32(1), np.array([4, 5]))
    for k, shape in ((2, [-1, 2]), (0, [20, 1]), (5, [10, -1])):
        expected = -np.sort(-M)[:, :k], M.reshape(shape), np.full((k, 2), 1), np.arange(0.5, k, 0.75), np.triu(M, -k)
        assert_alike(compiled(M, k, shape), expected)
    for k, shape, message in (
        (6, [4, 5], "k must be at most 5"),
        (-1, [4, 5], "k must not be negative"),
        (1, [3, 5], "do not make shape"),
    ):
        with pytest.raises(ValueError, match=message):
            compiled(M, k, shape)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.top_k(M, 6), "k is 6; pass from 0 to 5"),
        (lambda: ops.searchsorted(M, 1), "pass a sorted vector"),
        (lambda: ops.bincount([1, -3]), "x must not be negative.* is -3"),
        (lambda: ops.segment_sum([1, 2], [0, 5], 2), "index 5 is out of range"),
        (lambda: ops.segment_sum([1, 2], [0, 0], 0), "out of range"),
        (lambda: ops.put_along_axis(M, [[7]], 0, 1), "index 7 is out of range"),
        (lambda: ops.unravel_index([6], (2, 3)), "index 6 is out of range"),
        (lambda: ops.sparse_reshape([[0, 0]], (2, 3), (4, -1)), "do not make shape"),
        (lambda: ops.sliding_window_view(M, 6, 1), "does not fit"),
        (lambda: ops.reverse_sequence(X, [9, 1, 1, 1]), "out of range"),
        (lambda: ops.einsum("ij,jk", M, M), "'j' of array 0"),
        (lambda: ops.einsum("ij->k", M), "must each be an input's"),
        (lambda: ops.einsum("i", M), "a letter for each axis"),
        (lambda: ops.non_max_suppression(X, X, 1), r"pass \(batch, boxes, 4\)"),
        (lambda: ops.stft(M, 1, frame_length=6), "does not fit"),
        (lambda: ops.lstm(X, X, X), "w has shape"),
        (lambda: ops.gru(X, X, X, bidirectional=True), "no attribute 'bidirectional'"),
        (lambda: tuner.jit(lambda x: x[x[0] > 0])(X), "a mask of shape"),
    ],
)
def test_mistakes(call, message):
    with pytest.raises(tuner.TunerError, match=message):
        call()
