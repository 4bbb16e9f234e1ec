"""A few programs of every schedule family, at sizes that no tile divides."""

import numpy as np

from support import check_open, lowered, noise
from tuner import ops
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Device, GroupLimits
from tuner.backends.runtime.runner import Runner
from tuner.measure.answers import check_for
from tuner.templates.registry import schedule_for

GPU = Device(
    *("opencl", "a GPU", "OpenCL C 1.2", 64, "1"),
    vector_bytes=16,
    cache_bytes=(48 << 10, 4 << 20, 4 << 20),
    groups=GroupLimits(1024, (1024, 1024), 48 << 10, lockstep=True),
)
_MEAN = np.array([104, 117, 123], np.float32)


def _camera(frame):
    small = ops.resize(frame, (14, 22), axes=(0, 1), mode="linear")
    return ops.transpose(ops.cast(ops.pad(small[..., ::-1], ((2, 3), (0, 0), (0, 0))), "float32") - _MEAN, (2, 0, 1))


def _resize(sizes, axes, mode, **options):
    return lambda x: ops.resize(x, sizes, axes=axes, mode=mode, **options)


def _layer(x):
    y = ops.conv(x.transpose(0, 3, 1, 2), noise((20, 9, 3, 3)), noise((20,)), pads=1)
    return ops.relu(y).transpose(0, 2, 3, 1)


def _quantised_layer(x):
    y = ops.conv(ops.dequantize(x, 0.1, 77), ops.dequantize(noise((10, 6, 3, 3), "int8"), 0.01), pads=1)
    return ops.quantize(y, 0.5, 128)


def _narrow_layer(x):
    return x @ ops.dequantize(noise((40, 21), "int8") >> 4, noise((3, 21)), axis=0, block_size=16)


def _pool(x):
    return ops.max_pool(x.transpose(0, 3, 1, 2), 3, strides=2, pads=1).transpose(0, 2, 3, 1)


_PICKS = np.array([[3, -1, 0], [7, 7, 2]])

FAMILIES = {
    "where": (ops.where, [noise((5, 1, 67), "bool"), noise((5, 3, 67)), noise((3, 1))]),
    "halves": (lambda x: ops.cast(ops.cast(x, "float16") * 2, "int16"), [noise((301,)) * 99]),
    "functions": (lambda x: ops.tanh(x) + ops.exp(x), [noise((7, 45))]),
    "pad": (lambda x: ops.pad(x[:, ::-2], ((1, 2), (3, 17)), "reflect"), [noise((6, 70), "uint8")]),
    "take": (lambda x, picks: ops.take(x, picks, 0), [noise((9, 37), "int16"), _PICKS]),
    "transpose": (lambda x: ops.transpose(x, (0, 2, 1)), [noise((2, 37, 41))]),
    "planes": (_resize((29, 43), (1, 2), "linear"), [noise((2, 17, 23))]),
    "pixels": (_resize((19, 37), (0, 1), "cubic"), [noise((31, 45, 3), "uint8")]),
    "thumbnail": (_resize((9, 11), (0, 1), "linear", antialias=True), [noise((41, 53, 4), "uint8")]),
    "nearest": (_resize((26, 66), (1, 2), "nearest"), [noise((3, 13, 33), "int16")]),
    "camera": (_camera, [noise((33, 47, 3), "uint8")]),
    "argwhere": (ops.argwhere, [noise((23, 59), "bool")]),
    "nonzero": (lambda x: ops.nonzero(x > 0.8), [noise((3, 7, 71))]),
    "cumsum": (lambda x: ops.cumsum(x, 1), [noise((11, 53), "int32")]),
    "cumsum down": (lambda x: ops.cumsum(x, 0), [noise((11, 53))]),
    "matmul": (lambda a, b: ops.relu(a @ b), [noise((2, 19, 37)), noise((37, 41), seed=1)]),
    "linear": (lambda a: a @ noise((21, 35), "int32") + 1, [noise((13, 21), "int32")]),
    "conv": (lambda x, w: ops.conv(x, w, pads=1, strides=(1, 2), group=2), [noise((1, 6, 7, 9)), noise((10, 3, 3, 2))]),
    "layer": (_layer, [noise((1, 6, 7, 9))]),
    "depthwise": (lambda x, w: ops.conv(x, w, pads=1, group=3), [noise((1, 3, 9, 21)), noise((3, 1, 3, 3))]),
    "max_pool": (_pool, [noise((1, 9, 8, 19), "uint8")]),
    "sum": (lambda x: x.sum(1), [noise((3, 1301))]),
    "mean": (lambda x: x.mean(0), [noise((71, 37))]),
    "argmax": (lambda x: x.argmax(1), [noise((5, 301), "int8")]),
    "softmax": (ops.softmax, [noise((5, 203))]),
    "layer_norm": (lambda x: ops.layer_norm(x.T, noise((23,))).T, [noise((23, 19))]),
    "rms_norm": (
        lambda x, r: (y := x + r) / ops.sqrt((y * y).mean(-1, keepdims=True) + 1e-6),
        [noise((5, 203)), noise((203,))],
    ),
    "short rows": (lambda x: x / ops.sqrt((x * x).sum(-1, keepdims=True)), [noise((37, 3))]),
    "two results": (lambda x: (y := x.T * 3, (y > 0).astype("uint8")), [noise((37, 41))]),
    "half matmul": (lambda a: a @ noise((21, 35), "float16"), [noise((13, 21), "float16")]),
    "quantised layer": (_quantised_layer, [noise((1, 6, 7, 9), "uint8")]),
    "4-bit weights": (_narrow_layer, [noise((3, 40))]),
    "prod": (lambda x: x.prod(1), [noise((3, 301)) / 8 + 1]),
    "argsort": (ops.argsort, [noise((3, 301)).round(1)]),
    "top_k": (lambda x: ops.top_k(x, 5)[1], [noise((3, 301), "int8")]),
    "searchsorted": (ops.searchsorted, [np.sort(noise((41,))), noise((3, 21), seed=1)]),
    "attention": (
        lambda q, k, v, mask: ops.softmax(q @ k.transpose(0, 2, 1) * 0.5 + mask) @ v,
        [noise((2, 37, 12)), noise((2, 45, 12), seed=1), noise((2, 45, 20), seed=2), noise((37, 45), seed=3)],
    ),
    "grid_sample": (ops.grid_sample, [noise((1, 19, 7, 9)), noise((1, 5, 11, 2), seed=1)]),
    "warp": (lambda x: ops.warp_affine(x, [[0.9, 0.2, 1], [-0.2, 0.9, 3]], (37, 19)), [noise((23, 61, 3), "uint8")]),
    "roi_align": (
        lambda x, r: ops.roi_align(x, r, [0, 0], 3, 7),
        [noise((1, 19, 9, 8)), noise((2, 4)) + np.float32([2, 2, 7, 7])],
    ),
    "scatter": (ops.scatter_nd, [noise((9, 37)), _PICKS.reshape(6, 1), noise((6, 37), seed=1)]),
}


