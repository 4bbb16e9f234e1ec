"""Answers recorded from real libraries, and the right answers to faults reported in others."""

import json

import numpy as np
import pytest

import tuner
from support import ROOT, assert_same_bits, shared
from tuner import ops

FILES = sorted((ROOT.parent / "shared" / "cases").glob("*.json"))
CASES = [pytest.param(path.stem, c, id=c["id"]) for path in FILES for c in json.loads(path.read_text())]


@pytest.mark.sweep(14, on_opencl=2)
@pytest.mark.parametrize(("source", "case"), CASES or [("absent", None)])
def test_case(source, case, target):
    with np.load(shared("cases") / f"{source}.npz") as arrays:
        inputs, expected = [arrays[key] for key in case["inputs"]], arrays[case["expected"]]

    def program(*tensors):
        return getattr(ops, case["op"])(*tensors, **case["kwargs"])

    default = tuner.compile(program, *inputs, target=target)
    # OpenCL builds slowly, and has its drawn configs in `test_properties.py`.
    drawn = [] if target == "opencl" else [[kernel.space.sample(expected.size) for kernel in default.kernels]]
    for compiled in [default, *(tuner.compile(program, *inputs, target=target, configs=c) for c in drawn)]:
        actual = compiled(*inputs)
        if case["atol"] == 0:
            assert_same_bits(actual, expected)
        else:
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            assert np.abs(actual.astype(np.float64) - expected).max() <= case["atol"], compiled.explain()
