"""What a call on small device arrays costs, beside a bare launch of pyopencl's on the same queue."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import pyopencl as cl
import pyopencl.array as cla
from device_peers import queue_of
from timing import table

import tuner
from tuner import ops

_CALLS = 500
_SOURCE = "__kernel void add(__global float *x, __global float *y) { y[get_global_id(0)] = x[get_global_id(0)] + 1; }"


def seconds(call: Callable[[], Any], queue: cl.CommandQueue, waits: bool) -> float:
    start = time.perf_counter()
    for _ in range(_CALLS):
        call()
        if waits:
            queue.finish()
    queue.finish()
    return (time.perf_counter() - start) / _CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", default="opencl")
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    queue = queue_of(options.target)
    x, y, mask = (cla.to_device(queue, np.ones(1024, dtype)) for dtype in ("float32", "float32", "bool"))
    add = tuner.compile(lambda x: x + 1, x, target=options.target)
    where, find = (
        tuner.compile(*each, target=options.target) for each in ((ops.where, mask, x, y), (ops.argwhere, mask))
    )
    kernel, group = (
        cl.Kernel(cl.Program(queue.context, _SOURCE).build(), "add"),
        (add.kernels[0].config["group_width"],),
    )
    kernel.set_args(x.data, y.data)

    def launch() -> None:
        kernel.set_args(x.data, y.data)
        cl.enqueue_nd_range_kernel(queue, kernel, x.shape, group)

    calls = {
        "pyopencl, arguments set once": lambda: cl.enqueue_nd_range_kernel(queue, kernel, x.shape, group),
        "pyopencl, with `set_args`": launch,
        "`x + 1`, with `out=`": lambda: add(x, out=y),
        "`x + 1`": lambda: add(x),
        "`where`": lambda: where(mask, x, y),
        "`argwhere`": lambda: find(mask),
    }
    rounds = [
        [seconds(call, queue, waits) for call in calls.values() for waits in (False, True)]
        for _ in range(options.rounds)
    ]
    times = np.reshape([statistics.median(each) for each in zip(*rounds, strict=True)], (-1, 2))
    cells = (
        [f"{t * 1e6:.1f} us ({t / alone:.1f}, {t / both:.1f})" for t, alone, both in zip(row, *times[:2], strict=True)]
        for row in times
    )
    table(["Call", "Back to back", "Waiting for each"], [[name, *row] for name, row in zip(calls, cells, strict=True)])


if __name__ == "__main__":
    main()
