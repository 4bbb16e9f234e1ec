"""In-place operators give NumPy's answer, or are refused."""

import operator

import numpy as np
import pytest

import tuner
from support import assert_same_bits
from tuner import ops

X = np.arange(1, 13, dtype="float32").reshape(4, 3) / 7


def assert_as_numpy(program, *inputs):
    expected = program(*(x.copy() for x in inputs))
    for actual, each in zip(tuner.compile(program, *inputs)(*inputs), expected, strict=True):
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
def test_what_shares_memory_with_a_written_tensor_is_refused(view, written):
    def program(x, returned=written):
        both = [y := x + 1, view(y)]
        both[written] *= 2
        return [both[returned]]

    assert_as_numpy(program, X)
    with pytest.raises(tuner.TunerError, match="cannot write through views"):
        tuner.compile(lambda x: program(x, 1 - written), X)


def test_scalars_are_rebound_and_arrays_of_no_axes_are_written():
    def program(x, zero_axes):
        total = first = x.max()
        total += np.float64(0.1)
        alias = zero_axes
        alias += np.float64(0.1)
        return total, first, zero_axes

    assert_as_numpy(program, X, np.array(2, "float32"))


def test_a_write_to_an_argument_stays_inside_the_function():
    def program(x):
        alias = x
        alias -= np.float64([0.1, 0.2, 0.3])
        return [x]

    assert_as_numpy(program, x := X.copy())
    assert_same_bits(x, X)
    assert_same_bits(tuner.compile(program, tuner.Spec((None, 3), "float32"))(x)[0], program(X.copy())[0])


def test_a_numpy_array_accumulates_in_its_own_dtype():
    def program(x, returns_alias=False):
        total = alias = np.zeros(3, "float32")
        for row in x:
            total += row
        return [alias[1:] if returns_alias else total]

    assert_as_numpy(program, X.astype("float64") / 3)
    with pytest.raises(tuner.TunerError, match="under another name"):
        tuner.compile(lambda x: program(x, True), X)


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
