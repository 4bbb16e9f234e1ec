"""What the pooling schedules share. Operand and result are seen as (batch, spatial axes, channel)."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tuner.backends.ir.builder import Builder
from tuner.backends.ir.expressions import lane_values, select
from tuner.backends.ir.grammar import Expr, Index
from tuner.backends.runtime.device import Array
from tuner.backends.runtime.output_pool import aligned_empty
from tuner.templates.fusion.accessor import Accessor, Writer
from tuner.templates.lowering.anchored import AnchoredAlgorithm
from tuner.templates.lowering.folds import combined, identity_element
from tuner.templates.lowering.microkernel.sums import multiply_add
from tuner.templates.lowering.windows import contributes
from tuner.templates.operators.window import Window, Windowed, is_depthwise
from tuner.templates.pooling.meaning import Pool
from tuner.templates.scheduling.algorithm import Packing
from tuner.templates.scheduling.binder import Binder
from tuner.templates.scheduling.loops import flatten, repeat
from tuner.templates.scheduling.space import Knobs

_MOST_UNROLLED = 7


@dataclass(frozen=True)
class ChannelsLast(Packing):
    """A depthwise convolution's weights as (taps, channels)."""

    def pack(self, weights: Array) -> Array:
        packed = aligned_empty(self.shape, np.dtype(self.dtype))
        packed[...] = weights.reshape(len(weights), -1).T
        return packed


class PoolingAlgorithm(AnchoredAlgorithm[Knobs]):
    """Pooling, and also depthwise convolution, which is sum pooling with weights."""

    name = "pooling"
    takes_open_lengths = True

    def applies(self) -> bool:
        return isinstance(self.op, Pool) or is_depthwise(*(operand.shape for operand in self.operands))

    def packing(self) -> ChannelsLast:
        return ChannelsLast((self.window.taps, self.node.shape[1]), self.node.dtype)

    @cached_property
    def op(self) -> Windowed:
        assert isinstance(self.node.op, Windowed)
        return self.node.op

    @property
    def kind(self) -> str:
        return self.op.kind if isinstance(self.op, Pool) else "sum"

    @cached_property
    def window(self) -> Window:
        return self.op.window(self.operands[0].shape)

    @cached_property
    def _groups(self) -> list[list[int]]:
        return [[axis] for axis in (0, *range(2, len(self.node.shape)), 1)]

    @cached_property
    def extents(self) -> list[Any]:
        return [self.node.shape[axis] for (axis,) in self._groups]

    @cached_property
    def source(self) -> Accessor:
        return self.reader(0, self._groups)

    @cached_property
    def result(self) -> Writer:
        return self.writer(self._groups)

    @cached_property
    def weights(self) -> Accessor | None:
        if isinstance(self.op, Pool):
            return None
        return self.reader(1, [[0], [1]] if self.packings else [range(1, len(self.node.shape)), [0]])

    @cached_property
    def vector_axis(self) -> int:
        """The vectorised axis: the channels or the last spatial axis. Like `tile_axis`, it counts from the end."""
        return -2 if self.result.is_contiguous(-2) else -1

    @property
    def most_lanes(self) -> int:
        return self.typical(self.extents[self.vector_axis]) if self.result.is_contiguous(self.vector_axis) else 1

    @property
    def tile_axis(self) -> int:
        """The axis along which a tile's outputs share loads. With no spatial axis left it is the batch, untiled."""
        return self.vector_axis - 1

    @property
    def most_tile(self) -> int:
        return self.typical(self.extents[self.tile_axis]) if -self.tile_axis < len(self.extents) else 1

    def binder_for(self, lanes: int, tile: int) -> Binder:
        binder = self.binder()
        binder.need(self.extents[self.vector_axis], lanes)
        binder.need(self.extents[self.tile_axis], tile)
        return binder

    def tile(
        self,
        k: Builder,
        at: Sequence[Index],
        lanes: int,
        count: int,
        unrolled: bool,
        load: Callable[[int, Sequence[Index]], Expr],
    ) -> None:
        """Writes `count` vectors along the tile axis. `load` takes a vector's index in the tile, and a tap."""
        window, axis = self.window, len(at) + self.tile_axis - 1
        totals = [k.variable(self.start(lanes), "total") for _ in range(count)]
        others = [each for each in range(len(window.kernel)) if each != axis]
        for tap in self._taps(k, others, unrolled):
            loaded: dict[Index, Expr] = {}
            for own in self._taps(k, [axis] if axis >= 0 else [], True):
                whole = [(tap | own)[each] for each in range(len(window.kernel))]
                weight, place_of_weight = None, [flatten(whole, window.kernel), at[-1]]
                if self.weights:
                    weight = self.weights.read(k, place_of_weight, lanes if self.vector_axis == -1 else 1)
                for number, total in enumerate(totals):
                    place = number * window.strides[axis] + whole[axis] * window.dilations[axis]
                    if place not in loaded:
                        loaded[place] = load(number, whole)
                    updated = self._step(total, loaded[place], weight)
                    counts = contributes(k, window, self.lanes_at(k, self.shifted(at, number), lanes)[1:-1], whole)
                    k.assign(total, updated if counts is None else select(counts, updated, total))
        for number, total in enumerate(totals):
            self.result.write(k, self.shifted(at, number), k.let(total), self.vector_axis)

    def start(self, lanes: int = 1) -> Expr:
        """The accumulator's initial value, which is also the padding value."""
        return identity_element(self.kind, self.element.times(lanes))

    def _step(self, total: Expr, value: Expr, weight: Expr | None) -> Expr:
        if weight is None:
            return combined(self.kind, total, value)
        return multiply_add(value, weight, total)

    def lanes_at(self, k: Builder, at: Sequence[Index], lanes: int) -> list[Index]:
        """Gives each lane its own coordinate in `at`, if the vector lies along a spatial axis."""
        return [*at[:-2], at[-2] + lane_values(k.index_type, range(lanes)), at[-1]] if self.vector_axis == -2 else [*at]

    def shifted(self, at: Sequence[Index], steps: int) -> list[Index]:
        return [each + steps if axis == self.tile_axis else each for axis, each in enumerate(at, -len(at))]

    def _taps(self, k: Builder, axes: Sequence[int], unrolled: bool) -> Iterator[dict[int, Index]]:
        if not axes:
            yield {}
            return
        size = self.window.kernel[axes[0]]
        for tap in repeat(k, "tap", size, size == 1 or (unrolled and size <= _MOST_UNROLLED)):
            for rest in self._taps(k, axes[1:], unrolled):
                yield {axes[0]: tap, **rest}
