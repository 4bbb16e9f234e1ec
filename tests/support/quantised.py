"""Random quantised layers, each with its exact result."""

import random

import numpy as np

from layers import LENGTHS, draw_conv, draw_conv_3x3, draw_matmul
from support import noise
from tuner import ops
from tuner.frontends.onnx.codes import centred

BYTES = ("uint8", "int8")


def _depthwise(rng):
    channels, size, stride = rng.choice(LENGTHS), rng.choice([3, 5]), rng.randint(1, 2)
    shapes = [[1, channels, rng.choice(LENGTHS[2:9]), rng.choice(LENGTHS[2:9])], [channels, 1, size, size]]
    return lambda x, w: ops.conv(x, w, group=channels, pads=size // 2, strides=stride), shapes, None


def _codes(rng, shape, dtype, seed):
    """Half of the time, only the extremes, whose sums would saturate 16 bits."""
    codes, limits = noise(shape, dtype, seed), np.iinfo(dtype)
    return np.where(codes % 8, limits.max, limits.min).astype(dtype) if rng.random() < 0.5 else codes


def integer_layer(seed):
    """A program whose result is int32, its inputs, and a function that gives that result."""
    rng = random.Random(seed := int(seed))
    draw = rng.choice([draw_matmul, draw_matmul, draw_conv, draw_conv, draw_conv_3x3, _depthwise])
    layer, shapes, _ = draw(rng)
    x, w = (_codes(rng, shape, rng.choice(BYTES), n) for n, shape in enumerate(shapes))
    if w.dtype == np.int8 and rng.random() < 0.7:  # trained weights are seldom large
        w = np.where(noise(w.shape, seed=2) < rng.choice([0.9, 0.9, 1]), w >> 1, w)
    outputs = w.shape[-1:] if draw is draw_matmul else (len(w), *[1] * (w.ndim - 1))
    x_zero = rng.choice([np.zeros((), x.dtype), noise((), x.dtype, seed)])
    usual = np.array(128 * (w.dtype == np.uint8), w.dtype)
    w_zero = rng.choice([usual, usual, usual, np.zeros((), w.dtype), noise(outputs, w.dtype, seed)])
    is_last, given = rng.random() < 0.5 and draw is not draw_matmul, rng.choice([1, 1, 1, 2, 3])
    arrays = [np.moveaxis(x, 1, -1).copy() if is_last else x, x_zero, w]

    def program(*inputs):
        a, a_zero, b = (inputs[0].graph.tensor(each) for each in (*inputs, *arrays[given:]))
        a = a.transpose(0, -1, *range(1, a.ndim - 1)) if is_last else a
        if not (x_zero.any() or w_zero.any()):
            y = layer(a.astype("int32"), b.astype("int32"))
        else:
            y = layer(*(a.graph.apply("centre", centred, *pair) for pair in ((a, a_zero), (b, a.graph.tensor(w_zero)))))
        return y.transpose(0, *range(2, y.ndim), 1) if is_last else y

    def exact():
        y = layer(x.astype("float64") - x_zero, w.astype("float64") - w_zero).astype("int32")
        return np.moveaxis(y, 1, -1) if is_last else y

    return program, arrays[:given], exact


def weight_only_layer(seed):
    """As `integer_layer`, for floats and block-quantised weights."""
    rng = random.Random(seed := int(seed))
    rows, depth, columns = rng.choice([1, 1, 2, 3, 5, 9, 33]), rng.choice([16, 40, 64, 131]), rng.choice(LENGTHS[1:])
    bits, block, dtype = rng.choice([2, 4, 4, 8]), rng.choice([16, 32, 64]), rng.choice(BYTES)
    codes, shape = noise([depth, columns], dtype, seed) >> (8 - bits), [-(-depth // block), columns]
    scales = noise(shape, seed=1)
    zeros = rng.choice([np.zeros(shape, dtype), noise(shape, dtype, 2) >> (8 - bits)])
    x, is_transposed = noise([*rng.choice([[], [2]]), rows, depth], seed=3), rng.random() < 0.2

    def program(x):
        y = x @ ops.dequantize(codes, scales, zeros, axis=0, block_size=block)
        return y.T if is_transposed else y

    def exact():
        scale, zero = (each.astype("float64").repeat(block, 0)[:depth] for each in (scales, zeros))
        y = x @ ((codes - zero) * scale)
        return y.T if is_transposed else y

    return program, [x], exact
