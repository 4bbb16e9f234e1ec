"""The check on the device gives NumPy's verdict, and fetches only what it doubts."""

import numpy as np
import pytest

from tuner.backends.targets import backend_for, resolve
from tuner.measure import screening
from tuner.measure.checks import Answer, Check

LENGTH = 1003


@pytest.fixture
def judge(target, monkeypatch):
    """Returns the fault of a result, or of an untouched output, and whether NumPy was asked."""
    monkeypatch.setattr(screening, "_LEAST_BYTES", 0)
    screen, asked, honest = screening.Screen(backend_for(resolve(target, None))), [], Answer.fault
    monkeypatch.setattr(Answer, "fault", lambda *arguments: asked.append(1) or honest(*arguments))

    def judge(answer, result):
        def runner(_, outputs, memory):
            return [outputs[0] if result is None else memory.placed(result)]

        asked.clear()
        return bool(screen.fault(Check([], [answer]), runner)), bool(asked)

    return judge


def changed(array, position, value):
    array = array.copy()
    array[position] = value
    return array


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32"])
def test_one_element_out_of_range_fails(judge, dtype):
    right = (np.arange(LENGTH) % 90 + (2 if dtype == "uint32" else -45)).astype(dtype)
    ranged, exact = Answer(right - 1, right + 1), Answer(right)
    assert judge(ranged, right - 1) == judge(ranged, right + 1) == judge(exact, right) == (False, False)
    assert judge(exact, None) == judge(Answer(right, right), None) == judge(exact, right[1:]) == (True, True)
    for position in (0, 500, LENGTH - 1):
        for step in (-2, 2):
            wrong = changed(right, position, int(right[position]) + step)
            assert judge(ranged, wrong) == judge(exact, wrong) == (True, True)


def test_special_floats_are_judged_as_numpy_does(judge):
    special = np.array([-np.nan, -np.inf, -1, -1e-45, -0.0, 0, 1e-45, np.inf, np.nan], "float32")
    zeros = np.zeros(9, "float32")
    for low, high, result in np.stack(np.meshgrid(special, special, special), -1).reshape(-1, 3):
        answer, found = Answer(changed(zeros, 3, low), changed(zeros, 3, high)), changed(zeros, 3, result)
        assert judge(answer, found)[0] == bool(answer.fault(found)), (low, high, result)


def test_a_bool_that_is_never_written_fails(judge):
    truths = np.ones(LENGTH, bool)
    assert judge(Answer(truths, truths), truths) == (False, False)
    assert judge(Answer(truths, truths), None) == (True, True)
