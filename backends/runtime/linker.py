"""Joins the plans of a program's kernels into one, and plans the memory that lies between them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tuner.backends.runtime.device import Array
from tuner.backends.runtime.plan import Launch, Plan, Slot


class Part(NamedTuple):
    """A plan, and the values that are its inputs and its output."""

    plan: Plan
    reads: Sequence[int]
    writes: int


class _Blocks:
    """A block of memory holds one value after another, and is as large as the largest of them."""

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
    """The plan that takes these values, and writes those. `fixed` values become its constants."""
    last_read = {value: number for number, part in enumerate(parts) for value in part.reads}
    names = {value: f"value{value}" for value in (*inputs, *outputs, *fixed)}
    constants = {names[value]: array for value, array in fixed.items() if value in last_read}
    slots: dict[int, Slot] = {}
    blocks, launches, sizes = _Blocks(), [], dict[str, int]()
    for number, (plan, reads, writes) in enumerate(parts):
        if writes not in names:
            names[writes] = blocks.take(plan.output.nbytes)
        arrays = list(zip((*plan.inputs, plan.output), (*reads, writes), strict=True))
        slots |= {value: slot._replace(name=names[value]) for slot, value in arrays}
        temporaries = {slot.name: blocks.take(slot.nbytes) for slot in plan.temporaries}
        own = {name: f"{name}.{number}" for name in (*plan.constants, *plan.sizes)}
        constants |= {own[name]: table for name, table in plan.constants.items()}
        sizes |= {own[name]: size for name, size in plan.sizes.items()}
        renamed = {slot.name: names[value] for slot, value in arrays} | temporaries | own
        for kernel, inner in plan.launches:
            launches.append(Launch(kernel, renamed | {name: renamed[slot] for name, slot in inner.items()}))
        blocks.free += temporaries.values()
        blocks.free += [names[value] for value in reads if last_read[value] == number and names[value] in blocks.sizes]
    return Plan(
        inputs=tuple(slots[value] for value in inputs),
        output=slots[outputs[-1]],
        launches=tuple(launches),
        temporaries=tuple(Slot(name, (nbytes,), "uint8") for name, nbytes in blocks.sizes.items()),
        constants=constants,
        sizes=sizes,
        earlier_outputs=tuple(slots[value] for value in outputs[:-1]),
    )
