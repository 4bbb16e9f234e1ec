"""NumPy's calls on traced tensors give NumPy's results."""

import math
import numbers
import threading

import numpy as np
import pytest
import scipy.special

import tuner
from support import lowered, noise
from tuner.frontends.numpy.table import FUNCTIONS, UFUNCS
from tuner.frontends.programs import trace_inputs
from tuner.graph.spec import Spec

X, Y, V = noise((4, 6)) * 3, noise((4, 6), seed=1) * 3, noise((6,), seed=2)
EDGES = np.array([0, -0.0, 1, -1, 0.5, -2.5, 8, 1000, 1e30, np.inf, -np.inf, np.nan], "float32")


def evaluated(program, *inputs):
    """The traced graph's results, from the operators' references. Other tests show that kernels agree with those."""
    graph = trace_inputs(program, inputs)
    with np.errstate(all="ignore"):
        return [graph.nodes.value(x.number, dict(enumerate(map(np.asarray, inputs)))) for x in graph.results]


def assert_as_numpy(program, *inputs, run=evaluated):
    with np.errstate(all="ignore"):
        expected = program(*(np.copy(x) if isinstance(x, np.ndarray) else x for x in inputs))
    expected = expected if isinstance(expected, tuple | list) else [expected]
    for found, wanted in zip(run(program, *inputs), map(np.asarray, expected), strict=False):
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(found, wanted, rtol=4e-3 if wanted.dtype == "float16" else 2e-5, atol=2e-6)


def compiled(program, *inputs):
    results = tuner.compile(program, *inputs)(*(np.copy(x) if isinstance(x, np.ndarray) else x for x in inputs))
    return results if isinstance(results, tuple) else [results]


@pytest.mark.parametrize("name", sorted(UFUNCS.keys() - {"matmul", "vecdot"}))
def test_a_ufunc_has_numpys_values_and_promotion(name):
    ufunc, tried = getattr(np, name, None) or getattr(scipy.special, name), 0
    small = np.array([1, 2, 3, 7, 5, 4])
    cases = [(EDGES[:, None], EDGES), (small.astype("int16"), small[::-1].astype("uint8")), (V.astype("float16"), 2)]
    for operands in [*cases, (small / 3, 1.5), (1.5, V)] if hasattr(np, name) else [(V,), (small / 3,)]:
        try:
            with np.errstate(all="ignore"):
                ufunc(*operands[: ufunc.nin])
        except TypeError:
            continue
        assert_as_numpy(lambda *given: ufunc(*given), *operands[: ufunc.nin])
        tried += 1
    assert tried


def _written(write):
    def program(x, y, v):
        write(z := x.copy(), y, v)
        return z

    return program


