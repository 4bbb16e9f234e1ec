"""`out` for a program with many results."""

import itertools

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
import pytest

import tuner
from tuner.backends.opencl import arrays
from tuner.backends.opencl.devices import choose_device
from tuner.backends.runtime.memory import HOST

COUNT = 60


def increments(*inputs):
    return tuple(x + 1 for x in inputs)


def counted(monkeypatch, owner, *names):
    calls = []
    for name in names:
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, function=function: calls.append(1) or function(*given))
    return calls


@pytest.mark.parametrize("layout", ["rows", "columns", "the inputs in reverse"])
def test_arrays_are_not_compared_in_pairs(target, layout, monkeypatch):
    x = np.arange(COUNT * 4, dtype="float32").reshape(COUNT, 4)
    compiled, expected = tuner.compile(increments, *x, target=target), x + 1
    out = {"rows": np.empty_like(x), "columns": np.empty_like(x, order="F"), "the inputs in reverse": x[::-1]}[layout]
    calls = counted(monkeypatch, np, "shares_memory", "may_share_memory")
    compiled(*x, out=tuple(out))
    assert np.array_equal(out, expected)
    assert len(calls) <= 2 * COUNT
    with pytest.raises(ValueError, match="two arrays of out overlap"):
        compiled(*x, out=(*out[:-1], out[7, ::-1]))


def test_device_arrays_are_not_compared_in_pairs(opencl, monkeypatch):
    queue, x = cl.CommandQueue(cl.Context([choose_device(None)])), np.arange(COUNT * 4, dtype="float32").reshape(-1, 4)
    compiled, there = tuner.compile(increments, *x, target=opencl), cla.to_device(queue, x)
    rows, calls = [there[n] for n in range(COUNT)], counted(monkeypatch, arrays, "region_of")
    compiled(*rows, out=rows[::-1])
    assert np.array_equal(there.get()[::-1], x + 1)
    assert len(calls) <= 12 * COUNT


def test_sharing_is_exact_for_any_layout():
    rng, answers = np.random.default_rng(0), set()
    for _ in range(200):
        memory = np.empty((6, 4000), "uint8")
        starts, dtypes = rng.integers(0, 400, 16), rng.choice(["uint8", "uint16", "uint32"], 16)
        views = [
            memory[:, n : n + 4].view(dtype)[:: rng.choice([1, -2]), 0] for n, dtype in zip(starts, dtypes, strict=True)
        ]
        shared = any(np.shares_memory(a, b) for a, b in itertools.combinations(views, 2))
        assert HOST.any_shared([*views, memory[:0]]) == shared
        answers.add(shared)
    assert answers == {False, True}
