"""Shrinks work-groups to each kernel's own limit, which a driver gives only once the kernel is built."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from tuner.backends.runtime.device import GroupLimitError
from tuner.backends.targets import Target
from tuner.compiled.kernel import Kernel
from tuner.database.choosing.lookup import Choice
from tuner.templates.registry import schedule_for


def within_group_limits(kernels: Sequence[Kernel], fixed: int, target: Target) -> list[Kernel]:
    """The first `fixed` kernels are for one shape, and the others for any size. A config from the caller is kept."""
    shrunk = cache(_shrunk)  # equal layers share a kernel
    return [shrunk(kernel, target, number >= fixed) for number, kernel in enumerate(kernels)]


def _shrunk(kernel: Kernel, target: Target, steady: bool) -> Kernel:
    backend = kernel.backend
    try:
        backend.build(kernel.plan)
    except GroupLimitError as error:
        assert backend.device.groups
        smaller = replace(backend.device, groups=replace(backend.device.groups, items=error.limit))
        config = kernel.space.fit(schedule_for(kernel.workload, smaller, steady=steady).space.fit(kernel.config))
        if kernel.origin == "given" or config == kernel.config:
            raise
        choice = Choice(kernel.origin, config, notes=(f"the device runs it in work-groups of at most {error.limit}",))
        return _shrunk(Kernel(kernel.workload, target, choice, steady=steady), target, steady)
    return kernel