CALLS = {
    np.all: lambda x, y, v: np.all(x > -2, 0),
    np.allclose: lambda x, y, v: (np.allclose(x, x + 1e-9), np.allclose(x, y)),
    np.amax: lambda x, y, v: np.amax(x, (0, 1), keepdims=True),
    np.amin: lambda x, y, v: np.amin(x, 1, initial=-1),
    np.any: lambda x, y, v: np.any(x > 2, axis=1, keepdims=True),
    np.append: lambda x, y, v: (np.append(x, 1.0), np.append(x, y, 0)),
    np.argmax: lambda x, y, v: np.argmax(x),
    np.argmin: lambda x, y, v: np.argmin(x, axis=0),
    np.argsort: lambda x, y, v: (np.argsort(x, kind="stable"), x.argsort(0)),
    np.argwhere: lambda x, y, v: np.argwhere(x > 0),
    np.around: lambda x, y, v: np.around(x, 1),
    np.array_split: lambda x, y, v: np.array_split(x, 4, 1) + np.array_split(v, 1),
    np.astype: lambda x, y, v: np.astype(x, np.int8),
    np.atleast_1d: lambda x, y, v: np.atleast_1d(v[0], x),
    np.atleast_2d: lambda x, y, v: np.atleast_2d(v),
    np.average: lambda x, y, v: (np.average(x, 1, abs(v)), np.average(x, weights=abs(y)), np.average(x)),
    np.bincount: lambda x, y, v: np.bincount((v > 0) + 1, weights=v, minlength=4),
    np.broadcast_arrays: lambda x, y, v: np.broadcast_arrays(v, x[:, :1], 2),
    np.broadcast_to: lambda x, y, v: np.broadcast_to(v, (2, 6)),
    np.clip: lambda x, y, v: (np.clip(x, 0, y), np.clip(x, None, 1), x.clip(min=0)),
    np.column_stack: lambda x, y, v: np.column_stack([v, x.T]),
    np.concatenate: lambda x, y, v: (np.concatenate((x, y), axis=-1), np.concatenate([x, [1, 2]], None)),
    np.convolve: lambda x, y, v: [
        np.convolve(*pair, m) for pair in ((v, v[:4]), (v[:3], v)) for m in ("full", "same", "valid")
    ],
    np.copy: lambda x, y, v: np.copy(x),
    np.copyto: _written(lambda z, y, v: np.copyto(z, v, where=y > 0)),
    np.correlate: lambda x, y, v: [
        np.correlate(*pair, m) for pair in ((v, v[:4]), (v[:4], v)) for m in ("full", "same", "valid")
    ],
    np.count_nonzero: lambda x, y, v: np.count_nonzero(x > 0, axis=0),
    np.cov: lambda x, y, v: (np.cov(x), np.cov(x, rowvar=False, bias=True), np.cov(v)),
    np.cross: lambda x, y, v: np.cross(x[:, :3], v[3:]),
    np.cumprod: lambda x, y, v: np.cumprod(x, 1),
    np.cumsum: lambda x, y, v: (np.cumsum(x), x.cumsum(0)),
    np.diag: lambda x, y, v: (np.diag(x, 1), np.diag(v), np.diag(v, -2)),
    np.diagonal: lambda x, y, v: (np.diagonal(x, 1), x.diagonal()),
    np.diff: lambda x, y, v: (np.diff(x), np.diff(x, 2, 0), np.diff(v, prepend=0), np.diff(v > 0)),
    np.dot: lambda x, y, v: (np.dot(x, v), x.dot(y.T), np.dot(v, v), np.dot(2, v), np.dot(x, np.stack([y.T] * 2))),
    np.dstack: lambda x, y, v: np.dstack([x, y]),
    np.einsum: lambda x, y, v: np.einsum("ij,kj->ik", x, y, optimize=True),
    np.empty_like: lambda x, y, v: np.empty_like(x, int) * 0,
    np.expand_dims: lambda x, y, v: np.expand_dims(x, (0, -1)),
    np.fill_diagonal: _written(lambda z, y, v: np.fill_diagonal(z, 0)),
    np.flatnonzero: lambda x, y, v: np.flatnonzero(x > 0),
    np.flip: lambda x, y, v: (np.flip(x), np.flip(x, -1)),
    np.fliplr: lambda x, y, v: np.fliplr(x),
    np.flipud: lambda x, y, v: np.flipud(x),
    np.full_like: lambda x, y, v: (np.full_like(x, 2), np.full_like(x, v[0], "float64", shape=3)),
    np.gradient: lambda x, y, v: (*np.gradient(x, 2, 0.5), np.gradient(v), np.gradient(x, axis=1)),
    np.hstack: lambda x, y, v: (np.hstack([x, y]), np.hstack((v, 1.0))),
    np.inner: lambda x, y, v: np.inner(x, y),
    np.interp: lambda x, y, v: np.interp(x, np.sort(v), v, right=9),
    np.isclose: lambda x, y, v: np.isclose(x, y, atol=1),
    np.lib.stride_tricks.sliding_window_view: lambda x, y, v: np.lib.stride_tricks.sliding_window_view(x, (2, 3)),
    np.linalg.norm: lambda x, y, v: (
        [np.linalg.norm(x, n, a) for n in (None, 1, np.inf, -1) for a in (None, 1)] + [np.linalg.norm(v, 3)]
    ),
    np.linspace: lambda x, y, v: (np.linspace(v[0], 2, 5), np.linspace(0, v[1], 4, endpoint=False)),
    np.matrix_transpose: lambda x, y, v: np.matrix_transpose(x),
    np.max: lambda x, y, v: (np.max(x, axis=-1, keepdims=True), x.max(0, initial=0, where=y > 0)),
    np.mean: lambda x, y, v: (np.mean(x, 0), np.mean(x, where=y > 0)),
    np.median: lambda x, y, v: (np.median(x), np.median(x[:3], 0, keepdims=True)),
    np.meshgrid: lambda x, y, v: np.meshgrid(v, v[:2], indexing="ij"),
    np.min: lambda x, y, v: np.min(x),
    np.moveaxis: lambda x, y, v: np.moveaxis(x[None], 0, -1),
    np.nan_to_num: lambda x, y, v: np.nan_to_num(x * (x > 1) / (y > 0), posinf=5),
    np.nanmax: lambda x, y, v: np.nanmax(np.sqrt(x)),
    np.nanmean: lambda x, y, v: np.nanmean(np.sqrt(x), axis=1),
    np.nanmin: lambda x, y, v: np.nanmin(np.sqrt(x), 1),
    np.nansum: lambda x, y, v: np.nansum(np.sqrt(x), 0),
    np.ndim: lambda x, y, v: x * np.ndim(x),
    np.nonzero: lambda x, y, v: (*np.nonzero(x > 0), *(v > 0).nonzero()),
    np.ones_like: lambda x, y, v: np.ones_like(x, dtype=bool),
    np.outer: lambda x, y, v: np.outer(x, [1, 2]),
    np.pad: lambda x, y, v: (np.pad(x, 1), np.pad(x, ((1, 0), (2, 2)), mode="edge"), np.pad(v, 2, constant_values=3)),
    np.prod: lambda x, y, v: np.prod(x, 0, "float64"),
    np.ptp: lambda x, y, v: np.ptp(x, 1),
    np.put_along_axis: _written(lambda z, y, v: np.put_along_axis(z, np.argmax(y, 1, keepdims=True), 9, 1)),
    np.ravel: lambda x, y, v: (np.ravel(x), np.ravel(x, "F")),
    np.real: lambda x, y, v: np.real(x),
    np.repeat: lambda x, y, v: (np.repeat(x, 2, axis=0), v.repeat(2)),
    np.reshape: lambda x, y, v: (np.reshape(x, (3, -1)), np.reshape(x, (8, 3), order="F")),
    np.result_type: lambda x, y, v: x.astype(np.result_type(x, np.int32, 1.0)),
    np.roll: lambda x, y, v: np.roll(x, -1, axis=1),
    np.rot90: lambda x, y, v: [np.rot90(x, k) for k in range(4)],
    np.round: lambda x, y, v: (np.round(x), x.round(2)),
    np.searchsorted: lambda x, y, v: np.searchsorted(np.sort(v), x, side="right"),
    np.select: lambda x, y, v: np.select([x > 1, y > 0], [x, v], 7),
    np.shape: lambda x, y, v: x.reshape(np.shape(x)[::-1]),
    np.size: lambda x, y, v: x / np.size(x, 1),
    np.sort: lambda x, y, v: np.sort(x, axis=0),
    np.split: lambda x, y, v: np.split(x, 2) + np.split(x, [1, 4], axis=1),
    np.squeeze: lambda x, y, v: np.squeeze(x[:1]),
    np.stack: lambda x, y, v: np.stack((x, y), axis=-1),
    np.std: lambda x, y, v: (np.std(x, ddof=1), x.std(axis=0)),
    np.sum: lambda x, y, v: (np.sum(x, 1, keepdims=True), np.sum(x > 0), np.sum(x, where=y > 0, initial=2)),
    np.swapaxes: lambda x, y, v: (np.swapaxes(x, 0, -1), x.swapaxes(0, 1)),
    np.take: lambda x, y, v: (np.take(x, [1, 0], axis=1), x.take(np.argmax(y, 0))),
    np.take_along_axis: lambda x, y, v: np.take_along_axis(x, np.argsort(y), axis=1),
    np.tensordot: lambda x, y, v: (np.tensordot(x, y), np.tensordot(x, y, axes=(0, 0)), np.tensordot(x, v, 1)),
    np.tile: lambda x, y, v: np.tile(v, (2, 2)),
    np.trace: lambda x, y, v: (np.trace(x), x.trace(1)),
    np.transpose: lambda x, y, v: (np.transpose(x), np.transpose(x[None], (2, 0, 1))),
    np.tril: lambda x, y, v: np.tril(x, k=1),
    np.triu: lambda x, y, v: np.triu(x),
    np.unique: lambda x, y, v: np.unique(x.round(), return_counts=True),
    np.unravel_index: lambda x, y, v: np.unravel_index(np.argmax(x), x.shape),
    np.var: lambda x, y, v: (np.var(x, 1), x.var()),
    np.vdot: lambda x, y, v: np.vdot(x, y),
    np.vstack: lambda x, y, v: np.vstack([x, v]),
    np.where: lambda x, y, v: (np.where(x > 0, x, 0), *np.where(v > 0)),
    np.zeros_like: lambda x, y, v: np.zeros_like(x),
}
_COUNTING = {np.argwhere, np.bincount, np.flatnonzero, np.nonzero, np.unique, np.where}


