import operator

import numpy as np
import pytest

import tuner
from support import assert_same_bits, noise, sampled
from tuner import ops


def test_resize_cast_and_transpose_are_one_kernel(target):
    def resize(x):
        return ops.resize(x, (24, 41), axes=(0, 1), mode="linear", like="pillow")

    def program(x):
        return ops.transpose(ops.cast(resize(x), "float32"), (2, 0, 1))

    x = noise((37, 53, 3), "uint8")
    for seed in range(3):
        compiled = sampled(program, x, seed=seed, target=target)
        assert [kernel.name for kernel in compiled.kernels] == ["resize+transpose+cast"]
        assert_same_bits(compiled(x), resize(x).astype("float32").transpose(2, 0, 1))


def test_operators_fuse_before_and_after_a_resize(target):
    mean, mask = np.array([1, 2, 3], "float32"), noise((10, 1), "bool")

    def program(x):
        y = ops.resize(ops.cast(x[1:, ::-1, ::-1], "float32") - mean, (10, 18), axes=(0, 1))
        return ops.where(mask, y.transpose(2, 0, 1) / 3, -1)[None]

    x = noise((6, 9, 3), "uint8")
    compiled = tuner.compile(program, x, target=target)
    assert len(compiled.kernels) == 1
    assert_same_bits(compiled(x), program(x))


def test_what_cannot_fuse_becomes_more_kernels(target):
    def program(x, unused):
        y = ops.resize(x, (8, 12))
        ops.resize(unused, (3, 3))
        return ops.resize(y, (5, 5))[1:4] + 1, y, y, x, ops.argwhere(y > 0)

    x = noise((4, 6))
    compiled = tuner.compile(program, x, x, target=target)
    names = sorted(kernel.name for kernel in compiled.kernels)
    assert names == ["copy", "copy", "greater+argwhere", "resize", "resize+slice+add"]
    results = compiled(x, x)
    for actual, expected in zip(results, program(x, x), strict=True):
        assert_same_bits(actual, expected)
    assert not np.shares_memory(results[3], x)
    assert not np.shares_memory(results[1], results[2])


@pytest.mark.sweep(1, on_opencl=3)
@pytest.mark.parametrize("dtypes", [("float32",) * 2, ("float16",) * 2, ("uint8", "int8"), ("int32", "int16"), "??"])
def test_python_operators_follow_numpy(dtypes, target):
    a, b = (
        noise((3, 19), dtypes[0]),
        noise((19,), dtypes[1], 1) | 1 if "int" in dtypes[1] else noise((19,), dtypes[1], 1),
    )
    names = ["add", "mul", "lt", "ge", "eq"] + (["and_", "or_", "xor"] if a.dtype.kind != "f" else [])
    names += ["sub", "truediv"] if a.dtype != bool else []

    def program(a, b):
        unary = [abs(a), ~a if a.dtype == bool else -a, 2 - a, a * 0.1, (a * b + a).T]
        return [getattr(operator, name)(a, b) for name in names] + unary

    for actual, expected in zip(tuner.compile(program, a, b, target=target)(a, b), program(a, b), strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    "key", [np.s_[..., ::-1], np.s_[1], np.s_[None, -1, 1:9:3], np.s_[:, None, 2, ::-2], np.s_[3:1], np.s_[0, 0, 0]]
)
def test_basic_indexing(key, target):
    x = noise((4, 10, 21))
    assert_same_bits(tuner.compile(lambda x: x[key], x, target=target)(x), x[key])


def test_a_number_passed_as_an_input_keeps_float32_as_it_is():
    def program(x, scale, fill):
        return ops.where(x > scale, x * (scale / 3), fill)

    x, jitted = noise([50]), tuner.jit(program)
    for numbers in ((0.1, -1), (0.7, 2)):
        assert_same_bits(jitted(x, *numbers), program(x, *numbers))


def test_an_integer_passed_as_an_input_takes_the_dtype_beside_it_and_must_fit():
    def program(x, limit, fill):
        return ops.where((x < limit) & (x != -1), x + fill, fill)

    compiled = tuner.compile(program, x := noise([50], "uint8"), 0, 0)
    for numbers in ((99, 200), (300, 0)):
        assert_same_bits(compiled(x, *numbers), program(x, *numbers))
    with pytest.raises(ValueError, match="fill 256 does not fit in uint8"):
        compiled(x, 1, 256)


def test_numpy_values_on_the_left_of_an_operator():
    def program(x):
        return np.float32(2) * x, np.ones(3) < x, np.arange(3) - x

    for actual, expected in zip(tuner.compile(program, noise([3]))(noise([3])), program(noise([3])), strict=True):
        assert_same_bits(actual, expected)


def test_a_captured_array_is_a_constant():
    table = np.arange(4.0)
    compiled = tuner.compile(lambda x: table + x, table)
    table[:] = 0
    assert compiled(np.ones(4)).tolist() == [1, 2, 3, 4]


def test_a_long_chain_is_cut_into_kernels():
    def program(x):
        for _ in range(1500):
            x = x + x
        return x

    assert tuner.compile(program, np.zeros(3, "int32"))(np.ones(3, "int32")).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: x if x else -x, "use ops.where"),
        (lambda x: x * float(x[0]), "has no values yet"),
        (lambda x: x.__setitem__(slice(2), x), "cannot be assigned to"),
        (lambda x: x[[0.5, 1]], "must be integers or a mask"),
        (lambda x: x[9], "index 9 is out of range for an axis of length 4"),
        (lambda x: x & x, "does not take float32"),
        (lambda x: None, "return a tensor"),
        (lambda x, y: x, "1 inputs were given"),
        (lambda x: x if ops.argwhere(x).shape[0] else -x, "whether count == 0 is not known"),
        (lambda x: x.reshape(3, -1), "do not make shape"),
        (lambda x: ops.resize(x, [x[0]]), "sizes depends on an input"),
        (lambda x: ops.where(x), "use argwhere"),
        (3, "must be a function"),
    ],
)
def test_mistakes_in_a_program(program, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.compile(program, noise([4]))
