"""Random contractions, reductions and poolings, in any layout and with operators fused around them."""

import random

import numpy as np

from support import noise
from tuner import ops

KINDS = ("matmul", "conv", "conv_3x3", "separable", "pool", "reduction")
LENGTHS = [1, 2, 3, 5, 7, 8, 16, 17, 24, 33, 48, 70]


def _dtype(rng):
    return rng.choice(["float32"] * 5 + ["float64", "int32", "uint64"])


def _window(rng):
    rank = rng.choice([1, 2, 2, 2, 3])
    kernel = [rng.choice([1, 1, 2, 3, 3, 5][: 7 - rank]) for _ in range(rank)]
    strides, dilations = ([rng.choice([1, 1, 1, 2, 3]) for _ in kernel] for _ in range(2))
    pads = [rng.randint(0, size) for size in kernel * 2] if rng.random() < 0.6 else [0] * 2 * rank
    lengths = [(size - 1) * d + rng.choice(LENGTHS[: 15 - 3 * rank]) for size, d in zip(kernel, dilations, strict=True)]
    return kernel, lengths, {"strides": strides, "dilations": dilations, "pads": pads}


def draw_matmul(rng):
    m, k, n = (rng.choice([*LENGTHS, 131]) for _ in range(3))
    left, right = rng.choice([([], []), ([], []), ([3], []), ([2, 3], [3]), ([2, 1], [1, 3])])
    return ops.matmul, [[*left, m, k], [*right, k, n]], _dtype(rng)


def draw_conv(rng):
    (kernel, lengths, options), group = _window(rng), rng.choice([1, 1, 1, 2, 3])
    depth, outputs = rng.choice(LENGTHS), rng.choice(LENGTHS)
    shapes = [[rng.randint(1, 2), depth * group, *lengths], [outputs * group, depth, *kernel]]
    return lambda x, w: ops.conv(x, w, group=group, **options), shapes, _dtype(rng)


def draw_conv_3x3(rng):
    depth, outputs = (rng.choice([8, 9, 16, 24, 37, 64, 80]) for _ in range(2))
    height, width = (rng.choice([3, 4, 7, 14, 17, 30]) for _ in range(2))
    pads = rng.choice([1, 1, 0, [rng.randint(0, 2) for _ in range(4)]])
    shapes = [[rng.randint(1, 2), depth, height, width], [outputs, depth, 3, 3]]
    return lambda x, w: ops.conv(x, w, pads=pads), shapes, rng.choice(["float32"] * 4 + ["float16"])


def draw_separable(rng):
    kernel, lengths, options = _window(rng)
    channels, outputs, ones = rng.choice(LENGTHS[5:]), rng.choice(LENGTHS), [1] * len(kernel)
    activation = rng.choice([ops.relu, ops.negative, lambda y: y * ops.sigmoid(y)])
    depthwise, pointwise = noise([channels, 1, *kernel], seed=1), noise([outputs, channels, *ones], seed=2)

    def block(x, w):
        y = ops.conv(ops.conv(x, w), depthwise, noise([channels]), group=channels, **options)
        return ops.conv(activation(y), pointwise)

    return block, [[rng.randint(1, 2), 3, *lengths], [channels, 3, *ones]], "float32"


def draw_pool(rng):
    (kernel, lengths, options), channels = _window(rng), rng.choice(LENGTHS)
    shape, ceil_mode = [rng.randint(1, 2), channels, *lengths], rng.random() < 0.3
    if rng.random() < 0.5:
        return lambda x, w: ops.conv(x, w, group=channels, **options), [shape, [channels, 1, *kernel]], _dtype(rng)
    pool, dtype = rng.choice([(ops.max_pool, "uint8"), (ops.max_pool, "float32"), (ops.average_pool, "float32")])
    return lambda x: pool(x, kernel, ceil_mode=ceil_mode, **options), [shape], dtype


def draw_reduction(rng):
    rank = rng.randint(1, 4)
    shape = [rng.choice(LENGTHS[: 14 - 2 * rank] + [1100, 9001] * (rank < 3 and not axis)) for axis in range(rank)]
    rng.shuffle(shape)
    axes = rng.sample(range(rank), rng.randint(1, rank))
    name = rng.choice(["sum", "sum", "mean", "max", "min", "argmax", "argmin", "softmax", "log_softmax", "layer_norm"])
    axis = axes[0] if name in ("argmax", "argmin", "layer_norm") else axes
    dtype = rng.choice(["float32", "float32", "float64"] + ["int8", "uint16", "int64"] * (len(name) < 7))
    return lambda x: getattr(ops, name)(x, axis=axis), [shape], dtype


def random_layer(draw, seed):
    """A program of one kernel, and its inputs."""
    rng = random.Random(seed := int(seed))
    layer, shapes, dtype = draw(rng)
    orders = [rng.choice([range(len(s)), range(len(s)), rng.sample(range(len(s)), len(s))]) for s in shapes]
    arrays = [
        noise([shape[a] for a in order], dtype, n) for n, (shape, order) in enumerate(zip(shapes, orders, strict=True))
    ]
    given, before, after, turn = rng.randint(1, len(arrays)), rng.random() < 0.3, rng.random() < 0.5, rng.random()

    first_trace = {}

    def program(*inputs):
        x, *others = (
            each.transpose(np.argsort(order).tolist())
            for each, order in zip([*inputs, *arrays[given:]], orders, strict=True)
        )
        y = layer(-x if before else x, *others)
        shape = first_trace.setdefault("shape", y.shape)  # a later trace may have open lengths
        y = (
            ops.maximum(y + noise(shape[-1:], y.dtype), noise(shape, y.dtype, 3))
            if after and y.dtype.kind == "f"
            else y
        )
        last = [0, *range(2, y.ndim), 1] if y.ndim > 2 else None
        return (
            y if turn < 0.4 else y.transpose(last if turn < 0.8 else random.Random(seed).sample(range(y.ndim), y.ndim))
        )

    return program, arrays[:given]