def _attend(q, k, v, mask):
    return ops.softmax(q @ k.transpose(0, 2, 1) + mask) @ v


_CAUSAL = np.triu(np.full((9, 37), -np.inf, "float32"), 20)
_SPLIT = {"parts": 3, "local_tile": 8, "prefetch": True}

# What only work-groups have: a program, its inputs, and the knobs that every sampled config is fitted to.
GROUP_SCHEDULES = {
    "split": (lambda a, b: ops.relu(a @ b), [noise((19, 44)), noise((44, 24), seed=1)], _SPLIT),
    "split in place": (*FAMILIES["conv"], {"parts": 3, "local_tile": 0}),
    "transposed slabs": (lambda a, b: a.T @ b.T, [noise((28, 16)), noise((12, 28), seed=1)], _SPLIT),
    "slabs across taps": (_layer, [noise((2, 3, 4, 9))], _SPLIT),
    "skipped taps": (
        lambda x: ops.conv(x, noise((8, 6, 3, 3)), dilations=4, pads=4),
        [noise((1, 6, 5, 6))],
        {"local_tile": 4, "parts": 2},
    ),
    "matrix_vector": (lambda a: a @ noise((76, 21)) + 1, [noise((3, 76))], {"algorithm": "matrix_vector"}),
    "vector along the depth": (
        lambda a, b: a @ b.T,
        [noise((2, 1, 68), "int32"), noise((13, 68), "int32", 1)],
        {"algorithm": "matrix_vector"},
    ),
    "winograd_2": (
        lambda x: ops.conv(x.transpose(0, 3, 1, 2), noise((12, 8, 3, 3)), pads=1).transpose(0, 2, 3, 1),
        [noise((1, 5, 6, 8))],
        {"algorithm": "winograd_2"},
    ),
    "quads": (*FAMILIES["quantised layer"], _SPLIT | {"algorithm": "dot_quads"}),
    "blocks": (*FAMILIES["4-bit weights"], {"algorithm": "matrix_vector"}),
    "winograd_4": (_layer, [noise((1, 5, 3, 9))], {"algorithm": "winograd_4"}),
    "attention_groups": (
        _attend,
        [noise((2, 9, 8)), noise((2, 37, 8), seed=1), noise((2, 37, 12), seed=2), _CAUSAL],
        {"algorithm": "attention_groups"},
    ),
    "kept softmax": (ops.softmax, [noise((5, 203))], {"along": True, "team": 32, "keep": True}),
    "teams across": (lambda x: x.argmax(0), [noise((71, 20), "int8")], {"along": False, "team": 16}),
    "rolling_rows": (
        lambda x: ops.resize(x, (29, 44), axes=(1, 2), mode="cubic")[:, ::-1],
        [noise((2, 11, 23))],
        {"algorithm": "rolling_rows"},
    ),
}


def check_group_schedule(name, backend, seeds):
    """Seed 0 leaves the other knobs at their defaults."""
    program, given, wanted = GROUP_SCHEDULES[name]
    workload, inputs = _workload(program, given)
    schedule = schedule_for(workload, backend.device)
    own = schedule.algorithms[wanted.get("algorithm", next(iter(schedule.algorithms)))]
    drawn = (schedule.space.fit((own.space.sample(n) if n else {}) | {"algorithm": own.name} | wanted) for n in seeds)
    configs = [config for config in drawn if config.items() >= wanted.items()]
    assert configs, f"no config of {name} has {wanted}"
    for config in configs:
        runner = Runner(backend, schedule.plan(config), trial=True)
        assert check_for(own, inputs).fault(runner) == "", (name, config)


def workload_of(name):
    """The workload of a program that is one kernel, and its inputs."""
    return _workload(*FAMILIES[name])


def _workload(program, inputs):
    (step,) = (traced := lowered(program, inputs)).steps
    values = {**dict(enumerate(inputs)), **traced.constants}
    return step.workload.at(Lengths()), [values[number] for number in step.reads]


def check_sampled(name, backend, seeds):
    """Seed 0 is the default config."""
    workload, inputs = workload_of(name)
    for seed in seeds:
        if seed % 3 == 2:
            check_open(*FAMILIES[name], "", seed, backend=backend)
            continue
        schedule = schedule_for(workload, backend.device)
        config = schedule.space.sample(seed) if seed else schedule.space.default
        configured = schedule.configured(config)
        runner = Runner(backend, configured.plan(), trial=True)
        assert check_for(configured.algorithm, inputs).fault(runner) == "", (name, config)
