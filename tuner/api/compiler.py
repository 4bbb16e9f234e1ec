"""`compile`: from a function to kernels, with the best recorded config for each."""

from collections.abc import Sequence
from typing import Any

from tuner.backends.targets import backend_for, resolve
from tuner.compiled.compiled import Compiled
from tuner.compiled.kernel import Kernel
from tuner.compiled.linking import with_packed_weights
from tuner.compiled.open_sizes import steady_config
from tuner.database.choosing.lookup import Choice, Lookup
from tuner.database.location import Database, locate
from tuner.database.records import Identity, Task
from tuner.errors import ArgumentError, NotTunedError
from tuner.frontends.programs import Source, trace_inputs
from tuner.passes.lowering import lower_with
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import Config


def compile(
    program: Source,
    *inputs: Any,
    target: str | None = None,
    threads: int | None = None,
    db: Database = None,
    strict: bool = False,
    configs: Sequence[Config] | None = None,
    casts: str = "flood_fill",
) -> Compiled:
    """Compiles a function over `ops`, or a model, for the shapes and dtypes of `inputs`. It never searches.

    Each kernel gets the best config that `db` or a shipped log holds for it on this device, else one fitted from
    the nearest record, else its default; with `strict=True` those last two are an error. `configs` forces one
    config for each kernel. A config that `db` records as wrong on this device is never used.
    """
    where = resolve(target, threads)
    device = backend_for(where).device
    lowered = lower_with(trace_inputs(program, inputs), device, {"casts": casts})
    workloads = lowered.workloads()
    is_open = [number >= len(lowered.steps) for number in range(len(workloads))]
    if configs is None:
        with Lookup(locate(db), strict) as lookup:
            found = {
                (workload, steady): _choose(lookup, schedule_for(workload, device), strict, steady)
                for workload, steady in dict.fromkeys(zip(workloads, is_open, strict=True))
            }
        # A network repeats its layers, and equal ones share their code.
        shared = {each: Kernel(each[0], where, choice, steady=each[1]) for each, choice in found.items()}
        kernels = [shared[each] for each in zip(workloads, is_open, strict=True)]
    elif not isinstance(configs, list | tuple) or len(configs) != len(workloads):
        raise ArgumentError(f"configs must be a list of {len(workloads)}, one config for each kernel")
    else:
        kernels = []
        with Lookup(locate(db)) as lookup:
            for workload, steady, config in zip(workloads, is_open, configs, strict=True):
                choice = _given(lookup, schedule_for(workload, device), config, steady)
                kernels.append(Kernel(workload, where, choice, steady=steady))
    return Compiled(with_packed_weights(lowered, kernels), kernels, where)


def _choose(lookup: Lookup, schedule: Schedule, strict: bool, steady: bool) -> Choice:
    workload, choice = schedule.workload, lookup.choose(schedule, exact=strict or steady)
    if strict and choice.origin == "default" and 0 not in workload.output.shape:
        raise NotTunedError(
            f"{lookup.location} has no record of {workload} on {schedule.device}"
            f"{''.join(f' ({note})' for note in choice.notes)}; "
            "run tuner.tune or `tune run` with the same target, threads and db. If an earlier release tuned this "
            "program, its kernels may have changed since: tune again"
        )
    if not steady:
        return choice
    if choice.config or choice.wrong:
        choice = choice._replace(config=steady_config(workload, schedule.device, choice))
    return choice._replace(other_sizes=lookup.restricted_choices(Identity.of(schedule.device)))


def _given(lookup: Lookup, schedule: Schedule, config: Config, steady: bool) -> Choice:
    workload, device = schedule.workload, schedule.device
    space = schedule_for(workload, device, steady=steady).space
    space.read(config)
    if (config := space.fit(config)) in lookup.wrong_configs(Task.of(schedule)):
        raise ArgumentError(
            f"{lookup.location} records that the config {config} of {workload} gave a wrong answer on {device}; "
            "pass another, or leave configs out"
        )
    return Choice("given", config, other_sizes=lookup.restricted_choices(Identity.of(device)) if steady else ())
