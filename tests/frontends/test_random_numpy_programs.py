"""Random NumPy programs of views, writes and arithmetic, run by NumPy and under `jit`."""

import operator
import os
import random

import numpy as np
import pytest

import tuner
from support import assert_same_bits


def _key(rng, shape):
    def part(n):
        ends = [None, None, *range(-n, n + 1)]
        is_index = n and rng.random() < 0.2
        return (
            rng.randrange(-n, n)
            if is_index
            else slice(rng.choice(ends), rng.choice(ends[:3] + ends[-2:]), rng.choice([1, 1, 2, -1, 3]))
        )

    return (*map(part, shape[: rng.randint(0, len(shape))]), ..., *[None] * (rng.random() < 0.1))


def _fitted(rng, values, shape):
    """A value, or a part of one, that broadcasts to the shape."""
    for x in rng.sample(values, len(values)):
        if x.ndim <= len(shape) and all(n >= m for n, m in zip(x.shape[::-1], shape[::-1], strict=False)):
            return x[(..., *map(slice, shape[len(shape) - x.ndim :]))]
    return rng.randint(-3, 3)


def _step(rng, values):
    """Returns a new value, or writes to one. Integers keep every result exact."""
    x = rng.choice(values)
    other, axis = _fitted(rng, values, x.shape), rng.randrange(max(1, x.ndim))
    match rng.choice(["slice", "slice", "view", "reshape", "compute", "assign", "assign", "update", "mask", "index"]):
        case "slice":
            return x[_key(rng, x.shape)]
        case "view" if x.ndim:
            return rng.choice(
                [np.transpose, np.flip, lambda x: np.moveaxis(x, axis, 0), lambda x: np.expand_dims(x, axis)]
            )(x)
        case "reshape" if x.size:
            return rng.choice([np.ravel, lambda x: x.reshape(-1), lambda x: x.reshape(x.shape[::-1]), np.copy])(x)
        case "compute" if x.ndim:
            functions = [
                np.add,
                np.maximum,
                np.multiply,
                lambda x, y: np.where(x > 2, y, x),
                lambda x, _: np.cumsum(x, axis),
            ]
            return rng.choice(functions)(x, other)
        case "assign":
            key = _key(rng, x.shape)
            value = _fitted(rng, values, x[key].shape)
            x[key] = np.copy(value) if x[key].ndim == 1 else value  # NumPy copies overlapping vectors in any order
        case "update":
            rng.choice([operator.iadd, operator.isub, operator.ixor, lambda x, y: np.minimum(x, y, out=x)])(x, other)
        case "mask" if x.ndim:
            x[x % 3 == 0] = rng.randint(-9, 9)
        case "index" if x.size and x.ndim:
            x[(*[slice(None)] * axis, [rng.randrange(x.shape[axis]) for _ in range(3)])] += 1
    return None


def program_of(seed):
    def program(*arguments):
        rng, values = random.Random(seed), list(arguments)
        for _ in range(12):
            if (new := _step(rng, values)) is not None:
                values.append(new)
        return [x.copy() for x in values[2:]] + [values[0] + 1]

    return program


def agrees(seed, target):
    """False if the program is refused, because NumPy's layout of a value cannot be told."""
    rng, program = np.random.default_rng(seed), program_of(seed)
    arguments = [rng.integers(-9, 9, rng.integers(2, 8, rank)) for rank in (rng.integers(1, 4), 2)]
    expected = program(*(written := [x.copy() for x in arguments]))
    try:
        found = tuner.jit(program, target=target)(*arguments)
    except tuner.TunerError as error:
        if "may share its memory" in str(error):
            return False
        raise
    for pair in zip((*found, *arguments), (*expected, *written), strict=True):
        assert_same_bits(*pair)
    return True


@pytest.mark.sweep(3, on_opencl=6)
@pytest.mark.parametrize("part", range(6))
def test_a_random_program_gives_numpys_results_and_writes(part, target):
    count = (2 if target == "opencl" else 8) * int(os.environ.get("TUNER_TEST_EFFORT", 1))
    assert sum(agrees(1000 * part + n, target) for n in range(count)) >= 0.7 * count
