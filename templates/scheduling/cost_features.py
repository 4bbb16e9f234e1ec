"""What the cost model sees of a config, besides its knobs. Trees need no scaling, so these are plain ratios."""

import math
from collections.abc import Callable

from tuner.backends.runtime.device import Device
from tuner.templates.operators.workload import Workload
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.schedule import Configured, Schedule


def describer(schedule: Schedule) -> Callable[[Configured], list[float]]:
    """From what a config sets to the features of the task, of the loop nest, and of the nest against the default's."""
    task, moved = _of_task(schedule.workload, schedule.device), max(schedule.workload.nbytes, 1)
    usual = _of_nest(schedule.configured().loop_features(), moved, schedule.device)

    def describe(configured: Configured) -> list[float]:
        nest = _of_nest(configured.loop_features(), moved, schedule.device)
        return [*task, *nest, *(mine / theirs for mine, theirs in zip(nest, usual, strict=True))]

    return describe


def _of_task(workload: Workload, device: Device) -> list[float]:
    read, written = max(1, sum(slot.nbytes for slot in workload.inputs)), max(1, abs(workload.output.nbytes))
    itemsize = written / max(1, abs(math.prod(workload.output.shape)))
    return [
        read + written,
        written / read,
        itemsize,
        abs(workload.output.shape[-1]) if workload.output.shape else 1,
        len(workload.nodes),
        *((read + written) / max(cache, 1) for cache in device.cache_bytes[1:]),
        written / device.threads / max(device.cache_bytes[1], 1),
        device.threads,
        device.vector_bytes,
        device.is_host,
    ]


def _of_nest(nest: LoopFeatures, moved: float, device: Device) -> list[float]:
    """`moved` is the bytes of the inputs and the output. Each feature is above zero."""
    threads = min(nest.tasks, device.threads)
    turns = math.ceil(nest.tasks / device.threads)  # of the busiest thread
    return [
        nest.operations / moved,
        nest.operations / moved * turns / nest.tasks,
        1 + nest.temporary_bytes / moved,
        *((nest.working_bytes + 64) / max(cache, 1) for cache in device.cache_bytes),
        nest.vector_bytes / device.vector_bytes,
        nest.inner_turns,
        nest.inner_turns * nest.vector_bytes,
        nest.sums,
        nest.group,
        threads / device.threads,
        nest.tasks / device.threads,
        moved / nest.tasks,
    ]
