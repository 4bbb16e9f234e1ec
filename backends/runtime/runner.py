"""Runs a Plan, and allocates its outputs.

A backend runs launches back to back, with no way to wait for a count. So a plan is cut into stages at each
`Wait`, and the runner holds the temporaries that one stage hands to a later one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np

from tuner.backends.ir.sizes.lengths import Evaluator, Lengths
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.device import Array, Backend, Executable, Loaded
from tuner.backends.runtime.linker import with_choices
from tuner.backends.runtime.memory import HOST, Memory, is_on_device
from tuner.backends.runtime.plan import FAULT, BindCount, Check, Nested, Plan, Repeat, Slot, Step, Wait
from tuner.errors import ArgumentError, IndexRangeError

KEPT_SIZES = 64
Given = tuple[tuple[Size, int], ...]
"""The length of each `Dim`."""


class Bound(NamedTuple):
    """A stage, ready to run at one set of lengths."""

    executable: Executable
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]  # with their lengths in this call
    checks_indices: bool


class _Stage(NamedTuple):
    plan: Plan
    bound: Callable[[Given], Bound]
    then: Wait | None
    bodies: Sequence["Runner"]  # of a `Nested` step


class Runner:
    def __init__(
        self,
        backend: Backend,
        plan: Plan,
        trial: bool = False,
        checks: Sequence[Check] = (),
        clock: Array | None = None,
    ) -> None:
        """Each of the `checks` is made as soon as its lengths are known. A `trial` ignores out-of-range indices.

        See `Backend.load` for the `clock`.
        """
        self.plan, self._trial, self._stages = plan, trial, list[_Stage]()
        for number, (part, then) in enumerate(_stages(plan)):
            later = {dim for wait in plan.waits[number:] for dim in wait.dims}
            ready = [check for check in checks if not check.needs_any(later)]
            checks = [check for check in checks if check.needs_any(later)]
            nested = then.bodies if isinstance(then, Nested) else ()
            bodies = [Runner(backend, body.plan, trial, body.checks, clock) for body in nested]
            binder = _Binder(part, partial(backend.load, trial=trial, clock=clock), ready)
            self._stages.append(_Stage(part, lru_cache(KEPT_SIZES)(binder), then, bodies))
        readers = Counter(slot.name for stage in self._stages for slot in stage.plan.inputs)
        self._read_again = [slot.name for slot in plan.inputs if readers[slot.name] > 1]  # these go to a device once

    def bound(self, given: Given = ()) -> Bound:
        """The first stage, which is the whole plan unless that waits for a count."""
        return self._stages[0].bound(given)

    def __call__(
        self, inputs: Sequence[Any], offered: Mapping[int, Any] = {}, memory: Memory = HOST, given: Given = ()
    ) -> list[Any]:
        """The outputs, for inputs that fit their slots.

        An output is written straight into the array that is `offered` for its position, if that fits.
        """
        if len(self._stages) == 1:
            return self._run_stage(self.bound(given), inputs, offered, memory)
        arrays, _ = self._run_stages(inputs, offered, memory, given)
        return [arrays[slot.name] for slot in self.plan.outputs]

    def timer(
        self,
        inputs: Sequence[Array],
        output_sets: Sequence[Sequence[Array]],
        copies: Iterator[Mapping[int, Array]] | None = None,
    ) -> Callable[[int], float]:
        """See `Executable.timer`. Runs alternate between `output_sets`, whose shapes must match these inputs.

        In a plan of one stage, each run replaces some inputs, by position, with the next of the `copies`.
        """
        plan, timers = self.plan, []
        held, stages = self._run_stages(inputs, {}, HOST, ()) if plan.counts else ({}, [self.bound()])
        names = [slot.name for slot in (*plan.inputs, *plan.outputs)]
        array_sets = [held | dict(zip(names, (*inputs, *outputs), strict=True)) for outputs in output_sets]
        for stage in stages:
            calls: Iterator[list[Any]] = cycle([_arguments(stage, arrays) for arrays in array_sets])
            if copies and not plan.counts:
                calls = ([own.get(n, x) for n, x in enumerate(call)] for call, own in zip(calls, copies, strict=False))
            timers.append(stage.executable.timer(calls))
        return timers[0] if len(timers) == 1 else lambda runs: sum(timer(runs) for timer in timers)

    def _run_stages(
        self, inputs: Sequence[Any], offered: Mapping[int, Any], memory: Memory, given: Given
    ) -> tuple[dict[str, Any], list[Bound]]:
        """Returns every array that outlives a stage, by name, and the stages."""
        arrays = {slot.name: array for slot, array in zip(self.plan.inputs, inputs, strict=True)}
        arrays |= {name: memory.placed(arrays[name]) for name in self._read_again}
        targets, stages = {self.plan.outputs[position].name: array for position, array in offered.items()}, []
        for plan, bound, then, bodies in self._stages:
            stages.append(bound(given))
            if plan.steps or plan.outputs:
                own = {n: targets[slot.name] for n, slot in enumerate(plan.outputs) if slot.name in targets}
                outputs = self._run_stage(stages[-1], [arrays[slot.name] for slot in plan.inputs], own, memory)
                arrays.update(zip([slot.name for slot in plan.outputs], outputs, strict=True))
            if isinstance(then, BindCount):
                given += ((then.dim, memory.last_of(arrays[then.slot])),)
            elif then:
                read = [arrays[name] if name in arrays else self.plan.constants[name] for name in then.inputs]
                if then.repeat:
                    outputs = _repeated(then, then.repeat, bodies[0], read, memory, given)
                else:
                    number = int(not memory.fetch(read[0]))
                    outputs = _run_body(then, number, bodies[number], read[1:], memory, given)
                arrays.update(zip([slot.name for slot in then.outputs], outputs, strict=True))
                given += _found(then, outputs)
        return arrays, stages

    def _run_stage(self, stage: Bound, inputs: Sequence[Any], offered: Mapping[int, Any], memory: Memory) -> list[Any]:
        if memory is not HOST and not offered and (made := stage.executable.direct(inputs)):
            return made
        outputs = [
            memory.fitted(offered[position], slot)
            if position in offered and memory.fits(offered[position], slot)
            else memory.empty(slot.shape, slot.dtype)
            for position, slot in enumerate(stage.outputs)
        ]
        faults = new_faults(stage)
        if not stage.executable.run(*inputs, *faults, *outputs):
            raise AssertionError("an array does not fit its slot")
        if not self._trial:
            raise_fault(faults)
        return outputs


def _found(step: Nested, outputs: Sequence[Any]) -> Given:
    """The lengths that these, the step's first outputs, give."""
    return tuple([(dim, outputs[n].shape[axis]) for dim, n, axis in step.found if n < len(outputs)])