@pytest.mark.parametrize("function", FUNCTIONS, ids=lambda function: function.__name__)
def test_a_function_has_numpys_results(function):
    assert_as_numpy(CALLS[function], X, Y, V, run=compiled if function in _COUNTING else evaluated)


def _with_out(x, y):
    z, wide = x.copy(), np.zeros_like(x, "float64")
    assert np.multiply(x, y, out=z, where=y > 0) is z
    np.add(x, 1, wide)
    np.sum(x, 0, None, wide[0])
    np.clip(z, 0, 1, out=z)
    np.matmul(x[:, :4], y, out=z[::-1])
    return z, wide


def _at(x, y):
    np.add.at(x, ([0, 0, 3], np.argmax(y[:3], 1)), y[0, :3])
    np.maximum.at(x, [1, 1], y[:2])
    np.subtract.at(x, (slice(1, 3), [0, 0]), 1)
    return x


@pytest.mark.parametrize(
    "program",
    [
        _with_out,
        _at,
        lambda x, y: (np.add(x, 1, dtype="float64"), np.sqrt(x > 0, dtype="float32"), np.subtract.outer(x[0], y)),
        lambda x, y: (np.add.reduce(x), np.maximum.reduce(x, axis=None), np.multiply.accumulate(x, 1)),
        lambda x, y: (np.matmul(x, y.T), np.vecdot(x, y), *divmod(x, y)),
    ],
)
def test_the_keywords_and_methods_of_ufuncs(program):
    assert_as_numpy(lambda x, y: program(x + 0, y), X, Y, run=compiled)


