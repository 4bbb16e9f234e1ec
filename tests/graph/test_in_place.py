"""Assignments and in-place operators give NumPy's answer, or are refused."""

import operator
import runpy
import types

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import tuner
from support import assert_same_bits, lowered
from tuner import ops
from tuner.backends.opencl.devices import choose_device

X = np.arange(1, 13, dtype="float32").reshape(4, 3) / 7


def assert_as_numpy(program, *inputs, target=None):
    expected = program(*(x.copy() for x in inputs))
    for actual, each in zip(
        tuner.compile(program, *inputs, target=target)(*map(np.copy, inputs)), expected, strict=True
    ):
        assert_same_bits(actual, each)


@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "floordiv", "mod", "pow", "lshift", "rshift", "and", "or", "xor", "matmul", "truediv"]
)
def test_an_alias_sees_the_write_and_the_dtype_stays(name):
    def program(x, other):
        y = x + 1
        return y, getattr(operator, f"i{name}")(y, other)

    narrow, wide = ("float32", "float64") if name == "truediv" else ("int16", "int64")
    assert_as_numpy(program, np.arange(9, dtype=narrow).reshape(3, 3), np.full((3, 3), 3, wide))


@pytest.mark.parametrize(
    "copy",
    [
        lambda y: +y,
        lambda y: y.copy(),
        lambda y: y.astype(y.dtype),
        lambda y: y.flatten(),
        lambda y: y[None].sum(0),
        lambda y: y[0, 0],
        lambda y: ops.transpose(y),
        lambda y: ops.concatenate([y]),
        lambda y: ops.clip(y),
    ],
)
def test_a_copy_is_written_apart(copy):
    def program(x):
        y = x * 2
        z = copy(y)
        z += 1
        y -= 5
        return y, z

    assert_as_numpy(program, X)


VIEWS = [
    lambda y: y[:2],
    lambda y: y[...],
    lambda y: y.T[1:][0],
    lambda y: y.reshape(y.shape),
    lambda y: y.ravel(),
    lambda y: y.squeeze(),
    lambda y: y[0, 0, ...],
    lambda y: next(iter(y)),
]


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("written", [0, 1])
def test_a_write_is_seen_through_every_view(view, written):
    def program(x):
        both = [y := x + 1, view(y)]
        both[written] *= 2
        return both

    assert_as_numpy(program, X)


@pytest.mark.parametrize("shared", [lambda y: (y.T * 1).reshape(-1), lambda y: y[y[:, 0].argmax()]])
def test_a_write_to_what_may_share_memory_is_refused(shared):
    def program(x, returns_both=False):
        y = x.T + 1
        other = y.reshape(-1) if shared(y).size == y.size else shared(y)
        other *= 2
        return [other, y][: 1 + returns_both]

    assert_as_numpy(program, X)
    with pytest.raises(tuner.TunerError, match="may share its memory"):
        tuner.compile(lambda x: program(x, True), X)


def assign(x, key, value):
    (y := x * 1)[key] = value
    return [y]


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "program",
    [
        lambda x: assign(x, np.s_[1:-1, ::-2], x[2:, :1]),
        lambda x: assign(x, np.s_[-1, None], [7, 8, 9]),
        lambda x: assign(x, np.s_[::3], x[None, :1]),
        lambda x: assign(x, np.s_[9:], 1),
        lambda x: assign(x.astype("int16"), (..., 0), x[:, 1] * -3),
        lambda x: assign(x, x > 1, 0),
        lambda x: assign(x, x[:, 0] > 1, x[0]),
        lambda x: assign(x, x > 1, x[x > 1] * 2),
        lambda x: assign(x, np.s_[:, x[0] > 0.2], -1),
        lambda x: assign(x, [0, 3, 0], x[:3]),
        lambda x: assign(x, ([0, 1], [2, -1]), 5),
        lambda x: assign(x, np.s_[1:, [2, 0]], x[:-1, :2]),
        lambda x: assign(x, x[:, 0].argmax(), 3),
    ],
)
def test_assignment(program, target, tmp_path):
    assert_as_numpy(program, X, target=target)
    tuner.compile(program, tuner.Spec(("n", 3), "float32"), target=target).save(tmp_path / "saved")
    longer = np.concatenate([X, X + 1, X[:1]])
    assert_same_bits(tuner.load(tmp_path / "saved")(longer)[0], program(longer)[0])


def test_rows_that_are_filled_in_turn_are_not_copied_for_each():
    def program(x):
        rows = np.zeros_like(x)
        rows[:2] = x[:2]
        for n in range(2, len(x)):
            rows[n] = rows[n - 1] - rows[n - 2] * x[n]
        return [rows]

    x = np.tile(X, (10, 100))
    assert_as_numpy(program, x)
    assert sum(slot.nbytes for step in lowered(program, [x]).steps for slot in step.workload.outputs) < 4 * x.nbytes