def _copied(array: Any, memory: Memory) -> Any:
    copy = (memory if is_on_device(array) else HOST).empty(array.shape, array.dtype.name)
    memory.copy(copy, array)
    return copy


def _run_body(
    step: Nested, number: int, runner: Runner, arguments: Sequence[Any], memory: Memory, given: Given
) -> list[Any]:
    """A body's results, each in an array of its own."""
    _, reads, writes, _ = step.bodies[number]
    outputs = runner([arguments[position] for position in reads], {}, memory, given)
    return [_copied(outputs[n], memory) if n in writes[:place] else outputs[n] for place, n in enumerate(writes)]


def _repeated(
    step: Nested, repeat: Repeat, runner: Runner, inputs: Sequence[Any], memory: Memory, given: Given
) -> list[Any]:
    """Runs a loop, and returns its outputs."""
    count, others, lengths = repeat.states, repeat.states + repeat.scanned, Lengths(given)
    states, stacked = inputs[:count], list[list[Any]]()
    while len(stacked) < lengths[repeat.most] and (not repeat.tests or memory.fetch(states[0])):
        rows = (_row(array, len(stacked), memory) for array in inputs[count:others])
        fitted = (memory.fitted(row, Slot("", row.shape, row.dtype.name)) for row in rows)
        results = _run_body(step, 0, runner, [*states, *fitted, *inputs[others:]], memory, given + _found(step, states))
        states = results[:count]
        stacked.append(results[count:])
    outputs = list(states) if stacked else [_copied(state, memory) for state in states]
    for dim, n, axis in step.found:
        lengths[dim] = outputs[n].shape[axis] if n < count else _stacked_length(stacked, n - count, axis)
    for n, slot in enumerate(step.outputs[count:]):
        outputs.append(memory.empty(lengths.of(slot.shape), slot.dtype))
        for number, results in enumerate(stacked):
            if results[n].shape != stacked[0][n].shape:
                raise ArgumentError(
                    f"a loop's result has shape {results[n].shape} in iteration {number}, and {stacked[0][n].shape} in "
                    "the first, so it cannot be stacked. Results of varying shapes must be joined in a state"
                )
            memory.copy(_row(outputs[-1], number, memory), results[n])
    return outputs


