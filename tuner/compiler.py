"""`compile` and `jit`: from a function to kernels, with the best recorded config for each."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tuner.backends.targets import backend_for, resolve
from tuner.compiled import Compiled
from tuner.database.location import Database, locate
from tuner.database.lookup import Choice, Lookup
from tuner.errors import ArgumentError, ArgumentTypeError, NotTunedError, not_one_of
from tuner.graph.program import Program, argument_names, trace
from tuner.graph.spec import Spec, as_array, is_python_number
from tuner.graph.tensor import Tensor
from tuner.kernel import Kernel
from tuner.templates.families import schedule_for
from tuner.templates.space import Config

JIT_CACHE_SIZE = 64


def compile(
    program: Callable[..., Any],
    *inputs: Any,
    target: str | None = None,
    threads: int | None = None,
    db: Database = None,
    strict: bool = False,
    configs: Sequence[Config] | None = None,
    casts: str = "flood_fill",
) -> Compiled:
    """Compiles a function over `ops` for the shapes and dtypes of `inputs`. It never searches.

    Each kernel gets the best config that `db` or a shipped log holds for it on this device, else one fitted from
    the nearest record, else its default; with `strict=True` those last two are an error. `configs` forces one
    config for each kernel.
    """
    where = resolve(target, threads)
    device = backend_for(*where).device
    traced = trace_inputs(program, inputs, casts)
    workloads = [step.workload for step in traced.steps]
    if configs is None:
        with Lookup(locate(db), strict) as lookup:
            choices = {w: lookup.choose(schedule_for(w, device), exact=strict) for w in dict.fromkeys(workloads)}
        for workload, choice in choices.items():
            if strict and choice.origin == "default" and 0 not in workload.output.shape:
                raise NotTunedError(
                    f"{lookup.location} has no record of {workload} on {device}"
                    f"{''.join(f' ({note})' for note in choice.notes)}; "
                    "run tuner.tune or `tune run` with the same target, threads and db"
                )
        kernels = [Kernel(workload, where, choices[workload]) for workload in workloads]
    elif not isinstance(configs, list | tuple) or len(configs) != len(workloads):
        raise ArgumentError(f"configs must be a list of {len(workloads)}, one config for each kernel")
    else:
        for workload, config in zip(workloads, configs, strict=True):
            schedule_for(workload, device).space.read(config)
        kernels = [Kernel(w, where, Choice("given", dict(c))) for w, c in zip(workloads, configs, strict=True)]
    for kernel in kernels:
        kernel.runner  # noqa: B018 - built now, so that the first call is as fast as the rest
    return Compiled(traced, kernels, device)


def trace_inputs(program: Callable[..., Any], inputs: Sequence[Any], casts: str = "flood_fill") -> Program:
    return trace(program, inputs, argument_names(program, len(inputs)), casts)


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Callable[..., Any]:
    """Compiles a function for each new set of shapes and dtypes, and keeps the latest 64.

    Use it bare, or with the options of `compile`.

    >>> import numpy as np, tuner
    >>> @tuner.jit(threads=1)
    ... def double(x):
    ...     return tuner.ops.resize(x, scales=[2])
    >>> double(np.array([1, 2]))
    array([1, 1, 2, 2])
    """
    unknown = options.keys() - (compile.__kwdefaults__ or {}).keys()
    if unknown:
        raise not_one_of("the option", min(unknown), compile.__kwdefaults__ or {})
    if function is None:
        return functools.partial(jit, **options)

    @functools.lru_cache(JIT_CACHE_SIZE)
    def compiled(*inputs: Any) -> Compiled:
        return compile(function, *(Spec(*each) if isinstance(each, tuple) else each() for each in inputs), **options)

    @functools.wraps(function)
    def call(*arrays: Any, out: Any = None, **named: Any) -> Any:
        if named:
            raise ArgumentTypeError(f"{min(named)} was passed by name; pass a jitted function's inputs by position")
        if any(isinstance(array, Tensor) for array in arrays):
            return function(*arrays)
        held = [as_array(array, f"input {position}") for position, array in enumerate(arrays)]
        kinds: list[Any] = [
            type(x) if is_python_number(x) else (a.shape, a.dtype) for x, a in zip(arrays, held, strict=True)
        ]
        return compiled(*kinds)(*held, out=out)

    return call