@pytest.mark.parametrize(
    ("program", "call"),
    [
        (lambda x: np.linalg.inv(x), "np.linalg.inv"),
        (lambda x: np.fft.fft(x), "np.fft.fft"),
        (lambda x: np.nextafter(x, 1), "np.nextafter"),
        (lambda x: np.subtract.reduce(x), "np.subtract.reduce"),
        (lambda x: x * np.array_equal(x, x), "np.array_equal"),
        (lambda x: np.cov(x, fweights=[1] * 6), "np.cov with these arguments .*fweights.*"),
        (lambda x: np.tri(3, like=x), "np.tri with like="),
        (lambda x: np.float32(x.sum()), r"np.float32\(x.sum\(\)\)"),
        (lambda x: np.sqrt([x, x]), r"np.sqrt\(\[x, x\]\)"),
        (lambda x: np.array([1.0]).__setitem__(0, x[0, 0]), r"np.array\(\[1.0\]\).__setitem__.*"),
        (lambda x: x.flat[0], "ndarray.flat"),
        (lambda x: x.view("int32"), "ndarray.view from float32 to int32"),
        (lambda x: x.ravel("K"), "ravel with order='K' over several axes"),
        (lambda x: x.astype(x.dtype, "F", copy=False), "astype with order='F' and copy=False"),
        (lambda x: round(x), "round of an array.*"),
    ],
)
def test_an_unsupported_call_is_named_with_its_line(program, call):
    with pytest.raises(
        TypeError, match=rf"{call} cannot be traced \(.*test_numpy.py, line {program.__code__.co_firstlineno}\)"
    ):
        tuner.compile(program, X)


