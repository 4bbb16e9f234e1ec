"""Size expressions, against Python's integers."""

import operator
import pickle
import random

import pytest

from tuner import Dim
from tuner.backends.ir.sizes.functions import broadcast_length, is_at_least, is_equal, upper_bound
from tuner.backends.ir.sizes.lengths import Evaluator, Lengths
from tuner.backends.ir.sizes.symbols import decide, greatest, least

N, M, K = DIMS = Dim("n"), Dim("m", 1), Dim("k", 2, 50)
FUNCTIONS = [
    *((each, each) for each in (operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod)),
    (least, min),
    (greatest, max),
    (upper_bound, max),
    (is_equal, operator.eq),
    (is_at_least, operator.ge),
]


def test_simplifying_keeps_the_value_and_nothing_false_is_proved():
    for rng in map(random.Random, range(400)):
        points = [
            (rng.choice([0, 1, 2, 3, 7, 100]), rng.choice([1, 2, 5, 64]), rng.choice([2, 17, 50])) for _ in range(12)
        ]
        known = [
            *zip(DIMS, map(list, zip(*points, strict=True)), strict=True),
            *((n, [n] * 12) for n in (1, 2, 3, -2, 16)),
        ]
        for _ in range(7):
            (ours, python), (a, xs), (b, ys) = (
                rng.choice(FUNCTIONS),
                rng.choice(known + known[8:] * 3),
                rng.choice(known),
            )
            if python not in (operator.floordiv, operator.mod) or 0 not in ys:
                known.append((ours(a, b), list(map(python, xs, ys))))
        sizes, values = zip(*known, strict=True)
        evaluator = Evaluator(pickle.loads(pickle.dumps(sizes)))
        for point, expected in zip(points, zip(*values, strict=True), strict=True):
            assert (
                Lengths(zip(DIMS, point, strict=True)).of(sizes)
                == evaluator(dict(zip(DIMS, point, strict=True)))
                == expected
            )
        for size, own in known:
            assert decide(size) is None or {n >= 0 for n in own} == {decide(size)}, size


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (N - 3 + 3, "n"),
        (N * M * 384 // (M * N), "384"),
        ((N + 1) // 2 // 2, "(n + 1) // 4"),
        (least(N, 100) + greatest(N - 100, 0), "n"),
        (least(K, 50) * 2 - M, "2*k - m"),
        (broadcast_length(N, least(N, 512)), "n"),
        (broadcast_length(N, K), "k"),
    ],
)
def test_the_form_is_canonical(size, text):
    assert str(size) == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((3,), "pass a string"),
        (("n", 5, 4), "0 <= min <= max"),
        (("n", -1), "0 <= min <= max"),
        (("n", 1, 8, (4, 9)), "typical=9; pass a length from 1 to 8"),
        (("n", 0, None, 2.5), "whole numbers"),
    ],
)
def test_mistakes_in_a_dim(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Dim(*arguments)
