"""`compile`: from a function to kernels, with the best recorded config for each."""

from collections.abc import Sequence
from typing import Any

from tuner.backends.targets import backend_for, resolve
from tuner.compiled import Compiled
from tuner.database.location import Database, locate
from tuner.database.lookup import Choice, Lookup
from tuner.errors import ArgumentError, NotTunedError
from tuner.frontends.programs import Source, trace_inputs
from tuner.kernel import Kernel
from tuner.templates.families import schedule_for
from tuner.templates.schedule import Schedule
from tuner.templates.space import Config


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
    config for each kernel.
    """
    where = resolve(target, threads)
    device = backend_for(*where).device
    traced = trace_inputs(program, inputs, casts)
    workloads = traced.workloads()
    is_open = [number >= len(traced.steps) for number in range(len(workloads))]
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
        for workload, steady, config in zip(workloads, is_open, configs, strict=True):
            schedule_for(workload, device, steady=steady).space.read(config)
            kernels.append(Kernel(workload, where, Choice("given", dict(config)), steady=steady))
    return Compiled(traced, kernels, where)


def _choose(lookup: Lookup, schedule: Schedule[Any], strict: bool, steady: bool) -> Choice:
    workload, choice = schedule.workload, lookup.choose(schedule, exact=strict or steady)
    if strict and choice.origin == "default" and 0 not in workload.output.shape:
        raise NotTunedError(
            f"{lookup.location} has no record of {workload} on {schedule.device}"
            f"{''.join(f' ({note})' for note in choice.notes)}; "
            "run tuner.tune or `tune run` with the same target, threads and db"
        )
    if steady and choice.config:
        return choice._replace(config=schedule_for(workload, schedule.device, steady=True).space.fit(choice.config))
    return choice
