"""Random programs of one kernel, each drawn from a seed, with their inputs."""

from functools import partial
from typing import get_args

import numpy as np
from quantised import integer_layer, weight_only_layer

import layers
from support import DTYPES, any_bits, noise
from tuner import ops
from tuner.templates.resize.meaning.options import Coordinates, Library, Mode, NearestMode

INTERPOLATED = ["float32", "uint8"] * 3 + ["float16", "float64", "int8", "int16", "uint16", "int32"]
SHORT = [1, 1, 2, 3, 3, 4, 5, 7, 8, 13]
LONG = [*SHORT, 16, 17, 31, 32, 37, 64, 67, 96, 101, 128, 211, 331]


def one_of(rng, choices):
    return choices[rng.integers(len(choices))]


def draw_shape(rng, least_rank=1, most=60_000):
    while True:
        shape = tuple(one_of(rng, LONG if rng.random() < 0.6 else SHORT) for _ in range(rng.integers(least_rank, 6)))
        if np.prod(shape) <= most:
            return shape


def draw_resize(seed):
    rng = np.random.default_rng(seed)
    shape = draw_shape(rng)
    axes = rng.permutation(len(shape))[: one_of(rng, [1, 2, 2, 2, 3])].tolist()
    if rng.random() < 0.3:
        shape, axes = (one_of(rng, LONG), one_of(rng, LONG), one_of(rng, [1, 2, 3, 3, 4])), [0, 1]
    sizes = [one_of(rng, [*LONG, *[shape[a] * 2, shape[a] * 3 // 2, shape[a] // 2 + 1] * 4]) for a in axes]
    lengths = [shape[a] for a in axes]
    if sizes == lengths or np.prod(shape) * np.prod(sizes) / np.prod(lengths) > 300_000:
        return draw_resize(rng.integers(2**32))
    mode = one_of(rng, [*get_args(Mode), "linear", "cubic"])
    options = {"axes": axes, "mode": mode}
    if rng.random() < 0.4:
        options["like"] = one_of(rng, get_args(Library))
    elif mode != "area":
        options |= {
            "coordinate_transformation_mode": one_of(rng, get_args(Coordinates)),
            "nearest_mode": one_of(rng, get_args(NearestMode)),
            "exclude_outside": bool(rng.integers(2)),
            "antialias": bool(rng.integers(2)),
        }
    if options.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        options |= {"roi": rng.uniform(-0.2, 1.2, 2 * len(axes)).round(2).tolist(), "extrapolation_value": 7}
    x = any_bits(shape, one_of(rng, DTYPES), seed) if mode == "nearest" else noise(shape, one_of(rng, INTERPOLATED))
    if x.dtype.kind == "f" and rng.random() < 0.3:
        x.flat[rng.integers(x.size, size=2)] = [np.nan, np.inf]

    order, form = rng.permutation(len(shape)).tolist(), rng.integers(8)

    def program(x):
        y = ops.resize(x[..., ::-1] if form == 0 else x, sizes, **options)
        return ops.transpose(ops.cast(y, "float32"), order) if form == 1 else y

    return program, [x]


def draw_where(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = draw_shape(rng, least_rank=0), one_of(rng, DTYPES)

    def operand(dtype):
        own = tuple(1 if rng.random() < 0.25 else n for n in shape)
        return any_bits(own[rng.integers(len(shape) + 1) :] if rng.random() < 0.3 else own, dtype, rng.integers(99))

    condition = operand("bool")
    if rng.random() < 0.3:
        condition = np.asarray(np.where(condition, any_bits(condition.shape, one_of(rng, DTYPES)), False))
    flips = rng.random() < 0.2
    return (lambda c, x, y: ops.where(c, x, y).T if flips else ops.where(c, x, y)), [
        condition,
        operand(dtype),
        operand(dtype),
    ]


def draw_positions(seed):
    rng = np.random.default_rng(seed)
    shape = draw_shape(rng, least_rank=0)
    mask = np.where(rng.random(shape) < one_of(rng, [0, 0.02, 0.5, 1]), any_bits(shape, one_of(rng, DTYPES)), False)
    return one_of(rng, [ops.argwhere, ops.nonzero]), [mask]


def draw_move(seed):
    """One operator of the injective and the serial families."""
    rng = np.random.default_rng(seed)
    x = noise(draw_shape(rng, most=20_000), one_of(rng, DTYPES), seed)
    axis, order = int(rng.integers(x.ndim)), rng.permutation(x.ndim).tolist()
    picks = rng.integers(-x.shape[0], x.shape[0], (one_of(rng, LONG[:16]), 1))
    widths, step = [(1, 2) if each != axis else (0, 19) for each in range(x.ndim)], one_of(rng, [-3, -1, 2, 5])
    mode, name = one_of(rng, ["constant", "edge", "reflect", "wrap"]), one_of(rng, ["add", "minimum", "less", "fmod"])
    dtype, function = one_of(rng, DTYPES), one_of(rng, [ops.exp, ops.tanh, ops.sqrt, ops.abs])
    programs = [
        *[lambda x: ops.transpose(x, order)] * 2,
        lambda x: ops.cast(x[..., ::step], dtype),
        lambda x: ops.pad(x, widths, mode),
        lambda x: ops.concatenate([x, ops.flip(x, axis)], axis),
        lambda x: ops.take(x, picks, 0),
        lambda x: (ops.cumsum if seed % 2 else ops.cumprod)(x, axis),
        lambda x: ops.scatter_nd(x, picks, noise((len(picks), *x.shape[1:]), x.dtype)),
        lambda x: getattr(ops, name)(x, noise(x.shape[axis:], x.dtype)),
        function,
    ]
    return one_of(rng, programs), [x]


def with_ties(rng, shape, dtype, seed):
    """Few distinct values, or any bits, or a ramp, on which a heap does its most work."""
    ramp = np.arange(np.prod(shape)).reshape(shape) % 2000
    few = any_bits([5], dtype, seed)[rng.integers(0, 5, shape)]
    return one_of(rng, [few, any_bits(shape, dtype, seed), noise(shape, dtype, seed), ramp.astype(dtype)])


def draw_order(seed):
    rng = np.random.default_rng(seed)
    shape, dtype = one_of(rng, [draw_shape(rng, most=9000), (one_of(rng, SHORT), 1500)]), one_of(rng, DTYPES)
    x, axis, flag = with_ties(rng, shape, dtype, seed), int(rng.integers(-len(shape), 0)), bool(rng.integers(2))
    k, side = int(rng.integers(1, one_of(rng, [min(5, shape[axis]), shape[axis]]) + 1)), one_of(rng, ["left", "right"])
    boxes, scores = noise((2, shape[-1], 4), seed=seed).round(1), noise((2, 3, shape[-1]), seed=seed).round(1)
    threshold = one_of(rng, [None, 0.3])
    return one_of(
        rng,
        [
            *[(lambda x: ops.argsort(x, axis, descending=flag), [x])] * 2,
            *[(lambda x: ops.top_k(x, k, axis, flag)[1], [x])] * 2,
            (lambda a, v: ops.searchsorted(a, v, side), [np.sort(with_ties(rng, [k], dtype, seed)), x]),
            (lambda b, s: ops.non_max_suppression(b, s, k, 0.25, threshold, flag), [boxes, scores]),
        ],
    )


def draw_sampling(seed):
    rng = np.random.default_rng(seed)
    rank, mode = one_of(rng, [1, 2, 2, 2, 3]), one_of(rng, ["nearest", "linear", "linear", "cubic"])
    batch, channels, dtype = one_of(rng, [1, 2]), one_of(rng, [1, 2, 3, 4, 5, 16, 19, 40]), one_of(rng, INTERPOLATED)
    lengths, results = ([one_of(rng, SHORT + [17, 37] * 3 * (rank < 3)) for _ in range(rank)] for _ in range(2))
    x, flag = noise((batch, channels, *lengths), dtype, seed), bool(rng.integers(2))
    grid = noise((batch, *results, rank), seed=seed) * one_of(rng, [0.7, 1.1, 4])
    grid.flat[rng.integers(0, grid.size, 2)] = one_of(rng, [np.nan, np.inf, -1e30, 0])
    padding, order = (
        one_of(rng, ["zeros", "border", "reflection"]),
        one_of(rng, [None, (0, *range(2, 2 + rank), 1), range(2 + rank)]),
    )
    photo = noise((one_of(rng, [5, 40]), one_of(rng, [3, 33, 70]), one_of(rng, [1, 2, 3, 3, 4, 9])), dtype, seed)
    matrix, size = (
        np.eye(3) + noise((3, 3), seed=seed) * [[0.4, 0.4, 9]] * [[1], [1], [0.002]],
        (one_of(rng, [7, 50, 64]), 21),
    )
    border = one_of(rng, ["constant", "constant", "replicate", "reflect", "reflect_101", "wrap"])
    maps, rois = noise((2, channels, 13, one_of(rng, [1, 17])), seed=seed), noise((5, 4), seed=seed) * 12 + [5, 5, 9, 9]
    pooling = {"sampling_ratio": one_of(rng, [0, 1, 2]), "mode": one_of(rng, ["avg", "max"])}
    return one_of(
        rng,
        [
            *[(lambda x, g: ops.transpose(ops.grid_sample(x, g, mode, padding, flag), order), [x, grid])] * 2,
            (lambda x: ops.warp_affine(x, matrix[:2], size, mode, border, 7), [photo]),
            (lambda x, m: ops.warp_perspective(x, m, size, mode, border, 7, True), [photo, matrix]),
            (lambda x, r: ops.roi_align(x, r, [0, 1, 1, -1, 0], results[0] % 9 + 1, 5, **pooling), [maps, rois]),
        ],
    )


def draw_everyday_resize(seed):
    """A photo that shrinks by a whole number, or many small planes."""
    rng = np.random.default_rng(seed)
    options = {"mode": one_of(rng, ["nearest", "linear", "linear", "cubic", "area"])}
    options |= {"like": one_of(rng, [None, None, "opencv", "torch"])}
    if rng.random() < 0.5:
        ratios = one_of(rng, [(2, 2), (2, 2), (4, 4), (3, 3), (1, 2), (3, 4)])
        lengths = [
            n * ratio + one_of(rng, [0, 0, 0, 1]) for n, ratio in zip((9, one_of(rng, [64, 75])), ratios, strict=True)
        ]
        shape, dtype = (*lengths, one_of(rng, [1, 2, 3, 3, 4])), one_of(rng, ["uint8", "float32"])
        options |= {"axes": (0, 1), "scales": [1 / ratio for ratio in ratios]}
    else:
        lengths, sizes = ([one_of(rng, [2, 5, 7, 13, 14, 20, 37, 80]) for _ in range(2)] for _ in range(2))
        shape, dtype = (one_of(rng, [1, 2]), one_of(rng, [9, 20]), *lengths), "float32"
        options |= {"axes": (2, 3), "sizes": sizes}
    x, is_scaled = noise(shape, dtype, seed), rng.random() < 0.3
    if dtype == "float32":
        x.flat[rng.integers(0, x.size, 3)] = one_of(rng, [0, np.nan, np.inf])
    return lambda x: ops.resize(x, **options).astype("float32") * 2 if is_scaled else ops.resize(x, **options), [x]


def draw_attention(seed):
    rng = np.random.default_rng(seed)
    batch, dtype = one_of(rng, [(), (3,), (2, 2)]), one_of(rng, ["float32"] * 4 + ["float16", "float64"])
    rows, length = one_of(rng, [8, 9, 17, 49, 70, 150]), one_of(rng, [2, 3, 16, 21, 97, 200])
    depth, width = one_of(rng, [1, 5, 16, 24, 64]), one_of(rng, [2, 7, 16, 40, 144, 512])
    shapes = (*batch, rows, depth), (*batch, length, depth), (*batch, length, width)
    q, k, v = (noise(shape, dtype, seed + n) * 3 for n, shape in enumerate(shapes))
    mask_shape = one_of(rng, [(rows, length), (*batch, 1, length), (*batch, rows, length), (rows, 1)])
    keeps, hidden = rng.random(mask_shape) < one_of(rng, [0.02, 0.7]), one_of(rng, [-np.inf, np.finfo(dtype).min, -1e4])
    bias = np.where(keeps, noise(mask_shape, dtype), hidden).astype(dtype)
    spoilt = one_of(rng, [q, k, v, bias])
    spoilt.flat[rng.integers(spoilt.size)] = one_of(rng, [0, 0, 0, np.nan, np.inf, -np.inf, 1e4])
    adjust = one_of(
        rng,
        [
            lambda s, *_: s,
            lambda s, bias, _: s / 3 + bias,
            lambda s, bias, _: bias - 2 * ops.tanh(s),
            lambda s, _, keeps: ops.where(keeps, s * 0.3, hidden),
            lambda s, *_: ops.where(ops.arange(s.shape[-1]) > ops.arange(s.shape[-2])[:, None], hidden, s),
        ],
    )
    # Each operand, and the result, may be stored transposed.
    is_guarded, *swaps = (bool(each) for each in rng.random(6) < 0.3)

    def swapped(x, is_swapped=True):
        return x.transpose(*range(x.ndim - 2), x.ndim - 1, x.ndim - 2) if is_swapped else x

    def program(*given):
        q, k, v, bias = map(swapped, given[:4], swaps)
        weights = ops.softmax(adjust(q @ swapped(k), bias, given[4]), -1)
        return swapped((ops.where(ops.isnan(weights), 0, weights) if is_guarded else weights) @ v, swaps[4])

    return program, [*map(np.ascontiguousarray, map(swapped, (q, k, v, bias), swaps)), keeps]


DRAWS = {
    "attention": draw_attention,
    "order": draw_order,
    "sampling": draw_sampling,
    "resize": draw_resize,
    "everyday_resize": draw_everyday_resize,
    "where": draw_where,
    "positions": draw_positions,
    "move": draw_move,
    **{name: partial(layers.random_layer, getattr(layers, f"draw_{name}")) for name in layers.KINDS},
    "integer": lambda seed: integer_layer(seed)[:2],
    "weight_only": lambda seed: weight_only_layer(seed)[:2],
}
