"""Joins the plans of a program's kernels into one, and assigns memory to the intermediate values."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple, assert_never

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import BindCount, Launch, Plan, Slot, Step


class Part(NamedTuple):
    """A plan, and the values that are its inputs and its outputs."""

    plan: Plan
    reads: Sequence[int]
    writes: Sequence[int]


class _Blocks:
    """Reusable memory blocks. Each holds one value after another, and is as large as the largest of them."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self.free: list[str] = []

    def take(self, nbytes: int) -> str:
        """The smallest free block that is large enough, else the largest, which grows."""
        fitting = [name for name in self.free if self.sizes[name] >= nbytes]
        if self.free:
            name = min(fitting, key=self.sizes.__getitem__) if fitting else max(self.free, key=self.sizes.__getitem__)
            self.free.remove(name)
        else:
            name = f"block{len(self.sizes)}"
        self.sizes[name] = max(nbytes, self.sizes.get(name, 0))
        return name


def link(parts: Sequence[Part], inputs: Sequence[int], outputs: Sequence[int], fixed: Mapping[int, Array]) -> Plan:
    """Joins the parts into one plan from `inputs` to `outputs`. `fixed` values become its constants."""
    last_read = {value: number for number, part in enumerate(parts) for value in part.reads}
    names = {value: f"value{value}" for value in (*inputs, *outputs, *fixed)}
    constants = {names[value]: array for value, array in fixed.items() if value in last_read}
    slots: dict[int, Slot] = {}
    blocks, steps, sizes, kept = _Blocks(), list[Step](), dict[str, int](), list[Slot]()
    for number, (plan, reads, writes) in enumerate(parts):
        for slot, value in zip(plan.outputs, writes, strict=True):
            names[value] = names.get(value) or blocks.take(slot.nbytes)
        counts = [step for step in plan.steps if isinstance(step, BindCount)]
        own = {name: f"{name}.{number}" for name in (*plan.constants, *plan.sizes, *itertools.chain(*counts))}
        arrays = list(zip((*plan.inputs, *plan.outputs), (*reads, *writes), strict=True))
        for slot, value in arrays:
            counted = slot.counted and slot.counted._replace(name=own[slot.counted.name])
            slots[value] = slot._replace(name=names[value], counted=counted)
        # The runner reads a count from its temporary, which therefore keeps its shape and its dtype.
        kept += [slot._replace(name=own[slot.name]) for slot in plan.temporaries if slot.name in own]
        temporaries = {slot.name: blocks.take(slot.nbytes) for slot in plan.temporaries if slot.name not in own}
        constants |= {own[name]: table for name, table in plan.constants.items()}
        sizes |= {own[name]: size for name, size in plan.sizes.items()}
        renamed = {slot.name: names[value] for slot, value in arrays} | temporaries | own
        steps += [_renamed(step, renamed) for step in plan.steps]
        blocks.free += temporaries.values()
        blocks.free += [names[value] for value in reads if last_read[value] == number and names[value] in blocks.sizes]
    return Plan(
        inputs=tuple(slots[value] for value in inputs),
        outputs=tuple(slots[value] for value in outputs),
        steps=tuple(steps),
        temporaries=(*(Slot(name, (nbytes,), "uint8") for name, nbytes in blocks.sizes.items()), *kept),
        constants=constants,
        sizes=sizes,
    )


def _renamed(step: Step, names: Mapping[str, str]) -> Step:
    match step:
        case Launch(kernel, inner):
            return Launch(kernel, {**names, **{name: names[slot] for name, slot in inner.items()}})
        case BindCount(name, slot):
            return BindCount(names[name], names[slot])
        case _:
            assert_never(step)
