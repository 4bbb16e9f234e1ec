"""Tunes each row of the suite, then times the result afresh, in another process than the one that chose it."""

import argparse
import dataclasses
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from replay import print_table

import tuner
from tuner.database.choosing import shipped
from tuner.frontends.text.calls import Call
from tuner.frontends.text.workload_file import read_workloads
from tuner.measure.inputs import random_array

_ROUNDS = 41
_BURST = 0.01


@contextmanager
def busy_process() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def nearby(call: Call, rng: random.Random) -> Call:
    """With the axes that are resized, or the last two, each up to twice as long or as short."""
    axes = call.arguments.get("axes", (-2, -1))
    factors = {axis: 2 ** rng.uniform(-1, 1) for axis in axes}

    def scaled(shape: tuple[int, ...]) -> list[int]:
        by_axis = [factors.get(axis, factors.get(axis - len(shape), 1)) for axis in range(len(shape))]
        return [n if n == 1 else round(n * factor) for n, factor in zip(shape, by_axis, strict=True)]

    arguments = dict(call.arguments)
    if "sizes" in arguments:
        arguments["sizes"] = [round(n * factors[axis]) for n, axis in zip(arguments["sizes"], axes, strict=True)]
    inputs = tuple(tuner.Spec(scaled(x.shape), x.dtype) for x in call.inputs)
    return dataclasses.replace(call, inputs=inputs, arguments=arguments)


def slowdown(compiled: tuner.Compiled, other: tuner.Compiled, arrays: list[np.ndarray]) -> float:
    """How many times as long the first takes, in loops of `y = f(x)` that take turns."""

    def burst(function: tuner.Compiled) -> float:
        samples, start = [], time.perf_counter()
        while len(samples) < 8 or time.perf_counter() - start < _BURST:
            before = time.perf_counter()
            _ = function(*arrays)
            samples.append(time.perf_counter() - before)
        return statistics.median(samples[len(samples) // 2 :])

    if compiled.kernels[0].config == other.kernels[0].config:
        return 1.0
    return statistics.median(burst(compiled) / burst(other) for _ in range(_ROUNDS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=10, help="of tuning for each row")
    parser.add_argument("--busy", action="store_true", help="tune beside a process that spins, with no shipped log")
    parser.add_argument("--nearby", action="store_true", help="change each shape, by up to a factor of 2 an axis")
    options, rng, rows = parser.parse_args(), random.Random(0), []
    for call in read_workloads(Path(__file__).parents[1] / "benchmarks" / "workloads.toml"):
        call = nearby(call, rng) if options.nearby else call
        arrays = [random_array(x.shape, x.dtype, np.random.default_rng(0)) for x in call.inputs]
        with tempfile.TemporaryDirectory() as folder:
            if options.busy:  # a shipped winner would keep its place, and hide what the run chose
                shipped.FOLDER = Path(folder)
            db = Path(folder, "tuning.db")
            untuned = tuner.compile(call, *call.inputs, db=db)
            with busy_process() if options.busy else nullcontext():
                started = time.monotonic()
                (result,) = tuner.tune(call, *call.inputs, db=db, seconds=options.seconds).kernels
                taken = time.monotonic() - started
            tuned = tuner.compile(call, *call.inputs, db=db)
        default = tuner.compile(call, *call.inputs, configs=[tuned.kernels[0].space.default])
        figures = taken, result.trials / taken, slowdown(tuned, default, arrays), slowdown(untuned, tuned, arrays)
        rows.append((call.name, untuned.kernels[0].origin, figures))
    summaries = {"Least": min, "Geometric mean": statistics.geometric_mean, "Most": max}
    columns = list(zip(*(figures for _, _, figures in rows), strict=True))
    rows += [(name, "", list(map(summary, columns))) for name, summary in summaries.items()]
    print_table(
        ["Row", "Origin, untuned", "Seconds", "Trials a second", "Time, tuned / default", "Time, untuned / tuned"],
        [[name, origin, *(f"{figure:.2f}" for figure in figures)] for name, origin, figures in rows],
    )


if __name__ == "__main__":
    main()
