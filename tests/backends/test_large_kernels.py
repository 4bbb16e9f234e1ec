"""Kernels for work-groups count in 32 bits where they can. No config may overflow those, or a thread's stack."""

import itertools
import math
import operator

import numpy as np
import pytest

import tuner
from families import GPU
from support import lowered, schedule_of
from tuner import Spec, ops
from tuner.backends.ir import grammar as ir
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.templates.registry import schedule_for

MONOTONIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "min": min,
    "max": max,
}


class Ranges:
    """Bounds each integer of a kernel that does not depend on data, and lists those that may not fit their type."""

    def __init__(self, kernel):
        self.known, self.overflows = {}, []
        for var, extent, _ in kernel.grid:
            self.known[var.name] = 0, self.of(extent)[1] - 1
            self.check(var, self.known[var.name])
        self.block(kernel.body)

    def block(self, block):
        for stmt in block:
            match stmt:
                case ir.Let(var, value, mutable):
                    bounds = self.of(value)
                    self.known[var.name] = None if mutable else bounds
                case ir.Assign(_, value):
                    self.of(value)
                case ir.Store(_, index, value):
                    self.of(index), self.of(value)
                case ir.For(var, start, stop, step, _, body):
                    first, last = self.of(start), self.of(stop)
                    self.known[var.name] = first and last and (first[0], last[1] - 1)
                    self.check(var, last and (0, last[1] - 1 + step))
                    self.block(body)
                case ir.If(condition, then, otherwise):
                    self.of(condition)
                    self.block(then + otherwise)

    def check(self, expr, bounds):
        if bounds and expr.type.scalar == ir.I32 and not -(2**31) <= bounds[0] <= bounds[1] < 2**31:
            self.overflows += [(expr, bounds)] * (bounds[0] <= bounds[1])
        return bounds

    def of(self, expr):
        match expr:
            case int():
                return expr, expr
            case ir.Const(of, value) if of.kind == "i":
                return self.check(expr, (int(np.min(value)), int(np.max(value))))
            case ir.Var(_, name):
                return self.known[name]
            case ir.Load(_, _, index):
                self.of(index)
            case ir.Op() | ir.Shuffle():
                args = [self.of(arg) for arg in expr.args][getattr(expr, "name", "") == "select" :]
                if all(args) and expr.type.kind == "i":
                    return self.check(expr, self.combined(getattr(expr, "name", "select"), args))
        return None

    def combined(self, name, args):
        if name == "rem":
            return 0, min(args[0][1], args[1][1] - 1)
        if name in MONOTONIC:
            ends = list(itertools.starmap(MONOTONIC[name], itertools.product(*args)))
        else:
            ends = [end for arg in args for end in arg] if name in ("select", "convert") else []
        return (min(ends), max(ends)) if ends else None


def floats(*shape):
    return Spec(shape, "float32")


LARGE = {
    "mean": (lambda x: x.mean((0, 1)), floats(2050, 4100, 2)),
    "sum": (ops.sum, floats(2**30 - 1)),
    "column max": (lambda x: x.max(0), floats(2**24 + 1, 63)),
    "softmax": (ops.softmax, floats(3, 2**28 + 1)),
    "sum of a broadcast": (lambda x: (x[:, None] * x).sum(), floats(50_000)),
    "argmax of a broadcast": (lambda x: (x[:, None] * x).argmax(), floats(50_000)),
    "slice of a broadcast": (lambda x: (x[:, None] * x).reshape(-1)[::1_000_003], floats(50_000)),
    "product of a broadcast": (
        lambda x: (x[:, None] + x).reshape(2, -1) @ (x[:, None] * x).reshape(-1, 2),
        floats(70_000),
    ),
    "matmul": (ops.matmul, floats(32_001, 32_003), floats(32_003, 32_005)),
    "conv": (lambda x, w: ops.conv(x, w, pads=1), floats(1, 63, 4001, 4003), floats(63, 63, 3, 3)),
    "far strides": (lambda x, w: ops.conv(x, w, pads=2**27, strides=2**27), floats(1, 3, 9), floats(5, 3, 3)),
    "far windows": (lambda x, w: ops.conv(x, w, pads=2**27, strides=2**27, group=3), floats(1, 3, 9), floats(3, 1, 3)),
    "max_pool": (lambda x: ops.max_pool(x, 3, strides=2, pads=1), floats(1, 63, 4001, 4003)),
    "transpose": (ops.transpose, floats(32_001, 32_003)),
    "reflect": (lambda x: ops.pad(x, 5, "reflect"), floats(2**30 - 11)),
    "cumsum": (lambda x: ops.cumsum(x, 1), floats(3, 2**28 + 1)),
    "cumsum down": (lambda x: ops.cumsum(x, 0), floats(32_001, 32_003)),
    "argwhere": (ops.argwhere, Spec((2**30 - 1,), "bool")),
    "resize": (lambda x: ops.resize(x, (30_001, 30_003), mode="linear"), floats(20_001, 20_003)),
    "scatter": (ops.scatter_nd, floats(32_001, 32_003), Spec((30_001, 1), "int64"), floats(30_001, 32_003)),
}


@pytest.mark.parametrize("name", LARGE)
def test_no_config_overflows_an_index(name):
    program, *inputs = LARGE[name]
    for step in lowered(program, inputs).steps:
        schedule = schedule_for(step.workload.at(Lengths()), GPU)
        space = schedule.space
        for config in (space.default, space.fit({"parts": 1024}), *map(space.sample, range(8))):
            plan = schedule.plan(config)
            for launch in plan.launches:
                assert Ranges(launch.kernel).overflows == [], config


@pytest.mark.slow
def test_a_long_mean_in_many_parts(opencl):
    x = np.ones((2050, 4100, 2), "float32")

    def mean(x):
        return ops.mean(x, (0, 1))

    (kernel,) = tuner.compile(mean, x, target=opencl).kernels
    compiled = tuner.compile(mean, x, target=opencl, configs=[kernel.config | {"parts": 1024}])
    assert compiled(x).tolist() == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "shapes"),
    [(lambda x: ops.cumsum(x, 1), [(256, 2, 16384)]), (ops.matmul, [(512, 8), (8, 2048)])],
    ids=["cumsum", "matmul"],
)
def test_the_largest_config_fits_a_threads_stack(opencl, program, shapes):
    inputs = [np.ones(shape) for shape in shapes]
    schedule = schedule_of(program, *inputs, target=opencl)
    largest = {name: max(values) for name, values in schedule.space.knobs.items()}
    config = schedule.space.fit(largest | {"lanes": 8, "exchanged": False})
    (kernel,) = schedule.plan(config).kernels
    each = sum(length * buffer.type.itemsize for buffer, length in kernel.scratch if buffer.space == "scratch")
    assert each * math.prod(axis.group for axis in kernel.grid) <= schedule.device.groups.private_bytes
    result = tuner.compile(program, *inputs, target=opencl, configs=[config])(*inputs)
    assert np.array_equal(result, np.cumsum(*inputs, 1) if len(inputs) == 1 else np.matmul(*inputs))
