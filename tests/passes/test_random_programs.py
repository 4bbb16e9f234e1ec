from functools import partial

import numpy as np
import pytest
from hypothesis import strategies as st

import tuner
from fences import fenced
from programs import NUMPY, random_program
from support import for_examples, sampled
from tuner import ops

SEEDS = st.integers(0, 1 << 30)


def check_program(seed, target):
    program, inputs = random_program(seed)
    compile = partial(sampled, seed=seed) if seed % 3 else tuner.compile
    compiled = compile(partial(program, ops), *inputs, target=target, threads=3)
    for actual, expected in zip(compiled(*(fenced(x, seed % 2) for x in inputs)), program(NUMPY, *inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, compiled.explain(), strict=True)


def check_operators_one_by_one(seed):
    program, inputs = random_program(seed, steps=4)
    for actual, expected in zip(program(ops, *inputs), program(NUMPY, *inputs), strict=True):
        np.testing.assert_array_equal(actual, expected, strict=True)


def quieted(x):
    """The bits, with each signalling NaN made quiet, as any conversion does."""
    if x.dtype.kind != "f":
        return x
    bits = x.view(f"u{x.itemsize}")
    return np.where(np.isnan(x), bits | bits.dtype.type(1 << np.finfo(x.dtype).nmant - 1), bits)


def check_casts(seed, target):
    program, inputs = random_program(seed, arithmetic=False, steps=9)
    moved, plain = (
        tuner.compile(partial(program, ops), *inputs, target=target, casts=c) for c in ("flood_fill", "none")
    )
    for actual, expected in zip(moved(*inputs), plain(*inputs), strict=True):
        np.testing.assert_array_equal(quieted(actual), quieted(expected), moved.explain(), strict=True)


@pytest.mark.slow
def test_fused_programs_agree_with_numpy(target):
    for_examples(target, 100, SEEDS)(lambda seed: check_program(seed, target))


@pytest.mark.slow
def test_unfused_programs_agree_with_numpy(target, eager):
    for_examples(target, 24, SEEDS)(lambda seed: check_operators_one_by_one(seed))


@pytest.mark.slow
def test_moving_casts_changes_no_bit(target):
    for_examples(target, 60, SEEDS)(lambda seed: check_casts(seed, target))