def _through_views(x, s):
    y, z = x / (x > 0), x.astype("float64", order="F")
    assert np.nan_to_num(y, copy=False, posinf=7, neginf=-7) is y
    y.view()[0] = y.conj().real[1]
    z.T[0] = 3
    return y, z


def _like(x, s):
    y = np.zeros((2, 3), like=x)
    y[0] = np.array([1, 2, 3], like=x) * s
    return y, np.arange(3, like=x), np.eye(2, like=x), np.full(2, s, like=x), np.asarray(x, like=x)


@pytest.mark.parametrize(
    "program",
    [
        _through_views,
        _like,
        lambda x, s: (np.max([x, -x], axis=0), np.sum([x[0, 0], s]), x.max(initial=9), np.max(x), *_like(x, s)),
        lambda x, s: (np.linalg.norm([x[0, 0], s]), scipy.special.softmax(x, axis=1)),
        lambda x, s: (x.imag, np.imag(x[0, 0]), x * s.imag, x * s.real, x[:1].ravel("K"), x[0, ::-1].flatten("A")),
        lambda x, s: (round(s), round(s + 1), x * round(x.sum()), round(x[0, 0], 1), round(x.argmax())),
        lambda x, s: (np.max(x[:0], 0, initial=2), x[:, :0].min(initial=s, keepdims=True)),
        lambda x, s: (np.std(x, where=x > 0), x.var(1, ddof=1, keepdims=True, where=[True, False] * 3)),
        lambda x, s: [x.take([-7, -1, 5, 30], axis, mode=mode) for mode in ("wrap", "clip") for axis in (None, 1)],
    ],
)
def test_rarer_methods_and_keywords(program):
    assert_as_numpy(program, X, 2.5)


def test_an_extreme_with_an_initial_value_takes_an_open_axis_that_is_empty():
    program = tuner.compile(lambda x: x.max(initial=-1), Spec(("n",), "float32"))
    assert (program(V[:0]), program(V)) == (-1, V.max())


def test_round_refuses_what_has_no_integer():
    program = tuner.jit(lambda s: round(s))
    assert program(-3.5) == -4
    with pytest.raises(ValueError, match="no answer in int64"):
        program(math.nan)


def test_a_call_on_constants_is_left_to_numpy():
    assert_as_numpy(lambda x: x @ np.linalg.inv(np.ones_like(x[0]) + np.eye(6, dtype="float32")), X)


def _built_up(x, scale):
    x = np.asarray(x, dtype=np.float32)
    rows, columns = x.shape
    out, weights = np.zeros((rows, columns + 1)), np.ones(3) / 3
    out[:, 1:] = x * math.sqrt(scale)
    out[0, 0] = x.max()
    assert np.prod(x.shape) == x.size
    if weights[0] > 0:
        np.add(out[:, 0], np.arange(rows), out=out[:, 0])
    total = alias = np.zeros(2, np.float32)
    total += np.array([x[0, 0], x[1, 1]])
    return out, alias * 2


