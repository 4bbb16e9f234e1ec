"""How compile time and memory grow with a graph, and whether memory stays flat in long runs. Linux only."""

import multiprocessing
import os
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np

import tuner
from tuner import ops
from tuner.tuning import open_run
from tuner.tuning.programs.traced import Traced
from tuner.tuning.terms import Budget


def held(field: str = "VmRSS") -> int:
    """In MiB."""
    return int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0]) >> 10


def graph(nodes: int) -> str:
    rng = np.random.default_rng(0)

    def program(x):
        earlier = x
        for step in rng.integers(5, size=nodes):
            x, earlier = (
                [ops.flip, ops.abs, ops.transpose, ops.negative, earlier.__add__][step](x),
                x if step == 4 else earlier,
            )
        return x

    tuner.compile(ops.abs, tuner.Spec((3,), "float32"))
    start, before = time.perf_counter(), held()
    kernels = len(tuner.compile(program, tuner.Spec((64, 64), "float32")).kernels)
    return f"{kernels} kernels, {time.perf_counter() - start:.1f} s, {held('VmHWM') - before} MiB"


def quarters(count: int, step: Callable[[int], object]) -> str:
    marks = []
    for number in range(1, count + 1):
        step(number)
        marks += [] if number % (count // 4) else [held()]
    return f"{marks} MiB"


def calls(count: int) -> str:
    x = np.ones((256, 256), "float32")
    compiled = tuner.compile(ops.abs, x)
    return quarters(count, lambda _: compiled(x))


def shapes(count: int) -> str:
    warnings.simplefilter("ignore")  # that it keeps recompiling
    jitted = tuner.jit(lambda x: ops.resize(x, (8, 8), mode="linear").sum(0))
    return quarters(count, lambda n: (jitted(x := np.ones((9 + n % 50, 9 + n // 50), "float32")), ops.abs(x)))


def trials(count: int) -> str:
    """Several kernels, since the search of one would converge first."""
    programs = [Traced.of(ops.matmul, [tuner.Spec((40 + n, 40 + n), "float32")] * 2) for n in range(24)]
    marks = []  # one for each trial
    with open_run(None, None, None, Budget(count, None, 0)) as run:
        done = sum(kernel.trials for kernel in run.tune(programs, lambda _: marks.append(held())).kernels)
    return f"{[marks[len(marks) * n // 4 - 1] for n in (1, 2, 3, 4)]} MiB, over {done:,} trials"


if __name__ == "__main__":
    for measure, size in ((graph, 200), (graph, 2000), (calls, 1_000_000), (shapes, 2000), (trials, 2000)):
        with tempfile.TemporaryDirectory() as folder:
            os.environ.update(TUNER_CACHE=folder, TUNER_DB=f"{folder}/tuning.db", TUNER_THREADS=str(os.cpu_count()))
            with multiprocessing.get_context("spawn").Pool(1) as fresh:
                print(f"{measure.__name__}, {size:,}: {fresh.apply(measure, [size])}", flush=True)
