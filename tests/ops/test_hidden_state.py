"""Arrays whose memory does not hold their values: masked arrays, and PyTorch's lazy negation and conjugation."""

import numpy as np
import pytest

import tuner
from support import assert_same_bits
from tuner import ops
from tuner.ops import eager

X = np.array([1.0, 2.0, 3.0])
MASKED = np.ma.array(X, mask=[False, True, False])


class Lazy:
    """Like a PyTorch tensor with a bit set, it exports its memory as that is."""

    def __init__(self, array, neg=False, conj=False):
        self.array, self.is_neg, self.is_conj = array, lambda: neg, lambda: conj
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    def resolve_neg(self):
        return Lazy(-self.array, conj=self.is_conj()) if self.is_neg() else self

    def resolve_conj(self):
        return Lazy(self.array.conj(), neg=self.is_neg()) if self.is_conj() else self


class Variable:
    """Like a variable of a netCDF file, it reads as a masked array."""

    def __array__(self, dtype=None, copy=None):
        return MASKED


WAYS_IN = {
    "eager": lambda value: ops.add(value, X),
    "compiled": lambda value: tuner.compile(lambda x: x + X, X)(value),
    "example": lambda value: tuner.compile(lambda x: x + X, value)(value),
    "jit": lambda value: tuner.jit(lambda x: x + X)(value),
    "jit, in a list": lambda value: tuner.jit(lambda xs: xs[0] + xs[1])([value, X]),
    "captured": lambda value: tuner.compile(lambda x: x + value, X)(X),
    "captured, on the left": lambda value: tuner.compile(lambda x: value + x, X)(X),
    "stacked": lambda value: ops.sum(ops.stack([value, X]), 0),
}


@pytest.mark.parametrize("way", WAYS_IN)
def test_masked_elements_are_refused(way):
    for value in (MASKED, [1.0, np.ma.masked, 3.0], Variable()):
        with pytest.raises(tuner.TunerError, match="masked elements"):
            WAYS_IN[way](value)
    assert_same_bits(WAYS_IN[way](np.ma.array(X, mask=False)), 2 * X)


def test_masked_elements_are_refused_in_nested_lists_and_settings():
    with pytest.raises(tuner.TunerError, match="masked elements"):
        ops.negative([[X, MASKED]])
    with pytest.raises(tuner.TunerError, match="constant_values"):
        ops.pad(X, 1, constant_values=[MASKED[:2]])


@pytest.mark.parametrize("way", WAYS_IN)
def test_a_negative_bit_is_resolved(way):
    assert_same_bits(WAYS_IN[way](Lazy(3 * X, neg=True)), -2 * X)


def test_a_conjugate_bit_is_resolved():
    assert ops.resize(Lazy(np.array([1 + 2j]), conj=True), [2]).tolist() == [1 - 2j] * 2


def test_neither_is_written_to():
    compiled, memory = tuner.compile(lambda x: x + 1, X), np.zeros(3)
    for out in (np.ma.array(memory, mask=MASKED.mask), Lazy(memory, neg=True)):
        with pytest.raises(tuner.TunerError, match=r"^out"):
            compiled(X, out=out)
    assert not memory.any()


def test_a_repeated_call_goes_straight_to_its_program(monkeypatch):
    x, y = np.float32([[0, 4], [8, 12]]), np.float32([[4, 0], [2, 2]])
    sizes = [4]
    assert ops.resize(x, sizes, axes=[1], mode="linear")[0].tolist() == [0, 1, 3, 4]
    with monkeypatch.context() as patch:
        patch.setattr(eager, "environment", lambda: pytest.fail("the arguments were checked again"))
        assert ops.resize(y, sizes, axes=[1], mode="linear")[0].tolist() == [4, 3, 1, 0]
        assert ops.resize(x.T, sizes, axes=[1], mode="linear")[0].tolist() == [0, 2, 6, 8]
    sizes[0] = 1
    assert ops.resize(x, sizes, axes=[1], mode="linear").tolist() == [[2], [10]]
    with pytest.raises(tuner.TunerError, match="sizes"):
        ops.resize(x, [True], axes=[1], mode="linear")
    monkeypatch.setenv("TUNER_THREADS", "none")
    with pytest.raises(tuner.TunerError, match="TUNER_THREADS"):
        ops.resize(x, sizes, axes=[1], mode="linear")