def test_scalars_are_rebound_and_arrays_of_no_axes_are_written():
    def program(x, zero_axes):
        total = first = x.max()
        total += np.float64(0.1)
        alias = zero_axes
        alias += np.float64(0.1)
        return total, first, zero_axes

    assert_as_numpy(program, X, np.array(2, "float32"))


def centre(x, mean):
    x -= mean
    x[0] = 0


def test_a_write_to_an_argument_reaches_the_callers_array(target, tmp_path):
    centre(expected := X.copy(), mean := np.float32([1, 2, 3]))
    compiled = tuner.compile(centre, tuner.Spec((None, 3), "float32"), mean, target=target)
    compiled.save(tmp_path / "saved")
    assert compiled.outputs == {}
    for program in (compiled, tuner.load(tmp_path / "saved"), tuner.jit(centre, target=target)):
        for x in (X.copy(), np.asfortranarray(X), np.repeat(X, 2, 1)[:, ::2]):
            assert program(x, mean) is None
            assert_same_bits(x, expected)


def test_a_written_argument_that_is_returned_is_the_callers_array():
    @tuner.jit
    def step(state, x, out):
        state["total"] += x
        np.sqrt(x, out=out)
        return state["total"], x.sum()

    state, out = {"total": X.copy()}, np.empty_like(X)
    assert step(state, X, out=out)[0] is state["total"]
    assert_same_bits(state["total"], X + X)
    assert_same_bits(out, np.sqrt(X))


def test_an_array_that_is_returned_twice_is_one_array():
    def program(x):
        x += 1
        y, total = x * 2, x.sum()
        return x, x, y, y, y.copy(), total, total

    jitted = tuner.jit(program)
    results = jitted(x := X.copy())
    assert [[each is other for other in results].index(True) for each in (x, *results)] == [0, 0, 0, 2, 2, 4, 5, 6]
    assert jitted.compile(x)(x)[1] is x
    out = tuple(map(np.zeros_like, results))
    for given, returned, expected in zip(out, jitted(X.copy(), out=out), jitted(X.copy()), strict=True):
        assert given is returned
        assert_same_bits(given, expected)


def test_a_wrong_out_is_refused_before_an_argument_is_written():
    program = tuner.compile(lambda x: operator.iadd(x, 1) * 2, tuner.Spec((None, 3), "float32"))
    for out, cause in [(X[:2].copy(), "out has shape"), (X.astype("float64"), "out has dtype"), ([], "out is a list")]:
        with pytest.raises(tuner.TunerError, match=cause):
            program(x := X.copy(), out=out)
        assert_same_bits(x, X)


def test_a_written_device_array_stays_there(opencl):
    there = cla.to_device(cl.CommandQueue(cl.Context([choose_device(None)])), X)
    tuner.jit(centre, target=opencl)(there, X[0])
    assert_same_bits(there.get()[1:], (X - X[0])[1:])


def test_an_argument_that_cannot_be_written_is_refused_and_nothing_is_lost():
    program, x = tuner.jit(centre), X.copy()
    with pytest.raises(ValueError, match="writes to x, which overlaps mean"):
        program(x, x[1])
    with pytest.raises(TypeError, match="writes to x, which is a list"):
        tuner.compile(centre, X, X[1])(X.tolist(), X[1])
    x.flags.writeable = False
    with pytest.raises(ValueError, match="writes to x, which is read-only"):
        program(x, X[1])
    assert_same_bits(x, X)
    with pytest.raises(ValueError, match="read-only view"):
        tuner.compile(lambda x: operator.iadd(np.broadcast_to(x, (2, 4, 3)), 1), X)


@pytest.mark.parametrize("held", [np.asarray, memoryview])
def test_a_written_argument_that_overlaps_a_captured_array_is_refused(held):
    grid = X.copy()
    edge = held(grid[0])

    @tuner.jit
    def program(x):
        x += 1
        return x + np.asarray(edge) * 2

    program(grid[1])
    with pytest.raises(ValueError, match="writes to x, which overlaps the captured array edge"):
        program(grid[0])
    assert_same_bits(grid[:2], np.stack([X[0], X[1] + 1]))


def test_a_written_argument_may_be_an_attribute_that_the_function_does_not_read():
    state = types.SimpleNamespace(u=X.copy(), rate=2)
    tuner.jit(lambda u: operator.imul(u, (lambda owner: owner.rate)(state)))(state.u)
    assert_same_bits(state.u, X * 2)


def test_tuning_and_profiling_write_nothing(db):
    tuner.tune(centre, x := X.copy(), X[1], db=db, trials=2)
    tuner.compile(centre, x, X[1]).profile(x, X[1])
    assert_same_bits(x, X)


