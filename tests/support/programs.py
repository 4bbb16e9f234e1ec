"""Random programs, which run with `ops` or with NumPy."""

import math
import random
from types import SimpleNamespace

import numpy as np

from support import DTYPES, any_bits, noise
from tuner import ops
from tuner.templates.operators.cast import Cast


def _scatter_nd(x, indices, updates):
    x = x.copy()
    for position, update in zip(indices, updates, strict=True):
        x[tuple(position)] = update
    return x


def _nearest(x, sizes, axes, **_):
    for size, axis in zip(sizes, axes, strict=True):
        x = x.take(np.arange(size) * x.shape[axis] // size, axis)
    return x


NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in ops.__all__ if hasattr(np, name) and name != "resize"},
    cast=lambda x, dtype: Cast(dtype).reference(np.asarray(x)),
    relu=lambda x: np.where((x > 0) | (x != x), x, np.zeros((), x.dtype)),
    resize=_nearest,
    gather_nd=lambda x, indices: x[tuple(np.moveaxis(indices, -1, 0))],
    scatter_nd=_scatter_nd,
)


def _factors(rng, n):
    shape = []
    while n > 1 and len(shape) < 3:
        shape.append(rng.choice([d for d in range(1, n + 1) if n % d == 0]))
        n //= shape[-1]
    return [*shape, n]


def _step(rng, values, arithmetic):
    """A function of the library and the values so far, or None if what was drawn does not apply."""
    i = rng.choice([len(values) - 1] * 3 + list(range(len(values))))
    x, np_rng = values[i], np.random.default_rng(rng.getrandbits(32))
    j = rng.choice([n for n, y in enumerate(values) if y.shape == x.shape])
    axis = rng.randrange(max(x.ndim, 1))
    length, mask = (x.shape or [1])[axis], np_rng.random([rng.choice([1, n]) for n in x.shape]) < 0.5
    indices = np_rng.integers(-length, length, rng.choice([[], [3], [19], [2, 4]]))
    along = np_rng.integers(-length, length, [5 if a == axis else n for a, n in enumerate(x.shape)])
    positions = np_rng.integers(0, x.shape[: axis + 1], (5, min(axis + 1, x.ndim)))
    updates = noise((5, *x.shape[axis + 1 :]), x.dtype, i)
    key = tuple(slice(rng.choice([None, None, n // 3]), None, rng.choice([1, 1, 1, -1, 2, -3])) for n in x.shape)
    order, shape, dtype = rng.sample(range(x.ndim), x.ndim), _factors(rng, x.size), rng.choice(DTYPES)
    widths = [[rng.choice([0, 0, 1, 2, 20]) for _ in range(2)] for _ in x.shape]
    mode, count = rng.choice(["constant", "constant", "edge", "reflect", "symmetric", "wrap"]), rng.randint(1, 3)
    axes = rng.sample(range(x.ndim), min(x.ndim, rng.randint(1, 2)))
    sizes = [rng.choice([3, 8, 21, 2 * x.shape[a]]) for a in axes]
    floor = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    name, row = rng.choice(["add", "multiply", "maximum", "less"]), noise(x.shape[-1:], x.dtype, j)
    any_rank = [
        lambda m, v: m.reshape(v[i], shape),
        lambda m, v: m.stack([v[i], v[j], v[i]][: count + 1], axis - 1),
        lambda m, v: m.broadcast_to(v[i], (count, *x.shape)),
        lambda m, v: m.where(mask, v[i], v[j]),
        lambda m, v: m.where(mask, v[i], np.ones((), x.dtype)),
        lambda m, v: m.relu(v[i]),
        *[lambda m, v: m.cast(v[i], dtype)] * (2 if arithmetic else 8),
    ]
    with_axes = [
        *[lambda m, v: m.transpose(v[i], order), lambda m, v: v[i][key]] * 2,
        *[lambda m, v: m.resize(v[i], sizes, axes=axes, **floor), lambda m, v: m.reshape(v[i], shape)] * 2,
        lambda m, v: m.concatenate([v[i], m.flip(v[j], axis), v[i]][: count + 1], axis),
        *[lambda m, v: m.pad(v[i], widths, mode)] * 2,
        lambda m, v: m.split(v[i], [length // 2], axis)[1],
        lambda m, v: m.tile(v[i], (count, 2)),
        lambda m, v: m.repeat(v[i], count, axis),
        lambda m, v: m.take(v[i], indices, axis),
        lambda m, v: m.take_along_axis(v[i], along, axis),
        lambda m, v: m.gather_nd(v[i], positions),
        lambda m, v: m.scatter_nd(v[i], positions, updates),
        lambda m, v: (m.tril if count > 1 else m.triu)(v[i], count - 2),
    ]
    sums = [
        *[lambda m, v: getattr(m, name)(v[i], v[j]), lambda m, v: getattr(m, name)(v[i], row)] * 2,
        lambda m, v: m.cumsum(v[i], axis if x.ndim else None),
    ]
    return rng.choice(any_rank + with_axes * bool(x.ndim) + sums * arithmetic)


def random_program(seed, arithmetic=True, steps=7):
    """`program(library, *inputs)`, and the inputs. Without `arithmetic` there are only casts and moves, on any bits."""
    rng = random.Random(seed)
    shape = [rng.choice([1, 2, 3, 4, 6, 8, 17, 36]) for _ in range(rng.randint(1, 3))]
    inputs = [(noise if arithmetic else any_bits)(shape, rng.choice(DTYPES), seed + n) for n in range(2)]
    values, chosen = list(inputs), []
    while len(chosen) < steps:
        step = _step(rng, values, arithmetic)
        with np.errstate(all="ignore"):
            value = np.asarray(step(NUMPY, values))
        if 0 < math.prod(value.shape) < 30_000 and value.ndim < 6:
            values.append(value)
            chosen.append(step)
    results = sorted({len(values) - 1, rng.choice([len(values) - 1, rng.randrange(len(values))])})

    def program(library, *given):
        values = list(given)
        with np.errstate(all="ignore"):
            for step in chosen:
                values.append(step(library, values))
        return [values[number] for number in results]

    return program, inputs
