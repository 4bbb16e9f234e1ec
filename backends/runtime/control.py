"""The plans of loops and branches.

Where every length is known beforehand, the bodies become blocks that the backend runs by itself. Otherwise the plan
is one `Nested` step.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tuner.backends.ir.sizes.functions import is_at_least
from tuner.backends.ir.sizes.symbols import Size
from tuner.backends.runtime.linker import extended
from tuner.backends.runtime.plan import Block, Body, Copy, Found, Nested, Plan, Repeat, Slot


def control_plan(
    bodies: Sequence[Body],
    repeat: Repeat | None,
    inputs: Sequence[Slot],
    outputs: Sequence[Slot],
    found: Sequence[Found],
) -> Plan:
    """See `Nested` for what the arguments mean."""
    frame = Plan(tuple(inputs), tuple(outputs))
    if found or any(body.checks or body.plan.waits or body.plan.choices for body in bodies):
        step = Nested(tuple(bodies), repeat, tuple(slot.name for slot in inputs), frame.outputs, tuple(found))
        return replace(frame, steps=(step,))
    return _loop(frame, bodies[0], repeat) if repeat else _branch(frame, bodies)


def _with_body(
    plan: Plan, body: Body, arguments: Sequence[Slot], targets: Sequence[Slot], when: Size = 1
) -> tuple[Plan, list[Any]]:
    """The plan with the body's memory and constants, and the body's steps. `targets` receive its outputs."""
    names = {slot.name: arguments[position].name for slot, position in zip(body.plan.inputs, body.reads, strict=True)}
    names |= {slot.name: target.name for slot, target in zip(body.plan.outputs, targets, strict=True)}
    longer = extended(plan, body.plan, names, when)
    return replace(longer, steps=plan.steps), list(longer.steps[len(plan.steps) :])


def _branch(plan: Plan, bodies: Sequence[Body]) -> Plan:
    """Each body writes straight into the outputs."""
    for body, wanted in zip(bodies, (True, False), strict=True):
        targets = [plan.outputs[body.writes.index(position)] for position in range(len(body.plan.outputs))]
        plan, steps = _with_body(plan, body, plan.inputs[1:], targets)
        repeats = [(targets[position], slot) for position, slot in zip(body.writes, plan.outputs, strict=True)]
        steps += [Copy(first.name, slot.name, slot.nbytes) for first, slot in repeats if first != slot]
        plan = replace(plan, steps=(*plan.steps, Block(tuple(steps), 1, plan.inputs[0].name, wanted)))
    return plan


def _loop(plan: Plan, body: Body, repeat: Repeat) -> Plan:
    """The states live in the outputs. The body writes temporaries, which are copied once it has read all it needs."""
    count, others = repeat.states, repeat.states + repeat.scanned
    states, scanned = plan.outputs[:count], plan.inputs[count:others]
    rows = [Slot(f"row{n}", slot.shape[1:], slot.dtype) for n, slot in enumerate(scanned)]
    results = [slot._replace(name=f"result{n}") for n, slot in enumerate(body.plan.outputs)]
    arguments, runs = [*states, *rows, *plan.inputs[others:]], is_at_least(repeat.most, 1)
    plan, steps = _with_body(replace(plan, temporaries=(*rows, *results)), body, arguments, results, runs)
    before = [Copy(slot.name, row.name, row.nbytes, row.nbytes) for slot, row in zip(scanned, rows, strict=True)]
    after = [
        Copy(result.name, slot.name, result.nbytes, 0, result.nbytes if n >= count else 0)
        for n, (slot, result) in enumerate(zip(plan.outputs, map(results.__getitem__, body.writes), strict=True))
    ]
    first = [Copy(slot.name, state.name, state.nbytes) for slot, state in zip(plan.inputs, states, strict=False)]
    block = Block((*before, *steps, *after), repeat.most, states[0].name if repeat.tests else None)
    return replace(plan, steps=(*first, block))
