"""Loops and branches: their results, and that the backend runs them by itself where it can."""

import pickle

import numpy as np
import pytest
from c_programs import run_in_c

import tuner
from support import QUICK_ON_BOTH, as_tuple, assert_same_bits, noise, query
from tuner import ops
from tuner.backends.runtime.plan import Nested
from tuner.compiled.c_export import write_library

W = noise((6, 6), "int32") % 5 - 2


def smoothed(x, decay):
    return ops.scan(lambda mean, row, decay: (new := mean @ W // decay + row, new, mean.max()), [x[0] * 0], [x], decay)


def plainly_smoothed(x, decay):
    means = [np.zeros(x.shape[1:], x.dtype)]
    for row in x:
        means.append(means[-1] @ W // decay + row)
    return means[-1], np.stack(means[1:]), np.array([mean.max() for mean in means[:-1]])


def collatz(n):
    def step(_, n, count):
        following = ops.cond(n % 2 == 0, lambda n: n // 2, lambda n: 3 * n + 1, n)
        return following != 1, following, count + 1

    return ops.loop(step, [n, 0], condition=n != 1)[1]


def is_native(compiled):
    return not compiled._part.plan.waits


@QUICK_ON_BOTH
def test_a_scan_of_any_length_is_one_native_call(target, tmp_path):
    compiled = tuner.compile(smoothed, tuner.Spec(("steps", "batch", 6), "int32"), np.int32(1), target=target)
    compiled.save(tmp_path / "saved")
    assert is_native(compiled)
    assert len(compiled.kernels) < 8
    for program in (compiled, tuner.load(tmp_path / "saved"), pickle.loads(pickle.dumps(compiled))):
        for shape in ((1, 1, 6), (300, 3, 6)):
            x = noise(shape, "int32") % 100
            for pair in zip(program(x, np.int32(9)), plainly_smoothed(x, np.int32(9)), strict=True):
                assert_same_bits(*pair)


def test_a_branch_in_a_loop_that_stops_by_itself_is_native(target):
    compiled = tuner.compile(collatz, np.int64(1), target=target)
    assert is_native(compiled)
    assert [compiled(n).item() for n in (1, 6, 27)] == [0, 8, 111]


def test_loops_and_branches_in_c(tmp_path):
    x, count = noise((9, 2, 6), "int32") % 100, np.zeros((), "int64")
    expected = plainly_smoothed(x, np.int32(9))
    results = list(map(np.zeros_like, expected))
    scan = tuner.compile(smoothed, tuner.Spec(("steps", 2, 6), "int32"), np.int32(1))
    write_library(tmp_path, "all", [("scan", scan), ("collatz", tuner.compile(collatz, count))])
    calls = [("scan", [x, np.array(9, "int32"), 9, *results]), ("collatz", [np.array(27), count])]
    assert run_in_c(tmp_path, "all", calls) == [0, 0]
    assert count == 111
    for pair in zip(results, expected, strict=True):
        assert_same_bits(*pair)
    growing = tuner.compile(lambda x: ops.loop(lambda i, x: (True, ops.concatenate([x, x])), [x], trip_count=2), x)
    with pytest.raises(ValueError, match="which a C function cannot do"):
        write_library(tmp_path, "other", [("other", growing)])


@pytest.mark.parametrize("stop", [0, 1, 1024, 2500])
def test_rows_of_a_loop_without_a_bound(stop, target):
    def program(stop):
        return ops.loop(lambda i, stop: (i + 1 < stop, i * i), [], stop, condition=stop > 0)[0]

    assert_same_bits(tuner.compile(program, np.int64(0), target=target)(stop), np.arange(stop) ** 2)


def test_states_that_grow_and_shrink(target, tmp_path):
    def sieve(numbers):
        def step(_, left, primes):
            rest = left[left % left[0] != 0]
            return ops.greater(rest.size, 0), rest, ops.concatenate([primes, left[:1]]), left[0]

        return ops.loop(step, [numbers, numbers[:0]], condition=ops.greater(numbers.size, 0))

    tuner.compile(sieve, tuner.Spec(("n",), "int64"), target=target).save(tmp_path / "saved")
    for n, primes in ((30, [2, 3, 5, 7, 11, 13, 17, 19, 23, 29]), (2, [])):
        assert [x.tolist() for x in tuner.load(tmp_path / "saved")(np.arange(2, n))] == [[], primes, primes]


def test_a_loop_that_never_runs_returns_copies():
    x = noise((3,))
    for body in (lambda i, x: (True, x + 1), lambda i, x: (True, x[1:])):
        (y,) = tuner.jit(lambda x, n, body=body: ops.loop(body, [x], trip_count=n))(x, np.int64(-1))
        assert_same_bits(y, x)
        assert not np.shares_memory(x, y)


def test_only_the_chosen_branch_can_fail(target):
    def program(flag, x, i):
        return ops.cond(flag, lambda x, i: (x.reshape(-1, 4)[i], x), lambda x, i: (x[:2], -x), x, i)

    for shape in ((8,), (6,), ("n",)):
        compiled = tuner.compile(program, np.True_, tuner.Spec(shape, "int64"), np.int64(0), target=target)
        x = np.arange(6 if shape == (6,) else 8)
        assert [y.tolist() for y in compiled(False, x, 99)] == [[0, 1], (-x).tolist()]
        with pytest.raises(ValueError, match="do not make shape" if shape == (6,) else "index 99 is out of range"):
            compiled(True, x, 99)
    assert compiled(True, x, 1)[0].tolist() == [4, 5, 6, 7]
    with pytest.raises(ValueError, match="do not make shape"):
        compiled(True, x[:7], 0)


def test_a_branch_on_a_length_needs_no_wait():
    def program(x):
        return ops.cond(ops.less(x.shape[0], 4), lambda x: ops.tile(x, 2), lambda x: x + 1, x)

    compiled = tuner.compile(program, tuner.Spec(("n",), "int64"))
    assert not any(isinstance(step, Nested) for step in compiled._part.plan.steps)
    assert [compiled(np.arange(n)).tolist() for n in (2, 4)] == [[0, 1, 0, 1], [1, 2, 3, 4]]


def test_results_that_nothing_reads_are_not_computed():
    def program(x):
        return ops.scan(lambda a, b, row: (a + row, ops.exp(b), ops.sin(a)), [x[0], x[0]], [x])[0]

    assert not any(name in k.name for k in tuner.compile(program, noise((4, 3))).kernels for name in ("exp", "sin"))


def test_a_body_sees_what_it_captures_now():
    step = np.array(1)
    for n in (1, 2):
        step[...] = n
        assert as_tuple(ops.loop(lambda i, x: (True, x + step), [0], trip_count=3))[0] == 3 * n


def test_the_kernels_of_a_body_are_tuned(db):
    inputs = noise((5, 2, 6), "int32") % 100, np.int32(9)
    tuner.tune(smoothed, *inputs, db=db, trials=12)
    compiled = tuner.compile(smoothed, *inputs, db=db, strict=True)
    assert query(db, "select count(*) from workloads")[0][0] == 1 + len({k.description for k in compiled.kernels})
    assert_same_bits(compiled(*inputs)[1], plainly_smoothed(*inputs)[1])


@pytest.mark.parametrize(
    ("program", "message"),
    [
        (lambda x: ops.cond(x, abs, abs, x), "pass one element"),
        (lambda x: ops.cond(x[0] > 0, abs, ops.sum, x), "one number of axes"),
        (lambda x: ops.loop(lambda i, x: (True, x), [x]), "never ends"),
        (lambda x: ops.loop(lambda i, x: (True, x > 0), [x], trip_count=2), "keep its dtype"),
        (lambda x: ops.loop(lambda i, x: (True, x[:i]), [], x, trip_count=2), "cannot be stacked"),
        (lambda x: ops.scan(lambda s, row: s[1:], [x], [x]), "keep its shape"),
        (lambda x: ops.scan(ops.add, [], [x, x[1:]]), "give them one length"),
        (lambda x: ops.scan(ops.add, x, [x]), "pass a list of tensors"),
    ],
)
def test_mistakes(program, message):
    with pytest.raises(tuner.TunerError, match=message):
        tuner.jit(program)(noise((3,)))


def test_a_body_reads_tensors_from_outside(target):
    def program(flag, x, i, rate):
        def step(level, row):
            return level + rate * ops.cond(flag, lambda: x[i] + row, lambda: x[0] * 2)

        return ops.scan(step, [x[1]], [x])[0]

    x = np.float32([[1, 2], [3, 4]])
    compiled = tuner.compile(program, np.True_, tuner.Spec(("n", 2), "float32"), np.int64(0), 0.5, target=target)
    assert_same_bits(compiled(True, x, 1, 0.5), np.float32([8, 11]))
    assert_same_bits(compiled(False, x, 99, 2.0), np.float32([11, 20]))  # x[99] is not computed


def test_a_number_from_outside_must_fit_beside_a_narrow_tensor():
    compiled = tuner.compile(lambda x, n: ops.scan(lambda total, _: total + n, [x], [x])[0], np.uint8([1, 2]), 3)
    assert_same_bits(compiled(np.uint8([1, 2]), 4), np.uint8([9, 10]))
    with pytest.raises(tuner.TunerError, match="300"):
        compiled(np.uint8([1, 2]), 300)


def test_a_body_cannot_change_a_tensor_from_outside():
    def program(x):
        totals = [x + 1]

        def step(row):
            totals[0] += row
            return row

        return ops.scan(step, [], [x])

    with pytest.raises(tuner.TunerError, match="from outside in place"):
        tuner.compile(program, noise((3, 2)))


def test_python_floats_take_the_dtype_of_what_they_meet():
    x = np.float32([1, 2, 4])
    assert_same_bits(ops.scan(lambda total, row: total * 0.5 + row, [0.0], [x])[0], np.float32(5.25))
    assert_same_bits(ops.loop(lambda i, total, x: (i < 1, total + x[i]), [0.5], x)[0], np.float32(3.5))
    assert_same_bits(tuner.jit(lambda x: ops.cond(x[0] > 1, x.sum, lambda: 0))(x), np.float32(0))


def test_operators_with_lengths_from_the_data_run_beside_records(db, monkeypatch):
    monkeypatch.setenv("TUNER_DB", str(db))
    tuner.tune(lambda x: x * 2, np.int64([1, 3, 1]), trials=1)
    assert ops.bincount([1, 3, 1]).tolist() == [0, 2, 0, 1]
    assert [x.tolist() for x in ops.unique([1, 3, 1], return_counts=True)] == [[1, 3], [2, 1]]
    assert [x.tolist() for x in ops.loop(lambda i, x: (x * 3 < 50, x * 3, x), [2])] == [54, [2, 6, 18]]


def test_fixed_empty_inputs_have_empty_results():
    counted = tuner.compile(lambda x: ops.unique(x, return_counts=True), empty := np.zeros(0, "float32"))
    assert [x.shape for x in counted(empty)] == [(0,), (0,)]
    assert ops.bincount([], minlength=2).tolist() == [0, 0]
