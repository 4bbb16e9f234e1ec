"""Random programs that work at any size, and run with `ops` or with NumPy. All values are int32, so they are exact."""

import math
import random
from types import SimpleNamespace

import numpy as np

from programs import NUMPY
from support import noise

FLOOR = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
LENGTHS = [0, 1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 33, 64, 70]


def _windows(x, size, stride, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (1, 1)], constant_values=fill)
    if not x.shape[-1]:
        raise ValueError("an image is not empty")
    return np.lib.stride_tricks.sliding_window_view(padded, size, -1)[:, :, ::stride]


def _resize(x, sizes, axes, **_):
    if sizes[0] and not x.shape[axes[0]]:
        raise ValueError("there are no pixels")
    return NUMPY.resize(x, sizes, axes)


LIBRARY = SimpleNamespace(
    **vars(NUMPY)
    | {
        "resize": _resize,
        "max_pool": lambda x, size, strides, pads: _windows(x, size, strides, -(2**31)).max(-1),
        "conv": lambda x, w, strides, pads: np.einsum("ncxt,oct->nox", _windows(x, w.shape[-1], strides, 0), w),
    }
)


def _step(rng, values):
    """A function of the library and the values so far. It may use their lengths, but never branches on one."""
    i = rng.choice([len(values) - 1] * 3 + list(range(len(values))))
    rank = values[i].ndim
    j = rng.choice([n for n, y in enumerate(values) if y.ndim == rank])
    axis, other, count = rng.randrange(max(rank, 1)), rng.randrange(max(rank, 1)), rng.randint(1, 3)
    order, mode = rng.sample(range(rank), rank), rng.choice(["constant", "constant", "edge", "reflect", "wrap"])
    ends = [None, None, None, 0, 1, 3, -1, -2, 9, -20]
    key = tuple(slice(rng.choice(ends), rng.choice(ends), rng.choice([1, 1, 1, -1, 2, -3])) for _ in range(rank))
    name, weights = rng.choice(["add", "multiply", "maximum"]), noise((count * 7, 2, 3), "int32", i)

    def along(part):
        return (*[slice(None)] * axis, part)

    def widths(x):
        return [(count, x.shape[other] // 3) if a == axis else (0, a % 2) for a in range(rank)]

    def image(m, x):
        return m.stack([x, x + 1], -2).reshape(1 if rank == 1 else x.shape[0], 2, x.shape[-1])

    any_rank = [
        lambda m, v: v[i].reshape(v[i].size),
        lambda m, v: m.stack([v[i], v[i] * 2], axis),
        lambda m, v: m.broadcast_to(v[i], (v[0].shape[0], *v[i].shape)),
        lambda m, v: m.where(v[i] > 0, v[i], v[0].shape[-1]).astype("int32"),
        lambda m, v: v[i] + v[0].shape[0] * 3,
        *[lambda m, v: getattr(m, name)(v[i], v[j])] * 3,
    ]
    with_axes = [
        *[lambda m, v: m.transpose(v[i], order), lambda m, v: v[i][key]] * 3,
        lambda m, v: v[i][along(slice(v[i].shape[axis] // 2, None))],
        lambda m, v: v[i][along(slice(m.minimum(v[i].shape[other], 5)))],
        lambda m, v: v[i][along(count - 2)],
        lambda m, v: v[i].reshape(*v[i].shape[:axis], math.prod(v[i].shape[axis:])),
        lambda m, v: v[i].reshape(v[i].shape[::-1]),
        lambda m, v: m.concatenate([v[i], m.flip(v[i], axis)[along(slice(count, None))]], axis),
        lambda m, v: m.concatenate([v[i], v[j]], axis),
        lambda m, v: m.pad(v[i], widths(v[i]), mode),
        lambda m, v: m.tile(v[i], (count, 2)),
        lambda m, v: m.repeat(v[i], count, axis),
        lambda m, v: m.take(v[i], m.arange(v[i].shape[axis] - 1, -1, -count), axis),
        lambda m, v: v[i] + m.arange(v[i].shape[-1], dtype="int32"),
        lambda m, v: m.tril(v[i], count - 2),
        lambda m, v: m.cumsum(v[i], axis, "int32"),
        lambda m, v: m.sum(v[i], axis, "int32", keepdims=count > 1),
        lambda m, v: v[i] - m.max(v[i], axis, keepdims=True),
        lambda m, v: m.argmin(v[i], axis).astype("int32"),
        lambda m, v: m.resize(v[i], [v[i].shape[other] * 2 + 1], axes=[axis], **FLOOR),
        lambda m, v: m.gather_nd(v[i], m.argwhere(v[i] > 0)),
        lambda m, v: v[i][: m.argwhere(v[j] > 0).shape[0] // 3],
        *[lambda m, v: v[i] @ m.transpose(v[i], [*range(rank - 2), *range(rank)[:-3:-1]])] * 2,
    ]
    windows = [
        lambda m, v: m.conv(image(m, v[i]), weights, strides=count, pads=1),
        lambda m, v: m.max_pool(image(m, v[i]), 3, strides=count, pads=1),
    ]
    return rng.choice(any_rank + with_axes * bool(rank) + windows * (rank in (1, 2)))


def open_program(seed, steps=5):
    """`program(library, *inputs)`, the inputs' shapes with names for open lengths, and a function that draws inputs."""
    rng = random.Random(seed)
    first = [rng.choice(["a", "b", "c", "a", "b", 3, 16]) for _ in range(rng.randint(1, 3))]
    first[rng.randrange(len(first))] = "a"
    shapes = [first, [rng.choice([n, n, n, "d", 1]) for n in first]]

    def draw(rng, choices=LENGTHS):
        lengths = {name: rng.choice(choices) for name in "abc"}
        lengths["d"] = rng.choice([1, *(lengths.get(n, n) for n, m in zip(*shapes, strict=True) if m == "d")])
        return [noise([lengths.get(n, n) for n in shape], "int32", rng.randrange(99)) for shape in shapes]

    values, chosen = draw(rng, [5, 6, 7]), []
    while len(chosen) < steps:
        step = _step(rng, values)
        try:
            with np.errstate(all="ignore"):
                value = np.asarray(step(LIBRARY, values))
        except (ValueError, IndexError):
            continue
        if value.size < 1500 and value.ndim < 5:
            values.append(value)
            chosen.append(step)

    def program(library, *given):
        values = list(given)
        with np.errstate(all="ignore"):
            for step in chosen:
                values.append(step(library, values))
                if isinstance(values[-1].size, int) and values[-1].size > 2_000_000:
                    raise MemoryError
        # Every length is used, so a step that would fail is never dead code.
        return [*values[len(given) + steps // 2 :][::2], library.arange(1) + sum(x.size for x in values)]

    return program, shapes, draw