def test_jit_writes_once_when_it_opens_its_lengths():
    program = tuner.jit(lambda x: operator.iadd(x, 1))
    assert all((program(np.zeros(n)) == 1).all() for n in range(1, 14))


def test_a_numpy_array_accumulates_in_its_own_dtype():
    def program(x, start=lambda: np.zeros(3, "float32")):
        total = alias = start()
        for row in x:
            total += row
        return [total, alias[1:]]

    assert_as_numpy(program, X.astype("float64") / 3)
    with pytest.raises(tuner.TunerError, match="under another name"):
        tuner.compile(lambda x: program(x, X[0].copy), X)


@pytest.mark.parametrize(
    ("program", "kind"),
    [
        (lambda x: operator.iadd(x[0], x), ValueError),
        (lambda x: operator.iadd(np.zeros(3), x), ValueError),
        (lambda x: operator.iadd(np.broadcast_to(0.0, x.shape), x), ValueError),
        (lambda x: operator.imatmul(x, np.ones((3, 2))), ValueError),
        (lambda x: operator.itruediv(x.astype("int32"), 2), TypeError),
        (lambda x: operator.imul(x.astype("uint8"), np.int8(2)), TypeError),
        (lambda x: operator.iadd(x > 0, 1), TypeError),
        (lambda x: operator.iadd(np.zeros(x.shape, "int64"), x), TypeError),
    ],
)
def test_what_numpy_refuses_is_refused(program, kind):
    with pytest.raises(kind):
        program(X.copy())
    with pytest.raises(kind, match="an in-place operator cannot"):
        tuner.compile(program, X)


def test_the_command_tunes_what_jit_runs(tune, db, tmp_path):
    source = tmp_path / "heat.py"
    source.write_text("def heat(steps, u, rate):\n    for _ in range(steps):\n        u[1:] += rate * u[:-1]\n")
    assert tune("run", f"{source}:heat", "float32:999", "rate=0.25", "steps=2", "--trials", 4, "--db", db)[0] == 0
    jitted, u = tuner.jit(runpy.run_path(str(source))["heat"], db=db, strict=True), np.ones(999, "float32")
    jitted(2, u, 0.5)
    assert u[:3].tolist() == [1, 2, 2.25]
    for words, cause in [
        (["step=2"], "'steps'"),
        (["steps=2"], "'rate'"),
        (["steps=2", "rate=1", "bool:1"], "2 inputs"),
    ]:
        status, _, errors = tune("run", f"{source}:heat", "float32:9", *words)
        assert (status, cause in errors) == (2, True)


def test_a_write_that_an_array_would_miss_is_refused():
    state = types.SimpleNamespace(total=X.copy())

    def to_an_attribute(x):
        state.total += x

    def to_a_capture(x):
        total = state.total
        total += x
        return total

    def in_a_helper(x):
        def add(total):
            total += x

        add(own := X.copy())
        return own / 2

    def to_its_only_name(x):
        own = X.copy().reshape(4, 3)
        own += x
        return [own / 2, x]

    for program in (to_an_attribute, to_a_capture, in_a_helper):
        with pytest.raises(tuner.TunerError, match="under another name"):
            tuner.compile(program, X)
    assert_same_bits(state.total, X)
    assert_as_numpy(to_its_only_name, X)


@pytest.mark.parametrize("flat", [lambda x: x.ravel(), lambda x: x.reshape(-1), lambda x: np.ascontiguousarray(x)])
def test_a_write_that_depends_on_an_arguments_strides_needs_c_order(flat, tmp_path):
    tuner.compile(lambda x: flat(x).fill(7), X).save(tmp_path / "saved")
    program = tuner.load(tmp_path / "saved")
    with pytest.raises(tuner.TunerError, match="in C order"):
        program(x := np.asfortranarray(X))
    assert (x == X).all()
    program(x := X.copy())
    assert (x == 7).all()


def test_views_and_copies_that_numpy_chooses():
    def copied(x):
        (y := np.asarray(x, order="F"))[0] = 7
        return [x, y]

    assert_as_numpy(copied, X)
    with pytest.raises(tuner.TunerError, match="may share its memory"):
        tuner.compile(lambda x: np.einsum("ij->ji", x).fill(0), X)
    with pytest.raises(tuner.TunerError, match="shape cannot be assigned"):
        tuner.compile(lambda x: setattr(x, "shape", (12,)), X)
    with pytest.raises(tuner.TunerError, match="cannot combine floats"):
        tuner.compile(lambda x: np.add.at(x.astype(int), [0], -1.5), X)


def test_compiled_libraries_keep_their_own_constructors():
    def program(x):
        y = np.zeros(x.shape)
        y[1:] = x[1:] + np.random.default_rng(0).random(3)
        return [y, x]

    assert_as_numpy(program, X)
