"""Python numbers that are run-time inputs of `compile` give Python's answer, or the call is refused."""

import numpy as np
import pytest

import tuner
from support import assert_same_bits

X = np.float32([1, -3, 0.1])


def test_a_negative_power_of_an_integer_is_a_float(target):
    def program(x, bits):
        return x * 2**-bits, x * 10**-bits, x * bits**-2

    compiled = tuner.compile(program, X, 3, target=target)
    for bits in (3, 30, -2):
        for actual, expected in zip(compiled(X, bits), program(X, bits), strict=True):
            assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("number", "right", "refused"),
    [
        (lambda n: 2 ** (n - 1), [1, 63], [0, 64]),
        (lambda n: n**3, [-7, 2_000_000], [3_000_000]),
        (lambda n: 1 << n, [0, 62], [-1, 63, 500]),
        (lambda n: 64 >> n, [2, 100], [-1]),
        (lambda n: n * n, [3, -(2**31)], [2**32]),
        (lambda n: 7 // n + 7 % n, [2, -2], [0]),
        (lambda n: 1 / n, [4], [0]),
        (lambda n: n**-1, [4], [0]),
    ],
)
def test_integer_arithmetic_is_pythons_or_is_refused(number, right, refused, target):
    compiled = tuner.compile(lambda x, n: x * number(n), X, right[0], target=target)
    for n in right:
        assert_same_bits(compiled(X, n), X * number(n))
    for n in refused:
        with pytest.raises(tuner.TunerError, match="no answer in int64"):
            compiled(X, n)


def test_the_example_is_checked_while_tracing():
    with pytest.raises(tuner.TunerError, match="no answer in int64"):
        tuner.compile(lambda x, n: x * 10**n, X, 30)


def test_an_integer_tensor_has_no_negative_power():
    x = np.int32([2, 3])
    for spec in (x, tuner.Spec((None,), "int32")):
        compiled = tuner.compile(lambda x, n: x**n, spec, 2)
        assert_same_bits(compiled(x, 3), x**3)
        with pytest.raises(tuner.TunerError, match="negative shift or exponent"):
            compiled(x, -1)


def test_bools_count_as_integers():
    def program(x, a, b):
        return x * (a + b) + -a + (a & b)

    assert_same_bits(tuner.compile(program, X, True, True)(X, True, True), program(X, True, True))


def test_a_flag_that_is_tested_for_identity_is_refused():
    with pytest.raises(tuner.TunerError, match="flip is a run-time input"):
        tuner.compile(lambda x, flip: x[::-1] if flip is True else x, X, True)
