"""Times many configs of each workload on this CPU, for scripts/search/replay.py to replay.

Four spaces are measured in depth. Every other workload gets a small sample, which stands for its records.
"""

import argparse
import csv
import gzip
import math
import random
import statistics
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.runner import Runner
from tuner.backends.targets import backend_for, resolve
from tuner.frontends.programs import trace_inputs
from tuner.frontends.text.workload_file import read_workloads
from tuner.measure.bench import LocalBench
from tuner.measure.inputs import random_array
from tuner.measure.timing import Timer
from tuner.passes.lowering import lower_with
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import Config

IN_DEPTH = ("unet-decoder-linear", "camera-down-linear", "photo-antialias-cubic", "where-attention-mask")
_PASSES = ((1, 5), (1 / 4, 4), (1 / 16, 12), (1 / 64, 24))
"""The fastest share of the configs, and how many more times each is timed: a lucky sample must not be the optimum."""


@cache
def schedules() -> dict[str, Schedule]:
    """The workloads of the suite and of common models, by name."""
    device = backend_for(resolve("cpu", None)).device
    files = (Path(__file__).parents[1] / "benchmarks" / name for name in ("workloads.toml", "model_shapes.toml"))
    calls = [call for file in files for call in read_workloads(file)]
    steps = {call.name: lower_with(trace_inputs(call, call.inputs), device).steps[-1] for call in calls}
    return {name: schedule_for(step.workload.at(Lengths()), device) for name, step in steps.items()}


def draw(schedule: Schedule, count: int) -> list[Config]:
    """The default, then distinct configs at random: all of them, if there are too few."""
    rng, space = random.Random(0), schedule.space
    configs = {str(space.default): space.default}
    for _ in range(30 * count):
        if len(configs) < count:
            config = space.sample(rng)
            configs[str(config)] = config
    return list(configs.values())


def measure(name: str, configs: list[Config]) -> tuple[list[float], float]:
    """Seconds, from each config's ratio to the default timed just before and after it, and the noise.

    That is the relative difference that nine in ten configs stay within, between their odd and their even samples.
    """
    schedule = schedules()[name]
    with closing(LocalBench(resolve("cpu", None))) as bench:
        plans = bench.build(map(schedule.plan, configs), True, 60, math.inf)
    workload, backend, rng = schedule.workload, backend_for(resolve("cpu", None)), np.random.default_rng(0)
    inputs = [random_array(slot.shape, slot.dtype, rng) for slot in workload.inputs]
    outputs = [[allocator(workload.output.shape, workload.output.dtype)()] for _ in range(2)]
    timers = [Timer(Runner(backend, plan, trial=True).timer(inputs, outputs)) for plan in plans]
    ratios: list[list[float]] = [[] for _ in configs]
    order, defaults = list(range(len(configs))), [timers[0].sample()]
    for share, passes in _PASSES:
        order = order[: max(4, int(share * len(configs)))]
        for _ in range(passes):
            rng.shuffle(order)
            for first in range(0, len(order), 3):
                samples = {number: timers[number].sample() for number in order[first : first + 3]}
                defaults.append(timers[0].sample())
                for number, seconds in samples.items():
                    ratios[number].append(seconds / statistics.mean(defaults[-2:]))
        order.sort(key=lambda number: statistics.median_low(ratios[number]))
    noise = np.quantile([abs(math.log(np.median(own[::2]) / np.median(own[1::2]))) for own in ratios], 0.9)
    return [statistics.median(defaults) * ratio for ratio in (1, *map(statistics.median_low, ratios[1:]))], noise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets NAME.csv.gz for each workload; files already there are kept")
    parser.add_argument("--configs", type=int, default=2000, help="of each space that is measured in depth")
    parser.add_argument("--others", type=int, default=100, help="configs of each other workload")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for name, schedule in schedules().items():
        path = options.folder / f"{name}.csv.gz"
        if path.exists() or schedule.plan().counts:
            continue
        configs = draw(schedule, options.configs if name in IN_DEPTH else options.others)
        times, noise = measure(name, configs)
        with gzip.open(path, "wt", newline="") as file:
            writer = csv.DictWriter(file, [*schedule.space.knobs, "ms"])
            writer.writeheader()
            writer.writerows({**config, "ms": f"{1e3 * t:.6g}"} for config, t in zip(configs, times, strict=True))
        gain = times[0] / min(times)
        print(f"{name}: {len(configs)} configs, the best {gain:.2f} times the default, noise {noise:.1%}", flush=True)


if __name__ == "__main__":
    main()
