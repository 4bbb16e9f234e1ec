"""The code of a record, which is not stored but generated again."""

from contextlib import suppress

from tuner.backends.ir.printer import format_kernel
from tuner.backends.targets import backend_for, resolve
from tuner.database.records import MINIMIZE, PROGRAM, Identity, Record
from tuner.errors import TunerError


def code_of(record: Record, as_ir: bool = False) -> str:
    """LLVM IR or OpenCL C where this machine has the record's device, else the kernel IR, else why there is none."""
    task, backend = record.task, None
    if task.template in (PROGRAM, MINIMIZE):
        return "No code: this is not a kernel of ours."
    with suppress(TunerError):
        here = backend_for(resolve(record.run.target, task.device.threads if task.device.backend == "cpu" else 1))
        backend = here if Identity.of(here.device) == task.device else None
    schedule = task.schedule(like=backend.device if backend else None)
    if schedule is None:
        return "No code: this release does not know the workload's operators or its device."
    if schedule.version != task.version:
        return "No code: the template has changed since. Tune the workload again."
    try:
        plan = schedule.plan(record.config)
        return backend.source(plan) if backend and not as_ir else "\n\n".join(map(format_kernel, plan.kernels))
    except Exception as error:  # records are data: any field of the workload may be nonsense
        return f"No code: {error}"
