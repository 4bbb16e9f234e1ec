"""What the cost model sees of a config, besides its knobs. Trees need no scaling, so these are plain ratios."""

import math
from collections.abc import Callable

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Device
from tuner.templates.operators.workload import COUNT, Workload
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.schedule import Configured, Schedule
from tuner.templates.scheduling.space import Config


def describer(schedule: Schedule) -> Callable[[Configured], list[float]]:
    """Returns a function from a config to its features: the task's, the loops', and their ratios to the default's."""
    task, moved = _task_features(schedule.workload, schedule.device), max(schedule.workload.nbytes, 1)
    default_loops = _loop_features(schedule.configured().loop_features(), moved, schedule.device)

    def describe(configured: Configured) -> list[float]:
        loops = _loop_features(configured.loop_features(), moved, schedule.device)
        return [*task, *loops, *(value / default for value, default in zip(loops, default_loops, strict=True))]

    return describe


def _task_features(workload: Workload, device: Device) -> list[float]:
    output = workload.output.at(Lengths({COUNT: 1}))
    read, written = max(1, sum(slot.nbytes for slot in workload.inputs)), max(1, output.nbytes)
    itemsize = written / max(1, math.prod(output.shape))
    return [
        read + written,
        written / read,
        itemsize,
        output.shape[-1] if output.shape else 1,
        len(workload.nodes),
        *((read + written) / max(cache, 1) for cache in device.cache_bytes[1:]),
        written / device.threads / max(device.cache_bytes[1], 1),
        device.threads,
        device.vector_bytes,
        device.is_host,
    ]


def _loop_features(loops: LoopFeatures, moved: float, device: Device) -> list[float]:
    """The features of a loop nest, all positive. `moved` is the size in bytes of the inputs and outputs."""
    threads = min(loops.tasks, device.threads)
    waves = math.ceil(loops.tasks / device.threads)  # tasks that the busiest thread runs
    return [
        loops.operations / moved,
        loops.operations / moved * waves / loops.tasks,
        1 + loops.temporary_bytes / moved,
        *((loops.working_bytes + 64) / max(cache, 1) for cache in device.cache_bytes),
        loops.vector_bytes / device.vector_bytes,
        loops.inner_iterations,
        loops.inner_iterations * loops.vector_bytes,
        loops.sums,
        loops.group,
        threads / device.threads,
        loops.tasks / device.threads,
        moved / loops.tasks,
    ]


def estimated_seconds(schedule: Schedule, config: Config) -> float:
    """An estimate from the loop nest, at a typical core's speed. It is good only for ranking kernels."""
    return rough_seconds(schedule.workload, schedule.configured(config).loop_features().operations, schedule.device)


def rough_seconds(workload: Workload, operations: float, device: Device) -> float:
    nbytes = abs(int(workload.nbytes))  # a typical length that fails the program's checks can make a size negative
    return round(1e-6 + (operations / 4e9 + nbytes / 4e10) / device.threads, 9)
