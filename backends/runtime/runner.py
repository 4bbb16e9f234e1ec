"""Runs a Plan, and allocates its outputs.

A backend runs launches back to back, with no way to wait for a count. So a plan is cut into stages at each
`BindCount`, and the runner holds the temporaries that one stage hands to a later one.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, assert_never

import numpy as np

from tuner.backends.runtime.device import Array, Backend, Executable
from tuner.backends.runtime.memory import HOST, Memory
from tuner.backends.runtime.plan import FAULT, BindCount, Launch, Plan, Slot
from tuner.errors import IndexRangeError


class _Stage(NamedTuple):
    plan: Plan
    executable: Executable
    then: BindCount | None


class Runner:
    def __init__(self, backend: Backend, plan: Plan, trial: bool = False) -> None:
        """A `trial` runs on synthetic data, so it ignores out-of-range indices."""
        self.plan, self._trial = plan, trial
        self._stages = [_Stage(part, backend.load(part, trial), then) for part, then in _stages(plan)]

    @property
    def executable(self) -> Executable | None:
        """The executable that does a whole run; None if the plan waits for a count or checks indices."""
        return None if self.plan.binds_counts or self.plan.checks_indices else self._stages[0].executable

    def __call__(self, inputs: Sequence[Any], offered: Mapping[int, Any] = {}, memory: Memory = HOST) -> list[Any]:
        """The outputs, for inputs that fit their slots.

        An output is written straight into the array that is `offered` for its position, if that fits.
        """
        if len(self._stages) == 1:
            return self._run_stage(self._stages[0], inputs, offered, memory, {})
        arrays = self._run_stages(inputs, offered, memory)
        return [arrays[slot.name] for slot in self.plan.outputs]

    def timer(self, inputs: Sequence[Array], output_sets: Sequence[Sequence[Array]]) -> Callable[[int], float]:
        """See `Executable.timer`. Runs alternate between `output_sets`, whose shapes must match these inputs."""
        plan, timers = self.plan, []
        held = self._run_stages(inputs, {}, HOST) if plan.binds_counts else {}
        names = [slot.name for slot in (*plan.inputs, *plan.outputs)]
        array_sets = [held | dict(zip(names, (*inputs, *outputs), strict=True)) for outputs in output_sets]
        for stage in self._stages:
            timers.append(stage.executable.timer([_arguments(stage.plan, arrays) for arrays in array_sets]))
        return timers[0] if len(timers) == 1 else lambda runs: sum(timer(runs) for timer in timers)

    def _run_stages(self, inputs: Sequence[Any], offered: Mapping[int, Any], memory: Memory) -> dict[str, Any]:
        """Returns every array that outlives a stage, by name."""
        arrays = {slot.name: array for slot, array in zip(self.plan.inputs, inputs, strict=True)}
        targets = {self.plan.outputs[position].name: array for position, array in offered.items()}
        counts: dict[str, int] = {}
        for stage in self._stages:
            plan, _, then = stage
            own = (
                {n: targets[slot.name] for n, slot in enumerate(plan.outputs) if slot.name in targets}
                if targets
                else {}
            )
            outputs = self._run_stage(stage, [arrays[slot.name] for slot in plan.inputs], own, memory, counts)
            for slot, array in zip(plan.outputs, outputs, strict=True):
                arrays[slot.name] = array
            if then:
                counts[then.name] = int(memory.fetch(arrays[then.slot][-1:])[0])
        return arrays

    def _run_stage(
        self,
        stage: _Stage,
        inputs: Sequence[Any],
        offered: Mapping[int, Any],
        memory: Memory,
        counts: Mapping[str, int],
    ) -> list[Any]:
        outputs = []
        for position, slot in enumerate(stage.plan.outputs):
            shape = slot.shape_with(counts[slot.counted.name]) if slot.counted else slot.shape
            if position in offered and memory.fits(offered[position], exact := Slot(slot.name, shape, slot.dtype)):
                outputs.append(memory.fitted(offered[position], exact))
            else:
                outputs.append(memory.empty(shape, slot.dtype))
        faults = [np.zeros(FAULT.shape, FAULT.dtype)] if stage.plan.checks_indices else []
        if not stage.executable.run(*inputs, *faults, *outputs):
            raise AssertionError("an array does not fit its slot")
        if faults and faults[0][0] and not self._trial:
            raise IndexRangeError.of(*faults[0][1:].tolist())
        return outputs


def _arguments(plan: Plan, arrays: Mapping[str, Any]) -> list[Any]:
    slots = (*plan.inputs, *plan.written)
    return [np.zeros(FAULT.shape, FAULT.dtype) if slot is FAULT else arrays[slot.name] for slot in slots]


def _stages(plan: Plan) -> Iterator[tuple[Plan, BindCount | None]]:
    """Splits a plan into stages at each `BindCount`.

    A slot that outlives a stage is an output of the first stage that uses it, and an input of later ones.
    """
    if not plan.binds_counts:
        yield plan, None
        return
    launches: list[list[Launch]] = [[]]
    counts: list[BindCount] = []
    for step in plan.steps:
        match step:
            case Launch():
                launches[-1].append(step)
            case BindCount():
                counts.append(step)
                launches.append([])
            case _:
                assert_never(step)
    used = [{name for launch in stage for name in launch.slots} for stage in launches]
    uses = Counter([*(name for names in used for name in names), *(count.slot for count in counts)])
    used[-1] |= {slot.name for slot in plan.outputs if not uses[slot.name]}  # no kernel writes an empty one
    ready, waiting = list(plan.inputs), [*plan.outputs, *(slot for slot in plan.temporaries if uses[slot.name] > 1)]
    for stage, names, then in zip(launches, used, [*counts, None], strict=True):
        part = replace(
            plan,
            inputs=tuple(slot for slot in ready if slot.name in names),
            outputs=tuple(slot for slot in waiting if slot.name in names),
            steps=tuple(stage),
            temporaries=tuple(slot for slot in plan.temporaries if slot.name in names and uses[slot.name] == 1),
            constants={name: table for name, table in plan.constants.items() if name in names},
        )
        ready, waiting = [*ready, *part.outputs], [slot for slot in waiting if slot.name not in names]
        yield part, then
