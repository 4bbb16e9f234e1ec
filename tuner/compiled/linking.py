"""Links a program's kernels into one plan, so that a run is one native call."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Protocol

from tuner.backends.runtime.control import control_plan
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.linker import Part, link
from tuner.backends.runtime.plan import Body, Plan
from tuner.passes.program import Flow, Program, Scope
from tuner.templates.scheduling.algorithm import Packing


class Planned(Protocol):
    """What linking needs of a kernel."""

    @property
    def plan(self) -> Plan: ...

    @property
    def packings(self) -> Mapping[int, Packing]: ...


def with_packed_weights(
    program: Program,
    kernels: Sequence[Planned],
    pack: Callable[[Packing, Array], Array] = lambda packing, weights: packing.pack(weights),
) -> Program:
    """The program with its weights packed for its kernels' algorithms. It takes over the given program's constants.

    Each weight is dropped as soon as its last reader has packed it, so that a model is never in memory twice.
    """
    constants, steps, packed = program.constants, [], dict[tuple[int, Packing], int]()
    readers = Counter(number for step in program.steps for number in step.reads)
    readers.update(number for flow in program.flows for number, _ in flow.reads)
    first_unused = program.value_count
    for step, kernel in zip(program.steps, kernels, strict=True):
        reads = list(step.reads)
        for position, packing in kernel.packings.items():
            if (key := (weights := reads[position], packing)) not in packed:
                packed[key] = first_unused + len(packed)
                constants[packed[key]] = pack(packing, constants[weights])
            reads[position] = packed[key]
            readers[weights] -= 1
            if not readers[weights]:
                del constants[weights]
        steps.append(step._replace(reads=tuple(reads)))
    return replace(program, steps=tuple(steps))


def parts_of(program: Program, kernels: Sequence[Planned], order: Sequence[int | Flow]) -> list[Part]:
    """One part to link for each step, loop and branch."""

    def part(each: int | Flow) -> Part:
        if isinstance(each, int):
            return Part(kernels[each].plan, program.steps[each].reads, program.steps[each].writes, each)
        bodies = [_body(program, kernels, scope) for scope in each.bodies]
        inputs, outputs = ([slot for _, slot in pairs] for pairs in (each.reads, each.writes))
        plan = control_plan(bodies, each.repeat, inputs, outputs, each.found)
        return Part(plan, [number for number, _ in each.reads], [number for number, _ in each.writes])

    return list(map(part, order))


def _body(program: Program, kernels: Sequence[Planned], scope: Scope) -> Body:
    plan, reads, writes, _ = _joined(program, parts_of(program, kernels, scope.order), scope.arguments, scope.results)
    return Body(plan, tuple(map(scope.arguments.index, reads)), tuple(map(writes.index, scope.results)), scope.checks)


def _joined(program: Program, parts: Sequence[Part], arguments: Collection[int], results: Collection[int]) -> Part:
    inputs = tuple(sorted({n for part in parts for n in part.reads if n in arguments}))
    outputs = tuple(n for part in parts for n in part.writes if n in results)
    if len(parts) == 1 and not program.flows and parts[0].reads == inputs:
        return parts[0]
    return Part(link(parts, inputs, outputs, program.constants, program.typical[0].lengths), inputs, outputs)


def linked(program: Program, kernels: Sequence[Planned]) -> Part:
    """The steps as one plan, which reads the arguments, and writes the results."""
    parts = parts_of(program, kernels, program.order)
    return _joined(program, parts, range(len(program.arguments)), dict(program.results))
