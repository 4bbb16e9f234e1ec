"""Random programs are compiled once with open lengths, and compared with NumPy at many sizes, behind guard pages."""

import os
import random
from functools import partial

import numpy as np
import pytest
from open_programs import LIBRARY, open_program

import tuner
from fences import Fenced
from support import assert_same_bits, forbid_compiling
from tuner import ops
from tuner.backends.runtime import linker
from tuner.backends.runtime.runner import Runner

SEEDS = range(36 * int(os.environ.get("TUNER_TEST_EFFORT", "1")))


def behind_fences(compiled, target):
    compiled._runner = Runner(Fenced(target), compiled._part.plan, checks=compiled._program.checks)
    compiled._is_direct = False


@pytest.mark.sweep(6, on_opencl=6)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_program_compiled_once_is_right_at_every_size(seed, target, monkeypatch):
    (program, shapes, draw), rng = open_program(seed), random.Random(seed)
    is_fenced = target != "opencl" and seed % 4 != 1  # the others go through the thread pool, and share memory
    if is_fenced:  # each value then ends where its memory does
        monkeypatch.setattr(linker._Blocks, "free", property(lambda _: [], lambda *_: None), raising=False)
    dims = {name: tuner.Dim(name, typical=rng.choice([None, None, 1, 40, (1, 64)])) for name in "abcd"}
    specs = [tuner.Spec([dims.get(n, n) for n in shape], "int32") for shape in shapes]
    compiled, compared = tuner.compile(partial(program, ops), *specs, target=target, threads=3), 0
    if is_fenced:
        behind_fences(compiled, target)
    forbid_compiling(monkeypatch)
    for inputs in [draw(rng) for _ in range(30)] + [draw(rng, [5, 6, 7]) for _ in range(10)]:
        try:
            expected = program(LIBRARY, *inputs)
        except MemoryError:
            continue
        except (ValueError, IndexError):
            with pytest.raises(tuner.TunerError):
                compiled(*inputs)
            continue
        for actual, wanted in zip(compiled(*inputs), expected, strict=True):
            assert_same_bits(actual, np.asarray(wanted))
        compared += 1
    assert compared
