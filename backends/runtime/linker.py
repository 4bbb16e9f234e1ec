"""Joins the plans of a program's kernels into one, and assigns memory to the intermediate values."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, assert_never

from tuner.backends.ir.sizes.functions import either, upper_bound
from tuner.backends.ir.sizes.lengths import Lengths
from tuner.backends.ir.sizes.symbols import Dim, Size, dims_of
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import BindCount, Block, Choose, Copy, Launch, Nested, Plan, Slot, Step


class Part(NamedTuple):
    """A plan, and the values that are its inputs and its outputs."""

    plan: Plan
    reads: Sequence[int]
    writes: Sequence[int]
    owner: int | None = None  # for its launches; with None they keep theirs


class _Blocks:
    """Reusable memory blocks. Each holds one value after another, and is as large as the largest of them."""

    def __init__(self, typical: Lengths) -> None:
        self.sizes: dict[str, Size] = {}
        self.free: list[str] = []
        self.unknown: dict[str, set[Dim]] = {}  # the counts that are still to be found when each is allocated
        self._typical = typical

    def take(self, nbytes: Size, unknown: set[Dim]) -> str:
        """The smallest free block that is large enough, else the largest, which grows."""
        typical, dims = self._typical, dims_of([nbytes])
        free = {name: typical[self.sizes[name]] for name in self.free if self.unknown[name].isdisjoint(dims)}
        if free:
            fitting = [name for name in free if free[name] >= typical[nbytes]]
            name = min(fitting, key=free.__getitem__) if fitting else max(free, key=free.__getitem__)
            self.free.remove(name)
        else:
            name = f"block{len(self.sizes)}"
            self.unknown[name] = unknown
        self.sizes[name] = upper_bound(self.sizes.get(name, 0), nbytes)
        return name


def link(
    parts: Sequence[Part],
    inputs: Sequence[int],
    outputs: Sequence[int],
    fixed: Mapping[int, Array],
    typical: Lengths | None = None,
) -> Plan:
    """Joins the parts into one plan from `inputs` to `outputs`. `fixed` values become its constants.

    Memory is shared in the way that suits the `typical` lengths.
    """
    last_read = {value: number for number, part in enumerate(parts) for value in part.reads}
    names = {value: f"value{value}" for value in (*inputs, *outputs, *fixed)}
    constants = {names[value]: array for value, array in fixed.items() if value in last_read}
    slots: dict[int, Slot] = {}
    blocks, steps, kept = _Blocks(Lengths(typical or {})), list[Step](), list[Slot]()
    tables: list[Slot] = []
    unknown = {dim for part in parts for wait in part.plan.waits for dim in wait.dims}
    # The runner hands whole arrays to a nested plan, and takes new ones from it, so those are not in shared blocks.
    nested = (part for part in parts if any(isinstance(step, Nested) for step in part.plan.steps))
    apart = {value for part in nested for value in (*part.reads, *part.writes)} - names.keys()
    for number, (plan, reads, writes, owner) in enumerate(parts):
        own = {name: f"{name}.{number}" for name in (*plan.constants, *(count.slot for count in plan.counts))}
        own |= {slot.name: f"{slot.name}.{number}" for slot in plan.tables}
        tables += [slot._replace(name=own[slot.name]) for slot in plan.tables]
        # The runner reads a count from its temporary, which therefore keeps its shape and its dtype.
        kept += [slot._replace(name=own[slot.name]) for slot in plan.temporaries if slot.name in own]
        temporaries = {s.name: blocks.take(s.nbytes, unknown) for s in plan.temporaries if s.name not in own}
        unknown = unknown - {dim for wait in plan.waits for dim in wait.dims}
        for slot, value in zip(plan.outputs, writes, strict=True):
            if value in apart:
                names[value] = f"value{value}"
                kept.append(slot._replace(name=names[value]))
            names[value] = names.get(value) or blocks.take(slot.nbytes, unknown)
        arrays = list(zip((*plan.inputs, *plan.outputs), (*reads, *writes), strict=True))
        slots |= {value: slot._replace(name=names[value]) for slot, value in arrays}
        constants |= {own[name]: table for name, table in plan.constants.items()}
        renamed = {slot.name: names[value] for slot, value in arrays} | temporaries | own
        steps += [_renamed(step, renamed, owner) for step in plan.steps]
        blocks.free += temporaries.values()
        spent = (names[value] for value in dict.fromkeys(reads) if last_read[value] == number)
        blocks.free += [name for name in spent if name in blocks.sizes]
    return Plan(
        inputs=tuple(slots[value] for value in inputs),
        outputs=tuple(slots[value] for value in outputs),
        steps=tuple(steps),
        temporaries=(*(Slot(name, (nbytes,), "uint8") for name, nbytes in blocks.sizes.items()), *kept),
        constants=constants,
        tables=tuple(tables),
    )


def extended(plan: Plan, other: Plan, names: Mapping[str, str], when: Size = 1, owner: int | None = None) -> Plan:
    """The plan, followed by the steps of another, which run where `when` is 1. `names` maps its arrays to ours."""
    named = (*other.constants, *(slot.name for slot in (*other.temporaries, *other.tables)))
    own = {name: f"{name}+{len(plan.steps)}" for name in named}
    steps = (_renamed(step, {**names, **own}, owner) for step in other.steps)

    def where_run(slots: Sequence[Slot]) -> Iterator[Slot]:
        return (Slot(own[name], (either(when, math.prod(shape), 0),), dtype) for name, shape, dtype in slots)

    return replace(
        plan,
        steps=(*plan.steps, *(_only_where(when, step) for step in steps)),
        temporaries=(*plan.temporaries, *where_run(other.temporaries)),
        tables=(*plan.tables, *where_run(other.tables)),
        constants={**plan.constants, **{own[name]: table for name, table in other.constants.items()}},
    )


def with_choices(plan: Plan, chosen: Sequence[Plan]) -> Plan:
    """The plan, with each `Choose` replaced by the plan that it has chosen."""
    result, remaining = replace(plan, steps=()), iter(chosen)
    for step in plan.steps:
        if isinstance(step, Choose):
            result = extended(result, next(remaining), step.renamed, owner=step.owner)
        else:
            result = replace(result, steps=(*result.steps, step))
    return result


def _only_where(when: Size, step: Step) -> Any:
    match step:
        case Launch():
            return step._replace(when=either(when, step.when, 0))
        case Copy():
            return step._replace(nbytes=either(when, step.nbytes, 0))
        case Block(steps, most):  # the launches that fill tables are taken out of it, so they need the condition too
            return step._replace(steps=tuple(_only_where(when, each) for each in steps), most=either(when, most, 0))
    return step


def _renamed(step: Step, names: Mapping[str, str], owner: int | None) -> Any:
    if owner is not None and isinstance(step, Launch | Choose):
        step = step._replace(owner=owner)
    match step:
        case Launch():
            slots = (names.get(slot, slot) for slot in step.slots)  # the error buffer has one name everywhere
            return step._replace(renamed=dict(zip(step.signature.buffers, slots, strict=True)))
        case Copy(source, target):
            return step._replace(source=names[source], target=names[target])
        case Block(steps, _, flag):
            return step._replace(steps=tuple(_renamed(each, names, owner) for each in steps), flag=flag and names[flag])
        case Choose(_, inner):
            return step._replace(renamed={name: names[slot] for name, slot in inner.items()})
        case BindCount():
            return step._replace(slot=names[step.slot])
        case Nested(_, _, inputs, outputs):
            renamed = tuple(slot._replace(name=names[slot.name]) for slot in outputs)
            return step._replace(inputs=tuple(names[name] for name in inputs), outputs=renamed)
        case _:
            assert_never(step)
