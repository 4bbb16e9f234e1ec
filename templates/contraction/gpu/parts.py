"""Splits a product's depth among work-groups, where its results are too few to fill the device.

Each part stores its sums. A second launch adds them and applies the epilogue. Its order is fixed, so every run gives
the same bits.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import minimum, select, zeros
from tuner.backends.ir.grammar import Buffer, Index, Kernel, Type
from tuner.backends.ir.sizes.symbols import content
from tuner.backends.runtime.device import Device
from tuner.backends.runtime.plan import Slot
from tuner.templates.contraction.family import Product
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.fusion.formula import Anchored, Formula
from tuner.templates.lowering.folds import combined
from tuner.templates.lowering.teams import Team
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.knobs import BUSY_ITEMS, busy_group
from tuner.templates.scheduling.loops import ceil_div, power_above, power_below, share, unflatten

_LARGEST_TEAM = 8


def outputs_of(product: Product) -> Any:
    return product.batches * product.rows * product.groups * product.columns


class Parts(NamedTuple):
    product: Product
    element: Type
    count: Any  # 1 if the depth is not split

    @property
    def is_split(self) -> bool:
        return bool(self.count != 1)

    @property
    def _is_transposed(self) -> bool:
        """The sums lie as the results do."""
        return not self.product.result.is_contiguous(-1)

    @property
    def temporaries(self) -> list[Slot]:
        product = self.product
        matrix = (product.rows, product.groups * product.columns)[:: -1 if self._is_transposed else 1]
        return [Slot("parts", (self.count * product.batches, *matrix), self.element.dtype.name)] * self.is_split

    def _formula(self) -> tuple[Buffer, Formula, list[list[int]]]:
        ((name, shape, _),) = self.temporaries
        buffer = Buffer(name, self.element)
        return buffer, Formula.of_buffer(buffer, shape), [[0], [2], [1]] if self._is_transposed else [[0], [1], [2]]

    def writer(self) -> Writer:
        """Where the first launch writes, as (part and batch, row, column)."""
        if not self.is_split:
            return self.product.result
        buffer, formula, axes = self._formula()
        return Writer.bind(replace(formula, terms=(Anchored(None, ()),)), [buffer], axes)

    def span(self, k: Builder, part: Index, pieces: Index) -> tuple[Index, Index]:
        """The pieces of the depth that fall to a part."""
        return share(k, k.index(part), self.count, pieces) if self.is_split else (0, pieces)

    def joins(self, binder: Binder, name: str, device: Device) -> list[Kernel]:
        """The second launch, if there is one. A work-item takes a vector of results, or a team if those are few."""
        if not self.is_split:
            return []
        k, product, typical = Builder(f"{name}_join", binder.index_type), self.product, binder.sizing.typical
        (_, formula, axes), (_, slow, fast) = self._formula(), self.temporaries[0].shape
        sums, axis, items = Accessor.bind(formula, axes), -2 if self._is_transposed else -1, busy_group(device)
        most = device.vector_bytes // self.element.itemsize if product.result.is_contiguous(axis) else 1
        lanes = math.gcd(content(fast), most, 16)
        vectors = product.batches * slow * (fast // lanes)
        wanted = 1 if device.is_host or items < BUSY_ITEMS else ceil_div(device.threads * items, typical(vectors))
        size = min(power_above(wanted), power_below(typical(self.count)), _LARGEST_TEAM)
        teams = items // size
        with k.grid([ceil_div(vectors, teams) * items], [items]) as (item,):
            team = Team(size, k.let(item % items // teams), teams, k.let(item % teams), is_adjacent=False)
            number = k.let(item // items * teams + team.number)
            batch, line, vector = unflatten(
                k, k.let(minimum(number, vectors - 1)), [product.batches, slow, fast // lanes]
            )
            at = (line, k.let(vector * lanes))[:: -1 if self._is_transposed else 1]
            total = k.variable(zeros(self.element.times(lanes)), "total")
            with k.loop("first", 0, self.count, size, 8) as first:
                part = k.let(first + team.member)
                own = sums.along(k, [minimum(part, self.count - 1) * product.batches + batch, *at], axis, lanes)
                k.assign(total, select(part < self.count, combined("sum", total, own), total))
            (whole,) = team.merged(k, "sum", (k.let(total),))
            with k.when(k.index(team.member).eq(0) & (number < vectors)):
                product.result.write(k, [batch, *at], whole, axis)
        return [k.finish()]
