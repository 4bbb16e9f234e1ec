"""Injective operators on work-groups: a grid of columns and rows, with a few vectors for each work-item."""

import math
from dataclasses import dataclass

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.grammar import Index, Kernel, Type
from tuner.backends.ir.sizes.symbols import content
from tuner.templates.fusion.accessor import Writer
from tuner.templates.injective.family import InjectiveAlgorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.knobs import pick_group
from tuner.templates.scheduling.loop_features import LoopFeatures
from tuner.templates.scheduling.loops import ceil_div, round_up, unflatten, vector_or_scalars
from tuner.templates.scheduling.space import Pick


@dataclass(frozen=True)
class Knobs:
    lanes: int
    items: int
    interleaved: bool
    group: tuple[int, int]


@dataclass(frozen=True)
class Layout:
    name: str
    index_type: Type
    result: Writer
    outer: tuple[Index, ...]
    length: Index
    knobs: Knobs


class GpuInjective(InjectiveAlgorithm[Knobs]):
    name = "injective"

    def applies(self) -> bool:
        return bool(self.device.groups)

    def knobs(self, pick: Pick) -> Knobs:
        *outer, row = self.extents
        length = self.typical(row)
        assert self.device.groups
        lockstep = self.device.groups.lockstep
        native = min(self.native_lanes, 16)
        # A GPU loads a vector in one access only if it is aligned, as it is when every row holds whole vectors.
        aligned = native if not outer or not lockstep else math.gcd(native, content(row))
        lanes = pick("lanes", (1, 2, 4, 8, 16), aligned, lambda n: n <= length)
        wanted = min(4, native // lanes) if lockstep and length >= 256 else 1
        items = pick("items", (1, 2, 4, 8, 16), max(1, wanted), lambda n: n * lanes <= length)
        # If interleaved, adjacent work-items access adjacent vectors; otherwise each has a contiguous range.
        interleaved = pick("interleaved", (False, True), lockstep, lambda i: items > 1 or not i)
        group = pick_group(pick, self.device, ceil_div(row, lanes * items), math.prod(outer))
        return Knobs(lanes, items, interleaved, group)

    def loop_features(self, knobs: Knobs) -> LoopFeatures:
        *outer, length = self.extents
        (across, down), vectors = knobs.group, self.elements / knobs.lanes
        return LoopFeatures(
            operations=vectors
            * (ceil_div(knobs.lanes, self.native_lanes) * len(self.workload.nodes) + 8 / knobs.items),
            vector_bytes=self.workload.output.nbytes / vectors,
            inner_iterations=knobs.items,
            tasks=ceil_div(length, knobs.lanes * knobs.items * across) * ceil_div(math.prod(outer), down),
            group=across * down,
        )

    def kernel(self, knobs: Knobs, binder: Binder, name: str) -> Kernel:
        *outer, length = self.extents
        result = Writer.bind(self.formula, self.outputs, self.groups)
        return _kernel(Layout(name, binder.index_type, result, tuple(outer), length, knobs))


def _kernel(layout: Layout) -> Kernel:
    k, knobs, result = Builder(layout.name, layout.index_type), layout.knobs, layout.result
    width = knobs.group[0] if knobs.interleaved else 1
    columns = round_up(ceil_div(layout.length, knobs.lanes * knobs.items), width)
    with k.grid((columns, math.prod(layout.outer)), knobs.group) as (column, row):
        at = unflatten(k, row, layout.outer)
        with k.loop("item", 0, knobs.items, unroll=knobs.items) as item:
            vector = (column // width * knobs.items + item) * width + column % width
            for x, lanes in vector_or_scalars(k, k.let(vector * knobs.lanes), layout.length, knobs.lanes):
                result.store(k, result.target.position([*at, x]), result.values(k, [*at, x], lanes))
    return k.finish()
