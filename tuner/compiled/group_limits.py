"""Shrinks work-groups to each kernel's own limit, which a driver gives only once the kernel is built."""

from collections.abc import Sequence
from functools import cache

from tuner.backends.runtime.device import GroupLimitError
from tuner.backends.targets import Target
from tuner.compiled.kernel import Kernel
from tuner.database.choosing.lookup import Choice


def within_group_limits(kernels: Sequence[Kernel], target: Target) -> list[Kernel]:
    """A config from the caller is kept."""
    shrunk = cache(_shrunk)  # equal layers share a kernel
    return [shrunk(kernel, target) for kernel in kernels]


def _shrunk(kernel: Kernel, target: Target) -> Kernel:
    try:
        kernel.backend.build(kernel.plan)
    except GroupLimitError as error:
        if kernel.origin == "given" or error.limit >= kernel.group_limit:
            raise
        note = f"the device runs it in work-groups of at most {error.limit}"
        choice = Choice(kernel.origin, notes=(note,), is_tunable=kernel._choice.is_tunable)
        wishes = [kernel.wishes[0]._replace(config=kernel.config), *kernel.wishes[1:]]
        return _shrunk(Kernel(kernel.workload, target, choice, wishes, group_limit=error.limit), target)
    return kernel
