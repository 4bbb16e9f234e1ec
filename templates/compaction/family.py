"""What the compaction schedules share.

The first launches compute `offsets`: the first output row of each chunk of the mask, then the total count.
The last one reads the mask again. Another thread may have changed it by then, so a chunk never writes outside
its own rows, and fills any rows that are left over with zeros.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import bitcast, convert, floor, shuffle
from tuner.backends.ir.grammar import F64, I64, Buffer, Const, Expr, Index, Kernel
from tuner.backends.ir.sizes.symbols import Size, dims_of
from tuner.backends.runtime.plan import BindCount, Launch, Plan, Shape, Slot
from tuner.templates.compaction.meaning import Positions
from tuner.templates.fusion.accessor import Accessor
from tuner.templates.fusion.formula import Formula, inline
from tuner.templates.operators.elementwise import truth
from tuner.templates.scheduling.algorithm import Algorithm
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import unflatten
from tuner.templates.scheduling.space import Knobs

OFFSETS = Buffer("offsets", I64)


@dataclass(frozen=True)
class Mask:
    """The flattened mask, and the output table of its true positions."""

    value: Accessor
    shape: Shape
    elements: Index
    chunk: Index
    chunks: Index
    output: Buffer
    transposed: bool

    def read(self, k: Builder, flat: Index, lanes: int) -> Expr:
        return k.let(truth(self.value.read(k, [flat], lanes)), "true")

    def write(self, k: Builder, row: Expr, flat: Expr) -> None:
        """Stores the coordinates of each lane's flat position, in consecutive rows starting at `row`."""
        rank, lanes = len(self.shape), flat.type.lanes
        split = _unflatten_in_floats if lanes > 1 and dims_of(self.shape[1:]) else unflatten
        coordinates = [convert(c, I64) for c in split(k, flat, self.shape) if isinstance(c, Expr)]
        coordinates = [c if c.type.lanes == lanes else shuffle([c], [0] * lanes) for c in coordinates]
        if self.transposed or lanes == 1 or rank < 2:
            total = k.load_index(OFFSETS, self.chunks)
            for axis, coordinate in enumerate(coordinates):
                k.store(self.output, axis * total + row if self.transposed else row * rank + axis, coordinate)
        else:
            picks = (axis * lanes + lane for lane in range(lanes) for axis in range(rank))
            k.store(self.output, row * rank, shuffle(coordinates, picks))

    def fill(self, k: Builder, row: Expr, end: Expr) -> None:
        with k.loop("row", row, end) as unfilled:
            self.write(k, unfilled, k.index(0))


def _unflatten_in_floats(k: Builder, flat: Expr, extents: Sequence[Index]) -> list[Index]:
    """Vectors have no integer division. Half a step keeps the rounded quotient, of at most 40 bits, off any integer."""
    # AVX2 cannot convert between int64 and float64, but a small integer is the low bits of itself plus 2 ** 52.
    shifter = Const(F64, 2.0**52)
    shifter_bits = bitcast(shifter, I64)
    rest, coordinates = k.let(bitcast(convert(flat, I64) | shifter_bits, F64) - shifter), list[Expr]()
    for extent in reversed(extents[1:]):
        length = k.let(convert(k.index(extent), F64))
        quotient = k.let(floor((rest + 0.5) * (1.0 / length)))
        rest, coordinates = quotient, [k.let(rest - quotient * length), *coordinates]
    return [k.let(bitcast(each + shifter, I64) ^ shifter_bits) for each in (rest, *coordinates)]


class CompactionAlgorithm(Algorithm[Knobs]):
    takes_open_lengths = True

    @cached_property
    def formula(self) -> Formula:
        operand = self.workload.nodes[-1].operands[0]
        return inline(self.workload, operand, self.strides)

    @property
    def elements(self) -> Any:
        return math.prod(self.formula.loops)

    @property
    def largest_result(self) -> Slot:
        return Slot("largest", (self.elements, len(self.formula.axes)), "int64")

    def bind_mask(self, chunk: Size, chunks: Size) -> Mask:
        op, axes = self.workload.nodes[-1].op, range(len(self.formula.axes))
        assert isinstance(op, Positions)
        return Mask(
            value=Accessor.bind(self.formula, [axes]),
            shape=tuple(self.formula.extent([axis]) or 1 for axis in axes),
            elements=self.elements,
            chunk=chunk,
            chunks=chunks,
            output=self.output,
            transposed=op.transposed,
        )

    def count_then_write(self, binder: Binder, chunks: Size, counting: Sequence[Kernel], writing: Kernel) -> Plan:
        plan = self.finish(binder, counting, [Slot(OFFSETS.name, (chunks + 1,), "int64")])
        assert self.workload.count
        count = BindCount(self.workload.count, OFFSETS.name, self.elements)
        return replace(plan, steps=(*plan.steps, count, Launch(writing)))
