"""The kernels of a program's open part, planned for each new size from code that was built in advance."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache

from tuner.backends.ir import grammar as ir
from tuner.backends.ir.printer import format_kernel
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Launch, Plan
from tuner.backends.targets import Target, backend_for
from tuner.compiled.kernel import Kernel
from tuner.compiled.linking import with_packed_weights
from tuner.database.choosing.lookup import Choice, none_right
from tuner.database.records import Task
from tuner.errors import NotTunedError, TunerError
from tuner.passes.program import Program, Rest
from tuner.templates.operators.workload import Shape, Workload
from tuner.templates.registry import schedule_for
from tuner.templates.resize.any_size import any_size_plan
from tuner.templates.scheduling.space import Config

_SMALL, _LARGE = 96, 12_000

_code = lru_cache(maxsize=256)(format_kernel)


def steady_config(workload: Workload, device: Device, choice: Choice) -> Config:
    """The chosen config, or else the default, fitted to a steady kernel (one whose code nearly all sizes share).

    A config is skipped if it is recorded as wrong, either before or after the fitting.
    """
    schedule, space = schedule_for(workload, device), schedule_for(workload, device, steady=True).space
    for config in (choice.config, None):
        fitted = space.fit(config or {})
        if fitted not in choice.wrong and (config or schedule.space.default) not in choice.wrong:
            return fitted
    raise none_right(schedule)


class OpenSizes:
    """A size gets the fast kernel if its code is cached, and else the slow one that takes any size.

    It compiles only if neither kernel is cached.
    """

    def __init__(self, rest: Rest, shown: Sequence[Kernel], target: Target) -> None:
        """`shown` are the kernels for the placeholder length. Sizes with no wrong answer use their configs."""
        self._rest, self._shown, self._target, self._backend = rest, shown, target, backend_for(target)
        self._configs = {kernel.workload.structure: kernel.config for kernel in shown}
        self._restricted = {task: choice for kernel in shown for task, choice in kernel._choice.other_sizes}
        self._built: dict[str, ir.Kernel] = {}

    def after(self, rest: Rest) -> "OpenSizes":
        """The planner for a later open part, which depends on a count that this part computes."""
        return OpenSizes(rest, self._shown, self._target)

    def prepare(self) -> None:
        """Builds the code that sizes of each kind need: small and large, tall and wide, and a batch of one."""
        for program in self._examples():
            for step in program.steps:
                with suppress(NotTunedError):  # only a call with this size has to fail
                    self._keep(self._fast(step.workload))
                if slow := self._slow(step.workload):
                    self._keep(slow)

    def _examples(self) -> Iterator[Program]:
        rest = self._rest
        axes = max(spec.shape.count(None) for spec in rest.inputs.values())
        usual = [rest.placeholder_length] * axes
        kinds = [usual, [_SMALL] * axes, [1, *usual[1:]], [*usual[:-2], _LARGE, _LARGE][-axes:]]
        kinds += [[_LARGE if axis == large else _SMALL for axis in range(axes)] for large in range(axes)]
        for lengths in kinds:
            with suppress(TunerError):
                yield rest.program(rest.shapes(lengths.__getitem__))

    def planned(self, shapes: tuple[Shape, ...]) -> tuple[Program, list[Kernel]]:
        program = self._rest.program(shapes)
        kernels = [
            Kernel(s.workload, self._target, Choice("default"), plan=self._choose(s.workload)) for s in program.steps
        ]
        return with_packed_weights(program, kernels), kernels

    def _choose(self, workload: Workload) -> Plan:
        fast = self._fast(workload)
        if not self._is_built(fast) and (slow := self._slow(workload)) and self._is_built(slow):
            return self._keep(slow)
        return self._keep(fast)

    def _fast(self, workload: Workload) -> Plan:
        device, config = self._backend.device, self._configs.get(workload.structure, {})
        if self._restricted and (own := self._restricted.get(Task.of(schedule_for(workload, device)))):
            config = steady_config(workload, device, own)
        schedule = schedule_for(workload, device, steady=True)
        return schedule.plan(schedule.space.fit(config))

    def _slow(self, workload: Workload) -> Plan | None:
        return None if 0 in workload.output.shape else any_size_plan(workload, self._backend.device)

    def _is_built(self, plan: Plan) -> bool:
        return all(_code(kernel) in self._built for kernel in plan.kernels)

    def _keep(self, plan: Plan) -> Plan:
        """Builds the plan, reusing the kernel objects that were built before, since the backend caches by identity."""
        steps = tuple(
            step._replace(kernel=self._built.setdefault(_code(step.kernel), step.kernel))
            if isinstance(step, Launch) and isinstance(step.kernel, ir.Kernel)
            else step
            for step in plan.steps
        )
        plan = replace(plan, steps=steps)
        self._backend.build(plan)
        return plan
