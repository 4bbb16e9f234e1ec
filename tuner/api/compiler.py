"""`compile`: from a function to kernels, with the best recorded config for each."""

from collections.abc import Sequence
from typing import Any, cast

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Device
from tuner.backends.targets import Target, backend_for, resolve
from tuner.compiled.compiled import Compiled
from tuner.compiled.kernel import Kernel
from tuner.compiled.linking import with_packed_weights
from tuner.database.choosing.lookup import Choice, Lookup
from tuner.database.location import Database, locate
from tuner.database.records import Task
from tuner.errors import ArgumentError, NotTunedError
from tuner.frontends.programs import Outputs, Source, is_torch, read_torch, trace_inputs
from tuner.graph.dims import Dims
from tuner.passes.lowering import lower_with
from tuner.passes.program import Program
from tuner.templates.operators.workload import Workload
from tuner.templates.registry import schedule_for
from tuner.templates.scheduling.schedule import Schedule
from tuner.templates.scheduling.space import Config, Space
from tuner.templates.variants import Variants, Wish

Sizes = Sequence[tuple[Lengths, Workload | None]]
"""See `Program.tunable`."""


def compile(
    program: Source,
    *inputs: Any,
    target: str | None = None,
    threads: int | None = None,
    db: Database = None,
    strict: bool = False,
    configs: Sequence[Config] | None = None,
    casts: str = "flood_fill",
    dims: Dims = None,
    outputs: Outputs = None,
) -> Compiled:
    """Compiles a function, a model or a PyTorch module for the shapes and dtypes of `inputs`. It never searches.

    Each kernel gets the best config that `db` or a shipped log holds for it on this device, else one fitted from
    the nearest record, else its default; with `strict=True` a kernel without a record is an error. `configs` forces one
    config for each kernel. A config that `db` records as wrong on this device is never used. `dims` maps the
    name of an open length to its value, or to a `Dim` that describes it. `outputs` names the results to
    compute, which in a model may be any of its values.
    """
    if is_torch(program):
        exported = read_torch(program, inputs, dims)
        from tuner.api.torch.module import CompiledModule

        if outputs is not None:
            raise ArgumentError("outputs cannot choose among a module's results; wrap it in one that returns fewer")
        options: Any = {"target": target, "threads": threads, "db": db, "strict": strict, "configs": configs}
        return CompiledModule(exported, lambda function, specs: compile(function, *specs, casts=casts, **options))
    where, graph = resolve(target, threads), trace_inputs(program, inputs, dims, outputs)
    device = backend_for(where).device
    lowered = lower_with(graph, device, {"casts": casts})
    with Lookup(locate(db), strict and configs is None) as lookup:
        if choices := lookup.lowering(lowered, device):
            tuned = lower_with(graph, device, {**choices, "casts": casts})
            lowered = tuned if configs is None or _suit(configs, tuned, device) else lowered
        del graph  # it holds the weights, which packing frees one by one
        steps = lowered.steps
        if configs is not None and not (isinstance(configs, list | tuple) and len(configs) == len(steps)):
            raise ArgumentError(f"configs must be a list of {len(steps)}, one config for each kernel")
        if configs is None:
            # A network repeats its layers, and equal ones share their code.
            firsts = {step.workload: step for step in steps}
            shared = {key: _chosen(lookup, key, lowered.tunable(step), where, strict) for key, step in firsts.items()}
            kernels = [shared[step.workload] for step in steps]
        else:
            pairs = zip(steps, configs, strict=True)
            kernels = [_given(lookup, step.workload, lowered.tunable(step), where, config) for step, config in pairs]
    return Compiled(with_packed_weights(lowered, kernels), kernels, where)


def _suit(configs: object, program: Program, device: Device) -> bool:
    """Whether the configs are for this lowering of a program."""
    spaces = (Variants(s.workload, device, [Wish(program.tunable(s)[0][0])]).schedule().space for s in program.steps)
    is_list = isinstance(configs, list | tuple) and len(configs) == len(program.steps)
    return is_list and all(map(Space.__contains__, spaces, cast(Sequence[object], configs)))


def _chosen(lookup: Lookup, workload: Workload, sizes: Sizes, where: Target, strict: bool) -> Kernel:
    schedules = [each and schedule_for(each, backend_for(where).device) for _, each in sizes]
    choices = [_choose(lookup, each, strict) if each else Choice("default", is_tunable=False) for each in schedules]
    if workload.dims and (schedule := next(filter(None, schedules), None)):
        # Every size runs the same code, so a config that was wrong at any size is ruled out.
        wrong, best = lookup.verdicts_at_any_size(schedule)
        instead = next((config for config in best if config not in wrong), None)
        choices = [each._replace(config=each.config or instead, wrong=tuple(wrong)) for each in choices]
    wishes = [Wish(lengths, choice.config) for (lengths, _), choice in zip(sizes, choices, strict=True)]
    return Kernel(workload, where, choices[0], wishes)


def _choose(lookup: Lookup, schedule: Schedule, strict: bool) -> Choice:
    workload, choice = schedule.workload, lookup.choose(schedule, exact=strict)
    if strict and choice.origin == "default" and choice.seconds is None and 0 not in workload.output.shape:
        raise NotTunedError(
            f"{lookup.location} has no record of {workload} on {schedule.device}"
            f"{''.join(f' ({note})' for note in choice.notes)}; "
            "run tuner.tune or `tune run` with the same target, threads and db. If an earlier release tuned this "
            "program, its kernels may have changed since: tune again"
        )
    return choice


def _given(lookup: Lookup, workload: Workload, sizes: Sizes, where: Target, config: Config) -> Kernel:
    device, (lengths, typical), wrong = backend_for(where).device, sizes[0], list[Config]()
    space = Variants(workload, device, [Wish(lengths)]).schedule().space
    space.read(config)
    if typical:
        schedule = schedule_for(typical, device)
        wrong = (
            lookup.verdicts_at_any_size(schedule)[0] if workload.dims else [*lookup.wrong_configs(Task.of(schedule))]
        )
    if (config := space.fit(config)) in wrong:
        raise ArgumentError(
            f"{lookup.location} records that the config {config} of {workload} gave a wrong answer on {device}; "
            "pass another, or leave configs out"
        )
    choice = Choice("given", config, wrong=tuple(wrong), is_tunable=bool(typical))
    return Kernel(workload, where, choice, [Wish(each, config) for each, _ in sizes])
