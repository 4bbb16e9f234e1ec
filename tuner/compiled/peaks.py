"""Measures the most arithmetic and memory traffic that a device does in a second."""

from functools import cache, reduce
from operator import add
from typing import NamedTuple

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import mad
from tuner.backends.ir.grammar import F32, I32, I64, Buffer
from tuner.backends.runtime.device import Backend
from tuner.backends.runtime.plan import Launch, Plan, Slot
from tuner.backends.runtime.runner import Runner
from tuner.templates.operators.workload import Input, Node, Workload
from tuner.templates.reduction.meaning import Reduce
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.grid import Grid

_CHAINS = 12
"""Independent sums, enough to hide the latency of a multiply-add."""
_ROW = 1 << 12


class Peaks(NamedTuple):
    multiply_adds: float  # in float32
    bytes: float  # read from memory, not from a cache


@cache
def peaks_of(backend: Backend) -> Peaks:
    return Peaks(_arithmetic(backend), _bandwidth(backend))


def _least_seconds(backend: Backend, plan: Plan) -> float:
    inputs, outputs = ([np.ones(slot.shape, slot.dtype) for slot in own] for own in (plan.inputs, plan.outputs))
    timer = Runner(backend, plan).timer(inputs, [outputs])
    return max(min(timer(1) for _ in range(12)), 1e-9)


def _arithmetic(backend: Backend) -> float:
    device = backend.device
    lanes, each = (device.vector_bytes // 4, 64) if device.is_host else (1, 8192)
    items, steps, values = each * device.threads, 4096, Buffer("y", F32)
    group = (min(32, device.groups.items), 1) if device.groups else None
    k = Builder("peak", I32 if group else I64)
    with Grid(1, items, 8 * device.threads, group).items(k) as (_, item):
        factor = k.let(k.load(values, item * lanes, lanes))
        sums = [k.variable(factor + float(n), "sum") for n in range(_CHAINS)]
        with k.loop("step", 0, steps):
            for total in sums:
                k.assign(total, mad(factor, factor, total))
        k.store(values, item * lanes, reduce(add, sums) * 0.0)
    plan = Plan((), (Slot("y", (items * lanes,), "float32"),), (Launch(k.finish()),))
    return items * lanes * steps * _CHAINS / _least_seconds(backend, plan)


def _bandwidth(backend: Backend) -> float:
    device = backend.device
    nbytes = min(max(4 * device.cache_bytes[2], 64 << 20), 512 << 20)
    rows = min(nbytes, device.groups.allocation_bytes if device.groups else nbytes) // (4 * _ROW)
    nodes = Node(Input(0), (), (rows, _ROW), "float32"), Node(Reduce((1,), "max"), (0,), (rows, 1), "float32")
    return 4 * rows * _ROW / _least_seconds(backend, schedule_for(Workload(nodes), device).plan())
