"""`compile` and `jit`: from a function to kernels, with the best recorded config for each."""

import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from tuner.backends.targets import backend_for, resolve
from tuner.compiled import Compiled
from tuner.database.location import Database, locate
from tuner.database.lookup import Choice, Lookup
from tuner.errors import ArgumentError, ArgumentTypeError, NotTunedError, not_one_of
from tuner.frontends.programs import Source, trace_inputs
from tuner.graph.spec import Spec, as_any_array, is_python_number
from tuner.graph.tensor import Tensor
from tuner.kernel import Kernel
from tuner.templates.families import schedule_for
from tuner.templates.schedule import Schedule
from tuner.templates.space import Config

JIT_CACHE_SIZE = 64
_WARNS_AT_COMPILATION = 9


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

    compilations = itertools.count(1)

    @functools.lru_cache(JIT_CACHE_SIZE)
    def compiled(*inputs: Any) -> Compiled:
        if next(compilations) == _WARNS_AT_COMPILATION:
            warnings.warn(
                f"{getattr(function, '__name__', 'a jitted function')} keeps recompiling: it has now been called with "
                f"{_WARNS_AT_COMPILATION} sets of shapes and dtypes. To compile once for all sizes, give tuner.compile "
                "open dimensions, as in tuner.Spec((None, None, 3), 'uint8')",
                stacklevel=3,
            )
        return compile(function, *(Spec(*each) if isinstance(each, tuple) else each() for each in inputs), **options)

    @functools.wraps(function)
    def call(*arrays: Any, out: Any = None, **named: Any) -> Any:
        if named:
            raise ArgumentTypeError(f"{min(named)} was passed by name; pass a jitted function's inputs by position")
        if any(isinstance(array, Tensor) for array in arrays):
            return function(*arrays)
        held = [as_any_array(array, f"input {position}") for position, array in enumerate(arrays)]
        kinds: list[Any] = [
            type(x) if is_python_number(x) else (a.shape, a.dtype) for x, a in zip(arrays, held, strict=True)
        ]
        return compiled(*kinds)(*held, out=out)

    return call