def _stacked_length(stacked: Sequence[Sequence[Any]], result: int, axis: int) -> int:
    return stacked[0][result].shape[axis - 1] if axis and stacked else len(stacked)


def _row(array: Any, number: int, memory: Memory) -> Any:
    return memory.viewed(array[number : number + 1] if array.size else array, array.shape[1:], array.dtype)


def new_faults(stage: Bound) -> list[Array]:
    """The error buffer, if the stage takes one."""
    return [np.zeros(FAULT.shape, FAULT.dtype)] if stage.checks_indices else []


def raise_fault(faults: Sequence[Array]) -> None:
    if faults and faults[0][0]:
        raise IndexRangeError.of(*faults[0][1:].tolist())


def _load(load: Callable[[Plan], Loaded], plan: Plan, chosen: tuple[Plan, ...]) -> tuple[Plan, Loaded]:
    plan = with_choices(plan, chosen) if chosen else plan
    return plan, load(plan)


class _Binder:
    """Binds one stage to lengths."""

    def __init__(self, plan: Plan, load: Callable[[Plan], Loaded], checks: Sequence[Check]) -> None:
        self._plan, self._checks, self._sizes = plan, checks, Evaluator()
        self._margins = self._sizes.places(check.margin for check in checks)
        self._shapes = [self._sizes.places(slot.shape) for slot in plan.outputs]
        self._load = lru_cache(KEPT_SIZES)(partial(_load, load, plan))
        if not plan.choices:
            self._load(())

    def __call__(self, given: Given) -> Bound:
        values = self._sizes(lengths := Lengths(given))
        if min(margins := values[self._margins], default=0) < 0:
            raise next(check for check, n in zip(self._checks, margins, strict=True) if n < 0).error(lengths)
        plan, loaded = self._load(tuple([choice.plan_for(lengths) for choice in self._plan.choices]))
        outputs = [
            Slot(name, values[shape], dtype) for (name, _, dtype), shape in zip(plan.outputs, self._shapes, strict=True)
        ]
        return Bound(loaded(lengths), plan.inputs, outputs, plan.checks_indices)


def _arguments(stage: Bound, arrays: Mapping[str, Any]) -> list[Any]:
    inputs, outputs = ([arrays[slot.name] for slot in slots] for slots in (stage.inputs, stage.outputs))
    return [*inputs, *new_faults(stage), *outputs]


def _stages(plan: Plan) -> Iterator[tuple[Plan, Wait | None]]:
    """Splits a plan into stages at each `Wait`.

    A slot that outlives a stage is an output of the first stage or `Nested` step that uses it, and an input of later
    ones.
    """
    if not plan.waits:
        yield plan, None
        return
    stages: list[list[Step]] = [[]]
    for step in plan.steps:
        if isinstance(step, BindCount | Nested):
            stages.append([])
        else:
            stages[-1].append(step)
    used = [{name for step in stage for name in step.slots} for stage in stages]
    uses = Counter(name for names in (*used, *(wait.slots * 2 for wait in plan.waits)) for name in names)
    used[-1] |= {slot.name for slot in plan.outputs if not uses[slot.name]}  # no kernel writes an empty one
    ready, waiting = list(plan.inputs), [*plan.outputs, *(slot for slot in plan.temporaries if uses[slot.name] > 1)]
    for stage, names, then in zip(stages, used, [*plan.waits, None], strict=True):
        made = {slot.name: slot for slot in then.outputs} if isinstance(then, Nested) else {}
        needed = names.union(then.inputs) if isinstance(then, Nested) else names
        outputs = tuple(slot for slot in waiting if slot.name in needed)
        part = replace(
            plan,
            inputs=tuple(slot for slot in ready if slot.name in names),
            outputs=outputs,
            steps=tuple(stage),
            temporaries=tuple(slot for slot in plan.temporaries if slot.name in names and uses[slot.name] == 1),
            tables=tuple(slot for slot in plan.tables if slot.name in names),
            constants={name: table for name, table in plan.constants.items() if name in names},
        )
        ready = [*ready, *outputs, *made.values()]
        waiting = [slot for slot in waiting if slot.name not in needed and slot.name not in made]
        yield part, then
