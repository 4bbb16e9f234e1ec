"""Calls that skip the checks in Python, for arrays that fit as they are. They give None for any others."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.runtime.device import Backend
from tuner.backends.runtime.linker import Part
from tuner.backends.runtime.memory import HOST, is_on_device
from tuner.backends.runtime.output_pool import allocator
from tuner.backends.runtime.plan import Slot
from tuner.backends.runtime.runner import Bound, Given, Runner, new_faults, raise_fault
from tuner.passes.program import Program

Direct = Callable[[Sequence[Any], Any], Any]
"""Takes the arguments, and `out` or None."""
Order = Sequence[int] | None
"""The position of each result among the outputs, or None for one result that is not in a tuple."""


def direct_call(program: Program, part: Part, runner: Runner, backend: Backend, given: Given) -> Direct:
    plan, reads, writes, _ = part
    order = [writes.index(number) for number, _ in program.results] if program.returns_tuple else None
    stage = runner.bound(given)  # raises if the lengths fail a check
    if plan.waits:
        call = _staged_call(runner, backend, given, order)
    else:
        call = _host_call(stage, order) if backend.shares_host_memory else _device_call(stage, order)
    if tuple(reads) == tuple(range(len(program.arguments))):
        return call
    lengths = Lengths(given)
    unread = [(n, lengths.of(spec.shape), spec.dtype) for n, spec in enumerate(program.arguments) if n not in reads]

    def call_with_read(arrays: Sequence[Any], out: Any) -> Any:
        fit = len(arrays) == len(program.arguments) and all(
            type(arrays[n]) is np.ndarray and (arrays[n].shape, arrays[n].dtype) == (shape, dtype)
            for n, shape, dtype in unread
        )
        return call([arrays[n] for n in reads], out) if fit else None

    return call_with_read


def _in_order(outputs: Sequence[Any], order: Order) -> Any:
    return outputs[0] if order is None else tuple(map(outputs.__getitem__, order))


def _host_call(stage: Bound, order: Order) -> Direct:
    """On NumPy arrays, which `run` checks."""
    run, allocators = stage.executable.run, [allocator(slot.shape, slot.dtype) for slot in stage.outputs]
    if order is None and not stage.checks_indices:
        (allocate,) = allocators

        def single(arrays: Sequence[Any], out: Any) -> Any:
            if out is None:
                out = allocate()
            elif not _is_free(out, arrays):
                return None
            return out if run(*arrays, out) else None

        return single

    def call(arrays: Sequence[Any], out: Any) -> Any:
        if out is not None:
            return None
        results, faults = [allocate() for allocate in allocators], new_faults(stage)
        if not run(*arrays, *faults, *results):
            return None
        raise_fault(faults)
        return _in_order(results, order)

    return call


def _is_free(out: Any, arrays: Sequence[Any]) -> bool:
    is_writeable = type(out) is np.ndarray and out.flags.writeable
    return is_writeable and all(type(x) is np.ndarray and not np.may_share_memory(x, out) for x in arrays)


def _device_call(stage: Bound, order: Order) -> Direct:
    on_device, on_host, inputs = stage.executable.direct, _host_call(stage, order), len(stage.inputs)

    def call(arrays: Sequence[Any], out: Any) -> Any:
        if len(arrays) != inputs:
            return None
        if out is None:
            results = on_device(arrays)
        elif order is None:
            results = on_device((*arrays, out))
        elif type(out) is tuple and len(out) == len(order):
            results = on_device((*arrays, *(out[order.index(position)] for position in range(len(order)))))
        else:
            return None
        if results is None:
            return on_host(arrays, out) if all(type(x) is np.ndarray for x in arrays) else None
        return _in_order(results, order)

    return call


def _staged_call(runner: Runner, backend: Backend, given: Given, order: Order) -> Direct:
    """For a plan of several stages, on arrays that are in the device's memory."""
    slots = [slot.at(Lengths(given)) for slot in runner.plan.inputs]

    def is_whole(array: Any, slot: Slot) -> bool:
        return (
            is_on_device(array) and array.shape == slot.shape and array.dtype == slot.dtype and array.flags.c_contiguous
        )

    def call(arrays: Sequence[Any], out: Any) -> Any:
        if out is not None or len(arrays) != len(slots):
            return None
        if backend.shares_host_memory:
            if not (all(type(x) is np.ndarray for x in arrays) and all(map(Slot.fits, slots, arrays))):
                return None
            results = runner([x.view(slot.dtype) for slot, x in zip(slots, arrays, strict=True)], {}, HOST, given)
        elif arrays and all(map(is_whole, arrays, slots)):
            with (memory := backend.memory(arrays, True)):
                results = runner(list(map(memory.fitted, arrays, slots)), {}, memory, given)
        else:
            return None
        return _in_order(results, order)

    return call
