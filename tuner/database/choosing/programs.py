"""A whole program as a task. Its configs are the choices of lowering, such as what is fused."""

import json
from collections import Counter
from collections.abc import Mapping

from tuner.backends.runtime.device import Device
from tuner.database.records import PROGRAM, Task
from tuner.passes.program import Program
from tuner.templates.operators.workload import digest

_BOUNDS_MEMORY = ("attention", "resize_into_reduction")


def may_change(choice: str, program: Program) -> bool:
    """Without some rules, a size beyond the typical one may need far more memory."""
    return not (choice in _BOUNDS_MEMORY and program.open_axes)


def program_task(program: Program, device: Device, name: str = PROGRAM) -> Task:
    """`program` has the default lowering. Like a kernel's, its key does not depend on the values of its weights."""
    keys = [[workload.key for _, workload in program.tunable(step) if workload] for step in program.steps]
    places = dict[int, int]()
    wiring = [[places.setdefault(n, len(places)) for n in (*step.reads, *step.writes)] for step in program.steps]
    fields = {"kernels": Counter(key for own in keys for key in own), "wiring": digest([keys, wiring])}
    inputs = " ".join(map(str, program.arguments))
    return Task.of_whole(PROGRAM, fields, device, name, f"{PROGRAM} {inputs}".strip() + f", {len(keys)} kernels")


def kernels_of(task: Task) -> Mapping[str, int]:
    """The key of each kernel in a program's default lowering, with its number of uses."""
    try:
        return {str(key): int(uses) for key, uses in json.loads(task.nodes)[0]["fields"]["kernels"].items()}
    except (AttributeError, LookupError, TypeError, ValueError):
        return {}