def test_arrays_from_constructors_take_traced_values(tmp_path):
    assert_as_numpy(_built_up, X, 2.0, run=compiled)
    tuner.compile(_built_up, Spec(("rows", "columns"), "float32"), 2.0).save(tmp_path / "saved")
    assert_as_numpy(_built_up, X[:3, :5], 3.0, run=lambda _, *inputs: tuner.load(tmp_path / "saved")(*inputs))


def test_other_threads_keep_numpys_constructors():
    zeros, seen = np.zeros, []

    def program(x):
        (thread := threading.Thread(target=lambda: seen.append(type(np.zeros(3))))).start()
        thread.join()
        out = np.zeros(x.shape)
        out[:] = x
        return out

    assert len(lowered(program, [X]).steps) == 1
    assert (seen, np.zeros) == ([np.ndarray] * 2, zeros)


def test_a_test_of_a_type_takes_the_branch_that_it_takes_untraced():
    kinds = (np.ndarray, np.generic, np.float32, float, int, bool, numbers.Real, numbers.Integral, list)

    def program(x, s, n, scalar, no_axes):
        values = (x, x[0], x[0, 0], x.sum(), x.argmax(), s, s * 2, s > 0, np.sqrt(s), n, n / 2, scalar, no_axes)
        values += (no_axes + 1, np.where(s > 0, s, 0), x[0, 0, ...])
        return np.array([[np.isscalar(each), *(isinstance(each, kind) for kind in kinds)] for each in values])

    assert_as_numpy(program, X, 2.0, 3, np.float64(1), np.array(1.0))


def test_an_open_length_does_not_take_a_traced_integer_for_a_known_one():
    program = tuner.compile(lambda x, n: x.shape[0] + n, Spec(("rows",), "float32"), 3)
    assert program(V, 4) == 10


@pytest.mark.parametrize("program", [lambda n: np.asarray([1, 2] * n), lambda n: np.asarray(n * (1, 2))])
def test_a_list_that_an_integer_would_repeat_is_not_multiplied(program):
    assert_as_numpy(program, np.array(3), run=compiled)
    for count in (3, np.int32(3), True):
        with pytest.raises(tuner.TunerError, match="cannot be traced"):
            tuner.compile(program, count)


def with_open_rows(program, x):
    return tuner.compile(program, Spec(("rows", *x.shape[1:]), x.dtype))(x)


def test_an_open_length_is_a_number_to_a_ufunc():
    def program(x):
        n = x.shape[0]
        alone = np.sqrt(n), np.log2(n * 2), np.maximum(n, 5), np.ceil(n / 3), np.int64(1) << n
        return *alone, x / np.sqrt(n), np.divide(x, n), np.minimum(n, x), V * n, x[: np.int64(2) * n // 4]

    assert_as_numpy(program, X, run=with_open_rows)


def test_an_open_length_is_compared_with_each_element_of_an_array():
    def program(x):
        n, whole, known = x.shape[0], x.astype("int32"), np.int32([3, 4, 5])
        return n == whole, n != whole, whole == n, known == n, n != known, np.float32(4) == n, known < n

    assert_as_numpy(program, np.float32([[4, 1], [0, 4], [2, 3], [5, 4]]), run=with_open_rows)


def test_small_integers_and_bools_promote_as_in_numpy():
    def program(signed, unsigned, n):
        mask = signed > 0
        pairs = [(signed, unsigned), (unsigned, 300), (unsigned, n), (mask, 2), (unsigned, 1.5), (signed, True)]
        floats = [ufunc(*pair) for ufunc in (np.hypot, np.copysign, np.heaviside) for pair in pairs]
        return *floats, mask**2, mask**3, mask**2.0, mask[0] ** 2, np.power(mask, 2), 2**mask

    assert_as_numpy(program, np.int8([3, -4, 0]), np.uint8([4, 200, 0]), 300)
